"""The threads that talk to one endpoint, and the watch kept on their requests."""

import sys
import threading
import time
from collections.abc import Callable
from typing import Protocol

from warmfs._core.requests.limiter import MAX_LEVEL, Pacer
from warmfs._util.fork import reset_after_fork
from warmfs._util.pool import Pool
from warmfs.cache._source import Urgency

# Waiting readers get their own, larger pool, so that they never queue behind read-ahead.
_DEMAND_PER_LEVEL = 4
_WATCH_INTERVAL_SECONDS = 0.1
_WATCH_IDLE_ROUNDS = 50


class Watched(Protocol):
    def inspect(self, now: float) -> None:
        """Called ten times a second while it is watched."""


class Link:
    """One per endpoint, so that a store that hangs or throttles holds up no other."""

    def __init__(self) -> None:
        self.pacer = Pacer()
        self.hedges = Pool("warmfs-hedge", MAX_LEVEL, inner=True)
        self._level = MAX_LEVEL
        self._demand = Pool("warmfs-fetch", MAX_LEVEL * _DEMAND_PER_LEVEL, inner=True)
        self._ahead = Pool("warmfs-ahead", MAX_LEVEL, inner=True)
        self._after_fork()
        reset_after_fork(self)

    def _after_fork(self) -> None:
        self._lock = threading.Lock()  # Guards the two fields below.
        self._watched: set[Watched] = set()
        self._watching = False

    def start(self, job: Callable[[], object], urgency: Urgency) -> None:
        pool = self._demand if urgency is Urgency.NEEDED else self._ahead
        pool.start(job, urgency)

    def adjust(self) -> None:
        """Follow the pacer's level."""
        level = int(self.pacer.level)
        if level != self._level:
            self._level = level
            self._ahead.resize(level)
            self._demand.resize(level * _DEMAND_PER_LEVEL)

    def watch(self, watched: Watched) -> None:
        with self._lock:
            self._watched.add(watched)
            if self._watching or sys.is_finalizing():
                return
            self._watching = True
        try:
            threading.Thread(target=self._keep_watch, name="warmfs-watch", daemon=True).start()
        except RuntimeError:  # The interpreter is exiting: go without hedges.
            self._watching = False

    def unwatch(self, watched: Watched) -> None:
        with self._lock:
            self._watched.discard(watched)

    def _keep_watch(self) -> None:
        idle = 0
        while True:
            time.sleep(_WATCH_INTERVAL_SECONDS)
            with self._lock:
                watched = list(self._watched)
                idle = 0 if watched else idle + 1
                if idle > _WATCH_IDLE_ROUNDS:
                    self._watching = False
                    return
            while watched:
                watched.pop().inspect(time.monotonic())
