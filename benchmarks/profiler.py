"""Attaches a profiler to a client's process for its timed phase only, and prints the summary."""

import signal
import subprocess
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_SPY = ["py-spy", "record", "--format=raw", "--function", "--nonblocking", "--subprocesses"]
COMMANDS = {
    "py-spy": [*_SPY, "--rate=500"],
    "gil": [*_SPY, "--rate=500", "--gil"],
    "perf": ["perf", "record", "--quiet", "--freq=2000"],
}
"""Every running Python thread, only the one that holds the GIL, or native functions."""

_ATTACH_SECONDS = 1
_LINES = 30


@contextmanager
def attached(profiler: str, pid: int, output: Path) -> Iterator[None]:
    output.parent.mkdir(parents=True, exist_ok=True)
    command = [*COMMANDS[profiler], "--pid", str(pid), "--output", str(output)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            time.sleep(_ATTACH_SECONDS)  # Neither program says when it has begun to sample.
            if process.poll() is not None:
                raise RuntimeError(f"{command[0]} could not attach")
            yield
        finally:
            process.send_signal(signal.SIGINT)
    summary = _perf_summary(output) if profiler == "perf" else _stack_summary(output)
    print(f"\nThe profile is in {output}", *summary, sep="\n")


def _perf_summary(output: Path) -> list[str]:
    command = ["perf", "report", "--stdio", "--quiet", "--sort=dso,symbol", f"--input={output}"]
    return subprocess.check_output(command, text=True).splitlines()[:_LINES]


def _stack_summary(output: Path) -> list[str]:
    own: Counter[str] = Counter()
    total: Counter[str] = Counter()
    for line in output.read_text().splitlines():
        stack, _, samples = line.rpartition(" ")
        frames = stack.split(";")
        own[frames[-1]] += int(samples)
        total.update(dict.fromkeys(frames, int(samples)))
    lines = [
        f"{count / own.total():6.1%} {total[frame] / own.total():6.1%}  {frame}"
        for frame, count in own.most_common(_LINES)
    ]
    return [f"   own  total  of {own.total()} samples", *lines]
