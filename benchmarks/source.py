"""An endless seeded stream. All benchmark data is cut from it, so any part can be checked."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from warmfs._util.checksums import crc32c
from warmfs.testing._server._process import SEED_PERIOD, seeded_bytes

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30

_PERIOD = seeded_bytes(0, SEED_PERIOD)


class Claim(NamedTuple):
    """That some data is `size` bytes of the stream from `start`."""

    start: int
    size: int
    crc: int | None
    stored_as: str | None = None
    """For a write: the object whose checksum stands in for `crc`."""


def claim(start: int, size: int, data: Any) -> Claim:
    return Claim(start, size, checksum(data))


def checksum(data: Any, crc: int = 0) -> int:
    """Extend `crc` with any contiguous buffer."""
    return crc32c(data if isinstance(data, bytes) else memoryview(data).cast("B"), crc)


def cut(start: int, size: int) -> bytearray:
    return bytearray().join(_pieces(start, size))


def expected_crc(start: int, size: int) -> int:
    crc = 0
    for piece in _pieces(start, size):
        crc = crc32c(piece, crc)
    return crc


def _pieces(start: int, size: int) -> Iterator[memoryview]:
    stop = start + size
    while start < stop:
        piece = _PERIOD[start % SEED_PERIOD :][: stop - start]
        yield piece
        start += len(piece)
