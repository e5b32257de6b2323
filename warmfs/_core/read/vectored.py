"""Fills many buffers from many files at once, as loading a checkpoint does."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from warmfs._core.read.slices import read_in_order
from warmfs._core.read.version import Version
from warmfs._util.checksums import Bytes
from warmfs.cache._blocks import BlockCache
from warmfs.cache._source import Memo, Range
from warmfs.cache._stream import Stream


class Extent(NamedTuple):
    """`out`, a flat writable view of bytes, is to hold what `version` has from `offset`."""

    version: Version
    offset: int
    out: memoryview


class _ExtentObserver(NamedTuple):
    """Calls `on_done` when the last byte of an extent has been copied."""

    on_done: Callable[[int], object]
    number: int
    stop: int

    def feed(
        self, start: int, data: Bytes, memo: Memo | None = None, crc32c: int | None = None
    ) -> None:
        if start + len(data) == self.stop:
            self.on_done(self.number)


def read_vectored(
    extents: Sequence[Extent],
    on_done: Callable[[int], object] | None = None,
    *,
    keep: bool = False,
    owner: Stream | None = None,
) -> None:
    """Fill every extent, with parallel requests straight into the buffers.

    Cached blocks are used, but only `keep` adds any to this process's cache. `on_done` gets each
    extent's index once it is filled, on this thread. Without `keep`, another thread can cancel the
    read by closing `owner`. After a return or an error, nothing writes to the buffers.

    A caller that reads whole files this way must verify them: see `Version.unordered_verifier`.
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
        version, ranges = extents[numbers[0]].version, []
        for number in numbers:
            _, start, out = extents[number]
            stop = start + len(out)
            observer = _ExtentObserver(on_done, number, stop) if on_done else None
            ranges.append(Range(version, start, stop, out, observer))
        blocks = version.store.blocks
        if keep and blocks.enabled and not blocks.shared:
            _read_through_cache(version, ranges)
        else:
            uncached[blocks] += ranges
    for blocks, ranges in uncached.items():
        blocks.read_ranges(ranges, owner, cache=False)


def _read_through_cache(version: Version, ranges: list[Range]) -> None:
    by_bounds: dict[tuple[int, int], list[Range]] = defaultdict(list)
    for part in ranges:
        by_bounds[part.start, part.stop].append(part)
    read_in_order(
        version, by_bounds, lambda each: version.store.blocks.read_ranges(by_bounds[each])
    )
