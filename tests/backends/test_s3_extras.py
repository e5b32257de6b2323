"""What S3 offers beyond the backend interface, and what s3fs's keywords ask of it."""

import base64
import multiprocessing
import warnings
from datetime import UTC, datetime, timedelta
from urllib.parse import urlsplit

import boto3
import botocore.session
import pytest
from botocore.credentials import DeferredRefreshableCredentials

import warmfs
from tests.backends.test_s3_writes import LARGE, commits, connect, put, sizes
from tests.s3_server import S3Server
from warmfs._util.checksums import CRCS
from warmfs.errors import ChecksumError, FileChangedError, UnsupportedError
from warmfs.filesystems.s3._backend import S3Backend
from warmfs.plugins import WriteRequest


@pytest.fixture
def server():
    with S3Server() as server:
        server.client.create_bucket(Bucket="bkt")
        yield server
        assert server.uploads("bkt") == []


@pytest.fixture
def backend(server):
    return connect(server)


@pytest.fixture
def versioned(server):
    server.client.put_bucket_versioning(Bucket="bkt", VersioningConfiguration={"Status": "Enabled"})


def test_the_official_client_has_the_same_keys_and_endpoint(server, backend, tmp_path):
    server.put("bkt/f", b"data")
    client = backend.official_client()
    assert (client is backend.official_client(), server.log) == (True, [])
    client.download_file("bkt", "f", str(tmp_path / "f"))
    assert (tmp_path / "f").read_bytes() == b"data"
    assert {seen.key for seen in server.log} == {"testing"}


def test_an_anonymous_official_client_signs_nothing(server):
    server.put("bkt/f", b"data", ACL="public-read")
    client = S3Backend(endpoint_url=server.url, anon=True).official_client()
    assert client.get_object(Bucket="bkt", Key="f")["Body"].read() == b"data"
    assert [seen.key for seen in server.log] == [None]


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [lambda session: session, boto3.Session], ids=["core", "boto3"])
def test_the_official_client_follows_a_refresh(server, wrap):
    expiry = (datetime.now(UTC) + timedelta(minutes=5)).isoformat()
    keys = {"access_key": "testing", "secret_key": "testing", "expiry_time": expiry}
    session = botocore.session.Session()
    session._credentials = DeferredRefreshableCredentials(lambda: keys, "test")
    given = wrap(botocore_session=session) if wrap is boto3.Session else session
    client = S3Backend(endpoint_url=server.url, session=given).official_client()
    for token in ("one", "two"):
        keys["token"] = token
        client.head_bucket(Bucket="bkt")
    assert [seen.headers["x-amz-security-token"] for seen in server.log] == ["one", "two"]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_gets_an_official_client_of_its_own(backend):
    parents = backend.official_client()

    def check():
        assert backend.official_client() is not parents

    child = multiprocessing.get_context("fork").Process(target=check)
    child.start()
    child.join()
    assert child.exitcode == 0


def versions(backend, path, **options):
    return [
        (stat.path + "/" * stat.is_dir, stat.details.get("VersionId"), stat.details.get("IsLatest"))
        for stat in backend.list_versions(path, **options)
    ]


@pytest.mark.usefixtures("versioned")
def test_list_versions(server, backend):
    names = ["d", "d", "d.txt", "d/a b", "d/a b", "d/gone", "d/sub/x"]
    ids = [server.put(f"bkt/{name}", b"data")["VersionId"] for name in names]
    server.client.delete_object(Bucket="bkt", Key="d/gone")
    own = [("bkt/d", ids[1], True), ("bkt/d", ids[0], False)]
    inside = [("bkt/d/a b", ids[4], True), ("bkt/d/a b", ids[3], False)]
    gone = ("bkt/d/gone", ids[5], False)
    assert versions(backend, "bkt/d/a b") == inside
    assert versions(backend, "bkt/d") == [*own, ("bkt/d/sub/", None, None), *inside, gone]
    deep = ("bkt/d/sub/x", ids[6], True)
    assert versions(backend, "bkt/d", recursive=True) == [*own, *inside, gone, deep]
    assert versions(backend, "bkt/none") == []


@pytest.mark.usefixtures("versioned")
def test_list_versions_follows_pages_and_retries(server, backend):
    ids = [server.put(f"bkt/{name}", b"data")["VersionId"] for name in "aaab"]
    events = backend._client._client.meta.events
    events.register("provide-client-params.s3", lambda params, **_: {**params, "MaxKeys": 2})
    server.fail(status=500)
    assert [version for _, version, _ in versions(backend, "bkt")] == [*ids[2::-1], ids[3]]
    assert [seen.status for seen in server.log] == [500, 200, 200]


