"""The file object for writing. Only a clean close publishes."""

import copy
import io
import logging
import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, Any

from warmfs._core.appends import delayed_appends
from warmfs._core.runtime import runtime
from warmfs._core.store import Store
from warmfs._core.write.finalising import Wrappers, after_collection, run_on_own_thread
from warmfs._core.write.text import needs_position
from warmfs._core.write.unwinding import (
    Caller,
    dropped_by_exception,
    exiting_by_exception,
    unclean_caller,
)
from warmfs._core.write.upload import Upload
from warmfs._util.exit import after_exit_handlers
from warmfs._util.stacks import current_frames
from warmfs.plugins import WriteRequest

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

_log = logging.getLogger("warmfs.write")

_MODES = {"overwrite": "wb", "create": "xb", "append": "ab"}

Compressor = Callable[..., Any]
"""Called with a file and `mode="w"`. Returns a file that compresses into it."""


def reentrant_call(path: str) -> RuntimeError:
    return RuntimeError(
        f"reentrant call inside the file {path!r}: a signal handler or a finaliser cannot use the "
        "handle that it interrupted, but it can open another"
    )


_unfinished: "weakref.WeakSet[WriteFile]" = weakref.WeakSet()
_exiting_thread: int | None = None
"""Set after the exit's clean-up. Only this thread may then open a file for writing."""


