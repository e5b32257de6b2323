"""Memory for blocks, which goes back to the operating system as soon as it is not needed.

The heap would keep what small blocks have freed, and large ones could not use it: the process
would hold its budget twice. So every block gets whole pages of a slab, which is mapped directly.

A slab is handed out once from front to back, in huge pages, since faulting in 4 KiB pages costs
more CPU than receiving them. A freed slot is reused by the next block of its size, or else its
pages are returned. The slab is unmapped with its last block.
"""

import mmap
import weakref
from collections import deque
from contextlib import suppress
from typing import Any, Protocol

_PAGE = mmap.PAGESIZE
_SLAB_BYTES = 32 * 1024 * 1024
# Free slots that stay resident. A block's memory is allocated right after its victim is evicted,
# so few are needed.
_SPARE_BYTES = 8 * 1024 * 1024
# Fewer stay once a block has found no free slot of its size, since the others are then unlikely to
# be reused.
_SPARE_BYTES_AFTER_MISS = 2 * 1024 * 1024
# AMD's Zen 3 copies at a quarter of its speed when the target lies 1 to 31 bytes further into its
# page than the source, and malloc puts every large buffer 16 bytes in. So large blocks start in
# the middle of a page.
_SKEW, _MIN_SKEWED = _PAGE // 2, 16 * _PAGE
OVERHEAD = 2304
"""The bytes of Python objects that a small file costs: those of its one block, and its stat."""
# From this size on, rounding up to pages and `OVERHEAD` add less than a tenth, and are not counted.
_MIN_UNPADDED = 32 * _PAGE


def weight(size: int) -> int:
    """What a block of `size` bytes takes of the budget."""
    return size if size >= _MIN_UNPADDED else _slot_length(size) + OVERHEAD


def _slot_length(size: int) -> int:
    return -(-(size + (_SKEW if size >= _MIN_SKEWED else 0)) // _PAGE) * _PAGE


class Placement(Protocol):
    """The fields of a block that say where its bytes lie."""

    size: int
    slab: memoryview
    offset: int


class _Slot(weakref.ref[Placement]):
    """A block's pages. The slot goes on the list of free ones when its block is garbage.

    So a reader that holds a block never sees its memory reused. The callback is a built-in method,
    because an interrupt that lands in Python code during garbage collection is lost.
    """

    __slots__ = ("length", "slab", "start")
    __hash__ = object.__hash__
    __eq__ = object.__eq__

    slab: memoryview
    start: int
    length: int


class Arena:
    """Not thread-safe. An interrupt can lose a slot, and can never hand one out twice."""

    def __init__(self) -> None:
        self._slab = memoryview(b"")
        self._next = 0
        self._has_holes = False
        self._in_use: set[_Slot] = set()
        self._freed: deque[_Slot] = deque()
        self._on_free = self._freed.append
        self._spares: dict[int, list[_Slot]] = {}
        """By length, the least recently freed length first."""
        self._spare_bytes = 0

    def allocate(self, block: Placement) -> None:
        """Set the block's `slab` and `offset`. The memory is its own for as long as it lives."""
        if self._freed:
            self.collect()
        slot = _Slot(block, self._on_free)
        length = slot.length = _slot_length(block.size)
        if spares := self._spares.get(length):
            spare = spares.pop()
            self._spare_bytes -= length
            slot.slab, slot.start = spare.slab, spare.start
        else:
            if self._spare_bytes > _SPARE_BYTES_AFTER_MISS:
                self.collect(_SPARE_BYTES_AFTER_MISS)
            if self._next + length > len(self._slab):
                self._add_slab(length)
            slot.slab, slot.start = self._slab, self._next
            self._next += length
        self._in_use.add(slot)
        block.slab = slot.slab
        block.offset = slot.start + (_SKEW if block.size >= _MIN_SKEWED else 0)

    def collect(self, spare_bytes: int = _SPARE_BYTES) -> None:
        """Take back the slots of dead blocks, and keep up to `spare_bytes` of them resident."""
        spares = self._spares
        while self._freed:
            slot = self._freed.popleft()
            if slot in self._in_use:
                self._in_use.remove(slot)
                spares[slot.length] = spares.pop(slot.length, [])
                spares[slot.length].append(slot)
                self._spare_bytes += slot.length
        while self._spare_bytes > spare_bytes and spares:
            length, slots = next(iter(spares.items()))
            if slots:
                slot = slots.pop()
                self._spare_bytes -= length
                self._release(slot)
            if not slots:
                del spares[length]

    def repair(self) -> None:
        """Recount the spare slots, after an operation was cut short."""
        self._spare_bytes = sum(length * len(slots) for length, slots in self._spares.items())

    def _release(self, slot: _Slot) -> None:
        # Unless huge pages are turned off for a slab, the kernel in time fills its holes again to
        # make them. The newest slab still needs huge pages, so `_add_slab` does that once it is
        # full.
        if slot.slab is self._slab:
            self._has_holes = True
        else:
            _advise(slot.slab, "MADV_NOHUGEPAGE")
        mapping: Any = slot.slab.obj
        mapping.madvise(mmap.MADV_DONTNEED, slot.start, slot.length)

    def _add_slab(self, length: int) -> None:
        if self._has_holes:
            _advise(self._slab, "MADV_NOHUGEPAGE")
            self._has_holes = False
        # Private, or a forked child's requests would land in its parent's blocks.
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        self._slab, self._next = memoryview(mmap.mmap(-1, max(_SLAB_BYTES, length), flags)), 0
        _advise(self._slab, "MADV_HUGEPAGE")


def _advise(slab: memoryview, advice: str) -> None:
    mapping: Any = slab.obj
    with suppress(AttributeError, OSError):  # Only Linux has huge pages, and not every kernel.
        mapping.madvise(getattr(mmap, advice))
