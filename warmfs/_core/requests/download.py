"""Downloads one range of one version, and resumes, retries and hedges as the network requires."""

import logging
import os
import threading
import time
from collections.abc import Callable
from functools import partial

from warmfs._core.requests.limiter import MIN_SAMPLE_BYTES, SLOW_SECONDS, Sample
from warmfs._core.requests.scheduler import run_quietly
from warmfs._core.store import Store
from warmfs._util.checksums import Bytes
from warmfs._util.target import Target
from warmfs.cache._source import Cancelled, Receiver
from warmfs.errors import TransientError, changed
from warmfs.plugins import FileStat, ReadRequest

_log = logging.getLogger("warmfs.retry")

_MAX_HEDGES = 3


class Download:
    """Any number of attempts fill one receiver's target, which takes each byte once.

    This is where every reply's version is compared with the pinned one, so that a backend which
    ignores `request.version` cannot splice two versions together.
    """

    __slots__ = (
        "_attempts", "_closed", "_hedges", "_idle", "_lock", "_on_stat", "_seen", "receiver",
        "request", "stat", "store", "version",
    )  # fmt: skip

    def __init__(
        self,
        store: Store,
        request: ReadRequest,
        receiver: Receiver | None = None,
        on_stat: Callable[[FileStat], Receiver | None] | None = None,
    ) -> None:
        """Without a `receiver`, the first attempt to be answered settles the version.

        `on_stat` then supplies the receiver, or None if no bytes are wanted.
        """
        self.store, self.request, self.receiver, self._on_stat = store, request, receiver, on_stat
        self.version = request.version
        self.stat: FileStat | None = None
        """What the latest reply said of the file."""
        self._lock = threading.Lock()  # Keeps two attempts from both calling `on_stat`.
        self._closed = False
        self._attempts: list[_Attempt] = []
        self._hedges = 0
        self._seen, self._idle = request.start, 0.0

    @property
    def position(self) -> int:
        return self.receiver.target.filled if self.receiver else self.request.start

    @property
    def wanted(self) -> bool:
        if self._closed or (receiver := self.receiver) is None:
            return not self._closed
        target = receiver.target
        return target.filled < target.stop and not target.closed and receiver.wanted

    @property
    def overdue(self) -> bool:
        """Cancellable backends keep to the deadline themselves. Others are told to give up."""
        return self._idle > self.store.backend.retry.deadline and not self.store.cancellable

    def run(self) -> None:
        """Return once the range is delivered or no longer wanted."""
        store = self.store
        try:
            if not store.local:
                store.scheduler.watch(self)
            if self.receiver:
                self.receiver.on_cancel(self.wake)
            while self.wanted:
                store.backend.retry.call(self._advance)
        except OSError:
            if not self._hedges or self.wanted:  # Otherwise a hedge has finished the work.
                raise
        finally:
            self._closed = True
            store.scheduler.watched.discard(self)
            if self._hedges:
                with self._lock:  # A hedge may be inside `on_stat`.
                    self.wake()
            self._on_stat = None

    def wake(self) -> None:
        """Make the attempts notice at once that they are no longer wanted."""
        for attempt in list(self._attempts):
            if wake := attempt.wake:
                wake()

    def begin(self, stat: FileStat, pinned: bool) -> Receiver:
        """An attempt has been answered. Raises unless its bytes are the ones wanted."""
        with self._lock:
            if self._closed:
                raise Cancelled
            if self.receiver is None:
                assert self._on_stat
                self.version, self.stat = stat.version, stat
                self.receiver = self._on_stat(stat)
                self._closed |= self.receiver is None
                if self.receiver is None:
                    raise Cancelled
                self.receiver.on_cancel(self.wake)
                return self.receiver
        if not pinned and stat.version != self.version:
            raise Cancelled  # Another attempt was answered first, with another version.
        # A backend that makes the store check the version may leave it out of the reply.
        if stat.version not in (self.version, "") or stat.size < self.receiver.target.stop:
            raise changed(self.request.path)
        self.stat = stat
        return self.receiver

    def inspect(self, step: float) -> None:
        """Called by the scheduler's watchdog. Hedges a stalled request, and reports a slow one."""
        position, scheduler = self.position, self.store.scheduler
        self._seen, self._idle = position, self._idle + step if position == self._seen else 0.0
        attempts = list(self._attempts)  # There is none while it backs off after an error.
        stalled = [attempt.inspect(step) for attempt in attempts]
        if stalled == [False] and attempts[0].elapsed > SLOW_SECONDS:
            scheduler.limiter.slow(time.monotonic())
            scheduler.follow_limit()
        elif stalled and all(stalled) and self._hedges < _MAX_HEDGES and self.wanted:
            self._hedge()

    def _hedge(self) -> None:
        if self.store.scheduler.hedging.take_hedge():
            self._hedges += 1
            self.store.counters.hedges += 1
            _log.info("hedging a stalled read of %r", self.request.path)
            attempt = partial(self._attempt, self._new_attempt(fresh=True))
            # The first attempt is still there to report an error, or to retry.
            self.store.scheduler.hedges.start(partial(run_quietly, attempt))

    def _advance(self) -> None:
        """Make one attempt. Returning, rather than raising, restarts the backoff."""
        before = self.position
        try:
            if self.wanted:
                self._attempt(self._new_attempt(fresh=False))
        except TransientError as error:
            if self.position == before and self.wanted:
                raise
            self.store.backend.retry.on_retry(error)
        except Cancelled:
            return

    def _new_attempt(self, fresh: bool) -> "_Attempt":
        request, receiver = self.request, self.receiver
        if receiver or fresh:
            stop = receiver.target.stop if receiver else request.stop
            start, version = min(self.position, stop - 1), self.version if receiver else None
            request = ReadRequest(request.path, start, stop, version, request.revision, fresh)
        attempt = _Attempt(self, request)
        self._attempts.append(attempt)
        return attempt

    def _attempt(self, attempt: "_Attempt") -> None:
        store, request = self.store, attempt.request
        scheduler = store.scheduler
        store.counters.requests += 1
        scheduler.hedging.started()
        began = time.monotonic()
        cpu = time.process_time() if request.version and _is_large(request) else None
        try:
            store.backend.read(request, attempt)
        finally:
            self._attempts.remove(attempt)
        if attempt.receiver and attempt.position >= attempt.receiver.target.stop:
            now, size = time.monotonic(), attempt.position - request.start
            scheduler.hedging.succeeded(attempt.answered - began, now - began, size)
            scheduler.limiter.succeeded(now - began)
            if cpu is not None and now > began:
                share = (time.process_time() - cpu) / (now - began) / _cores()
                scheduler.limiter.measured(Sample(size, began, now, len(scheduler.watched), share))
            scheduler.follow_limit()
            if self._hedges:
                self.wake()
        elif self.wanted:
            problem = "got no answer" if self.overdue else "ended early"
            raise TransientError(f"the read of {request.path!r} {problem}")