class WriteFile(io.BufferedIOBase):
    """A new version of a file, invisible until `close`. `flush` publishes nothing.

    An exception that leaves a `with` block, a failed write, garbage collection and a forked child
    all leave the old content in place. With `autocommit=False`, `commit` publishes instead.
    With the setting `publish_unclosed`, garbage collection and a clean exit count as a close.
    """

    def __init__(
        self,
        store: Store,
        request: WriteRequest,
        autocommit: bool = True,
        compressor: Compressor | None = None,
        offset: Callable[[], int] = lambda: 0,
        opened_under: Callable[[], Caller | None] = unclean_caller,
        delay: float = 0.0,
    ) -> None:
        """`offset` gives the position of the first byte. It is called only if `tell` is.

        `opened_under` gives the finaliser or failing `with` statement that is opening the file, if
        any. A `close` from that same one counts as clean. With a `delay`, an append is sent up to
        that many seconds after its close.
        """
        self.path = self.name = request.path
        self.mode = _MODES[request.mode]
        self.autocommit = autocommit
        self._offset: Callable[[], int] | int = offset
        self._count = 0
        self._failure: BaseException | None = None
        self._collected = False
        self._discarded = False
        self._written = False
        self._lock = threading.RLock()  # Threads may share a handle, but not a `Writer`.
        self._user: int | None = None  # The thread that holds the lock and is using the upload.
        self._opener: int | None = threading.get_ident()
        self._last_user = self._opener
        self._opened_under = opened_under()
        self._publish_unclosed = autocommit and runtime.caches.settings.publish_unclosed
        self._out: Any
        self._out = self._upload = Upload(store, request, delay)
        _unfinished.add(self)
        if _exiting_thread not in (None, self._opener):
            self.discard()
            raise OSError(f"{self.path!r} was not opened, since the program is exiting")
        if compressor:
            with self._aborting():
                self._out = compressor(self._upload, mode="w")

    def writable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return needs_position(sys._getframe().f_back)

    def tell(self) -> int:
        if callable(self._offset):
            self._offset = self._offset()
        return self._offset + self._count

    @property
    def loc(self) -> int:
        """fsspec's name for the position."""
        return self.tell()

    def write(self, data: "ReadableBuffer", /) -> int:
        try:
            size = memoryview(data).nbytes
            if not self._is_left_over():
                self._check_usable()
                self._exclusively(self._write, data, size)
            return size
        except (KeyboardInterrupt, SystemExit) as error:
            # A wrapper whose last flush is interrupted still closes this file, which is incomplete.
            if not self.closed:
                self._failure = self._failure or error
            raise

    def flush(self, force: bool = False) -> None:
        super().flush()

    def close(self) -> None:
        try:
            self._close()
        except (KeyboardInterrupt, SystemExit) as error:
            if not (self.closed or self._user == threading.get_ident()):
                self._failure = self._failure or error
                self.discard()
            raise

    def _close(self) -> None:
        if self.closed:
            return
        if self._upload.inherited:
            self.discard()
            return
        if self._collected:
            # Whoever still holds this file may yet close it cleanly. Otherwise `__del__` follows.
            self._collected = False
            return
        self._refuse_reentry()
        caller = unclean_caller()
        # A file that a handler both opens and closes, such as a last checkpoint, is complete.
        if caller is None or caller == self._opened_under:
            self._exclusively(self._finish)
        elif caller.reason == "exception":
            self.discard()
            # The `with` statement may go on to swallow the exception.
            _log.warning("%r was closed by an exception, so nothing was written", self.path)

    def commit(self) -> None:
        """Publish, closing the file first. A second call does nothing."""
        self._check_usable()
        self._exclusively(self._commit)

    def discard(self) -> None:
        """Close the file and publish nothing. Does nothing after a commit."""
        if self._upload.inherited:  # The lock may belong to a thread of the parent.
            self._discard()
        else:
            self._exclusively(self._discard)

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
        if not hasattr(self, "_upload"):
            return
        if not self._wants_publishing or dropped_by_exception(self._opened_under):
            self._drop()
        elif self in _unfinished:
            self._publish_for_owner()
        else:
            # The weak reference is gone, so this is the cycle collector. It calls finalisers in any
            # order, and a wrapper that holds the file's last bytes may not have flushed them yet.
            _unfinished.add(self)
            self._opener = None
            after_collection(self._publish_for_owner)

    def __repr__(self) -> str:
        return f"<warmfs file {self.path!r} for writing>"

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a file that is open for writing cannot be pickled")

    def _dealloc_warn(self, wrapper: object) -> None:
        """`TextIOWrapper` and `BufferedWriter` call this when collected, just before `close`."""
        self._collected = True

    def _is_left_over(self) -> bool:
        """Whether a wrapper that is being collected is flushing into a write that has ended.

        Any other write to a closed file raises.
        """
        if not self.closed:
            return self._collected and self._upload.inherited
        caller = unclean_caller() if self._discarded else None
        if caller and caller.reason == "finaliser":
            return True
        raise ValueError("I/O operation on closed file")

    def _refuse_reentry(self) -> None:
        if self._user == threading.get_ident():
            raise reentrant_call(self.path)

    def _exclusively(self, step: Callable[..., None], *arguments: object) -> None:
        """Run `step` after other threads' steps, and never in the middle of this thread's own."""
        self._refuse_reentry()
        with self._lock:
            try:
                self._user = self._last_user = threading.get_ident()
                step(*arguments)
            finally:
                self._user = None

    def _write(self, data: "ReadableBuffer", size: int) -> None:
        if self.closed or self._upload.writer is None:  # Another call has just ended the write.
            self._check_usable()
            raise ValueError("I/O operation on closed file")
        try:
            self._out.write(data)
        except BaseException as error:
            self._fail(error)
            raise
        self._count += size
        self._written = True

    def _finish(self) -> None:
        if self.closed:
            return
        try:
            if self._failure and _is_uncaught_interrupt(self._failure):
                raise copy.copy(self._failure)
            self._check_usable()
            if not self._discarded:  # An interrupt may have cut `discard` short.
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

    def _commit(self) -> None:
        if self._discarded:
            raise ValueError(f"{self.path!r} was discarded, and cannot be committed")
        self._finish()
        with self._aborting():
            if self._upload.writer:
                self._upload.commit()
        self._retire()

    def _discard(self) -> None:
        self._discarded |= self._upload.writer is not None or not self.closed
        self._upload.abort()
        super().close()
        self._retire()

    def _retire(self) -> None:
        """Once the write has ended either way, leave no Python code for the garbage collector.

        A `KeyboardInterrupt` that lands in a finaliser is lost, and at exit a finaliser may find
        this module's globals gone.
        """
        if self._upload.writer is None and self._upload.aborting is None:
            self._opened_under = None  # It keeps the variables of its callers alive.
            out, self._out = self._out, self._upload
            with suppress(Exception):  # Left open, a compressor complains when it is collected.
                out.close()
            self._upload.mark_closed()
            _unfinished.discard(self)
            self.__class__ = _FinishedWriteFile

    @property
    def _is_pending(self) -> bool:
        """Whether this process has yet to commit or abort the write."""
        return not (self._upload.writer is None or self._upload.inherited or self._discarded)

    @property
    def _wants_publishing(self) -> bool:
        return self._publish_unclosed and self._is_pending

    def _publish_for_owner(self, wrappers: Wrappers | None = None) -> None:
        """Close a file that its owner left open. Nobody could catch an error, so it warns."""
        try:
            if wrappers:
                wrappers.close(self)
            # An unwritten file is not published. In `open(...).write(compute())`, an error from
            # `compute` drops such a file in a way that looks clean, and would empty the old one.
            if self._written:
                self._exclusively(self._finish)
        except Exception as error:
            self.discard()
            problem = f"{self.path!r} was never closed, and could not be written: {error!r}"
            warnings.warn(problem, stacklevel=1)
        self._drop()

    def _drop(self) -> None:
        """Abort a write that its owner has abandoned, and warn."""
        if not self._is_pending:
            self.discard()
            return
        self._discarded = True
        super().close()
        self._abort_with_warning()

    def _cut_off(self) -> None:
        """As `_drop`, for a file that a thread may still be writing.

        It stays open and fails, since that thread's `close` of a closed file would seem to succeed.
        """
        if not self._is_pending:
            return self._drop()
        self._failure = self._failure or OSError("the program is exiting")
        return self._abort_with_warning()

    def _abort_with_warning(self) -> None:
        def abort(upload: Upload = self._upload, lock: Any = self._lock) -> None:
            with lock:
                upload.abort()

        run_on_own_thread(abort)
        if self.closed:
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


