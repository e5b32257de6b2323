"""Advisory locks that order warmfs's changes to one path, across threads and processes.

The lock is on the file itself, so nothing is left to clean up, and NFS carries it between
machines. Its holder may replace the file, so the next one checks that the path still leads there.

A signal handler or a finaliser cannot wait for a lock that the code it interrupted holds. So it
revokes that lock. The holder finds out when it tries to change the file, and starts again.
"""

import errno
import fcntl
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import compress, count, starmap
from typing import Any, TypeVar

from warmfs._util.descriptor import Descriptor, clean_up_after
from warmfs._util.reentry import calls
from warmfs._util.stacks import current_frames

T = TypeVar("T")

_NO_LOCKS = {errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL}
_LONGEST_POLL_SECONDS = 0.005
# How often to start again while a fork is under way. There is a limit because this call may come
# from a signal handler that has interrupted the fork.
_ATTEMPTS_DURING_FORK = 100


class StartAgain(Exception):
    """The lock does not guard the file at the path, so nothing was changed."""


_locks: set["FileLock"] = set()
# These count forks by their length. The hooks that append to them are built-in methods, since hooks
# written in Python would swallow a Ctrl-C.
_forks_begun, _forks_ended = bytearray(), bytearray()


def _close_inherited() -> None:
    """Close the locks in a forked child, which would otherwise hold them after its parent died."""
    _forks_ended[:] = _forks_begun
    while _locks:
        _locks.pop().file.close()


os.register_at_fork(
    before=partial(_forks_begun.append, 0),
    after_in_parent=partial(_forks_ended.append, 0),
    after_in_child=_close_inherited,
)


class FileLock:
    """One attempt to open and lock a file. `with_lock` makes it."""

    status: os.stat_result
    exclusive: bool
    """False on a filesystem that has no locks."""

    def __init__(self) -> None:
        self.file = Descriptor()
        self._thread, self._depth = threading.get_ident(), calls.depth
        self._valid = [True]  # Revoking empties it.
        self._releasing = False
        self._closing = threading.RLock()  # Keeps the descriptor open while it is being revoked.

    @property
    def descriptor(self) -> int:
        return self.file.number

    def change(self, system_call: Callable[..., T], *arguments: Any) -> T:
        """Make the call that changes the file, or raise `StartAgain` if the lock was revoked."""
        # The check and the call are one step of an iterator, so no handler can run between them.
        for result in starmap(system_call, compress([arguments], self._valid)):
            return result
        raise StartAgain

    def acquire(self, path: str, flags: int, give_up: float, avoid_forks: bool) -> bool:
        """Open and lock the file. Returns False if nothing is at `path`."""
        _locks.add(self)
        forks = len(_forks_ended)
        try:
            self.file.open(path, flags | os.O_NONBLOCK | os.O_NOCTTY)
        except FileNotFoundError:
            return False
        if avoid_forks and len(_forks_begun) > forks:
            time.sleep(0)
            raise StartAgain  # A child may have got the descriptor before it was stored.
        try:
            self.exclusive = self._wait(path, give_up)
            self.status = os.fstat(self.descriptor)
            if os.path.samestat(self.status, os.stat(path)):
                return True
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ESTALE):
                raise
        _check_time(path, give_up)
        raise StartAgain

    def release(self) -> None:
        """Unlock and close the file. It is safe to call this again."""
        self._unlock()
        self._releasing = True
        with self._closing:
            self.file.close()
        _locks.discard(self)

    def _unlock(self) -> None:
        if self.descriptor >= 0:
            with suppress(OSError):
                fcntl.flock(self.descriptor, fcntl.LOCK_UN)

    def _wait(self, path: str, give_up: float) -> bool:
        # Polled, since a blocking flock has no timeout.
        pause = _LONGEST_POLL_SECONDS / 32
        while True:
            try:
                fcntl.flock(self.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return True
            except (BlockingIOError, PermissionError):
                _check_time(path, give_up)
            except OSError as error:
                if error.errno in _NO_LOCKS:
                    return False
                raise
            for other in _locks - {self}:
                # A handler may also have passed its work to a pool, whose threads keep its depth.
                if other._thread == self._thread or 0 < other._depth < self._depth:
                    other._revoke(os.fstat(self.descriptor))
            time.sleep(pause)
            pause = min(pause * 2, _LONGEST_POLL_SECONDS)

    def _revoke(self, wanted: os.stat_result) -> None:
        """Give the lock up for its holder, if it is on that file."""
        if self._releasing:
            return
        with self._closing:
            if self.descriptor < 0 or not os.path.samestat(os.fstat(self.descriptor), wanted):
                return
            self._valid.clear()
            # A holder on another thread may be in the middle of its change. In that case, leave the
            # unlocking to the next poll.
            running = current_frames().get(self._thread)
            if not (running and running.f_code is FileLock.change.__code__):
                self._unlock()


def with_lock(path: str, flags: int, timeout: float, work: Callable[[FileLock | None], T]) -> T:
    """Open and lock what is at `path`, and call `work` with the lock, or with None if nothing is.

    `work` is called again if it raises `StartAgain`. `TimeoutError` if the lock stays taken for
    `timeout` seconds.
    """
    attempts, give_up = count(), time.monotonic() + timeout

    def attempt(lock: FileLock) -> T:
        nonlocal flags, give_up
        try:
            found = lock.acquire(path, flags, give_up, next(attempts) < _ATTEMPTS_DURING_FORK)
        except OSError as error:
            if error.errno != errno.EBADF or flags & os.O_ACCMODE != os.O_RDONLY:
                raise
            flags |= os.O_RDWR  # NFS grants an exclusive lock only to a writer.
            raise StartAgain from None
        try:
            return work(lock if found else None)
        finally:
            give_up = time.monotonic() + timeout

    while True:
        lock = FileLock()
        with suppress(StartAgain):
            return clean_up_after(partial(attempt, lock), lock.release)


def _check_time(path: str, give_up: float) -> None:
    if time.monotonic() > give_up:
        raise TimeoutError(errno.ETIMEDOUT, "Another program keeps the file locked", path)
