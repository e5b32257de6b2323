"""The shared folder's budget: what it holds, what is admitted and what is evicted.

Files lie in two pools, protected and probationary, of 256 shards each. The usage file counts each
shard's bytes, under that shard's own lock. A file is counted before it exists and after it is gone,
so a process that dies in between leaves a count that is too high, never too low. The search for
victims recounts the shards that it visits.

A file's access time is its last use. Names are hashes, so any few shards are a fair sample, and
their oldest files are among the oldest of all.
"""

import array
import os
import struct
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple, TypeVar

from warmfs._util.descriptor import with_open
from warmfs.cache._policies import admission as policy
from warmfs.cache._shared.folder import LAYOUT, Folder
from warmfs.cache._shared.history import HISTORY_FRACTION, History
from warmfs.cache._shared.locks import Claim, Holder

T = TypeVar("T")

PROTECTED, PROBATIONARY = 0, 1
POOLS = ("protected", "probationary")
SHARDS = 256

_SHARD_NAMES = bytes(range(SHARDS)).hex(" ").split()
_PAGE = 4096
_COUNT = struct.Struct("q")
_COUNTS_SIZE = len(POOLS) * SHARDS * _COUNT.size
_SAMPLE = 256
# Protected files count as crowding out the others above this share. It is a little above
# `PROTECTED_SHARE`, which processes that publish at the same moment can overshoot.
_CROWDED_SHARE = (1 + policy.PROTECTED_SHARE) / 2
_CLEAR_TIMEOUT_SECONDS = 10.0
# Left free on the volume: DataLoader passes its batches through /dev/shm too.
_MAX_RESERVE = 2 << 30

PREFETCH_SHARE = policy.FIRST_USE_SHARE * 0.99
"""The share of `max_bytes` that new files can fill, beside the usage file, without evictions."""


class Name(NamedTuple):
    """A file's name, and a number that is as good as unique to it."""

    text: str
    number: int

    @property
    def shard(self) -> int:
        return self.number % SHARDS

    def path(self, pool: int) -> str:
        return f"{POOLS[pool]}/{_SHARD_NAMES[self.number % SHARDS]}/{self.text}"


class _Victim(NamedTuple):
    used: int
    shard: int
    path: str


