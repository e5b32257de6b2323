"""The backend for local and mounted files."""

import errno
import mmap
import os
import re
import stat
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from warmfs._util.descriptor import clean_up_after
from warmfs.errors import UnsupportedError, os_error
from warmfs.filesystems.posix import _reader
from warmfs.filesystems.posix._locks import with_lock
from warmfs.filesystems.posix._temporary import is_temporary, sync_directory
from warmfs.filesystems.posix._versions import Ticks
from warmfs.filesystems.posix._writer import PosixWriter
from warmfs.plugins import (
    Backend,
    Capability,
    FileStat,
    ListRequest,
    Page,
    ReadRequest,
    Sink,
    WriteRequest,
)

# How long a delete or a rename waits for a lock. It then goes ahead without, since programs delete
# and move files that they themselves keep locked.
_LOCK_WAIT_SECONDS = 1.0
# Write options that are meant for an object store are ignored, but for identity and encryption.
_SENSITIVE = re.compile("crypt|kms|^sse|credential|token", re.IGNORECASE)


class PosixBackend(Backend):
    """With `auto_mkdir`, a write, copy or rename creates the directories above its target."""

    capabilities = (
        Capability.WRITE
        | Capability.APPEND
        | Capability.CONDITIONAL_WRITE
        | Capability.DIRECTORIES
        | Capability.COPY
        | Capability.RENAME
        | Capability.MEMORY_REGION
        | Capability.LOCAL
    )
    writer_class = PosixWriter
    _has_os_paths = True
    root = "/"

    def __init__(self, auto_mkdir: bool = False, **unknown: Any) -> None:
        if unknown:
            raise ValueError(f"local files have no option {', '.join(map(repr, sorted(unknown)))}")
        self._auto_mkdir = auto_mkdir
        self._reader = _reader.Reader(Ticks())

    def identity(self) -> str:
        return f"{os.geteuid()}:{os.getegid()}:{sorted(set(os.getgroups()))}"

    @classmethod
    def normalize(cls, path: str) -> str:
        if path.startswith("~"):
            path = os.path.expanduser(path)
        if not path.startswith("/"):
            path = f"{os.getcwd()}/{path}"
        if "//" not in path and "/." not in path:
            return path.rstrip("/") or "/"
        # ".." stays: after a symbolic link, it does not lead to the directory written before it.
        return "/" + "/".join(name for name in path.split("/") if name not in ("", "."))

    def stat(self, path: str, revision: str | None = None) -> FileStat:
        return self._reader.stat(path)

    def list(self, request: ListRequest) -> Page:
        with os.scandir(request.path) as scan:
            found = [
                entry
                for entry in scan
                if entry.name.startswith(request.prefix)
                and entry.name > (request.token or "")
                and not is_temporary(entry.name)
            ]
        token = None
        if request.limit and len(found) > request.limit:
            found = sorted(found, key=lambda entry: entry.name)[: request.limit]
            token = found[-1].name
        return Page([*filter(None, map(self._reader.describe_entry, found))], token)

    def read(self, request: ReadRequest, sink: Sink) -> None:
        self._reader.read(request, sink)

    def open_writer(self, request: WriteRequest) -> PosixWriter:
        for name, value in request.options.items():
            if value is not None and _SENSITIVE.search(name):
                raise ValueError(f"local files have no option {name!r}")
        self._make_parents(request.path)
        return PosixWriter(request, self.retry.deadline)

    def delete(self, path: str, revision: str | None = None) -> None:
        if stat.S_ISDIR(os.lstat(path).st_mode):
            raise os_error(errno.EISDIR, path)  # Systems differ on what unlink says.
        _between_commits([path], partial(os.unlink, path))

    def make_directory(self, path: str, options: Mapping[str, Any]) -> None:
        os.mkdir(path, options.get("mode", 0o777))

    def remove_directory(self, path: str) -> None:
        try:
            os.rmdir(path)
        except OSError as error:
            if error.errno != errno.ENOTEMPTY:
                raise
            # Listings leave out temporary files, so nobody else would remove what a kill left.
            names = os.listdir(path)
            if not all(map(is_temporary, names)):
                raise
            for name in names:
                with suppress(FileNotFoundError):
                    os.unlink(os.path.join(path, name))
            os.rmdir(path)

    def copy(self, source: FileStat, target: WriteRequest, revision: str | None = None) -> None:
        def copy_from(descriptor: int, status: os.stat_result) -> None:
            if target.mode == "overwrite" and target.if_version is None:
                with suppress(OSError):
                    if os.path.samestat(status, os.stat(target.path)):
                        return
            _, content = self._reader.pinned(source.path, descriptor, status, source.version)
            writer = self.open_writer(target)

            def write() -> None:
                if content is None:
                    writer.copy_from(descriptor, status.st_size)
                    _reader.require_unchanged(source.path, descriptor, status)
                else:
                    writer.write(memoryview(content))
                writer.commit()

            clean_up_after(write, writer.abort)

        _reader.with_regular(source.path, source.version, copy_from)

    def rename(self, source: str, target: str) -> None:
        os.lstat(source)
        self._make_parents(target)
        try:
            _between_commits(sorted({source, target}), partial(os.replace, source, target))
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            raise UnsupportedError(f"{source!r} and {target!r} are on different mounts") from None
        for directory in {os.path.dirname(source), os.path.dirname(target)}:
            sync_directory(directory)

    def map_region(self, path: str) -> memoryview:
        def map_file(descriptor: int, status: os.stat_result) -> memoryview:
            if _reader.size_is_false(descriptor, status):
                raise UnsupportedError(
                    f"{path!r} cannot be mapped: its size is not what it reports"
                )
            if not status.st_size:
                return memoryview(b"")
            return memoryview(mmap.mmap(descriptor, status.st_size, access=mmap.ACCESS_READ))

        return _reader.with_regular(path, None, map_file)

    def _make_parents(self, path: str) -> None:
        if self._auto_mkdir:
            with suppress(FileExistsError):  # A file is in the way, as the next step will say.
                os.makedirs(os.path.dirname(path), exist_ok=True)


def _between_commits(paths: Sequence[str], change: Callable[[], None]) -> None:
    """Call `change` with the files locked, if they can be.

    That keeps it from coming between a writer's check of one of them and that writer's rename.
    """
    if not paths:
        change()
        return
    began = False

    def proceed(lock: object) -> None:
        nonlocal began
        began = True
        _between_commits(paths[1:], change)

    try:
        if stat.S_ISREG(os.lstat(paths[0]).st_mode):
            with_lock(paths[0], os.O_RDONLY, _LOCK_WAIT_SECONDS, proceed)
    except OSError:
        if began:
            raise
    if not began:
        proceed(None)
