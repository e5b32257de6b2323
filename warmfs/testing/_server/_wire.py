"""HTTP/1.1 over sockets, a thread to a connection, at the pace of the link.

http.server parses headers with the email package, which costs more than the rest of a small
request, and the server has to share its cores with the client that is being timed.
"""

import itertools
import socket
import ssl
import struct
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import suppress

from warmfs._util.fork import reset_after_fork
from warmfs.testing._server._content import allocate
from warmfs.testing._server._faults import Fault
from warmfs.testing._server._link import MAX_CHUNK, Link, RateLimiter
from warmfs.testing._server._messages import Reply, Request
from warmfs.testing._server._service import Service

_BACKLOG = 4096
_MAX_HEAD = 64 * 1024
_MAX_BODY = 5 << 30
# A body up to this size goes out with its headers, in one write after one sleep.
_SMALL_BODY = 128 * 1024


def listen(port: int) -> socket.socket:
    return socket.create_server(("127.0.0.1", port), backlog=_BACKLOG)


class Listener:
    """Serves the connections of a listening socket until closed."""

    def __init__(
        self, sock: socket.socket, service: Service, link: Link | None, tls: ssl.SSLContext | None
    ) -> None:
        self.service = service
        self.latency = link.latency if link else 0.0
        self.down = RateLimiter(link) if link else None
        self.up = RateLimiter(link) if link else None
        self._socket = sock
        self._tls = tls
        self._open: set[socket.socket] = set()
        self._threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        self._acceptor = threading.Thread(target=self._accept, name="gcs-server", daemon=True)
        self._acceptor.start()
        self._serving = True
        reset_after_fork(self)

    def close(self) -> None:
        if not self._serving:
            return
        self._serving = False
        self.service.closing.set()
        # Only Linux wakes `accept` when its socket is shut down.
        with suppress(OSError):
            socket.create_connection(self._socket.getsockname(), timeout=1).close()
        self._acceptor.join()
        self._socket.close()
        for sock in self._open.copy():
            with suppress(OSError):
                socket.socket.shutdown(sock, socket.SHUT_RDWR)
        deadline = time.monotonic() + 1  # A fault's callback may never return.
        for thread in list(self._threads):
            thread.join(max(deadline - time.monotonic(), 0))

    def _accept(self) -> None:
        numbers = itertools.count(1)
        while not self.service.closing.is_set():
            try:
                sock, _ = self._socket.accept()
                sock.settimeout(None)
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                if self._tls:
                    sock = self._tls.wrap_socket(
                        sock, server_side=True, do_handshake_on_connect=False
                    )
            except OSError:
                self.service.closing.wait(0.01)  # Out of descriptors, perhaps: do not spin.
                continue
            thread = threading.Thread(
                target=self._serve, args=(sock, next(numbers)), name="gcs-server", daemon=True
            )
            self._open.add(sock)
            self._threads.add(thread)
            thread.start()

    def _serve(self, sock: socket.socket, number: int) -> None:
        try:
            with suppress(OSError, EOFError):  # Clients hang up whenever they like.
                _Connection(self, sock, number).run()
        finally:
            self._open.discard(sock)
            sock.close()

    def _after_fork(self) -> None:
        # A child's copy of a socket would keep the connection open after the server cut it.
        self._serving = False
        for sock in (self._socket, *self._open):
            sock.close()


