"""The bound on connections, and what counts as silence."""

import dis
import gc
import itertools
import socket
import sys
import threading
import time
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import pytest

from tests.backends.gcs_support import MIB, Collector, connect, noise, read
from tests.support import eventually, in_threads
from warmfs._util.reentry import entry_point
from warmfs.errors import TransientError
from warmfs.plugins import Retry, _retry
from warmfs.plugins._http import Transport, exchange
from warmfs.plugins._http import pool as pool_module
from warmfs.testing import Fault

pytestmark = pytest.mark.usefixtures("pool")

DATA = noise(400_000)


@pytest.fixture
def backend(server):
    server.put("bucket", "k", DATA)
    return connect(server, deadline=30)


@pytest.fixture
def one_connection(monkeypatch):
    monkeypatch.setattr(pool_module, "_MAX_CONNECTIONS", 1)


@contextmanager
def occupied(server, backend):
    """Another thread has a request stalled. Yields what ends the stall."""
    resume = threading.Event()
    stall = server.inject(Fault(hang=resume, times=1))
    (thread := threading.Thread(target=read, args=(backend, "bucket/k"))).start()
    try:
        eventually(lambda: stall.fired)
        yield resume.set
    finally:
        resume.set()
        thread.join()


@contextmanager
def serving(answer):
    """A server that reads one request's headers, and passes the socket to `answer`."""

    def serve():
        with suppress(OSError), listener.accept()[0] as connection:
            while not connection.recv(1, socket.MSG_PEEK) or not connection.recv(4096):
                pass
            answer(connection)

    with socket.socket() as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 16384)
        listener.bind(("127.0.0.1", 0))
        listener.listen()
        threading.Thread(target=serve, daemon=True).start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}/"


def test_threads_share_the_connections_that_the_bound_allows(server, backend, monkeypatch):
    monkeypatch.setattr(pool_module, "_MAX_CONNECTIONS", 3)
    server.inject(Fault(hang=0.01))

    def work(_):
        for _ in range(4):
            assert read(backend, "bucket/k").data == DATA

    in_threads(16, work)
    assert len({request.connection for request in server.requests}) <= 3


def test_an_idle_connection_makes_room_for_another_host(server, backend, pool, one_connection):
    for host in ("127.0.0.1", "localhost", "127.0.0.1"):
        url = f"{server.url.replace('127.0.0.1', host)}/bucket/k"
        assert Transport().request("GET", url, {}, deadline=5).body == DATA
        assert len(pool._slots) == 1
    assert len({request.connection for request in server.requests}) == 3


def test_old_idle_connections_are_closed(server, backend, pool):
    read(backend, "bucket/k")
    (old,) = pool._idle_slots()
    old.idle_since, pool._sweep_at = old.idle_since - 51, 0
    Transport().request("HEAD", server.url.replace("127.0.0.1", "localhost"), {}, deadline=5)
    assert old.connection is None and len(pool._slots) == 1


@pytest.mark.slow
def test_the_wait_for_a_connection_is_no_timeout(server, backend, one_connection):
    with occupied(server, backend) as resume:
        server.inject(Fault(status=503, times=1, when=lambda request: request.method == "HEAD"))
        threading.Timer(1.5, resume).start()
        url = f"{server.url}/bucket/k"
        assert Retry(1).call(lambda: Transport().request("HEAD", url, {}, deadline=1)).ok


def test_a_request_that_waits_can_be_cancelled(server, backend, pool, one_connection, monkeypatch):
    monkeypatch.setattr(pool_module, "_RECHECK_SECONDS", 600)
    sink, wakes = Collector(), []
    sink.on_cancel = wakes.append

    def cancel():
        eventually(lambda: wakes)
        sink.wanted = False
        wakes[0]()

    with occupied(server, backend):
        threading.Thread(target=cancel).start()
        read(backend, "bucket/k", sink=sink)
        assert (sink.stat, wakes[-1], len(server.requests)) == (None, None, 1)
    assert not pool._waiters


def test_nested_and_reentered_requests_go_over_the_bound(server, backend, pool, one_connection):
    sink = Collector()
    sink.begin = lambda stat: setattr(sink, "stat", backend.stat("bucket/k"))
    assert read(backend, "bucket/k", sink=sink).data == DATA
    with occupied(server, backend):
        assert entry_point(entry_point(read))(backend, "bucket/k").data == DATA
    assert len(pool._slots) == 1


def can_be_interrupted(frame):
    """No signal is handled on the way into an `except`, where it would leak the exception."""
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] not in ("PUSH_EXC_INFO", "POP_EXCEPT")


