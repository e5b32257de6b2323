"""What S3's documentation and clients say beyond the ordinary, and how other stores differ."""

import asyncio
import errno
import itertools
import zlib
from datetime import UTC, datetime, timedelta

import botocore.session
import pytest
from botocore.credentials import DeferredRefreshableCredentials

import warmfs
from tests.backends.test_s3 import read
from tests.backends.test_s3_writes import LARGE, commits, connect, put, sizes
from tests.s3_server import S3Server
from tests.support import content
from warmfs.errors import ChecksumError, TransientError
from warmfs.filesystems.s3 import _changes, _source, _upload
from warmfs.filesystems.s3._backend import S3Backend
from warmfs.filesystems.s3._objects import encode_crc
from warmfs.plugins import ListRequest, WriteRequest, _parts
from warmfs.plugins._parts import BUFFER_SIZE


@pytest.fixture
def server():
    with S3Server() as server:
        server.client.create_bucket(Bucket="bkt")
        server.put("bkt/f", b"data")
        yield server
        assert server.uploads("bkt") == []


@pytest.fixture
def backend(server):
    return connect(server)


def methods(server):
    found = [seen.method for seen in server.log]
    server.log.clear()
    return found


def damage(response, data=b"dada"):
    """The CRC is left out, as MinIO does with every range."""
    response.headers.remove("x-amz-checksum-crc32")
    response.set_data(data)


def with_crc(response):
    """As AWS answers a range that covers the object. Under KMS, the ETag is no MD5."""
    response.headers["x-amz-checksum-crc32"] = encode_crc(zlib.crc32(b"data"))
    response.headers["etag"] = '"other"'


@pytest.mark.parametrize("listed", [False, True])
def test_a_damaged_small_object_is_fetched_again(server, listed):
    fs = warmfs.filesystem("s3", **server.options)
    if listed:
        fs.ls("bkt")
        server.log.clear()
    server.fail("GET", edit=damage)
    assert fs.cat_file("bkt/f") == fs.cat_file("bkt/f") == b"data"
    assert methods(server) == ["GET", "GET"]


def test_a_small_object_is_held_to_the_crc_in_its_reply(server):
    fs = warmfs.filesystem("s3", **server.options, local_expiry_check=True)
    server.fail("GET", edit=lambda response: (damage(response), with_crc(response)))
    server.fail("GET", edit=with_crc)
    assert fs.cat_file("bkt/f") == b"data"
    assert methods(server) == ["GET", "GET"]


def test_lasting_damage_delivers_nothing(server):
    fs = warmfs.filesystem("s3", **server.options)
    server.fail("GET", edit=damage, times=8)
    with pytest.raises(ChecksumError):
        fs.cat_file("bkt/f", 0, 1)
    assert (warmfs.stats().cached_bytes, methods(server)) == (0, ["GET", "GET", "HEAD"] * 4)
    server.fail("GET", edit=damage)
    server.fail("GET", edit=lambda response: damage(response, b"tada"))
    assert (fs.cat_file("bkt/f"), methods(server)) == (b"data", ["GET"] * 3)


@pytest.mark.parametrize("has_crc", [False, True])
def test_an_etag_that_is_no_md5_is_not_damage(server, has_crc):
    def edit(response):
        response.headers["etag"] = f'"{"0" * 32}"'
        if response.status_code == 206 or not has_crc:
            response.headers.remove("x-amz-checksum-crc32")

    fs = warmfs.filesystem("s3", **server.options, local_expiry_check=True)
    server.fail(edit=edit, times=99)
    assert (fs.cat_file("bkt/f"), methods(server)) == (b"data", ["GET", "GET", "HEAD"])
    warmfs.clear_cache()
    assert (fs.cat_file("bkt/f"), methods(server)) == (b"data", ["GET", "HEAD"][: 1 + has_crc])


