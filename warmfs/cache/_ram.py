"""The block cache on its own, over any fetcher.

A fetcher knows neither sizes nor versions, so this shares only the table with the filesystems'
cache. A short block marks the end of a file, and a file is dropped whole when it may have changed.
"""

import enum
import os
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from functools import partial

from warmfs._stats import Counters
from warmfs._util.checksums import Bytes
from warmfs._util.pool import Pool, Task
from warmfs._util.reentry import outside_entry_point
from warmfs.cache._guard import Guard
from warmfs.cache._source import Priority, Source
from warmfs.cache._sweeper import Sweeper
from warmfs.cache._table import Block, BlockTable
from warmfs.errors import FileChangedError, own_copy

Fetcher = Callable[[str, int, int], Bytes]

_FETCH_THREADS = 32
_MAX_SIGNATURES = 100_000
# The size is unknown, and every block that is requested beyond the end costs a useless fetch.
_BLOCKS_AT_ONCE = 16


class FetchState(enum.Enum):
    """The state of a block, as `RamFileBlockCache.state` gives it.

    A block is `CREATED` while its fetch is queued, `FETCHING` while the fetcher runs, and then
    `FINISHED`. One whose fetch ends in `ERROR` leaves the cache at once, so `state` gives None for
    it.
    """

    CREATED = enum.auto()
    FETCHING = enum.auto()
    FINISHED = enum.auto()
    ERROR = enum.auto()


class _Fetch(Task[None]):
    """The fetch of one block."""

    __slots__ = ("failure", "pid", "started")

    def __init__(self, job: Callable[[], None]) -> None:
        super().__init__(job)
        self.pid = os.getpid()
        self.started = False
        self.failure: BaseException | None = None


