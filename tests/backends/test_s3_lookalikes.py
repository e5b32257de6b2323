"""Stores that take S3's requests and do something else with them, as the test server plays them."""

import gzip

import pytest

import warmfs
from tests.backends.test_s3 import read
from tests.backends.test_s3_writes import LARGE, commits, connect, put, sizes
from tests.s3_server import S3Server
from warmfs.errors import FileChangedError, TransientError, UnsupportedError
from warmfs.filesystems.s3 import _wire
from warmfs.filesystems.s3._backend import S3Backend
from warmfs.plugins import WriteRequest


@pytest.fixture
def server():
    with S3Server(like_ceph=True) as server:
        server.client.create_bucket(Bucket="bkt")
        server.put("bkt/f", b"old")
        yield server
        assert server.uploads("bkt") == []


@pytest.fixture
def backend(server):
    return connect(server)


def copies(seen):
    return "x-amz-copy-source" in seen.headers


def test_the_server_really_ignores_conditions(server, backend):
    backend._client.is_aws = True  # So that warmfs trusts it.
    put(backend, "bkt/f", LARGE, "create")
    assert server.get("bkt/f") == LARGE


@sizes
def test_conditions_hold_where_the_store_ignores_them(server, backend, data):
    stale = backend.stat("bkt/f").version
    put(backend, "bkt/f", data, if_version=stale)
    with pytest.raises(FileChangedError):
        put(backend, "bkt/f", data + b"!", if_version=stale)
    with pytest.raises(FileExistsError):
        put(backend, "bkt/f", data + b"!", "create")
    assert server.get("bkt/f") == data


def test_a_copy_that_must_be_new_replaces_nothing(server, backend):
    server.put("bkt/g", b"precious")
    with pytest.raises(FileExistsError):
        backend.copy(backend.stat("bkt/f"), WriteRequest("bkt/g", "create"))
    assert server.get("bkt/g") == b"precious"


@pytest.mark.parametrize("denied", [("HEAD",), ("HEAD", "GET")], ids=["may list", "may only write"])
def test_a_caller_who_may_not_look_can_still_create(server, backend, denied):
    server.allow = lambda seen: seen.method not in denied
    put(backend, "bkt/new", LARGE, "create")
    assert server.get("bkt/new") == LARGE
    with pytest.raises(FileExistsError):  # Without a listing, only the store can tell.
        put(backend, "bkt/f", b"small" if "GET" in denied else LARGE, "create")
    assert server.get("bkt/f") == b"old"


@pytest.mark.slow
def test_a_repeated_commit_is_checked_again(server, backend):
    server.fail(when=commits, status=503, code="SlowDown", after=lambda: server.put("bkt/g", b"1"))
    with pytest.raises(FileExistsError):
        put(backend, "bkt/g", LARGE, "create")
    assert server.get("bkt/g") == b"1"


@pytest.mark.slow
def test_a_large_append_starts_again_after_a_rival(server, backend):
    server.put("bkt/f", LARGE)
    server.fail(when=copies, after=lambda: server.put("bkt/f", LARGE + b"rival"))
    put(backend, "bkt/f", b"+", "append")
    assert server.get("bkt/f") == LARGE + b"rival+"


@pytest.mark.parametrize("mode", ["overwrite", "create"])
def test_a_copy_of_a_replaced_version_is_refused(server, backend, mode):
    source = backend.stat("bkt/f")
    server.put("bkt/f", b"new")
    with pytest.raises(FileChangedError):
        backend.copy(source, WriteRequest("bkt/g", mode))
    assert not any(map(copies, server.log))


@pytest.mark.parametrize("mode", ["overwrite", "create"])
def test_a_source_that_is_replaced_during_its_copy_is_noticed(server, backend, mode):
    server.fail(when=copies, before=lambda: server.put("bkt/f", b"new"))
    with pytest.raises(FileChangedError):
        backend.copy(backend.stat("bkt/f"), WriteRequest("bkt/g", mode))
    # A copy in parts is stopped before its commit, and one in a single request cannot be.
    assert server.client.list_objects_v2(Bucket="bkt")["KeyCount"] == (1 if mode == "create" else 2)


def test_the_spelling_of_if_match_is_learnt_once(server, backend):
    for _ in range(2):
        put(backend, "bkt/f", b"+", "append")
    puts = [(s.headers["if-match"][0] == '"', s.status) for s in server.log if s.method == "PUT"]
    assert (server.get("bkt/f"), puts) == (b"old++", [(True, 412), (False, 200), (False, 200)])


