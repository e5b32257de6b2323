"""fsspec's ways to open a file, and to write one."""

import io
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from fsspec.compression import compr
from fsspec.core import get_compression

from warmfs._core.storage import writable_path
from warmfs._core.tree.namespace import bulk
from warmfs._core.write.file import WriteFile
from warmfs._core.write.text import TextWriter
from warmfs.errors import UnsupportedError, changed
from warmfs.front._fsspec.base import BaseFileSystem
from warmfs.front._fsspec.keywords import pop_read_condition, write_options
from warmfs.plugins import Capability, WriteRequest

_WRITE_MODES = {"w": "overwrite", "x": "create", "a": "append"}
_IN_FLIGHT = 32


class Writing(BaseFileSystem):
    def open(
        self,
        path: Any,
        mode: str = "rb",
        block_size: int | None = None,
        cache_options: Any = None,
        compression: str | None = None,
        **kwargs: Any,
    ) -> Any:
        """Open a file to read ("r"), write ("w"), create ("x") or append ("a").

        Add "b" to the mode for bytes. What is written appears when the file is closed, whole or not
        at all. With `if_version`, the file must still have that version. `block_size` and
        `cache_type` are accepted and have no effect.
        """
        if mode == "rb" and not (compression or kwargs):  # The usual call has nothing to sort out.
            return self._open(path, "rb")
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
        wrapper = io.TextIOWrapper if kind == "r" else TextWriter
        return file if "b" in mode else wrapper(file, **text)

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
            if "requester_pays" in kwargs and (fs := self._paying(kwargs.pop("requester_pays"))):
                return Writing._open(fs, path, mode, **kwargs)
            expected = pop_read_condition(kwargs) if kwargs else None
            name, revision = self._locate(path, kwargs)
            if expected is not None:
                self._store.forget(name, revision)
            reader = self._open_reader(name, revision)
            if expected is not None and reader.version != expected:
                reader.close()
                raise changed(name)
            return reader
        request = self._write_request(path, _WRITE_MODES[mode[0]], kwargs)
        if request.mode == "create":
            self._storage.refuse_existing(request.path)
        file = self._storage.open_writer(request, autocommit, compressor)
        try:
            self._add_attributes(file, request, kwargs)
        except BaseException:
            file.discard()
            raise
        return file

    def pipe_file(self, path: Any, value: Any, mode: str = "overwrite", **kwargs: Any) -> None:
        """Write `value` as a file's content. `mode` is "overwrite", "create" or "append"."""
        codec = kwargs.pop("compression", None)
        request = self._write_request(path, mode, kwargs)
        codec = codec and get_compression(request.path, codec)
        with self._storage.open_writer(request, None, compr[codec] if codec else None) as file:
            file.write(value)

    def pipe(self, path: Any, value: Any = None, **kwargs: Any) -> None:
        """Write `value` to `path`, or write a mapping from paths to contents in parallel."""
        items = list(path.items()) if isinstance(path, Mapping) else [(path, value)]

        def write(item: tuple[Any, Any]) -> None:
            self.pipe_file(*item, **kwargs)

        serial = len(items) == 1 or self._intrans  # A transaction belongs to this thread.
        for _ in map(write, items) if serial else bulk.map(write, items, _IN_FLIGHT):
            pass

    def touch(self, path: Any, truncate: bool = True, **kwargs: Any) -> None:
        """Write an empty file. Without `truncate`, one that exists is left as it is.

        On an object store, "name/" makes an empty directory.
        """
        name, _, slash, _ = self._location(path)
        if slash and "/" in name and Capability.MARKERS in self._store.capabilities:
            self.mkdir(path, marker=True, exist_ok=True, **kwargs)
            return
        with suppress(*([] if truncate else [FileExistsError])):
            self.pipe_file(path, b"", "overwrite" if truncate else "create", **kwargs)

    def _add_attributes(
        self, file: WriteFile, request: WriteRequest, keywords: Mapping[str, Any]
    ) -> None:
        """Give the engine's handle what fsspec's files have."""
        file.__dict__.update(fs=self, full_name=self.unstrip_protocol(request.path))

    def _paying(self, requester_pays: Any) -> "Writing | None":
        """The filesystem that bills as one `open` asks, or None if this one does."""
        return None

    def _write_request(self, path: Any, mode: str, keywords: Mapping[str, Any]) -> WriteRequest:
        storage = self._apply_options()
        name = writable_path(self._location(path, keywords))
        return storage.write_request(name, write_options(mode, keywords))
