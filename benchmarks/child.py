"""A client's process. It takes a job from the runner, and starts each phase on its word."""

import gc
import os
import pickle
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import IO, Any

from benchmarks import memory
from benchmarks.clients import connect
from benchmarks.job import Job, Missing
from benchmarks.meter import Meter, Usage


class Clock:
    def __init__(self, runner: IO[bytes], job: Job) -> None:
        self._runner = runner
        self._touch, self._busy = job.touch, job.busy
        self._others: list[Usage] = []

    def tell(self, *message: Any) -> None:
        pickle.dump(message, self._runner)
        self._runner.flush()

    def _ask(self, *message: Any) -> None:
        """Tell the runner, and wait for its word to go on."""
        self.tell(*message)
        if not sys.stdin.buffer.readline():
            sys.exit("the runner has gone")

    @contextmanager
    def __call__(self, phase: str = "") -> Iterator[None]:
        """Time a phase. Processes that run a job together start it together."""
        if self._touch:
            memory.touch(self._touch)
            self._touch = 0
            gc.collect()
        self._ask("ready", phase)
        with _busy_thread() if self._busy else nullcontext(lambda: 0.0) as busy_cpu:
            meter = Meter(busy_cpu)
            yield
            usage = meter.read()
        # Checking the bytes must not slow a process that is still timed, or show in a profile.
        self._ask("done", [usage, *self._others])
        self._others = []

    def add(self, usage: Usage) -> None:
        """Count what another process spent on this phase."""
        self._others.append(usage)


@contextmanager
def _busy_thread() -> Iterator[Callable[[], float]]:
    """Run Python code without a pause, as a training loop may. Yields that thread's CPU clock."""
    running = True

    def spin() -> None:
        while running:
            pass

    thread = threading.Thread(target=spin, name="busy", daemon=True)
    thread.start()
    assert thread.ident
    clock = time.pthread_getcpuclockid(thread.ident)
    try:
        yield lambda: time.clock_gettime(clock)
    finally:
        running = False
        thread.join()


def main() -> None:
    from tests import loopback

    loopback.enforce()
    runner = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever a library prints must stay out of the messages.
    job: Job = pickle.load(sys.stdin.buffer)
    os.environ.update(job.environment)
    if job.cores:  # Before any client is imported, since they size their thread pools by it.
        os.sched_setaffinity(0, job.cores)
    clock = Clock(runner, job)
    try:
        clock.tell("claims", job.workload(connect(job), job, clock))
    except Missing as missing:
        clock.tell("missing", str(missing))


if __name__ == "__main__":
    main()
