"""Changing S3, against moto."""

import random
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.s3_server import S3Server
from warmfs.errors import FileChangedError, UnsupportedError
from warmfs.filesystems.s3 import _changes, _source
from warmfs.filesystems.s3._backend import S3Backend
from warmfs.plugins import Retry, WriteRequest
from warmfs.plugins._parts import BUFFER_SIZE

LARGE = random.Random(0).randbytes(BUFFER_SIZE + 1000)
sizes = pytest.mark.parametrize("data", [b"small", LARGE], ids=["small", "large"])


def commits(seen):
    return (
        seen.method == "POST"
        if "uploadId" in seen.query
        else not seen.query and seen.method == "PUT"
    )


def connect(server, **options):
    backend = S3Backend(**server.options, **options)
    backend.retry = Retry(deadline=20, sleep=lambda seconds: None)
    return backend


def put(backend, path, data, mode="overwrite", if_version=None, **options):
    writer = backend.open_writer(WriteRequest(path, mode, if_version, options))
    try:
        writer.write(memoryview(data))
        writer.commit()
    except BaseException:
        writer.abort()
        raise


@pytest.fixture
def server():
    with S3Server() as server:
        server.client.create_bucket(Bucket="bkt")
        yield server
        assert server.uploads("bkt") == []


@pytest.fixture
def backend(server):
    return connect(server)


@sizes
def test_a_write_has_a_checksum_and_its_options(server, backend, data):
    put(backend, "bkt/f", data, content_type="a/b", Metadata={"k": "v"}, finalize_on_close=True)
    assert len(server.log) == (4 if data is LARGE else 1)
    assert server.get("bkt/f") == data
    assert server.log[-1].headers["x-amz-checksum-crc32"]
    found = server.client.head_object(Bucket="bkt", Key="f")
    assert (found["ContentType"], found["Metadata"]) == ("a/b", {"k": "v"})
    assert backend.stat("bkt/f").checksum == ("crc32", zlib.crc32(data))


@sizes
@pytest.mark.parametrize("mode", ["overwrite", "append"])
def test_an_abort_leaves_the_old_content(server, backend, data, mode):
    server.put("bkt/f", b"old")
    writer = backend.open_writer(WriteRequest("bkt/f", mode))
    writer.write(memoryview(data))
    writer.abort()
    assert server.get("bkt/f") == b"old"


@sizes
def test_damage_and_faults_are_retried(server, backend, data):
    server.fail("PUT", edit_upload=lambda body: b"?" + body[1:])
    server.fail(when=commits, status=503, code="SlowDown", times=2)
    put(backend, "bkt/f", data)
    assert server.get("bkt/f") == data
    assert sorted(seen.status for seen in server.log if seen.status != 200) == [400, 503, 503]


def test_the_content_type_is_guessed_from_the_name(server, backend):
    put(backend, "bkt/f.html", b"")
    put(backend, "bkt/f.html.gz", b"")
    assert [seen.headers.get("content-type") for seen in server.log] == ["text/html", None]


def test_a_failure_inside_a_200_is_a_failure(server, backend):
    server.fail(when=commits, status=200, code="InternalError")
    server.fail(when=commits, status=200, code="InvalidPart")
    with pytest.raises(OSError, match="InvalidPart"):
        put(backend, "bkt/f", LARGE)


def test_a_dead_store_meets_the_deadline(server, backend):
    now = [0.0]
    backend.retry = Retry(1, clock=lambda: now[0], sleep=lambda s: now.append(now.pop() + s))
    server.fail(status=500, times=99)
    with pytest.raises(TimeoutError):
        put(backend, "bkt/f", b"data")
    assert len(server.log) < 8


