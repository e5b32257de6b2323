"""Worker threads that start on demand, survive fork and never hold up the interpreter's exit.

A pool takes no lock, so that it can be used from a signal handler or a finaliser, and so that an
interrupt cannot leave it locked. Each change to its state is one operation on a list, a set or a
`SimpleQueue`, which the GIL makes atomic. Two threads that race can start one worker too many,
and never one too few.
"""

import _thread
import heapq
import itertools
import math
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import CancelledError
from functools import partial
from queue import Empty, SimpleQueue
from typing import Generic, TypeVar

from warmfs._util.fork import reset_after_fork, watch_thread_end
from warmfs._util.latch import Latch
from warmfs._util.reentry import calls

T = TypeVar("T")
R = TypeVar("R")

_IDLE_SECONDS = 20.0


class Task(Generic[R]):
    """A job and its outcome. Unlike a `Future`, it is safe against interrupts and re-entry."""

    __slots__ = ("_ended", "_error", "_job", "_result")

    _result: R

    def __init__(self, job: Callable[[], R]) -> None:
        self._job = [job]  # Whoever pops it, to run or to cancel it, decides the outcome.
        self._error: BaseException | None = None
        self._ended = Latch()

    def run(self) -> None:
        """Run the job on this thread, unless it has started or has been cancelled."""
        try:
            job = self._job.pop()
        except IndexError:
            return
        try:
            self._result = job()
        except BaseException as error:
            self._error = error
        self._ended.set()

    def finish(self, result: R) -> None:
        """Give it a result that was found in another way, unless it has started or is cancelled."""
        try:
            self._job.pop()
        except IndexError:
            return
        self._result = result
        self._ended.set()

    def cancel(self) -> bool:
        """Keep the job from starting. Returns False if it is too late."""
        started = False
        try:
            self._job.pop()
        except IndexError:
            started = True
        finally:
            if not (started or self._job):
                self._error = CancelledError()
                self._ended.set()
        return isinstance(self._error, CancelledError)

    def done(self) -> bool:
        return self._ended.is_set

    def wait(self, timeout: float = math.inf) -> bool:
        """Return whether the job has ended, or has been cancelled, within `timeout` seconds."""
        return self._ended.wait(timeout)

    def result(self) -> R:
        """Wait for the job, and return its result or raise its error."""
        self._ended.wait()
        if self._error is None:
            return self._result
        try:
            raise self._error
        finally:
            del self  # The error's traceback holds this frame.


class _Role(threading.local):
    is_worker = False


class _ThisThread(threading.local):
    is_ours = False
    """Whether `start_thread` has started it, and not the program."""


this_thread = _ThisThread()


