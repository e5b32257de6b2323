"""The lock around a block table, made safe against interrupts, re-entry and fork."""

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

from warmfs._util.fork import reset_after_fork
from warmfs._util.reentry import calls

R = TypeVar("R")
Arguments = TypeVarTuple("Arguments")

_POLL_SECONDS, _MAX_POLLS = 0.001, 100

DO_NOTHING: Callable[[], object] = tuple
"""A built-in, so it runs no Python code. `run(DO_NOTHING)` performs repairs and deferred work."""


class Guard:
    """Runs operations one at a time. An operation never waits, fetches or starts a thread.

    One that is cut short, by Ctrl-C or by a fork, may leave the table half changed. `repair(True)`
    is then run before the next, and `repair(False)` after a fork or an interrupt elsewhere.
    """

    def __init__(self, repair: Callable[[bool], object]) -> None:
        self._repair = repair
        self._lock = threading.Lock()
        self._deferred: deque[Callable[[], object]] = deque()
        self._holder = 0
        self._unfinished = False
        self.needs_repair = False
        """Set this after an interrupt between two operations that belong together."""
        reset_after_fork(self)

    def _after_fork(self) -> None:
        self._lock, self._holder, self.needs_repair = threading.Lock(), 0, True
        self.run(DO_NOTHING)

    @property
    def held_by_this_thread(self) -> bool:
        """True only in a signal handler or a finaliser, which must then not call `run`."""
        return self._holder == threading.get_ident()

    def run(self, operation: Callable[[*Arguments], R], *arguments: *Arguments) -> R:
        depth, thread = calls.depth, threading.get_ident()
        try:
            calls.depth = depth + 1  # A call that interrupts this one must keep off the lock.
            if self._lock.locked():
                self._let_holder_finish()
            with self._lock:
                try:
                    self._holder = thread
                    damaged, self._unfinished = self._unfinished, True
                    if damaged or self.needs_repair:
                        self.needs_repair = False
                        self._repair(damaged)
                    while self._deferred:
                        self._deferred[0]()
                        self._deferred.popleft()
                    result = operation(*arguments)
                    self._unfinished = False
                finally:
                    self._holder = 0
        finally:
            calls.depth = depth
        if self._deferred:
            self.run(DO_NOTHING)
        return result

    def _let_holder_finish(self) -> None:
        """Wait without queuing for the lock, which would start a convoy.

        A thread that is woken with the lock has yet to win the GIL, which takes 5 ms beside a busy
        thread. Meanwhile the others queue behind it, and from then on every operation takes 5 ms.
        """
        for _ in range(_MAX_POLLS):
            time.sleep(_POLL_SECONDS)
            if not self._lock.locked():
                return

    def run_or_defer(self, operation: Callable[[], object]) -> None:
        """As `run`, but safe from anywhere. It must do no harm to run `operation` twice.

        If waiting for the lock could deadlock, its holder runs the operation before it returns.
        """
        self._deferred.append(operation)
        if not (calls.depth and self._lock.locked()):
            self.run(DO_NOTHING)