class _Connection:
    def __init__(self, listener: Listener, sock: socket.socket, number: int) -> None:
        self._listener = listener
        self._socket = sock
        self._number = number
        self._unread = b""
        self._due = 0.0  # When the link has carried everything so far.

    def run(self) -> None:
        if isinstance(self._socket, ssl.SSLSocket):
            self._socket.do_handshake()
        while True:
            try:
                request = Request.parse(self._read_until(b"\r\n\r\n").decode(), self._number)
                self._due = time.monotonic()
                body = self._read_body(request)
            except ValueError:
                self._socket.sendall(Reply(400, {"Connection": "close"}).head())
                return
            # Serving takes place within the latency, not after it.
            self._due = (time.monotonic() if body else self._due) + self._listener.latency
            reply, fault = self._listener.service.serve(request, body)
            del body
            if reply is None:
                self._wait()
                self._socket.setsockopt(
                    socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)
                )
                return
            if (
                not self._send(request, reply, fault)
                or request.headers.get("connection") == "close"
            ):
                return
            del reply  # An idle connection must not keep a deleted object in memory.

    def _wait(self, limiter: RateLimiter | None = None, size: int = 0) -> None:
        """Sleep until the link has carried everything so far, and `size` more bytes."""
        now = time.monotonic()
        if limiter:
            self._due = limiter.reserve(size, self._due, now)
        if self._due > now:
            time.sleep(self._due - now)

    def _read_until(self, end: bytes) -> bytes:
        while (index := self._unread.find(end)) < 0:
            if len(self._unread) > _MAX_HEAD:
                raise ValueError("the headers are too long")
            received = self._socket.recv(_MAX_HEAD)
            if not received:
                raise EOFError
            self._unread += received
        found, self._unread = self._unread[:index], self._unread[index + len(end) :]
        return found

    def _read_body(self, request: Request) -> memoryview:
        headers = request.headers
        if headers.get("expect", "").lower() == "100-continue":
            self._due += self._listener.latency
            self._wait()
            self._socket.sendall(b"HTTP/1.1 100 Continue\r\n\r\n")
        if headers.get("transfer-encoding") != "chunked":
            return self._read(int(headers.get("content-length", 0)))
        body = bytearray()
        while size := int(self._read_until(b"\r\n").partition(b";")[0], 16):
            body += self._read(size)
            self._read_until(b"\r\n")
        while self._read_until(b"\r\n"):  # Trailers.
            pass
        return memoryview(body)

    def _read(self, size: int) -> memoryview:
        if not 0 <= size <= _MAX_BODY:
            raise ValueError("the body's length is out of range")
        view = allocate(size)
        filled = min(size, len(self._unread))
        view[:filled], self._unread = self._unread[:filled], self._unread[filled:]
        limiter = self._listener.up
        step = limiter.chunk_size if limiter else MAX_CHUNK
        for start in range(0, size, step):
            stop = min(start + step, size)
            self._wait(limiter, stop - start)
            while filled < stop:
                count = self._socket.recv_into(view[filled:stop])
                if not count:
                    raise EOFError
                filled += count
        return view

    def _send(self, request: Request, reply: Reply, fault: Fault) -> bool:
        """False if the body was cut."""
        head = reply.head()
        body = () if request.method == "HEAD" else reply.body
        size = sum(map(len, body))
        before, after = b"", b""
        if reply.chunked and request.method != "HEAD":
            before, after = (b"%x\r\n" % size, b"\r\n0\r\n\r\n") if size else (b"", b"0\r\n\r\n")
        limiter = self._listener.down
        step = limiter.chunk_size if limiter else MAX_CHUNK
        if size <= min(step, _SMALL_BODY) and fault.cut_after is fault.hang_after is None:
            self._wait(limiter, size)
            self._write(request, b"".join([head, before, *body, after]), size)
            return True

        self._wait()
        self._socket.sendall(head + before)
        stop = size if fault.cut_after is None else min(fault.cut_after, size)
        pause = stop if fault.hang_after is None else min(fault.hang_after, stop)
        for chunk in _chunks(body, 0, pause, step):
            self._wait(limiter, len(chunk))
            self._write(request, chunk, len(chunk))
        if fault.hang_after is not None and pause < size:
            self._listener.service.hang(fault)
            if self._listener.service.closing.is_set():
                return False
        for chunk in _chunks(body, pause, stop, step):
            self._wait(limiter, len(chunk))
            self._write(request, chunk, len(chunk))
        if stop == size and after:
            self._socket.sendall(after)
        return stop == size

    def _write(self, request: Request, data: bytes | memoryview, counted: int) -> None:
        # Counted before sending, so that a client never has bytes that the log lacks.
        request.bytes_sent += counted
        try:
            self._socket.sendall(data)
        except OSError:
            request.bytes_sent -= counted
            raise


def _chunks(
    body: Sequence[bytes | memoryview], start: int, stop: int, step: int
) -> Iterator[memoryview]:
    """The bytes from `start` to `stop`, at most `step` at a time."""
    for part in body:
        wanted = memoryview(part)[max(start, 0) : max(stop, 0)]
        for offset in range(0, len(wanted), step):
            yield wanted[offset : offset + step]
        start, stop = start - len(part), stop - len(part)
