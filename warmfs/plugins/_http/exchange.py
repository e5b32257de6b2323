"""One request and its reply, run in short steps on the calling thread.

Python runs between two steps, so signal handlers get their turn. That is also when this module
checks the idle timeout, and whether the read is still wanted.
"""

import fcntl
import termios
import time
from collections.abc import Callable

from warmfs._util.checksums import Bytes
from warmfs._util.target import Target
from warmfs.plugins._backend import Sink
from warmfs.plugins._direct import DirectSink
from warmfs.plugins._http.connection import Connection
from warmfs.plugins._http.liveness import LivenessProbe
from warmfs.plugins._http.reply import Response, parse_head
from warmfs.plugins._retry import extend_deadline

_STEP_SECONDS = 0.1
# A step that takes longer has been held up by this process: it was suspended, or short of CPU.
_LONGEST_STEP_SECONDS = 0.5
# A body up to this size arrives in the same step as its headers. Beside a busy thread, each step
# costs up to 5 ms to get the GIL back.
_BATCH_SIZE = 256 * 1024
# A dead store's socket still takes bytes for a moment. So an upload counts as progress only if it
# has kept moving for this long.
_SHORTEST_PROGRESS_SECONDS = 1.0


class UnwantedError(Exception):
    """Ends an exchange whose reader has gone."""


class TransferError(Exception):
    """The connection failed. `code` is libcurl's, or 0 if the store was silent for too long."""

    def __init__(self, message: str, code: int, connection: Connection) -> None:
        super().__init__(message)
        self.code = code
        self.sent = connection.sent
        self.proxy_status = connection.proxy_status


class Exchange:
    """Call `begin`, and then read the body with `next_chunk` or `fill`.

    Each of them raises `TransferError`, or `UnwantedError` once `sink` is no longer wanted.
    """

    __slots__ = (
        "_alive_at",
        "_clock",
        "_connection",
        "_heard_at",
        "_idle_timeout",
        "_position",
        "_probe",
        "_sink",
        "_stepped_at",
        "_uploads",
        "status",
    )

    def __init__(
        self,
        connection: Connection,
        idle_timeout: float,
        sink: Sink | None,
        probe: LivenessProbe | None,
    ) -> None:
        self._connection = connection
        self._idle_timeout = idle_timeout
        self._sink = sink
        self._probe = probe
        self._stepped_at = time.monotonic()
        self._clock = 0.0
        """Seconds since the start, without those for which this process was held up."""
        self._heard_at = self._alive_at = 0.0
        """By `_clock`, when a byte last travelled, and when a byte or a probe last showed life."""
        self._position = (0, b"")
        self._uploads = False
        self.status = 0

    def begin(
        self, method: str, url: bytes, headers: bytes, body: tuple[Bytes, ...] | None
    ) -> Response:
        """Send the request, and return the reply without its body, once that starts or ends."""
        connection = self._connection
        self._uploads = body is not None
        connection.start(method, url, headers, body, self._idle_timeout)
        connection.advance(_BATCH_SIZE, _STEP_SECONDS)
        while not connection.held and not self._has_ended():
            connection.advance(_BATCH_SIZE, _STEP_SECONDS)
        head = parse_head(connection.head)
        self.status = head.status
        return head

    def watch(self, sink: Sink | None) -> None:
        """From now on, end the exchange when this sink is no longer wanted. With None, never."""
        self._sink = sink

    def next_chunk(self) -> bytes:
        """The next bytes of the body, or none at its end."""
        connection = self._connection
        while not connection.held:
            if self._has_ended():
                return b""
            connection.advance(_BATCH_SIZE, _STEP_SECONDS)
        return connection.take()

    def fill(self, sink: DirectSink, target: Target, offset: int) -> None:
        """Put all of the body into `target`, from the file offset `offset` on."""
        connection = self._connection
        while True:
            if count := connection.receive(target, offset, _STEP_SECONDS):
                offset += count
                sink.received(count)
            if target.closed:
                raise UnwantedError
            if self._has_ended():
                return

    def extend_deadline_by_progress(self) -> None:
        """After an upload attempt, extend the deadline by the time in which it made progress."""
        if self._alive_at >= _SHORTEST_PROGRESS_SECONDS:
            extend_deadline(self._alive_at)

    def _has_ended(self) -> bool:
        """Return whether the reply is complete.

        Raise if it has failed, timed out or is unwanted.
        """
        connection = self._connection
        if connection.done and not connection.code and self.status < 300:
            return True
        self._keep_time()
        if connection.done:
            if connection.code:
                raise TransferError(connection.error, connection.code, connection)
            return True
        if self._sink is not None and not self._sink.wanted:
            raise UnwantedError
        if self._probe is not None and connection.sent:
            self._ask(self._probe)
        if self._clock - self._alive_at >= self._idle_timeout:
            raise TransferError(f"the store was silent for {self._idle_timeout:g} s", 0, connection)
        return False

    def _keep_time(self) -> None:
        connection, now = self._connection, time.monotonic()
        elapsed, self._stepped_at = now - self._stepped_at, now
        self._clock += min(elapsed, _LONGEST_STEP_SECONDS)
        if elapsed > _LONGEST_STEP_SECONDS:
            extend_deadline(elapsed - _LONGEST_STEP_SECONDS)
        # The kernel holds megabytes of an upload, which can drain long after the last write.
        position = connection.travelled, _unsent(connection.socket) if self._uploads else b""
        # The body of an error is no progress: it could go on for ever.
        if position != self._position and connection.sent and self.status < 300:
            self._position = position
            self._heard_at = self._alive_at = self._clock

    def _ask(self, probe: LivenessProbe) -> None:
        is_alive = probe.confirms_alive(self._heard_at, self._clock)
        # The wait for the probe is the store's delay and not this process's, so it counts as idle
        # time even if it was longer than a step.
        now = time.monotonic()
        self._clock += min(now - self._stepped_at, self._idle_timeout / 2)
        self._stepped_at = now
        if is_alive:
            self._alive_at = self._clock


def _unsent(socket: int) -> bytes:
    """How many bytes the peer has yet to acknowledge, as a C int. Only Linux tells."""
    try:
        return fcntl.ioctl(socket, termios.TIOCOUTQ, bytes(4))
    except (OSError, ValueError):
        return b""


Consumer = Callable[[Exchange, Response], Response | None]
"""Is given an exchange that has begun and its headers, and reads the body."""
