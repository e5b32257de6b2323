"""Reads that need no handle: a slice of a file, or many slices of one."""

import sys
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from warmfs._core.read.opening import MAX_FIRST_READ, Opening, open_version
from warmfs._core.read.parquet.files import for_ranges
from warmfs._core.read.version import Version
from warmfs._core.store import Store
from warmfs.cache._policies.ranges import merge, merge_touching
from warmfs.cache._policies.readahead import largest_window
from warmfs.cache._source import Priority, Range
from warmfs.cache._stream import Stream
from warmfs.errors import ChecksumError, FileChangedError
from warmfs.plugins import FileStat

T = TypeVar("T")

Bounds = tuple[int | None, int | None]
"""The ends of a Python slice."""

_WHOLE = (None, None)

RESTARTS = 3
"""Before anything has reached the caller, a read that meets an overwrite or a flipped bit can
simply start again. A few times is enough to tell bad luck from a file that stays damaged."""


def restarting(read: Callable[..., T], *arguments: object) -> T:
    for _ in range(RESTARTS):
        try:
            return read(*arguments)
        except (FileChangedError, ChecksumError):
            continue
    return read(*arguments)


def first_read(bounds: Bounds) -> tuple[int, int]:
    """The range to give an `Opening`. Its start is negative if that depends on the size."""
    start, end = min(bounds[0] or 0, sys.maxsize >> 1), bounds[1]
    return start, sys.maxsize if end is None or end < 0 else max(end, start + 1)


def resolve(bounds: Bounds, size: int) -> tuple[int, int]:
    """Offsets, by the rules of a Python slice."""
    start, stop, _ = slice(*bounds).indices(size)
    return start, max(start, stop)


def read_if_cached(store: Store, path: str) -> bytes | None:
    """A whole small file, if it is cached and known to be current. It never waits for the store.

    This is much faster than handing the read to another thread, so try it first.
    """
    blocks = store.blocks
    if not (blocks.shared or blocks.table.keys_of(store.file_key(path))):
        return None

    def read(stat: FileStat) -> bytes | None:
        version = Version(store, stat)
        return blocks.peek(version, 0, stat.size) if stat.size and version.arrives_whole else None

    return store.read_if_current(path, read)


def read_slice(store: Store, path: str, revision: str | None, bounds: Bounds) -> bytes:
    """A slice of the current version."""
    data = restarting(try_slice, store, path, revision, bounds, sys.maxsize)
    assert data is not None
    return data


def try_slice(
    store: Store, path: str, revision: str | None, bounds: Bounds, limit: int
) -> bytes | None:
    """As `read_slice`, without restarts. A slice of more than `limit` bytes gives None."""
    if bounds == _WHOLE and not revision and (cached := read_if_cached(store, path)):
        return cached
    stream = Stream()
    try:
        start, stop = first_read(bounds)
        if stop - start > limit:  # It may never be read, so only one request is made for it.
            stop = start + MAX_FIRST_READ
        opening = Opening(store, path, revision, stream, start, stop, take_small=True)
        version = opening.run()
        if opening.content is not None:
            data = opening.content[bounds[0] : bounds[1]]
            store.counters.bytes_served += len(data)
            return data
        start, stop = resolve(bounds, version.size)
        version = for_ranges(version) if start else version
        return _read(version, start, stop, stream) if stop - start <= limit else None
    finally:
        stream.close()


def read_slices(
    store: Store, path: str, revision: str | None, slices: Sequence[Bounds]
) -> list[bytes]:
    """The slices, all of one version. Their requests merge and overlap."""
    if len(slices) == 1:
        return [read_slice(store, path, revision, slices[0])]

    def read() -> list[bytes]:
        version = for_ranges(open_version(store, path, revision))
        ranges = [resolve(bounds, version.size) for bounds in slices]
        if store.blocks.enabled:
            found = read_in_order(version, ranges, lambda each: _read(version, *each))
        else:
            found = _read_uncached(version, ranges)
        return [found[each] for each in ranges]

    return restarting(read)


def _read(version: Version, start: int, stop: int, stream: Stream | None = None) -> bytes:
    verifier = version.verifier() if stop - start == version.size else None
    return version.read(start, stop - start, stream, verifier)


def _read_uncached(
    version: Version, ranges: Iterable[tuple[int, int]]
) -> dict[tuple[int, int], bytes]:
    buffers = {(start, stop): bytearray(stop - start) for start, stop in sorted(set(ranges))}
    whole = (0, version.size)
    version.store.blocks.read_ranges(
        [
            Range(version, *each, memoryview(out), version.verifier() if each == whole else None)
            for each, out in buffers.items()
        ],
        cache=False,
    )
    return {each: bytes(buffers.pop(each)) for each in list(buffers)}


def read_in_order(
    version: Version, ranges: Iterable[tuple[int, int]], read: Callable[[tuple[int, int]], T]
) -> dict[tuple[int, int], T]:
    """`read` each distinct range in file order, while the blocks of those to come are fetched.

    It is not a generator, which after a failed read would be left to the garbage collector.
    """
    found = {}
    blocks, stream, ordered = version.store.blocks, Stream(), sorted(set(ranges))
    # Prefetch in steps, so that a step which finds no room can be tried again after some reads.
    step = largest_window(version.concurrency) // 2
    merged = merge_touching(ordered) if version.exact else merge(ordered, blocks.block_size)
    waiting = [
        (offset, min(offset + step, stop))
        for start, stop in merged
        for offset in range(start, stop, step)
    ][::-1]
    try:
        for current in ordered:
            while waiting:
                start, stop = waiting[-1]
                rest = [(max(start, current[0]), stop)]
                if not blocks.prefetch(version, rest, Priority.UPCOMING, stream):
                    break
                waiting.pop()
            found[current] = read(current)
    finally:
        stream.close()
    return found
