import gc
import logging
import os
import shutil
import signal
import socket
import threading
import weakref
from contextlib import nullcontext, suppress

import pytest
import trustme

from tests.backends.gcs_support import MIB, Collector, connect, noise, read
from warmfs.errors import FileChangedError, TransientError
from warmfs.plugins import FileStat, ReadRequest
from warmfs.plugins._http import Transport, trust
from warmfs.testing import Fault, GCSServer, Link

DATA = noise(MIB)


pytestmark = pytest.mark.usefixtures("pool")


@pytest.fixture
def server():
    with GCSServer() as server:
        server.put("b", "k", DATA)
        yield server


@pytest.fixture
def secure():
    with GCSServer(tls=True) as server:
        server.put("b", "k", DATA)
        yield server


@pytest.fixture
def canned():
    """Starts a server that answers one request with the given bytes."""
    listeners = []

    def start(reply):
        listener = socket.create_server(("127.0.0.1", 0))
        listeners.append(listener)

        def serve():
            with suppress(OSError), listener.accept()[0] as connection:
                start.received = connection.recv(65536)
                connection.sendall(reply)

        threading.Thread(target=serve, daemon=True).start()
        return f"http://127.0.0.1:{listener.getsockname()[1]}"

    yield start
    for listener in listeners:
        listener.close()


def reply(status, body=b"", **headers):
    headers = {"Content_Length": len(body), "Connection": "close", "ETag": "v", **headers}
    lines = [f"{k.replace('_', '-')}: {v}\r\n" for k, v in headers.items() if v is not None]
    return f"HTTP/1.1 {status} X\r\n{''.join(lines)}\r\n".encode() + body


def chunked(status, body, **headers):
    framed = b"%x\r\n%s\r\n0\r\n\r\n" % (len(body), body)
    return reply(status, framed, Content_Length=None, Transfer_Encoding="chunked", **headers)


def read_digits(url, sink, start=2, stop=5):
    """Read from version "v" of the file b"0123456789"."""
    return Transport().read(
        url,
        {},
        ReadRequest("f", start, stop, "v"),
        sink,
        describe=lambda response, size: FileStat("f", size, response.headers.get("etag", "")),
        stat=lambda: FileStat("f", 10, "v"),
        deadline=5,
    )


@pytest.mark.parametrize(
    "answer",
    [
        reply(206, b"234", Content_Range="bytes 2-4/10"),
        reply(206, b"234", Content_Range="bytes 2-4/*"),
        reply(206, b"23456789", Content_Range="bytes 2-9/10"),
        reply(200, b"0123456789"),
        chunked(200, b"0123456789"),
        chunked(206, b"234", Content_Range="bytes 2-4/10"),
        b"HTTP/1.1 100 Continue\r\nETag: w\r\n\r\n" + reply(200, b"0123456789"),
        reply(200, b"234", Content_Range="bytes 2-4/10"),
    ],
)
def test_any_correct_reply_gives_exactly_the_range(canned, answer):
    sink = Collector()
    assert read_digits(canned(answer), sink) is None
    assert (sink.data, sink.stat.size) == (b"234", 10)


@pytest.mark.parametrize(
    ("answer", "error"),
    [
        (reply(206, b"345", Content_Range="bytes 3-5/10"), TransientError),
        (reply(206, b"123", Content_Range="bytes 1-3/10"), TransientError),
        (reply(206, b"0123456789", Content_Range="bytes 2-4/10"), TransientError),
        (reply(206, b"234"), TransientError),
        (reply(416, Content_Range="bytes */10"), TransientError),
        (reply(206, b"abc", Content_Range="bytes 2-4/10", ETag="w"), FileChangedError),
        (reply(412), FileChangedError),
        (reply(404), FileChangedError),
        (reply(502, b"bad gateway"), TransientError),
        (b"", TransientError),
    ],
)
def test_a_wrong_reply_never_reaches_the_sink(canned, answer, error):
    sink = Collector()
    with pytest.raises(error):
        read_digits(canned(answer), sink)
    assert (sink.stat, sink.data) == (None, b"")


@pytest.mark.parametrize(
    "answer",
    [
        reply(206, b"23", Content_Range="bytes 2-3/10"),
        reply(206, b"23", Content_Range="bytes 2-4/10", Content_Length=3),
        chunked(206, b"23", Content_Range="bytes 2-4/10"),
        reply(200, b"0123", Content_Length=None),
    ],
)
def test_a_short_reply_delivers_its_bytes_and_asks_for_a_retry(canned, answer):
    sink = Collector()
    with pytest.raises(TransientError):
        read_digits(canned(answer), sink)
    assert sink.data == b"23"


def test_a_redirect_is_handed_back(canned, server):
    refusal = read_digits(canned(reply(302, Location=f"{server.url}/b/k")), Collector())
    assert (refusal.status, server.requests) == (302, [])


