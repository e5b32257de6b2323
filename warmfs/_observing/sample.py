"""Estimates how much was downloaded more than once, in a fixed 16 KiB. No I/O, no threads.

Downloads are cut into pieces, and each piece is hashed to a bucket and a rank. A bucket follows
only the piece of the highest rank that it has seen. That is a uniform sample of the distinct
pieces, and every process picks the same ones, so their samples can be merged.
"""

from array import array
from collections.abc import Iterator
from hashlib import blake2b
from typing import NamedTuple

_BUCKETS = 512  # The estimate of the distinct bytes is then good to about 5%.
_PIECE = 256 * 1024
_MASK = (1 << 64) - 1


class _Bucket(NamedTuple):
    rank: int
    """0 if the bucket is empty."""
    size: int
    first: int
    """The bytes of each process's first download of the piece."""
    total: int
    """The bytes of all its downloads."""


_WIDTH = len(_Bucket._fields)
SAMPLE_BYTES = _BUCKETS * _WIDTH * 8


class Downloads(NamedTuple):
    """Estimates, in bytes but for `pieces`."""

    total: float = 0
    repeated_within: float = 0
    """Downloaded again by a process that had downloaded them before."""
    repeated_across: float = 0
    """Downloaded by a process after another had."""
    distinct: float = 0
    pieces: float = 0
    """How many files, or parts of larger files, the distinct bytes are."""


class Sample:
    """Threads add to it without a lock. A lost update only blurs an estimate."""

    def __init__(self, data: bytes = bytes(SAMPLE_BYTES)) -> None:
        self.cells = array("Q", data)

    def add(self, key: str, start: int, stop: int) -> None:
        """Note a download of this range of the version that `key` names."""
        digest = blake2b(key.encode(errors="surrogatepass"), digest_size=8).digest()
        seed, cells = int.from_bytes(digest), self.cells
        while start < stop:
            size = min(stop - start, _PIECE - start % _PIECE)
            rank = _mix((seed + start) & _MASK)
            at = rank % _BUCKETS * _WIDTH
            if rank >= cells[at]:
                known, total = (cells[at + 1], cells[at + 3]) if rank == cells[at] else (0, 0)
                known = max(known, size)
                cells[at : at + _WIDTH] = array("Q", (rank, known, known, total + size))
            start += size

    def __add__(self, other: "Sample") -> "Sample":
        """The downloads of two sets of processes that have none in common."""
        merged = Sample(b"")
        for a, b in zip(self._buckets(), other._buckets(), strict=True):
            if a.rank == b.rank:
                merged.cells.extend(
                    (a.rank, max(a.size, b.size), a.first + b.first, a.total + b.total)
                )
            else:
                merged.cells.extend(max(a, b))
        return merged

    def since(self, earlier: "Sample") -> Downloads:
        """The downloads that came after `earlier`, which is an older state of this sample."""
        total = first = new = distinct = pieces = 0
        distance = 0.0
        for now, then in zip(self._buckets(), earlier._buckets(), strict=True):
            distance += 1 - now.rank / (_MASK + 1)
            _, size_then, first_then, total_then = then if then.rank == now.rank else (0, 0, 0, 0)
            if now.total > total_then:
                total, first = total + now.total - total_then, first + now.first - first_then
                new, distinct, pieces = new + now.size - size_then, distinct + now.size, pieces + 1
        if not pieces:
            return Downloads()
        # The more pieces fall into a bucket, the nearer its highest rank comes to the top. So
        # the mean distance from the top tells how many pieces each sampled one stands for.
        weight = _BUCKETS / max(distance, 1e-9)
        counts = (total, total - first, first - new, distinct, pieces)
        return Downloads(*(count * weight for count in counts))

    def _buckets(self) -> Iterator[_Bucket]:
        return map(_Bucket, *(self.cells[column::_WIDTH] for column in range(_WIDTH)))


def _mix(number: int) -> int:
    """The finaliser of SplitMix64, which makes neighbouring numbers look unrelated."""
    number = (number ^ number >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    number = (number ^ number >> 27) * 0x94D049BB133111EB & _MASK
    return number ^ number >> 31
