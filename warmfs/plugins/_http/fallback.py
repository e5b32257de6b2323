"""`Connection` on pycurl's callbacks, for when the C extension is not there.

It is correct but slower: every callback takes the GIL, once for each 16 KiB of a body.

A signal handler runs in the first Python code that its thread reaches, and pycurl prints and drops
an `Exception` that a callback raises. So the frequent callbacks are built-in methods or generators,
which have no bytecode outside a `try`.
"""

import os
import select
import threading
import time
from collections.abc import Generator
from contextlib import suppress

import pycurl

from warmfs._util.checksums import Bytes
from warmfs._util.fork import reset_after_fork
from warmfs._util.target import Target

Option = tuple[int, int | bytes | None]

# pycurl cannot end another thread's wait, so `wake` sets a flag that is read this often.
_SLICE_SECONDS = 0.02
_LONGEST_GATE_WAIT_SECONDS = 1.0
_MAX_HEAD = 256 * 1024

_POLL_EVENTS = {
    pycurl.POLL_IN: select.POLLIN,
    pycurl.POLL_OUT: select.POLLOUT,
    pycurl.POLL_INOUT: select.POLLIN | select.POLLOUT,
}


class _Gate:
    """Keeps threads out of libcurl while the process forks, and once it is exiting.

    A child would inherit OpenSSL's and the resolver's locks in whatever state they had.
    """

    def __init__(self) -> None:
        self._exiting_thread: int | None = None
        self._after_fork()
        reset_after_fork(self)

    def _after_fork(self) -> None:
        # Both map the id of a connection to the thread that is using it.
        self.inside: dict[int, int] = {}
        self.looking_up: dict[int, int] = {}
        self._forking: set[int] = set()

    def enter(self, key: int) -> None:
        """Wait until this thread may call libcurl. To leave, remove `key` from `inside`."""
        me = threading.get_ident()
        while True:
            self.inside[key] = me
            may_pass = not self._forking or me in self._forking or key in self.looking_up
            if may_pass and self._exiting_thread in (None, me):
                return
            del self.inside[key]
            time.sleep(_SLICE_SECONDS)

    def before_fork(self) -> None:
        self._forking.add(threading.get_ident())
        _wait_for_other_threads(self.inside, self.looking_up)

    def after_fork_in_parent(self) -> None:
        self._forking.discard(threading.get_ident())

    def close(self) -> None:
        self._exiting_thread = threading.get_ident()
        _wait_for_other_threads(self.inside)


def _wait_for_other_threads(*tables: dict[int, int]) -> None:
    give_up, me = time.monotonic() + _LONGEST_GATE_WAIT_SECONDS, {threading.get_ident()}
    while time.monotonic() < give_up and any(set(table.values()) - me for table in tables):
        time.sleep(0.001)


gate = _Gate()
os.register_at_fork(before=gate.before_fork, after_in_parent=gate.after_fork_in_parent)


class _Transfer:
    """The state that the callbacks change. It is a separate object to avoid a reference cycle."""

    def __init__(self) -> None:
        self.lines: list[bytes] = []
        self.chunks: list[bytes] = []
        self.watched: dict[int, int] = {}
        self.sockets: list[tuple[int, int]] = []
        """The descriptor and inode of the latest sockets: libcurl may try several at once."""
        self.sent = self.repeatable = False
        self.uploaded = 0
        self.own_error = ""
        self.interrupt: BaseException | None = None

    def on_watch(self, event: int, descriptor: int, multi: object, data: object) -> None:
        if event in _POLL_EVENTS:
            self.watched[descriptor] = _POLL_EVENTS[event]
        else:
            self.watched.pop(descriptor, None)

    def on_socket(self, descriptor: int, purpose: int) -> int:
        os.set_inheritable(descriptor, False)
        self.sockets = [*self.sockets[-15:], (descriptor, os.fstat(descriptor).st_ino)]
        return 0

    def on_connected(self, *addresses: object) -> int:
        # libcurl quietly sends a request again if a kept connection dies without a reply. The
        # first one may have taken effect, which the caller has to know.
        if self.sent and not self.repeatable:
            self.own_error = "the connection was closed without a reply"
            return pycurl.PREREQFUNC_ABORT
        self.sent = True
        return pycurl.PREREQFUNC_OK

    def upload(self, body: tuple[Bytes, ...]) -> Generator[Bytes | int, int, None]:
        """The read callback. libcurl sends the room that it has, and gets up to that many bytes."""
        try:
            room = yield b""
            for piece in body:
                rest = memoryview(piece)
                while rest:
                    chunk, rest = rest[:room], rest[room:]
                    self.uploaded += len(chunk)
                    room = yield chunk
            while True:
                yield b""
        except GeneratorExit:
            raise
        except BaseException as error:
            self.interrupt = error  # The step raises it when libcurl has returned.
            yield pycurl.READFUNC_ABORT

    def open_sockets(self) -> list[int]:
        found = []
        for descriptor, inode in self.sockets:
            with suppress(OSError):
                if os.fstat(descriptor).st_ino == inode:
                    found.append(descriptor)
        return found


