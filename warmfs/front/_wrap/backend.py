"""A backend over a foreign fsspec filesystem, which cannot be asked for one version of a file.

So each range is fetched, then the file's version is checked, and only then is the range delivered.
"""

import copy
import hashlib
import os
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from errno import EEXIST, EISDIR, ENOTDIR
from typing import Any
from urllib.parse import urlsplit

from fsspec import AbstractFileSystem
from fsspec.asyn import reset_lock

from warmfs._util.fork import reset_after_fork
from warmfs._util.pool import Pool
from warmfs.errors import TransientError, changed, os_error
from warmfs.front._wrap.info import same_version, to_stat, translate
from warmfs.plugins import (
    Backend,
    Capability,
    FileStat,
    ListRequest,
    Page,
    ReadRequest,
    Sink,
    Writer,
    WriteRequest,
)

# Protocols, by what is known of their filesystems.
_LOCAL = {"file", "local", "memory"}
_THREAD_SAFE = {*_LOCAL, "hf"}
_ATOMIC_RENAME = {"file", "local", "sftp", "ssh"}
_ATOMIC_UPLOAD = {"abfs", "az", "gcs", "gs", "hf", "memory", "s3", "s3a"}

_lookups = Pool("warmfs-wrap", 16, inner=True)


def protocols(fs: AbstractFileSystem) -> tuple[str, ...]:
    return (fs.protocol,) if isinstance(fs.protocol, str) else tuple(fs.protocol)


class FsspecBackend(Backend):
    def __init__(
        self,
        fs: AbstractFileSystem,
        key: str,
        thread_safe: bool | None = None,
        partial_writes: bool = False,
    ) -> None:
        self._fs, self._key = fs, key
        self.root = fs.root_marker  # type: ignore[misc]
        store = fs
        while protocols(store) == ("dir",):  # It only shortens paths.
            store = store.fs
        self.kinds = set(protocols(store))
        self._http = "http" in self.kinds
        self._read_options = {}
        if self._http:  # A range of a compressed reply is not a range of the file.
            headers = {**getattr(store, "kwargs", {}).get("headers", {})}
            self._read_options = {"headers": headers | {"Accept-Encoding": "identity"}}
        # fsspec itself shares only asynchronous filesystems between threads.
        known_safe = store.async_impl or bool(self.kinds & _THREAD_SAFE)
        self._thread_safe = known_safe if thread_safe is None else thread_safe
        self.offered = Capability.DIRECTORIES
        if partial_writes or self.kinds & (_ATOMIC_RENAME | _ATOMIC_UPLOAD):
            self.offered |= Capability.WRITE
        else:
            self._read_only_reason = (
                f"a failed write to {type(fs).__name__} could leave part of a file; "
                "wrap it with partial_writes=True to accept that"
            )
        if self.kinds & _LOCAL:
            self.offered |= Capability.LOCAL
        self._own: AbstractFileSystem | None = fs
        self._lock = threading.RLock()
        reset_after_fork(self)

    def _after_fork(self) -> None:
        self._lock = threading.RLock()
        if not self.kinds & _LOCAL:
            self._own = None  # Its event loop is gone, and its connections are the parent's.
            reset_lock()  # Or an older fsspec, such as 2025.3, would give the copy that same loop.

    def endpoint(self) -> str:
        return f"{type(self._fs).__module__}.{type(self._fs).__qualname__}\0{self._key}"

    def identity(self) -> str:
        return self._key

    def spell(self, path: str) -> str:
        """As `normalize`, which cannot ask the wrapped filesystem, since it is a class method."""
        name: str = self._fs._strip_protocol(path)
        return name if self._http and "?" in name else name.rstrip("/") or self.root

    @contextmanager
    def using(self, path: str) -> Iterator[AbstractFileSystem]:
        """This process's filesystem, with its errors translated."""
        with self._lock:
            if self._own is None:
                try:
                    self._own = copy.deepcopy(self._fs)
                except TypeError:  # It holds an open file, say.
                    self._own = self._fs
            fs = self._own
        turn: AbstractContextManager[Any] = nullcontext() if self._thread_safe else self._lock
        try:
            with turn:
                yield fs
        except Exception as error:
            if (translated := translate(error, path, self._http)) is error:
                raise
            raise translated from error

    def stat(self, path: str, revision: str | None = None) -> FileStat:
        with self.using(path) as fs:
            # Many filesystems answer from listings that they cache for ever.
            fs.invalidate_cache(path)
            fs.invalidate_cache(fs._parent(path))
            info = dict(fs.info(path))
        if self._http and _is_index_page(info):
            info["type"] = "directory"
        if info["type"] != "directory" and info.get("size") is None:
            data = self._fetch(path, None, None)
            info |= {"size": len(data), "sha256": hashlib.sha256(data).hexdigest()}
        return to_stat(path, info)

    def list(self, request: ListRequest) -> Page:
        path = request.path
        if path != self.root and not self.stat(path).is_dir:
            raise os_error(ENOTDIR, path)
        with self.using(path) as fs:
            found = fs.ls(f"{path}/" if self._http and path else path, detail=True)
        # An index page also links to its parent, and to itself in other orders.
        infos = {
            name: info
            for info in found
            if (name := self.spell(info["name"])) != path
            and name.rpartition("/")[2].startswith(request.prefix.partition("/")[0])
            and not (self._http and not _is_child(path, name))
        }
        stats = {
            name: to_stat(name, info)
            for name, info in infos.items()
            if info["type"] == "directory" or info.get("size") is not None
        }
        # Listed files are opened without another look, so the listing must give the versions that
        # `info` gives. One file shows whether it does.
        files = [name for name, info in infos.items() if info["type"] != "directory"]
        doubtful = [name for name in files if name not in stats or stats[name].is_link]
        if sample := next((name for name in files if name not in doubtful), None):
            stat = self.find(sample)
            doubtful = doubtful if stat and stat.version == stats[sample].version else files
        for name, stat in zip(doubtful, _lookups.map(self.find, doubtful, 16), strict=True):
            if stat:
                stats[name] = stat
            else:
                stats.pop(name, None)
        return Page([*stats.values()])

    def read(self, request: ReadRequest, sink: Sink) -> None:
        path, version = request.path, request.version
        if version is None:
            stat = self.stat(path)
            if stat.is_dir:
                raise os_error(EISDIR, path)
            version = stat.version
        size = int(version.partition(":")[0])
        start, stop = min(request.start, size), min(request.stop, size)
        failure = None
        try:
            data = self._fetch(path, start, stop) if start < stop else b""
        except (TransientError, PermissionError):
            raise
        except OSError as error:  # As when the range is past the end of a file that has shrunk.
            failure = error
        now = self.find(path)
        if now is None or not same_version(version, now.version):
            # Unless the caller named a version, a retry may read the new one.
            raise changed(path) if request.version else TransientError(f"{path!r} keeps changing")
        if failure:
            raise failure
        if len(data) == size:  # Some servers ignore ranges.
            data = data[start:stop]
        if len(data) != stop - start:
            raise OSError(f"asked for {stop - start} bytes of {path!r}, and got {len(data)}")
        sink.begin(replace(now, version=request.version or now.version))
        if data:
            sink.write(data)

    def open_writer(self, request: WriteRequest) -> Writer:
        return _SpooledWriter(self, request)

    def delete(self, path: str, revision: str | None = None) -> None:
        stat = self.stat(path)
        if stat.is_dir and not stat.is_link:
            raise os_error(EISDIR, path)
        with self.using(path) as fs:
            fs.rm_file(path)

    def make_directory(self, path: str, options: Mapping[str, Any]) -> None:
        if self.find(path):
            raise os_error(EEXIST, path)
        with self.using(path) as fs:
            fs.mkdir(path, create_parents=False)

    def remove_directory(self, path: str) -> None:
        if not self.stat(path).is_dir:
            raise os_error(ENOTDIR, path)
        with self.using(path) as fs:
            fs.rmdir(path)

    def find(self, path: str) -> FileStat | None:
        with suppress(FileNotFoundError):
            return self.stat(path)
        return None

    def _fetch(self, path: str, start: int | None, stop: int | None) -> bytes:
        with self.using(path) as fs:
            return bytes(fs.cat_file(path, start=start, end=stop, **self._read_options))


