"""The file object for writing. Only a clean close publishes."""

import _thread
import io
import logging
import os
import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import TYPE_CHECKING, Any, TypeVar

from warmfs._core.store import Store
from warmfs._core.write.unwinding import Caller, unclean_caller
from warmfs._util.exit import after_exit_handlers
from warmfs._util.reentry import entry_point
from warmfs.errors import WriteDeniedError
from warmfs.plugins import Writer, WriteRequest

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

T = TypeVar("T")

_log = logging.getLogger("warmfs.write")

_BUFFER = 256 * 1024
_FINALISER_TIMEOUT_SECONDS = 5.0

_MODES = {"overwrite": "wb", "create": "xb", "append": "ab"}

Compressor = Callable[..., Any]
"""Called with a file and `mode="w"`. Returns a file that compresses into it."""


@contextmanager
def denial_as_error(path: str) -> Iterator[None]:
    """Lightning swallows a `PermissionError` while saving, so a denied write raises another."""
    try:
        yield
    except PermissionError as error:
        raise WriteDeniedError(f"writing {path!r} was denied: {error}") from error


@entry_point
def _call_backend(operation: Callable[..., T], *arguments: object) -> T:
    """Writers share connections and upload threads, so a re-entered write must be recognised."""
    return operation(*arguments)


class _Upload(io.RawIOBase):
    """The backend's writer, with small writes buffered."""

    def __init__(self, store: Store, request: WriteRequest) -> None:
        self.writer: Writer | None = None
        self._store = store
        self._path = request.path
        self._pending = bytearray()
        self._count = 0
        self._pid = os.getpid()
        backend = store.backend
        with denial_as_error(self._path):
            self.writer = _call_backend(backend.retry.call, lambda: backend.open_writer(request))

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
        with self._store.changing(self._path), denial_as_error(self._path):
            _call_backend(self.writer.commit)
        self.writer = None

    def abort(self) -> None:
        writer, self.writer, self._pending = self.writer, None, bytearray()
        if writer and not self.inherited:
            try:
                _call_backend(writer.abort)
            except Exception as error:  # It must not hide the error that led here.
                _log.warning("could not clean up the unfinished %r: %s", self._path, error)

    def _send(self, data: memoryview) -> None:
        assert self.writer
        with denial_as_error(self._path):
            _call_backend(self.writer.write, data)
        self._store.counters.bytes_written += len(data)


_unfinished: "weakref.WeakSet[WriteFile]" = weakref.WeakSet()