@pytest.mark.parametrize("size", [100, 600 << 10])
def test_a_gateway_that_serves_only_get_can_be_read(server, size):
    def edit(response):
        response.headers["etag"] = '"no-md5"'
        response.headers.remove("x-amz-checksum-crc32")

    server.put("bkt/k", data := content(size))
    fs = warmfs.filesystem("s3", **server.options, local_expiry_check=True)
    server.fail("HEAD", status=501, code="NotImplemented", times=99)
    server.fail("GET", edit=edit, times=99)
    assert (fs.cat_file("bkt/k"), methods(server).count("HEAD")) == (data, 1)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["cat_file", "handle", "get", "coroutine"])
@pytest.mark.parametrize("block_size", [0, 64 << 10, 256 << 10, 1 << 20, 8 << 20])
@pytest.mark.parametrize("size", [100 << 10, 600 << 10])
def test_every_whole_read_is_verified_at_any_block_size(server, tmp_path, size, block_size, how):
    def flip(response):
        damage(response, bytes([response.get_data()[0] ^ 1]) + response.get_data()[1:])

    def read_whole():
        if how == "handle":
            with fs.open("bkt/k") as file:
                return b"".join(iter(lambda: file.read(50_000), b""))
        if how == "get":
            return fs.get_file("bkt/k", tmp_path / "k") or (tmp_path / "k").read_bytes()
        return fs.cat_file("bkt/k") if how == "cat_file" else asyncio.run(fs._cat_file("bkt/k"))

    warmfs.configure(block_size=block_size)
    server.put("bkt/k", data := content(size), ChecksumAlgorithm="CRC32")
    fs = warmfs.filesystem("s3", **server.options)
    server.fail("GET", edit=flip)
    try:
        assert read_whole() == data
    except ChecksumError:
        assert how == "handle"  # It has returned bytes, so it cannot start again.
    assert (read_whole(), warmfs.stats().checksum_failures) == (data, 1)


@pytest.mark.parametrize(
    "code", ["PriorRequestNotComplete", "RequestTimeoutException", "TooManyRequestsException"]
)
def test_what_botocore_retries_is_transient(server, backend, code):
    server.fail(status=400, code=code)
    with pytest.raises(TransientError):
        read(backend, "bkt/f")


@pytest.mark.parametrize(
    "operation", [S3Backend.stat, lambda backend, path: put(backend, path, b"+", "append")]
)
def test_a_refused_head_gets_its_reason_from_a_get(server, backend, operation):
    server.fail(status=400, code="ExpiredToken", times=99)
    with pytest.raises(PermissionError, match="ExpiredToken"):
        operation(backend, "bkt/f")


def test_a_version_that_is_a_delete_marker_is_missing(server, backend):
    server.fail(status=405, edit=lambda response: response.headers.set("Last-Modified", "today"))
    with pytest.raises(FileNotFoundError):
        backend.stat("bkt/f", "marker")


def renewing(server, fetch, method="test"):
    session = botocore.session.Session()
    session._credentials = DeferredRefreshableCredentials(fetch, method)
    return warmfs.filesystem("s3", endpoint_url=server.url, session=session, cache_timeout=0)


def keys(token, minutes=60):
    expiry = (datetime.now(UTC) + timedelta(minutes=minutes)).isoformat()
    return {"access_key": "testing", "secret_key": "testing", "token": token, "expiry_time": expiry}


@pytest.mark.slow
@pytest.mark.parametrize("renewable", [False, True])
@pytest.mark.parametrize(
    "use",
    [
        lambda fs: fs.cat_file("bkt/f") == b"data",
        lambda fs: fs.size("bkt/f") == 4,
        lambda fs: fs.pipe_file("bkt/g", b"", "create") or fs.ls("bkt") == ["bkt/f", "bkt/g"],
    ],
    ids=["read", "stat", "write"],
)
def test_a_token_that_expires_early_is_renewed(server, use, renewable):
    tokens = iter(["old", "new" if renewable else "old", "old"])
    fs = renewing(server, lambda: keys(next(tokens)))

    def is_old(seen):
        return seen.headers["x-amz-security-token"] == "old"

    server.fail(when=is_old, status=400, code="ExpiredToken", times=99)
    if renewable:
        assert use(fs)
    else:
        with pytest.raises(OSError, match="ExpiredToken"):
            use(fs)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["iam-role", "container-role", "custom-process"])