def test_requests_go_out_as_given(canned):
    url = canned(reply(200, b"\x1f\x8b", Content_Encoding="gzip"))
    body = [memoryview(bytes(2 * MIB))]
    with suppress(TransientError):  # The server answers without reading it all.
        Transport().request("PUT", f"{url}/a/../b//c%2F", {"X-Empty": ""}, body, deadline=5)
    assert canned.received.startswith(b"PUT /a/../b//c%2F HTTP/1.1\r\n")
    assert b"X-Empty:\r\n" in canned.received
    assert b"Expect" not in canned.received
    url = canned(reply(200, b"\x1f\x8b", Content_Encoding="gzip"))
    assert Transport().request("GET", url, {}, deadline=5).body == b"\x1f\x8b"


@pytest.mark.parametrize("headers", [{"A": "secret\r\nB: c"}, {"A": "secret\n"}, {"A: b": "c"}])
def test_a_header_cannot_hold_another(server, headers):
    with pytest.raises(ValueError, match="header") as caught:
        Transport().request("GET", f"{server.url}/b/k", headers, deadline=5)
    assert "secret" not in str(caught.value)
    assert server.requests == []


@pytest.mark.parametrize(("status", "throttled"), [(408, 0), (429, 1), (500, 0), (503, 1)])
def test_passing_failures(server, status, throttled):
    server.inject(Fault(status=status))
    with pytest.raises(TransientError) as caught:
        Transport().request("GET", f"{server.url}/b/k", {}, deadline=5)
    assert (caught.value.throttled, len(server.requests)) == (throttled, 1)


def test_a_connection_is_kept_across_methods_and_transports(server):
    url = f"{server.url}/b/new"
    assert Transport().request("PUT", url, {}, [b"a", b"", memoryview(b"bc")], deadline=5).ok
    assert Transport().request("HEAD", url, {}, deadline=5).headers["content-length"] == "3"
    assert Transport().request("GET", url, {}, deadline=5).body == b"abc"
    assert Transport().request("DELETE", url, {}, deadline=5).status == 204
    assert len({request.connection for request in server.requests}) == 1


def test_a_fresh_connection_replaces_a_kept_one(server):
    backend = connect(server)
    for fresh in (False, True, False):
        assert read(backend, "b/k", fresh_connection=fresh).data == DATA
    first, second, third = (request.connection for request in server.requests)
    assert first != second == third


def test_a_body_arrives_in_large_batches(server):
    sink, sizes = Collector(), []
    sink.write = lambda data: sizes.append(len(data))
    read(connect(server), "b/k", sink=sink)
    assert sum(sizes) == MIB
    assert len(sizes) <= 20  # libcurl's own pieces would be 64.


@pytest.mark.parametrize("fails", [False, True])
def test_bytes_before_a_stall_are_not_held_back(server, fails):
    resume, sink = threading.Event(), Collector()

    def write(data):
        if fails:
            raise KeyError
        sink.data += data
        resume.set()

    sink.write = write
    server.inject(Fault(hang=resume, hang_after=1000, times=1))
    with pytest.raises(KeyError) if fails else nullcontext():
        read(connect(server), "b/k", sink=sink)
    assert sink.data == (b"" if fails else DATA)
    assert read(connect(server), "b/k").data == DATA


def test_a_change_is_never_resent_unnoticed(server):
    transport = Transport()
    transport.request("HEAD", f"{server.url}/b/k", {}, deadline=5)
    server.inject(Fault(lose_reply=True, times=1))
    with pytest.raises(TransientError):
        transport.request("DELETE", f"{server.url}/b/k", {}, deadline=5)
    assert [request.method for request in server.requests] == ["HEAD", "DELETE"]


def test_an_ignored_range_is_not_downloaded_to_the_end():
    with GCSServer(Link(0, 200e6)) as server:
        server.put("b", "k", DATA * 64)
        server.inject(Fault(ignore_range=True))
        assert read(connect(server), "b/k", 70_001, 140_003).data == DATA[70_001:140_003]
        assert server.bytes_sent < 32 * MIB


@pytest.mark.slow
@pytest.mark.parametrize("after", [None, 100_000])
def test_silence_ends_at_the_deadline(server, after):
    backend = connect(server, deadline=0.3)
    backend.stat("b/k")
    server.inject(Fault(hang=60, hang_after=after))
    with pytest.raises(TransientError, match="silent"):
        read(backend, "b/k")
    assert len(server.requests) == 2


