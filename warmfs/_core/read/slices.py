"""Reads that need no handle: a slice of a file, or many slices of one."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from warmfs._core.read.opening import open_version
from warmfs._core.read.version import Version
from warmfs._core.store import Store
from warmfs.cache._fetch import Stream
from warmfs.cache._gather import Span
from warmfs.cache._readahead import MAX_WINDOW
from warmfs.cache._source import Urgency
from warmfs.errors import ChecksumError, FileChangedError

T = TypeVar("T")

Bounds = tuple[int | None, int | None]

# Nothing has reached the caller yet, so a read that meets an overwrite or a flipped bit can
# simply start again. A few times is enough to tell bad luck from a file that stays damaged.
RESTARTS = 3


def restarting(read: Callable[[], T]) -> T:
    for _ in range(RESTARTS):
        try:
            return read()
        except (FileChangedError, ChecksumError):
            continue
    return read()


def pin_for(store: Store, path: str, revision: str | None, bounds: Bounds) -> Version:
    start, end = bounds[0] or 0, bounds[1]
    stop = sys.maxsize if end is None or end < 0 else max(end, start + 1)
    return open_version(store, path, revision, min(start, sys.maxsize >> 1), stop)


def resolve(bounds: Bounds, size: int) -> tuple[int, int]:
    """Offsets, by the rules of a Python slice."""
    start, stop, _ = slice(*bounds).indices(size)
    return start, max(start, stop)


def read_slice(version: Version, start: int, stop: int) -> bytes:
    verifier = version.verifier() if start == 0 and stop == version.size else None
    return version.store.blocks.read(version, start, stop - start, None, verifier)


def read_slices(
    store: Store, path: str, revision: str | None, slices: Sequence[Bounds]
) -> list[bytes]:
    """The slices, all of one version. Their requests merge and overlap."""

    def read() -> list[bytes]:
        if len(slices) == 1:
            version = pin_for(store, path, revision, slices[0])
            return [read_slice(version, *resolve(slices[0], version.size))]
        version = open_version(store, path, revision, start=-1)
        ranges = [resolve(bounds, version.size) for bounds in slices]
        if store.blocks.enabled:
            found = {span: read_slice(version, *span) for span in requested_ahead(version, ranges)}
        else:
            found = _read_uncached(version, ranges)
        return [found[span] for span in ranges]

    return restarting(read)


def _read_uncached(
    version: Version, ranges: Iterable[tuple[int, int]]
) -> dict[tuple[int, int], bytes]:
    spans = [Span(version, a, memoryview(bytearray(b - a))) for a, b in sorted(set(ranges))]
    for _ in version.store.blocks.gather(spans):
        pass
    return {(span.start, span.stop): span.out.tobytes() for span in spans}


def merge(ranges: Iterable[tuple[int, int]], block_size: int) -> list[tuple[int, int]]:
    """Sorted ranges, joined wherever no whole block lies between them, up to half a window."""
    merged: list[tuple[int, int]] = []
    for start, stop in ranges:
        if start >= stop:
            continue
        if merged:
            first, last = merged[-1]
            adjacent = start // block_size <= -(-last // block_size)
            if adjacent and stop - first <= MAX_WINDOW // 2:
                merged[-1] = (first, max(last, stop))
                continue
        merged.append((start, stop))
    return merged


def requested_ahead(
    version: Version, ranges: Iterable[tuple[int, int]]
) -> Iterator[tuple[int, int]]:
    """The distinct ranges in file order, while the blocks of those to come are fetched."""
    blocks, stream, ordered = version.store.blocks, Stream(), sorted(set(ranges))
    waiting = merge(ordered, blocks.block_size)[::-1]
    try:
        for span in ordered:
            while waiting:
                start, stop = waiting[-1]
                start, stop = max(start, span[0]), min(stop, start + MAX_WINDOW)
                if not blocks.request(version, start, stop, stream, Urgency.WANTED):
                    break
                waiting.pop()
            yield span
    finally:
        stream.closed = True
