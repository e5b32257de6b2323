"""The file object for reading."""

import io
import operator
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, TypeVar

from warmfs._core.read.opening import Opening
from warmfs._core.read.parquet import files as parquet
from warmfs._core.read.parquet.footer import TAIL
from warmfs._core.read.slices import RESTARTS, restarting
from warmfs._core.read.verify import Verifier
from warmfs._core.read.version import Version
from warmfs._core.store import Store
from warmfs.cache._policies.readahead import ReadAhead
from warmfs.cache._stream import Stream
from warmfs.errors import ChecksumError, FileChangedError
from warmfs.plugins import FileStat

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

T = TypeVar("T")

# Lines and small sequential reads are served from a private buffer, in a tenth of the time of a
# read from the cache. The buffer does not count towards `max_bytes`, so it stays small.
_BUFFER = 64 * 1024
_SMALL_READ = 16 * 1024
# With caching off, every refill is a request.
_UNCACHED_BUFFER = 1024 * 1024


class Reader(io.BufferedIOBase):
    """One version of a file. Every read returns its bytes or raises `FileChangedError`.

    `pread` is safe from any number of threads; the methods that use the position are for one
    thread at a time. A handle survives fork.
    """

    __slots__ = (
        "_blocks", "_buffer", "_buffer_start", "_next", "_parquet", "_position", "_seen", "_size",
        "_stream", "_verifier", "_version",
    )  # fmt: skip

    mode = "rb"

    # The inherited finaliser calls `close`, and an interrupt that lands in Python code during
    # garbage collection is lost. A stream notices by itself that its handle has gone.
    __del__ = io.IOBase.close

    def __init__(
        self, store: Store, path: str, revision: str | None, stat: FileStat | None = None
    ) -> None:
        """Opens the current version, or without any request the one that `stat` describes."""
        stream = Stream(ReadAhead(store.blocks.block_size), self)
        if stat:
            self._bind(Version(store, stat, revision), stream)
        else:
            self._bind(restarting(_open_for, stream, store, path, revision), stream)
        self._position = 0
        self._seen = stat is not None
        """Whether the caller has had bytes or the size. Until then, the version may change."""

    def _bind(self, version: Version, stream: Stream) -> None:
        self._version, self._size, self._stream = version, version.size, stream
        self.path = self.name = version.stat.path
        self._blocks = version.store.blocks
        self._verifier: Verifier | None = None
        self._parquet: parquet.ParquetReads | None = None
        self._buffer, self._buffer_start = b"", 0
        self._next = 0
        """Where the last read ended."""

    @property
    def size(self) -> int:
        self._seen = True
        return self._size

    @property
    def version(self) -> str:
        """Give this to `open` as `if_version`, to replace exactly what was read."""
        self._seen = True
        version = self._version
        if not version.size and version.stat.partial:  # The reply may have named no version.
            with suppress(FileNotFoundError):
                current = version.store.stat(self.path, version.revision)
                if not current.size:
                    return current.version
        return version.stat.version

    @property
    def blocksize(self) -> int:
        return self._blocks.block_size or _UNCACHED_BUFFER

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        self._check_open()
        return self._position

    # The parameters of these two have fsspec's names, since programs pass them as keywords.

    def seek(self, loc: int, whence: int = 0) -> int:
        if whence or type(loc) is not int or loc < 0 or self._stream.closed:
            self._check_open()
            if whence not in (0, 1, 2):
                raise ValueError(f"whence must be 0, 1 or 2, not {whence!r}")
            base = self.size if whence == 2 else self._position if whence else 0
            loc = base + operator.index(loc)
            if loc < 0:
                raise ValueError(f"negative seek position {loc}")
        self._position = loc
        return loc

    def read(self, length: int | None = -1) -> bytes:
        position = self._position
        if type(length) is int and 0 < length <= _BUFFER:
            low = position - self._buffer_start
            if low >= 0 and low + length <= len(self._buffer):
                self._position = self._next = position + length
                return self._buffer[low : low + length]
            if position != self._next:
                # From the start of the file, bytes must pass the verifier.
                data = self._blocks.peek(self._version, position, length) if position else None
                if data is not None and not self._stream.closed:
                    if self._verifier:
                        self._verifier.feed(position, data)
                    self._position = self._next = position + length
                    self._seen = True
                    return data
            elif length <= _SMALL_READ and not (self._parquet and self._parquet.exact):
                data = self.read1(length)
                return data + self.read(length - len(data)) if 0 < len(data) < length else data
        count = -1 if length is None else operator.index(length)
        data = self._peek_whole() if count < 0 and not position else None
        data = data or self._read_at(position, count)
        self._position = self._next = position + len(data)
        return data

    def read1(self, size: int | None = -1, /) -> bytes:
        if size is not None and (size == 0 or size > _BUFFER):
            return self.read(size)
        low = self._fill()
        data = self._buffer[low:] if size is None or size < 0 else self._buffer[low : low + size]
        self._position = self._next = self._position + len(data)
        return data

    def readall(self) -> bytes:
        return self.read()

    def readinto(self, buffer: "WriteableBuffer", /) -> int:
        with memoryview(buffer) as view:
            if view.readonly:
                raise TypeError("readinto() needs a writable buffer")
            if not view.nbytes:
                return len(self.read(0))
            with view.cast("B") as out:
                if len(out) <= _SMALL_READ:
                    data = self.read(len(out))
                    out[: len(data)] = data
                    return len(data)
                position = self._position
                count = self._read_with(Version.read_into, position, len(out), out)
        self._position = self._next = position + count
        return count

    def readinto1(self, buffer: "WriteableBuffer", /) -> int:
        return self.readinto(buffer)

    def peek(self, size: int = 0, /) -> bytes:
        low = self._fill()
        return self._buffer[low : low + max(size, io.DEFAULT_BUFFER_SIZE)]

    def readline(self, size: int | None = -1, /) -> bytes:
        low = self._position - self._buffer_start
        if size == -1 and low >= 0 and (high := self._buffer.find(b"\n", low) + 1):
            self._position = self._next = self._buffer_start + high
            return self._buffer[low:high]
        self._check_open()
        parts = []
        left = -1 if size is None else size
        while left:
            low = self._fill()
            limit = len(self._buffer) if left < 0 else min(low + left, len(self._buffer))
            newline = self._buffer.find(b"\n", low, limit) + 1
            part = self._buffer[low : newline or limit]
            parts.append(part)
            self._position = self._next = self._position + len(part)
            if newline or not part:
                break
            left -= len(part)
        return b"".join(parts)

    def pread(self, offset: int, size: int) -> bytes:
        """`size` bytes from `offset`, or fewer at the end. Leaves the position alone."""
        if offset < 0 or size < 0:
            raise ValueError(f"offset and size must not be negative, got {offset} and {size}")

        # Threads could race over a change of version, so here the version is settled first.
        self._check_open()
        self._seen = True
        version = self._version
        data = version.store.blocks.peek(version, offset, size) if size else b""
        return version.read(offset, size) if data is None else data

    def close(self) -> None:
        self._stream.close()
        self._buffer = b""
        super().close()

    def _check_open(self) -> None:
        if self._stream.closed:
            raise ValueError("I/O operation on closed file")

    def _peek_whole(self) -> bytes | None:
        """The whole file, if it is small and cached. It was verified when it arrived."""
        self._check_open()
        version = self._version
        if not (version.size and version.arrives_whole):
            return None
        data = version.store.blocks.peek(version, 0, version.size)
        self._seen |= data is not None
        return data

    def _fill(self) -> int:
        """Make the buffer hold the position, unless that is at the end. Returns its index there."""
        position = self._position
        low = position - self._buffer_start
        if 0 <= low < len(self._buffer):
            return low
        blocks = self._blocks
        if blocks.enabled:  # Never into the next block, which may not be wanted.
            count = min(_BUFFER, blocks.block_size - position % blocks.block_size)
        else:
            count = _BUFFER if self._version.store.local else _UNCACHED_BUFFER
        self._buffer, self._buffer_start = self._read_at(position, count), position
        return 0

    def _read_at(self, position: int, count: int) -> bytes:
        size = sys.maxsize if count < 0 else count
        return self._read_with(Version.read, position, size, size)

    def _read_with(self, read: Callable[..., T], position: int, count: int, extent: object) -> T:
        """Call a method of `Version`, and again after a failure that the caller need not see.

        `extent` is the method's second argument: a size for `read`, or a buffer for `read_into`.
        """
        self._check_open()
        restarts = 0
        while True:
            version = self._version
            self._blocks = version.store.blocks
            jumps = position != self._next and self._size > parquet.MIN_SIZE
            try:
                if position == 0:
                    self._verifier, self._parquet = version.verifier(), None
                elif jumps or (self._parquet and self._parquet.exact):
                    self._parquet = reads = self._parquet or parquet.ParquetReads(version)
                    reads.before_read(position, min(position + count, self._size), self._stream)
                    version = reads.exact or version
                result = read(version, position, extent, self._stream, self._verifier)
                if jumps and self._parquet and position + TAIL <= self._size <= position + count:
                    self._parquet.after_tail(_last_bytes(result, extent))
            except ChecksumError:
                if position or restarts == RESTARTS:
                    raise
            except FileChangedError:
                if self._seen or restarts == RESTARTS:
                    raise
                old, stream = self._stream, Stream(ReadAhead(self._blocks.block_size), self)
                fresh = restarting(_open_for, stream, version.store, self.path, version.revision)
                if not self._seen:  # A `pread` may have begun meanwhile.
                    self._bind(fresh, stream)
                    old.close()
            else:
                self._seen |= count != 0
                return result
            restarts += 1


def _last_bytes(result: object, extent: object) -> bytes:
    """The last `TAIL` bytes that `Version.read` returned, or that `Version.read_into` wrote."""
    if isinstance(result, bytes):
        return result[-TAIL:]
    assert isinstance(result, int)
    assert isinstance(extent, memoryview)
    return bytes(extent[result - TAIL : result])


def _open_for(stream: Stream, store: Store, path: str, revision: str | None) -> Version:
    def if_cached(stat: FileStat) -> Version | None:
        version = Version(store, stat)
        return version if version.arrives_whole and store.blocks.has(version) else None

    # Without the shared tier this shortcut saves nothing, since `Opening` is as fast.
    if store.blocks.shared and not revision and (version := store.read_if_current(path, if_cached)):
        return version
    return Opening(store, path, revision, stream, 0, 1).run()