@pytest.mark.slow
@sizes
def test_conditions(server, backend, data):
    put(backend, "bkt/f", data, "create")
    assert backend.stat("bkt/f").details["metadata"] == {}
    with pytest.raises(FileExistsError):
        put(backend, "bkt/f", data + b"!", "create")
    version = backend.stat("bkt/f").version
    put(backend, "bkt/f", data + b"2", if_version=version)
    for path, mode in [("bkt/f", "overwrite"), ("bkt/f", "append"), ("bkt/none", "overwrite")]:
        with pytest.raises(FileChangedError):
            put(backend, path, data, mode, version)
    with pytest.raises(FileExistsError):
        put(backend, "bkt/f", b"", s3_additional_kwargs={"IfNoneMatch": "*"})
    assert server.get("bkt/f") == data + b"2"


def test_a_store_is_not_trusted_to_refuse_if_match_for_a_missing_object(server, backend):
    with pytest.raises(FileChangedError):
        put(backend, "bkt/none", b"data", if_version='"gone"')
    assert [seen.method for seen in server.log] == ["HEAD"]


def test_if_version_of_an_empty_object_with_an_odd_etag(server, backend):
    name = {"Bucket": "bkt", "Key": "f"}
    name["UploadId"] = server.client.create_multipart_upload(**name)["UploadId"]
    part = {"PartNumber": 1, "ETag": server.client.upload_part(**name, PartNumber=1)["ETag"]}
    server.client.complete_multipart_upload(**name, MultipartUpload={"Parts": [part]})
    found = backend.stat("bkt/f")
    assert found.version != found.details["ETag"]
    backend.copy(found, WriteRequest("bkt/g"))
    put(backend, "bkt/f", b"new", if_version=found.version)
    assert (server.get("bkt/f"), server.get("bkt/g")) == (b"new", b"")


@sizes
@pytest.mark.parametrize("mode", ["overwrite", "create", "if_version", "append"])
def test_a_lost_reply_is_a_success(server, backend, data, mode):
    version = None if mode == "create" else server.put("bkt/f", b"old")["ETag"]
    fault = server.fail(when=commits, lose_reply=True)
    if mode == "if_version":
        put(backend, "bkt/f", data, if_version=version)
    else:
        put(backend, "bkt/f", data, mode)
    assert (server.get("bkt/f"), fault.times) == (b"old" * (mode == "append") + data, 0)


def test_an_upload_that_someone_aborted_is_not_a_success(server, backend):
    def abort():
        upload = server.uploads("bkt")[0]["UploadId"]
        server.client.abort_multipart_upload(Bucket="bkt", Key="f", UploadId=upload)

    server.put("bkt/f", bytes(len(LARGE)))
    server.fail(when=commits, status=500, after=abort)
    server.fail(when=commits, status=404, code="NoSuchUpload")
    with pytest.raises(OSError, match="dropped"):
        put(backend, "bkt/f", LARGE)


def test_a_rival_with_the_same_bytes_is_not_our_success(server, backend):
    rival = connect(server)
    server.fail("PUT", status=500, after=lambda: put(rival, "bkt/f", b"x", "create"))
    with pytest.raises(OSError, match="whether it worked"):
        put(backend, "bkt/f", b"x", "create")
    server.fail("PUT", status=500, after=lambda: put(rival, "bkt/f", b"x", "append"))
    put(backend, "bkt/f", b"x", "append")
    assert server.get("bkt/f") == b"xxx"


@pytest.mark.parametrize("mode", ["create", "overwrite"])
def test_a_write_that_landed_and_was_replaced_is_not_called_refused(server, backend, mode):
    terms = {"if_version": server.put("bkt/f", b"old")["ETag"]} if mode == "overwrite" else {}
    server.fail("PUT", lose_reply=True, after=lambda: server.put("bkt/f", b"rival"))
    with pytest.raises(OSError, match="whether it worked"):
        put(backend, "bkt/f", b"ours", mode, **terms)
    assert server.get("bkt/f") == b"rival"


def test_a_throttled_write_that_is_then_beaten_is_refused(server, backend):
    server.fail("PUT", status=503, code="SlowDown", after=lambda: server.put("bkt/f", b"rival"))
    with pytest.raises(FileExistsError):
        put(backend, "bkt/f", b"ours", "create")


