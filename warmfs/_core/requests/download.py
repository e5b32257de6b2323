"""One range of one version, brought in whatever the network does: resumed, retried and hedged."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from warmfs._core.requests.limiter import SLOW_SECONDS
from warmfs._core.requests.scheduler import Link
from warmfs._stats import Counters
from warmfs._util.checksums import Bytes
from warmfs._util.memory import Loan
from warmfs.cache._source import Cancelled, Receiver
from warmfs.errors import TransientError, changed
from warmfs.plugins import Backend, Capability, FileStat, ReadRequest

_log = logging.getLogger("warmfs.retry")

_MAX_HEDGES = 3


class Download:
    """Any number of attempts feed one receiver, which gets each byte once and in order.

    Without a `receiver`, the first attempt to be answered settles the version, and `on_stat`
    supplies the receiver. After `run` has ended, the receiver is never called again.
    """

    def __init__(
        self,
        backend: Backend,
        link: Link,
        counters: Counters,
        request: ReadRequest,
        receiver: Receiver | None = None,
        on_stat: Callable[[FileStat], Receiver] | None = None,
    ) -> None:
        self._backend, self._link, self.counters = backend, link, counters
        self._request, self._on_stat = request, on_stat
        self.lock = threading.Lock()  # Guards the five fields below, and calls to the receiver.
        self.receiver = receiver
        self.version = request.version
        self.position, self.stop = request.start, request.stop
        self.closed = False
        self._attempts: list[_Attempt] = []
        self._hedges = 0
        # Only silence counts against the deadline, so that a slow link still finishes.
        self._progress = (self.position, time.monotonic())

    @property
    def wanted(self) -> bool:
        unfinished = self.receiver is None or (self.position < self.stop and self.receiver.wanted)
        return unfinished and not self.closed

    @property
    def overdue(self) -> bool:
        position, since = self._progress
        return position == self.position and time.monotonic() - since > self._backend.retry.deadline

    def run(self) -> None:
        """Return once the range is delivered or no longer wanted."""
        if Capability.LOCAL not in self._backend.capabilities:
            self._link.watch(self)
        try:
            while self.wanted:
                self._backend.retry.call(self._advance)
        except Exception:
            if self.receiver is None or self.position < self.stop:  # Else a hedge has finished.
                raise
        finally:
            with self.lock:
                self.closed = True
            self._link.unwatch(self)

    def begin(self, stat: FileStat) -> None:
        with self.lock:
            if self.closed:
                raise Cancelled
            if self.receiver is None:
                assert self._on_stat
                self.version, self.stop = stat.version, min(self.stop, stat.size)
                self.receiver = self._on_stat(stat)
            elif stat.size < self.stop:
                raise changed(self._request.path)

    def inspect(self, now: float) -> None:
        if self._progress[0] != self.position:
            self._progress = (self.position, now)
        pacer, attempts = self._link.pacer, list(self._attempts)
        if not attempts:
            return  # Backing off after an error.
        if not all([attempt.is_stalled(now) for attempt in attempts]):  # noqa: C419 (each looks)
            if len(attempts) == 1 and now - attempts[0].began > SLOW_SECONDS:
                pacer.slow(now)
                self._link.adjust()
        elif self._hedges < _MAX_HEDGES and self.wanted and pacer.take_hedge():
            self._hedges += 1
            self.counters.hedges += 1
            _log.info("hedging a stalled read of %r", self._request.path)
            attempt = self._new_attempt(fresh=True)
            self._link.hedges.start(lambda: self._hedge(attempt))

    def _advance(self) -> None:
        """Make one attempt. Returning, rather than raising, restarts the backoff."""
        before = self.position
        if not self.wanted:
            return
        try:
            self._attempt(self._new_attempt(fresh=False))
        except TransientError as error:
            if self.position == before and self.wanted:
                raise
            self._backend.retry.on_retry(error)
        except Cancelled:
            self.closed |= self.receiver is not None and not self.receiver.wanted

    def _hedge(self, attempt: "_Attempt") -> None:
        with suppress(Exception):  # The first attempt is still there to report or to retry.
            self._attempt(attempt)

    def _new_attempt(self, fresh: bool) -> "_Attempt":
        path, revision = self._request.path, self._request.revision
        with self.lock:
            start = min(self.position, self.stop - 1)
            request = ReadRequest(path, start, self.stop, self.version, revision, fresh)
        attempt = _Attempt(self, request, self._link)
        self._attempts.append(attempt)
        return attempt

    def _attempt(self, attempt: "_Attempt") -> None:
        self.counters.requests += 1
        self._link.pacer.started()
        try:
            self._backend.read(attempt.request, attempt)
        finally:
            self._attempts.remove(attempt)
        if attempt.answered and attempt.position >= self.stop:
            size, began = attempt.position - attempt.request.start, attempt.began
            self._link.pacer.succeeded(attempt.answered - began, time.monotonic() - began, size)
            self._link.adjust()
        elif self.wanted:
            problem = "got no answer" if self.overdue else "ended early"
            raise TransientError(f"the read of {self._request.path!r} {problem}")


class _Attempt:
    """The sink of one request."""

    __slots__ = ("_download", "_link", "_seen", "answered", "began", "position", "request")

    def __init__(self, download: Download, request: ReadRequest, link: Link) -> None:
        self._download, self._link = download, link
        self.request = request
        self.position = request.start
        self.began = time.monotonic()
        self.answered = 0.0
        self._seen = (self.position, self.began)

    @property
    def wanted(self) -> bool:
        return self._download.wanted and not self._download.overdue

    def begin(self, stat: FileStat) -> None:
        self._download.begin(stat)
        if self.request.version is None and stat.version != self._download.version:
            raise Cancelled  # A rival attempt was answered first, with another version.
        self.answered = time.monotonic()

    def write(self, data: Bytes) -> None:
        download = self._download
        start = self.position
        stop = self.position = start + len(data)
        download.counters.bytes_fetched += stop - start
        with download.lock:
            receiver, position = download.receiver, download.position
            if (
                start == position
                and stop <= download.stop
                and self.answered
                and not download.closed
            ):
                pass
            elif not self.answered or stop > download.stop:
                raise OSError(f"the backend broke its contract reading {self.request.path!r}")
            elif download.closed or position >= download.stop:
                raise Cancelled
            elif stop > position:
                data = memoryview(data)[position - start :]
            else:
                return  # A rival is ahead.
            try:
                receiver.write(data)  # type: ignore[union-attr]
            except BaseException:
                download.closed = True  # How much it took is unknown, so nothing may follow.
                raise
            download.position = stop

    def lend(self) -> Loan | None:
        download = self._download
        with download.lock:
            leading = self.position == download.position and not download.closed
            lend = getattr(download.receiver, "lend", None)
            return lend() if lend and leading else None

    def is_stalled(self, now: float) -> bool:
        if self._seen[0] != self.position:
            self._seen = (self.position, now)
        received = self.position - self.request.start
        return self._link.pacer.is_stalled(now - self.began, now - self._seen[1], received)
