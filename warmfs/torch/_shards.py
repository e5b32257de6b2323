"""Opens one reader's shards in turn, and fetches the next while it reads."""

from collections import deque
from collections.abc import Iterator
from itertools import islice

from warmfs.cache._stream import Stream
from warmfs.front._entry import ReadFile, open_reader
from warmfs.torch._ahead import Lookahead
from warmfs.torch._files import File

# The most shards fetched ahead. Only small ones, whose round trips dominate, get that far.
_MOST_AHEAD = 32


class ShardQueue:
    """Fetches ahead for a reader that uses at least half of a shard's bytes.

    One that takes a few columns of Parquet does not, and would pay for all the others.
    """

    def __init__(self, files: Iterator[File], workers: int) -> None:
        self._files = files
        self._lookahead = Lookahead(_MOST_AHEAD, workers)
        self._coming: deque[tuple[File, Stream]] = deque()
        self._current: tuple[File, Stream] | None = None
        self._half_read_at = 0
        """What the store's count of bytes served will be when half of this shard has been."""
        self._uses_most = self._fetching = False

    def open_next(self) -> ReadFile:
        """The caller closes the file."""
        if self._current:
            self._uses_most = self._is_half_read()
            self._current[1].close()
        self._current = self._coming.popleft() if self._coming else (next(self._files), Stream())
        shard = self._current[0]
        file = open_reader(shard.fs, shard.path, shard.revision)
        self._half_read_at = shard.store.counters.bytes_served + file.size // 2
        self._lookahead.expect(file.size)
        self._fetching = False
        if self._uses_most:
            self._fetch_ahead()
        return file

    def note_progress(self) -> None:
        """Call this now and then while a shard is being read."""
        if not self._fetching and self._is_half_read():
            self._fetch_ahead()

    def close(self) -> None:
        for _, stream in filter(None, [self._current, *self._coming]):
            stream.close()

    def _is_half_read(self) -> bool:
        assert self._current
        return self._current[0].store.counters.bytes_served >= self._half_read_at

    def _fetch_ahead(self) -> None:
        self._fetching = True
        for file in islice(self._files, max(self._lookahead.files - len(self._coming), 0)):
            self._coming.append((file, self._lookahead.fetch(file)))
