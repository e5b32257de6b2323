"""The shared folder's layout, its privacy and its locks.

    <shared_dir>/v1/ledger               byte counts, then the admission history
    <shared_dir>/v1/<pool>/<shard>/<name>  one block or stat record, then a trailer

A different layout gets a different version folder, and reads no other's files.

Locks are POSIX record locks on bytes of the ledger. The kernel drops them when their process
dies, and a forked child inherits none. Nobody blocks on one, since its holder may be stopped.
"""

import os
import stat
import threading

from warmfs._fork import reset_after_fork
from warmfs.errors import UnsupportedError

LAYOUT = "v1"

_DIRECTORY = os.O_RDONLY | getattr(os, "O_DIRECTORY", 0) | getattr(os, "O_NOFOLLOW", 0)


def default_folder() -> str:
    if not os.path.isdir("/dev/shm"):
        raise UnsupportedError(
            "the shared cache needs /dev/shm, which this platform lacks: set shared_dir to a "
            "local folder, or leave shared off"
        )
    return f"/dev/shm/warmfs-{os.geteuid()}"


def _open_private(name: str, label: str, parent: int | None, others_may: int) -> int:
    """Open a folder of our own, creating it if need be. `others_may` are the modes tolerated."""
    try:
        os.mkdir(name, 0o700, dir_fd=parent)
    except FileExistsError:
        if stat.S_ISLNK(os.lstat(name, dir_fd=parent).st_mode):
            raise PermissionError(f"shared_dir: {label!r} is a symbolic link") from None
    descriptor = os.open(name, _DIRECTORY, dir_fd=parent)
    status = os.fstat(descriptor)
    if status.st_uid != os.geteuid():
        problem = f"belongs to another user (uid {status.st_uid})"
    elif status.st_mode & 0o077 & ~others_may:
        problem = "is open to other users"
    else:
        return descriptor
    os.close(descriptor)
    raise PermissionError(f"shared_dir: {label!r} {problem}")


def _is_in_memory(device: int) -> bool:
    wanted = f"{os.major(device)}:{os.minor(device)}"
    try:
        with open("/proc/self/mountinfo", errors="replace") as mounts:
            return any(line.split()[2] == wanted and " - tmpfs " in line for line in mounts)
    except OSError:
        return False


class Folder:
    """The open folder. Everything goes through its descriptor, so a swapped path misleads nobody.

    Raises `PermissionError` for a folder that is not private, and `UnsupportedError` on a platform
    without record locks.
    """

    root = ledger = -1

    def __init__(self, path: str) -> None:
        try:
            import fcntl
        except ImportError:
            raise UnsupportedError(
                "the shared cache needs POSIX file locks, which this platform lacks: leave "
                "shared off"
            ) from None
        self._fcntl = fcntl
        self._close = os.close
        os.makedirs(os.path.dirname(path), exist_ok=True)
        # The user's own folder keeps its mode: what we store lies one level down.
        top = _open_private(path, path, None, others_may=0o077)
        try:
            self.root = _open_private(LAYOUT, os.path.join(path, LAYOUT), top, others_may=0)
        finally:
            os.close(top)
        flags = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
        self.ledger = os.open("ledger", flags, 0o600, dir_fd=self.root)
        self.in_memory = _is_in_memory(os.fstat(self.root).st_dev)
        self._after_fork()
        reset_after_fork(self)

    def _after_fork(self) -> None:
        # Record locks belong to the process, so its threads need their own account of them.
        self._held: set[int] = set()
        self._held_lock = threading.Lock()

    def __del__(self) -> None:
        for descriptor in (self.root, self.ledger):
            if descriptor >= 0:
                self._close(descriptor)

    @property
    def deleted(self) -> bool:
        return os.fstat(self.ledger).st_nlink == 0

    def try_lock(self, byte: int) -> bool:
        with self._held_lock:
            if byte in self._held:
                return False
            self._held.add(byte)
        try:
            self._fcntl.lockf(self.ledger, self._fcntl.LOCK_EX | self._fcntl.LOCK_NB, 1, byte)
        except BaseException as error:
            self._held.discard(byte)
            if isinstance(error, BlockingIOError | PermissionError):
                return False
            raise
        return True

    def unlock(self, byte: int, count: int = 1) -> None:
        try:
            self._fcntl.lockf(self.ledger, self._fcntl.LOCK_UN, count, byte)
        finally:
            self._held.difference_update(range(byte, byte + count))
