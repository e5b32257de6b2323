"""The blocks and stat records that the folder holds. Trouble with it only means less caching.

A block lies in a file of its own, or in the file of a run: a few neighbouring blocks that fill a
huge page. Runs are aligned, so a block has two names to be looked for under. A run is published
only by a request that fetched all of it. That spares a stream most of its system calls, and costs a
small read no extra byte.
"""

import threading
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress

from warmfs._util.fork import reset_after_fork
from warmfs._util.reentry import outside_entry_point
from warmfs.cache._policies.admission import FIRST_USE_SHARE
from warmfs.cache._shared import files
from warmfs.cache._shared.folder import Folder
from warmfs.cache._shared.locks import LockingError, Locks
from warmfs.cache._shared.pages import HUGE_PAGE
from warmfs.cache._shared.quota import PROBATIONARY, PROTECTED, Name, Quota
from warmfs.cache._source import Range, Retention, Source

_MAX_RUN_BLOCKS = 8
# A run is admitted and evicted whole, so several must fit in the twentieth of a full cache that
# is left for probationary files.
MIN_RUNS = 64
_SAMPLES = 64

_NOTHING = memoryview(bytearray())
# The order of a search: whether to look for a run or a single block, and in which pools. The
# protected pool comes last too, since the file may just have moved there.
_RUN_FIRST: tuple[tuple[bool, tuple[int, ...]], ...]
_RUN_FIRST = (
    (True, (PROTECTED,)),
    (False, (PROTECTED,)),
    (True, (PROBATIONARY, PROTECTED)),
    (False, (PROBATIONARY, PROTECTED)),
)
_BLOCK_FIRST = tuple((not run, pools) for run, pools in _RUN_FIRST)


def warn_of_shortage(path: str, reason: str) -> None:
    with suppress(RuntimeWarning):  # Under `-W error`, it must not fail the read.
        warnings.warn(
            f"warmfs caches less than max_bytes in {path!r}: {reason}. "
            "Enlarge the volume (Docker: --shm-size) or set shared_dir.",
            RuntimeWarning,
            stacklevel=1,
        )


