"""Replies that are not the store's, or are malformed, or never end."""

import errno
import json
import random
import socket
from dataclasses import replace

import pytest

from tests.backends.gcs_support import MIB, connect, kinds, listing, read, write
from warmfs.errors import TransientError
from warmfs.filesystems.gcs import _changes
from warmfs.plugins import ListRequest, Page, Retry, WriteRequest
from warmfs.plugins._http import Response
from warmfs.plugins._pages import all_entries
from warmfs.testing import Fault, GCSServer
from warmfs.testing._server import _service
from warmfs.testing._server._messages import Reply

LARGE = bytes(8 * MIB + 1)


@pytest.fixture
def server():
    with GCSServer() as server:
        server.create_bucket("h", hierarchical=True)
        for bucket in "bh":
            server.put(bucket, "d/k", b"old", metadata={"a": "1"})
        yield server


@pytest.fixture
def backend(server):
    return connect(server, deadline=2, project="p")


@pytest.fixture
def answer(monkeypatch):
    """Have something else than the store answer the requests of one kind."""

    def answer(kind, body, status=200, **headers):
        def route(call, real=_service.route):
            handler = real(call)
            if call.request.kind != kind:
                return handler
            data = body() if callable(body) else body
            data = data if isinstance(data, bytes) else json.dumps(data).encode()
            return lambda _: Reply(status, dict(headers), [data])

        monkeypatch.setattr(_service, "route", route)

    return answer


def copy(backend):
    backend.copy(backend.stat("b/d/k"), WriteRequest("b/n"))


def rename(backend):
    backend._move(backend._list_folders("h/d")[0], WriteRequest("h/e"))


CHANGES = {
    "upload": lambda b: write(b, "b/n", b"x"),
    "upload_start": lambda b: write(b, "b/n", b"x", "create"),
    "upload_chunk": lambda b: write(b, "b/n", b"x", "create"),
    "multipart_part": lambda b: write(b, "b/n", LARGE),
    "multipart_complete": lambda b: write(b, "b/n", LARGE),
    "compose": lambda b: write(b, "b/d/k", b"x", "append"),
    "rewrite": copy,
    "move": lambda b: b._move(b.stat("b/d/k"), WriteRequest("b/n")),
    "delete": lambda b: b.delete("b/d/k"),
    "patch": lambda b: b.set_metadata("b/d/k", {"a": "2"}, {}),
    "bucket_insert": lambda b: b.make_directory("new", {}),
    "bucket_delete": lambda b: b.remove_directory("b"),
    "folder_delete": lambda b: b.remove_directory("h/d"),
    "folder_rename": rename,
}


@pytest.mark.parametrize("body", [b"<html>log in</html>", b"{}", b"", b'{"done": true}'], ids=str)
@pytest.mark.parametrize("kind", CHANGES)
def test_only_the_store_can_acknowledge_a_change(server, backend, answer, kind, body):
    answer(kind, body)
    with pytest.raises(OSError) as caught:
        CHANGES[kind](backend)
    assert caught.value.errno == errno.EPROTO
    assert (server.names("b"), server.get("b", "d/k")) == (["d/k"], b"old")


def test_a_page_in_place_of_a_batch_deletes_nothing(server, backend, monkeypatch):
    page = Response(200, {"content-type": "text/html"}, b"<html>log in</html>")
    monkeypatch.setattr(backend._client.transport, "request", lambda *_, **__: page)
    assert backend.delete_many(["b/d/k"])["b/d/k"].errno == errno.EPROTO


def test_an_object_without_a_size_is_empty(backend, answer):
    item = {"name": "e", "generation": "1"}
    answer("list", {"items": [item]})
    answer("stat", item)
    assert [stat.size for stat in (*listing(backend, "b"), backend.stat("b/e"))] == [0, 0]


