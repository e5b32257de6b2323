"""`GFile`, TensorFlow's file object."""

import errno
import io
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self

from warmfs._core.storage import APPEND, OVERWRITE
from warmfs._core.write.file import WriteFile, reentrant_call
from warmfs._core.write.unwinding import unclean_caller
from warmfs.errors import os_error
from warmfs.front._entry import ReadFile, open_reader
from warmfs.gfile import errors
from warmfs.gfile._draft import Draft
from warmfs.gfile._paths import Path, locate, text
from warmfs.gfile._queries import stat
from warmfs.gfile._translate import make, translated

_MODES = ("r", "w", "a", "r+", "w+", "a+")


class GFile:
    """A file at a URL or a local path, which is opened at its first use.

    `mode` is "r", "w", "a", "r+", "w+" or "a+", with "b" for bytes. Text is UTF-8, and positions
    count bytes. One thread at a time may use the file.

    A reader gets one version of the file. What is written appears at a clean `close`, whole, and at
    no other time. In the "+" modes every write goes to the end, "r+" and "w+" replace the content,
    and reads keep their own position.
    """

    __module__ = "warmfs.gfile"

    def __init__(self, name: Path, mode: str = "r") -> None:
        self._name, self._mode = name, mode
        self._kind, self._binary = mode.replace("b", ""), "b" in mode
        if self._kind not in _MODES:
            problem = f"mode {mode!r} is not one of {', '.join(_MODES)}, with or without b"
            raise make(errors.InvalidArgumentError, problem)
        self._readable = self._kind not in ("w", "a")
        self._reader: ReadFile | io.BufferedReader[Draft] | None = None
        self._writer: WriteFile | None = None
        self._draft: Draft | None = None
        self._closed = False
        self._opened_under = None if self._kind == "r" else unclean_caller()
        self._busy_thread: int | None = None  # The thread that is writing or closing.

    @property
    def name(self) -> Any:
        """The path, as it was given."""
        return self._name

    @property
    def mode(self) -> str:
        """The mode, as it was given."""
        return self._mode

    @property
    def closed(self) -> bool:
        """Whether `close` has been called, or the `with` block has ended."""
        return self._closed

    def seekable(self) -> bool:
        """Always true, as in TensorFlow, though `seek` needs a mode that reads."""
        return True

    def fileno(self) -> int:
        """Raises `io.UnsupportedOperation`: there is no file descriptor."""
        raise io.UnsupportedOperation("a GFile has no file descriptor")

    @translated
    def size(self) -> int:
        """The size in bytes of the version being read, or of what `close` would publish."""
        if self._writer:
            return self._writer.tell()
        return self._end() if self._reader else stat(self._name).length

    @translated
    def read(self, n: int | None = -1) -> Any:
        """`n` bytes, or the rest. Text goes on to the end of a character that `n` would split."""
        reader = self._reader or self._open_reader()
        if n is not None and n < -1:
            raise ValueError(f"cannot read {n} bytes")
        data = reader.read(n)
        return data if self._binary else self._decode(data)

    @translated
    def readline(self) -> Any:
        """One line with its newline. In text, a line that ends in CR LF ends in LF."""
        line = (self._reader or self._open_reader()).readline()
        if self._binary:
            return line
        return line[:-2].decode() + "\n" if line.endswith(b"\r\n") else line.decode()

    def readlines(self) -> list[Any]:
        """The remaining lines, each as `readline` gives it."""
        return list(self)

    @translated
    def seek(self, offset: int | None = None, whence: int = 0, position: int | None = None) -> None:
        """Move the reading position. `position` is TensorFlow's older name for `offset`."""
        reader = self._reader or self._open_reader()
        if (offset is None) == (position is None):
            raise TypeError("seek() takes exactly one of offset and position")
        if whence not in (0, 1, 2):
            raise ValueError(f"whence must be 0, 1 or 2, not {whence!r}")
        end = self._end()
        target = (offset or position or 0) + (0, reader.tell(), end)[whence]
        if target < 0:
            raise ValueError(f"cannot seek to {target}")
        reader.seek(min(target, end))
        if target > end:
            problem = f"cannot seek to {target} in {text(self._name)!r}, which has {end} bytes"
            raise make(errors.OutOfRangeError, problem)

    @translated
    def tell(self) -> int:
        """The reading position, or the size so far of a file that is only written."""
        if self._readable:
            return (self._reader or self._open_reader()).tell()
        return (self._writer or self._open_writer()).tell()

    @translated
    def write(self, file_content: Any) -> None:
        """Append `file_content`, which may be text or bytes whatever the mode."""
        data = file_content.encode() if isinstance(file_content, str) else memoryview(file_content)
        self._refusing_reentry(self._write, data)

    def flush(self) -> None:
        """Does nothing: only `close` publishes."""

    @translated
    def close(self) -> None:
        """Publish what was written. In "w" and "a", a file that was never written is created."""
        self._refusing_reentry(self._close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        if kind is None:
            self.close()
        else:
            self._refusing_reentry(self._discard)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        """The next line. Raises `StopIteration` at the end of the file."""
        if line := self.readline():
            return line
        raise StopIteration

    next = __next__

    def __repr__(self) -> str:
        return f"GFile({self._name!r}, {self._mode!r})"

    def _refusing_reentry(self, step: Callable[..., None], *arguments: object) -> None:
        """Run `step`. Raises if a signal handler or a finaliser has interrupted another step."""
        if self._busy_thread == threading.get_ident():
            raise reentrant_call(text(self._name))
        try:
            self._busy_thread = threading.get_ident()
            step(*arguments)
        finally:
            self._busy_thread = None

    def _write(self, data: bytes | memoryview) -> None:
        (self._writer or self._open_writer()).write(data)
        if self._draft:
            self._draft.append(data)

    def _close(self) -> None:
        try:
            if not (self._closed or self._writer) and self._kind[0] != "r":
                self._open_writer()
            if self._writer:
                self._writer.close()
        finally:
            self._release()

    def _discard(self) -> None:
        if self._writer:
            self._writer.discard()
        self._release()

    def _open_reader(self) -> "ReadFile | io.BufferedReader[Draft]":
        if not self._readable:
            raise self._wrong_direction("reading")
        self._reader = self._stored()
        return self._reader

    def _stored(self) -> ReadFile:
        place = locate(self._name)
        try:
            return open_reader(place.fs, place.path)
        except FileNotFoundError:
            with suppress(PermissionError):
                if not place.has_directories and place.find(directory=True):
                    raise os_error(errno.EISDIR, text(self._name)) from None
            raise

    def _open_writer(self) -> WriteFile:
        if self._kind == "r":
            raise self._wrong_direction("writing")
        if self._closed:
            problem = f"{text(self._name)!r} has been closed"
            raise make(errors.FailedPreconditionError, problem, ValueError)
        place, base = locate(self._name), None
        if self._kind == "a+":
            with suppress(FileNotFoundError):
                base = self._stored()
        storage = place.storage
        request = storage.write_request(place.path, APPEND if "a" in self._kind else OVERWRITE)
        # Whether `close` publishes is judged by the exception that was being handled when this
        # `GFile` was made. A wrapper may make the first write while a later one unwinds, and that
        # must not count as a handler that opens a file on purpose.
        writer = self._writer = storage.open_writer(
            request, opened_under=lambda: self._opened_under
        )
        if self._readable:
            stored, self._draft = self._reader, Draft(base)
            self._reader = io.BufferedReader(self._draft)
            if stored:
                self._reader.seek(stored.tell())
                stored.close()
        return writer

    def _end(self) -> int:
        content = self._draft or self._reader
        assert isinstance(content, Draft | ReadFile)
        return content.size

    def _decode(self, data: bytes) -> str:
        assert self._reader
        while True:
            try:
                return data.decode()
            except UnicodeDecodeError as error:
                split = error.reason == "unexpected end of data"
                if not (split and (more := self._reader.read(1))):
                    raise
                data += more

    def _release(self) -> None:
        if self._reader:
            self._reader.close()
        self._reader = self._writer = self._draft = self._opened_under = None
        self._closed = True

    def _wrong_direction(self, action: str) -> errors.OpError:
        problem = f"{text(self._name)!r} is not open for {action}: its mode is {self._mode!r}"
        return make(errors.PermissionDeniedError, problem)