@pytest.mark.parametrize("fixture", ["server", "secure"])
def test_an_unwanted_stall_is_dropped_with_its_connection(request, fixture):
    server = request.getfixturevalue(fixture)
    backend, sink = connect(server, deadline=30), Collector()
    sink.wanted = False
    server.inject(Fault(hang=60, hang_after=100_000, times=1))
    read(backend, "b/k", sink=sink)
    assert DATA.startswith(sink.data) and len(sink.data) <= 100_000
    assert read(backend, "b/k").data == DATA
    first, second = server.requests
    assert first.connection != second.connection


@pytest.mark.parametrize("where", ["begin", "write"])
@pytest.mark.parametrize("error", [KeyError("mine"), KeyboardInterrupt(), SystemExit(3)])
def test_a_sinks_exception_passes_through_silently(server, capfd, where, error):
    def fail(_):
        raise error

    sink = Collector()
    setattr(sink, where, fail)
    with pytest.raises(type(error)) as caught:
        read(connect(server), "b/k", sink=sink)
    assert caught.value is error
    assert capfd.readouterr() == ("", "")
    assert read(connect(server), "b/k").data == DATA


def test_ctrl_c_ends_a_stalled_read(server, capfd, request):
    # A background job inherits it ignored.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    server.inject(Fault(hang=60, before=lambda _: os.kill(os.getpid(), signal.SIGINT), times=1))
    with pytest.raises(KeyboardInterrupt):
        read(connect(server, deadline=30), "b/k")
    assert capfd.readouterr() == ("", "")
    assert read(connect(server), "b/k").data == DATA


def test_a_kept_connection_does_not_keep_the_sink(server):
    freed = threading.Event()
    gc.disable()
    try:
        weakref.finalize(read(connect(server), "b/k"), freed.set)
        assert freed.wait(5)
    finally:
        gc.enable()


def test_the_log_shows_requests_without_secrets(server, caplog):
    url = server.url.replace("//", "//me:hunter2@") + "/b/k?upload_id=hunter2"
    headers = {"Range": "bytes=1-2", "Authorization": "Bearer hunter2"}
    with caplog.at_level(logging.DEBUG, "warmfs.requests"):
        Transport().request("GET", url, headers, deadline=5)
        server.inject(Fault(status=503))
        with pytest.raises(TransientError) as caught:
            Transport().request("GET", url, headers, deadline=5)
    assert f"GET {server.url}/b/k?upload_id=... bytes=1-2: 206 in " in caplog.text
    assert "hunter2" not in caplog.text + str(caught.value)


def test_an_unknown_authority_fails_at_once(secure):
    with pytest.raises(OSError, match="REQUESTS_CA_BUNDLE") as caught:
        read(connect(secure, ca_bundle=None), "b/k")
    assert not isinstance(caught.value, TransientError)
    assert secure.requests == []


def test_a_bundle_that_connections_share_still_checks_the_server(secure, tmp_path):
    bundle = tmp_path / "bundle.pem"

    def get(url):
        return Transport(str(bundle)).request("GET", f"{url}/b/k", {}, deadline=5).body

    trustme.CA().cert_pem.write_to_path(bundle)
    with pytest.raises(OSError, match="REQUESTS_CA_BUNDLE"):
        get(secure.url)
    shutil.copy(secure.ca_file, tmp_path / "new.pem")
    (tmp_path / "new.pem").replace(bundle)
    assert get(secure.url) == DATA
    with pytest.raises(OSError, match="name"):
        get(secure.url.replace("127.0.0.1", "other.localhost"))
    assert len(secure.requests) == 1


@pytest.mark.parametrize("name", ["REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE"])
def test_the_environment_names_the_authority(secure, monkeypatch, name):
    for other in trust._BUNDLE_VARIABLES:
        monkeypatch.delenv(other, raising=False)
    monkeypatch.setenv(name, secure.ca_file)
    assert read(connect(secure, ca_bundle=None), "b/k").data == DATA


def test_the_systems_bundle_backs_up_its_directory(secure, monkeypatch, tmp_path):
    for name in trust._BUNDLE_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "0123abcd.0").touch()
    monkeypatch.setattr(trust, "_SYSTEM_DIRECTORY", str(tmp_path))
    monkeypatch.setattr(trust, "_SYSTEM_BUNDLES", (str(tmp_path / "absent"), secure.ca_file))
    assert trust.find_trust(None)[0] == (str(tmp_path), True)
    assert read(connect(secure, ca_bundle=None), "b/k").data == DATA


@pytest.mark.parametrize("name", ["http_proxy", "HTTP_PROXY"])
def test_a_proxy_from_the_environment_is_used(server, canned, monkeypatch, name):
    monkeypatch.delenv("http_proxy")
    monkeypatch.delenv("no_proxy")
    monkeypatch.setenv(name, canned(reply(200, b"proxied")))
    assert Transport().request("GET", f"{server.url}/b/k", {}, deadline=5).body == b"proxied"
    assert canned.received.startswith(f"GET {server.url}/b/k ".encode())