@pytest.mark.parametrize(
    ("kind", "body", "cause"),
    [
        ("stat", {}, "no generation"),
        ("stat", {"generation": "1", "size": "-1"}, "size is '-1'"),
        ("stat", {"generation": "1", "updated": "noon"}, "updated is 'noon'"),
        ("stat", b"[" * 100_000, "JSON"),
        ("list", {"items": [{"generation": "1"}]}, "no name"),
        ("list", {"prefixes": ["elsewhere/"]}, "lies elsewhere"),
        ("list", {"error": {"code": 500}}, "not a listing"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_malformed_reply_is_named(backend, answer, kind, body, cause):
    answer(kind, body)
    with pytest.raises(OSError, match=cause):
        backend.stat("b/d/k") if kind == "stat" else listing(backend, "b/d")


@pytest.mark.parametrize("kind", ["stat", "download", "upload"])
def test_a_redirect_is_named_and_not_followed(server, backend, answer, kind):
    answer(kind, b"", 302, Location=f"{server.url}/storage/v1/b/b/o/d%2Fk")
    calls = {"stat": backend.stat, "download": lambda path: read(backend, path)}
    with pytest.raises(OSError, match="302.*redirect"):
        calls.get(kind, lambda path: write(backend, path, b"x"))("b/d/k")
    assert kinds(server) == [kind]


def test_a_missing_bucket_is_called_a_bucket(server, backend):
    for call in (
        lambda: backend.stat("nope"),
        lambda: backend.stat("nope/k"),
        lambda: read(backend, "nope/k"),
        lambda: write(backend, "nope/k", b""),
        lambda: write(backend, "nope/k", LARGE),
        lambda: write(backend, "nope/k", b"x", "append"),
        lambda: backend.copy(backend.stat("b/d/k"), WriteRequest("nope/k")),
    ):
        with pytest.raises(FileNotFoundError, match=f"no bucket 'nope' at {server.url}"):
            call()
    with pytest.raises(FileNotFoundError, match="No such file"):
        backend.stat("b/nope")


def test_a_repeated_rewrite_token_ends_the_copy(server, backend, answer):
    answer("rewrite", {"done": False, "rewriteToken": "same", "totalBytesRewritten": "1"})
    with pytest.raises(OSError, match="repeated a rewrite token"):
        copy(backend)
    assert kinds(server).count("rewrite") == 2


def test_a_copy_that_makes_no_progress_times_out(server, backend, answer):
    backend.retry = Retry(5, clock=lambda: len(server.requests))
    answer("rewrite", lambda: {"done": False, "rewriteToken": str(len(server.requests))})
    with pytest.raises(TimeoutError, match="no progress"):
        copy(backend)


@pytest.mark.parametrize(("tokens", "entries", "pages"), [("a", 1, 2), ("ab", 1, 3), ("a", 0, 18)])
def test_a_cycle_of_page_tokens_ends_the_listing(tokens, entries, pages):
    asked = []

    def fetch(token):
        asked.append(token)
        return Page([object()] * entries, tokens[len(asked) % len(tokens)])

    with pytest.raises(OSError, match="repeated a page token"):
        list(all_entries(fetch, "b/d"))
    assert len(asked) == pages


def test_a_request_that_was_never_sent_leaves_no_doubt(server, backend, monkeypatch):
    real, unsent = backend._client.transport.request, set()

    def request(method, url, *arguments, **keywords):
        if (method, url) not in unsent and method != "GET":
            unsent.add((method, url))
            error = TransientError("could not connect")
            error.sent = False
            raise error
        return real(method, url, *arguments, **keywords)

    monkeypatch.setattr(backend._client.transport, "request", request)
    monkeypatch.setattr(_changes, "observe", lambda *_: pytest.fail("looked without a doubt"))
    for missing in (
        lambda: backend.delete("b/missing"),
        lambda: backend.delete("b/d/k", "1"),
        lambda: backend.remove_directory("missing"),
        lambda: backend.remove_directory("h/missing"),
    ):
        with pytest.raises(FileNotFoundError):
            missing()
    with pytest.raises(FileExistsError):
        backend.make_directory("b", {})
    server.put("b", "marked/", b"")
    with pytest.raises(FileExistsError):
        backend.make_directory("b/marked", {})
    write(backend, "b/n", b"x", "create")
    assert "upload_status" not in kinds(server)


def test_a_refused_connection_is_not_a_lost_reply(backend):
    with socket.socket() as reserved:  # Bound but not listening, so that connections are refused.
        reserved.bind(("127.0.0.1", 0))
        client = backend._client
        working = client.options
        client.options = replace(working, endpoint=f"http://127.0.0.1:{reserved.getsockname()[1]}")
        backend.retry = Retry(10, sleep=lambda _: setattr(client, "options", working))
        with pytest.raises(FileNotFoundError):
            backend.delete("b/missing")


def test_a_malformed_token_reply_is_an_os_error(server, answer):
    person = {"refresh_token": "r", "client_id": "i", "client_secret": "s"}
    for body in (b"<html>", [], {"access_token": "t", "expires_in": "soon"}):
        answer("token", body)
        with pytest.raises(OSError, match="token"):
            connect(server, token={**person, "token_uri": server.token_url}).stat("b/d/k")


ODD = [None, True, -1, 1.5, 10**30, "", "x", "/", "\ud800", "²", "9" * 5000, [], [1], {}, {"a": []}]


def mutate(value, rng):
    """The same JSON, but for one value that is missing or odd."""
    if isinstance(value, dict) and value and rng.random() < 0.9:
        key = rng.choice(list(value))
        rest = {name: inner for name, inner in value.items() if name != key}
        return rest if rng.random() < 0.2 else {**rest, key: mutate(value[key], rng)}
    if isinstance(value, list) and value and rng.random() < 0.9:
        return [mutate(value[0], rng), *value[1:]]
    return rng.choice(ODD)


def damage(response, rng):
    headers, body, choice = dict(response.headers), response.body, rng.random()
    if choice < 0.1:
        return Response(rng.choice([200, 204, 302, 308, 400, 404, 409, 412]), headers, body)
    if choice < 0.25 and headers:
        headers[rng.choice(list(headers))] = rng.choice(["", "[", "//[", "bytes=0-" + "9" * 5000])
    elif choice < 0.9 and body.startswith(b"{"):
        body = json.dumps(mutate(json.loads(body), rng)).encode()
    else:
        cut = rng.randrange(len(body) + 1)
        body = body[:cut] + rng.choice([b"", b"\xff" + body[cut:], b"9" * 5000 + body[cut:]])
    return Response(response.status, headers, body)


FUZZED = {
    **{kind: CHANGES[kind] for kind in ("upload", "compose", "rewrite", "move", "patch")},
    "session": lambda b: write(b, "b/d/k", b"x", if_version=b.stat("b/d/k").version),
    "list": lambda b: [dict(stat.details) for stat in listing(b, "b", recursive=True)],
    "prefixes": lambda b: (b.list(ListRequest("b")), b._has_directory("b/d")),
    "versions": lambda b: list(b.list_versions("b/d")),
    "buckets": lambda b: (listing(b, ""), b.stat("b")),
    "batch": lambda b: b.delete_many(["b/d/k", "b/n"]),
    "folders": lambda b: b._folders.find("h") and b._folders.rename("h/d", "h/x/" + b.serial),
}


@pytest.mark.parametrize("name", FUZZED)
def test_damaged_replies_end_in_a_result_or_an_os_error(server, name, monkeypatch):
    rng, backend, failures, now = random.Random(name), connect(server, project="p"), 0, [0.0]
    backend.retry = Retry(1, clock=lambda: now[0], sleep=lambda _: now.__setitem__(0, now[0] + 99))
    real = backend._client.transport.request

    def request(*arguments, **keywords):
        response = real(*arguments, **keywords)
        return damage(response, rng) if rng.random() < 0.6 else response

    monkeypatch.setattr(backend._client.transport, "request", request)
    server.inject(Fault(kind="rewrite", rewrite_step=2))
    for round_number in range(100):
        server.put("b", "d/k", b"old", metadata={"a": "1"}, kms_key_name="key")
        server.put("h", "d/k", b"old")
        backend.serial = str(round_number)
        backend._folders.forget("h")
        try:
            FUZZED[name](backend)
        except OSError:
            failures += 1
    assert failures < 100 and (failures or name == "batch")  # A batch returns its errors.
