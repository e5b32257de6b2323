"""Describes local files, and reads one version of one."""

import errno
import mmap
import os
import stat
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TypeVar

from warmfs._util.descriptor import Descriptor, clean_up_after
from warmfs.errors import FileChangedError, UnsupportedError, changed, os_error
from warmfs.filesystems.posix import _versions
from warmfs.filesystems.posix._versions import Ticks
from warmfs.plugins import FileStat, ReadRequest, Sink

T = TypeVar("T")

# Each chunk costs an fstat. Chunks this small are still in the CPU's cache when the sink copies.
_CHUNK_BYTES = 512 * 1024
# Every read of a version with a digest hashes the whole file: about a millisecond at this size.
_DIGEST_BYTES = 1024 * 1024

# How many writes in progress a stat waits for. Another program may never stop writing.
_MAX_WRITES_AWAITED = 3

# The size of a pipe, a device or the like. Were it 0, nobody would ask for bytes and be refused,
# and the file would pass for empty.
_UNKNOWN_SIZE = 1

# O_NONBLOCK, so that a FIFO that takes a file's place cannot hang the open.
READ_FLAGS = os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY


def describe(path: str, status: os.stat_result, destination: str | None = None) -> FileStat:
    """`destination` is the text of the symbolic link at `path`, if it is one."""
    is_dir = stat.S_ISDIR(status.st_mode)
    version = _versions.stamp(status)
    details = {
        "created": getattr(status, "st_birthtime", status.st_ctime),
        "islink": destination is not None,
        "mode": status.st_mode,
        "uid": status.st_uid,
        "gid": status.st_gid,
        "mtime": status.st_mtime,
        "ino": status.st_ino,
        "nlink": status.st_nlink,
    }
    if not is_dir:
        details["etag"] = version
    if destination is not None:
        details["destination"] = destination
    size = status.st_size
    if not (is_dir or stat.S_ISREG(status.st_mode)):
        size = 0 if stat.S_ISLNK(status.st_mode) else _UNKNOWN_SIZE
    return FileStat(
        path,
        size=size,
        version=version,
        mtime_ns=status.st_mtime_ns,
        is_dir=is_dir,
        is_link=destination is not None,
        details=details,
    )


def require_regular(path: str, status: os.stat_result) -> None:
    if stat.S_ISDIR(status.st_mode):
        raise os_error(errno.EISDIR, path)
    if not stat.S_ISREG(status.st_mode):
        raise UnsupportedError(f"{path!r} is a pipe, socket or device; use Python's own open")


def with_regular(path: str, version: str | None, work: Callable[[int, os.stat_result], T]) -> T:
    """Call `work` with a descriptor and its status, and then close it.

    `FileChangedError` unless the file has the stamp of `version`.
    """
    file = Descriptor()
    return clean_up_after(partial(_open_for, work, file, path, version), file.close)


def _open_for(
    work: Callable[[int, os.stat_result], T], file: Descriptor, path: str, version: str | None
) -> T:
    try:
        # Merely opening a device or a FIFO has effects, so look first.
        status = os.stat(path)
        if version is None or _versions.has_stamp(version, status):
            require_regular(path, status)
        elif not stat.S_ISREG(status.st_mode):
            raise changed(path)
        descriptor = file.open(path, READ_FLAGS)
    except (FileNotFoundError, NotADirectoryError):
        if version is None:
            raise
        raise changed(path) from None
    try:
        status = os.fstat(descriptor)
        if version is not None and not _versions.has_stamp(version, status):
            raise changed(path)
        require_regular(path, status)
        return work(descriptor, status)
    except OSError as error:
        if error.errno == errno.ESTALE:  # Replaced or deleted by another NFS client.
            raise changed(path) from error
        raise


def require_unchanged(path: str, descriptor: int, status: os.stat_result) -> None:
    if _versions.stamp(os.fstat(descriptor)) != _versions.stamp(status):
        raise changed(path)


def small_content(descriptor: int) -> bytes:
    """The whole file, whatever size it claims, or just more than a digest may cover."""
    content = b""
    while piece := os.pread(descriptor, _DIGEST_BYTES + 1 - len(content), len(content)):
        content += piece
    return content


def size_is_false(descriptor: int, status: os.stat_result) -> bool:
    """Files in /proc claim to be empty, and those in /sys to fill a page."""
    if status.st_blocks and status.st_size:
        return False
    last = max(status.st_size - 1, 0)
    return len(os.pread(descriptor, 2, last)) != status.st_size - last


