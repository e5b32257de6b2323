"""The shared folder's layout and its privacy.

    <shared_dir>/v3/usage                  byte counts, then the admission history; and the locks
    <shared_dir>/v3/<pool>/<shard>/<name>  a block, a run of blocks or a stat record, then a trailer

A different layout gets a different version folder, and reads no other's files.
"""

import os
import stat
import threading
import weakref
from contextlib import suppress

from warmfs._util.descriptor import open_until_garbage
from warmfs._util.fork import reset_after_fork
from warmfs.cache._shared.locks import Locks
from warmfs.errors import UnsupportedError

LAYOUT = "v3"

_DIRECTORY = os.O_RDONLY | getattr(os, "O_DIRECTORY", 0) | getattr(os, "O_NOFOLLOW", 0)


def default_folder() -> str:
    if not os.path.isdir("/dev/shm"):
        raise UnsupportedError(
            "the shared cache needs /dev/shm, which this platform lacks: set shared_dir to a "
            "local folder, or leave shared off"
        )
    return f"/dev/shm/warmfs-{os.geteuid()}"


def open_private(name: str, label: str, parent: int | None, others_may: int) -> int:
    """Open a folder of our own, creating it if need be. `others_may` are the modes tolerated."""
    try:
        os.mkdir(name, 0o700, dir_fd=parent)
    except FileExistsError:
        if stat.S_ISLNK(os.lstat(name, dir_fd=parent).st_mode):
            raise PermissionError(f"{label} is a symbolic link") from None
    descriptor = open_until_garbage(name, _DIRECTORY, parent)
    status = os.fstat(descriptor)
    if status.st_uid != os.geteuid():
        problem = f"belongs to another user (uid {status.st_uid})"
    elif status.st_mode & 0o077 & ~others_may:
        problem = "is open to other users"
    else:
        return descriptor
    del descriptor  # The traceback would keep it open.
    raise PermissionError(f"{label} {problem}")


def _is_in_memory(device: int) -> bool:
    wanted = f"{os.major(device)}:{os.minor(device)}"
    try:
        with open("/proc/self/mountinfo", errors="replace") as mounts:
            return any(line.split()[2] == wanted and " - tmpfs " in line for line in mounts)
    except OSError:
        return False


class _UsageFiles:
    """Tiers on one folder share its usage file, as those before and after a `configure` do."""

    def __init__(self) -> None:
        self._open: dict[tuple[int, int], weakref.ref[Locks]] = {}
        self._after_fork()
        reset_after_fork(self)

    def _after_fork(self) -> None:
        self._lock = threading.Lock()

    def open(self, root: int) -> Locks:
        with self._lock:
            # A weak dictionary would tidy up in a callback, in which an interrupt is lost.
            self._open = {key: ref for key, ref in self._open.items() if ref()}
            with suppress(FileNotFoundError, KeyError):
                status = os.lstat("usage", dir_fd=root)
                if known := self._open[status.st_dev, status.st_ino]():
                    return known
            flags = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
            locks = Locks()
            try:
                locks.descriptor = open_until_garbage("usage", flags, root)
                status = os.fstat(locks.descriptor)
                self._open[status.st_dev, status.st_ino] = weakref.ref(locks)
            except BaseException:
                # Close it now. If the traceback kept it, closing it later would drop all of this
                # process's locks on the file.
                locks.descriptor = -1
                raise
            return locks


_usage_files = _UsageFiles()


class Folder:
    """The open folder. All access is through its descriptor, so replacing the path has no effect.

    Raises `PermissionError` for a folder that is not private, and `UnsupportedError` on a platform
    without record locks.
    """

    def __init__(self, path: str) -> None:
        try:
            import fcntl  # noqa: F401
        except ImportError:
            raise UnsupportedError(
                "the shared cache needs POSIX file locks, which this platform lacks: leave "
                "shared off"
            ) from None
        os.makedirs(os.path.dirname(path), exist_ok=True)
        # The user's own folder keeps its mode: what we store lies one level down.
        top = open_private(path, f"shared_dir: {path!r}", None, others_may=0o077)
        label = f"shared_dir: {os.path.join(path, LAYOUT)!r}"
        self.root = open_private(LAYOUT, label, top, others_may=0)
        self.locks = _usage_files.open(self.root)
        self.usage_file = self.locks.descriptor
        self.in_memory = _is_in_memory(os.fstat(self.root).st_dev)

    @property
    def deleted(self) -> bool:
        return os.fstat(self.usage_file).st_nlink == 0