def weight(size: int) -> int:
    return max(-(-size // _PAGE), 1) * _PAGE


def measure(path: str) -> int:
    """The bytes that the shared folder at `path` holds, counted without its locks."""
    total = 0
    for pool in POOLS:
        for shard, _, names in os.walk(os.path.join(path, LAYOUT, pool)):
            for name in names:
                with suppress(FileNotFoundError):
                    total += weight(os.lstat(os.path.join(shard, name)).st_size)
    return total


class Quota:
    """Every method may raise `OSError`; `TimeoutError` if a shard's lock is stuck."""

    def __init__(
        self, folder: Folder, max_bytes: int, admission: bool, on_shortage: Callable[[str], None]
    ) -> None:
        self.folder = folder
        self._history = History(folder.usage_file, _COUNTS_SIZE, max_bytes)
        self._max_bytes = max_bytes - _COUNTS_SIZE - max_bytes // HISTORY_FRACTION
        self._admission = admission
        self._on_shortage = on_shortage
        self._victims: tuple[deque[_Victim], ...] = (deque(), deque())
        self._next_shard = [os.getpid() % SHARDS] * len(POOLS)

    def usage(self) -> tuple[int, int]:
        """The bytes counted in each pool."""
        counts = self._counts()
        return sum(counts[:SHARDS]), sum(counts[SHARDS:])

    def recount(self) -> int:
        """Count every shard afresh, and return the total."""
        for pool in (PROTECTED, PROBATIONARY):
            for shard in range(SHARDS):
                with suppress(OSError):
                    self._scan(pool, shard)
        return sum(self.usage())

    def clear(self) -> None:
        """Remove every file. A shard that is locked is tried again, and never skipped."""
        give_up = time.monotonic() + _CLEAR_TIMEOUT_SECONDS
        left = deque((pool, shard) for pool in (PROTECTED, PROBATIONARY) for shard in range(SHARDS))
        while left:
            pool, shard = left.popleft()
            try:
                for victim in self._scan(pool, shard):
                    self.remove(pool, shard, victim.path)
            except TimeoutError:
                if time.monotonic() > give_up:
                    raise
                left.append((pool, shard))
                time.sleep(0.01)
        os.ftruncate(self.folder.usage_file, _COUNTS_SIZE)

    def create(
        self, name: Name, size: int, keep: bool, pool: int | None, fill: Callable[[int], object]
    ) -> None:
        """Call `fill` with a descriptor to write `size` bytes to, and then publish the file.

        A file that replaces another is given that one's `pool`.
        """
        budget = self.budget(size)
        if pool is None:
            pool = self._choose_pool(name, weight(size), budget, keep)
        root, path = self.folder.root, name.path(pool)
        # A draft that a killed process leaves behind is counted, and evicted, like any other file.
        draft = f"{path}.{os.urandom(6).hex()}"

        def make_draft(claim: Claim) -> None:
            self._add(pool, name.shard, weight(size))
            try:
                self._make_file(draft, size)
            except FileNotFoundError:
                self._make_parents(draft)
                self._make_file(draft, size)

        def publish(claim: Claim) -> None:
            self._unlink(pool, name.shard, path)
            os.rename(draft, path, src_dir_fd=root, dst_dir_fd=root)

        try:
            self._with_lock(name.shard, make_draft)
            self._evict_down_to(budget, draft)
            with_open(draft, os.O_RDWR, root, fill)
            self._with_lock(name.shard, publish)
        except BaseException:
            with suppress(OSError):
                self.remove(pool, name.shard, draft)
            raise

    def remove(self, pool: int, shard: int, path: str) -> bool:
        return self._with_lock(shard, lambda _: self._unlink(pool, shard, path))

    def promote(self, name: Name, size: int) -> None:
        """Move a probationary file to the protected pool."""
        self._choose_pool(name, weight(size), self.budget(), keep=True)
        root = self.folder.root

        def move(claim: Claim) -> None:
            self._add(PROTECTED, name.shard, weight(size))
            self._make_parents(name.path(PROTECTED))
            os.rename(
                name.path(PROBATIONARY), name.path(PROTECTED), src_dir_fd=root, dst_dir_fd=root
            )
            self._add(PROBATIONARY, name.shard, -weight(size))

        self._with_lock(name.shard, move)

    def budget(self, size: int = 0) -> int:
        """What the folder may hold. Reports a shortage if the volume cannot spare `size` bytes."""
        volume = os.fstatvfs(self.folder.root)
        if not volume.f_blocks:  # A volume without a limit.
            return self._max_bytes
        reserve = min(volume.f_blocks * volume.f_frsize // 2, _MAX_RESERVE)
        spare = volume.f_bavail * volume.f_frsize - reserve
        if spare >= self._max_bytes:
            return self._max_bytes
        budget = min(self._max_bytes, sum(self.usage()) + spare)
        if size and spare < weight(size) and budget < self._max_bytes:
            self._on_shortage(f"its volume has room for {max(budget, 0) >> 20} MiB only")
        return budget

    def _choose_pool(self, name: Name, size: int, budget: int, keep: bool) -> int:
        if not self._admission:
            return PROTECTED
        protected = self.usage()[PROTECTED] + size
        if protected <= budget * policy.FIRST_USE_SHARE:
            return PROTECTED
        now = time.time_ns()
        earlier = self._history.get(name.number)
        if not keep and protected <= budget * policy.share(earlier):
            return PROTECTED
        victim = self._victim(PROTECTED) if keep or earlier.last else None
        if victim and (keep or policy.displaces(earlier, now, victim.used)):
            self._evict(PROTECTED, victim)
            return PROTECTED
        self._history.set(name.number, earlier.then(now))
        return PROBATIONARY

    def _evict_down_to(self, budget: int, draft: str) -> None:
        while sum(usage := self.usage()) > budget:
            # Protected files go first if they crowd out the others, as when the budget shrinks.
            crowded = usage[PROTECTED] > budget * _CROWDED_SHARE
            for pool in (PROTECTED, PROBATIONARY) if crowded else (PROBATIONARY, PROTECTED):
                if (victim := self._victim(pool)) and victim.path != draft:
                    self._evict(pool, victim)
                    break
            else:
                if sum(self.usage()) > budget:
                    raise BlockingIOError("nothing can be evicted")

    def _evict(self, pool: int, victim: _Victim) -> None:
        with suppress(ValueError):
            self._victims[pool].remove(victim)
        with suppress(TimeoutError):
            self.remove(pool, victim.shard, victim.path)

    def _victim(self, pool: int) -> _Victim | None:
        """One of the pool's least recently used files."""
        victims = self._victims[pool]
        for attempt in range(3):
            if attempt:
                victims.extend(self._sample(pool))
            with suppress(IndexError):
                while True:
                    victim = victims[0]
                    with suppress(FileNotFoundError):
                        status = os.stat(victim.path, dir_fd=self.folder.root)
                        if status.st_atime_ns == victim.used:
                            return victim
                    with suppress(ValueError):
                        victims.remove(victim)
        return None

    def _sample(self, pool: int) -> list[_Victim]:
        counts = self._counts()
        found: list[_Victim] = []
        for _ in range(SHARDS):
            shard = self._next_shard[pool] = (self._next_shard[pool] + 1) % SHARDS
            if counts[pool * SHARDS + shard]:
                with suppress(TimeoutError):
                    found += self._scan(pool, shard)
            if len(found) >= _SAMPLE:
                break
        return sorted(found)[: -(-len(found) // 4)]

    def _scan(self, pool: int, shard: int) -> list[_Victim]:
        """List a shard, and correct its count."""
        directory = f"{POOLS[pool]}/{_SHARD_NAMES[shard]}"
        found, weights = list[_Victim](), list[int]()

        def look(claim: Claim, descriptor: int) -> None:
            for entry in os.listdir(descriptor):
                claim.heartbeat()
                with suppress(FileNotFoundError):
                    status = os.lstat(entry, dir_fd=descriptor)
                    weights.append(weight(status.st_size))
                    found.append(_Victim(status.st_atime_ns, shard, f"{directory}/{entry}"))

        def count(claim: Claim) -> None:
            with suppress(FileNotFoundError):
                with_open(directory, os.O_RDONLY, self.folder.root, partial(look, claim))
            offset = (pool * SHARDS + shard) * _COUNT.size
            os.pwrite(self.folder.usage_file, _COUNT.pack(sum(weights)), offset)

        self._with_lock(shard, count)
        return found

    def _unlink(self, pool: int, shard: int, path: str) -> bool:
        try:
            size = os.lstat(path, dir_fd=self.folder.root).st_size
            os.unlink(path, dir_fd=self.folder.root)
        except FileNotFoundError:
            return False
        self._add(pool, shard, -weight(size))
        return True

    def _make_file(self, path: str, size: int) -> None:
        flags = os.O_RDWR | os.O_CREAT | os.O_EXCL
        with_open(path, flags, self.folder.root, lambda descriptor: os.ftruncate(descriptor, size))

    def _make_parents(self, path: str) -> None:
        shard = os.path.dirname(path)
        for directory in (os.path.dirname(shard), shard):
            with suppress(FileExistsError):
                os.mkdir(directory, 0o700, dir_fd=self.folder.root)

    def _counts(self) -> "array.array[int]":
        counts = os.pread(self.folder.usage_file, _COUNTS_SIZE, 0)
        return array.array("q", counts.ljust(_COUNTS_SIZE, b"\0"))

    def _add(self, pool: int, shard: int, change: int) -> None:
        offset = (pool * SHARDS + shard) * _COUNT.size
        stored = os.pread(self.folder.usage_file, _COUNT.size, offset).ljust(_COUNT.size, b"\0")
        count = min(max(_COUNT.unpack(stored)[0], 0), 1 << 60)  # It may be damaged.
        os.pwrite(self.folder.usage_file, _COUNT.pack(max(count + change, 0)), offset)

    def _with_lock(self, shard: int, work: Callable[[Claim], T]) -> T:
        def attempt(got: Claim | Holder) -> list[T]:
            if isinstance(got, Claim):
                return [work(got)]
            if got.stuck:
                raise TimeoutError("a shard of the shared cache is locked")
            return []

        while not (results := self.folder.locks.hold(shard, 1, attempt)):
            time.sleep(0.001)
        return results[0]
