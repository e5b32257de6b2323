"""The block cache. Three operations serve every reader: `peek`, `read_ranges` and `prefetch`."""

import math
import time
from collections.abc import Callable, Sequence
from functools import partial

from warmfs._util.checksums import Bytes
from warmfs._util.reentry import entry_point, is_reentered
from warmfs.cache._cached_read import CachedRead
from warmfs.cache._direct_read import CachedReader, read_directly
from warmfs.cache._guard import DO_NOTHING
from warmfs.cache._loader import Loader, start
from warmfs.cache._policies.sub_blocks import (
    exact_sizes,
    prefers_sub_blocks,
    split_exact,
    sub_block_size,
)
from warmfs.cache._request import Request
from warmfs.cache._shared import SharedSource, SharedTier
from warmfs.cache._source import Priority, Range, Source, SourceWrapper
from warmfs.cache._stream import Stream
from warmfs.cache._sweeper import Sweeper
from warmfs.cache._table import BlockTable


def _sub_block_key(source: Source, size: int) -> str:
    """Sub-blocks are stored apart from blocks, since an index depends on the size."""
    return f"~{size}~{source.key}"


class BlockCache:
    """Safe to share between threads, to use on both sides of a fork, and to re-enter."""

    def __init__(
        self,
        table: BlockTable,
        block_size: int,
        max_staleness: float = 0,
        clock: Callable[[], float] = time.monotonic,
        shared: SharedTier | None = None,
    ) -> None:
        """Blocks are dropped once they are `max_staleness` seconds old; 0 means never."""
        self.table = table
        self.block_size = block_size
        self.shared = shared
        self.enabled = 0 < block_size <= table.max_bytes
        self.largest_read = max(table.first_use_bytes, block_size)
        """A larger read bypasses the cache.

        Caching it would cost a second copy and evict everything else, and the next read would evict
        it in turn.
        """
        self.loader = Loader(table, clock)
        self._max_staleness = max_staleness
        self._sweeper = Sweeper(self)
        # The shared tier deals in whole blocks.
        self._sub_block_size = 0 if shared else sub_block_size(block_size)
        self._exact_sizes = [block_size] if shared else exact_sizes(block_size)

    def peek(self, source: Source, start: int, size: int) -> bytes | None:
        """The bytes, if one protected block holds them all. It takes no lock, and never waits."""
        table = self.table
        blocks = table.versions.get(source.key)
        if blocks is None or self._max_staleness:
            return self.shared.peek(source, start, size) if self.shared else None
        block = blocks.get(start // self.block_size)
        start %= self.block_size
        if block is None or block.queue is not table.protected or start + size > block.size:
            return None
        block.used = table.tick = table.tick + 1
        table.touched.add(block)
        counters = source.counters
        counters.hits += 1
        counters.bytes_served += size
        start += block.offset
        return block.slab[start : start + size].tobytes()

    @entry_point
    def read_ranges(
        self, ranges: Sequence[Range], stream: Stream | None = None, cache: bool = True
    ) -> None:
        """Fill the ranges, which are sorted within each source, and show them to their observers.

        Nothing writes to their buffers after this returns or raises. `stream` carries read-ahead
        from one call to the next. Without `cache`, blocks that are here are used, and none is
        added to this process's cache; closing `stream` then makes this raise `Cancelled`.
        """
        try:
            if is_reentered() or not self.enabled:
                parts = [(part, None) for part in ranges if part.out is not None]
                read_directly(parts, 1, owner=None if cache else stream)
            elif cache:
                for part in ranges:
                    if part.out is not None and part.stop - part.start > self.largest_read:
                        self._read_uncached([part])
                    else:
                        self._read(part, stream)
            else:
                self._read_uncached(ranges, stream)
        except BaseException:
            self.recover()
            raise
        for part in ranges:
            if part.out is not None:
                part.source.counters.bytes_served += part.stop - part.start

    @entry_point
    def prefetch(
        self, source: Source, ranges: Sequence[tuple[int, int]], priority: Priority, stream: Stream
    ) -> int:
        """Start fetching ranges for `stream`, in order and as far as there is room. Never waits.

        Returns how many of them are cached or on their way.
        """
        if is_reentered() or not self.enabled:
            return 0
        return self.request(source, ranges, priority, stream)

    def request(
        self, source: Source, ranges: Sequence[tuple[int, int]], priority: Priority, stream: Stream
    ) -> int:
        """As `prefetch`, from inside an entry point."""
        source, loader = self._wrap(source), self.loader
        try:
            for count, (first, stop) in enumerate(ranges):
                stop, requests = min(stop, source.size), list[Request]()
                while first < stop:
                    stored = source.read_stored(Range(source, first, stop, None), None)
                    if stored == first:
                        break
                    first = stored
                reached = first
                for inner, low, high, size in self._parts(source, first, stop):
                    arguments = (inner, size, stream, requests, low, high, priority)
                    if (reached := loader.guard.run(loader.prefetch, *arguments)) < high:
                        break
                start(requests)
                if reached < stop:
                    return count
        except BaseException:
            self.recover()
            raise
        return len(ranges)

    def adopt(self, source: Source, start: int, stop: int, stream: Stream) -> Request | None:
        """Claim whole blocks for a download of the caller's own, or as many as have room.

        The caller sets the request's `started`, and must `end` it.
        """
        loader = self.loader
        return loader.guard.run(loader.adopt, source, self.block_size, start, stop, stream)

    def insert(self, source: Source, data: Bytes, stream: Stream | None) -> None:
        """Store a file's first block, which `stream` is going to read, or which has been read."""
        if self.shared:
            self.shared.publish(source, 0, memoryview(data))
        self.loader.guard.run(self.loader.insert, source, data, stream)
        if self._max_staleness:
            self._sweeper.start()

    def has(self, source: Source, start: int | None = None) -> bool:
        """Whether the block at `start`, or without it any block, is cached or on its way."""
        if not self.enabled:
            return False
        index = (start or 0) // self.block_size
        blocks = self.table.versions.get(source.key)
        if blocks and (start is None or index in blocks):
            return True
        return self.shared is not None and self.shared.present(source, index) > 0

    def remove_file(self, file: str, unless: Callable[[str], bool] = lambda key: False) -> None:
        """Drop every version of a file. Requests in flight still serve those who wait for them."""

        def remove() -> None:
            for key in self.table.keys_of(file):
                if not unless(key):
                    self.table.remove_version(key)

        if self.table.keys_of(file):
            self.loader.guard.run_or_defer(remove)

    def flush(self) -> None:
        """Drop every block."""
        self._remove_loaded_before(math.inf)

    def prune(self) -> None:
        """Drop the blocks that are older than `max_staleness`."""
        if self._max_staleness:
            self._remove_loaded_before(self.loader.clock() - self._max_staleness)

    def recover(self) -> None:
        """Release what a call that was cut short had claimed, and not yet requested."""
        self.loader.guard.needs_repair = True
        self.loader.guard.run_or_defer(DO_NOTHING)

    def _wrap(self, source: Source) -> Source:
        return SharedSource(source, self.shared) if self.shared else source

    def _read(self, part: Range, stream: Stream | None) -> None:
        source, first, stop = part[:3]
        if first >= stop:
            return
        if source.exact:
            for inner, low, high, size in self._parts(source, first, stop):
                self._read_blocks(part.cut(low, high)._replace(source=inner), size, None)
            return
        if stream:
            stream.observe(first, stop)
        if (size := self._sub_block_size) and self._wants_sub_blocks(part, stream):
            self._read_blocks(part._replace(source=self._with_block_size(source, size)), size, None)
        else:
            self._read_blocks(part, self.block_size, stream)

    def _parts(self, source: Source, start: int, stop: int) -> list[tuple[Source, int, int, int]]:
        """The source, start, stop and block size of each part in which a range is cached."""
        if not source.exact:
            return [(source, start, stop, self.block_size)]
        sources = {size: self._with_block_size(source, size) for size in self._exact_sizes}
        cached = {size: self.table.versions.get(each.key, ()) for size, each in sources.items()}
        return [(sources[part[2]], *part) for part in split_exact(start, stop, cached)]

    def _with_block_size(self, source: Source, size: int) -> Source:
        """The source under the key that its blocks, or sub-blocks, of this size are stored by."""
        if size == self.block_size:
            return source
        divided = SourceWrapper(source)
        divided.key = _sub_block_key(source, size)
        return divided

    def _read_blocks(self, part: Range, size: int, stream: Stream | None) -> None:
        source, first, stop, out, observer = part
        if self._max_staleness:
            self._expire(source, range(first // size, -(-stop // size)))
        part, reader = Range(self._wrap(source), first, stop, out, observer), stream or Stream()
        try:
            CachedRead(self.loader, size, part, reader).run()
        finally:
            if stream is None:
                reader.close()

    def _wants_sub_blocks(self, part: Range, stream: Stream | None) -> bool:
        source, versions = part.source, self.table.versions
        scattered = bool(stream and stream.read_ahead and stream.read_ahead.scattered)
        sub_blocks = versions.get(_sub_block_key(source, self._sub_block_size), ())
        if not (scattered or sub_blocks):
            return False
        blocks, size = versions.get(source.key, ()), self.block_size
        bounds = (part.start, part.stop, source.size)
        return prefers_sub_blocks(*bounds, size, blocks, sub_blocks, scattered)

    def _read_uncached(self, ranges: Sequence[Range], owner: Stream | None = None) -> None:
        """Copy the blocks that are cached, and fetch the rest straight into the buffers."""
        parts: list[tuple[Range, CachedReader | None]] = []
        size, through_cache = self.block_size, partial(self._read, stream=None)
        wrapped = {source: self._wrap(source) for source in {part.source for part in ranges}}
        for part in ranges:
            present, first = self.table.versions.get(part.source.key, ()), part.start
            missing = part._replace(source=wrapped[part.source]) if self.shared else part
            while first < part.stop:
                index, stop = first // size, part.stop
                if present:
                    later = range(index + 1, -(-stop // size))
                    edges = (at for at in later if (at in present) != (index in present))
                    stop = min(stop, next(edges, later.stop) * size)
                if index in present:
                    parts.append((part.cut(first, stop), through_cache))
                else:
                    parts.append((missing.cut(first, stop), None))
                first = stop
        read_directly(parts, size, self.shared.window if self.shared else math.inf, owner)

    def _remove_loaded_before(self, moment: float) -> None:
        def remove() -> None:
            for block in self.table:
                if (block.loaded_at if block.loaded else self.loader.clock()) < moment:
                    self.table.remove(block)

        self.loader.guard.run_or_defer(remove)
        self.loader.guard.run_or_defer(partial(self.loader.arena.collect, 0))

    def _expire(self, source: Source, indexes: range) -> None:
        """Drop the stale ones among the blocks that are about to be read."""

        def remove() -> None:
            oldest = self.loader.clock() - self._max_staleness
            for index in indexes:
                block = self.table.get(source.key, index)
                if block and block.loaded and block.loaded_at < oldest:
                    self.table.remove(block)

        self.loader.guard.run(remove)
        self._sweeper.start()
