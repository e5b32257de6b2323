"""`warmfs stats`."""

import math
import sys
import time
from collections import deque
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from warmfs._stats import Stats, describe_counts, format_size
from warmfs.cli._options import json_flag
from warmfs.cli._output import say, say_json, write

if TYPE_CHECKING:
    from warmfs._observing.processes import Process
    from warmfs._observing.tally import Tally

# Rates are averaged over this window, and a new cause of slowness in a long job shows within it.
_RECENT_SECONDS = 10.0
_CLEAR_SCREEN = b"\x1b[H\x1b[J"
_NO_JOB = "no job of this user is using warmfs on this machine"


class _Job(NamedTuple):
    pid: int
    command: str
    seconds: float
    total: Stats
    recent: Stats | None
    recent_seconds: float

    def as_dict(self) -> dict[str, Any]:
        about = {"pid": self.pid, "command": self.command, "seconds": self.seconds}
        recent = self.recent and {"seconds": self.recent_seconds, **_figures(self.recent)}
        return {**about, **_figures(self.total), **({"recent": recent} if recent else {})}

    def lines(self) -> list[str]:
        lines = [f"process {self.pid} ({self.command}), counted for {self.seconds:.0f} s"]
        lines += describe_counts(self.total)
        if recent := self.recent:
            requests = sum(c.http_requests or c.requests for c in recent.backends.values())
            seconds = self.recent_seconds
            fetched, served, written = (
                f"{format_size(size / seconds)}/s"
                for size in (recent.bytes_fetched, recent.bytes_served, recent.bytes_written)
            )
            lines.append(
                f"last {seconds:.0f} s: {requests / seconds:.0f} requests/s, {fetched} fetched, "
                f"{served} served, {written} written, "
                f"{recent.wait_seconds / seconds:.1f} threads waiting"
            )
        if cause := (recent and recent.diagnosis) or self.total.diagnosis:
            lines.append(f"likely cause: {cause}")
        return lines


def _figures(stats: Stats) -> dict[str, Any]:
    """Without the fields that would describe this command's process instead of the job's."""
    figures = stats.as_dict()
    return {name: figures[name] for name in figures if name not in ("transport", "other_processes")}


@click.command()
@click.argument("pid", type=click.IntRange(min=1), required=False)
@click.option("-w", "--watch", is_flag=True, help="Keep showing them, with the recent rates.")
@click.option(
    "-n",
    "--interval",
    type=click.FloatRange(min=0.1, max=3600),
    metavar="SECONDS",
    help="Watch, and refresh this often. The default is 2.",
)
@json_flag
def stats(pid: int | None, watch: bool, interval: float | None, as_json: bool) -> None:
    """Show what running jobs do, and what slows them.

    With PID, show that Python process and all that it has started.
    """
    from warmfs._observing import processes
    from warmfs._observing.recorder import running_jobs

    if interval is not None and math.isnan(interval):  # click finds "nan" to be in any range.
        raise click.BadParameter("expected a number", param_hint="--interval")
    top = processes.find(pid) if pid else None
    if pid and not top:
        raise click.ClickException(f"there is no process {pid}")
    history: dict[Process, deque[Tally]] = {}
    while True:
        tallies = running_jobs(top)
        history = {process: history.get(process, deque()) for process in tallies}
        jobs = [_look_at(process, tallies[process], history[process]) for process in tallies]
        if not (watch or interval):
            if top and not jobs:
                raise click.ClickException(
                    f"process {pid} is not a Python job that has used warmfs, or its stats are "
                    "turned off or in another WARMFS_STATS_DIR"
                )
            return _show(jobs, as_json)
        if top and not top.is_running():
            return None
        if not as_json:
            write(_CLEAR_SCREEN if sys.stdout.isatty() else b"\n")
        _show(jobs, as_json)
        time.sleep(interval or 2)


def _look_at(process: "Process", tally: "Tally", earlier: "deque[Tally]") -> _Job:
    """Adds `tally` to `earlier`, and drops what is no longer recent."""
    while len(earlier) > 1 and tally.at - earlier[1].at >= _RECENT_SECONDS:
        earlier.popleft()
    recent = tally.stats(earlier[0]) if earlier else None
    recent_seconds = tally.at - earlier[0].at if earlier else 0.0
    earlier.append(tally)
    seconds = tally.at - tally.began
    return _Job(process.pid, process.command(), seconds, tally.stats(), recent, recent_seconds)


def _show(jobs: list[_Job], as_json: bool) -> None:
    if as_json:
        say_json([job.as_dict() for job in jobs])
    else:
        say(*[line for job in jobs for line in ("", *job.lines())][1:] or [_NO_JOB])
