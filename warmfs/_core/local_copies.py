"""Temporary folders that processes can share, and that last only while a process uses them.

    <temporary folder>/warmfs-copies-<uid>/<name>/lock    every user holds a shared lock on it
                                                 /making  whoever fills the folder locks this
                                                 /ready/  renamed from `partial` once it is full

The last user removes a folder. The kernel drops a killed process's locks, so the next call of any
process removes what that one has left.
"""

import fcntl
import hashlib
import os
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import IO

from warmfs.cache._shared.folder import open_private


class _Making(threading.local):
    active = False


_making = _Making()


@contextmanager
def local_copy(key: str | None, fill: Callable[[str], None]) -> Iterator[str]:
    """A folder that `fill` has filled, in this process or in another that gave the same `key`.

    With no key, nobody shares it. Its files are read-only.
    """
    root = os.path.join(tempfile.gettempdir(), f"warmfs-copies-{os.geteuid()}")
    open_private(root, f"the temporary folder {root!r}", None, others_may=0)
    for name in os.listdir(root):
        _remove_if_unused(os.path.join(root, name))
    # A signal handler must not wait for the download that it has interrupted.
    seed = os.urandom(16) if key is None or _making.active else key.encode(errors="surrogatepass")
    folder, pid = os.path.join(root, hashlib.sha256(seed).hexdigest()[:32]), os.getpid()
    with _use(folder) as lock:
        try:
            yield _filled(folder, fill)
        finally:
            if os.getpid() == pid:  # A forked child's lock is its parent's.
                fcntl.flock(lock, fcntl.LOCK_UN)
                _remove_if_unused(folder)


def _use(folder: str) -> IO[bytes]:
    """The folder's lock file, with a shared lock on it."""
    path = os.path.join(folder, "lock")
    while True:
        with suppress(FileExistsError):
            os.mkdir(folder)
        with suppress(FileNotFoundError):  # Its last user has just removed it.
            lock = open(path, "ab")  # noqa: SIM115
            fcntl.flock(lock, fcntl.LOCK_SH)
            if os.fstat(lock.fileno()).st_nlink:
                return lock
            lock.close()


def _filled(folder: str, fill: Callable[[str], None]) -> str:
    ready, partial = os.path.join(folder, "ready"), os.path.join(folder, "partial")
    was_making = _making.active
    with open(os.path.join(folder, "making"), "ab") as making:
        try:
            _making.active = True
            fcntl.flock(making, fcntl.LOCK_EX)
            if not os.path.exists(ready):
                shutil.rmtree(partial, ignore_errors=True)
                os.mkdir(partial)
                fill(partial)
                for parent, _, names in os.walk(partial):
                    for name in names:
                        os.chmod(os.path.join(parent, name), 0o400)
                os.rename(partial, ready)
        finally:
            fcntl.flock(making, fcntl.LOCK_UN)  # A forked child would keep it locked.
            _making.active = was_making
    return ready


def _remove_if_unused(folder: str) -> None:
    with suppress(OSError), open(os.path.join(folder, "lock"), "ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if not os.fstat(lock.fileno()).st_nlink:
            return
        # Rename it first. If this process is killed, nobody then takes the remains for a full copy.
        with suppress(FileNotFoundError):
            os.rename(os.path.join(folder, "ready"), os.path.join(folder, "partial"))
        shutil.rmtree(os.path.join(folder, "partial"), ignore_errors=True)
        for name in ("making", "lock"):
            with suppress(FileNotFoundError):
                os.unlink(os.path.join(folder, name))
        os.rmdir(folder)
