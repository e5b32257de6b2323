"""Shares blocks, fetches in flight and stat records between processes.

Whoever fetches a block holds a lock on its number, and the others poll for the file. Trouble with
the folder never fails a read: it only means less caching.
"""

import mmap
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from warmfs._checksums import CRCS, Bytes
from warmfs._fork import reset_after_fork
from warmfs.cache._fetch import Fetch
from warmfs.cache._shared import files
from warmfs.cache._shared.folder import Folder
from warmfs.cache._shared.space import Name, Space
from warmfs.cache._source import Cancelled, Receiver, Source, Urgency
from warmfs.cache._verify import Verifier

# How long a block may stay claimed before its owner counts as stopped. It is longer than an owner
# that is merely stalled takes to hedge.
_PATIENCE_SECONDS = 2.0
# A stopped owner holds many claims. Once one wait has run out, the next ones are short.
_SHORT_PATIENCE_SECONDS = 0.1
_IMPATIENT_SECONDS = 5.0
_FIRST_POLL_SECONDS, _LONGEST_POLL_SECONDS = 0.002, 0.016


def warn_of_shortage(path: str, reason: str) -> None:
    with suppress(RuntimeWarning):  # Under `-W error`, it must not fail the read.
        warnings.warn(
            f"warmfs caches less than max_bytes in {path!r}: {reason}. "
            "Enlarge the volume (Docker: --shm-size) or set shared_dir.",
            RuntimeWarning,
            stacklevel=1,
        )


