"""How ranges of a file are joined into requests, and how large those are."""

from collections.abc import Callable, Iterable

_MIB = 1024 * 1024

# Reading through a gap this small is cheaper than another request.
_MAX_GAP = 32 * 1024
# Splitting further than this saves under 10 ms at 100 MB/s, and requests are billed.
_MIN_REQUEST = 1 * _MIB
# A request this large spends more time moving bytes than waiting for the first.
STREAM_REQUEST = 4 * _MIB
# For bytes that are all wanted at once, where no reader waits for the first of them.
BULK_REQUEST = 8 * _MIB
# A read is split into about this many requests. They grow beyond `STREAM_REQUEST` only once there
# would be more than `_BULK_REQUESTS` of them.
_REQUESTS_PER_WINDOW = 16
_BULK_REQUESTS = 60


def are_neighbours(stop: int, start: int, block_size: int) -> bool:
    """Whether a range that ends at `stop` is best fetched together with one from `start`.

    `block_size` is the unit in which the bytes are fetched anyway, or 1.
    """
    return start - stop <= _MAX_GAP or start // block_size <= -(-stop // block_size)


def merge(ranges: Iterable[tuple[int, int]], block_size: int) -> list[tuple[int, int]]:
    """Join the neighbours among sorted ranges, and leave out the empty ones."""
    return _merge(ranges, lambda stop, start: are_neighbours(stop, start, block_size))


def merge_touching(ranges: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """As `merge`, without reading through any gap."""
    return _merge(ranges, lambda stop, start: start <= stop)


def _merge(
    ranges: Iterable[tuple[int, int]], joins: Callable[[int, int], bool]
) -> list[tuple[int, int]]:
    merged: list[tuple[int, int]] = []
    for start, stop in ranges:
        if start >= stop:
            continue
        if merged and joins(merged[-1][1], start):
            merged[-1] = (merged[-1][0], max(merged[-1][1], stop))
        else:
            merged.append((start, stop))
    return merged


def request_size(total: int, block_size: int, largest: int = STREAM_REQUEST) -> int:
    """The size of the requests into which `total` bytes are best split.

    It is a power of two times `block_size`, so that requests of any size line up with each other
    and with the files of the shared tier.
    """
    size = min(max(total // _REQUESTS_PER_WINDOW, _MIN_REQUEST), STREAM_REQUEST)
    size = min(max(size, total // _BULK_REQUESTS), largest)
    return block_size << max((size // block_size).bit_length() - 1, 0)


def request_stop(start: int, stop: int, size: int) -> int:
    """Where the first request for a range ends: at a multiple of `size`, unless one does it all."""
    return stop if stop - start <= size else (start // size + 1) * size
