"""The threads that read from one endpoint, and the watchdog that notices stalled requests."""

import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Protocol

from warmfs._core.requests.hedging import HedgePolicy
from warmfs._core.requests.limiter import INITIAL_LIMIT, Limiter
from warmfs._util.fork import reset_after_fork
from warmfs._util.pool import Pool, start_thread
from warmfs.cache._source import Priority

# Waiting readers get their own, larger pool, so that they never queue behind read-ahead.
_WAITING_PER_LIMIT = 4
_WATCH_SECONDS = 0.1
# A longer gap between two inspections means that the process was suspended, and does not count.
_LONGEST_STEP_SECONDS = 0.5
_WATCH_IDLE_ROUNDS = 50


class Watched(Protocol):
    def inspect(self, step: float) -> None:
        """Called ten times a second while it is watched, with the seconds since the last time."""


class Scheduler:
    """One per endpoint, so that a store that hangs or throttles holds up no other. Lock-free."""

    def __init__(self) -> None:
        self.limiter = Limiter()
        self.hedging = HedgePolicy()
        self.hedges = Pool("warmfs-hedge", INITIAL_LIMIT, inner=True)
        self._limit = INITIAL_LIMIT
        self._waiting = Pool("warmfs-fetch", INITIAL_LIMIT * _WAITING_PER_LIMIT, inner=True)
        self._ahead = Pool("warmfs-ahead", INITIAL_LIMIT, inner=True)
        self._after_fork()
        reset_after_fork(self)

    def _after_fork(self) -> None:
        self.watched: set[Watched] = set()
        self._watching = False

    def start(self, job: Callable[[], object], priority: Priority) -> None:
        """Run `job` on another thread. Its errors are dropped."""
        pool = self._waiting if priority is Priority.WAITING else self._ahead
        pool.start(partial(run_quietly, job), priority)

    def throttled(self) -> None:
        """The store has asked for less traffic."""
        self.limiter.throttled(time.monotonic())
        self.follow_limit()

    def follow_limit(self) -> None:
        limit = int(self.limiter.limit)
        if limit != self._limit:
            self._ahead.resize(limit)
            self._waiting.resize(min(limit, INITIAL_LIMIT) * _WAITING_PER_LIMIT)
            self._limit = limit

    def watch(self, watched: Watched) -> None:
        """Inspect it until it is discarded from `self.watched`. A race may start two watchdogs."""
        self.watched.add(watched)
        if not self._watching and not sys.is_finalizing():
            self._watching = start_thread("warmfs-watch", self._run_watchdog)

    def _run_watchdog(self) -> None:
        idle_rounds, last = 0, time.monotonic()
        while idle_rounds < _WATCH_IDLE_ROUNDS:
            time.sleep(_WATCH_SECONDS)
            before, last = last, time.monotonic()
            watched = list(self.watched)
            idle_rounds = 0 if watched else idle_rounds + 1
            while watched:
                watched.pop().inspect(min(last - before, _LONGEST_STEP_SECONDS))
        self._watching = False
        if self.watched:  # A request came while this thread still seemed to be there.
            self._watching = start_thread("warmfs-watch", self._run_watchdog)


def run_quietly(job: Callable[[], object]) -> None:
    """For a job that reports its errors in some other way."""
    try:
        job()
    except Exception:
        return
