"""Each scripted fault as a client meets it, and the log that tests rely on."""

import http.client
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from warmfs.testing import Fault

MEDIA = "/download/storage/v1/b/data/o/key?alt=media"
UPLOAD = "/upload/storage/v1/b/data/o?name=key&uploadType=media"
DATA = b"0123456789"


@pytest.fixture(autouse=True)
def key(server):
    server.put("data", "key", DATA)


def test_the_log_is_complete_when_the_reply_arrives(server, ask):
    for count in range(1, 201):
        ask("GET", MEDIA, Range="bytes=2-4", Authorization="Bearer secret")
        assert (server.bytes_sent, server.requests[-1].status) == (3 * count, 206)
    first = server.requests[0]
    assert (first.method, first.kind, first.bucket, first.name) == (
        "GET",
        "download",
        "data",
        "key",
    )
    assert (first.range, first.span, first.token) == ("bytes=2-4", (2, 5), "secret")
    assert "secret" not in repr(first)
    assert {request.connection for request in server.requests} == {first.connection}
    server.clear_log()
    assert (server.requests, server.bytes_sent) == ([], 0)


@pytest.mark.parametrize(
    ("schedule", "struck"),
    [
        ({}, "xxxxxxx"),
        ({"times": 2}, "xx....."),
        ({"skip": 2, "times": 1}, "..x...."),
        ({"every": 3}, "..x..x."),
        ({"kind": "stat"}, "......."),
        ({"kind": ["stat", "download"], "name": "key", "times": 1}, "x......"),
        ({"name": "other"}, "......."),
        ({"when": lambda request: request.range == "bytes=4-"}, "....x.."),
        ({"probability": 0.5, "seed": 1}, "x..xxx."),
    ],
)
def test_schedules(server, ask, schedule, struck):
    fault = server.inject(Fault(status=503, **schedule))
    statuses = [ask("GET", MEDIA, Range=f"bytes={start}-").status for start in range(7)]
    assert statuses == [503 if mark == "x" else 206 for mark in struck]
    assert fault.fired == struck.count("x")


def test_faults_play_in_order_until_cleared(server, ask):
    server.inject(Fault(status=429, times=1))
    server.inject(Fault(status=500))
    assert [ask("GET", MEDIA).status for _ in range(3)] == [429, 500, 500]
    server.clear_faults()
    assert ask("GET", MEDIA).body == DATA


def test_a_misspelled_kind_is_refused():
    with pytest.raises(ValueError, match="'downlaod'.*download"):
        Fault(kind="downlaod")


@pytest.mark.parametrize(("effect", "stored"), [("reset", DATA), ("lose_reply", b"new")])
def test_resets_before_and_after_the_commit(server, ask, effect, stored):
    server.inject(Fault(**{effect: True}))
    with pytest.raises(ConnectionResetError):
        ask("POST", UPLOAD, b"new")
    assert server.get("data", "key") == stored


def test_an_error_after_the_commit(server, ask):
    server.inject(Fault(lose_reply=True, status=503))
    assert (ask("POST", UPLOAD, b"new").status, server.get("data", "key")) == (503, b"new")


@pytest.mark.parametrize("size", [0, 4])
def test_cut_body(server, ask, size):
    server.inject(Fault(cut_after=size))
    with pytest.raises(http.client.IncompleteRead) as caught:
        ask("GET", MEDIA)
    assert (caught.value.partial, server.bytes_sent) == (DATA[:size], size)


@pytest.mark.parametrize(
    ("effect", "expected"),
    [
        ("ignore_range", (200, None, DATA)),
        ("wrong_range", (206, "bytes 1-3/10", b"123")),
        ("flip_bit", (206, "bytes 2-4/10", b"224")),
    ],
)
def test_wrong_bytes(server, ask, effect, expected):
    server.inject(Fault(**{effect: True}))
    answer = ask("GET", MEDIA, Range="bytes=2-4")
    assert (answer.status, answer.headers["Content-Range"], answer.body) == expected
    assert server.get("data", "key") == DATA


def test_only_a_checksum_catches_a_bit_flipped_in_an_upload(server, ask):
    server.inject(Fault(flip_bit=True))
    assert ask("POST", UPLOAD, DATA, x_goog_hash="crc32c=KAwGng==").status == 400
    assert ask("POST", UPLOAD, DATA).status == 200
    assert server.get("data", "key") == b"0123446789"


def test_overwrite_before_a_request(server, ask):
    pinned = f"{MEDIA}&generation={server.stat('data', 'key')['generation']}"
    server.inject(Fault(skip=1, before=lambda request: server.put("data", request.name, b"new")))
    assert [ask("GET", pinned).status for _ in range(2)] == [200, 404]


def test_a_hang_holds_only_its_own_request(server, ask, bucket):
    arrived, release = threading.Event(), threading.Event()
    server.inject(Fault(hang=release, times=1, before=lambda _: arrived.set()))
    with ThreadPoolExecutor() as pool:
        held = pool.submit(ask, "GET", MEDIA)
        assert arrived.wait(20)
        assert bucket.blob("key").download_as_bytes() == DATA
        assert [request.status for request in server.requests] == [0, 200]
        release.set()
        assert held.result().body == DATA


def test_a_hang_in_the_body(server, connection):
    release = threading.Event()
    server.inject(Fault(hang=release, hang_after=4))
    connection.request("GET", MEDIA)
    response = connection.getresponse()
    assert (response.read(4), server.bytes_sent) == (DATA[:4], 4)
    release.set()
    assert response.read() == DATA[4:]


def test_closing_ends_a_hang_and_every_thread(server, connection):
    server.inject(Fault(hang=3600, hang_after=0))
    before = set(threading.enumerate())
    connection.request("GET", MEDIA)
    response = connection.getresponse()
    server.close()
    with pytest.raises(http.client.IncompleteRead):
        response.read()
    assert set(threading.enumerate()) < before


def test_a_client_that_hangs_up_is_not_billed_or_reported(server, connection, capfd):
    server.put("data", "key", bytes(64 << 20))
    connection.request("GET", MEDIA)
    connection.getresponse().close()
    connection.close()
    server.close()
    assert server.bytes_sent < 32 << 20
    assert capfd.readouterr().err == ""
