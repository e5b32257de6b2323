"""One kept libcurl connection, and one exchange over it."""

import ctypes
import os
import socket
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import pycurl

from warmfs._util.checksums import Bytes
from warmfs._util.memory import Loan
from warmfs.errors import TransientError
from warmfs.filesystems._http_batches import Batcher
from warmfs.filesystems._http_trust import Trust
from warmfs.filesystems._http_vigil import Vigil

# Bytes per system call, and per call into Python. At 100 MB/s a batch takes 5 ms to fill.
_LARGE_BUFFER, _LARGE_BATCH = 128 * 1024, 512 * 1024
_SMALL_BUFFER = 32 * 1024

# A stalled transfer is ended by shutting its socket down from outside, since libcurl's progress
# callback would take the GIL for every chunk. That needs inode numbers to recognise sockets by.
_CAN_CUT = sys.platform == "linux"

_CALLBACKS = (
    pycurl.READFUNCTION,
    pycurl.PREREQFUNCTION,
    pycurl.SOCKOPTFUNCTION,
    pycurl.XFERINFOFUNCTION,
)

Receiver = Callable[[Bytes], object]
"""Takes the next bytes of a body, which are valid only during the call."""

Lender = Callable[[], Loan | None]


class Route(NamedTuple):
    """Everything that decides whether a connection can be reused."""

    origin: str
    trust: Trust | None
    """None turns verification off."""
    proxy: str | None
    client_certificate: tuple[str, str | None] | None


class Exchange:
    """One request and its reply. `stop` may be called from any thread.

    `open_body` gets the header lines when the first byte of the body arrives, and returns what
    receives the body. An exception from either ends the transfer and is kept in `error`.
    """

    vigil: Vigil | None = None
    alive_at = 0.0
    """When a request with a body last got on, by `time.monotonic`."""

    def __init__(
        self,
        method: str,
        url: str,
        headers: list[bytes],
        body: Sequence[Bytes] | None,
        open_body: Callable[[list[bytes]], Receiver],
        patience: float,
        wanted: Callable[[], bool] | None = None,
        fresh: bool = False,
        lend: Lender | None = None,
    ) -> None:
        self.method = method
        self.url = url
        self.headers = headers
        self.body = body
        self.open_body = open_body
        self.patience = patience
        self.wanted = wanted
        self.fresh = fresh
        self.lend = lend
        self.lines: list[bytes] = []
        self.error: BaseException | None = None
        self.connection: Connection | None = None
        self.sent = False
        self.moved = False
        """Set whenever bytes travel, and cleared by whoever watches for silence."""
        self.quiet_since = time.monotonic()

    def stop(self, reason: BaseException) -> None:
        if self.error is None:
            self.error = reason
        if connection := self.connection:
            connection.cut()


