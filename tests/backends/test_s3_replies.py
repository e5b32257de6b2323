"""Replies that are not S3's, or are malformed, end quickly in an `OSError` that says so."""

import errno
import random
import re

import pytest

from tests.backends.test_s3 import read
from tests.backends.test_s3_writes import LARGE, commits, connect, put
from tests.s3_server import S3Server
from warmfs.errors import TransientError
from warmfs.plugins import ListRequest, Retry, WriteRequest
from warmfs.plugins._http import Response

PAGE = b"<!DOCTYPE html><html><body>Please log in<br></body></html>"


@pytest.fixture
def server():
    with S3Server() as server:
        server.client.create_bucket(Bucket="bkt")
        server.put("bkt/d/f", b"data", Tagging="a=b")
        yield server


@pytest.fixture
def backend(server):
    return connect(server)


def answer(server, body, status=200, headers=(), **match):
    """Send this in place of serving the request."""

    def edit(response):
        response.headers.update(dict(headers))
        response.set_data(body)

    return server.fail(status=status, edit=edit, times=99, **match)


def copy(backend, mode="overwrite"):
    backend.copy(backend.stat("bkt/d/f"), WriteRequest("bkt/g", mode))


def delete_many(backend):
    for error in backend.delete_many(["bkt/d/f", "bkt/other"]).values():
        raise error


def is_change(seen):
    return seen.method not in ("GET", "HEAD")


def is_part(seen):
    return "partNumber" in seen.query


CHANGES = {
    "put": (lambda backend: put(backend, "bkt/g", b"data"), is_change),
    "start": (lambda backend: put(backend, "bkt/g", LARGE), is_change),
    "part": (lambda backend: put(backend, "bkt/g", LARGE), is_part),
    "complete": (lambda backend: put(backend, "bkt/g", LARGE), commits),
    "copy": (copy, is_change),
    "copy a part": (lambda backend: copy(backend, "create"), is_part),
    "delete": (lambda backend: backend.delete("bkt/d/f"), is_change),
    "delete many": (delete_many, is_change),
    "make a bucket": (lambda backend: backend.make_directory("new", {}), is_change),
    "remove a bucket": (lambda backend: backend.remove_directory("bkt"), is_change),
    "set tags": (lambda backend: backend.set_tags("bkt/d/f", {"c": "d"}), is_change),
}


@pytest.mark.parametrize("name", CHANGES)
def test_only_a_reply_of_s3_acknowledges_a_change(server, backend, name):
    change, when = CHANGES[name]
    replies = {PAGE: "an HTML page", b"{}": "not well-formed", b"<ok/>": "named 'ok'"}
    if name not in ("complete", "copy", "copy a part"):  # S3 itself may cut these to nothing.
        replies[b""] = "empty|no ETag"
    for body, cause in replies.items():
        server.faults.clear()
        # A static page has an ETag too.
        fault = answer(server, body, headers={"ETag": '"page"'} if body else {}, when=when)
        with pytest.raises(OSError, match=f"{server.url}.*({cause})") as raised:
            change(backend)
        assert (raised.value.errno, 99 - fault.times <= 3) == (errno.EPROTO, True)


def test_a_web_servers_404_does_not_mean_deleted(server, backend):
    answer(server, PAGE, 404, when=is_change)
    assert set(backend.delete_many(["bkt/d/f"])) == {"bkt/d/f"}


@pytest.mark.parametrize("status", [301, 302, 307, 308])
@pytest.mark.parametrize("region", [{}, {"x-amz-bucket-region": "eu-west-1"}])
def test_a_redirect_loop_ends(server, backend, status, region):
    answer(server, b"", status, {"Location": server.url, **region})
    for call in (
        lambda: backend.stat("bkt/d/f"),
        lambda: backend.stat("bkt"),
        lambda: read(backend, "bkt/d/f"),
        lambda: backend.list(ListRequest("bkt")),
        lambda: put(backend, "bkt/g", b""),
    ):
        server.log.clear()
        with pytest.raises(OSError, match="redirect"):
            call()
        assert len(server.log) <= 4


def listing(*elements):
    return f"<ListBucketResult>{''.join(elements)}</ListBucketResult>".encode()


def entry(key="d/f", size="1", date="2020-01-01T00:00:00Z"):
    fields = {"Key": key, "Size": size, "LastModified": date}
    inner = "".join(f"<{name}>{text}</{name}>" for name, text in fields.items() if text)
    return f"<IsTruncated>false</IsTruncated><Contents>{inner}</Contents>"


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (listing(entry(size=None)), "no size"),
        (listing(entry(size="-1")), "no size"),
        (listing(entry(size="many")), "malformed field"),
        (listing(entry(date="today")), "malformed field"),
        (listing(entry(key=None)), "without a name"),
        (listing(entry(key="precious")), "'precious', which lies outside"),
        (listing(entry(key="d/\x01")), "not well-formed"),
        (listing(entry(key="d/f</Key><Key>d/g")), "repeats the field Key"),
        (listing(), "whether it is complete"),
    ],
)
def test_a_malformed_listing_names_its_fault(server, backend, body, cause):
    answer(server, body)
    with pytest.raises(OSError, match=cause) as raised:
        backend.list(ListRequest("bkt/d"))
    assert (raised.value.errno, len(server.log)) == (errno.EPROTO, 1)


