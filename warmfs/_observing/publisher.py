"""Keeps this process's record up to date, so that its counts survive however it ends.

Counting straight into the record would make a cached read a tenth slower. So the counters are
plain attributes, and are copied: ten times a second, at the end of every wait for a remote store,
and at the end of the process. One that is killed loses only its last moment of cached reads.
"""

import logging
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue

from warmfs._observing import processes
from warmfs._observing.processes import Process
from warmfs._observing.records import Folder, LiveRecord
from warmfs._observing.tally import Tally
from warmfs._settings import STATS_DIR_VARIABLE, STATS_VARIABLE
from warmfs._stats import Counters
from warmfs._util.latch import Latch
from warmfs._util.pool import start_thread

_log = logging.getLogger("warmfs.stats")

_TICK_SECONDS = 0.1
# The record is made anew this often, in case it was deleted, or could not be made.
_RENEWAL_SECONDS = 60.0
_GUARD_SECONDS = 1.0
_TIMEOUT_SECONDS = 2.0


def is_worker() -> bool:
    """Whether `multiprocessing` has started this process."""
    module = sys.modules.get("multiprocessing")
    return (
        module is not None and hasattr(module, "parent_process") and bool(module.parent_process())
    )


class RecordPublisher:
    """One for each process. Only its own threads, and the exit, touch the folder."""

    def __init__(self, measure: Callable[[], Tally], forked: bool) -> None:
        self._measure, self._forked = measure, forked
        self._lock = threading.Lock()  # Held while the record is made, or the folder tidied.
        self._wakeups: SimpleQueue[Latch] = SimpleQueue()
        self._live: tuple[LiveRecord, dict[str, int]] | None = None
        """The record, and each backend's row in it."""
        self._backends: list[str] | None = None
        self._renew_at = 0.0
        self._lineage: list[Process] = []
        self._guard: threading.Thread | None = None
        self._is_ticking = self._closed = self._warned = False

    def catch_up(self, backend: str | None = None) -> None:
        """Start publishing, and give the record a row for `backend` if it has none.

        A worker waits for that, a few milliseconds, since it may end at any moment.
        """
        if self._closed or (self._is_ticking and backend in (self._backends or ())):
            return
        self._is_ticking = self._is_ticking or start_thread("warmfs-stats", self._tick)
        self._wakeups.put(done := Latch())
        if self._is_ticking and self._may_skip_exit():
            done.wait(_TIMEOUT_SECONDS)

    def publish(self, backend: str, counters: Counters) -> None:
        """Copy one backend's counters now. It takes no lock, and makes no system call."""
        if (live := self._live) and (row := live[1].get(backend)) is not None:
            live[0].update_row(row, counters)

    def close(self) -> None:
        """Publish the final counts. Nothing is written afterwards."""
        self._update(last=True)

    def _tick(self) -> None:
        seen, asked, is_tidy = None, None, False
        # A child that was forked from another thread has no exit, and ends with its last thread.
        while not self._closed and (not self._forked or threading.main_thread().is_alive()):
            latest = self._update().backends
            if latest != seen and self._may_skip_exit():
                self._guard_the_end()
            seen = latest
            if asked:
                asked.set()
            if not is_tidy and self._live and self._wakeups.empty():
                is_tidy = True
                with suppress(OSError, ValueError), self._lock:
                    Folder().tidy()
            try:
                asked = self._wakeups.get(timeout=_TICK_SECONDS)
            except Empty:
                asked = None
        self._is_ticking = False

    def _may_skip_exit(self) -> bool:
        """Whether this process may end without running its exit handlers."""
        # The child of a fork server unpickles its work before it is known as a worker.
        return self._forked or is_worker() or "multiprocessing.forkserver" in sys.modules

    def _guard_the_end(self) -> None:
        """Start a thread that is not a daemon. A forked worker waits for it, but skips `atexit`."""
        if not (self._guard and self._guard.is_alive()):
            self._guard = threading.Thread(target=self._await_end, name="warmfs-end", daemon=False)
            with suppress(RuntimeError):  # The interpreter is exiting, or out of threads.
                self._guard.start()

    def _await_end(self) -> None:
        """Publish the counts when the main thread ends.

        This thread gives up once the counters stand still, in case the program is waiting for it.
        """
        main, seen = threading.main_thread(), self._measure().backends
        while True:
            main.join(_GUARD_SECONDS)
            has_ended = not main.is_alive()
            latest = self._update().backends
            if has_ended or (latest == seen and main.is_alive()):
                return
            seen = latest

    def _update(self, last: bool = False) -> Tally:
        if not self._lock.acquire(timeout=_TIMEOUT_SECONDS):
            return self._measure()
        try:
            tally = self._measure()
            if self._closed:
                return tally
            self._closed = last
            if list(tally.backends) != self._backends or tally.at >= self._renew_at:
                self._renew(tally)
            elif self._live:
                self._live[0].update(tally)
            return tally
        finally:
            self._lock.release()

    def _renew(self, tally: Tally) -> None:
        self._backends, self._renew_at = list(tally.backends), time.monotonic() + _RENEWAL_SECONDS
        try:
            folder = Folder()
            self._lineage = self._lineage or processes.lineage()
            record = folder.create(self._lineage, tally)
            self._live = record, {name: row for row, name in enumerate(tally.backends)}
        except (OSError, ValueError) as error:
            self._live = None
            asked_for = os.environ.get(STATS_VARIABLE) or os.environ.get(STATS_DIR_VARIABLE)
            level = logging.WARNING if asked_for and not self._warned else logging.INFO
            _log.log(level, "this process is missing from its job's stats: %s", error)
            self._warned = True