@pytest.mark.slow
@pytest.mark.parametrize("later", [2, 32])
def test_an_append_under_later_ones_is_never_applied_twice(server, backend, later):
    def rivals():
        for _ in range(later):
            put(backend, "bkt/f", b"r", "append")

    server.fail("PUT", lose_reply=True, after=rivals)
    if later < 32:
        put(backend, "bkt/f", b"x", "append")
    else:
        with pytest.raises(OSError, match="whether it worked"):
            put(backend, "bkt/f", b"x", "append")
    assert server.get("bkt/f") == b"x" + b"r" * later


@pytest.mark.slow
def test_racing_appenders_lose_nothing(server, backend):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: put(backend, "bkt/f", bytes([n]), "append"), range(16)))
    assert sorted(server.get("bkt/f")) == list(range(16))


@sizes
@pytest.mark.parametrize("added", [b"+", LARGE], ids=["a little", "a lot"])
def test_an_append_keeps_the_attributes(server, backend, data, added):
    kept = {"ContentType": "a/b", "Metadata": {"k": "v"}, "StorageClass": "STANDARD_IA"}
    kept |= {"ServerSideEncryption": "aws:kms", "SSEKMSKeyId": "key"}
    server.put("bkt/f", data, Tagging="a=b%20c", **kept)
    server.fail("HEAD", edit=lambda response: response.headers.set("x-amz-tagging-count", 1))
    put(backend, "bkt/f", added, "append")
    assert server.get("bkt/f") == data + added
    assert sum(seen.sent for seen in server.log) < 10_000
    found = server.client.head_object(Bucket="bkt", Key="f")
    del found["Metadata"]["warmfs-writes"]
    assert {name: found[name] for name in kept} == kept
    tags = server.client.get_object_tagging(Bucket="bkt", Key="f")["TagSet"]
    assert tags == [{"Key": "a", "Value": "b c"}]


def test_an_append_does_not_keep_a_damaged_download(server, backend):
    server.put("bkt/f", b"old")
    server.fail("GET", edit=lambda response: response.set_data(b"bad"))
    put(backend, "bkt/f", b"+", "append")
    assert server.get("bkt/f") == b"old+"


@sizes
def test_a_conflict_sends_an_append_again(server, backend, data):
    server.put("bkt/f", data)
    server.fail(when=commits, status=409, code="ConditionalRequestConflict")
    put(backend, "bkt/f", b"+", "append")
    assert server.get("bkt/f") == data + b"+"
    assert sum("uploads" in seen.query for seen in server.log) == (2 if data is LARGE else 0)


@pytest.mark.slow
@sizes
def test_a_store_without_crcs_gets_md5(server, backend, data):
    def has_crc(seen):
        return any("checksum" in name for name in seen.headers)

    server.fail(when=has_crc, status=501, code="NotImplemented", times=99)
    put(backend, "bkt/f", data)
    put(backend, "bkt/g", data)
    assert server.get("bkt/f") == server.get("bkt/g") == data
    assert sum(map(has_crc, server.log)) == 1
    assert all("content-md5" in seen.headers for seen in server.log[1:] if seen.method == "PUT")


def test_a_store_without_conditions_refuses_them(server, backend):
    server.fail(when=lambda seen: "if-none-match" in seen.headers, status=501, code="", times=9)
    with pytest.raises(UnsupportedError):
        put(backend, "bkt/f", b"", "create")


