"""An endless seeded stream. All benchmark data is cut from it, so any part can be checked."""

import random
from collections.abc import Iterator
from typing import Any, NamedTuple

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30

# The same stream as the simulated store's `put_seeded`. The period is prime, so data from a wrong
# offset does not compare equal.
_PERIOD = 1_048_573
_TWO_PERIODS = random.Random(0).randbytes(_PERIOD) * 2


class Claim(NamedTuple):
    """That some data is `size` bytes of the stream from `start`."""

    start: int
    size: int
    intact: bool | None
    """None for a write, which the runner checks in the store."""
    stored_as: str | None = None


def claim(start: int, size: int, data: Any) -> Claim:
    return Claim(start, size, memoryview(data).nbytes == size and matches(start, data))


def matches(start: int, data: Any) -> bool:
    """Whether a contiguous buffer equals the stream from `start`.

    `startswith` compares at the speed of memory and keeps the GIL. A checksum that released it
    would wait a switch interval for each chunk beside a busy thread, and the row would time that.
    """
    view, offset = memoryview(data).cast("B"), start % _PERIOD
    for index in range(0, len(view), _PERIOD):
        if not _TWO_PERIODS.startswith(view[index : index + _PERIOD], offset):
            return False
    return True


class Checker:
    """Compares consecutive chunks with the stream from `start`."""

    def __init__(self, start: int = 0) -> None:
        self._start = self._position = start
        self._intact = True

    def feed(self, chunk: Any) -> None:
        self._intact &= matches(self._position, chunk)
        self._position += len(chunk)

    def claim(self, size: int) -> Claim:
        return Claim(self._start, size, self._intact and self._position == self._start + size)


def cut(start: int, size: int) -> bytearray:
    return bytearray().join(pieces(start, size))


def pieces(start: int, size: int) -> Iterator[memoryview]:
    period = memoryview(_TWO_PERIODS)[start % _PERIOD :][:_PERIOD]
    for index in range(0, size, _PERIOD):
        yield period[: size - index]