class BlockStore:
    """The constructor, `size` and `clear` raise `OSError`. Other methods just cache less."""

    def __init__(
        self, path: str, max_bytes: int, block_size: int, admission: bool, max_staleness: float = 0
    ) -> None:
        self.path = path
        self.block_size = block_size
        self.run_blocks = max(min(HUGE_PAGE // max(block_size, 1), _MAX_RUN_BLOCKS), 1)
        self._max_staleness = max_staleness
        self._limits = (max_bytes, admission)
        self._warned = False
        self._search = _RUN_FIRST
        self._quota = self._open()
        self._after_fork()
        reset_after_fork(self)

    def _after_fork(self) -> None:
        # A write is twenty system calls. Threads that made them together would hand the GIL over
        # at each one, which takes longer than the calls.
        self._writing = threading.Lock()

    @property
    def max_bytes(self) -> int:
        return self._limits[0]

    @property
    def window(self) -> int:
        """How far a reader may fetch ahead, without the folder evicting that before its turn."""
        return self.max_bytes // 4

    def size(self) -> int:
        """The bytes that the folder holds now."""
        return self._current().recount()

    def clear(self) -> None:
        self._current().clear()

    def present(self, source: Source, index: int) -> int:
        """How many blocks from `index` are in the file that has that one. 0 if none has."""
        if self._has_run(source, index):
            return self.run_blocks - index % self.run_blocks
        return int(self._has_block(source, index))

    def missing(self, source: Source, index: int, last: int) -> int:
        """How many blocks in a row are absent, from `index` up to `last`."""
        for at in range(index, last):
            new_run = at == index or not at % self.run_blocks
            if (new_run and self._has_run(source, at)) or self._has_block(source, at):
                return at - index
        return last - index

    def read(self, wanted: Range) -> int:
        """Copy as much of a range as one intact file has, and return the offset reached.

        If the range has no buffer, the file is only checked and marked as used.
        """
        source, start, stop, out, observer = wanted
        size, total = self.block_size, source.size
        index = start // size

        def copy(entry: files.Entry) -> Sequence[int]:
            if out is None:
                crcs = entry.check(length, size, self._max_staleness)
            else:
                crcs = entry.read(length, size, start - base, part, self._max_staleness)
            if crcs and source.retention is Retention.KEEP:
                entry.keep()
            return crcs

        try:
            for run, pools in self._search:
                count = self.run_blocks if run else 1
                first = index - index % count
                base = first * size
                length = min(count * size, total - base)
                if run and length <= size:
                    continue
                end = min(stop, base + length)
                part = _NOTHING if out is None else out[: end - start]
                name = self._name(source, first, run)
                if crcs := files.with_entry(self._quota, name, pools, copy):
                    break
            else:
                return start
        except OSError:
            return start
        self._search = _RUN_FIRST if run else _BLOCK_FIRST
        at = start
        while observer and part and at < end:
            to = min(end, at - at % size + size)
            crc = crcs[(at - base) // size] if to - at == size else None
            outside_entry_point(observer.feed, at, part[at - start : to - start], None, crc)
            at = to
        return end

    def peek(self, source: Source, start: int, size: int) -> bytes | None:
        """The bytes of one block, if they are at hand in memory. None is no proof of absence.

        A shortcut past `read` for small reads, which counts its hits.
        """
        quota, block, total = self._quota, self.block_size, source.size
        index, offset = divmod(start, block)
        if start + size > total or offset + size > block:
            return None
        if self._max_staleness or not quota.folder.in_memory:
            return None
        for run, _ in self._search[:2]:
            count = self.run_blocks if run else 1
            base = (index - index % count) * block
            if run and total - base <= block:
                continue
            name, length = self._name(source, base // block, run), min(count * block, total - base)
            if data := files.peek(quota, name, length, start - base, size):
                self._search = _RUN_FIRST if run else _BLOCK_FIRST
                source.counters.hits += 1
                source.counters.bytes_served += size
                return data
        return None

    def estimate(self, source: Source) -> int:
        """About how many of a version's bytes have been admitted, judged from a sample."""
        count, quota = -(-source.size // self.block_size), self._quota
        samples = {(2 * n + 1) * count // (2 * _SAMPLES) for n in range(_SAMPLES)}
        runs = {index - index % self.run_blocks for index in samples}
        runs = {
            first for first in runs if files.is_protected(quota, self._name(source, first, True))
        }
        found = sum(
            index - index % self.run_blocks in runs
            or files.is_protected(quota, self._name(source, index, False))
            for index in samples
        )
        return source.size * found // len(samples)

    def has_unused_room(self, size: int) -> bool:
        """Whether so many more bytes would be admitted without displacing any."""
        with suppress(OSError):
            return sum(self._quota.usage()) + size <= self._quota.budget() * FIRST_USE_SHARE
        return False

    def takes_runs(self) -> bool:
        """Whether the folder is large enough to hold runs, and not only single blocks."""
        with suppress(OSError):
            return self._quota.budget() >= MIN_RUNS * self.run_blocks * self.block_size
        return False

    def publish(self, source: Source, index: int, data: memoryview) -> None:
        """`data` is one block, or a whole run."""
        size = self.block_size
        name = self._name(source, index, len(data) > size)
        self._write(
            lambda quota: files.write(quota, name, data, size, source.retention is Retention.KEEP)
        )

    def discard(self, source: Source) -> None:
        """Remove every block of a version."""
        for index in range(-(-source.size // self.block_size)):
            for run in (False,) if index % self.run_blocks else (False, True):
                name = self._name(source, index, run)
                if files.find(self._quota, name) is not None:
                    with suppress(OSError):
                        files.remove(self._quota, name)

    def get_record(self, key: str) -> bytes | None:
        with suppress(OSError):
            return files.read_record(self._quota, Name(*files.digest(key)))
        return None

    def set_record(self, key: str, record: bytes | None) -> None:
        """If the new record cannot be stored, the old one goes all the same."""
        name = Name(*files.digest(key))
        if record is None or not self._write(lambda quota: files.write_record(quota, name, record)):
            with suppress(OSError):
                files.remove(self._current(), name)

    def _locks(self) -> Locks:
        try:
            return self._current().folder.locks
        except OSError as error:
            raise LockingError(*error.args) from error

    def _has_run(self, source: Source, index: int) -> bool:
        first = index - index % self.run_blocks
        exists = self.run_blocks > 1 and (first + 1) * self.block_size < source.size
        return exists and files.find(self._quota, self._name(source, first, True)) is not None

    def _has_block(self, source: Source, index: int) -> bool:
        return files.find(self._quota, self._name(source, index, False)) is not None

    def _name(self, source: Source, index: int, run: bool) -> Name:
        text, number = files.digest(f"{self.block_size}\0{source.key}")
        return Name(f"{text}{'+' if run else '-'}{index:x}", number + index)

    def _write(self, write: Callable[[Quota], None]) -> bool:
        try:
            with self._writing:
                write(self._current())
        except (TimeoutError, BlockingIOError, FileNotFoundError):
            # A stuck lock, nothing to evict, or a deleted folder. All are temporary, so none is
            # worth a warning.
            return False
        except OSError as error:
            self._warn(str(error))
            return False
        return True

    def _current(self) -> Quota:
        """The folder's quota. The folder is made anew if someone has deleted it."""
        if self._quota.folder.deleted:
            try:
                self._quota = self._open()
            except (FileNotFoundError, FileExistsError):
                pass  # The deletion is still under way.
            except OSError as error:
                self._warn(str(error))
        return self._quota

    def _open(self) -> Quota:
        return Quota(Folder(self.path), *self._limits, on_shortage=self._warn)

    def _warn(self, reason: str) -> None:
        if not self._warned:
            self._warned = True
            warn_of_shortage(self.path, reason)
