"""Which blocks exist, what they cost and which goes next. No I/O, no threads, no locks.

Every block is in exactly one queue, oldest first:

    loading        reserved for a request
    unread         loaded, and waiting for its reader to get to its end
    probationary   read, but refused admission; evicted first
    protected      read and admitted, in LRU order

The queues' weights add up to at most `max_bytes`. Only the last two are evicted from: taking a
block from a reader that is about to use it would only make that reader download it again. A block
that is removed while loading stays in `loading`, since its memory is still in use, but can no
longer be found.

Python seldom gives the memory of freed objects back. So once the table has held many more blocks
than it does now, what their objects took still counts towards `max_bytes`.
"""

from collections import OrderedDict
from collections.abc import Iterator
from operator import attrgetter
from typing import Any

from warmfs.cache._arena import OVERHEAD
from warmfs.cache._policies import admission as policy
from warmfs.cache._policies.admission import Uses
from warmfs.cache._source import Priority, Source

# Read-ahead takes this share of the room that it could use, and leaves the rest to waiting readers.
_READ_AHEAD_SHARE = 0.75
# Uses are remembered for this many refused blocks per resident one.
_HISTORY_FACTOR = 8
_MIN_HISTORY, _MAX_HISTORY = 1 << 12, 1 << 17
# So that the history stays under 3% of the budget, at 230 bytes an entry.
_BYTES_PER_HISTORY_ENTRY = 8192
# So much memory of freed objects is not counted, plus this share of the budget.
_FREE_HEAP_BYTES, _FREE_HEAP_SHARE = 4 << 20, 0.02
_NEVER_USED = Uses()
# Looking a member up in its enum is as slow as a call.
_WAITING, _UPCOMING = Priority.WAITING, Priority.UPCOMING


class Block:
    """Part of one version of a file. Once it is loaded, its bytes never change."""

    __slots__ = (
        "__weakref__", "counters", "cursor", "file", "index", "key", "loaded", "loaded_at", "memo",
        "offset", "queue", "read_ahead", "request", "size", "slab", "stream", "used", "weight",
    )  # fmt: skip

    slab: memoryview
    offset: int
    """The bytes lie in `slab` from here. They are valid only while the block itself is held."""

    def __init__(self, source: Source, index: int, size: int, weight: int) -> None:
        self.file = source.file
        self.key = source.key
        self.counters = source.counters
        self.index = index
        self.size = size
        self.weight = weight
        self.loaded = False
        self.queue: Queue | None = None
        self.used = 0
        """The table's tick at the last use; 0 before the first."""
        self.cursor = -1
        """Where the last read of it ended. A read that starts there is the same visit."""
        self.read_ahead = False
        self.loaded_at = 0.0
        self.memo: object = None
        # The table leaves these two to its owner.
        self.request: Any = None
        self.stream: Any = None

    @property
    def view(self) -> memoryview:
        return self.slab[self.offset : self.offset + self.size]


class Queue:
    __slots__ = ("blocks", "weight")

    def __init__(self) -> None:
        self.blocks: OrderedDict[Block, None] = OrderedDict()
        self.weight = 0

    def oldest(self) -> Block | None:
        return next(iter(self.blocks), None)


