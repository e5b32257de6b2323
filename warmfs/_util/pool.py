"""Worker threads that start on demand, survive fork and never hold up the interpreter's exit."""

import heapq
import itertools
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future
from contextlib import suppress
from typing import TypeVar

from warmfs._util.fork import reset_after_fork

T = TypeVar("T")
R = TypeVar("R")

_IDLE_SECONDS = 20.0


class Pool:
    """Runs jobs on up to `size` daemon threads, lowest `priority` first, then oldest first.

    A job must not wait for another job of its own pool, except through `map`. A forked child
    starts with no threads and no jobs.
    """

    def __init__(self, name: str, size: int) -> None:
        self._name = name
        self._size = size
        self._order = itertools.count()
        self._after_fork()
        reset_after_fork(self)

    def _after_fork(self) -> None:
        self._lock = threading.Lock()  # Guards the three fields below.
        self._jobs: list[tuple[int, int, Callable[[], object]]] = []
        self._idle: list[threading.Lock] = []  # Each sleeping worker waits on its own lock.
        self._threads = 0
        self._local = threading.local()

    def start(self, job: Callable[[], object], priority: int = 0) -> None:
        """Run `job`, which must deal with its own errors."""
        if sys.is_finalizing():  # No other thread will ever run again.
            job()
            return
        with self._lock:
            heapq.heappush(self._jobs, (priority, next(self._order), job))
            if self._threads - len(self._idle) >= self._size:
                return
            if self._idle:
                self._idle.pop().release()
                return
            self._threads += 1
        try:
            threading.Thread(target=self._work, name=self._name, daemon=True).start()
        except RuntimeError:
            # No new threads: the interpreter is exiting, or the process is at its limit.
            self._work(linger=False)

    def resize(self, size: int) -> None:
        """Change the number of jobs that run at once. Those that have started run to their end."""
        grown, self._size = size - self._size, size
        for _ in range(min(grown, len(self._jobs))):
            self.start(lambda: None, priority=1 << 30)  # Wakes a thread for a job that waits.

    def submit(self, job: Callable[[], R], priority: int = 0) -> "Future[R]":
        """Run `job`. The future can cancel it until it starts."""
        future: Future[R] = Future()

        def run() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(job())
                except BaseException as error:
                    future.set_exception(error)

        self.start(run, priority)
        return future

    def map(
        self, function: Callable[[T], R], items: Iterable[T], ahead: int
    ) -> Generator[R, None, None]:
        """Yield `function(item)` in order, with at most `ahead` results running or unclaimed.

        After an error or an interrupt, or when closed, calls that have not started never do. An
        error is raised once the others have ended. On one of the pool's own threads the calls
        run inline, so that nested maps cannot deadlock.
        """
        if getattr(self._local, "is_worker", False):
            yield from map(function, items)
            return
        origin = self._local
        pending: deque[tuple[T, Future[R]]] = deque()

        def take() -> R:
            item, future = pending[0]
            # In a forked child nobody is left to finish what the parent started.
            result = future.result() if self._local is origin else function(item)
            pending.popleft()
            return result

        def call(item: T) -> "Future[R]":
            return self.submit(lambda: function(item))

        try:
            for item in items:
                if self._local is origin:
                    pending.append((item, call(item)))
                else:
                    pending.append((item, Future()))
                if len(pending) >= ahead:
                    yield take()
            while pending:
                yield take()
        except Exception:
            running = [future for _, future in pending if not future.cancel()]
            for future in running if self._local is origin else ():
                with suppress(Exception):
                    future.result()
            raise
        finally:
            for _, future in pending if self._local is origin else ():
                future.cancel()

    def _work(self, linger: bool = True) -> None:
        self._local.is_worker = linger
        wake = threading.Lock()
        wake.acquire()
        while job := self._next_job(wake, linger):
            job()
            del job  # An idle thread must not keep its last job's buffers alive.

    def _next_job(self, wake: threading.Lock, linger: bool) -> Callable[[], object] | None:
        while True:
            with self._lock:
                if self._jobs and self._threads - len(self._idle) <= self._size:
                    return heapq.heappop(self._jobs)[2]
                if not linger:
                    self._threads -= 1
                    return None
                self._idle.append(wake)
            if not wake.acquire(timeout=_IDLE_SECONDS):
                with self._lock:
                    if wake in self._idle:
                        self._idle.remove(wake)
                        linger = False
                    else:
                        wake.acquire()  # Woken just as the wait ran out.
