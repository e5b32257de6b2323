"""Calls floor.c. The whole loop is one call, made without the GIL."""

import ctypes
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ExtensionFileLoader

import pycurl  # noqa: F401  It loads and initialises libcurl.

from benchmarks.job import BUCKET, Job
from benchmarks.memory import huge_pages
from benchmarks.source import KIB, MIB

_RANGE = 16 * MIB
_FILES_IN_FLIGHT = 32


class _Transfer(ctypes.Structure):
    _fields_ = (
        ("url", ctypes.c_char_p),
        ("range", ctypes.c_char_p),
        ("target", ctypes.c_void_p),
        ("size", ctypes.c_size_t),
        ("filled", ctypes.c_size_t),
    )


class Floor:
    """Each `plan_` method returns the call to time, which returns all the bytes end to end."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._library = ctypes.CDLL(job.tool)
        extension = next(
            module.__loader__.path
            for name, module in sys.modules.items()
            if name.startswith("pycurl") and isinstance(module.__loader__, ExtensionFileLoader)
        )
        if not self._library.floor_open(extension.encode()):
            raise OSError(f"cannot reach libcurl through {extension}")

    def read(self, name: str) -> memoryview:
        return self.plan_files([(name, 4 * KIB)])()

    def plan_object(self, name: str, size: int) -> Callable[[], memoryview]:
        spans = [(start, min(_RANGE, size - start)) for start in range(0, size, _RANGE)]
        ranges = [(name, f"{start}-{start + n - 1}".encode(), n) for start, n in spans]
        return self._plan(ranges, self._job.connections)

    def plan_files(self, sizes: Sequence[tuple[str, int]]) -> Callable[[], memoryview]:
        return self._plan([(name, None, size) for name, size in sizes], _FILES_IN_FLIGHT)

    def _plan(
        self, requests: Sequence[tuple[str, bytes | None, int]], in_flight: int
    ) -> Callable[[], memoryview]:
        memory = huge_pages(sum(size for _, _, size in requests))
        address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        transfers = (_Transfer * len(requests))()
        for index, (name, span, size) in enumerate(requests):
            url = f"{self._job.url}/{BUCKET}/{name}".encode()
            transfers[index] = _Transfer(url, span, address, size, 0)
            address += size
        ca_file = self._job.ca_file.encode() if self._job.ca_file else None

        def fetch() -> memoryview:
            if code := self._library.floor_fetch(transfers, len(transfers), in_flight, ca_file):
                raise OSError(f"libcurl failed with code {code}")
            return memory

        return fetch


connect = Floor
