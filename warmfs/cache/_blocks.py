"""The block cache: serves reads of any source from RAM, the shared tier or the source itself."""

import threading
import time
import weakref
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING

from warmfs._util.fork import reset_after_fork
from warmfs._util.memory import build_bytes
from warmfs.cache._fetch import Stream
from warmfs.cache._gather import Gather, Span, plan
from warmfs.cache._loader import Loader
from warmfs.cache._readahead import bulk_request_size
from warmfs.cache._slivers import MIN_SLIVER, SLIVERS_PER_BLOCK, Sliced, use_slivers
from warmfs.cache._source import Receiver, Source, Urgency
from warmfs.cache._table import BlockTable, FetchState
from warmfs.cache._verify import Verifier
from warmfs.cache._walk import Walk

if TYPE_CHECKING:
    from warmfs.cache._shared import SharedTier

_FINISHED = FetchState.FINISHED
# Reading through a gap this small is cheaper than another request.
_MAX_GAP = 32 * 1024


class BlockCache:
    """Safe to share between threads, and to use on both sides of a fork."""

    def __init__(
        self,
        table: BlockTable,
        block_size: int,
        max_staleness: float = 0,
        clock: Callable[[], float] = time.monotonic,
        shared: "SharedTier | None" = None,
        beside: Loader | None = None,
    ) -> None:
        """`beside` is the loader of another cache on the same table."""
        self.table = table
        self.block_size = block_size
        self.shared = shared
        self.enabled = 0 < block_size <= table.max_bytes
        self._max_staleness = max_staleness
        self.loader = Loader(table, block_size, max_staleness, clock, shared, beside)
        self._sweeping = False
        self._slivers = None
        sliver = block_size // SLIVERS_PER_BLOCK
        # The shared tier deals in whole blocks, and only they are swept.
        if sliver >= MIN_SLIVER and not (shared or max_staleness or beside):
            self._slivers = BlockCache(table, sliver, clock=clock, beside=self.loader)
        reset_after_fork(self)

    def _after_fork(self) -> None:
        self._sweeping = False

    def peek(self, source: Source, start: int, size: int) -> bytes | None:
        """The bytes, if one kept block holds them all. This is all that a warm small read runs."""
        table = self.table
        blocks = table.versions.get(source.key)
        if blocks is None or self._max_staleness:
            return self.shared.peek(source, start, size) if self.shared else None
        block = blocks.get(start // self.block_size)
        start %= self.block_size
        stop = start + size
        with self.loader.lock:
            if block is None or block.queue is not table.kept or stop > block.size:
                return None
            table.kept.blocks.move_to_end(block)
            block.used = table.tick = table.tick + 1
        counters = source.counters
        counters.hits += 1
        counters.bytes_served += size
        return block.view[start:stop].tobytes()

    def read(
        self,
        source: Source,
        start: int,
        size: int,
        stream: Stream | None = None,
        verifier: Verifier | None = None,
    ) -> bytes:
        """As `read_into`, into new bytes."""
        if source.size is not None:
            size = max(min(size, source.size - start), 0)
            if size == source.size <= self.block_size and (data := self._read_small(source)):
                if verifier:
                    verifier.feed(0, data)
                return data
        return build_bytes(size, lambda out: self.read_into(source, start, out, stream, verifier))

    def read_into(
        self,
        source: Source,
        start: int,
        out: memoryview,
        stream: Stream | None = None,
        verifier: Verifier | None = None,
    ) -> int:
        """Fill `out` from `start`, and return the count, which is short only at the file's end.

        Nothing writes to `out` after this returns or raises. `stream` carries read-ahead from one
        read to the next.
        """
        stop = start + len(out)
        if source.size is not None:
            stop = min(stop, source.size)
        if stop <= start:
            return 0
        if not self.enabled or (stop - start > self.table.max_bytes and not self.shared):
            self.read_around(source, start, out[: stop - start], verifier)
            return stop - start
        if stream:
            stream.observe(start, stop)
        scattered = bool(stream and stream.ahead and stream.ahead.scattered)
        if self._slivers and use_slivers(
            self.table, self.block_size, source, start, stop, scattered
        ):
            return self._slivers.read_into(Sliced(source), start, out, None, verifier)
        count = self._walk(source, start, stop, out, stream, verifier) - start
        source.counters.bytes_served += count
        return count

    def warm(self, source: Source, start: int, stop: int, stream: Stream) -> None:
        """Bring a range into the cache without copying it anywhere."""
        if self.enabled and start < stop:
            self._walk(source, start, stop, None, stream, None)

    def request(
        self, source: Source, start: int, stop: int, stream: Stream, urgency: Urgency
    ) -> bool:
        """Start fetching a range that nobody waits for yet. False if room ran out."""
        size = self.block_size
        while self.shared and start < stop and (held := self.shared.present(source, start // size)):
            start += held * size - start % size
        return self.loader.request(source, start, stop, stream, urgency)

    def read_around(
        self, source: Source, start: int, out: memoryview, verifier: Verifier | None = None
    ) -> None:
        """Fill all of `out` without adding to this process's cache."""
        with closing(self.gather([Span(source, start, out)])) as filled:
            for span in filled:
                if verifier:
                    verifier.feed(span.start, span.out)

    def gather(self, spans: Sequence[Span]) -> Generator[Span, None, None]:
        """Fill sorted spans, from blocks that are here and with parallel requests for the rest.

        Yields their parts in order, as each is filled. Close it before using the buffers.
        """
        parts = [part for span in spans for part in self._split_by_presence(span)]
        absent = [span for span, present in parts if not present]
        size = bulk_request_size(sum(len(span.out) for span in absent))
        gap = _MAX_GAP
        if self.shared:
            # It deals in whole blocks, so two requests must not share one.
            size, gap = max(size // self.block_size, 1) * self.block_size, self.block_size
        with Gather(plan(absent, size, gap), self.loader.fetch) as fetched:
            for span, present in parts:
                if present:
                    self._walk(span.source, span.start, span.stop, span.out, None, None)
                    yield span
                else:
                    while (part := next(fetched)).stop < span.stop:
                        yield part
                    yield part
                span.source.counters.bytes_served += len(span.out)

    @contextmanager
    def adopt(self, source: Source, start: int, stop: int) -> Iterator[Receiver]:
        """A receiver for whole blocks that a request of the caller's own is about to deliver."""
        fetch = self.loader.adopt(source, start, stop)
        failure = None
        try:
            if self.shared:
                with self.shared.publisher(source, start, stop, fetch) as publisher:
                    yield publisher
            else:
                yield fetch
        except BaseException as error:
            failure = error
            raise
        finally:
            self.loader.settle(fetch, failure)

    def has(self, source: Source, start: int | None = None) -> bool:
        """Whether the block at `start`, or without it any block, is cached or on its way."""
        if not self.enabled:
            return False
        index = (start or 0) // self.block_size
        blocks = self.table.versions.get(source.key)
        if blocks and (start is None or index in blocks):
            return True
        return self.shared is not None and self.shared.has(source, index)

    def remove_file(self, file: str, unless: Callable[[str], bool] = lambda key: False) -> None:
        """Drop every version of a file. Fetches in flight still serve those who wait for them."""
        with self.loader.lock:
            for key in self.table.keys_of(file):
                if not unless(key):
                    self.table.remove_version(key)

    def flush(self) -> None:
        with self.loader.lock:
            for block in self.table:
                self.table.remove(block)

    def prune(self) -> None:
        with self.loader.lock:
            self.loader.prune()

    def _read_small(self, source: Source) -> bytes | None:
        """A whole file of one finished block, which needs no walk and no read-ahead."""
        with self.loader.lock:
            block = self.table.get(source.key, 0)
            if block is None or block.state is not _FINISHED or self._max_staleness or source.keep:
                return None
            try:
                self.table.use(block, 0, block.size, False)
            except BaseException:
                self.table.repair()
                raise
        source.counters.bytes_served += block.size
        return block.view.tobytes()

    def _walk(
        self,
        source: Source,
        start: int,
        stop: int,
        out: memoryview | None,
        stream: Stream | None,
        verifier: Verifier | None,
    ) -> int:
        if self._max_staleness:
            self._start_sweeper()
            self.prune()
        reader = stream or Stream()
        try:
            return Walk(self.loader, source, start, stop, out, reader, verifier).run()
        finally:
            if stream is None:
                reader.closed = True

    def _split_by_presence(self, span: Span) -> list[tuple[Span, bool]]:
        blocks = self.table.versions.get(span.source.key)
        if not blocks or not span.out:
            return [(span, False)] if span.out else []
        size, parts, start = self.block_size, [], span.start
        while start < span.stop:
            index = start // size
            present = index in blocks
            while index * size < span.stop and (index in blocks) == present:
                index += 1
            stop = min(max(index, start // size + 1) * size, span.stop)
            parts.append((span.cut(start, stop), present))
            start = stop
        return parts

    def _start_sweeper(self) -> None:
        if not self._sweeping:
            self._sweeping = True
            args = (weakref.ref(self),)
            threading.Thread(target=_sweep, args=args, name="warmfs-sweep", daemon=True).start()


def _sweep(reference: "weakref.ref[BlockCache]") -> None:
    while cache := reference():
        cache.prune()
        del cache
        time.sleep(1)
