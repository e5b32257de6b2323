"""Fills many buffers from many files at once, as loading a checkpoint does."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from warmfs._core.read.slices import prefetching
from warmfs._core.read.verify import Verifier
from warmfs._core.read.version import Version
from warmfs._util.checksums import Bytes
from warmfs.cache._blocks import BlockCache
from warmfs.cache._source import Memo, Range


class Extent(NamedTuple):
    """`out`, a flat writable view of bytes, is to hold what `version` has from `offset`."""

    version: Version
    offset: int
    out: memoryview


class _Progress(NamedTuple):
    """The observer of one extent."""

    verifier: Verifier | None
    on_done: Callable[[int], object] | None
    number: int
    stop: int

    def feed(
        self, start: int, data: Bytes, memo: Memo | None = None, crc32c: int | None = None
    ) -> None:
        if self.verifier:
            self.verifier.feed(start, data, memo, crc32c)
        if self.on_done and start + len(data) == self.stop:
            self.on_done(self.number)


def read_vectored(
    extents: Sequence[Extent], *, keep: bool = False, on_done: Callable[[int], object] | None = None
) -> None:
    """Fill every extent, with parallel requests straight into the buffers.

    Cached blocks are used, but only `keep` adds any to this process's cache. `on_done` gets each
    extent's index once it is filled, on this thread. A file that is read from end to end is checked
    against the store's checksum. After a return or an error, nothing writes to the buffers.
    """
    by_version: dict[str, list[int]] = defaultdict(list)
    for number, (version, offset, out) in enumerate(extents):
        if offset < 0 or offset + len(out) > version.size:
            path = version.stat.path
            raise ValueError(f"bytes {offset} to {offset + len(out)} lie outside {path!r}")
        if out:
            by_version[version.key].append(number)
        elif on_done:
            on_done(number)
    uncached: dict[BlockCache, list[Range]] = defaultdict(list)
    for numbers in by_version.values():
        numbers.sort(key=lambda number: extents[number].offset)
        version = extents[numbers[0]].version
        verifier, ranges = _verifier(version, [extents[number] for number in numbers]), []
        for number in numbers:
            _, start, out = extents[number]
            stop = start + len(out)
            ranges.append(
                Range(version, start, stop, out, _Progress(verifier, on_done, number, stop))
            )
        blocks = version.store.blocks
        if keep and blocks.enabled and not blocks.shared:
            _read_through_cache(version, ranges)
        else:
            uncached[blocks] += ranges
    for blocks, ranges in uncached.items():
        blocks.read_ranges(ranges, cache=False)


def _verifier(version: Version, extents: list[Extent]) -> Verifier | None:
    """One that has been fed the header, if the sorted extents cover all the rest of the file."""
    reached = header = extents[0].offset
    for _, offset, out in extents:
        if offset > reached:
            return None
        reached = max(reached, offset + len(out))
    blocks = version.store.blocks
    starts = range(0, header, blocks.block_size or header + 1)
    if reached < version.size or not all(blocks.has(version, start) for start in starts):
        return None
    if verifier := version.verifier():
        version.read(0, header, None, verifier)
    return verifier


def _read_through_cache(version: Version, ranges: list[Range]) -> None:
    by_bounds: dict[tuple[int, int], list[Range]] = defaultdict(list)
    for part in ranges:
        by_bounds[part.start, part.stop].append(part)
    for bounds in prefetching(version, by_bounds):
        version.store.blocks.read_ranges(by_bounds[bounds])
