"""One read through the cache. It copies its blocks in order, and waits for any that is missing."""

import math

from warmfs._util.reentry import outside_entry_point
from warmfs.cache._direct_read import read_directly
from warmfs.cache._loader import Loader, start
from warmfs.cache._policies.ranges import STREAM_REQUEST
from warmfs.cache._policies.readahead import largest_window
from warmfs.cache._request import Request
from warmfs.cache._source import Cancelled, Priority, Range, Retention
from warmfs.cache._stream import Stream
from warmfs.cache._table import Block
from warmfs.errors import own_copy

# Blocks taken under one hold of the lock. They stay in memory until copied, even if evicted.
_BATCH = 8


class CachedRead:
    """Used once, by one thread. Methods that take a list of requests run under the guard."""

    __slots__ = (
        "_block_size", "_failures", "_idle", "_last_error", "_loader", "_position", "_range",
        "_source", "_stream", "_waited",
    )  # fmt: skip

    def __init__(self, loader: Loader, block_size: int, part: Range, stream: Stream) -> None:
        self._loader, self._block_size, self._stream = loader, block_size, stream
        self._range, self._source, self._position = part, part.source, part.start
        self._waited = False
        # Since the last progress: how many requests have failed, and the seconds spent on them.
        self._failures, self._idle = 0, 0.0
        self._last_error: BaseException | None = None

    def run(self) -> None:
        guard = self._loader.guard
        while self._position < self._range.stop:
            requests: list[Request] = []
            blocks = guard.run(self._take, requests)
            if requests:
                start(requests)
            if blocks:
                self._copy(blocks)
            elif not self._read_stored():
                self._wait()

    def _take(self, requests: list[Request]) -> list[Block]:
        """The next blocks that have arrived. Also keeps the requests ahead of them going."""
        size, stop, stream = self._block_size, self._range.stop, self._stream
        present = self._loader.table.versions.get(self._source.key, {})
        first, blocks = self._position // size, []
        for index in range(first, min(first + _BATCH, -(-stop // size))):
            block = present.get(index)
            if block is None or not (block.loaded or self._has_arrived(block)):
                break
            self._use(block)
            blocks.append(block)
        if blocks and (self._waited or stream.window):
            self._loader.note_progress(stream, self._source, stop == self._source.size)
            most = largest_window(self._source.concurrency)
            full = stream.window >= most and stream.frontier > stop + most - STREAM_REQUEST
            if self._waited or not full:
                self._plan(requests)
        return blocks

    def _has_arrived(self, block: Block) -> bool:
        return bool(block.request.target.filled >= block.index * self._block_size + block.size)

    def _use(self, block: Block) -> None:
        table, retention = self._loader.table, self._source.retention
        if not block.loaded:  # Its bytes are here, but its request is still fetching later blocks.
            table.finish(block, self._loader.clock())
        if retention is Retention.KEEP:
            return table.keep(block)
        base, ahead = block.index * self._block_size, self._stream.read_ahead
        high = min(self._range.stop - base, block.size)
        midway = high < block.size and ahead is not None and (ahead.window > 0 or ahead.sequential)
        drop = retention is Retention.DROP and block.stream is self._stream
        table.use(block, max(self._position - base, 0), high, midway or drop)
        if drop and not midway:
            table.remove(block)

    def _copy(self, blocks: list[Block]) -> None:
        _, start, stop, out, observer = self._range
        for block in blocks:
            base, position = block.index * self._block_size, self._position
            end = self._position = min(stop, base + block.size)
            if out is not None:
                data = block.slab[block.offset + position - base : block.offset + end - base]
                out[position - start : end - start] = data
                if observer:
                    memo = block if len(data) == block.size else None
                    outside_entry_point(observer.feed, position, data, memo)
        self._failures, self._idle = 0, 0.0

    def _plan(self, requests: list[Request], waiting: bool = False) -> None:
        source, stop = self._source, self._range.stop
        size, stream = self._block_size, self._stream
        self._loader.plan(source, size, self._position, stop, stream, requests, waiting)

    def _read_stored(self) -> bool:
        """Copy what the shared tier has, up to the next block of the table. False if nothing."""
        size, position, stop = self._block_size, self._position, self._range.stop
        present, first = self._loader.table.versions.get(self._source.key, ()), position // size
        if first in present:
            return False
        later = (index for index in range(first + 1, first + _BATCH) if index in present)
        part = self._range.cut(position, min(stop, next(later, first + _BATCH) * size))
        self._position = self._source.read_stored(part, self._before_waiting_for_others)
        if self._position == position:
            return False
        if self._stream.window or self._waited:
            self._plan_ahead(waits=False)
        return True

    def _before_waiting_for_others(self) -> None:
        self._waited = True
        self._plan_ahead(waits=True)

    def _plan_ahead(self, waits: bool) -> None:
        stream = self._stream

        def plan(requests: list[Request]) -> None:
            if waits:  # Another process is fetching this block, so it needs no request.
                self._loader.note_wait(stream, self._source)
                stream.frontier = max(stream.frontier, self._position + self._block_size)
            self._plan(requests)

        requests: list[Request] = []
        self._loader.guard.run(plan, requests)
        start(requests)

    def _demand(self, requests: list[Request]) -> Block | None:
        """The next block, which is claimed if nobody has it. None if it has no room."""
        loader, source, stream = self._loader, self._source, self._stream
        size, position = self._block_size, self._position
        block = loader.table.get(source.key, position // size)
        if block is None and position == stream.uncached_until and position % size:
            return None  # Fetching the whole block would repeat the part that has been read.
        loader.note_wait(stream, source)
        self._plan(requests, waiting=True)
        if stream.skips:
            loader.plan_strides(source, size, stream, requests)
        block = loader.table.get(source.key, position // size)
        if block and block.request and block.request.stream is not stream:
            block.request.shared = True
        return block

    def _wait(self) -> None:
        requests: list[Request] = []
        self._waited = True
        block = self._loader.guard.run(self._demand, requests)
        request: Request | None = block.request if block else None
        start(requests)
        if block is None:
            return self._read_without_room()
        self._fetch_neighbours()
        if request is not None and not self._wait_for(request, block):
            return None
        # It is used from here, and not through the table, from which it may have been removed.
        self._loader.guard.run(self._use, block)
        return self._copy([block])

    def _fetch_neighbours(self) -> None:
        """Fetch the blocks around a small read that is part of no stream, if that is worth it."""
        loader, source, stream, size = self._loader, self._source, self._stream, self._block_size
        if (
            stream.window
            or stream.skips
            or source.exact
            or source.retention is not Retention.NORMAL
        ):
            return
        position, requests = self._position, list[Request]()
        if self._range.stop - self._range.start <= size and not source.store_neighbours(position):
            loader.guard.run(loader.plan_neighbours, source, size, position, requests)
            start(requests)

    def _wait_for(self, request: Request, block: Block) -> bool:
        """Whether the block has arrived. Otherwise the reader should try again, or this raises."""
        source, own = self._source, request.stream is self._stream
        keep = source.retention is Retention.KEEP
        if not (request.started or request.scheduled_as_waiting or (keep and own)):
            request.schedule(Priority.PREFETCH if keep else Priority.WAITING)
        # A request has the timeout of the reader that made it. This reader's may run out earlier.
        left = source.timeout - self._idle
        limit = math.inf if request.source.timeout <= left else left
        end = block.index * self._block_size + block.size
        self._idle += request.wait(end, limit)
        self._stream.resumed = self._loader.clock()
        if request.target.filled >= end:
            return True
        error = request.error
        self._last_error = error.__cause__ if error else self._last_error
        if error is None or (isinstance(error, TimeoutError) and self._idle >= source.timeout):
            cause = self._last_error or "the read got no answer"
            raise TimeoutError(f"gave up after {source.timeout:g} s: {cause}")
        if isinstance(error, Cancelled) or request.error_may_be_foreign:
            if self._stream.closed:
                raise ValueError("the read was cancelled")
            return False
        # After the failure of read-ahead or of another's request, a reader makes its own attempt.
        # Only one, so that several readers do not take turns at failing.
        self._failures += not isinstance(error, TimeoutError)
        if (own and not block.read_ahead) or self._failures > 1:
            raise own_copy(error)
        return False

    def _read_without_room(self) -> None:
        """The whole budget is in use, so this block goes straight to the reader's own memory."""
        size, position = self._block_size, self._position
        end = min(self._range.stop, position - position % size + size)
        if self._range.out is not None:
            self._source.counters.misses += 1
            read_directly([(self._range.cut(position, end), None)], size)
        self._position = self._stream.uncached_until = end