class RamFileBlockCache:
    """An LRU cache of aligned blocks, bounded in bytes. Threads may share it.

    `fetcher(filename, offset, n)` must return `n` bytes, or fewer at the end of the file. It runs
    on the cache's threads, for several blocks at once. Readers that want the same block share one
    fetch. The fetcher's errors reach the reader and are never cached.

    A `block_size` or `max_bytes` of 0 turns caching off. A file is dropped once one of its blocks
    is more than `max_staleness` seconds old, by `clock`; 0 means never. With `admission`, loops and
    scans larger than the cache do not flush it.
    """

    def __init__(
        self,
        block_size: int,
        max_bytes: int,
        max_staleness: float,
        fetcher: Fetcher,
        clock: Callable[[], float] = time.monotonic,
        *,
        admission: bool = False,
    ) -> None:
        limits = {"block_size": block_size, "max_bytes": max_bytes, "max_staleness": max_staleness}
        for name, value in limits.items():
            if value < 0:
                raise ValueError(f"{name} must not be negative, got {value}")
        self._block_size, self._max_staleness = block_size, max_staleness
        self._fetcher, self._clock = fetcher, clock
        self._enabled = 0 < block_size <= max_bytes
        self._pool = Pool("warmfs-fetcher", _FETCH_THREADS, inner=True)
        self._counters = Counters()
        self._sweeper = Sweeper(self)
        self._guard = Guard(self._repair)  # Guards the three fields below.
        self._table = BlockTable(max_bytes, admission)
        self._signatures: OrderedDict[str, Hashable] = OrderedDict()
        self._first_loaded: OrderedDict[str, float] = OrderedDict()
        """With `max_staleness`: when each file's first block was loaded, oldest first."""

    @property
    def cache_size(self) -> int:
        """The bytes held, and those reserved for fetches in flight."""
        return self._table.size

    def read(self, filename: str, offset: int, n: int) -> bytes:
        """`n` bytes from `offset`: fewer at the end of the file, and none beyond it.

        With caching off, or `n` above `max_bytes`, this is one unchanged call of the fetcher.
        Raises `FileChangedError`, and drops the file, if a short block turns out to come before a
        cached one.
        """
        if offset < 0 or n < 0:
            raise ValueError(f"offset and n must not be negative, got {offset} and {n}")
        if not n:
            return b""
        if not self._enabled or n > self._table.max_bytes or self._guard.held_by_this_thread:
            return self._call(filename, offset, n)
        if self._max_staleness:
            self._sweeper.start()
            self.prune()
        claimed: list[Block] = []
        try:
            return self._read(filename, offset, offset + n, claimed)
        finally:
            if claimed:
                self._guard.run(self._release, claimed)

    def state(self, filename: str, offset: int) -> FetchState | None:
        """The state of the block that holds `offset`, or None if there is no such block."""
        block = self._table.get(filename, offset // self._block_size) if self._enabled else None
        if block is None:
            return None
        if (fetch := block.request) is None:
            return FetchState.FINISHED
        return FetchState.FETCHING if fetch.started else FetchState.CREATED

    def validate_and_update_file_signature(self, filename: str, signature: Hashable) -> bool:
        """Remember the file's signature, which is any value that changes when its content does.

        If it differs from the last one, this drops the file's blocks and returns False.
        """
        unchanged = self._signatures.get(filename, signature) == signature
        self._guard.run_or_defer(partial(self._sign, filename, signature))
        return unchanged

    def remove_file(self, filename: str) -> None:
        """Drop every block of a file."""
        self._guard.run_or_defer(partial(self._drop, filename))

    def flush(self) -> None:
        """Drop every block, also those in flight."""
        self._guard.run_or_defer(self._drop_all)

    def prune(self) -> None:
        """Drop the files that are older than `max_staleness` now.

        Every read does so too, and so does a background thread once a second.
        """
        self._guard.run_or_defer(self._drop_stale)

    def _call(self, filename: str, offset: int, n: int) -> bytes:
        data = self._fetcher(filename, offset, n)
        if len(data) > n:
            raise ValueError(f"the fetcher returned {len(data)} bytes of {filename!r}, not {n}")
        return bytes(data)

    def _read(self, filename: str, position: int, stop: int, claimed: list[Block]) -> bytes:
        size, parts = self._block_size, list[Bytes]()
        while position < stop:
            base = position - position % size
            low, high = position - base, min(stop - base, size)
            block = self._load(filename, position // size, -(-stop // size), claimed)
            if block is None:  # The whole budget is in flight.
                parts.append(self._call(filename, position, high - low))
            else:
                self._guard.run(self._table.use, block, low, high)
                parts.append(block.slab[low:high])
                if block.size < size:
                    self._check_end(block, claimed)
                    break
            if len(parts[-1]) < high - low:
                break
            position = base + high
        return b"".join(parts)

    def _load(self, filename: str, index: int, last: int, claimed: list[Block]) -> Block | None:
        """That block, once it is loaded, or None if it has no room. Later ones are requested."""
        for may_retry in (True, False):
            known = len(claimed)
            block = self._guard.run(self._claim, filename, index, last, claimed)
            for fetch in filter(None, [each.request for each in claimed[known:]]):
                self._pool.start(fetch.run)
            if block is None or (fetch := block.request) is None:
                return block
            while not fetch.wait(1.0):
                if not fetch.started:  # An interrupt may have kept its owner from queueing it.
                    self._pool.start(fetch.run)
            if block.loaded:
                return block
            # After another reader's failure this one tries too, once, so that they do not take
            # turns at failing.
            if fetch.failure and (block in claimed or not may_retry):
                raise own_copy(fetch.failure)
        return None

    def _claim(self, filename: str, first: int, last: int, claimed: list[Block]) -> Block | None:
        table, size = self._table, self._block_size
        source = Source(filename, filename, 0, self._counters)
        for index in range(first, min(last, first + _BLOCKS_AT_ONCE)):
            block = table.get(filename, index)
            if block is None:
                priority = Priority.WAITING if index == first else Priority.UPCOMING
                if (block := table.claim(source, index, size, size, priority)) is None:
                    break
                claimed.append(block)
                block.request, block.stream = _Fetch(partial(self._fetch, block)), claimed
            elif block.size < size:
                break
        return table.get(filename, first)

    def _fetch(self, block: Block) -> None:
        fetch, size = block.request, self._block_size
        fetch.started = True
        try:
            # The fetcher may well use warmfs, and this thread holds nothing of it.
            data = outside_entry_point(self._call, block.file, block.index * size, size)
        except BaseException as error:
            fetch.failure = error
            self._guard.run(self._table.fail, block)
        else:
            self._guard.run(self._store, block, data)

    def _store(self, block: Block, data: bytes) -> None:
        table, now = self._table, self._clock()
        block.slab = memoryview(data)
        table.shrink(block, len(data))
        table.finish(block, now)
        if block.queue and block.stream is None:
            table.abandon(block)
        if self._max_staleness and block.queue:
            if len(table.versions[block.file]) == 1:
                self._first_loaded.pop(block.file, None)  # Its earlier blocks have been evicted.
            self._first_loaded.setdefault(block.file, now)
            # Evicted files leave their entries behind, which must not pile up until they expire.
            if len(self._first_loaded) > 2 * len(table.versions) + 1024:
                for name in self._first_loaded.keys() - table.versions.keys():
                    del self._first_loaded[name]

    def _release(self, claimed: list[Block]) -> None:
        """A read has ended, and the blocks that it did not get to may be evicted."""
        for block in claimed:
            block.stream = None
            if block.queue is self._table.unread:
                self._table.abandon(block)
            elif block.request and block.request.cancel():
                self._table.fail(block)

    def _check_end(self, short: Block, claimed: list[Block]) -> None:
        """A short block ends the file, so a later one with bytes is from another version."""
        for fetch in filter(None, [block.request for block in claimed]):
            fetch.wait()

        def drop_if_inconsistent() -> bool:
            blocks = self._table.versions.get(short.file, {}).values()
            if found := any(b.index > short.index and b.loaded and b.size for b in blocks):
                self._drop(short.file)
            return found

        if self._guard.run(drop_if_inconsistent):
            raise FileChangedError(
                f"the cached blocks of {short.file!r} are inconsistent: a short block comes "
                "before a later one"
            )

    def _sign(self, filename: str, signature: Hashable) -> None:
        if self._signatures.get(filename, signature) != signature:
            self._drop(filename)
        self._signatures[filename] = signature
        self._signatures.move_to_end(filename)
        if len(self._signatures) > _MAX_SIGNATURES:
            # Without its signature, a file's blocks could never be checked again.
            self._drop(oldest := next(iter(self._signatures)))
            del self._signatures[oldest]

    def _drop(self, filename: str) -> None:
        self._table.remove_version(filename)
        self._first_loaded.pop(filename, None)

    def _drop_all(self) -> None:
        for filename in list(self._table.versions):
            self._drop(filename)

    def _drop_stale(self) -> None:
        oldest = self._clock() - self._max_staleness
        while self._first_loaded and next(iter(self._first_loaded.values())) < oldest:
            self._drop(next(iter(self._first_loaded)))

    def _repair(self, damaged: bool) -> None:
        if damaged:
            self._table.repair()
        for block in list(self._table.loading.blocks):
            if block.request.pid != os.getpid():  # Its thread stayed with the parent process.
                self._table.fail(block)