class BlockTable:
    def __init__(self, max_bytes: int, admission: bool, ahead_share: float = 0.5) -> None:
        """Read-ahead holds at most `ahead_share` of `max_bytes`."""
        self.max_bytes = max_bytes
        self.first_use_bytes = int(max_bytes * policy.FIRST_USE_SHARE) if admission else max_bytes
        """Blocks that are read for the first time are admitted until so many bytes are."""
        self._usable = max_bytes
        """`max_bytes`, less what the heap has kept of earlier blocks."""
        self._peak_blocks = 0
        self._uncounted_blocks = int(_FREE_HEAP_BYTES + max_bytes * _FREE_HEAP_SHARE) // OVERHEAD
        self._admission = admission
        self._ahead_bytes = int(max_bytes * ahead_share)
        self._max_history = min(max_bytes // _BYTES_PER_HISTORY_ENTRY, _MAX_HISTORY)
        self._reserved = 0
        self._files: dict[str, tuple[str, ...]] = {}
        self._history: OrderedDict[int, Uses] = OrderedDict()
        self.versions: dict[str, dict[int, Block]] = {}
        self.loading, self.unread, self.probationary, self.protected = self._queues = (
            Queue(), Queue(), Queue(), Queue(),
        )  # fmt: skip
        self.tick = 0
        self.touched: set[Block] = set()
        """Protected blocks that were read without the lock, and have yet to move up their queue."""
        self.size = 0
        """The bytes of all blocks, as opposed to their weight."""
        self.weight = 0

    def get(self, key: str, index: int) -> Block | None:
        blocks = self.versions.get(key)
        return blocks.get(index) if blocks else None

    def keys_of(self, file: str) -> tuple[str, ...]:
        return self._files.get(file, ())

    def __iter__(self) -> Iterator[Block]:
        return iter([block for blocks in self.versions.values() for block in blocks.values()])

    def allowance(self, priority: Priority) -> int:
        """The most that loading and unread blocks may weigh, after a claim of this priority.

        Only a waiting reader displaces protected blocks.
        """
        if priority is _WAITING:
            return self._usable
        limit = self._usable - (self.protected.weight if self._admission else 0)
        if priority is _UPCOMING:
            return limit
        return min(int(limit * _READ_AHEAD_SHARE), self._ahead_bytes)

    def room(self, priority: Priority) -> int:
        """The bytes that can be claimed now."""
        return self.allowance(priority) - self.loading.weight - self.unread.weight

    def reserve(self, window: int) -> None:
        """Keep room for a read-ahead window of this size, by admitting fewer blocks."""
        self._reserved = int(min(window, self._ahead_bytes) / _READ_AHEAD_SHARE)

    def claim(
        self, source: Source, index: int, size: int, weight: int, priority: Priority
    ) -> Block | None:
        """Make room for a missing block, by evicting others. None if there is none to be had."""
        if weight > self.room(priority):
            return None
        while self.weight + weight > self._usable:
            self._requeue_touched()
            victim = self.probationary.oldest() or next(iter(self.protected.blocks))
            victim.counters.evictions += 1
            self.remove(victim)
        block = Block(source, index, size, weight)
        self._move(block, self.loading)
        self._index(block)
        self._count_heap(is_padded=weight - size >= OVERHEAD)
        return block

    def finish(self, block: Block, now: float) -> None:
        """The block's bytes have arrived."""
        block.loaded, block.loaded_at, block.request = True, now, None
        if block.read_ahead:
            block.counters.read_ahead_bytes += block.size
        self._move(block, self.unread if self.get(block.key, block.index) is block else None)

    def shrink(self, block: Block, size: int) -> None:
        """A loading block has turned out to be the short last one of its file."""
        queue = block.queue
        self._move(block, None)
        block.size, block.weight = size, max(size, 1)
        self._move(block, queue)

    def fail(self, block: Block) -> None:
        """The block's bytes are not going to arrive."""
        self.remove(block)
        self._move(block, None)

    def use(self, block: Block, start: int, stop: int, midway: bool = False) -> None:
        """Record a read of part of a loaded block. `midway` says that more of it will follow."""
        new_visit = start != block.cursor
        block.cursor = stop
        if not block.used:
            block.counters.misses += 1
        elif new_visit:
            block.counters.hits += 1
        block.used = self.tick = self.tick + 1
        queue = block.queue
        if queue is None or (queue is self.unread and midway):
            return
        self._requeue_touched()
        admitted = queue is self.protected or (
            (new_visit or queue is self.unread) and self._admit(block, forced=False)
        )
        block.stream = None
        self._move(block, self.protected if admitted else self.probationary)

    def keep(self, block: Block) -> None:
        """Admit a loaded block because the user asked. Its first read will count as a hit."""
        block.used = self.tick = self.tick + 1
        block.stream = None
        if block.queue is not None:
            self._requeue_touched()
            admitted = block.queue is self.protected or self._admit(block, forced=True)
            self._move(block, self.protected if admitted else self.probationary)

    def abandon(self, block: Block) -> None:
        """The reader that an unread block was waiting for is not coming."""
        block.stream = None
        self._move(block, self.probationary)

    def remove(self, block: Block) -> None:
        blocks = self.versions.get(block.key)
        if blocks and blocks.get(block.index) is block:
            del blocks[block.index]
            if not blocks:
                del self.versions[block.key]
                keys = self._files.pop(block.file, ())
                if len(keys) > 1:
                    self._files[block.file] = tuple(key for key in keys if key != block.key)
        if block.loaded and block.queue is not None:
            self._move(block, None)
            self.touched.discard(block)
            if block.read_ahead and not block.used:
                block.counters.read_ahead_wasted_bytes += block.size

    def remove_version(self, key: str) -> None:
        for block in list(self.versions.get(key, {}).values()):
            self.remove(block)

    def repair(self) -> None:
        """Restore the invariants after an operation was cut short, by an interrupt or a fork."""
        indexed = set(self)
        blocks = indexed.union(*(queue.blocks for queue in self._queues))
        self.versions.clear()
        self._files.clear()
        self.size = self.weight = 0
        for queue in self._queues:
            queue.blocks.clear()
            queue.weight = 0
        for block in sorted(blocks, key=attrgetter("used")):
            before, block.queue = block.queue, None
            if block.loaded and block in indexed:
                known = before is self.protected or before is self.unread
                self._move(block, before if known else self.probationary)
            elif not block.loaded and block.request:
                self._move(block, self.loading)
            if block.queue is not None and block in indexed:
                self._index(block)

    def audit(self) -> None:
        """Raise `AssertionError` if an invariant is broken."""
        queued = [block for queue in self._queues for block in queue.blocks]
        for queue in self._queues:
            assert all(block.queue is queue for block in queue.blocks)
            assert queue.weight == sum(block.weight for block in queue.blocks)
        assert all(block.loaded != (block.queue is self.loading) for block in queued)
        assert self.weight == sum(queue.weight for queue in self._queues)
        assert self.size == sum(block.size for block in queued) <= self.weight <= self.max_bytes
        assert set(queued) - self.loading.blocks.keys() <= set(self) <= set(queued)
        assert sorted(self.versions) == sorted(key for keys in self._files.values() for key in keys)

    def _index(self, block: Block) -> None:
        if block.key not in self.versions:
            self._files[block.file] = (*self._files.get(block.file, ()), block.key)
            self.versions[block.key] = {}
        self.versions[block.key][block.index] = block

    def _count_heap(self, is_padded: bool) -> None:
        """Take off the budget what the heap keeps of the objects of blocks that are gone.

        Only small blocks, whose weight includes `OVERHEAD`, raise the peak. Large ones are too few
        for their objects to matter.
        """
        count = len(self.probationary.blocks) + len(self.protected.blocks)
        count += len(self.loading.blocks) + len(self.unread.blocks)
        if is_padded and count > self._peak_blocks:
            self._peak_blocks = count
        gone = self._peak_blocks - count - self._uncounted_blocks
        self._usable = self.max_bytes - gone * OVERHEAD if gone > 0 else self.max_bytes

    def _requeue_touched(self) -> None:
        if self.touched:
            touched, self.touched = self.touched, set()
            for block in sorted(touched, key=attrgetter("used")):
                if block.queue is self.protected:
                    self.protected.blocks.move_to_end(block)

    def _admit(self, block: Block, forced: bool) -> bool:
        """Whether the block may become protected. Those that it displaces become probationary."""
        most: float = self._usable - (0 if forced else self._reserved)
        first_use = min(self._usable * policy.FIRST_USE_SHARE, most)
        roomy = self.protected.weight + block.weight <= first_use
        if not self._admission or (roomy and not self._history):
            return True
        name = hash((block.key, block.index))
        earlier = self._history.pop(name, _NEVER_USED)
        most = min(self._usable * policy.share(earlier), most)
        while self.protected.weight + block.weight > most:
            victim = self.protected.oldest()
            if victim and (forced or policy.displaces(earlier, self.tick, victim.used)):
                self._move(victim, self.probationary)
                continue
            self._history[name] = earlier.then(self.tick)
            resident = len(self.protected.blocks) + len(self.probationary.blocks)
            limit = max(min(_HISTORY_FACTOR * resident, self._max_history), _MIN_HISTORY)
            if len(self._history) > limit:
                self._history.popitem(last=False)
            return False
        return True

    def _move(self, block: Block, queue: Queue | None) -> None:
        """Put the block at the young end of `queue`, or with None, stop counting it."""
        before, weight = block.queue, block.weight
        if before is not None:
            del before.blocks[block]
            before.weight -= weight
            self.weight -= weight
            self.size -= block.size
        block.queue = queue
        if queue is not None:
            queue.blocks[block] = None
            queue.weight += weight
            self.weight += weight
            self.size += block.size
