"""Requests that rightly outlast the deadline, and dead stores that must not."""

import socket
import threading
import time
from contextlib import suppress

import pytest

from tests.backends import test_s3_writes as s3
from tests.backends.gcs_support import MIB, connect, kinds, noise, write
from tests.s3_server import S3Server
from warmfs.errors import TransientError
from warmfs.filesystems.gcs import _multipart
from warmfs.filesystems.s3 import _changes
from warmfs.plugins import Retry, WriteRequest, _retry
from warmfs.plugins._http import Transport, liveness, transport
from warmfs.plugins._http.liveness import LivenessProbe
from warmfs.testing import Fault

LARGE = noise(8 * MIB + 1)


@pytest.fixture
def works(monkeypatch):
    """The size of each request that gets a liveness probe."""
    sizes = []
    monkeypatch.setattr(
        transport,
        "LivenessProbe",
        lambda size, *rest: sizes.append(size) or LivenessProbe(size, *rest),
    )
    return sizes


@pytest.mark.slow
def test_keep_alive_whitespace_is_waited_for():
    def serve():
        with suppress(OSError), listener.accept()[0] as connection:
            connection.recv(65536)
            connection.sendall(b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n")
            for _ in range(4):
                time.sleep(1.5)  # Below libcurl's lowest speed limit, for longer than it allows.
                connection.sendall(b" ")
            connection.sendall(b"done")

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/"
        assert Transport().request("POST", url, {}, deadline=2.9, work=0).body == b"    done"


@pytest.mark.slow
def test_a_silent_completion_is_waited_for_while_the_store_answers(server, monkeypatch):
    monkeypatch.setattr(liveness, "_SLOWEST_BYTES_PER_SECOND", 1)
    done = threading.Event()
    server.inject(Fault(kind="multipart_complete", hang=done))
    # A probe comes at most every 0.75 s, so five outlast the deadline.
    server.inject(Fault(when=lambda r: r.method == "HEAD", skip=4, before=lambda _: done.set()))
    write(connect(server, deadline=3), "bucket/k", LARGE)
    assert kinds(server).count("multipart_complete") == 1
    assert server.get("bucket", "k") == LARGE


@pytest.mark.slow
def test_a_dead_store_gets_no_time_for_its_work(server, pool):
    server.inject(Fault(hang=threading.Event()))
    with pytest.raises(TransientError, match="silent"):
        Transport().request("POST", f"{server.url}/bucket/k", {}, deadline=0.3, work=1 << 40)


def test_probes_end_when_the_work_should_have():
    now, probes = [0], []
    probe = LivenessProbe(100_000_000, 8, lambda timeout: probes.append(now[0]) or True)
    for now[0] in range(100):
        probe.confirms_alive(0 if now[0] < 50 else 50, now[0])
    assert probes == [2, 4, 6, 8, 10, 52, 54, 56, 58, 60]


def test_a_completion_that_gets_no_reply_ends_at_the_deadline(server, monkeypatch):
    monkeypatch.setattr(_multipart, "_ASSEMBLY_SECONDS_PER_PART", 100)
    dead = server.inject(Fault(kind="multipart_complete", reset=True))
    backend = connect(server)
    backend.retry = Retry(60, clock=lambda: 30 * dead.fired, sleep=lambda _: None)
    with pytest.raises(TimeoutError):
        write(backend, "bucket/k", LARGE)
    assert dead.fired == 2


def test_gcs_declares_its_work(server, works):
    write(backend := connect(server), "bucket/k", LARGE)
    backend.copy(backend.stat("bucket/k"), WriteRequest("bucket/copy"))
    assert works == [len(LARGE)] * 2


@pytest.mark.slow
def test_s3_declares_its_work(works, monkeypatch):
    with S3Server() as server:
        server.client.create_bucket(Bucket="bkt")
        s3.put(backend := s3.connect(server), "bkt/k", LARGE)
        backend.copy(backend.stat("bkt/k"), WriteRequest("bkt/at-once"))
        monkeypatch.setattr(_changes, "SINGLE_COPY_BYTES", 1)
        backend.copy(backend.stat("bkt/k"), WriteRequest("bkt/in-parts"))
    assert works == [len(LARGE)] * 4


@pytest.mark.slow
def test_an_upload_that_outlasts_the_deadline_is_retried():
    body, requests = [bytes(MIB)] * 64, []

    def serve():
        for status in (503, 200):
            with listener.accept()[0] as connection, connection.makefile("rb") as incoming:
                while incoming.readline().strip():
                    pass
                for _ in body:
                    incoming.read(MIB)
                    time.sleep(0.04 if status == 503 else 0)
                requests.append(status)
                connection.sendall(b"HTTP/1.1 %d X\r\nConnection: close\r\n\r\n" % status)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/"
        assert Retry(2).call(lambda: Transport().request("PUT", url, {}, body, deadline=20)).ok
    assert requests == [503, 200]


@pytest.mark.parametrize(("progress", "attempts"), [(0, 2), (20, 6)])
def test_only_time_without_progress_counts(progress, attempts):
    now = [1000.0]
    _retry.extend_deadline(999)  # An earlier operation's.

    def attempt():
        _retry.extend_deadline(progress)
        now.append(now[-1] + 30)
        raise TransientError("silent")

    with pytest.raises(TimeoutError):
        Retry(60, clock=lambda: now[-1], sleep=lambda _: None).call(attempt)
    assert len(now) - 1 == attempts


def test_a_failure_carries_its_status(server):
    for fault, status in ((Fault(status=429, times=1), 429), (Fault(reset=True), None)):
        server.inject(fault)
        with pytest.raises(TransientError) as caught:
            Transport().request("PUT", f"{server.url}/bucket/k", {}, deadline=5)
        assert caught.value.status == status
