"""fsspec's ways to open and write a file."""

import io
from collections.abc import Mapping
from contextlib import suppress
from errno import EEXIST, EISDIR
from typing import Any, Literal

from fsspec.compression import compr
from fsspec.core import get_compression

from warmfs._core.tree.namespace import bulk
from warmfs._core.write.file import WriteFile
from warmfs.errors import UnsupportedError, changed, os_error
from warmfs.front._base import check_call_options, has_slash
from warmfs.front._reading import Reading
from warmfs.plugins import Capability, WriteRequest

Mode = Literal["overwrite", "create", "append"]

_WRITE_MODES: dict[str, Mode] = {"w": "overwrite", "x": "create", "a": "append"}
# They size buffers that warmfs manages itself, or steer fsspec's own copy loop.
HINTS = ("cache_type", "cache_options", "block_size", "size", "batch_size", "chunksize")
_IN_FLIGHT = 32


def check_mode(mode: str) -> Mode:
    for known in _WRITE_MODES.values():
        if mode == known:
            return known
    raise ValueError(f"mode must be one of {', '.join(_WRITE_MODES.values())}, not {mode!r}")


class Writing(Reading):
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
        # Text that waited in the wrapper would be missing from a `commit`.
        return file if "b" in mode else io.TextIOWrapper(file, write_through=kind != "r", **text)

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
            conditions = kwargs.pop("if_version", None), kwargs.pop("if_generation_match", None)
            expected = conditions[0] or conditions[1]
            check_call_options(kwargs)
            name, revision = self._locate(path, kwargs)
            if expected is not None:
                self._store.forget(name, revision)
            reader = self._open_reader(name, revision)
            if expected is not None and reader.version != str(expected):
                reader.close()
                raise changed(name)
            return reader
        request = self._write_request(
            self._locate_target(path, kwargs), _WRITE_MODES[mode[0]], kwargs
        )
        if request.mode == "create":
            # The commit decides, but programs expect the open to fail, before they do the work.
            self._store.forget(request.path)
            with suppress(PermissionError):
                if self._names.find_file(request.path):
                    raise os_error(EEXIST, request.path)
        return self._start_write(request, autocommit, compressor)

    def pipe_file(self, path: Any, value: Any, mode: str = "overwrite", **kwargs: Any) -> None:
        """`mode` is "overwrite", "create" or "append"."""
        codec = kwargs.pop("compression", None)
        request = self._write_request(self._locate_target(path, kwargs), check_mode(mode), kwargs)
        codec = codec and get_compression(request.path, codec)
        with self._start_write(request, None, codec and compr[codec]) as file:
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

    def _start_write(
        self, request: WriteRequest, autocommit: bool | None = None, compressor: Any = None
    ) -> WriteFile:
        """Without a word on `autocommit`, the thread's transaction decides."""

        def size() -> int:
            stat = self._names.find_file(request.path) if request.mode == "append" else None
            return stat.size if stat else 0

        deferred = self._intrans and not autocommit
        at_close = not deferred and autocommit is not False
        file = WriteFile(self._store, request, at_close, compressor, size)
        if deferred:
            self.transaction.files.append(file)
        return file

    def _locate_target(self, path: Any, options: Mapping[str, Any]) -> str:
        if has_slash(path):
            raise os_error(EISDIR, str(path))
        name, revision = self._locate(path, options)
        if revision is not None:
            raise ValueError(f"a kept version of {name!r} cannot be written to")
        return name

    def _write_request(self, name: str, kind: Mode, kwargs: Mapping[str, Any]) -> WriteRequest:
        options = {key: value for key, value in kwargs.items() if key not in HINTS}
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
        self._store.require(Capability.WRITE, "writing")
        if kind == "append":
            self._store.require(Capability.APPEND, "appending")
        return WriteRequest(name, kind, None if expected is None else str(expected), options)
