"""A request: one range of a source, on its way into a list of buffers."""

import os
import sys
import threading
from collections.abc import Callable, Sequence

from warmfs._observing.counting import Wait, waiting
from warmfs._util.latch import Latch
from warmfs._util.target import Target
from warmfs.cache._source import Cancelled, Priority, Source
from warmfs.cache._stream import Stream

# A reader is woken when its request ends. Meanwhile it checks this often whether its own block has
# arrived, and whether the request has stalled.
_POLL_SECONDS = 0.1


class Request:
    """The buffers are cache blocks, or a reader's own. Nothing writes to them once it has ended.

    It takes no lock. Every step may be repeated, so whoever finds a request that an interrupt has
    left half done can finish it.
    """

    __slots__ = (
        "_cancelled", "_ended", "_on_end", "_pid", "_thread", "_wakers", "error", "priority",
        "queued", "scheduled_as_waiting", "shared", "source", "started", "stopped", "stream",
        "target",
    )  # fmt: skip

    def __init__(
        self,
        source: Source,
        buffers: Sequence[tuple[int, memoryview]],
        priority: Priority,
        stream: Stream | None,
        on_end: Callable[["Request"], object] | None = None,
    ) -> None:
        """`on_end` is called before any reader wakes, and perhaps more than once."""
        self.source = source
        self.target = Target(buffers)
        self.priority = priority
        self.stream = stream
        self.shared = False
        """Another reader has waited for it, so the end of its stream no longer cancels it."""
        self.error: BaseException | None = None
        self.queued = self.scheduled_as_waiting = self.started = self.stopped = False
        self._cancelled = False
        self._on_end = on_end
        self._ended = Latch()
        self._wakers: list[Callable[[], object]] = []
        self._pid = os.getpid()
        self._thread = 0

    @property
    def wanted(self) -> bool:
        # Once false it stays false, since the source may already have stopped.
        if self.stream is not None and self.stream.ended and not self.shared:
            self._cancelled = True
        return not self._cancelled

    @property
    def ended(self) -> bool:
        return self._ended.is_set

    @property
    def orphaned(self) -> bool:
        """Whether no thread is going to bring it any further."""
        return self.stopped or self._pid != os.getpid() or (self.started and sys.is_finalizing())

    @property
    def error_may_be_foreign(self) -> bool:
        """Whether the main thread ran it, and the caller is another thread.

        The error may then be a Ctrl-C or a signal handler's, which is for the main thread alone.
        """
        return self._thread == threading.main_thread().ident != threading.get_ident()

    def schedule(self, priority: Priority) -> None:
        """Queue it. If it is queued again at a better priority, the first job to start runs it."""
        if self.stream is not None:
            self.stream.on_close.add(self._stream_closed)
        self.source.schedule(self._run, priority)
        self.queued = True
        self.scheduled_as_waiting |= priority is Priority.WAITING

    def progressed(self) -> None:
        # A hedge may complete it while the first attempt is still stuck.
        if self.target.filled == self.target.stop:
            self.end()

    def on_cancel(self, wake: Callable[[], object]) -> None:
        self._wakers.append(wake)

    def wait(self, offset: int, idle_timeout: float) -> float:
        """Wait until the target has reached `offset` or the request has ended.

        Returns the seconds since it last made progress, and gives up when those reach
        `idle_timeout`.
        """
        if self.target.filled >= offset:
            return 0.0
        if self.priority is Priority.PREFETCH:
            return self._poll(offset, idle_timeout)
        return waiting(self.source.counters, Wait.READ, self._poll, offset, idle_timeout)

    def _poll(self, offset: int, idle_timeout: float) -> float:
        target, idle = self.target, 0.0
        reached = target.filled
        # Time is counted in polls, so that it stands still while the process is suspended.
        while not self._ended.wait(_POLL_SECONDS) and target.filled < offset:
            idle = idle + _POLL_SECONDS if target.filled == reached else 0.0
            reached = target.filled
            if self.orphaned:
                self.cancel()
            elif idle >= idle_timeout:
                break
        return idle

    def cancel(self) -> None:
        """End it now, from any thread."""
        self._cancelled = True
        self.end()
        self._wake_source()

    def abandon(self) -> None:
        """As `cancel`, without calling `on_end`. Its owner calls this while it holds its lock."""
        self._on_end = None
        self.cancel()

    def end(self, error: BaseException | None = None) -> None:
        target = self.target
        target.close()
        if self.error is None and not self._ended.is_set and target.filled < target.stop:
            self.error = error or self._early_end_error()
        if on_end := self._on_end:
            on_end(self)
        if self.stream is not None:
            self.stream.on_close.discard(self._stream_closed)
        self._on_end = None  # It refers to the blocks, which would keep their memory from reuse.
        self._ended.set()

    def _early_end_error(self) -> Exception:
        if self.wanted and self.priority is Priority.WAITING:
            return OSError(f"the read of {self.source.file!r} ended before its range did")
        return Cancelled()

    def _run(self) -> None:
        if self.started:
            return
        self.started, self._thread = True, threading.get_ident()
        failure: BaseException | None = None
        try:
            if self.wanted:
                self.source.fetch(self, self.priority)
        except BaseException as error:
            failure = error
            raise  # This may be the reader's own thread, and the error its Ctrl-C.
        finally:
            self.stopped = True
            self.end(failure)
            self._wakers.clear()
            del failure  # Its traceback holds this frame.

    def _stream_closed(self) -> None:
        if not self.wanted:
            self._wake_source()

    def _wake_source(self) -> None:
        for wake in list(self._wakers) if self._pid == os.getpid() else ():
            wake()
