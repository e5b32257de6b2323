"""Brings blocks into the table: claims them, joins them into requests, and records the results."""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial

from warmfs._util.checksums import Bytes
from warmfs.cache import _arena
from warmfs.cache._guard import Guard
from warmfs.cache._policies import readahead
from warmfs.cache._policies.admission import FIRST_USE_SHARE
from warmfs.cache._policies.ranges import STREAM_REQUEST, request_size, request_stop
from warmfs.cache._request import Request
from warmfs.cache._source import Priority, Retention, Source
from warmfs.cache._stream import Stream
from warmfs.cache._table import Block, BlockTable

# A block that has waited this long for its reader gives way to others.
_ABANDONED_SECONDS = 10.0
# Streams that had to wait this recently share the room for read-ahead equally.
_ACTIVE_SECONDS = 2.0
# For this long after a wait, each read grows the window too. Blocks arrive in bursts, so a window
# that grew only at the next wait would leave the network idle.
_RECENT_WAIT_SECONDS = 0.1
# Admission always leaves room for a window of this size. Room for a larger one must be reserved.
_USUAL_WINDOW = readahead.largest_window(32)


class Loader:
    """`guard` protects the table, the arena and this class. Every method must be run under it.

    Methods that claim blocks add their requests to a list, for the caller to `start` afterwards.
    """

    def __init__(self, table: BlockTable, clock: Callable[[], float]) -> None:
        self.table = table
        self.clock = clock
        self.arena = _arena.Arena()
        self.guard = Guard(self._repair)
        self._active: OrderedDict[int, float] = OrderedDict()
        """When each streaming reader last had to wait, oldest first."""

    def plan(
        self,
        source: Source,
        block_size: int,
        start: int,
        stop: int,
        stream: Stream,
        requests: list[Request],
        waiting: bool,
    ) -> None:
        """Claim what a reader at `start` will need up to `stop`, and then its read-ahead.

        `waiting` says that the reader is about to wait for the block at `start`.
        """
        table, keep = self.table, source.retention is Retention.KEEP
        self._abandon_unread(thoroughly=waiting and table.room(Priority.WAITING) < block_size)
        priority = Priority.PREFETCH if keep else Priority.UPCOMING
        most, room = readahead.largest_window(source.concurrency), table.allowance(priority)
        span, ahead_room = min(stop - start, most, room), table.allowance(Priority.READ_AHEAD)
        window = min(stream.window, ahead_room // max(len(self._active), 1))
        # In a small cache, requests shrink so that several fit at once and keep the network busy.
        largest = min(source.largest_request, STREAM_REQUEST, ahead_room // 4)
        size = request_size(span + window, block_size, largest)
        claim = partial(self.claim, source, block_size, size, stream, requests)

        if waiting and table.get(source.key, start // block_size) is None:
            # If this block was ever read ahead, it has been lost, so requests start again from
            # here.
            first = request_stop(start - start % block_size, stop, size)
            stream.frontier = claim(start, first, Priority.WAITING)
        horizon = readahead.whole_requests(start + span, stop, size)
        stream.frontier = claim(max(start, stream.frontier), horizon, priority)
        if window and stream.read_ahead and stream.frontier >= stop:
            horizon = min(max(stream.read_ahead.end, stop) + window, start + most)
            if window >= 2 * size:
                horizon = readahead.whole_requests(horizon, source.size, size)
            stream.frontier = claim(stream.frontier, min(horizon, source.size), Priority.READ_AHEAD)

    def plan_strides(
        self, source: Source, block_size: int, stream: Stream, requests: list[Request]
    ) -> None:
        """Claim the stretches that a reader which skips regularly is going to take."""
        assert stream.read_ahead
        room, priority = readahead.largest_window(source.concurrency), Priority.READ_AHEAD
        for start, stop in stream.read_ahead.strides.upcoming():
            stop = min(stop, source.size, start + room)
            if self.prefetch(source, block_size, stream, requests, start, stop, priority) < stop:
                return
            room -= max(stop - start, 0)

    def plan_neighbours(
        self, source: Source, block_size: int, offset: int, requests: list[Request]
    ) -> None:
        """Claim the blocks around a small read in a file that is being read all over."""
        table = self.table
        cached = len(table.versions.get(source.key, ())) * block_size
        around = readahead.neighbourhood(offset, cached, source.size)
        # In a full cache they would be evicted before they were read.
        if (
            around
            and table.weight + readahead.room_for(around) <= table.max_bytes * FIRST_USE_SHARE
        ):
            # A stream of their own, since this reader's handle is often closed at once.
            size = request_size(source.size, block_size)
            self.claim(source, block_size, size, Stream(), requests, *around, Priority.READ_AHEAD)

    def prefetch(
        self,
        source: Source,
        block_size: int,
        stream: Stream,
        requests: list[Request],
        start: int,
        stop: int,
        priority: Priority,
    ) -> int:
        """As `claim`, for a range that is no part of the stream's own read-ahead."""
        self._abandon_unread()
        size = request_size(stop - start, block_size, min(source.largest_request, STREAM_REQUEST))
        return self.claim(source, block_size, size, stream, requests, start, stop, priority)

    def claim(
        self,
        source: Source,
        block_size: int,
        size: int,
        stream: Stream,
        requests: list[Request],
        start: int,
        stop: int,
        priority: Priority,
    ) -> int:
        """Claim the missing blocks of a range, for requests of `size`, as far as there is room.

        Returns the offset reached.
        """
        if start >= stop:
            return start
        table, offset = self.table, start - start % block_size
        while offset < stop:
            if table.get(source.key, offset // block_size):
                offset += block_size
                continue
            end = request_stop(offset, stop, size)
            # A trickle of one-block requests would cost more than waiting for room.
            if priority is not Priority.WAITING and table.room(priority) < end - offset:
                break
            if not (
                blocks := self._claim_blocks(source, block_size, offset, end, stream, priority)
            ):
                break
            requests.append(self._request(source, block_size, blocks, priority, stream))
            offset += len(blocks) * block_size
            priority = max(priority, Priority.UPCOMING)
        return offset

    def adopt(
        self, source: Source, block_size: int, start: int, stop: int, stream: Stream
    ) -> Request | None:
        """A request for whole blocks that are already on their way, or as many as have room."""
        self._abandon_unread()
        blocks = self._claim_blocks(source, block_size, start, stop, stream, Priority.WAITING)
        return self._request(source, block_size, blocks, Priority.WAITING, None) if blocks else None

    def insert(self, source: Source, data: Bytes, stream: Stream | None) -> None:
        """Store a file's first block: for `stream` to read, or with None, as read already."""
        self._abandon_unread()
        for block in self._claim_blocks(source, len(data), 0, len(data), stream, Priority.WAITING):
            block.slab[block.offset : block.offset + block.size] = data
            self.table.finish(block, self.clock())
            if stream is None:
                self.table.use(block, 0, block.size)

    def note_wait(self, stream: Stream, source: Source) -> None:
        """The stream's reader is about to wait, so its window was too small."""
        if stream.read_ahead:
            stream.read_ahead.grow(readahead.largest_window(source.concurrency))
            if window := stream.window:
                self._active.pop(id(stream), None)
                self._active[id(stream)] = self.clock()
                if window > _USUAL_WINDOW:
                    self.table.reserve(window)

    def note_progress(self, stream: Stream, source: Source, at_end: bool) -> None:
        """The stream's reader has found its blocks loaded. Soon after a wait, its window grows."""
        now, active = self.clock(), self._active
        if at_end:
            active.pop(id(stream), None)
        elif stream.read_ahead and now - stream.resumed < _RECENT_WAIT_SECONDS:
            stream.read_ahead.grow(readahead.largest_window(source.concurrency))
        while active and now - next(iter(active.values())) > _ACTIVE_SECONDS:
            active.popitem(last=False)
        if not active:
            self.table.reserve(0)

    def _claim_blocks(
        self,
        source: Source,
        block_size: int,
        start: int,
        stop: int,
        stream: Stream | None,
        priority: Priority,
    ) -> list[Block]:
        """The missing blocks in a row from `start`, as far as there is room."""
        table, blocks = self.table, []
        for offset in range(start, stop, block_size):
            index, size = offset // block_size, min(block_size, source.size - offset)
            if table.get(source.key, index):
                break
            block = table.claim(source, index, size, _arena.weight(size), priority)
            if block is None:
                break
            self.arena.allocate(block)
            block.stream, block.read_ahead = stream, priority is Priority.READ_AHEAD
            blocks.append(block)
            if priority is Priority.WAITING:
                priority = Priority.UPCOMING  # Only the first block is waited for.
        return blocks

    def _request(
        self,
        source: Source,
        block_size: int,
        blocks: list[Block],
        priority: Priority,
        stream: Stream | None,
    ) -> Request:
        buffers = [(block.index * block_size, block.view) for block in blocks]
        on_end = partial(self._on_end, blocks)
        request = Request(source, buffers, priority, stream, on_end)
        for block in blocks:
            block.request = request
        return request

    def _on_end(self, blocks: list[Block], request: Request) -> None:
        self.guard.run(self._settle, blocks, request)

    def _settle(self, blocks: list[Block], request: Request) -> None:
        """The request has ended. The blocks that it filled are loaded, and the others dropped."""
        now, arrived = self.clock(), request.target.filled - request.target.start
        for block in blocks:
            arrived -= block.size
            if block.loaded:
                continue
            if arrived >= 0:
                self.table.finish(block, now)
            else:
                self.table.fail(block)

    def _abandon_unread(self, thoroughly: bool = False) -> None:
        """Allow the eviction of unread blocks whose reader has gone or has stalled.

        Unless `thoroughly`, this stops at the first block that still has a reader.
        """
        if not (unread := self.table.unread).blocks:
            return
        now = self.clock()
        for block in list(unread.blocks) if thoroughly else iter(unread.oldest, None):
            if (
                block.stream is None
                or block.stream.ended
                or now - block.loaded_at > _ABANDONED_SECONDS
            ):
                self.table.abandon(block)
            elif not thoroughly:
                return

    def _repair(self, damaged: bool) -> None:
        if damaged:
            self.table.repair()
            self.arena.repair()
        for block in list(self.table.loading.blocks):
            request: Request = block.request
            if request.ended or request.orphaned or not (request.queued or request.started):
                request.abandon()
                self.table.fail(block)


def start(requests: list[Request]) -> None:
    """Queue the requests that a method of `Loader` has made. Not under its guard."""
    for request in requests:
        keep = request.source.retention is Retention.KEEP
        request.schedule(Priority.PREFETCH if keep else request.priority)