@pytest.mark.parametrize("tokens", ["a", "ab"])
@pytest.mark.parametrize(
    "call",
    [
        lambda backend: backend.remove_directory("bkt/d"),
        lambda backend: list(backend.list_versions("bkt")),
    ],
    ids=["rmdir", "versions"],
)
def test_a_repeated_page_token_ends_the_listing(server, backend, tokens, call):
    def edit(response):
        token = tokens[len(server.log) % len(tokens)]
        names = ("NextContinuationToken", "NextKeyMarker")
        fields = [f"<{name}>{token}</{name}>" for name in names]
        response.set_data(listing("<IsTruncated>true</IsTruncated>", *fields))

    server.fail(status=200, edit=edit, times=99)
    with pytest.raises(OSError, match="repeats a page token"):
        call(backend)
    assert len(server.log) == len(tokens) + 1


@pytest.mark.parametrize(
    "call",
    [
        lambda backend: backend.stat("none"),
        lambda backend: read(backend, "none/f"),
        lambda backend: put(backend, "none/f", b""),
        lambda backend: list(backend.list_versions("none")),
    ],
)
def test_a_missing_bucket_is_called_a_bucket(server, backend, call):
    with pytest.raises(FileNotFoundError, match=f"No such bucket 'none' at {server.url}"):
        call(backend)


ROUNDS = 40
JUNK = ["", "-1", "1e999", "9" * 5000, "²", "%", "<x/>", "0001-01-01T00:00:00+23:59", "W/", "*"]
FUZZED = {
    "stat": lambda backend: backend.stat("bkt/d/f"),
    "list": lambda backend: backend.list(ListRequest("bkt/d")),
    "directories": lambda backend: backend.list(ListRequest("bkt")),
    "buckets": lambda backend: backend.list(ListRequest("")),
    "versions": lambda backend: list(backend.list_versions("bkt/d/f")),
    "tags": lambda backend: backend.get_tags("bkt/d/f"),
    "append": lambda backend: put(backend, "bkt/d/f", b"+", "append"),
    "copy": copy,
    "copy in parts": lambda backend: copy(backend, "create"),
    "metadata": lambda backend: backend.set_metadata("bkt/d/f", {"a": "b"}, {}),
    "delete many": delete_many,
}


def mutate(reply, dice):
    status, headers, body = reply.status, dict(reply.headers), reply.body.decode()
    texts = list(re.finditer(r"(?<=>)[^<]+(?=<)", body))
    leaves = list(re.finditer(r"<(\w+)>[^<]*</\1>", body))
    kind = dice.choice(["status", "drop", "header", "header", "cut"] + ["field"] * 6 * bool(texts))
    if kind == "status":
        status = dice.choice([200, 201, 204, 206, 301, 304, 400, 403, 404, 409, 412, 416])
    elif kind == "drop":
        del headers[dice.choice(sorted(headers))]
    elif kind == "header":
        headers[dice.choice(sorted(headers))] = dice.choice(JUNK)
    elif kind == "cut":
        body = body[: dice.randrange(len(body) + 1)]
    else:
        found = dice.choice(texts + leaves)
        body = body[: found.start()] + dice.choice([*JUNK, found[0] * 2]) + body[found.end() :]
    return Response(status, headers, body.encode())


@pytest.mark.slow
@pytest.mark.parametrize("name", FUZZED)
def test_a_mutated_reply_gives_a_result_or_an_oserror(server, backend, monkeypatch, name):
    """The server's real replies are recorded once, and then replayed with one of them changed."""
    transport, recorded = backend._client.transport, []
    send = transport.request

    def record(*arguments, **keywords):
        recorded.append(send(*arguments, **keywords))
        return recorded[-1]

    monkeypatch.setattr(transport, "request", record)
    FUZZED[name](backend)
    backend.retry = Retry(deadline=0)

    def replay(*arguments, **keywords):
        if not replies:
            raise TransientError("the recording has ended")
        return replies.pop(0)

    monkeypatch.setattr(transport, "request", replay)
    dice, failures = random.Random(name), 0
    for _ in range(ROUNDS):
        replies = list(recorded)
        index = dice.randrange(len(replies))
        replies[index] = mutate(replies[index], dice)
        try:
            FUZZED[name](backend)
        except OSError:
            failures += 1
    assert 0 < failures < ROUNDS