@pytest.mark.usefixtures("versioned")
def test_tags(server, backend):
    old = server.put("bkt/f", b"old", Tagging="age=old")["VersionId"]
    server.put("bkt/f", b"new")
    backend.set_tags("bkt/f", {"a b": "c=d"})
    assert backend.get_tags("bkt/f") == {"a b": "c=d"}
    assert backend.get_tags("bkt/f", old) == {"age": "old"}
    backend.set_tags("bkt/f", {})
    assert backend.get_tags("bkt/f") == {}
    with pytest.raises(FileNotFoundError):
        backend.get_tags("bkt/none")


@pytest.mark.slow
@sizes
def test_tags_survive_though_a_head_does_not_count_them(server, backend, data):
    server.put("bkt/f", data, Tagging="a=b")
    server.fail("HEAD", times=99, edit=lambda reply: reply.headers.remove("x-amz-tagging-count"))
    put(backend, "bkt/f", b"+", "append")
    backend.copy(backend.stat("bkt/f"), WriteRequest("bkt/g", "create"))
    backend.copy(backend.stat("bkt/f"), WriteRequest("bkt/h", options={"content_type": "a/b"}))
    assert [backend.get_tags(f"bkt/{name}") for name in "fgh"] == [{"a": "b"}] * 3


@sizes
@pytest.mark.parametrize("right", ["GetObjectTagging", "PutObjectTagging"])
def test_an_append_without_the_right_to_keep_tags_says_so(server, backend, caplog, data, right):
    server.put("bkt/f", data, Tagging="a=b")
    server.fail("HEAD", edit=lambda response: response.headers.set("x-amz-tagging-count", 1))
    if right == "GetObjectTagging":
        server.allow = lambda seen: "tagging" not in seen.query
    else:
        server.allow = lambda seen: "x-amz-tagging" not in seen.headers
    put(backend, "bkt/f", b"+", "append")
    assert server.get("bkt/f") == data + b"+"
    assert f"'bkt/f' loses its tags: keeping them needs s3:{right}" in caplog.text


@sizes
@pytest.mark.parametrize("mode", ["overwrite", "create", "append"])
@pytest.mark.parametrize("lose_reply", [False, True])
@pytest.mark.usefixtures("versioned")
def test_a_writer_knows_the_version_that_it_made(server, backend, data, mode, lose_reply):
    if mode != "create":
        server.put("bkt/f", b"old")
    server.fail(when=commits, lose_reply=lose_reply)
    writer = backend.open_writer(WriteRequest("bkt/f", mode))
    writer.write(memoryview(data))
    assert writer.result is None
    writer.commit()
    made, found = writer.result, backend.stat("bkt/f")
    assert (made.path, made.size, made.version) == (found.path, found.size, found.version)
    assert made.details["VersionId"] == found.details["VersionId"] is not None


def test_a_writer_does_not_claim_a_later_append(server, backend):
    server.fail("PUT", lose_reply=True, after=lambda: put(backend, "bkt/f", b"2", "append"))
    writer = backend.open_writer(WriteRequest("bkt/f", "append"))
    writer.write(memoryview(b"1"))
    writer.commit()
    assert (server.get("bkt/f"), writer.result) == (b"12", None)


@pytest.mark.parametrize(
    "bucket",
    [
        "bkt",
        "arn:aws:s3:eu-west-1:123456789012:accesspoint/point",
        "arn:aws-cn:s3:cn-north-1:123456789012:accesspoint:point",
        "arn:aws:s3::123456789012:accesspoint/alias.mrap",
        "arn:aws:s3-object-lambda:eu-west-1:123456789012:accesspoint/point",
        "arn:aws:s3-outposts:eu-west-1:123456789012:outpost/op-1/accesspoint/point",
        "arn:aws:s3-outposts:eu-west-1:123456789012:outpost/op-1/bucket/name",
    ],
)
def test_an_arn_is_one_bucket(bucket):
    assert S3Backend.split_bucket(bucket) == (bucket, "")
    assert S3Backend.split_bucket(f"{bucket}/accesspoint/a/b") == (bucket, "accesspoint/a/b")


@pytest.mark.parametrize(
    ("bucket", "style", "start"),
    [
        ("bkt", None, "bkt.s3.af-south-1.amazonaws.com/f"),
        ("b.k.t", None, "s3.af-south-1.amazonaws.com/b.k.t/f"),
        ("bkt", "path", "s3.af-south-1.amazonaws.com/bkt/f"),
    ],
)
def test_a_signed_url_is_on_the_host_of_the_buckets_region(bucket, style, start):
    """Signing sends nothing."""
    backend = S3Backend(config_kwargs={"s3": {"addressing_style": style}} if style else {})
    url = urlsplit(backend._client.presign("get_object", f"{bucket}/f", 60, "af-south-1", {}))
    assert url.netloc + url.path == start
    assert "Credential=testing%2F" in url.query and "%2Faf-south-1%2F" in url.query


