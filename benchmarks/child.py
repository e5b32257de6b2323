"""A client's process. It takes a job from the runner, and starts each phase on its word."""

import gc
import mmap
import os
import pickle
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from benchmarks.clients import connect
from benchmarks.meter import Meter, Usage
from benchmarks.model import Job
from warmfs.testing._server._wire import allocate


class Clock:
    def __init__(self, runner: IO[bytes], touch: int) -> None:
        self._runner = runner
        self._touch = touch
        self._others: list[Usage] = []

    def tell(self, *message: Any) -> None:
        pickle.dump(message, self._runner)
        self._runner.flush()

    @contextmanager
    def __call__(self, phase: str = "") -> Iterator[None]:
        """Time a phase. Processes that run a job together start it together."""
        if self._touch:
            _touch_memory(self._touch)
            self._touch = 0
            gc.collect()
        self.tell("ready", phase)
        if not sys.stdin.buffer.readline():
            sys.exit("the runner has gone")
        meter = Meter()
        yield
        self.tell("done", [meter.read(), *self._others])
        self._others = []

    def add(self, usage: Usage) -> None:
        """Count what another process spent on this phase."""
        self._others.append(usage)


def _touch_memory(size: int) -> None:
    """A virtual machine's first touch of a page is very slow, and would fall on whoever ran first.

    The kernel hands these pages out again once they are free. Small pages come from other free
    lists than huge ones, so both kinds are touched.
    """
    regions = [allocate(size), memoryview(mmap.mmap(-1, size // 8 + 1, flags=mmap.MAP_PRIVATE))]
    for region in regions:
        pages = region[:: mmap.PAGESIZE]
        pages[:] = bytes(len(pages))


def main() -> None:
    from tests import loopback

    loopback.enforce()
    runner = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever a library prints must stay out of the messages.
    job: Job = pickle.load(sys.stdin.buffer)
    os.environ.update(job.environment)
    clock = Clock(runner, job.touch)
    clock.tell("claims", job.workload(connect(job), job, clock))


if __name__ == "__main__":
    main()