def test_payload_signing_can_be_asked_for(server):
    put(connect(server, config_kwargs={"s3": {"payload_signing_enabled": True}}), "bkt/f", b"abc")
    assert server.log[0].headers["x-amz-content-sha256"].startswith("ba7816bf")
    assert server.get("bkt/f") == b"abc"


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["overwrite", "create"])
@pytest.mark.parametrize("in_parts", [False, True])
def test_copy(server, backend, monkeypatch, mode, in_parts):
    data = LARGE * 2 if in_parts else b"small"
    monkeypatch.setattr(_changes, "SINGLE_COPY_BYTES", 2**20)
    monkeypatch.setattr(_source, "COPY_PART_BYTES", 6 * 2**20)
    server.put("bkt/f", data, ContentType="a/b", Metadata={"k": "v"})
    source = backend.stat("bkt/f")
    backend.copy(source, WriteRequest("bkt/g", mode))
    backend.copy(source, WriteRequest("bkt/f"))
    assert server.get("bkt/f") == server.get("bkt/g") == data
    assert sum("x-amz-copy-source" in seen.headers for seen in server.log) == 1 + 2 * in_parts
    details = backend.stat("bkt/g").details
    assert (details["ContentType"], details["metadata"]) == ("a/b", {"k": "v"})
    for taken in ("bkt/f", "bkt/g"):
        with pytest.raises(FileExistsError):
            backend.copy(source, WriteRequest(taken, "create"))
    server.fail("PUT", before=lambda: server.put("bkt/f", b"other"))
    with pytest.raises(FileChangedError):
        backend.copy(source, WriteRequest("bkt/h", mode))


def test_set_metadata(server, backend):
    server.put("bkt/f", b"data", ContentType="a/b", Metadata={"a": "1", "b": "2"})
    backend.set_metadata("bkt/f", {"a": None, "C": "3"}, {})
    details = backend.stat("bkt/f").details
    assert (details["ContentType"], details["metadata"]) == ("a/b", {"b": "2", "c": "3"})
    assert server.get("bkt/f") == b"data"


def test_delete(server, backend):
    server.put("bkt/f", b"")
    server.fail("DELETE", lose_reply=True)
    backend.delete("bkt/f")
    with pytest.raises(FileNotFoundError):
        backend.delete("bkt/f")


@pytest.mark.slow
def test_delete_many_reports_what_remains(server, backend):
    body = "<DeleteResult><Error><Key>a</Key><Code>AccessDenied</Code></Error></DeleteResult>"
    server.fail("POST", edit=lambda response: response.set_data(body))
    failures = backend.delete_many(["bkt/a", "bkt/b", "bkt/bell\a"])
    assert {path: type(error) for path, error in failures.items()} == {"bkt/a": PermissionError}
    assert [(seen.method, seen.path) for seen in server.log] == [
        ("POST", "bkt"),
        ("DELETE", "bkt/bell\a"),
    ]


def test_delete_many_without_batches(server, backend):
    server.put("bkt/a", b"")
    server.fail("POST", status=501, code="NotImplemented")
    assert backend.delete_many(["bkt/a", "bkt/b"]) == {}
    assert server.client.list_objects_v2(Bucket="bkt")["KeyCount"] == 0


@pytest.mark.parametrize("path", ["new", "bkt/d"])
def test_directories(server, path):
    backend = connect(server, client_kwargs={"region_name": "eu-west-1"})
    server.fail("PUT", lose_reply=True)
    backend.make_directory(path, {})
    with pytest.raises(FileExistsError):
        backend.make_directory(path, {})
    server.put(f"{path}/f", b"")
    with pytest.raises(OSError, match="not empty"):
        backend.remove_directory(path)
    backend.delete(f"{path}/f")
    backend.remove_directory(path)
    with pytest.raises(FileNotFoundError):
        backend.remove_directory(path)


@sizes
def test_a_customer_key_and_requester_pays_reach_every_request(server, data):
    server.allow = lambda seen: seen.headers.get("x-amz-request-payer") == "requester"
    extra = {"SSECustomerKey": b"k" * 32}
    backend = connect(server, requester_pays=True, s3_additional_kwargs=extra)
    put(backend, "bkt/f", data)
    put(backend, "bkt/f", b"+", "append")
    backend.copy(backend.stat("bkt/f"), WriteRequest("bkt/g"))
    assert server.get("bkt/g", SSECustomerAlgorithm="AES256", **extra) == data + b"+"
    assert {seen.status for seen in server.log} == {200}
    assert backend.stat("bkt").is_dir
    with pytest.raises(OSError, match="InvalidRequest"):
        connect(server, requester_pays=True).stat("bkt/g")