@pytest.mark.slow
@pytest.mark.parametrize("must_wait", [False, True])
def test_an_interrupt_at_any_bytecode_loses_no_connection(server, pool, one_connection, must_wait):
    server.put("bucket", "k", b"data")
    url, transport = f"{server.url}/bucket/k", Transport()
    route = transport._route(url)
    ours = tuple(
        f"_http/{name}.py" for name in ("pool", "transport", "exchange", "bodies", "headers")
    )

    def trace(frame, event, argument):
        if not frame.f_code.co_filename.endswith(ours):
            return None
        frame.f_trace_opcodes = True
        if frame.f_code.co_name == "_next_in" and held:
            pool.release(held.pop())
        if event == "opcode" and can_be_interrupted(frame) and next(countdown) == 0:
            raise KeyboardInterrupt
        return trace

    for position in itertools.count(0, 2 if must_wait else 1):
        countdown, held = itertools.count(position, -1), []
        if must_wait:
            held.append(pool.try_acquire(route))
            held[0].user = None  # As if another thread had it.
        try:
            sys.settrace(trace)
            transport.request("GET", url, {}, deadline=30)
        except KeyboardInterrupt:
            pass
        else:
            assert next(countdown) >= 0, "the interrupt was swallowed"
            break
        finally:
            sys.settrace(None)
        while held:
            pool.release(held.pop())
        if len(pool._slots) > len(pool._idle_slots()):
            gc.collect()
        assert len(pool._slots) == len(pool._idle_slots()), position
        assert transport.request("GET", url, {}, deadline=30).body == b"data"
    assert position > 500


def test_a_request_that_was_never_sent_says_so(server):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(TransientError) as refused:
            Transport().request(
                "PUT", f"http://127.0.0.1:{closed.getsockname()[1]}", {}, deadline=5
            )
        closed.listen()
        with pytest.raises(TransientError) as no_handshake:
            url = f"https://127.0.0.1:{closed.getsockname()[1]}"
            Transport().request("PUT", url, {}, deadline=0.2)
    server.inject(Fault(lose_reply=True))
    with pytest.raises(TransientError) as lost:
        Transport().request("PUT", f"{server.url}/bucket/k", {}, deadline=5)
    assert [caught.value.sent for caught in (refused, no_handshake, lost)] == [False, False, True]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows what is still unsent")
def test_an_upload_that_drains_slowly_is_not_silent():
    def answer(connection):
        while not connection.recv(4096).endswith(b"!"):
            time.sleep(0.025)
        connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")

    with serving(answer) as url:  # The kernel takes it all at once, and needs 2.5 s.
        assert Transport().request("PUT", url, {}, [DATA, b"!"], deadline=1).ok


@pytest.mark.slow
def test_time_for_which_the_process_was_suspended_does_not_count(server, backend, monkeypatch):
    resume, ticks = threading.Event(), itertools.count()

    def clock():
        """Jumps by an hour in the third step."""
        if (tick := next(ticks)) == 5:
            resume.set()
        return time.monotonic() + 3600 * (tick >= 3)

    monkeypatch.setattr(exchange, "time", SimpleNamespace(monotonic=clock))
    server.inject(Fault(hang=resume))
    before = _retry._extension.seconds
    assert read(backend, "bucket/k").data == DATA
    assert _retry._extension.seconds - before > 3599


def test_a_pause_that_is_suspended_does_not_count(monkeypatch):
    now, failures = [0.0], [TransientError("one"), TransientError("two")]
    monkeypatch.setattr(_retry, "time", SimpleNamespace(monotonic=lambda: now[-1]))

    def attempt():
        if failures:
            raise failures.pop()
        return "done"

    retry = Retry(60, clock=lambda: now[-1], sleep=lambda _: now.append(now[-1] + 3600))
    assert retry.call(attempt) == "done"


def endless(head, filler, pause=0.0):
    def answer(connection):
        connection.sendall(head)
        while True:
            connection.sendall(filler)
            time.sleep(pause)

    return serving(answer)


@pytest.mark.slow
def test_an_endless_error_is_cut_short():
    with endless(b"HTTP/1.1 403 No\r\n\r\nwhy", bytes(65536)) as url:
        reply = Transport().request("GET", url, {}, deadline=30)
    assert (reply.status, reply.body[:3], len(reply.body)) == (403, b"why", 64 * 1024)
    for filler, pause in ((bytes(65536), 0), (b" ", 0.02)):
        with endless(b"HTTP/1.1 503 No\r\n\r\n", filler, pause) as url:
            with pytest.raises(TransientError) as caught:
                Transport().request("GET", url, {}, deadline=1)
            assert caught.value.throttled


def test_any_other_endless_reply_is_an_error():
    too_long = pytest.raises(OSError, match="longer than 64 MiB")
    with endless(b"HTTP/1.1 200 OK\r\n\r\n", bytes(MIB)) as url, too_long:
        Transport().request("GET", url, {}, deadline=30)
    for head, filler in ((b"HTTP/1.1 200 OK\r\n", b"A: b\r\n"), (b"", b"HTTP/1.1 100 On\r\n\r\n")):
        with endless(head, filler * 1000) as url, pytest.raises(TransientError):
            Transport().request("GET", url, {}, deadline=30)