class Connection:
    """A libcurl handle and the one connection that it keeps. One exchange uses it at a time."""

    def __init__(self, route: Route, large: bool) -> None:
        self.route = route
        self.large = large
        buffer_size = _LARGE_BUFFER if large else _SMALL_BUFFER
        self.idle_since = 0.0
        # Descriptor and inode of the latest sockets: libcurl may try several addresses at once.
        self._sockets: deque[tuple[int, int]] = deque(maxlen=8)
        self._curl = curl = pycurl.Curl()
        curl.setopt(pycurl.NOSIGNAL, 1)
        curl.setopt(pycurl.HTTP_VERSION, pycurl.CURL_HTTP_VERSION_1_1)
        curl.setopt(pycurl.PATH_AS_IS, 1)
        curl.setopt(pycurl.HTTP_CONTENT_DECODING, 0)
        curl.setopt(pycurl.MAXCONNECTS, 1)
        curl.setopt(pycurl.TCP_KEEPALIVE, 1)
        curl.setopt(pycurl.LOW_SPEED_LIMIT, 1)
        curl.setopt(pycurl.BUFFERSIZE, buffer_size)
        curl.setopt(pycurl.UPLOAD_BUFFERSIZE, 2 * buffer_size)
        curl.setopt(pycurl.USERAGENT, "warmfs")
        if route.proxy is not None:
            curl.setopt(pycurl.PROXY, route.proxy)
        if route.origin.startswith("https"):
            self._configure_tls()
        self._batcher = Batcher.create(curl, _LARGE_BATCH if large else _SMALL_BUFFER)

    def _configure_tls(self) -> None:
        curl, trust = self._curl, self.route.trust
        curl.unsetopt(pycurl.CAINFO)
        curl.unsetopt(pycurl.CAPATH)
        if trust is None:
            curl.setopt(pycurl.SSL_VERIFYPEER, 0)
            curl.setopt(pycurl.SSL_VERIFYHOST, 0)
        else:
            path = os.fsencode(trust.path)
            curl.setopt(pycurl.CAPATH if trust.is_directory else pycurl.CAINFO, path)
            curl.setopt(pycurl.PROXY_CAPATH if trust.is_directory else pycurl.PROXY_CAINFO, path)
        if self.route.client_certificate:
            certificate, key = self.route.client_certificate
            curl.setopt(pycurl.SSLCERT, os.fsencode(certificate))
            curl.setopt(pycurl.SSLKEY, os.fsencode(key or certificate))

    def perform(self, exchange: Exchange, on_connected: Callable[[], object]) -> None:
        """Run the exchange to its end, or raise `pycurl.error`.

        pycurl prints what a callback raises, so none of them may.
        """
        curl, batcher = self._curl, self._batcher
        receive: Receiver | None = None

        def deliver(chunk: Bytes) -> bool:
            nonlocal receive
            if exchange.error is None:
                try:
                    if receive is None:
                        if batcher:
                            exchange.lines = [batcher.head()]
                        receive = exchange.open_body(exchange.lines)
                    receive(chunk)
                    exchange.moved = True
                    return True
                except BaseException as error:
                    exchange.error = exchange.error or error
            return False

        def borrow() -> Loan | None:
            try:
                return exchange.lend() if exchange.lend else None
            except BaseException as error:
                exchange.error = exchange.error or error
                return None

        def before_request(*addresses: object) -> int:
            on_connected()
            # libcurl quietly resends on a new connection if a kept one dies without a reply.
            # The first may have taken effect, which the caller has to know.
            repeat = exchange.sent and exchange.method not in ("GET", "HEAD")
            exchange.sent = exchange.moved = True
            return pycurl.PREREQFUNC_ABORT if repeat or exchange.error else pycurl.PREREQFUNC_OK

        def on_socket(descriptor: int, purpose: int) -> int:
            os.set_inheritable(descriptor, False)
            self._sockets.append((descriptor, os.fstat(descriptor).st_ino))
            return 1 if exchange.error else 0

        curl.setopt(pycurl.URL, exchange.url)
        curl.setopt(pycurl.HTTPHEADER, exchange.headers)
        curl.setopt(pycurl.FRESH_CONNECT, int(exchange.fresh))
        curl.setopt(pycurl.HTTPGET, 1)
        curl.setopt(pycurl.CUSTOMREQUEST, exchange.method)
        curl.setopt(pycurl.CONNECTTIMEOUT_MS, max(1, int(exchange.patience * 1000)))
        curl.setopt(pycurl.LOW_SPEED_TIME, int(exchange.patience) + 2)
        curl.setopt(pycurl.PREREQFUNCTION, before_request)
        curl.setopt(pycurl.SOCKOPTFUNCTION, on_socket)
        if exchange.method == "HEAD":
            curl.setopt(pycurl.NOBODY, 1)
        elif exchange.body is not None:
            curl.setopt(pycurl.UPLOAD, 1)
            curl.setopt(pycurl.INFILESIZE_LARGE, sum(map(len, exchange.body)))
            curl.setopt(pycurl.READFUNCTION, _sender(exchange, iter(exchange.body)))
            if exchange.vigil:
                curl.setopt(pycurl.LOW_SPEED_TIME, 0)  # Whitespace is slower than any limit.
                curl.setopt(pycurl.NOPROGRESS, 0)
                curl.setopt(pycurl.XFERINFOFUNCTION, _keeper(exchange, exchange.vigil))
        if not _CAN_CUT and not exchange.vigil:
            curl.setopt(pycurl.NOPROGRESS, 0)
            curl.setopt(pycurl.XFERINFOFUNCTION, lambda *progress: 1 if exchange.error else 0)
        if batcher:
            batcher.start(deliver, borrow)
        else:
            curl.setopt(pycurl.HEADERFUNCTION, exchange.lines.append)
            curl.setopt(pycurl.WRITEFUNCTION, lambda chunk: None if deliver(chunk) else 0)
        try:
            curl.perform()
        finally:
            # A kept handle must not keep the sink or the body alive.
            if batcher:
                batcher.finish()
                exchange.lines = [batcher.head()]
            else:
                curl.unsetopt(pycurl.WRITEFUNCTION)
            for option in _CALLBACKS:
                curl.unsetopt(option)
            if exchange.vigil:
                curl.setopt(pycurl.NOPROGRESS, 1)

    def flush(self) -> None:
        """Deliver the bytes that wait for a batch to fill. Any thread may call this."""
        if self._batcher:
            self._batcher.flush()

    def cut(self) -> None:
        """Make a transfer that another thread is waiting in fail now."""
        for descriptor, inode in self._live_sockets():
            # libcurl may close the descriptor at any moment, and the number be reused. A
            # duplicate cannot change between the check and the shutdown.
            with suppress(OSError):
                duplicate = os.dup(descriptor)
                if os.fstat(duplicate).st_ino != inode:
                    os.close(duplicate)
                    continue
                with socket.socket(fileno=duplicate) as held:
                    held.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._curl.close()
        if self._batcher:
            self._batcher.close()

    def disown(self) -> None:
        """Let go of a parent's connection, in a forked child, without a word to the server."""
        # Freeing the handle would send a TLS goodbye in the parent's name, so it is leaked.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        for descriptor, _ in self._live_sockets():
            os.close(descriptor)

    def _live_sockets(self) -> Iterator[tuple[int, int]]:
        for descriptor, inode in list(self._sockets) if _CAN_CUT else ():
            with suppress(OSError):
                if os.fstat(descriptor).st_ino == inode:
                    yield descriptor, inode


def _sender(exchange: Exchange, pieces: Iterator[Bytes]) -> Callable[[int], memoryview | int]:
    rest = memoryview(b"")

    def read(size: int) -> memoryview | int:
        nonlocal rest
        if exchange.error:
            return pycurl.READFUNC_ABORT
        if not rest:
            rest = memoryview(next(filter(None, pieces), b""))
        chunk, rest = rest[:size], rest[size:]
        exchange.moved, exchange.alive_at = True, time.monotonic()
        return chunk

    return read


def _keeper(exchange: Exchange, vigil: Vigil) -> Callable[[int, int, int, int], int]:
    """libcurl calls this at least once a second, also at exit, when no thread may be watching."""

    def progress(to_receive: int, received: int, to_send: int, sent: int) -> int:
        try:
            if exchange.sent and exchange.error is None:
                if vigil.shows_life(received + sent):
                    exchange.moved, exchange.alive_at = True, time.monotonic()
                elif time.monotonic() - exchange.alive_at >= exchange.patience:
                    raise TransientError(f"the store was silent for {exchange.patience:g} s")
        except BaseException as error:
            exchange.error = exchange.error or error
        return 1 if exchange.error else 0

    return progress
