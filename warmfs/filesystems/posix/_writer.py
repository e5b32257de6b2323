"""Whole-or-nothing writes to local files."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain

from warmfs._util.descriptor import clean_up_after
from warmfs.errors import UnsupportedError, changed, os_error
from warmfs.filesystems.posix import _versions
from warmfs.filesystems.posix._locks import FileLock, StartAgain, with_lock
from warmfs.filesystems.posix._reader import require_regular, small_content
from warmfs.filesystems.posix._temporary import Temporary, sync, sync_directory, write_all
from warmfs.plugins import Writer, WriteRequest

# An append up to this size is one write at the file's end. A larger one copies the file, since
# a kill would have a fair chance of cutting the write short.
_IN_PLACE_BYTES = 1024 * 1024


def _may(path: str, access: int) -> bool:
    return os.access(path, access, effective_ids=os.access in os.supports_effective_ids)


def _require_writable(path: str) -> None:
    if not _may(path, os.W_OK):
        read_only = os.statvfs(path).f_flag & os.ST_RDONLY
        raise os_error(errno.EROFS if read_only else errno.EACCES, path)


class PosixWriter(Writer):
    """Writes a temporary file and renames it, or adds a small append in place.

    It opens nothing until the first write, since an interrupt before then could leave nobody to
    call `abort`.
    """

    def __init__(self, request: WriteRequest, timeout: float) -> None:
        self._request = request
        self._timeout = timeout
        self._tail = bytearray()  # An append, while it is small.
        self._temporary: Temporary | None = None
        self._mode = 0o666  # The umask applies to it.
        with self._naming_errors():
            if request.mode == "create" and os.path.lexists(request.path):
                raise os_error(errno.EEXIST, request.path)
            existing = self._inspect(request.path)
            self._target = os.path.realpath(request.path)
            self._directory = os.path.dirname(self._target)
            if existing:
                self._mode = existing.st_mode & 0o777
            else:
                os.stat(os.path.dirname(request.path))  # `realpath` forgives "missing/..".
            in_place = existing and request.mode == "append"
            if not (in_place or _may(self._directory, os.W_OK | os.X_OK)):
                # Try it now, so that the open is what fails in a forbidden directory.
                trial = Temporary(self._directory, self._mode)
                clean_up_after(trial.open, trial.discard)
            self._may_hold = _IN_PLACE_BYTES if in_place else 0

    def write(self, data: memoryview) -> None:
        if self._temporary is None and len(self._tail) + data.nbytes <= self._may_hold:
            self._tail += data
        else:
            with self._naming_errors():
                write_all(self._spill().descriptor, data)

    def copy_from(self, descriptor: int, size: int) -> None:
        with self._naming_errors():
            self._spill().copy_from(descriptor, size)

    def commit(self) -> None:
        with self._naming_errors():
            if self._temporary or not self._may_hold:
                sync(self._spill().descriptor)  # The slow part, so do it before taking the lock.
            while not self._try_commit():
                pass
        self.abort()

    def abort(self) -> None:
        self._tail = bytearray()
        if self._temporary:
            self._temporary.discard()

    def _try_commit(self) -> bool:
        """False if another writer created the file first, so that there is now one to lock."""
        request = self._request
        if request.mode == "create":
            return self._create()
        if self._inspect(self._target) is None:
            return self._create()
        readable = _may(self._target, os.R_OK)
        if request.mode == "append":
            flags = os.O_APPEND | (os.O_RDWR if readable else os.O_WRONLY)
        else:
            # Opening to write would make an overlay filesystem copy the whole old file.
            flags = os.O_RDONLY if readable else os.O_WRONLY
        return with_lock(self._target, flags, self._timeout, partial(self._commit_over, readable))

    def _commit_over(self, readable: bool, old: FileLock | None) -> bool:
        if old is None:
            return self._create()
        self._check_version(old)
        if self._request.mode == "append":
            self._append(old, readable)
        else:
            self._spill().replace(self._target, old)
            old.release()  # The sync is slow, and needs no lock.
            sync_directory(self._directory)
        return True

    def _create(self) -> bool:
        if self._request.if_version is not None:
            raise changed(self._request.path)
        if self._temporary is None:
            sync(self._spill().descriptor)
        try:
            self._spill().create(self._target, self._timeout)
        except FileExistsError:
            if self._request.mode == "create" or os.path.islink(self._target):
                raise
            return False
        sync_directory(self._directory)
        return True

    def _check_version(self, old: FileLock) -> None:
        path, version = self._request.path, self._request.if_version
        if version is None:
            return
        if not old.exclusive:
            raise UnsupportedError(f"if_version needs locks, which the mount of {path!r} lacks")
        if not _versions.has_stamp(version, old.status) or (
            _versions.has_digest(version)
            and version != _versions.with_digest(old.status, small_content(old.descriptor))
        ):
            raise changed(path)

    def _append(self, old: FileLock, readable: bool) -> None:
        if self._temporary is None:
            _extend(old, iter([self._tail]), len(self._tail))
            return
        added = self._temporary.descriptor
        size = os.fstat(added).st_size
        if size <= _IN_PLACE_BYTES or not (readable and old.exclusive):
            offsets = range(0, size, _IN_PLACE_BYTES)
            _extend(old, (os.pread(added, _IN_PLACE_BYTES, offset) for offset in offsets), size)
            return
        whole = Temporary(self._directory, self._mode)

        def rewrite() -> None:
            whole.open()
            whole.copy_from(old.descriptor, old.status.st_size)
            whole.copy_from(added, size)
            sync(whole.descriptor)
            whole.replace(self._target, old)

        clean_up_after(rewrite, whole.discard)
        sync_directory(self._directory)

    def _spill(self) -> Temporary:
        """The temporary file, holding all that was written."""
        if self._temporary is None:
            self._temporary = Temporary(self._directory, self._mode)
            self._temporary.open()
            tail, self._tail = self._tail, bytearray()
            write_all(self._temporary.descriptor, tail)
        return self._temporary

    @staticmethod
    def _inspect(path: str) -> os.stat_result | None:
        """The file's status, or None if it is missing.

        A rename could replace any file, so this refuses one that could not be written in place.
        """
        with suppress(FileNotFoundError):
            status = os.stat(path)
            require_regular(path, status)
            _require_writable(path)
            return status
        return None

    @contextmanager
    def _naming_errors(self) -> Iterator[None]:
        """Name the user's path in errors, rather than a temporary file or nothing."""
        try:
            yield
        except OSError as error:
            if error.errno is None or error.filename == self._request.path:
                raise
            raise OSError(error.errno, error.strerror, self._request.path) from None


def _extend(file: FileLock, pieces: Iterator[bytes | bytearray], size: int) -> None:
    """Append in place, and take it back if it does not all reach the disk."""
    try:
        first = next(pieces, b"")
        # Once a byte is written there is no starting again, so only this write checks the lock.
        written = file.change(os.write, file.descriptor, first)
        for piece in chain([first[written:]], pieces):
            write_all(file.descriptor, piece)
        sync(file.descriptor)
    except BaseException as error:
        # Readers may have seen an append that is whole, so a mere interrupt leaves it there.
        is_whole = os.fstat(file.descriptor).st_size == file.status.st_size + size
        # Without the lock, the end may by now hold another writer's bytes.
        if file.exclusive and (isinstance(error, Exception) or not is_whole):
            with suppress(OSError, StartAgain):
                file.change(os.ftruncate, file.descriptor, file.status.st_size)
        raise
