"""A backend's writer as a raw file, which a compressor can write to."""

import io
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeVar

from warmfs._core.store import Store
from warmfs._core.write.delayed import DelayedWriter
from warmfs._observing.counting import Wait
from warmfs._util.reentry import entry_point
from warmfs.errors import WriteDeniedError
from warmfs.plugins import Writer, WriteRequest

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

T = TypeVar("T")

_log = logging.getLogger("warmfs.write")

_BUFFER = 256 * 1024


@contextmanager
def denial_as_error(path: str) -> Iterator[None]:
    """Lightning swallows a `PermissionError` while saving, so a denied write raises another."""
    try:
        yield
    except PermissionError as error:
        raise WriteDeniedError(f"writing {path!r} was denied: {error}") from error


@entry_point
def _call_backend(store: Store, operation: Callable[..., T], *arguments: object) -> T:
    """Writers share connections and upload threads, so a re-entered write must be recognised."""
    return store.waiting(operation, *arguments, kind=Wait.WRITE)


class Upload(io.RawIOBase):
    """The backend's writer, with small writes buffered."""

    def __init__(self, store: Store, request: WriteRequest, delay: float) -> None:
        self.writer: Writer | None = None
        self.aborting: Writer | None = None
        """The writer while it is being aborted. After an interrupt, the next `abort` finds it."""
        self._store = store
        self._path = request.path
        self._pending = bytearray()
        self._count = 0
        self._pid = os.getpid()
        if delay:
            self.writer = DelayedWriter(store, request, delay)
            return
        backend = store.backend
        with denial_as_error(self._path):
            self.writer = _call_backend(
                store, backend.retry.call, lambda: backend.open_writer(request)
            )

    @property
    def inherited(self) -> bool:
        return self._pid != os.getpid()

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._count

    def write(self, data: "ReadableBuffer", /) -> int:
        with memoryview(data) as view:
            size = view.nbytes
            if self.writer is None:  # A compressor writes its trailer even after an abort.
                return size
            if size < _BUFFER or not view.c_contiguous:
                self._pending += view if view.c_contiguous else view.tobytes()
                if len(self._pending) >= _BUFFER:
                    self.drain()
            else:
                self.drain()
                self._send(view.cast("B"))
        self._count += size
        return size

    def drain(self) -> None:
        pending, self._pending = self._pending, bytearray()
        if pending:
            self._send(memoryview(pending))

    def close(self) -> None:
        """Does nothing, because some compressors close the file that they write to."""

    def mark_closed(self) -> None:
        """Keeps the finaliser of `io.IOBase` from calling `close`, which is Python code."""
        super().close()

    def commit(self) -> None:
        assert self.writer
        if not getattr(self.writer, "direct", True):  # A `DelayedWriter`, or a wrapper of one.
            self.writer.commit()  # The store does not change yet.
            self.writer = None
            return
        with self._store.changing(self._path), denial_as_error(self._path):
            _call_backend(self._store, self.writer.commit)
        self.writer = None

    def abort(self) -> None:
        self.aborting, self.writer = self.writer or self.aborting, None
        self._pending = bytearray()
        if self.aborting and not self.inherited:
            try:
                _call_backend(self._store, self.aborting.abort)
            except Exception as error:  # It must not hide the error that led here.
                _log.warning("could not clean up the unfinished %r: %s", self._path, error)
        self.aborting = None

    def _send(self, data: memoryview) -> None:
        assert self.writer
        with denial_as_error(self._path):
            _call_backend(self._store, self.writer.write, data)
        self._store.counters.bytes_written += len(data)