class _SpooledWriter(Writer):
    """Spools the file to the local disk, since fsspec's handles publish whatever they hold."""

    def __init__(self, backend: FsspecBackend, request: WriteRequest) -> None:
        self._backend, self._request = backend, request
        self._check_target()
        # Unbuffered and removed by name, so that a forked child's copy does nothing when it goes.
        descriptor, self._name = tempfile.mkstemp(prefix="warmfs-")
        self._spool = open(descriptor, "r+b", buffering=0)  # noqa: SIM115

    def write(self, data: memoryview) -> None:
        while data:
            data = data[self._spool.write(data) :]

    def commit(self) -> None:
        self._backend.retry.call(self._check_target)
        self._backend.retry.call(self._publish)
        self.abort()

    def abort(self) -> None:
        self._spool.close()
        with suppress(FileNotFoundError):
            os.unlink(self._name)

    def _check_target(self) -> None:
        path, create = self._request.path, self._request.mode == "create"
        # A rename would move the file into a directory of that name.
        if create or self._backend.kinds & _ATOMIC_RENAME:
            stat = self._backend.find(path)
            if stat and (create or stat.is_dir):
                raise os_error(EEXIST if create else EISDIR, path)

    def _publish(self) -> None:
        path, options, kinds = self._request.path, self._request.options, self._backend.kinds
        with self._backend.using(path) as fs:
            if "memory" in kinds:  # Its `put_file` shows the file as it grows.
                self._spool.seek(0)
                fs.pipe_file(path, self._spool.readall())
            elif kinds & _ATOMIC_RENAME:
                folder, slash, _ = path.rpartition("/")
                hidden = f"{folder}{slash}.warmfs-{os.urandom(8).hex()}"
                try:
                    fs.put_file(self._name, hidden, **options)
                    fs.mv(hidden, path)
                except BaseException:
                    with suppress(Exception):
                        fs.rm_file(hidden)
                    raise
            else:
                fs.put_file(self._name, path, **options)


def _is_index_page(info: Mapping[str, Any]) -> bool:
    reached = urlsplit(info.get("url", "")).path or "/"
    return info.get("mimetype") == "text/html" and reached.endswith("/")


def _is_child(directory: str, url: str) -> bool:
    parent, _, name = url.rpartition("/")
    return parent == directory and name not in (".", "..") and not {"?", "#"} & set(name)