class Reader:
    def __init__(self, ticks: Ticks) -> None:
        self._ticks = ticks

    def stat(self, path: str) -> FileStat:
        """Describe the file. This may wait for a write in progress, but never for a clock tick."""
        status, destination = os.lstat(path), None
        if stat.S_ISLNK(status.st_mode):
            status, destination = os.stat(path), os.readlink(path)
        if not stat.S_ISREG(status.st_mode):
            return describe(path, status, destination)
        file = Descriptor()

        def describe_open() -> FileStat:
            # NFS answers stat from its attribute cache, but asks the server at each open. If the
            # file cannot be read, the read will say why.
            with suppress(OSError):
                descriptor = file.open(path, READ_FLAGS)
                try:
                    opened = self._between_writes(descriptor, os.fstat(descriptor))
                    return self._current(path, descriptor, opened, destination)[0]
                except FileChangedError:
                    pass
                except OSError:
                    size = status.st_size or _UNKNOWN_SIZE
                    return replace(describe(path, status, destination), size=size)
            return describe(path, status, destination)

        return clean_up_after(describe_open, file.close)

    def describe_entry(self, entry: os.DirEntry[str]) -> FileStat | None:
        """None if the entry has gone. A link that leads nowhere is described as itself."""
        try:
            status, destination = entry.stat(follow_symlinks=False), None
            if stat.S_ISLNK(status.st_mode):
                destination = os.readlink(entry.path)
                with suppress(OSError):
                    status = entry.stat()
        except FileNotFoundError:
            return None
        if self._may_be_half_written(status):
            with suppress(OSError):
                status = with_regular(entry.path, None, self._between_writes)
        return describe(entry.path, status, destination)

    def read(self, request: ReadRequest, sink: Sink) -> None:
        path = request.path

        def deliver(descriptor: int, status: os.stat_result) -> None:
            if request.version is None:
                found, content = self._current(path, descriptor, status)
            else:
                found, content = self.pinned(path, descriptor, status, request.version)
            if content is not None:
                sink.begin(found)
                if part := memoryview(content)[request.start : request.stop]:
                    sink.write(part)
                return
            if request.version is None:
                self._settle(path, descriptor, status)
            sink.begin(found)
            offset, stop = request.start, min(request.stop, status.st_size)
            while offset < stop:
                piece = os.pread(descriptor, min(stop - offset, _CHUNK_BYTES), offset)
                require_unchanged(path, descriptor, status)
                if not piece:
                    raise OSError(errno.EIO, "The file ends before the size it reports", path)
                sink.write(piece)
                offset += len(piece)

        with_regular(path, request.version, deliver)

    def pinned(
        self, path: str, descriptor: int, status: os.stat_result, version: str
    ) -> tuple[FileStat, bytes | None]:
        """Make `version` safe to read. Return its bytes, if checking them meant reading them."""
        if _versions.has_digest(version):
            found, content = self._digested(path, descriptor, status)
            if found.version != version:
                raise changed(path)
            return found, content
        self._settle(path, descriptor, status)
        return describe(path, status), None

    def _current(
        self, path: str, descriptor: int, status: os.stat_result, destination: str | None = None
    ) -> tuple[FileStat, bytes | None]:
        if status.st_size <= _DIGEST_BYTES and (
            self._ticks.prefers_digest(path, status) or size_is_false(descriptor, status)
        ):
            return self._digested(path, descriptor, status, destination)
        return describe(path, status, destination), None

    def _digested(
        self, path: str, descriptor: int, status: os.stat_result, destination: str | None = None
    ) -> tuple[FileStat, bytes]:
        content = small_content(descriptor)
        self._confirm(path, descriptor, status)
        if len(content) > _DIGEST_BYTES:
            raise _false_size(path)
        found = describe(path, status, destination)
        version = _versions.with_digest(status, content)
        return replace(found, size=len(content), version=version), content

    def _settle(self, path: str, descriptor: int, status: os.stat_result) -> None:
        """Wait until the stamp can be trusted."""
        false_size = size_is_false(descriptor, status)
        if remaining := self._ticks.remaining_ns(status):
            self._ticks.sleep(remaining / 1e9)
        try:
            self._confirm(path, descriptor, status)
        except OSError:
            self._ticks.note_frequent_changes(path)
            raise
        if false_size:
            raise _false_size(path)

    def _confirm(self, path: str, descriptor: int, status: os.stat_result) -> None:
        if self._ticks.is_recent(status):
            _wait_for_write(descriptor)  # A write moves the stamp before its bytes land.
        require_unchanged(path, descriptor, status)

    def _may_be_half_written(self, status: os.stat_result) -> bool:
        """Whether the size may include part of a write, during which a file grows page by page."""
        whole_pages = status.st_size > 0 and status.st_size % mmap.PAGESIZE == 0
        return whole_pages and stat.S_ISREG(status.st_mode) and self._ticks.is_recent(status)

    def _between_writes(self, descriptor: int, status: os.stat_result) -> os.stat_result:
        """`status`, or a later one if its size counts only part of an append."""
        for _ in range(_MAX_WRITES_AWAITED):
            if not self._may_be_half_written(status):
                break
            _wait_for_write(descriptor)
            earlier, status = status, os.fstat(descriptor)
            if status.st_size == earlier.st_size:
                break
        return status


def _wait_for_write(descriptor: int) -> None:
    """On Linux this seek takes the inode's lock, so it returns only after a write in progress."""
    with suppress(OSError):
        os.lseek(descriptor, 0, os.SEEK_DATA)


def _false_size(path: str) -> UnsupportedError:
    return UnsupportedError(f"{path!r} does not report its true size; use Python's own open")