class PycurlConnection:
    """A `Connection` on pycurl. That protocol states the contract of each member."""

    def __init__(self, options: tuple[Option, ...]) -> None:
        self.done, self.sent = True, False
        self.code = self.proxy_status = self.travelled = self.held = 0
        self.error, self.head, self.socket = "", b"", -1
        self._body = bytearray()
        self._received = 0
        self._added = self._woken = self._taken = self._closed = False
        self._pid = os.getpid()
        self._transfer = transfer = _Transfer()
        try:
            self._easy, self._multi = easy, multi = pycurl.Curl(), pycurl.CurlMulti()
        except pycurl.error:
            raise MemoryError from None
        for option, value in options:
            if value is not None:
                easy.setopt(option, value)
            else:
                with suppress(pycurl.error):  # A libcurl that lacks it has nothing to unset.
                    easy.unsetopt(option)
        easy.setopt(pycurl.HEADERFUNCTION, transfer.lines.append)
        easy.setopt(pycurl.WRITEFUNCTION, transfer.chunks.append)
        easy.setopt(pycurl.SOCKOPTFUNCTION, transfer.on_socket)
        easy.setopt(pycurl.PREREQFUNCTION, transfer.on_connected)
        multi.setopt(pycurl.M_SOCKETFUNCTION, transfer.on_watch)

    def start(
        self,
        method: str,
        url: bytes,
        headers: bytes,
        body: tuple[Bytes, ...] | None,
        connect_timeout: float,
        /,
    ) -> None:
        if self._closed:
            return
        easy, transfer = self._easy, self._transfer
        self.done = self.sent = self._taken = transfer.sent = False
        self.travelled = self.held = self._received = transfer.uploaded = 0
        self.head, self._body = b"", bytearray()
        transfer.repeatable = method in ("GET", "HEAD")
        easy.setopt(pycurl.URL, url)
        easy.setopt(pycurl.HTTPHEADER, headers.split(b"\0")[:-1])
        easy.setopt(pycurl.HTTPGET, 1)  # This also resets NOBODY and UPLOAD.
        easy.setopt(pycurl.CUSTOMREQUEST, method)
        easy.setopt(pycurl.CONNECTTIMEOUT_MS, int(connect_timeout * 1000) + 1)
        if method == "HEAD":
            easy.setopt(pycurl.NOBODY, 1)
        elif body is not None:
            upload = transfer.upload(body)
            next(upload)
            easy.setopt(pycurl.UPLOAD, 1)
            easy.setopt(pycurl.INFILESIZE_LARGE, sum(map(len, body)))
            easy.setopt(pycurl.READFUNCTION, upload.send)

    def advance(self, enough: int, seconds: float, /) -> None:
        stop_at = time.monotonic() + seconds
        while self.held <= enough and not self._awaits_target(enough) and self._run(stop_at):
            pass

    def take(self) -> bytes:
        return bytes(self._take())

    def receive(self, target: Target, offset: int, seconds: float, /) -> int:
        stop_at, reached = time.monotonic() + seconds, offset
        while not target.closed:
            body = self._take()
            target.write(reached, body)
            reached += len(body)
            if not self._run(stop_at):
                break
        return reached - offset

    def wake(self) -> None:
        self._woken = True

    def close(self) -> None:
        if self._closed:
            return
        self._closed = self.done = True
        self.code, self.error = pycurl.E_ABORTED_BY_CALLBACK, "the connection was closed"
        if os.getpid() != self._pid:
            return self._abandon()
        try:
            gate.enter(id(self))
            if self._added:
                with suppress(pycurl.error):  # After an interrupt, it may be gone already.
                    self._multi.remove_handle(self._easy)
            self._easy.close()
            self._multi.close()
        finally:
            gate.inside.pop(id(self), None)
            gate.looking_up.pop(id(self), None)

    def _abandon(self) -> None:
        """Let go of a parent's connection, in a forked child, without a word to the server."""
        self.error = "the process forked during the request"
        for descriptor in self._transfer.open_sockets():
            os.close(descriptor)
        # Freeing the handles, even at exit, would end the parent's TLS session. The collector does
        # not look inside code objects, so a reference cycle through one is never freed.
        kept: list[object] = [self._easy, self._multi]
        kept.append(compile("", "", "exec").replace(co_consts=(kept,)))

    def _take(self) -> bytearray:
        body, self._body, self.held = self._body, bytearray(), 0
        self._taken = self._taken or bool(body)
        return body

    def _awaits_target(self, enough: int) -> bool:
        if self._taken or self.done or not self.held:
            return False
        return bool(self._easy.getinfo(pycurl.CONTENT_LENGTH_DOWNLOAD_T) > enough)

    def _run(self, stop_at: float) -> bool:
        """Wait briefly for the sockets, and serve them. Returns False if the step is over."""
        left = stop_at - time.monotonic()
        if self.done or (self._added and (self._woken or left <= 0)):
            self._woken = False
            return False
        ready = self._wait(min(left, _SLICE_SECONDS)) if self._added else []
        key, transfer = id(self), self._transfer
        try:
            gate.enter(key)
            self._serve(ready)
            if transfer.sockets or self.done:
                gate.looking_up.pop(key, None)
            else:
                gate.looking_up[key] = threading.get_ident()
        finally:
            gate.inside.pop(key, None)
        if transfer.interrupt is not None:
            raise transfer.interrupt
        return True

    def _wait(self, seconds: float) -> list[tuple[int, int]]:
        poll = select.poll()  # pycurl's own `select` cannot watch descriptors above 1023.
        for descriptor, events in self._transfer.watched.items():
            poll.register(descriptor, events)
        timer = self._multi.timeout()
        return poll.poll(seconds * 1000 if timer < 0 else min(timer, seconds * 1000))

    def _serve(self, ready: list[tuple[int, int]]) -> None:
        multi, transfer = self._multi, self._transfer
        if not self._added:
            self._added = True
            multi.add_handle(self._easy)
        # With no events named, libcurl finds out for itself what the socket is ready for.
        try:
            for descriptor, _ in ready or [(pycurl.SOCKET_TIMEOUT, 0)]:
                running = multi.socket_action(descriptor, 0)[1]
        except pycurl.error as error:
            return self._end(pycurl.E_RECV_ERROR, str(error.args[-1]))
        before = len(self.head) + len(self._body)
        self.head += b"".join(transfer.lines)
        for chunk in transfer.chunks:
            self._body += chunk
        transfer.lines.clear()
        transfer.chunks.clear()
        self.held, self.sent = len(self._body), transfer.sent
        self._received += len(self.head) + self.held - before
        self.travelled = self._received + transfer.uploaded + transfer.sent
        self.socket = next((fd for fd, _ in transfer.sockets[::-1] if fd in transfer.watched), -1)
        if len(self.head) > _MAX_HEAD:
            self._end(pycurl.E_WRITE_ERROR, "the reply's headers are too long")
        elif not running:
            failures = multi.info_read()[2]
            self._end(*(failures[0][1:] if failures else (0, "")))

    def _end(self, code: int, error: str) -> None:
        self.code, self.error = code, self._transfer.own_error or error
        self.proxy_status = self._easy.getinfo(pycurl.HTTP_CONNECTCODE)
        with suppress(pycurl.error):
            self._multi.remove_handle(self._easy)
        self._added = False
        self._easy.unsetopt(pycurl.READFUNCTION)  # A kept connection must not keep the body.
        self.done = True
