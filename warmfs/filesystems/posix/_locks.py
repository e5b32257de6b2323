"""Advisory locks that order warmfs's changes to one path, across threads and processes.

The lock is on the file itself, so nothing is left to clean up, and NFS carries it between
machines. Its holder may replace the file, so the next one checks that the path still leads there.
"""

import errno
import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

_NO_LOCKS = {errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL}
_LONGEST_POLL_SECONDS = 0.005


class _Descriptors:
    """Descriptors that a forked child must close, or it would hold a dead parent's locks."""

    def __init__(self) -> None:
        self._open: set[int] = set()
        self._forks_begun = self._forks_ended = 0
        os.register_at_fork(
            before=self._begin_fork, after_in_parent=self._end_fork, after_in_child=self._close_all
        )

    def _begin_fork(self) -> None:
        self._forks_begun += 1

    def _end_fork(self) -> None:
        self._forks_ended += 1

    def _close_all(self) -> None:
        self._forks_ended = self._forks_begun
        while self._open:
            with suppress(OSError):
                os.close(self._open.pop())

    def open(self, path: str, flags: int) -> int:
        while True:
            forks = self._forks_ended
            descriptor = os.open(path, flags | os.O_NONBLOCK | os.O_NOCTTY)
            self._open.add(descriptor)
            if self._forks_begun <= forks:
                return descriptor
            self.close(descriptor)  # A child may have got it before it was on the list.
            time.sleep(0)

    def close(self, descriptor: int) -> None:
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        self._open.discard(descriptor)
        os.close(descriptor)


_descriptors = _Descriptors()


class Held(NamedTuple):
    descriptor: int
    status: os.stat_result
    exclusive: bool
    """False on a filesystem that has no locks."""


@contextmanager
def hold(path: str, flags: int, patience: float) -> Iterator[Held | None]:
    """Open and lock what is at `path`, or give None if nothing is.

    `TimeoutError` if the lock stays taken for `patience` seconds.
    """
    give_up = time.monotonic() + patience
    while True:
        try:
            descriptor = _descriptors.open(path, flags)
        except FileNotFoundError:
            break
        try:
            try:
                exclusive = _lock(path, descriptor, give_up)
                status = os.fstat(descriptor)
                if not os.path.samestat(status, os.stat(path)):
                    _check_time(path, give_up)
                    continue
            except OSError as error:
                if error.errno == errno.EBADF and flags & os.O_ACCMODE == os.O_RDONLY:
                    flags |= os.O_RDWR  # NFS grants an exclusive lock only to a writer.
                elif error.errno not in (errno.ENOENT, errno.ESTALE):
                    raise
                _check_time(path, give_up)
                continue
            yield Held(descriptor, status, exclusive)
            return
        finally:
            _descriptors.close(descriptor)
    yield None


def _lock(path: str, descriptor: int, give_up: float) -> bool:
    # Polled, since a blocking flock has no timeout.
    pause = _LONGEST_POLL_SECONDS / 32
    while True:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        except (BlockingIOError, PermissionError):
            _check_time(path, give_up)
        except OSError as error:
            if error.errno in _NO_LOCKS:
                return False
            raise
        time.sleep(pause)
        pause = min(pause * 2, _LONGEST_POLL_SECONDS)


def _check_time(path: str, give_up: float) -> None:
    if time.monotonic() > give_up:
        raise TimeoutError(errno.ETIMEDOUT, "Another program keeps the file locked", path)
