"""Shares fetches in flight between processes.

Whoever fetches blocks holds a lock on their numbers until they are published, and the others poll
for their files. They wait for as long as bytes keep reaching the holder. The numbers belong to the
file and not to its version, so that the request that learns the version can hold them too.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from warmfs._observing import counting
from warmfs._stats import Counters
from warmfs._util.target import Target
from warmfs.cache._policies.ranges import STREAM_REQUEST
from warmfs.cache._policies.readahead import neighbourhood, room_for
from warmfs.cache._shared import files
from warmfs.cache._shared.locks import Claim, Holder, LockingError
from warmfs.cache._shared.publisher import Publisher, give_back, take_buffer
from warmfs.cache._shared.store import BlockStore
from warmfs.cache._source import (
    Priority,
    Range,
    Receiver,
    Retention,
    Source,
    SourceWrapper,
    pass_on,
)

T = TypeVar("T")

_FIRST_POLL_SECONDS, _LONGEST_POLL_SECONDS = 0.002, 0.016
# The lock on this index, just before a file's first block, is held while its stat is fetched.
_STAT_INDEX = -1
_MAX_BLOCKS = 1 << 44


class SharedSource(SourceWrapper):
    """A source whose blocks one process of the machine downloads for all."""

    __slots__ = ("_tier",)

    # Each request needs a buffer of its size, which lies outside the budget.
    largest_request = STREAM_REQUEST

    def __init__(self, inner: Source, tier: "SharedTier") -> None:
        super().__init__(inner)
        self._tier = tier

    def fetch(self, receiver: Receiver, priority: Priority) -> None:
        if self.retention is Retention.DROP:
            self.inner.fetch(receiver, priority)
        else:
            self._tier.fetch(self.inner, receiver, priority)

    def read_stored(self, part: Range, before_waiting: Callable[[], object] | None) -> int:
        tier, size = self._tier, self._tier.block_size
        index = part.start // size
        if before_waiting is None:
            return max(part.start, (index + tier.present(self, index)) * size)
        reached = tier.read(part)
        if reached == part.start and tier.wait_for_others(self, index, before_waiting):
            reached = tier.read(part)
        if reached > part.start and part.out is not None:
            self.counters.hits += -(-reached // size) - index
        return reached

    def store_neighbours(self, offset: int) -> bool:
        # The folder's blocks count, whichever process fetched them. Counting takes system calls,
        # which are left to another thread.
        if neighbourhood(offset, self.size, self.size):
            self.schedule(partial(self._tier.fill_around, self.inner, offset), Priority.READ_AHEAD)
        return True


class _NoReader:
    """The receiver of blocks that only the folder gets."""

    wanted = True

    def __init__(self) -> None:
        self.target = Target([(0, bytearray())])

    def progressed(self) -> None:
        pass

    def on_cancel(self, wake: Callable[[], object]) -> None:
        pass


class SharedTier(BlockStore):
    """A block store with locks, so that no two processes download the same block."""

    def fetch(self, source: Source, receiver: Receiver, priority: Priority) -> None:
        """As `Source.fetch`.

        Unless a reader is waiting, blocks that the folder has or is about to have are skipped, and
        nothing more is delivered. The reader will copy them from the folder, once instead of twice,
        and meanwhile this thread can download something else.
        """
        target = receiver.target
        self._fetch(source, target.filled, target.stop, receiver, priority is Priority.WAITING)

    def fill_around(self, source: Source, offset: int) -> None:
        """Bring the neighbours of a block into the folder, if its file is being read all over."""
        size = self.block_size
        # In a full cache they would be evicted before they were read.
        if not self.has_unused_room(STREAM_REQUEST):
            return
        around = neighbourhood(offset, self.estimate(source), source.size)
        if around is None or not self.has_unused_room(room_for(around)):
            return
        step, wanted = self.run_blocks * size, offset - offset % size
        for start in range(around[0] - around[0] % step, around[1], step):
            stop = min(start + step, source.size)
            # The reader's own block is on its way.
            for low, high in [(start, min(stop, wanted)), (max(start, wanted + size), stop)]:
                if low < high:
                    job = partial(self._fetch, source, low, high, _NoReader(), False)
                    source.schedule(job, Priority.READ_AHEAD)

    def _fetch(
        self, source: Source, start: int, stop: int, receiver: Receiver, waiting: bool
    ) -> None:
        index, last = start // self.block_size, -(-stop // self.block_size)
        pause = _FIRST_POLL_SECONDS

        def take_present() -> int:
            if waiting:
                return self._copy(source, index, receiver)
            return self.present(source, index)

        def fetch_missing(got: Claim | Holder | None) -> int:
            end = min(got.stop - self._number(source.file, 0), last) if got else last
            if isinstance(got, Claim):
                # They may have been published just before we got their lock.
                return take_present() or self._download(source, index, end, receiver, [got])
            if got is None or got.stuck:
                return self._download(source, index, end, receiver, [])
            return 0 if waiting else end - index

        while index < last and receiver.wanted:
            count = take_present() or self._hold(source.file, index, last - index, fetch_missing)
            index, pause = index + count, _FIRST_POLL_SECONDS if count else _sleep(pause)

    def wait_for_others(
        self, source: Source, index: int, before_waiting: Callable[[], object]
    ) -> bool:
        """Wait while another thread or process is fetching this block. False if none was."""
        number, pause, waited = self._number(source.file, index), _FIRST_POLL_SECONDS, False
        began = time.perf_counter()
        while not self.present(source, index) and self._is_being_fetched(number):
            if not waited:
                before_waiting()
            pause, waited = _sleep(pause), True
        if waited and source.retention is not Retention.KEEP:
            counting.count_wait(source.counters, counting.Wait.READ, time.perf_counter() - began)
        return waited

    def publisher(self, source: Source, start: int, stop: int, receiver: Receiver) -> Publisher:
        """For the whole blocks that a request made under `reserve` brings. It must be closed."""
        indexes = (_STAT_INDEX, start // self.block_size)
        claims = [self._locks().own(self._number(source.file, index)) for index in indexes]
        return Publisher(self, source, start, stop, receiver, [*filter(None, claims)])

    def exclusive(self, file: str, work: Callable[[], T], counters: Counters | None = None) -> T:
        """Call `work` under a file's stat lock. A holder that is stuck is not waited for."""

        def attempt(got: Claim | Holder | None) -> list[T]:
            return [] if isinstance(got, Holder) and not got.stuck else [work()]

        pause = _FIRST_POLL_SECONDS
        while not (results := self._hold(file, _STAT_INDEX, 1, attempt)):
            pause = counting.waiting(counters or Counters(), counting.Wait.OTHER, _sleep, pause)
        return results[0]

    def claim_small(self, file: str) -> Claim | None:
        """As `exclusive` and `reserve` together for a file's first block, without waiting.

        Returns None if the lock is not to be had. The caller must release it, and so must not be
        a thread that handles signals.
        """
        try:
            return self._locks().take(self._number(file, _STAT_INDEX), 2)
        except LockingError:
            return None

    def reserve(
        self, file: str, start: int, stop: int, likely: Source | None, request: Callable[[], T]
    ) -> T | None:
        """Lock a range, and call `request`, which fetches it before the file's version is known.

        Returns None instead if that would repeat a download: some of the range is on its way, or
        the folder has some of it for the version that is `likely`.
        """
        size = self.block_size
        index, last = start // size, -(-max(stop, start + 1) // size)

        def attempt(got: Claim | Holder | None) -> T | None:
            free = got is None or (isinstance(got, Claim) and got.stop - got.first == last - index)
            if free and likely:
                end = max(min(last, -(-likely.size // size)), index)
                free = self.missing(likely, index, end) == end - index
            return request() if free else None

        return self._hold(file, index, last - index, attempt)

    def _copy(self, source: Source, index: int, receiver: Receiver) -> int:
        """Pass on the blocks from `index` that one file of the folder has. Returns how many."""
        start = max(index * self.block_size, receiver.target.filled)
        stop = min((index + self.run_blocks) * self.block_size, receiver.target.stop)
        buffer = take_buffer(stop - start)
        reached = self.read(Range(source, start, stop, buffer))
        if reached > start:
            pass_on(receiver, start, buffer[: reached - start])
        give_back(buffer)
        return -(-reached // self.block_size) - index if reached > start else 0

    def _download(
        self, source: Source, index: int, last: int, receiver: Receiver, claims: list[Claim]
    ) -> int:
        """Fetch the missing blocks in a row from `index`, and return how many."""
        # The first is fetched even if present: it may be there, yet unreadable.
        count = 1 + self.missing(source, index + 1, last)
        start = index * self.block_size
        stop = min(start + count * self.block_size, source.size)
        publisher = Publisher(self, source, start, stop, receiver, claims)
        try:
            source.fetch(publisher, Priority.WAITING)
        finally:
            publisher.close()
        return count

    def _is_being_fetched(self, number: int) -> bool:
        try:
            holder = self._locks().holder(number)
        except OSError:
            return False
        return holder is not None and not holder.stuck

    def _hold(
        self, file: str, index: int, count: int, work: Callable[[Claim | Holder | None], T]
    ) -> T:
        """As `Locks.hold`. Where locks do not work, `work` gets None."""
        try:
            return self._locks().hold(self._number(file, index), count, work)
        except LockingError as error:
            self._warn(f"its files cannot be locked ({error})")
        return work(None)

    def _number(self, file: str, index: int) -> int:
        # The modulus keeps the lock within a file's largest offset, whatever a read asks for.
        return files.digest(f"{self.block_size}\0{file}")[1] + (1 + index) % _MAX_BLOCKS


def _sleep(pause: float) -> float:
    """Returns the next pause."""
    time.sleep(pause)
    return min(2 * pause, _LONGEST_POLL_SECONDS)