def test_a_store_that_refuses_every_if_match_says_so_at_once(server, backend):
    server.fail("PUT", status=412, code="PreconditionFailed", times=99)
    with pytest.raises(UnsupportedError, match="If-Match"):
        put(backend, "bkt/f", b"+", "append")
    assert sum(seen.method == "PUT" for seen in server.log) == 2


@sizes
def test_damage_is_noticed_by_a_store_that_ignores_crcs(server, backend, data):
    server.fail("PUT", edit_upload=lambda body: b"?" + body[1:])
    put(backend, "bkt/f", data)
    assert server.get("bkt/f") == data


@pytest.mark.slow
def test_tags_that_the_store_drops_are_put_back(backend):
    put(backend, "bkt/f", LARGE, Tagging="a=b%20c")
    put(backend, "bkt/f", b"+", "append")
    backend.set_metadata("bkt/f", {"colour": "red"}, {})
    backend.copy(backend.stat("bkt/f"), WriteRequest("bkt/g", options={"Tagging": "d=e"}))
    assert (backend.get_tags("bkt/f"), backend.get_tags("bkt/g")) == ({"a": "b c"}, {"d": "e"})


def test_a_store_that_checks_crcs_needs_no_md5(server, backend):
    server.like_ceph = False
    for _ in range(2):
        put(backend, "bkt/f", b"data")
    assert ["content-md5" in seen.headers for seen in server.log] == [True, False]


def test_the_version_of_an_upload_is_known_without_its_etag(backend):
    writer = backend.open_writer(WriteRequest("bkt/f"))
    writer.write(memoryview(LARGE))
    writer.commit()
    assert writer.result.version == backend.stat("bkt/f").version


@pytest.mark.parametrize("sent", [False, True])
def test_a_request_that_was_never_sent_is_no_lost_reply(server, backend, monkeypatch, sent):
    real = _wire.send

    def fail_once(transport, request, *rest):
        if request.method != "PUT":
            return real(transport, request, *rest)
        monkeypatch.undo()
        server.put("bkt/g", b"rival")
        error = TransientError("no connection")
        error.sent = sent
        raise error

    monkeypatch.setattr(_wire, "send", fail_once)
    with pytest.raises(OSError, match="whether it worked" if sent else "File exists"):
        put(backend, "bkt/g", b"ours", "create")


def test_an_append_keeps_the_stored_bytes_of_a_gzip_object(server, backend):
    server.inflates = True
    server.put("bkt/f", old := gzip.compress(b"1" * 1000), ContentEncoding="gzip")
    put(backend, "bkt/f", more := gzip.compress(b"2"), "append")
    assert server.get("bkt/f") == old + more


@pytest.fixture
def stored(server):
    """A gzip-encoded object of three blocks, on a store that inflates it."""
    server.like_ceph, server.inflates = False, True
    server.put("bkt/f", data := gzip.compress(LARGE[:600_000]), ContentEncoding="gzip")
    return data


@pytest.mark.parametrize("first", ["cat_file", "info", "ls"])
def test_a_gzip_object_is_read_as_its_stored_bytes(server, stored, first):
    fs = warmfs.filesystem("s3", **server.options)
    getattr(fs, first)("bkt" if first == "ls" else "bkt/f")
    assert fs.cat_file("bkt/f", 500_000, 500_010) == stored[500_000:500_010]
    assert (fs.cat_file("bkt/f") == stored, fs.size("bkt/f")) == (True, len(stored))
    assert fs.info("bkt/f")["ContentEncoding"] == "gzip"


def test_gzip_is_accepted_only_for_an_object_that_needs_it(server, backend, stored):
    server.put("bkt/plain", b"plain")
    for path in ("bkt/f", "bkt/f", "bkt/plain"):
        read(backend, path)
    assert [seen.headers.get("accept-encoding") for seen in server.log] == [
        None,
        "gzip",
        "gzip",
        None,
    ]


def test_what_a_proxy_has_compressed_is_not_taken_for_the_object(server, backend, stored):
    def compress(response):
        response.set_data(gzip.compress(response.get_data()))
        response.headers.update(
            {"Content-Encoding": "gzip", "ETag": "W/" + response.headers["ETag"]}
        )

    assert read(backend, "bkt/f").data == stored
    server.put("bkt/f", b"plain")
    server.fail(when=lambda seen: "accept-encoding" in seen.headers, edit=compress, times=9)
    assert read(backend, "bkt/f").data == b"plain"


def test_a_store_that_always_inflates_says_so(server, backend, stored):
    server.fail(times=99, edit=lambda response: response.headers.set("ETag", 'W/"weak"'))
    for call in (read, S3Backend.stat, lambda *arguments: put(*arguments, b"+", "append")):
        with pytest.raises(OSError, match="decompressed"):
            call(backend, "bkt/f")
