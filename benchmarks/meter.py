"""CPU time and peak memory of this process. It needs only the standard library."""

import resource
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class Usage(NamedTuple):
    start: float
    end: float
    """On the monotonic clock, which processes share."""
    cpu: float
    """Seconds, those of finished children included."""
    memory: int
    """How far resident memory rose above its level at the start."""


class Meter:
    def __init__(self, excluded_cpu: Callable[[], float] = lambda: 0.0) -> None:
        """`excluded_cpu` reads the CPU clock of a thread that is no part of the client."""
        self._excluded_cpu = excluded_cpu
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")  # Forget the peak so far.
        self._memory = _peak_memory()
        self._cpu = _cpu() - excluded_cpu()
        self._start = time.monotonic()

    def read(self) -> Usage:
        end = time.monotonic()
        cpu = _cpu() - self._excluded_cpu() - self._cpu
        return Usage(self._start, end, cpu, _peak_memory() - self._memory)


def _cpu() -> float:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def _peak_memory() -> int:
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