class SharedTier:
    """Raises `OSError` at once if the folder cannot be used, and never afterwards."""

    def __init__(
        self, path: str, max_bytes: int, block_size: int, admission: bool, max_staleness: float = 0
    ) -> None:
        self.path = path
        self._block_size = block_size
        self._max_staleness = max_staleness
        self._limits = (max_bytes, admission)
        self._warned = False
        self._impatient_until = 0.0
        self._space = self._open()
        self._after_fork()
        reset_after_fork(self)

    def _after_fork(self) -> None:
        self._buffers: list[memoryview] = []
        # A write is twenty system calls. Threads that made them together would hand the GIL over
        # at each one, which takes longer than the calls.
        self._writing = threading.Lock()

    def size(self) -> int:
        """The bytes that the folder holds now."""
        return self._current().recount()

    def clear(self) -> None:
        self._current().clear()

    def has(self, source: Source, index: int) -> bool:
        return files.exists(self._space, self._name(source, index))

    def read(
        self, source: Source, start: int, out: memoryview | None, verifier: Verifier | None = None
    ) -> bool:
        """Fill `out` from one block, if it is here and intact. With None, mark it as used."""
        index, offset = divmod(start, self._block_size)
        size = self._size_of(source, index)
        try:
            with files.Entry(self._space, self._name(source, index), self._max_staleness) as entry:
                crc = None
                if out is not None and len(out) == size:
                    if (crc := entry.read_all(out)) is None:
                        return False
                elif not entry.read_part(
                    size, offset, memoryview(bytearray()) if out is None else out
                ):
                    return False
                if source.keep:
                    entry.keep()
        except OSError:
            return False
        if verifier and out is not None:
            usable = verifier.crc is CRCS["crc32c"] and size == self._block_size
            verifier.feed(start, out, crc if usable else None)
        return True

    def fetch(self, source: Source, start: int, stop: int, receiver: Receiver) -> None:
        """As `Source.fetch`, but each block is downloaded by one process for all.

        Read-ahead skips what the folder has or is about to have, since its reader can take that
        from there, with one copy instead of three.
        """
        size = self._block_size
        index, last = start // size, -(-stop // size)
        fetch = receiver if isinstance(receiver, Fetch) else None
        patient = time.monotonic() > self._impatient_until
        guess = fetch if fetch and fetch.urgency is Urgency.AHEAD and patient else None
        with self.publisher(source, start, stop, receiver) as publisher:
            wait = _Wait(self)
            while index < last and receiver.wanted:
                if guess and self.has(source, index):
                    guess.skip()
                    count = 1
                elif not guess and publisher.copy(index):
                    count = 1
                elif count := self._download(source, index, last, publisher, wait.expired):
                    if fetch and fetch.stream and fetch.urgency is Urgency.NEEDED:
                        # Nobody else brought it, so what was skipped may not be coming either.
                        fetch.stream.frontier = 0
                elif guess:
                    guess.skip()
                    count = 1
                else:
                    wait.pause()
                    continue
                index += count
                wait = _Wait(self)

    @contextmanager
    def publisher(
        self, source: Source, start: int, stop: int, receiver: Receiver
    ) -> Iterator["_Publisher"]:
        """A receiver of whole blocks that publishes each, then passes its part of the range on."""
        try:
            buffer = self._buffers.pop()
        except IndexError:
            buffer = memoryview(mmap.mmap(-1, self._block_size, flags=mmap.MAP_PRIVATE))
        try:
            yield _Publisher(self, source, start, stop, receiver, buffer)
        finally:
            self._buffers.append(buffer)

    def discard(self, source: Source) -> None:
        """Remove every block of a version."""
        for index in range(-(-(source.size or 0) // self._block_size)):
            if self.has(source, index):
                with suppress(OSError):
                    files.remove(self._space, self._name(source, index))

    def get_record(self, key: str) -> bytes | None:
        with suppress(OSError), files.Entry(self._space, files.name_of(key)) as entry:
            record = bytearray(min(max(entry.size, 0), 1 << 16))
            if entry.read_all(memoryview(record)) is not None:
                return bytes(record)
        return None

    def set_record(self, key: str, record: bytes | None) -> None:
        with suppress(OSError):
            files.remove(self._current(), files.name_of(key))
        if record is not None:
            self._write(files.name_of(key), record, keep=False)

    @contextmanager
    def exclusive(self, key: str) -> Iterator[None]:
        """Keep other processes out of a `with` block of the same key, within reason."""
        folder, number = self._current().folder, files.name_of(key).number
        wait, held = _Wait(self), False
        with suppress(OSError):
            while not (held := folder.try_lock(number)) and not wait.expired:
                wait.pause()
        try:
            yield
        finally:
            if held:
                folder.unlock(number)

    def _download(
        self, source: Source, index: int, last: int, publisher: "_Publisher", force: bool
    ) -> int:
        """Fetch the missing blocks from `index` that nobody else is fetching. Returns how many."""
        folder, first = self._current().folder, self._name(source, index).number
        held = count = 0
        try:
            try:
                while not force and index + count < last and folder.try_lock(first + count):
                    held += 1
                    # The first is fetched even if present: it may be there, yet unreadable.
                    if count and self.has(source, index + count):
                        break
                    count += 1
            except OSError as error:
                self._warn(f"its files cannot be locked ({error})")
                force = True
            if count and publisher.copy(index):  # Published just before we got its lock.
                return 1
            if force:
                count = 1
                while index + count < last and not self.has(source, index + count):
                    count += 1
            if count:
                stop = (index + count - 1) * self._block_size + self._size_of(
                    source, index + count - 1
                )
                publisher.seek(index)
                source.fetch(index * self._block_size, stop, publisher)
            return count
        finally:
            if held:
                folder.unlock(first, held)

    def _write(self, name: Name, data: Bytes, keep: bool) -> None:
        try:
            with self._writing:
                files.write(self._current(), name, data, keep)
        except (TimeoutError, BlockingIOError, FileNotFoundError):
            pass  # A stuck lock, no victim, or a folder that was deleted under us: all pass.
        except OSError as error:
            self._warn(str(error))

    def _current(self) -> Space:
        """The folder's space, made anew if someone has deleted it."""
        if self._space.folder.deleted:
            try:
                self._space = self._open()
            except (FileNotFoundError, FileExistsError):
                pass  # The deletion is still under way.
            except OSError as error:
                self._warn(str(error))
        return self._space

    def _open(self) -> Space:
        return Space(Folder(self.path), *self._limits, on_shortage=self._warn)

    def _warn(self, reason: str) -> None:
        if not self._warned:
            self._warned = True
            warn_of_shortage(self.path, reason)

    def _name(self, source: Source, index: int) -> Name:
        return files.name_of(f"{self._block_size}\0{source.key}", index)

    def _size_of(self, source: Source, index: int) -> int:
        assert source.size is not None
        return min(self._block_size, source.size - index * self._block_size)


class _Wait:
    """Polls for another process, with growing pauses, until patience runs out."""

    def __init__(self, tier: SharedTier) -> None:
        self._tier = tier
        self._began = time.monotonic()
        self._pause = _FIRST_POLL_SECONDS
        self.expired = False

    def pause(self) -> None:
        time.sleep(self._pause)
        self._pause = min(2 * self._pause, _LONGEST_POLL_SECONDS)
        now = time.monotonic()
        if now - self._began > _PATIENCE_SECONDS:
            self._tier._impatient_until = now + _IMPATIENT_SECONDS
        impatient = now < self._tier._impatient_until
        self.expired = impatient and now - self._began > _SHORT_PATIENCE_SECONDS


class _Publisher:
    """Blocks are published before they are passed on, so a reader that exits leaves them all."""

    def __init__(
        self,
        tier: SharedTier,
        source: Source,
        start: int,
        stop: int,
        receiver: Receiver,
        buffer: memoryview,
    ) -> None:
        self._tier, self._source, self._receiver = tier, source, receiver
        self._start, self._stop = start, stop
        self._buffer = buffer
        self.seek(start // len(buffer))

    @property
    def wanted(self) -> bool:
        return self._receiver.wanted

    def seek(self, index: int) -> None:
        self._index, self._filled = index, 0
        self._block = self._buffer[: max(self._tier._size_of(self._source, index), 0)]

    def copy(self, index: int) -> bool:
        """Pass a block on from the folder, if it is there."""
        self.seek(index)
        found = self._tier.read(self._source, index * len(self._buffer), self._block)
        if found:
            self._pass_on()
        return found

    def write(self, data: Bytes) -> None:
        stop = self._filled + len(data)
        if stop < len(self._block):
            self._block[self._filled : stop] = data
            self._filled = stop
            return
        rest = memoryview(data)
        while rest:
            if not self._block:
                raise Cancelled
            count = min(len(rest), len(self._block) - self._filled)
            if count == len(self._block):
                self._block = rest[:count]  # It came whole, and needs no gathering.
            else:
                self._block[self._filled : self._filled + count] = rest[:count]
            self._filled += count
            rest = rest[count:]
            if self._filled == len(self._block):
                name = self._tier._name(self._source, self._index)
                self._tier._write(name, self._block, self._source.keep)
                self._pass_on()
                self.seek(self._index + 1)

    def _pass_on(self) -> None:
        base = self._index * len(self._buffer)
        self._receiver.write(self._block[max(self._start - base, 0) : self._stop - base])