def _is_uncaught_interrupt(error: BaseException) -> bool:
    """Whether `error` is an interrupt that has left `write`, and reached no Python code since.

    A text wrapper holds it while closing its file, and an error from that close would replace it.
    """
    traceback = None if isinstance(error, Exception) else error.__traceback__
    return traceback is not None and traceback.tb_frame.f_code is WriteFile.write.__code__


def commit_together(files: Iterable[WriteFile]) -> None:
    """Publish a transaction's files one by one, but none unless all of them are complete.

    A file that is already discarded is passed over: its owner saw it fail, and chose to go on.
    """
    wanted = [file for file in files if not file._discarded]
    for file in wanted:
        file._check_complete()
    for file in wanted:
        file.commit()


def _end_unfinished() -> None:
    """At exit: end the open files, send the delayed appends, and then stop other threads' writes.

    An `ExitStack` runs its callbacks in reverse, so the steps are added from last to first.
    """
    files, wrappers = list(_unfinished), None
    # A daemon thread that is still running may be in the middle of its file.
    running = current_frames().keys() - {threading.get_ident()}
    with ExitStack() as stack:  # A warning that is turned into an error must not stop the rest.
        stack.callback(_stop_other_threads)
        stack.callback(delayed_appends.close)  # It runs after these files, which may add to it.
        for file in files:
            if (
                file._wants_publishing
                and file._opener not in running
                and not exiting_by_exception()
            ):
                wrappers = wrappers or Wrappers()
                stack.callback(file._publish_for_owner, wrappers)
            elif running & {file._opener, file._last_user}:
                stack.callback(file._cut_off)
            else:
                stack.callback(file._drop)


def _stop_other_threads() -> None:
    """Refuse other threads' new writes, and fail those that they have opened during the exit.

    A daemon thread whose file was cut off may have gone on to its next. New writes cannot be
    refused any sooner, since a logger's thread may still add to the last delayed appends.
    """
    global _exiting_thread
    _exiting_thread = threading.get_ident()
    with ExitStack() as stack:
        for file in list(_unfinished):
            if not (file._failure or file.closed):
                stack.callback(file._cut_off)


# Exit handlers may yet close files. What they leave is ended while the upload threads still run.
after_exit_handlers(_end_unfinished)