def test_only_an_outage_of_the_metadata_service_is_waited_out(server, method):
    answers = itertools.chain([keys("old", minutes=5), {}], itertools.repeat(keys("new")))
    fs = renewing(server, lambda: next(answers), method)
    if method == "custom-process":
        with pytest.raises(PermissionError):
            fs.cat_file("bkt/f")
    else:
        assert fs.cat_file("bkt/f") == b"data"


@pytest.mark.slow
def test_a_directory_bucket_is_read_in_a_session(server, backend):
    bucket = "bkt--use1-az4--x-s3"
    server.secrets["session"] = "secret"
    session = """<CreateSessionResult><Credentials><SessionToken>token</SessionToken>
        <SecretAccessKey>secret</SecretAccessKey><AccessKeyId>session</AccessKeyId>
        <Expiration>2999-01-01T00:00:00Z</Expiration></Credentials></CreateSessionResult>"""

    def answer(body, **headers):
        def edit(response):
            assert response.status_code != 403  # The signature was right.
            response.status_code = 200
            response.headers.update(headers)
            response.set_data(body)

        return edit

    server.fail(when=lambda seen: "session" in seen.query, edit=answer(session))
    server.fail(path=f"{bucket}/d/f", edit=answer("data", etag='"e"'))
    server.fail(path=bucket, edit=answer("<R><KeyCount>0</KeyCount></R>"))
    assert read(backend, f"{bucket}/d/f").data == b"data"
    backend.list(ListRequest(f"{bucket}/d", prefix="f"))
    signers = [(seen.key, seen.headers.get("x-amz-s3session-token")) for seen in server.log]
    assert signers == [("testing", None), ("session", "token"), ("session", "token")]
    assert server.log[-1].query["prefix"] == "d/"


def empty_200(server, when):
    return server.fail(when=when, status=200, edit=lambda response: response.set_data(b""))


def test_an_empty_200_does_not_complete_an_upload(server, backend):
    fault = empty_200(server, commits)
    put(backend, "bkt/f", LARGE)
    assert (server.get("bkt/f") == LARGE, fault.times) == (True, 0)


@pytest.mark.parametrize("mode", ["overwrite", "create"])
def test_an_empty_200_is_not_a_copy(server, backend, mode):
    fault = empty_200(server, lambda seen: "x-amz-copy-source" in seen.headers)
    backend.copy(backend.stat("bkt/f"), WriteRequest("bkt/g", mode))
    assert (server.get("bkt/g"), fault.times) == (b"data", 0)


def test_a_wrong_checksum_of_the_whole_is_final(server, backend):
    server.fail(when=commits, status=400, code="BadDigest")
    with pytest.raises(ChecksumError):
        put(backend, "bkt/f", LARGE)
    assert server.get("bkt/f") == b"data"


def test_a_refused_body_is_no_lost_reply(server, backend):
    server.fail("PUT", status=400, code="RequestTimeout", after=lambda: server.put("bkt/g", b""))
    with pytest.raises(FileExistsError):
        put(backend, "bkt/g", b"ours", "create")


def test_a_bucket_of_another_account_exists(server, backend):
    server.fail("PUT", status=409, code="BucketAlreadyExists")
    with pytest.raises(FileExistsError):
        backend.make_directory("taken", {})


def test_a_404_for_a_batch_does_not_mean_deleted(server, backend):
    server.fail("POST", status=404, code="NotFound")
    assert backend.delete_many(["bkt/f", "none/f"]) == {}
    assert server.client.list_objects_v2(Bucket="bkt")["KeyCount"] == 0


@pytest.fixture
def growing_parts(monkeypatch):
    monkeypatch.setattr(_parts, "part_size", lambda number: BUFFER_SIZE * min(number, 2))


