"""The block cache on its own, over any fetcher."""

import time
from collections.abc import Callable, Hashable

from cachetools import LRUCache

from warmfs._stats import Counters
from warmfs._util.checksums import Bytes
from warmfs._util.pool import Pool
from warmfs.cache._blocks import BlockCache
from warmfs.cache._source import Receiver, Source, Urgency
from warmfs.cache._table import BlockTable, FetchState

Fetcher = Callable[[str, int, int], Bytes]

_FETCH_THREADS = 32
_MAX_SIGNATURES = 100_000


class _FetcherSource(Source):
    __slots__ = ("_fetcher", "_pool")

    def __init__(self, filename: str, fetcher: Fetcher, pool: Pool, counters: Counters) -> None:
        super().__init__(filename, "", None, counters)
        self._fetcher = fetcher
        self._pool = pool

    def fetch(self, start: int, stop: int, receiver: Receiver) -> None:
        receiver.write(_call(self._fetcher, self.file, start, stop - start))

    def schedule(self, job: Callable[[], object], urgency: Urgency) -> None:
        self._pool.start(job, urgency)


def _call(fetcher: Fetcher, filename: str, offset: int, n: int) -> Bytes:
    data = fetcher(filename, offset, n)
    if len(data) > n:
        raise ValueError(f"the fetcher returned {len(data)} bytes of {filename!r}, not {n}")
    return data


class RamFileBlockCache:
    """An LRU cache of aligned blocks, bounded in bytes, with one fetch per block.

    `fetcher(filename, offset, n)` returns `n` bytes, or fewer at the end of the file. It runs on
    the cache's threads, for several blocks at once. Its errors reach the reader and are never
    cached.

    A `block_size` or `max_bytes` of 0 turns caching off. A file is dropped once one of its blocks
    is more than `max_staleness` seconds old, by `clock`; 0 means never. With `admission`, loops
    and scans larger than the cache do not flush it.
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
        self._fetcher = fetcher
        self._table = BlockTable(max_bytes, admission)
        self._blocks = BlockCache(self._table, block_size, max_staleness, clock)
        self._pool = Pool("warmfs-fetcher", _FETCH_THREADS, inner=True)
        self._counters = Counters()
        self._signatures = _Signatures(self._table)  # Guarded by the loader's lock.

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
        if n and (not self._blocks.enabled or n > self._table.max_bytes):
            return bytes(_call(self._fetcher, filename, offset, n))
        return self._blocks.read(self._source(filename), offset, n)

    def state(self, filename: str, offset: int) -> FetchState | None:
        """The state of the block that holds `offset`, or None if there is no such block."""
        if not self._blocks.enabled:
            return None
        block = self._table.get(self._source(filename).key, offset // self._blocks.block_size)
        return block.state if block else None

    def validate_and_update_file_signature(self, filename: str, signature: Hashable) -> bool:
        """Remember the file's signature. If it has changed, drop the file and return False."""
        with self._blocks.loader.lock:
            unchanged = self._signatures.get(filename, signature) == signature
            self._signatures[filename] = signature
            if not unchanged:
                self._signatures.drop_blocks(filename)
            return unchanged

    def remove_file(self, filename: str) -> None:
        self._blocks.remove_file(filename)

    def flush(self) -> None:
        """Drop every block, also those in flight."""
        self._blocks.flush()

    def prune(self) -> None:
        """Drop stale files now. Each read does, and a background thread does every second."""
        self._blocks.prune()

    def _source(self, filename: str) -> Source:
        return _FetcherSource(filename, self._fetcher, self._pool, self._counters)


class _Signatures(LRUCache[str, Hashable]):
    """A file whose signature is forgotten loses its blocks, which could never be checked again."""

    def __init__(self, table: BlockTable) -> None:
        super().__init__(_MAX_SIGNATURES)
        self._table = table

    def popitem(self) -> tuple[str, Hashable]:
        filename, signature = super().popitem()
        self.drop_blocks(filename)
        return filename, signature

    def drop_blocks(self, filename: str) -> None:
        for key in self._table.keys_of(filename):
            self._table.remove_version(key)
