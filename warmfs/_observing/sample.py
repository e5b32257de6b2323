"""Estimates how much was downloaded more than once, in a fixed 16 KiB. No I/O, no threads.

Downloads are cut into ranges of 256 KiB, and each is hashed to a bucket and a rank. A bucket
follows only the range of the highest rank that it has seen. That is a uniform sample of the
distinct ranges, and every process picks the same ones, so their samples can be merged.
"""

from array import array
from collections.abc import Iterator
from hashlib import blake2b
from typing import NamedTuple

_BUCKETS = 512  # The estimate of the distinct bytes is then good to about 5%.
_RANGE_BYTES = 256 * 1024
_MASK = (1 << 64) - 1


# A bucket is four numbers: the range's rank, or 0 if there is none; its size; the bytes of each
# process's first download of it; and the bytes of all its downloads.
_WIDTH = 4
SAMPLE_BYTES = _BUCKETS * _WIDTH * 8


class Downloads(NamedTuple):
    """Estimates. All but `ranges` are in bytes."""

    total: float = 0
    repeated_within: float = 0
    """Downloaded again by a process that had downloaded them before."""
    repeated_across: float = 0
    """Downloaded by a process after another had."""
    distinct: float = 0
    ranges: float = 0
    """How many files, or parts of larger files, the distinct bytes are."""


class DownloadSample:
    """Threads add to it without a lock. A lost update only blurs an estimate."""

    def __init__(self, data: bytes = bytes(SAMPLE_BYTES)) -> None:
        self.cells = array("Q", data)

    def add(self, key: str, start: int, stop: int) -> None:
        """Note a download of this range of the version that `key` names."""
        digest = blake2b(key.encode(errors="surrogatepass"), digest_size=8).digest()
        seed, cells = int.from_bytes(digest), self.cells
        while start < stop:
            size = min(stop - start, _RANGE_BYTES - start % _RANGE_BYTES)
            rank = _mix((seed + start) & _MASK)
            at = rank % _BUCKETS * _WIDTH
            if rank >= cells[at]:
                known, total = (cells[at + 1], cells[at + 3]) if rank == cells[at] else (0, 0)
                known = max(known, size)
                cells[at : at + _WIDTH] = array("Q", (rank, known, known, total + size))
            start += size

    def __add__(self, other: "DownloadSample") -> "DownloadSample":
        """The downloads of two sets of processes that have none in common."""
        merged = DownloadSample(self.cells.tobytes())
        for at, (rank, size, first, total) in enumerate(other._buckets()):
            if rank and rank >= merged.cells[cell := at * _WIDTH]:
                mine = merged.cells[cell : cell + _WIDTH]
                if rank == mine[0]:
                    size, first, total = max(size, mine[1]), first + mine[2], total + mine[3]
                merged.cells[cell : cell + _WIDTH] = array("Q", (rank, size, first, total))
        return merged

    def since(self, earlier: "DownloadSample") -> Downloads:
        """The downloads that came after `earlier`, which is an older state of this sample."""
        if self.cells == earlier.cells:
            return Downloads()
        total = first = new = distinct = ranges = 0
        for now, then in zip(self._buckets(), earlier._buckets(), strict=True):
            if now != then:
                rank, size, first_now, total_now = now
                _, size_then, first_then, total_then = then if then[0] == rank else (0, 0, 0, 0)
                total, first = total + total_now - total_then, first + first_now - first_then
                new, distinct, ranges = new + size - size_then, distinct + size, ranges + 1
        distance = _BUCKETS - sum(self.cells[::_WIDTH]) / (_MASK + 1)
        # The more ranges fall into a bucket, the nearer its highest rank comes to the top. So
        # the mean distance from the top tells how many ranges each sampled one stands for.
        weight = _BUCKETS / max(distance, 1e-9)
        counts = (total, total - first, first - new, distinct, ranges)
        return Downloads(*(count * weight for count in counts))

    def _buckets(self) -> Iterator[tuple[int, ...]]:
        return zip(*(self.cells[column::_WIDTH] for column in range(_WIDTH)), strict=True)


def _mix(number: int) -> int:
    """The finaliser of SplitMix64, which makes neighbouring numbers look unrelated."""
    number = (number ^ number >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    number = (number ^ number >> 27) * 0x94D049BB133111EB & _MASK
    return number ^ number >> 31