@pytest.mark.slow
def test_parts_of_equal_size(server, growing_parts):
    data = LARGE * 3
    put(backend := connect(server, fixed_upload_size=True), "bkt/f", data)
    parts = {s.query.get("partNumber"): int(s.headers.get("content-length", 0)) for s in server.log}
    assert [parts[number] for number in "1234"] == [BUFFER_SIZE] * 3 + [3000]
    assert server.get("bkt/f") == data
    assert backend.stat("bkt/f").checksum == ("crc32", zlib.crc32(data))


def test_too_many_parts_of_equal_size(server, growing_parts, monkeypatch):
    monkeypatch.setattr(_upload, "MAX_PARTS", 1)
    with pytest.raises(OSError, match="at most") as caught:
        put(connect(server, fixed_upload_size=True), "bkt/f", LARGE)
    assert (caught.value.errno, server.get("bkt/f")) == (errno.EFBIG, b"data")


def test_r2_needs_no_option():
    assert S3Backend(endpoint_url="https://account.r2.cloudflarestorage.com")._client.equal_parts
    assert not S3Backend()._client.equal_parts


@pytest.mark.slow
def test_copied_parts_are_equal_but_for_the_last(server, backend, monkeypatch):
    monkeypatch.setattr(_changes, "SINGLE_COPY_BYTES", 2**20)
    monkeypatch.setattr(_source, "COPY_PART_BYTES", 6 * 2**20)
    step = 5 * 2**20 + 2
    server.put("bkt/f", data := (LARGE * 2)[: 3 * step - 2])
    backend.copy(backend.stat("bkt/f"), WriteRequest("bkt/g"))
    ranges = {seen.headers.get("x-amz-copy-source-range") for seen in server.log} - {None}
    starts = range(0, len(data), step)
    assert ranges == {f"bytes={at}-{min(at + step, len(data)) - 1}" for at in starts}
    assert server.get("bkt/g") == data


def test_names_that_a_store_may_tidy_stay_out_of_batches(server, backend):
    odd = ["bkt/a//b", "bkt//a", "bkt/x/../a", "bkt/./a", "bkt/a/.. "]
    assert backend.delete_many([*odd, "bkt/.a/b..", "bkt/..."]) == {}
    assert [seen.path for seen in server.log] == ["bkt", *odd]


def test_a_move_to_another_name_of_the_same_object_is_refused(server):
    server.put("bkt//f", b"data")
    with pytest.raises(OSError, match="take this name for 'bkt/f'"):
        warmfs.filesystem("s3", **server.options).mv("bkt/f", "bkt//f", content_type="a/b")
    assert server.get("bkt/f") == b"data"


@sizes
@pytest.mark.parametrize(
    ("path", "error"), [("bkt/f/x/y", NotADirectoryError), ("bkt/d", IsADirectoryError)]
)
def test_minio_is_not_made_to_hide_an_object(server, backend, data, path, error):
    server.name = "MinIO"
    server.put("bkt/d/e/f", b"")
    source = backend.stat("bkt/f")
    with pytest.raises(error, match="hide"):
        put(backend, path, data)
    with pytest.raises(error, match="hide"):
        backend.copy(source, WriteRequest(path))
    assert server.client.list_objects_v2(Bucket="bkt")["KeyCount"] == 2


def test_what_the_check_for_minio_costs(server, backend, caplog):
    server.name = "MinIO"
    put(backend, "bkt/f/first", b"")
    assert "'bkt/f' is a file" in caplog.text
    server.log.clear()
    put(backend, "bkt/d/e/1", b"")
    assert methods(server) == ["HEAD", "HEAD", "GET", "PUT"]
    backend._client.overlaps._directories.update({"bkt/d": float("inf"), "bkt/d/e": float("inf")})
    server.allow = lambda seen: seen.method == "PUT"
    put(backend, "bkt/d/e/2", b"")
    assert methods(server) == ["GET", "PUT"]