class WriteFile(io.BufferedIOBase):
    """A new version of a file, invisible until `close`. `flush` publishes nothing.

    An exception that leaves a `with` block, a failed write, garbage collection and a forked child
    all leave the old content in place. With `autocommit=False`, `commit` publishes instead.
    """

    def __init__(
        self,
        store: Store,
        request: WriteRequest,
        autocommit: bool = True,
        compressor: Compressor | None = None,
        offset: Callable[[], int] = lambda: 0,
        opened_under: Callable[[], Caller | None] = unclean_caller,
    ) -> None:
        """`offset` gives the position of the first byte. It is called only if `tell` is.

        `opened_under` gives the finaliser or failing `with` statement that is opening the file, if
        any. A `close` from that same one counts as clean.
        """
        self.path = self.name = request.path
        self.mode = _MODES[request.mode]
        self.autocommit = autocommit
        self._offset: Callable[[], int] | int = offset
        self._count = 0
        self._failure: BaseException | None = None
        self._collected = False
        self._discarded = False
        self._lock = threading.RLock()  # Threads may share a handle, but not a `Writer`.
        self._opened_under = opened_under()
        self._upload = _Upload(store, request)
        self._out: Any = self._upload
        _unfinished.add(self)
        if compressor:
            with self._aborting():
                self._out = compressor(self._upload, mode="w")

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        if callable(self._offset):
            self._offset = self._offset()
        return self._offset + self._count

    def write(self, data: "ReadableBuffer", /) -> int:
        if self.closed:
            if self._discarded and (caller := unclean_caller()) and caller.reason == "finaliser":
                return memoryview(data).nbytes  # A compressor that was collected with this file.
            raise ValueError("I/O operation on closed file")
        self._check_usable()
        size = memoryview(data).nbytes
        with self._lock:
            if self._upload.writer is None:  # Another thread has just ended the write.
                self._check_usable()
                raise ValueError("I/O operation on closed file")
            try:
                self._out.write(data)
            except BaseException as error:
                self._fail(error)
                raise
            self._count += size
        return size

    def flush(self, force: bool = False) -> None:
        super().flush()

    def close(self) -> None:
        if self.closed:
            return
        caller = unclean_caller()
        # A file that a handler both opens and closes, such as a last checkpoint, is complete.
        reason = caller.reason if caller and caller != self._opened_under else None
        if self._upload.inherited:
            self.discard()
        elif self._collected or reason == "finaliser":
            # Whoever still holds this file may yet close it cleanly. Otherwise `__del__` follows.
            self._collected = False
        elif reason:
            self.discard()
            # The `with` statement may go on to swallow the exception.
            _log.warning("%r was closed by an exception, so nothing was written", self.path)
        else:
            self._finish()

    def commit(self) -> None:
        """Publish, closing the file first. A second call does nothing."""
        self._check_usable()
        if self._discarded:
            raise ValueError(f"{self.path!r} was discarded, and cannot be committed")
        self._finish()
        with self._lock, self._aborting():
            if self._upload.writer:
                self._upload.commit()
        self._retire()

    def discard(self) -> None:
        """Close the file and publish nothing. Does nothing after a commit."""
        self._discarded |= self._upload.writer is not None or not self.closed
        with nullcontext() if self._upload.inherited else self._lock:
            self._upload.abort()
        super().close()
        self._retire()

    def _check_complete(self) -> None:
        """Raise unless the file was closed with all its data in order."""
        self._check_usable()
        if not self.closed:
            raise OSError(f"{self.path!r} is still open, so it may be incomplete")

    def __exit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        if kind:
            self.discard()
        self.close()

    def __del__(self) -> None:
        if hasattr(self, "_upload"):
            self._drop()

    def __repr__(self) -> str:
        return f"<warmfs file {self.path!r} for writing>"

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a file that is open for writing cannot be pickled")

    def _dealloc_warn(self, wrapper: object) -> None:
        """`TextIOWrapper` and `BufferedWriter` call this when collected, just before `close`."""
        self._collected = True

    def _finish(self) -> None:
        if self.closed:
            return
        try:
            self._check_usable()
            with self._lock, self._aborting():
                self._out.close()
                self._upload.drain()
                if self.autocommit:
                    self._upload.commit()
        except BaseException as error:
            self._fail(error)
            raise
        finally:
            super().close()
            self._retire()

    def _retire(self) -> None:
        """Once the write has ended either way, leave no Python code for the garbage collector.

        A `KeyboardInterrupt` that lands in a finaliser is lost, and at exit a finaliser may find
        this module's globals gone.
        """
        if self._upload.writer is None:
            out, self._out = self._out, self._upload
            with suppress(Exception):  # Left open, a compressor complains when it is collected.
                out.close()
            self._upload.mark_closed()
            _unfinished.discard(self)
            self.__class__ = _FinishedWriteFile

    def _drop(self) -> None:
        """Abort a write that its owner has abandoned, and warn."""
        if self._upload.writer is None or self._upload.inherited:
            self.discard()
            return
        self._discarded = True
        super().close()
        # A finaliser can interrupt code that holds a lock which aborting needs. On a thread of
        # its own, the abort then merely waits.
        done = _thread.allocate_lock()
        done.acquire()

        def abort(upload: _Upload = self._upload, lock: Any = self._lock) -> None:
            with lock:
                upload.abort()
            done.release()

        try:
            if sys.is_finalizing():
                raise RuntimeError
            _thread.start_new_thread(abort, ())
            done.acquire(timeout=_FINALISER_TIMEOUT_SECONDS)
        except RuntimeError:
            abort()
        self._retire()
        # Not a ResourceWarning, which Python hides by default: data has been thrown away.
        ending = "closed" if self.autocommit else "committed"
        warnings.warn(f"{self.path!r} was never {ending}, so nothing was written", stacklevel=1)

    def _check_usable(self) -> None:
        if self._failure:
            raise OSError(
                f"{self.path!r} was not written, since an earlier write failed: {self._failure!r}"
            ) from self._failure
        if self._upload.inherited:
            raise OSError(f"{self.path!r} was opened for writing by the parent process")

    def _fail(self, error: BaseException) -> None:
        self._failure = self._failure or error
        self._upload.abort()

    @contextmanager
    def _aborting(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._fail(error)
            raise


class _FinishedWriteFile(WriteFile):
    """What a `WriteFile` turns into once there is nothing left to abort."""

    __del__ = io.BufferedIOBase.__del__


def commit_together(files: Iterable[WriteFile]) -> None:
    """Publish a transaction's files one by one, but none unless all of them are complete.

    A file that is already discarded is passed over: its owner saw it fail, and chose to go on.
    """
    wanted = [file for file in files if not file._discarded]
    for file in wanted:
        file._check_complete()
    for file in wanted:
        file.commit()


def _drop_unfinished() -> None:
    for file in list(_unfinished):
        file._drop()


# Exit handlers may yet close files. What they leave is aborted while the upload threads still run.
after_exit_handlers(_drop_unfinished)
