"""This process's counts, and those of its job: itself and every process below it."""

import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from warmfs._observing import processes
from warmfs._observing.processes import Process
from warmfs._observing.publisher import RecordPublisher, is_worker
from warmfs._observing.records import Folder, folder_path
from warmfs._observing.sample import DownloadSample
from warmfs._observing.tally import Tally, counters_from, values_of
from warmfs._observing.waits import count_waits_so_far, under_way
from warmfs._settings import STATS_VARIABLE, parse, parse_switch
from warmfs._stats import COUNTER_NAMES, Counters, Stats
from warmfs._util.exit import after_exit_handlers
from warmfs._util.fork import reset_after_fork
from warmfs.errors import UnsupportedError

_UNUSED = Counters()


def _stats_setting() -> bool | None:
    """True asks for a summary at the exit, and False for no record. None is the default."""
    value = os.environ.get(STATS_VARIABLE, "").strip()
    return parse(STATS_VARIABLE, parse_switch, value) if value else None


class Recorder:
    """It takes no lock, so any method can be called from a signal handler."""

    def __init__(self) -> None:
        self.describe_cache: Callable[[], tuple[int, int, bool]] = lambda: (0, 0, False)
        """Gives `cached_bytes`, `max_bytes`, and whether the shared tier is on. It never waits."""
        self._counters: dict[str, Counters] = {}
        self._names: dict[int, str] = {}
        """The name of each backend, by the id of its counters."""
        self._publisher: RecordPublisher | None = None
        self._forked = False
        self.zero()
        reset_after_fork(self)
        # A hook of its own, since it waits, and an interrupt must not cut the others' resets short.
        os.register_at_fork(after_in_child=self._resume_publishing)
        after_exit_handlers(self._at_exit, last=True)

    def _after_fork(self) -> None:
        self.zero()  # So that the counters of a job's processes add up.
        under_way.clear()
        self._forked = True
        self._publisher = self._publisher and RecordPublisher(self.measure, forked=True)

    def _resume_publishing(self) -> None:
        if self._publisher:
            self._publisher.catch_up()

    def zero(self) -> None:
        for counters in list(self._counters.values()):
            for name, zero in zip(COUNTER_NAMES, values_of(_UNUSED), strict=True):
                setattr(counters, name, zero)
        self.sample = DownloadSample()
        self._began = time.monotonic()
        # A reset leaves the counters running, since the processes above still want them whole.
        self._at_reset: tuple[Tally | None, Tally | None] = (None, None)
        """This process's tally and the job's, when `stats` last reset them."""

    def counters(self, backend: str) -> Counters:
        counters = self._counters.setdefault(backend, Counters())
        self._names[id(counters)] = backend
        if _stats_setting() is not False:
            folder_path()  # A bad value is reported here, and not on another thread.
            new = RecordPublisher(self.measure, self._forked)
            self._publisher = self._publisher or new
            self._publisher.catch_up(backend)
        return counters

    def publish(self, counters: Counters) -> None:
        """Let other processes see these counters now."""
        if publisher := self._publisher:
            publisher.publish(self._names.get(id(counters), ""), counters)

    def measure(self) -> Tally:
        now = time.monotonic()
        count_waits_so_far()
        live = self._counters.copy()
        backends = {name: counters_from(values_of(each)) for name, each in live.items()}
        used = any(each != _UNUSED for each in backends.values())
        seconds = now - self._began if any(each.opens for each in backends.values()) else 0.0
        sample = DownloadSample(self.sample.cells.tobytes())
        return Tally(backends, sample, int(used), self._began, now, seconds, *self.describe_cache())

    def stats(self, reset: bool, job: bool) -> Stats:
        others: list[Tally] = []
        if job and _stats_setting() is False:
            raise UnsupportedError(f"the stats of a whole job are turned off by {STATS_VARIABLE}")
        if job:
            others = _below(fresh=True)
        elif _stats_setting() is not False:
            with suppress(OSError):
                others = _below(fresh=reset)
        own, earlier = self.measure(), self._at_reset
        whole = sum(others, own) if job or reset else own
        if reset:
            self._at_reset = (own, whole)
        if job:
            return whole.stats(earlier[1])
        return replace(own.stats(earlier[0]), other_processes=sum(t.processes for t in others))

    def _at_exit(self) -> None:
        try:
            with suppress(ValueError):  # The variable is bad, or standard error is closed.
                if _stats_setting() and not self._forked and not is_worker():
                    self._print_summary()
        finally:
            if self._publisher:
                self._publisher.close()
            with suppress(OSError, ValueError):
                if _stats_setting() is not False and os.path.isdir(folder_path()):
                    # With no process above it, the job ends here, and leaves nothing.
                    Folder().tidy(ending=processes.find(os.getpid()))

    def _print_summary(self) -> None:
        others, lines = list[Tally](), [f"warmfs stats of process {os.getpid()}"]
        try:
            others = _below(fresh=True)
        except OSError as error:
            lines.append(f"its workers are left out: {error}")
        whole = sum(others, self.measure())
        if whole.processes and sys.stderr:
            with suppress(OSError):
                # In one write, so that the summaries of several ranks do not mix.
                sys.stderr.write("\n".join([*lines, str(whole.stats()), ""]))
                sys.stderr.flush()


def _below(fresh: bool) -> list[Tally]:
    """The tallies of all descendants of this process."""
    folder, me = Folder(), processes.find(os.getpid())
    return [each.tally for each in folder.read(lambda name: me in name.lineage[1:], fresh)]


def running_jobs(top: Process | None) -> dict[Process, Tally]:
    """The tally of `top`, or else of each process that has no other of its job above it."""
    folder, jobs = Folder(), dict[Process, Tally]()
    with suppress(OSError):
        folder.tidy()
    for name, tally, _ in folder.read(lambda name: not top or top in name.lineage, fresh=True):
        if process := top or next(filter(Process.is_running, reversed(name.lineage)), None):
            jobs[process] = jobs.get(process, Tally(at=time.monotonic())) + tally
    return dict(sorted(jobs.items()))


recorder = Recorder()
