"""Locks on numbers, which say when their holder last made progress.

They are POSIX record locks on the usage file, far beyond its end. The kernel drops them when their
process dies, and a forked child inherits none. Nobody blocks on one, since its holder may be
stopped.

Each number owns `_SPAN` bytes. A lock begins at the first byte of its first number, and ends inside
the bytes of its last number, at an offset that is the current tick of the clock. The holder moves
that end as it works, which is its heartbeat. The kernel tells whoever is refused which range is
locked. So one look tells a slow holder from a stuck one, and nobody has to remember whom it has
waited for.
"""

import struct
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import repeat
from typing import NamedTuple, TypeVar

from warmfs._util.descriptor import clean_up_after
from warmfs._util.fork import reset_after_fork

T = TypeVar("T")

NUMBER_BITS = 46

# How long a holder may be idle before it counts as stuck. It is longer than a download that is
# merely stalled takes to be hedged.
IDLE_TIMEOUT_SECONDS = 2.0

_SPAN = 1 << 16
# Fewer than `_SPAN`, or the kernel would merge a process's neighbouring locks. The tick wraps
# around after about an hour, and at that moment a stuck holder is waited for once more.
_TICKS = _SPAN // 2
_TICKS_PER_SECOND = 8

# `struct flock`. The BSDs and macOS put the range first, and FreeBSD has a sixth field.
_LINUX = sys.platform == "linux"
_FLOCK = struct.Struct("hhqqi4x" if _LINUX else "qqihh8x")


def _now() -> int:
    # The wall clock, since containers that share a folder may not share a monotonic one.
    return int(time.time() * _TICKS_PER_SECOND) % _TICKS


class Holder(NamedTuple):
    """A lock that is in the way, on the numbers from `first` up to `stop`."""

    first: int
    stop: int
    tick: int

    @property
    def stuck(self) -> bool:
        idle = (_now() - self.tick) % _TICKS
        # A tick a little in the future does not count as stuck: the clock may have been set back.
        return min(idle, _TICKS - idle) > IDLE_TIMEOUT_SECONDS * _TICKS_PER_SECOND


class LockingError(OSError):
    """The folder's files cannot be locked."""


class Claim:
    """A lock of this process."""

    __slots__ = ("_locks", "first", "releasing", "stop", "tick")

    def __init__(self, locks: "Locks", first: int, stop: int) -> None:
        self._locks, self.first, self.stop, self.tick = locks, first, stop, _now()
        self.releasing = False

    def heartbeat(self) -> None:
        """Show progress. Any thread may call this, often, and also after the release."""
        if self.tick != _now():
            self._locks._restamp(self)

    def release(self) -> None:
        self._locks._release(self)


class Locks:
    """A process must have one of these for each usage file, and no other descriptor of it.

    Closing any descriptor of a file drops all of the process's locks on it.
    """

    descriptor: int
    """The usage file's descriptor. Whoever makes the object sets it."""

    def __init__(self) -> None:
        import fcntl

        self._fcntl = fcntl
        self._after_fork()
        reset_after_fork(self)

    def _after_fork(self) -> None:
        # Record locks belong to the process, so its threads need their own account of them.
        self._own: dict[int, Claim] = {}
        self._lock = threading.Lock()  # Guards additions to `_own`, and orders heartbeats.

    def own(self, number: int) -> Claim | None:
        return self._own.get(number)

    def holder(self, number: int) -> Holder | None:
        """Who has the lock on this number, in this process or another."""
        if own := self._own.get(number):
            return Holder(own.first, own.stop, own.tick)
        return self._find_holder(number, number + 1)

    def hold(self, first: int, count: int, work: Callable[[Claim | Holder], T]) -> T:
        """Call `work` with a lock on as many of these numbers as are free in a row.

        If the first is taken, `work` is told who holds it. This is no context manager, because an
        interrupt can come between `__enter__` or `__exit__` and the block that they guard.
        """
        claim = Claim(self, first, first + count)
        return clean_up_after(lambda: work(self._acquire(claim)), partial(self._release, claim))

    def take(self, first: int, count: int) -> Claim | None:
        """Lock all these numbers, until the claim is released. None if any is taken."""
        claim = Claim(self, first, first + count)
        try:
            if self._acquire(claim) is claim and claim.stop == first + count:
                return claim
        except BaseException:
            self._release(claim)
            raise
        self._release(claim)
        return None

    def _acquire(self, claim: Claim) -> Claim | Holder:
        try:
            while (got := self._try(claim)) is not claim:
                if got and got.first <= claim.first:
                    return got
                if got:
                    claim.stop = got.first
        except OSError as error:
            raise LockingError(*error.args) from error
        return claim

    def _try(self, claim: Claim) -> Claim | Holder | None:
        """None if the lock that was in the way has gone."""
        first, stop = claim.first, claim.stop
        with self._lock:
            if other := next(filter(None, map(self._own.get, range(first, stop))), None):
                return Holder(other.first, other.stop, other.tick)
            self._own.update(dict.fromkeys(range(first, stop), claim))
        try:
            self._take(first * _SPAN, (stop - 1) * _SPAN + claim.tick + 1)
        except (BlockingIOError, PermissionError):
            self._forget(claim)
            return self._find_holder(first, stop)
        return claim

    def _find_holder(self, first: int, stop: int) -> Holder | None:
        fcntl, start, length = self._fcntl, first * _SPAN, (stop - first) * _SPAN
        fields = (fcntl.F_WRLCK, 0, start, length, 0)
        question = _FLOCK.pack(*(fields if _LINUX else fields[2:] + fields[:2]))
        answer = _FLOCK.unpack(fcntl.fcntl(self.descriptor, fcntl.F_GETLK, question))
        kind, _, start, length, _ = answer if _LINUX else answer[3:] + answer[:3]
        if kind == fcntl.F_UNLCK:
            return None
        if not length:
            raise OSError("another program has locked the usage file")
        last, tick = divmod(start + length - 1, _SPAN)
        return Holder(start // _SPAN, last + 1, tick)

    def _restamp(self, claim: Claim) -> None:
        with self._lock, suppress(OSError):
            if self._own.get(claim.first) is claim and not claim.releasing:
                base, before, claim.tick = (claim.stop - 1) * _SPAN, claim.tick, _now()
                if claim.tick < before:
                    self._drop(base + claim.tick + 1, base + _SPAN)
                else:
                    self._take(base, base + claim.tick + 1)

    def _release(self, claim: Claim) -> None:
        """May be called again."""
        if self._own.get(claim.first) is not claim:
            return  # It was never taken, is released, or has stayed with the parent process.
        # It stays on record until the file lock is released, so that no thread claims this range.
        with self._lock:
            claim.releasing = True  # Late heartbeats are ignored.
        with suppress(OSError):  # Where it could not be taken, it cannot be released.
            self._drop(claim.first * _SPAN, claim.stop * _SPAN)
        self._forget(claim)

    def _forget(self, claim: Claim) -> None:
        # In one call, so that an interrupt cannot leave some of its numbers taken.
        with self._lock:
            list(map(self._own.pop, range(claim.first, claim.stop), repeat(None)))

    def _take(self, start: int, stop: int) -> None:
        fcntl = self._fcntl
        fcntl.lockf(self.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, stop - start, start)

    def _drop(self, start: int, stop: int) -> None:
        self._fcntl.lockf(self.descriptor, self._fcntl.LOCK_UN, stop - start, start)