def with_crc64(data):
    def edit(response):
        response.headers.remove("x-amz-checksum-crc32")
        crc = CRCS["crc64nvme"].extend(data, 0).to_bytes(8)
        response.headers["x-amz-checksum-crc64nvme"] = base64.b64encode(crc).decode()

    return edit


@pytest.mark.parametrize("data", [b"small", LARGE[:600_000]], ids=["small", "larger"])
def test_a_read_is_held_to_a_crc64nvme(server, data):
    server.put("bkt/good", data)
    server.put("bkt/bad", b"?" + data[1:])
    server.fail(edit=with_crc64(data), times=99)
    fs = warmfs.filesystem("s3", **server.options)
    assert fs.cat_file("bkt/good") == data
    with pytest.raises(ChecksumError):
        fs.cat_file("bkt/bad")


def test_an_append_holds_its_download_to_a_crc64nvme(server, backend):
    server.put("bkt/f", b"old")
    server.fail("GET", edit=lambda reply: (with_crc64(b"old")(reply), reply.set_data(b"bad")))
    put(backend, "bkt/f", b"+", "append")
    assert server.get("bkt/f") == b"old+"


def test_a_write_can_carry_a_crc64nvme(server, backend):
    put(backend, "bkt/f", b"123456789", ChecksumAlgorithm="CRC64NVME")
    check_value = base64.b64encode(bytes.fromhex("ae8b14860a799888")).decode()
    assert server.log[0].headers["x-amz-checksum-crc64nvme"] == check_value


def test_a_filesystems_conditions_apply_to_its_writes(server):
    backend = connect(server, s3_additional_kwargs={"IfNoneMatch": "*"})
    put(backend, "bkt/f", b"first")
    with pytest.raises(FileExistsError):
        put(backend, "bkt/f", b"second")
    with pytest.raises(FileChangedError):
        put(connect(server, s3_additional_kwargs={"IfMatch": '"other"'}), "bkt/f", b"second")
    assert server.get("bkt/f") == b"first"


def test_a_copy_honours_conditions_on_its_source(server, backend):
    etag = server.put("bkt/f", b"data")["ETag"]
    source, past, future = backend.stat("bkt/f"), "2001-01-01", datetime(2999, 1, 1)
    for name, true, false in [
        ("CopySourceIfMatch", etag, "other"),
        ("CopySourceIfNoneMatch", "other", etag),
        ("CopySourceIfModifiedSince", past, future),
        ("CopySourceIfUnmodifiedSince", future, past),
    ]:
        with pytest.raises(OSError, match=name):
            backend.copy(source, WriteRequest("bkt/no", options={name: false}))
        backend.copy(source, WriteRequest(f"bkt/{name}", options={name: true}))
    assert server.client.list_objects_v2(Bucket="bkt")["KeyCount"] == 5


def test_a_copy_can_preserve_the_etag(server, backend):
    put(backend, "bkt/f", LARGE)
    source = backend.stat("bkt/f")
    backend.copy(source, WriteRequest("bkt/g", options={"preserve_etag": True}))
    assert backend.stat("bkt/g").version == source.version
    assert server.get("bkt/g") == LARGE


@pytest.mark.slow
def test_one_write_can_decline_to_pay(server):
    backend = connect(server, requester_pays=True)
    for _ in range(4):  # The later ones are made from a pattern.
        put(backend, "bkt/f", b"", requester_pays=False)
    put(backend, "bkt/f", b"")
    assert ["x-amz-request-payer" in seen.headers for seen in server.log] == [False] * 4 + [True]


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("Taging", "did you mean 'Tagging'"),
        ("storage_class", "did you mean 'StorageClass'"),
        ("ChecksumSHA256", "checksum of its own"),
        ("Colour", "has no effect$"),
    ],
)
def test_an_option_that_is_dropped_is_reported(name, advice):
    with pytest.warns(UserWarning, match=advice):
        backend = S3Backend(s3_additional_kwargs={name: "x"})
    with pytest.warns(UserWarning, match=advice):
        backend.open_writer(WriteRequest("bkt/f", options={name: "x"})).abort()


def test_keywords_that_only_tune_are_dropped_quietly():
    names = ["max_concurrency", "fill_cache", "auto_mkdir", "consistency", "callback", "block"]
    with warnings.catch_warnings(action="error"):
        S3Backend().open_writer(WriteRequest("bkt/f", options=dict.fromkeys(names, 1))).abort()


@pytest.mark.parametrize("options", [{"WriteOffsetBytes": 3}, {"IfNoneMatch": '"etag"'}])
def test_an_option_whose_loss_would_replace_the_object_is_refused(options):
    with pytest.raises(UnsupportedError, match=next(iter(options))):
        S3Backend().open_writer(WriteRequest("bkt/f", options=options))


def test_a_misspelt_storage_option_gets_the_nearest_name():
    with pytest.raises(ValueError, match="did you mean 'endpoint_url'"):
        S3Backend(endpointurl="x")
