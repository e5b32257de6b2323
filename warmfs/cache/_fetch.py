"""One request, as it fills a row of blocks."""

import math
from collections import deque
from collections.abc import Callable

from warmfs._checksums import Bytes
from warmfs.cache._arena import Arena
from warmfs.cache._readahead import MAX_REQUEST, MAX_WINDOW, ReadAhead
from warmfs.cache._source import Cancelled, Source, Urgency
from warmfs.cache._table import Block

_NO_VIEW = memoryview(b"")


class Stream:
    """One reader's claim on the future. Closing it cancels what was fetched only for it."""

    __slots__ = ("ahead", "closed", "frontier", "resumed")

    def __init__(self, ahead: ReadAhead | None = None) -> None:
        self.ahead = ahead
        self.frontier = 0
        """Up to here, the bytes ahead of the reader have been asked for."""
        self.resumed = -math.inf
        """When its reader last stopped waiting."""
        self.closed = False
        """Set without a lock, so that a finaliser may do it."""

    def is_supplied(self, stop: int) -> bool:
        """Whether its window is the largest, and too full for another request."""
        wide = self.ahead is not None and self.ahead.window == MAX_WINDOW
        return wide and self.frontier > stop + MAX_WINDOW - MAX_REQUEST

    def observe(self, start: int, stop: int) -> None:
        """Record a read that is about to begin."""
        streaming = False
        if self.ahead:
            before = self.ahead.window
            self.ahead.observe(start, stop)
            streaming = bool(before and self.ahead.window)
        if not streaming:
            self.frontier = 0


class Fetch:
    """Receives adjacent blocks, and publishes each as soon as its last byte has arrived."""

    __slots__ = (
        "_arena", "_cancelled", "_drop", "_filled", "_publish", "_view", "blocks", "hurried",
        "needed", "source", "started", "stream", "urgency",
    )  # fmt: skip

    def __init__(
        self,
        source: Source,
        stream: Stream | None,
        urgency: Urgency,
        arena: Arena,
        publish: Callable[[Block, int], None],
        drop: Callable[[Block], None],
    ) -> None:
        self.source = source
        self.stream = stream
        self.urgency = urgency
        self.blocks: deque[Block | int] = deque()
        """Those still to be filled. A number stands for that many bytes to skip."""
        self.started = False
        self.needed = False
        """A reader has waited for it, so it is no longer its stream's to cancel."""
        self.hurried = False
        """It has been queued ahead of all guesses."""
        self._cancelled = False
        self._arena = arena
        self._publish = publish
        self._drop = drop
        self._view = _NO_VIEW
        self._filled = 0

    @property
    def wanted(self) -> bool:
        # Once false it stays false, since the source may already have stopped.
        self._cancelled |= not self.needed and self.stream is not None and self.stream.closed
        return not self._cancelled

    def write(self, data: Bytes) -> None:
        # This may run for every 16 KiB that crosses the network.
        start = self._filled
        stop = start + len(data)
        if stop < len(self._view):
            self._view[start:stop] = data
            self._filled = stop
        else:
            self._write_across(memoryview(data))

    def skip(self) -> None:
        """Give up the next block, which its reader will find in the shared tier."""
        block = self.blocks[0]
        assert isinstance(block, Block)
        self._drop(block)
        self.blocks.popleft()

    def end(self) -> None:
        """The source has delivered all that it has."""
        while self.blocks:
            if self.source.size is not None:
                raise OSError(f"the read of {self.source.file!r} ended before its range did")
            block = self.blocks[0]
            assert isinstance(block, Block)
            # A copy of its own size, so that a tiny file does not cost a block.
            block.view, block.memory = memoryview(bytes(self._view[: self._filled])), None
            self._next(block)

    def _write_across(self, data: memoryview) -> None:
        while data:
            if not self.blocks:
                raise OSError(f"the read of {self.source.file!r} gave more than was asked for")
            if not self.wanted:
                raise Cancelled
            block = self.blocks[0]
            if isinstance(block, int):
                count = min(block, len(data))
                self.blocks.popleft()
                if count < block:
                    self.blocks.appendleft(block - count)
            else:
                if self._view is _NO_VIEW:
                    self._view = block.view = self._allocate(block)
                count = min(block.size - self._filled, len(data))
                self._view[self._filled : self._filled + count] = data[:count]
                self._filled += count
                if self._filled == block.size:
                    self._next(block)
            data = data[count:]

    def _allocate(self, block: Block) -> memoryview:
        if not self._arena.suits(block.size):
            return memoryview(bytearray(block.size))
        slot = block.memory = block.memory or self._arena.take()
        return memoryview(slot.slab)[slot.offset : slot.offset + block.size]

    def _next(self, block: Block) -> None:
        size, self._view, self._filled = self._filled, _NO_VIEW, 0
        self._publish(block, size)
        self.blocks.popleft()