class Pool:
    """Runs jobs on up to `size` daemon threads, lowest `priority` first, then oldest first.

    An `inner` pool is used inside an entry point (see `reentry`), and its jobs count as inside one.
    Other pools' jobs call entry points themselves. A job that comes from a re-entered call gets a
    thread of its own, since the workers may all be waiting for the interrupted call.

    A job must not wait for another job of its own pool, except through `map`. A forked child starts
    with no threads and no jobs.
    """

    def __init__(self, name: str, size: int, *, inner: bool = False) -> None:
        self._name = name
        self._size = size
        self._depth = int(inner)
        self._order = itertools.count()
        self._after_fork()
        reset_after_fork(self)

    def _after_fork(self) -> None:
        self._jobs: list[tuple[int, int, Callable[[], object]]] = []
        self._wakeups: SimpleQueue[None] = SimpleQueue()
        # The workers, by state. One that changes state joins the new set before it leaves the old,
        # so it is never missing from the count. It then checks for jobs again, so none is
        # overlooked.
        self._starting: set[object] = set()
        self._busy: set[object] = set()
        self._idle: set[object] = set()
        self._role = _Role()

    @property
    def backlog(self) -> int:
        """How many jobs are waiting for a thread."""
        return len(self._jobs)

    def start(self, job: Callable[[], object], priority: int = 0) -> None:
        """Run `job`, which must deal with its own errors."""
        if sys.is_finalizing():  # No other thread will ever run again.
            job()
        elif calls.depth > self._depth:
            if not start_thread(self._name, partial(_run_at_depth, calls.depth, job)):
                job()
        else:
            heapq.heappush(self._jobs, (priority, next(self._order), job))
            self._wake()

    def resize(self, size: int) -> None:
        """Change the number of jobs that run at once. Those that have started run to their end."""
        grown, self._size = size - self._size, size
        for _ in range(grown):
            self._wake()

    def submit(self, job: Callable[[], R], priority: int = 0) -> Task[R]:
        task = Task(job)
        self.start(task.run, priority)
        return task

    def map(
        self,
        function: Callable[[T], R],
        items: Iterable[T],
        ahead: int,
        offer: Callable[[T, Task[R]], bool] | None = None,
    ) -> Generator[R, None, None]:
        """Yield `function(item)` in order, with at most `ahead` results running or unclaimed.

        After an error or an interrupt, or when closed, calls that have not started never do. An
        error is raised once the others have ended. On one of the pool's own threads the calls
        run inline, so that nested maps cannot deadlock.

        `offer` may take an item's task over, by returning True. It must then finish or start it.
        """
        role = self._role
        if role.is_worker:
            yield from map(function, items)
            return
        pending: deque[tuple[T, Task[R]]] = deque()

        def take() -> R:
            item, task = pending[0]
            # In a forked child nobody is left to finish what the parent started.
            result = task.result() if self._role is role else function(item)
            pending.popleft()
            return result

        try:
            for item in items:
                pending.append((item, task := Task(partial(function, item))))
                if self._role is role and not (offer and offer(item, task)):
                    self.start(task.run)
                if len(pending) >= ahead:
                    yield take()
            while pending:
                yield take()
        except Exception:
            for task in [task for _, task in pending if not task.cancel()]:
                if self._role is role:
                    task.wait()
            raise
        finally:
            for _, task in pending:
                task.cancel()

    def _wake(self) -> None:
        """Bring in one more worker, if a job needs one and the size allows it."""
        woken = min(self._wakeups.qsize(), len(self._idle))
        coming = woken + len(self._starting)
        if coming >= len(self._jobs) or coming + len(self._busy) >= self._size:
            return
        if woken < len(self._idle):
            self._wakeups.put(None)
            return
        worker = object()
        try:
            self._starting.add(worker)
            if not start_thread(self._name, partial(self._work, worker)):
                self._starting.discard(worker)
                self._run_jobs(wake_others=False)
        except BaseException:
            self._starting.discard(worker)
            raise

    def _work(self, worker: object) -> None:
        self._role.is_worker, calls.depth = True, self._depth
        busy, idle = self._busy, self._idle
        try:
            busy.add(worker)
            self._starting.discard(worker)
            while True:
                self._run_jobs(wake_others=True)
                idle.add(worker)
                busy.discard(worker)
                if not self._jobs or len(busy) >= self._size:
                    self._wakeups.get(timeout=_IDLE_SECONDS)
                busy.add(worker)
                idle.discard(worker)
        except Empty:
            pass
        finally:
            busy.discard(worker)
            idle.discard(worker)
            self._wake()

    def _run_jobs(self, wake_others: bool) -> None:
        while len(self._busy) <= self._size:
            try:
                job = heapq.heappop(self._jobs)[2]
            except IndexError:
                return
            if self._jobs and wake_others:
                self._wake()  # The thread that added them may have counted on this one.
            job()
            del job  # An idle thread must not keep its last job's buffers alive.


def start_thread(name: str, work: Callable[[], object]) -> bool:
    """Run `work` on a new daemon thread.

    Returns False if none can be started: the interpreter is exiting, or the process is at its
    limit.
    """

    def run() -> None:
        this_thread.is_ours = True
        watch_thread_end()
        work()

    def launch() -> None:
        try:
            threading.Thread(target=run, name=name, daemon=True).start()
        except RuntimeError:
            run()

    # `Thread.start` waits on an event, which is not safe against interrupts, and takes 5 ms or
    # more beside a busy thread. So a short-lived thread does that.
    try:
        _thread.start_new_thread(launch, ())
    except RuntimeError:
        return False
    return True


def start_shielded(name: str, task: Task[R]) -> None:
    """Run `task` on a thread that handles no signals, which may be this one."""
    exposed = threading.get_ident() == threading.main_thread().ident and not sys.is_finalizing()
    if not (exposed and start_thread(name, partial(_run_at_depth, calls.depth, task.run))):
        task.run()


def _run_at_depth(depth: int, job: Callable[[], object]) -> None:
    calls.depth = depth
    job()