def _is_large(request: ReadRequest) -> bool:
    return request.stop - request.start >= MIN_SAMPLE_BYTES


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class _Attempt:
    """The sink of one request to the backend. A `Transport` uses it as a `DirectSink`."""

    __slots__ = (
        "_download", "_idle", "_seen", "_stop", "answered", "elapsed", "position", "receiver",
        "request", "target", "wake",
    )  # fmt: skip

    def __init__(self, download: Download, request: ReadRequest) -> None:
        self._download, self.request = download, request
        self.position = self._seen = self._stop = request.start
        self.answered = self.elapsed = self._idle = 0.0
        self.receiver: Receiver | None = None
        self.target: Target | None = None
        self.wake: Callable[[], object] | None = None

    @property
    def wanted(self) -> bool:
        return self._download.wanted and not self._download.overdue

    def begin(self, stat: FileStat) -> None:
        self.receiver = self._download.begin(stat, self.request.version is not None)
        self.answered, self._stop = time.monotonic(), min(self.request.stop, stat.size)
        # An opening request may bring more than the cache had room for.
        if self.receiver.target.stop >= self._stop:
            self.target = self.receiver.target

    def write(self, data: Bytes) -> None:
        view = memoryview(data)
        if not view.nbytes:
            return
        if self.receiver is None or self.position + view.nbytes > self._stop:
            raise OSError(f"the backend broke its contract reading {self.request.path!r}")
        if not self._download.wanted:
            raise Cancelled
        # Counted first, since a reader may take the bytes and return as soon as they have landed.
        self._download.store.counters.bytes_fetched += view.nbytes
        target = self.receiver.target
        target.write(self.position, view.cast("B")[: target.stop - self.position])
        self.position += view.nbytes
        self.receiver.progressed()

    def received(self, count: int) -> None:
        assert self.receiver
        self.position += count
        self._download.store.counters.bytes_fetched += count
        self.receiver.progressed()

    def on_cancel(self, wake: Callable[[], object] | None) -> None:
        self.wake = wake

    def inspect(self, step: float) -> bool:
        """Whether it has stalled."""
        self.elapsed += step
        self._idle = self._idle + step if self.position == self._seen else 0.0
        self._seen = self.position
        received = self.position - self.request.start
        return self._download.store.scheduler.hedging.is_stalled(self.elapsed, self._idle, received)
