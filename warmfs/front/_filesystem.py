"""fsspec's ways to open, write, copy and remove."""

import io
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from errno import EEXIST, EISDIR
from typing import Any, Literal

from fsspec.callbacks import DEFAULT_CALLBACK, Callback
from fsspec.compression import compr
from fsspec.core import get_compression
from fsspec.utils import isfilelike

from warmfs.errors import UnsupportedError, changed, os_error
from warmfs.front import _changes
from warmfs.front._base import has_slash
from warmfs.front._namespace import bulk
from warmfs.front._reading import Reading, check_read_options
from warmfs.front._transfer import Transfer, stream
from warmfs.front._writer import WriteFile, denial_as_error
from warmfs.plugins import Capability, FileStat, WriteRequest

_WRITE_MODES: dict[str, Literal["overwrite", "create", "append"]] = {
    "w": "overwrite",
    "x": "create",
    "a": "append",
}
# They size buffers that warmfs manages itself, or steer fsspec's own copy loop.
_HINTS = ("cache_type", "cache_options", "block_size", "size", "batch_size", "chunksize")
_IN_FLIGHT = 32


class SyncFileSystem(Reading):
    def open(
        self,
        path: Any,
        mode: str = "rb",
        block_size: int | None = None,
        cache_options: Any = None,
        compression: str | None = None,
        **kwargs: Any,
    ) -> Any:
        """Open for reading ("r"), or to write ("w"), create ("x") or append ("a") on close.

        `if_version` makes a write depend on the file's version. `block_size` and `cache_type` are
        accepted and have no effect.
        """
        kind = mode.replace("b", "", 1) if "b" in mode else mode.replace("t", "", 1)
        if kind != "r" and kind not in _WRITE_MODES:
            problem = UnsupportedError if "+" in mode else ValueError
            raise problem(f"mode {mode!r} is unsupported: use r, w, x or a, with b or t")
        text = {name: kwargs.pop(name, None) for name in ("encoding", "errors", "newline")}
        if "b" not in mode:
            io.TextIOWrapper(io.BytesIO(), **text)  # Refuse a bad encoding before opening anything.
        codec = compression and get_compression(self._strip_protocol(path), compression)
        if kind == "r":
            file = self._open(path, "rb", **kwargs)
            file = compr[codec](file, mode="r") if codec else file
        else:
            file = self._open(
                path, kind + "b", compressor=compr[codec] if codec else None, **kwargs
            )
        return file if "b" in mode else io.TextIOWrapper(file, **text)

    def _open(
        self,
        path: Any,
        mode: str = "rb",
        block_size: int | None = None,
        autocommit: bool | None = None,
        cache_options: Any = None,
        compressor: Any = None,
        **kwargs: Any,
    ) -> Any:
        if "r" in mode:
            check_read_options(kwargs)
            name, revision = self._locate(path, kwargs)
            expected = kwargs.get("if_version") or kwargs.get("if_generation_match")
            if expected is not None:
                self._store.forget(name, revision)
            reader = self._open_reader(name, revision)
            if expected is not None and reader.version != str(expected):
                raise changed(name)
            return reader
        if has_slash(path):
            raise os_error(EISDIR, str(path))
        request = self._write_request(path, mode, kwargs)

        def size() -> int:
            stat = self._names.find_file(request.path) if request.mode == "append" else None
            return stat.size if stat else 0

        deferred = self._intrans and not autocommit
        file = WriteFile(
            self._store, request, not deferred and autocommit is not False, compressor, size
        )
        if deferred:
            self.transaction.files.append(file)
        return file

    def pipe_file(self, path: Any, value: Any, mode: str = "overwrite", **kwargs: Any) -> None:
        with self.open(path, _open_mode(mode), **kwargs) as file:
            file.write(value)

    def pipe(self, path: Any, value: Any = None, **kwargs: Any) -> None:
        items = list(path.items()) if isinstance(path, Mapping) else [(path, value)]

        def write(item: tuple[Any, Any]) -> None:
            self.pipe_file(*item, **kwargs)

        serial = len(items) == 1 or self._intrans  # A transaction belongs to this thread.
        for _ in map(write, items) if serial else bulk.map(write, items, _IN_FLIGHT):
            pass

    def touch(self, path: Any, truncate: bool = True, **kwargs: Any) -> None:
        """Write an empty file. Without `truncate`, one that exists is left as it is."""
        with suppress(*([] if truncate else [FileExistsError])):
            self.pipe_file(path, b"", "overwrite" if truncate else "create", **kwargs)

    def merge(self, path: Any, paths: Sequence[Any], **kwargs: Any) -> None:
        """Write the files end to end into `path`. The bytes pass through this process."""
        with self.open(path, "wb", **kwargs) as writer:
            for source in paths:
                with self.open(source, "rb") as reader:
                    stream(reader, writer.write, DEFAULT_CALLBACK, threading.Event())

    def setxattrs(self, path: Any, /, **changes: Any) -> dict[str, str]:
        """Change user metadata, and return all of it. None removes a key."""
        store, name = self._store, self._strip_protocol(path)
        store.require(Capability.METADATA, "metadata")
        special = ("content_type", "content_encoding", "fixed_key_metadata")
        options = {key: changes.pop(key) for key in special if key in changes}
        options |= changes.pop("copy_kwargs", None) or {}
        with store.changing(name), denial_as_error(name):
            store.call(store.backend.set_metadata, name, changes, options)
        return self.metadata(path)

    setxattr = setxattrs

    def mkdir(
        self, path: Any, create_parents: bool = True, marker: bool = False, **kwargs: Any
    ) -> None:
        """On an object store this creates a bucket. Directories there need no creating, but
        `marker` stores an empty "name/" object, which makes one exist while it is empty."""
        name, store = self._strip_protocol(path), self._store
        if self._names.real_directories and create_parents:
            _changes.make_directories(self._names, name, exist_ok=kwargs.get("exist_ok", False))
        elif self._names.real_directories:
            _changes.make_directory(store, name, kwargs)
        elif not name:
            raise os_error(EEXIST, name)
        elif marker or ("/" not in name and Capability.MARKERS in store.capabilities):
            store.require(Capability.MARKERS, "an empty directory")
            # pyarrow "creates" the bucket that it writes to, where it may have no right to.
            if create_parents and "/" not in name and self.isdir(name):
                return
            _changes.make_directory(store, name, kwargs)

    def makedirs(self, path: Any, exist_ok: bool = False) -> None:
        """On an object store this does nothing, and costs nothing."""
        if self._names.real_directories:
            _changes.make_directories(self._names, self._strip_protocol(path), exist_ok)

    def rmdir(self, path: Any) -> None:
        _changes.remove_directory(self._names, self._strip_protocol(path))

    def rm_file(self, path: Any, **kwargs: Any) -> None:
        if has_slash(path):
            self._stat(path)
            raise os_error(EISDIR, str(path))
        _changes.remove_file(self._names, *self._locate(path, kwargs))

    def rm(
        self, path: Any, recursive: bool = False, maxdepth: int | None = None, **kwargs: Any
    ) -> None:
        """Remove paths or patterns. If several are asked for and some remain, `DeleteError`
        says how many; if some were missing, the others go first."""
        paths = list(path) if isinstance(path, list | tuple | set) else [path]
        unlisted: _changes.Failures = []
        missing: list[OSError] = []

        def expand(given: Any) -> list[FileStat]:
            name, revision = self._locate(given)
            try:
                if revision or not (recursive or self._is_pattern(name)):
                    self.rm_file(given)
                    return []
                self._store.forget(name)
                if self._names.real_directories and self._is_link(name):
                    return [FileStat(name)]
                found = self._expand(
                    given, recursive, maxdepth, True, on_error=lambda *each: unlisted.append(each)
                )
            except FileNotFoundError as error:
                missing.append(error)
                return []
            except OSError as error:
                if len(paths) == 1 or recursive:
                    raise
                refused.append((name, error))
                return []
            return [s for s in found.entries if not s.is_dir or (recursive and maxdepth is None)]

        refused: _changes.Failures = []
        parts = bulk.map(expand, paths, _IN_FLIGHT) if len(paths) > 1 else map(expand, paths)
        entries = [stat for part in parts for stat in part]
        _changes.remove_all(self._names, entries, refused, unlisted)
        if missing:
            raise missing[0]

    def cp_file(
        self, path1: Any, path2: Any, callback: Callback = DEFAULT_CALLBACK, **kwargs: Any
    ) -> None:
        Transfer(self, self, _target_options(kwargs), callback).copy_path(path1, path2)

    def copy(
        self,
        path1: Any,
        path2: Any,
        recursive: bool = False,
        maxdepth: int | None = None,
        on_error: str | None = None,
        callback: Callback = DEFAULT_CALLBACK,
        **kwargs: Any,
    ) -> None:
        """Copy in parallel, inside the store where it can. `path2` may be another store's URL."""
        transfer = Transfer(self, self._owner_of(path2), _target_options(kwargs), callback)
        ignore = on_error == "ignore"
        with suppress(*([FileNotFoundError] if ignore else [])):
            transfer.copy(transfer.plan(path1, path2, recursive, maxdepth), ignore)

    def mv(
        self,
        path1: Any,
        path2: Any,
        recursive: bool = False,
        maxdepth: int | None = None,
        callback: Callback = DEFAULT_CALLBACK,
        **kwargs: Any,
    ) -> None:
        """Rename, or else copy everything and only then remove the sources."""
        transfer = Transfer(self, self._owner_of(path2), _target_options(kwargs), callback)
        transfer.move(path1, path2, recursive, maxdepth)

    def mv_file(self, path1: Any, path2: Any, **kwargs: Any) -> None:
        self.mv([path1], [path2], **kwargs)

    def get_file(
        self,
        rpath: Any,
        lpath: Any = None,
        callback: Callback = DEFAULT_CALLBACK,
        outfile: Any = None,
        **kwargs: Any,
    ) -> None:
        outfile = lpath if outfile is None and isfilelike(lpath) else outfile
        if outfile is not None:
            with self.open(rpath, "rb", **kwargs) as reader:
                stream(reader, outfile.write, callback, threading.Event())
        else:
            check_read_options(kwargs)
            Transfer(self, self._local(), {}, callback).copy_path(rpath, lpath, kwargs)

    def get(
        self,
        rpath: Any,
        lpath: Any,
        recursive: bool = False,
        callback: Callback = DEFAULT_CALLBACK,
        maxdepth: int | None = None,
        **kwargs: Any,
    ) -> None:
        """Download in parallel. Each local file appears whole or not at all."""
        check_read_options(kwargs)
        if kwargs.get("generation") or kwargs.get("version_id"):
            self.get_file(rpath, lpath, callback, **kwargs)
            return
        transfer = Transfer(self, self._local(), {}, callback)
        transfer.copy(transfer.plan(rpath, lpath, recursive, maxdepth))

    def put_file(
        self, lpath: Any, rpath: Any, callback: Callback = DEFAULT_CALLBACK, **kwargs: Any
    ) -> None:
        Transfer(self._local(), self, _target_options(kwargs), callback).copy_path(lpath, rpath)

    def put(
        self,
        lpath: Any,
        rpath: Any,
        recursive: bool = False,
        callback: Callback = DEFAULT_CALLBACK,
        maxdepth: int | None = None,
        **kwargs: Any,
    ) -> None:
        transfer = Transfer(self._local(), self, _target_options(kwargs), callback)
        transfer.copy(transfer.plan(lpath, rpath, recursive, maxdepth))

    def _write_request(self, path: Any, mode: str, kwargs: Mapping[str, Any]) -> WriteRequest:
        name, revision = self._locate(path, kwargs)
        if revision is not None:
            raise ValueError(f"a kept version of {name!r} cannot be written to")
        options = {key: value for key, value in kwargs.items() if key not in _HINTS}
        kind = _WRITE_MODES[mode[0]]
        expected = options.pop("if_version", None)
        generation = options.pop("if_generation_match", None)
        if generation is not None and int(generation) == 0:
            kind = "create"
        elif generation is not None:
            expected = generation
        if expected is not None:
            self._store.require(Capability.CONDITIONAL_WRITE, "if_version")
            if kind == "create":
                raise ValueError("a file that must be new cannot also have a version")
        if kind == "append":
            self._store.require(Capability.APPEND, "appending")
        self._store.require(Capability.WRITE, "writing")
        return WriteRequest(name, kind, None if expected is None else str(expected), options)

    def _is_link(self, path: str) -> bool:
        stat = self._names.find_info(path)
        if stat is None:  # Only a listing shows a link that leads nowhere.
            parent, _, name = path.rpartition("/")
            with suppress(FileNotFoundError, NotADirectoryError):
                siblings = self._names.descend(parent or self.root_marker, 1, name, fresh=True)
                return any(each.path == path for each in siblings)
        return stat is not None and stat.is_link

    def _local(self) -> "SyncFileSystem":
        raise NotImplementedError

    def _owner_of(self, target: Any) -> "SyncFileSystem":
        """The filesystem that a copy's target belongs to."""
        raise NotImplementedError


def _open_mode(mode: str) -> str:
    modes = {"overwrite": "wb", "create": "xb", "append": "ab"}
    if mode not in modes:
        raise ValueError(f"mode must be one of {', '.join(modes)}, not {mode!r}")
    return modes[mode]


def _target_options(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    options = {key: value for key, value in kwargs.items() if key not in _HINTS}
    if "mode" in options:
        options["mode"] = _open_mode(options["mode"])
    return options
