"""A file that is built out of sight and then given its name."""

import errno
import os
import re
import stat
from contextlib import suppress
from functools import partial

from warmfs._util.descriptor import Descriptor, clean_up_after
from warmfs.errors import os_error
from warmfs.filesystems.posix._locks import FileLock, with_lock
from warmfs.filesystems.posix._versions import FINE_TICK_NS

_COPY_BYTES = 1024 * 1024
_NO_HARD_LINKS = {errno.EPERM, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP}
_HIDDEN_NAME = re.compile(r"\.warmfs-[0-9a-f]{24}\.tmp")


def is_temporary(name: str) -> bool:
    return _HIDDEN_NAME.fullmatch(name) is not None


def write_all(descriptor: int, data: bytes | bytearray | memoryview) -> None:
    view = memoryview(data).cast("B")
    while view:
        view = view[os.write(descriptor, view) :]


def sync(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):
            raise


def sync_directory(path: str) -> None:
    directory = Descriptor()

    def work() -> None:
        try:
            directory.open(path, os.O_RDONLY | os.O_DIRECTORY)
        except (PermissionError, FileNotFoundError):
            return  # A drop box that cannot be read, or a directory that has since been moved.
        sync(directory.number)

    clean_up_after(work, directory.close)


class Temporary:
    """A new file in `directory`. Where possible it has no name, so a kill leaves nothing.

    Nothing is created until `open`. Its name is recorded before the file gets it, and until the
    file has lost it, so `discard` can clean up after an interrupt at any point.
    """

    def __init__(self, directory: str, mode: int) -> None:
        self._directory = directory
        self._mode = mode
        self._name: str | None = None
        self._owner = os.getpid()
        self._file = Descriptor()

    @property
    def descriptor(self) -> int:
        return self._file.number

    def open(self) -> None:
        if hasattr(os, "O_TMPFILE") and os.path.isdir("/proc/self/fd"):
            with suppress(OSError):  # If the cause is more than a lack of support, it recurs below.
                self._file.open(self._directory, os.O_TMPFILE | os.O_RDWR, self._mode)
        if self.descriptor < 0:
            self._name = self._hidden_name()
            self._file.open(self._name, os.O_CREAT | os.O_EXCL | os.O_RDWR, self._mode)

    def copy_from(self, source: int, size: int) -> None:
        """Add the first `size` bytes of another file, or all of it if it is shorter."""
        done = 0
        if hasattr(os, "copy_file_range"):
            # Shares blocks on XFS and Btrfs, and stays on the server on NFS.
            with suppress(OSError):
                while step := os.copy_file_range(source, self.descriptor, size - done, done):
                    done += step
        while piece := os.pread(source, min(size - done, _COPY_BYTES), done):
            write_all(self.descriptor, piece)
            done += len(piece)

    def create(self, path: str, timeout: float) -> None:
        """Take the name `path`, or raise `FileExistsError`."""
        try:
            self._link(path)
        except OSError as error:
            if error.errno not in _NO_HARD_LINKS or self._name is None:
                raise
            with_lock(self._directory, os.O_RDONLY, timeout, partial(self._rename_if_free, path))
        # Dropping the hidden name moves ctime, so do it before anyone settles on a version.
        self.discard()

    def replace(self, path: str, old: FileLock) -> None:
        """Take the place, and the attributes, of the locked file at `path`."""
        self._inherit(old)
        if self._name is None:
            self._name = self._hidden_name()
            self._link_nameless(self._name)
        self._rename(path, old)

    def discard(self) -> None:
        """Close the file, and remove its hidden name. It is safe to call this again."""
        self._file.close()
        if self._name and os.getpid() == self._owner:
            with suppress(OSError):
                os.unlink(self._name)
        self._name = None

    def _hidden_name(self) -> str:
        # Not built on the target's name, which may already be as long as a name can be.
        return os.path.join(self._directory, f".warmfs-{os.urandom(12).hex()}.tmp")

    def _link(self, path: str) -> None:
        if self._name:
            os.link(self._name, path)
        else:
            self._link_nameless(path)

    def _link_nameless(self, path: str) -> None:
        # `os.link` follows a symbolic link only if it is given a directory descriptor. Any will do,
        # since it is ignored for an absolute path.
        os.link(f"/proc/self/fd/{self.descriptor}", path, src_dir_fd=self.descriptor)

    def _rename_if_free(self, path: str, directory: FileLock | None) -> None:
        if directory is None:
            raise os_error(errno.ENOENT, path) from None
        if os.path.lexists(path):
            raise os_error(errno.EEXIST, path) from None
        self._rename(path, directory)

    def _rename(self, path: str, lock: FileLock) -> None:
        lock.change(os.replace, self._name, path)
        self._name = None

    def _inherit(self, old: FileLock) -> None:
        """Each step is best effort: only root gives files away, and many mounts have no modes."""
        ours, mode = os.fstat(self.descriptor), stat.S_IMODE(old.status.st_mode)
        if ours.st_gid != old.status.st_gid:
            with suppress(OSError):
                os.fchown(self.descriptor, -1, old.status.st_gid)
        if hasattr(os, "listxattr"):  # Access control lists are among these.
            with suppress(OSError):
                for name in set(os.listxattr(old.descriptor)) - {"security.capability"}:
                    with suppress(OSError):
                        os.setxattr(self.descriptor, name, os.getxattr(old.descriptor, name))
        if ours.st_uid != old.status.st_uid:
            with suppress(OSError):
                os.fchown(self.descriptor, old.status.st_uid, -1)
        with suppress(OSError):
            # As with a write in place, new content does not keep the right to run as its owner.
            os.fchmod(self.descriptor, mode & ~(stat.S_ISUID | stat.S_ISGID))
        if 0 <= old.status.st_mtime_ns - ours.st_mtime_ns < FINE_TICK_NS:
            # Inode numbers are reused at once, so two commits in a tick could bring a stamp back.
            with suppress(OSError):
                os.utime(self.descriptor, ns=(ours.st_atime_ns, old.status.st_mtime_ns + 1))
