"""What the backend offers to gcsfs's users beyond reading and writing."""

import base64
import hashlib
import warnings

import pytest

import warmfs
from tests.backends.gcs_support import MIB, Backend, connect, kinds, listing, noise, write
from tests.stores import fresh_warmfs  # noqa: F401
from warmfs.plugins import WriteRequest
from warmfs.testing import Fault, GCSServer

LARGE = noise(8 * MIB + 300_000)
SIZES = pytest.mark.parametrize("data", [b"new", LARGE], ids=["small", "large"])


@pytest.fixture
def server():
    with GCSServer() as server:
        server.put("b", "k", b"old")
        yield server


@pytest.fixture
def backend(server):
    return connect(server)


@SIZES
@pytest.mark.parametrize("lost", [False, True])
@pytest.mark.parametrize("mode", ["overwrite", "create", "append"])
def test_a_writer_knows_the_generation_that_it_made(server, backend, data, mode, lost):
    name = "n" if mode == "create" else "k"
    last = ("upload", "upload_chunk", "multipart_complete", "compose")
    server.inject(Fault(kind=last, name=name, lose_reply=True, times=int(lost)))
    writer = backend.open_writer(WriteRequest(f"b/{name}", mode))
    writer.write(memoryview(data))
    assert writer.result is None
    writer.commit()
    made, stored = writer.result, backend.stat(f"b/{name}")
    assert (made.path, made.size, made.version) == (stored.path, stored.size, stored.version)
    assert made.details["generation"] == stored.details["generation"]


@SIZES
@pytest.mark.parametrize("where", ["filesystem", "write"])
def test_consistency_md5_gives_an_object_an_md5(server, data, where):
    option = {"consistency": "md5"}
    backend = connect(server, **(option if where == "filesystem" else {}))
    server.inject(Fault(kind="upload_chunk", short_308=MIB, times=1))
    write(backend, "b/k", data, **(option if where == "write" else {}))
    md5 = base64.b64encode(hashlib.md5(data).digest()).decode()
    assert (server.stat("b", "k")["md5Hash"], server.get("b", "k")) == (md5, data)
    assert len(data) < MIB or md5 in server.requests[-1].headers["x-goog-hash"]


def test_versions_are_listed(server, backend):
    server.create_bucket("v", versioning=True)
    names = ["d", "d", "d.txt", "d/a", "d/a", "d/gone", "d/sub/c"]
    made = [str(server.put("v", name, b"x")) for name in names]
    server.delete("v", "d/gone")
    server.inject(Fault(kind="list", status=503, times=1))
    server.inject(Fault(kind="list", page_size=2))

    def versions(path, recursive):
        found = backend.list_versions(path, recursive)
        return [(s.path, s.details.get("generation"), s.details.get("IsLatest")) for s in found]

    latest = [False, True, True, False, True, False, True]
    rows = [(f"v/{name}", *rest) for name, *rest in zip(names, made, latest, strict=True)]
    assert versions("v", True) == rows
    assert versions("v/d", False) == [*rows[:2], *rows[3:6], ("v/d/sub", None, None)]
    assert versions("v/d/a", True) == rows[3:5]
    assert versions("v/missing", True) == []


@pytest.mark.parametrize("token", ["anon", "secret", "person"])
def test_the_official_client_is_the_same_caller(token):
    with GCSServer(tls=True) as server:
        server.create_bucket("b", requester_pays=True)
        server.put("b", "k", b"data")
        server.grant(None if token == "anon" else token, "b", "get", "list")
        if token == "person":
            token = {"refresh_token": token, "client_id": "i", "client_secret": "s"}
            token["token_uri"] = server.token_url
        backend = connect(server, token=token, project="p", requester_pays=True)
        client = backend.official_client()
        server.expire_tokens()
        assert [blob.name for blob in client.list_blobs("b")] == ["k"]
        assert client.project == backend.project() == "p"
        assert server.requests[-1].token == backend.credentials().token
        assert server.requests[-1].headers["x-goog-user-project"] == "p"
        assert backend.official_client() is client
        client.close()


def test_a_refresh_can_be_forced(server):
    token = {"refresh_token": "r", "client_id": "i", "client_secret": "s"}
    backend = connect(server, token={**token, "token_uri": server.token_url})
    for _ in range(2):
        backend.refresh_credentials()
        backend.stat("b/k")
    assert kinds(server) == ["token", "stat"] * 2
    assert server.requests[1].token != server.requests[3].token == backend.credentials().token
    connect(server).refresh_credentials()
    assert len(server.requests) == 4


def test_a_listed_directory_has_gcsfs_keys(server, backend):
    server.put("b", "d/x", b"")
    assert listing(backend, "b")[0].details == {"bucket": "b", "storageClass": "DIRECTORY"}


@pytest.mark.parametrize(
    ("option", "advice"),
    [
        ({"cache_timout": 1}, "'cache_timout' is not a storage option.*mean 'cache_timeout'"),
        ({"tokn": "key.json"}, "mean 'token'"),
        ({"max_bytes": "1GiB"}, r"warmfs.configure\(max_bytes="),
        ({"session_kwargs": {"connector": 1}}, "session_kwargs_connector"),
        ({"consistency": "md-5"}, "consistency='md-5' is ignored"),
        ({"rcu_rapid_write": True}, "storage class"),
    ],
    ids=str,
)
def test_an_unknown_option_warns_at_the_callers_line(server, option, advice):
    with pytest.warns(UserWarning, match=advice) as caught:
        warmfs.filesystem("gs", token="anon", endpoint_url=server.url, **option)
    assert [warning.filename for warning in caught] == [__file__]


def test_an_unknown_write_option_warns(backend):
    with pytest.warns(UserWarning, match="'ContentType'.*mean 'content_type'"):
        write(backend, "b/k", b"", ContentType="x/y")
    with pytest.warns(UserWarning, match="fixed_key_metadata.*mean 'cache_control'"):
        write(backend, "b/k", b"", fixed_key_metadata={"cacheControl": "no-store"})


def test_gcsfs_tuning_options_are_accepted_in_silence(server):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        fs = warmfs.filesystem(
            "gs", token="anon", endpoint_url=server.url, block_size=1, consistency="size",
            secure_serialize=True, check_connection=False, cache_type="none", retry_timeout=1,
            parallel_upload=True, session_kwargs={"trust_env": True}, finalize_on_close=True,
        )  # fmt: skip
        fs.pipe_file("b/k", b"new", chunksize=1 << 20, consistency="crc32c", timeout=5)
        with fs.open("b/k", "ab", block_size=1, cache_type="none", finalize_on_close=True) as file:
            file.write(b"er")
    assert server.get("b", "k") == b"newer"
    assert Backend(token="anon", session_kwargs={"timeout": 3})._client.idle_timeout == 3


@SIZES
@pytest.mark.parametrize("mode", ["overwrite", "if_version", "append"])
def test_a_write_outlasts_the_limit_on_writes_to_one_name(server, backend, data, mode):
    server.create_bucket("b", write_interval=3600)
    version = backend.stat("b/k").version if mode == "if_version" else None

    def throttled(_):
        return any(request.status == 429 for request in server.requests)

    lifted = server.inject(Fault(when=throttled, before=lambda _: server.create_bucket("b")))
    write(backend, "b/k", data, "overwrite" if version else mode, version)
    assert lifted.fired and server.get("b", "k") == b"old" * (mode == "append") + data
