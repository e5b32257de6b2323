"""The soak's command line and its report. The exit status is 1 after any violation."""

import argparse
import math
import os
import signal
import subprocess
import sys
import time
from collections import Counter

from tests import loopback
from tests.soak import limits
from tests.soak.conductor import soak
from tests.soak.sabotage import SABOTAGES
from tests.soak.stores import STORES
from warmfs._util.extension import transport_name, transport_problem

_PROGRESS_SECONDS = 20
_SHOWN_PER_RULE = 5


def count(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a number above zero, not {text}")
    return int(text)


def backend_list(text):
    names = list(dict.fromkeys(text.split(",")))
    if not set(names) <= STORES.keys():
        raise argparse.ArgumentTypeError(f"expected some of {','.join(STORES)}, not {text!r}")
    return names


def parse_arguments():
    parser = argparse.ArgumentParser(
        prog="python -m tests.soak", description="Use warmfs under faults, and check it all."
    )
    add = parser.add_argument
    add("--operations", type=count, default=1_000_000, help="default: a million")
    add("--round", dest="round_size", type=count, default=16_000, help="default: 16000")
    add("--duration", type=count, default=math.inf, help="start no round after so many seconds")
    add("--transfers", type=count, default=6, help="large transfers in a round; default: 6")
    add("--transport", choices=["both", "current"], default="both", help="default: both in turn")
    add("--seed", type=int, default=0)
    add("--backends", type=backend_list, default=list(STORES), help=f"default: {','.join(STORES)}")
    add("--seconds", type=count, default=3600, help="fail if it takes longer; default: an hour")
    add("--break", dest="sabotage", choices=SABOTAGES, help="break warmfs, to see the soak fail")
    add("--keep-going", action="store_true", help="go on after a round with violations")
    return parser.parse_args()


def print_row(title, cells):
    print(f"{title:<24}" + "".join(f"{cell:>13}" for cell in cells))


def print_table(title, columns):
    print()
    print_row(title, [*columns, "all"])
    totals = sum(columns.values(), Counter())
    for row in sorted(totals):
        cells = [*(column[row] for column in columns.values()), totals[row]]
        print_row(f"  {row}", [f"{cell:,}" for cell in cells])


def report(result, seed, seconds):
    calls = {name: each + Counter(total=each.total()) for name, each in result.calls.items()}
    print_table("operations", dict(sorted(calls.items())))
    print_table("outcomes", dict(sorted(result.outcomes.items())))
    print_table("faults injected", {name: each for name, each in result.faults.items() if each})
    print("\n" + ", ".join(f"{name} {number:,}" for name, number in result.events.items()))
    for name, samples in result.gauges.items():
        print()
        print_row(name, ["first", "early peak", "late median", "last"])
        for gauge in samples[0]:
            values = [each[gauge] for each in samples]
            cells = values[0], *limits.trend(values), values[-1]
            print_row(f"  {gauge}", [f"{cell:,.0f}" for cell in cells])
    rules = Counter(rule for rule, _ in result.violations)
    verdict = "FAILED: " + ", ".join(f"{r} ({n})" for r, n in rules.items()) if rules else "passed"
    print(f"\n{result.operations:,} operations in {seconds:.0f} s with seed {seed}: {verdict}")


class Progress:
    """Prints violations as they are found, and now and then the count of operations."""

    def __init__(self):
        self.began = self._shown = time.monotonic()
        self._rules = Counter()

    def __call__(self, result):
        for rule, detail in result.violations[self._rules.total() :]:
            self._rules[rule] += 1
            if self._rules[rule] <= _SHOWN_PER_RULE:
                print(f"\n{rule}: {detail}", flush=True)
        if time.monotonic() - self._shown > _PROGRESS_SECONDS:
            self._shown = time.monotonic()
            done = f"{result.operations:,} operations, {len(result.violations)} violations"
            print(f"{self._shown - self.began:.0f} s: {done}", flush=True)


def on_both_transports(arguments):
    """Half of the work on each. A process chooses its transport when it imports warmfs."""
    command = [sys.executable, "-m", "tests.soak", *sys.argv[1:], "--transport", "current"]
    for name in ("operations", "duration"):
        if math.isfinite(amount := getattr(arguments, name)):
            command += [f"--{name}", str(math.ceil(amount / 2))]
    if problem := transport_problem():
        sys.exit(f"the C extension is not in use: {problem}. Give --transport current.")
    failed = False
    for pure in ("0", "1"):
        with subprocess.Popen(command, env=os.environ | {"WARMFS_PURE_PYTHON": pure}) as run:
            try:
                failed |= run.wait() != 0
            finally:
                run.terminate()
        if failed and not arguments.keep_going:
            break
    return int(failed)


def main():
    arguments = parse_arguments()
    loopback.enforce()
    # Unwind, so that no worker or folder is left behind.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    if arguments.transport == "both":
        return on_both_transports(arguments)
    print(f"transport: {transport_name()}", flush=True)
    progress = Progress()
    result = soak(arguments, progress)
    progress(result)
    report(result, arguments.seed, time.monotonic() - progress.began)
    return 1 if result.violations else 0


if __name__ == "__main__":
    sys.exit(main())
