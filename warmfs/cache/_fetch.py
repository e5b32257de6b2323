"""One request, as it fills a row of blocks."""

import math
from collections.abc import Callable

from warmfs._util.checksums import Bytes
from warmfs._util.memory import MIN_LOAN, Loan
from warmfs.cache._arena import Arena, Slot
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
        "_arena", "_cancelled", "_filled", "_lends", "_lent", "_publish", "_view",
        "blocks", "hurried", "needed", "source", "started", "stream", "urgency",
    )  # fmt: skip

    def __init__(
        self,
        source: Source,
        stream: Stream | None,
        urgency: Urgency,
        arena: Arena,
        publish: Callable[[list[Block]], None],
    ) -> None:
        self.source = source
        self.stream = stream
        self.urgency = urgency
        self.blocks: list[Block | int] = []
        """Those still to be filled. A number stands for that many bytes to skip."""
        self.started = False
        self.needed = False
        """A reader has waited for it, so it is no longer its stream's to cancel."""
        self.hurried = False
        """It has been queued ahead of all guesses."""
        self._cancelled = False
        self._arena = arena
        self._publish = publish
        self._view = _NO_VIEW
        self._filled = 0
        self._lent = 0
        """How many of the next bytes a borrower may be putting in place."""
        self._lends = True

    @property
    def wanted(self) -> bool:
        # Once false it stays false, since the source may already have stopped.
        self._cancelled |= not self.needed and self.stream is not None and self.stream.closed
        return not self._cancelled

    def write(self, data: Bytes) -> None:
        if self._lent:
            self._note_return(data)
        # This may run for every 16 KiB that crosses the network.
        start = self._filled
        stop = start + len(data)
        if stop < len(self._view):
            self._view[start:stop] = data
            self._filled = stop
        else:
            self._write_across(memoryview(data))

    def lend(self) -> Loan | None:
        """The memory of the next blocks, as far as it is in one piece."""
        slots: list[Slot] = []
        size = self._arena.slot_size
        for block in self.blocks if self._lends and not self._lent else ():
            if isinstance(block, int) or not self._arena.suits(block.size):
                break
            slot = block.memory = block.memory or self._arena.take()
            if slots and (slot.slab is not slots[0].slab or slot.offset != slots[-1].offset + size):
                break
            slots.append(slot)
        if len(slots) * size < MIN_LOAN:
            return None
        view = slots[0].slab[slots[0].offset + self._filled : slots[-1].offset + size]
        self._lent = len(view)
        return Loan(view, slots)

    def end(self) -> None:
        """The source has delivered all that it has."""
        if self.blocks and self.source.size is not None:
            raise OSError(f"the read of {self.source.file!r} ended before its range did")
        rest = [block for block in self.blocks if isinstance(block, Block)]
        for block in rest:
            # A copy of its own size, so that a tiny file does not cost a block.
            block.view, block.memory = memoryview(bytes(self._view[: self._filled])), None
            self._view, self._filled = _NO_VIEW, 0
        if rest:
            self._publish(rest)
            self.blocks.clear()

    def _note_return(self, data: Bytes) -> None:
        first = self.blocks[0]
        assert isinstance(first, Block)
        if type(data) is memoryview and data.obj is first.memory.slab.obj:
            # Copying them goes on as usual, since a copy onto itself costs nothing.
            self._lent -= len(data)
            return
        # A rival has overtaken the borrower, which may still write. It keeps that memory.
        self._lent, self._lends = 0, False
        for block in self.blocks:
            if isinstance(block, Block):
                block.memory = None
        if self._filled:
            arrived = self._view[: self._filled].tobytes()
            self._view = first.view = self._allocate(first)
            self._view[: self._filled] = arrived

    def _write_across(self, data: memoryview) -> None:
        if not self.wanted:
            raise Cancelled
        full: list[Block] = []
        passed, at, end = 0, 0, len(data)
        for block in self.blocks:
            if at == end:
                break
            size = block if isinstance(block, int) else block.size
            filled = self._filled
            count = min(size - filled, end - at)
            if not isinstance(block, int):
                if not filled:
                    self._view = block.view = self._allocate(block)
                self._view[filled : filled + count] = data[at : at + count]
                if filled + count == size:
                    full.append(block)
            at += count
            self._filled += count
            if self._filled == size:
                self._view, self._filled = _NO_VIEW, 0
                passed += 1
        if full:
            self._publish(full)
        del self.blocks[:passed]  # Only now, so that after an interrupt the rest can be failed.
        if at < end:
            raise OSError(f"the read of {self.source.file!r} gave more than was asked for")

    def _allocate(self, block: Block) -> memoryview:
        if block.memory is None:
            if not self._arena.suits(block.size):
                return memoryview(bytearray(block.size))
            block.memory = self._arena.take()
        slot: Slot = block.memory
        return slot.slab[slot.offset : slot.offset + block.size]
