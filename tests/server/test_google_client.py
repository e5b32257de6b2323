"""Google's own client against the local server."""

import base64
import gzip
import hashlib
import random

import pytest
from google.api_core import exceptions
from google.cloud.storage import transfer_manager

from warmfs.testing import Fault

MIB = 1 << 20
DATA = random.Random(0).randbytes(11 * MIB + 5)
NAMES = ["a", "a/", "a/b", "a//b", "a b", "a%20b", "a+b", "d/#x", "a?x=1", "[*]", "é日本", "a/../b"]


def kinds(server):
    return [request.kind for request in server.requests]


@pytest.mark.parametrize("checksum", ["crc32c", "md5"])
@pytest.mark.parametrize("size", [0, 1000, len(DATA)])
def test_round_trip_with_checksums(server, bucket, size, checksum):
    bucket.blob("key").upload_from_string(DATA[:size], checksum=checksum)
    assert server.get("data", "key") == DATA[:size]
    assert bucket.blob("key").download_as_bytes(checksum=checksum) == DATA[:size]
    assert (
        bucket.get_blob("key").md5_hash
        == base64.b64encode(hashlib.md5(DATA[:size]).digest()).decode()
    )
    assert server.bytes_sent == size


def test_awkward_names_stay_distinct(server, bucket):
    for name in NAMES:
        bucket.blob(name).upload_from_string(name)
    assert [blob.name for blob in bucket.list_blobs()] == sorted(NAMES, key=str.encode)
    assert [blob.download_as_text() for blob in bucket.list_blobs()] == server.names("data")


@pytest.mark.parametrize("name", [".", "..", "a\nb", "é" * 513, ".well-known/acme-challenge/x"])
def test_bad_names_are_refused(server, bucket, name):
    with pytest.raises(exceptions.BadRequest):
        bucket.blob(name).upload_from_string(b"")
    with pytest.raises(ValueError, match="not valid"):
        server.put("data", name, b"")


def test_downloads_are_pinned(server, bucket):
    old = server.put("data", "key", b"old")
    assert bucket.blob("key", generation=old).download_as_bytes(start=1, end=1) == b"l"
    server.put("data", "key", b"new")
    with pytest.raises(exceptions.NotFound):
        bucket.blob("key", generation=old).download_as_bytes()
    with pytest.raises(exceptions.PreconditionFailed):
        bucket.blob("key").download_as_bytes(if_generation_match=old)


@pytest.mark.parametrize("size", [10, len(DATA)])
def test_conditional_writes(server, bucket, size):
    blob = bucket.blob("key")
    blob.upload_from_string(DATA[:size], if_generation_match=0)
    for stale in (0, blob.generation - 1):
        with pytest.raises(exceptions.PreconditionFailed):
            bucket.blob("key").upload_from_string(bytes(size), if_generation_match=stale)
        with pytest.raises(exceptions.PreconditionFailed):
            bucket.delete_blob("key", if_generation_match=stale)
    assert server.get("data", "key") == DATA[:size]
    assert server.open_uploads == []


def test_versioned_buckets_keep_old_generations(server, bucket):
    server.create_bucket("data", versioning=True)
    generations = [server.put("data", "d/key", data) for data in (b"1", b"2", b"3")]
    bucket.delete_blob("d/key")
    bucket.delete_blob("d/key", generation=generations[1])
    listing = bucket.list_blobs(delimiter="/")
    assert (list(listing), listing.prefixes) == ([], set())
    kept = bucket.list_blobs(versions=True, page_size=1)
    assert [blob.download_as_bytes() for blob in kept] == [b"1", b"3"]


@pytest.mark.parametrize("page_size", [1, 2, 3, 1000])
@pytest.mark.parametrize(
    ("options", "objects", "prefixes"),
    [
        ({"delimiter": "/"}, ["a", "d.txt", "z"], ["d/", "e/"]),
        ({"delimiter": "/", "prefix": "d/"}, ["d/", "d/1"], ["d/s/"]),
        (
            {"delimiter": "/", "include_trailing_delimiter": True},
            ["a", "d.txt", "d/", "z"],
            ["d/", "e/"],
        ),
        ({"start_offset": "d/1", "end_offset": "e/1"}, ["d/1", "d/s/1", "d/s/2"], []),
        ({"prefix": "nothing"}, [], []),
    ],
)
def test_listing_in_pages(server, bucket, page_size, options, objects, prefixes):
    for name in ["z", "a", "d.txt", "d/", "d/1", "d/s/1", "d/s/2", "e/1"]:
        server.put("data", name, b"")
    server.inject(Fault(kind="list", every=2, page_size=0))
    pages = [
        (list(page), page.prefixes)
        for page in bucket.list_blobs(page_size=page_size, **options).pages
    ]
    assert [blob.name for blobs, _ in pages for blob in blobs] == objects
    assert [prefix for _, found in pages for prefix in found] == prefixes
    assert all(len(blobs) + len(found) <= page_size for blobs, found in pages)


def test_patch_changes_only_the_metageneration(server, bucket):
    generation = server.put("data", "key", b"", content_type="a/b", metadata={"x": "1", "y": "2"})
    blob = bucket.blob("key")
    blob.metadata = {"x": None, "z": "3"}
    blob.patch()
    assert (blob.generation, blob.metageneration) == (generation, 2)
    assert (blob.content_type, blob.metadata) == ("a/b", {"y": "2", "z": "3"})


def test_gzip_objects_inflate_or_come_raw(server, bucket):
    pytest.importorskip("google.cloud.storage", minversion="3.8")  # 3.0 fails with urllib3 2.8.
    stored = gzip.compress(b"text" * 100)
    server.put("data", "key", stored, contentEncoding="gzip")
    assert bucket.blob("key").download_as_bytes() == b"text" * 100
    assert bucket.blob("key").download_as_bytes(start=2, end=5, raw_download=True) == stored[2:6]


def test_compose(server, bucket):
    parts = [bucket.blob(name) for name in "abc"]
    for part, data in zip(parts, [DATA[:1000], b"", DATA[1000:1007]], strict=True):
        part.upload_from_string(data)
    first, whole = bucket.blob("whole"), bucket.blob("whole")
    first.compose(parts)
    whole.compose([first, parts[0]], if_generation_match=first.generation)
    assert (whole.component_count, whole.md5_hash) == (4, None)
    assert whole.download_as_bytes(checksum="crc32c") == DATA[:1007] + DATA[:1000]
    assert whole.download_as_bytes(start=990, end=1009) == DATA[990:1007] + DATA[:3]
    with pytest.raises(exceptions.BadRequest):
        bucket.blob("other").compose([parts[0]] * 33)
    with pytest.raises(exceptions.PreconditionFailed):
        whole.compose([bucket.blob("a")], if_source_generation_match=[1])


def test_rewrite_copy_and_move(server, client, bucket):
    pytest.importorskip("google.cloud.storage", minversion="3.1")  # For `move_blob`.
    server.put("data", "a/source", b"0123456789", content_type="a/b")
    server.inject(Fault(kind="rewrite", rewrite_step=4))
    other = client.create_bucket("other")
    source, target = bucket.blob("a/source"), other.blob("b/target")
    token, done, _ = target.rewrite(source)
    assert (done, server.names("other")) == (4, [])
    with pytest.raises(exceptions.BadRequest):
        other.blob("elsewhere").rewrite(source, token)
    while token:
        token, done, _ = target.rewrite(source, token)
    assert (done, target.content_type) == (10, "a/b")

    bucket.copy_blob(source, other, "c/copy")
    other.move_blob(target, "d/moved")
    assert server.names("other") == ["c/copy", "d/moved"]
    assert server.get("other", "c/copy") == server.get("other", "d/moved") == b"0123456789"


def test_batch_reports_each_call_and_has_a_limit(server, client, bucket):
    server.put("data", "a/1", b"")
    server.put("data", "kept", b"")
    server.inject(Fault(kind="delete", name="kept", status=503))
    with client.batch(raise_exception=False) as batch:
        for name in ("a/1", "missing", "kept"):
            bucket.delete_blob(name)
    assert [response.status_code for response in batch._responses] == [204, 404, 503]
    with pytest.raises(exceptions.BadRequest), client.batch():
        for _ in range(101):
            bucket.delete_blob("kept")
    assert server.names("data") == ["kept"]


def test_buckets(server, client):
    server.put("data", "key", b"")
    client.create_bucket("other")
    assert [bucket.name for bucket in client.list_buckets(page_size=1)] == ["data", "other"]
    with pytest.raises(exceptions.Conflict):
        client.create_bucket("other")
    with pytest.raises(exceptions.Conflict):
        client.bucket("data").delete()
    client.get_bucket("other").delete()
    assert client.lookup_bucket("other") is None


def test_requester_pays(server, client, bucket):
    server.create_bucket("data", requester_pays=True)
    paid = client.bucket("data", user_project="payer")
    paid.blob("key").upload_from_string(b"x")
    assert paid.blob("key").download_as_bytes() == b"x"
    with pytest.raises(exceptions.BadRequest, match="requester pays"):
        bucket.blob("key").download_as_bytes()


def test_a_resumable_upload_is_invisible_until_it_ends(server, bucket):
    with bucket.blob("key").open("wb", chunk_size=4 * MIB) as file:
        file.write(DATA[: 4 * MIB])
        assert (server.names("data"), server.open_uploads) == ([], [("data", "key")])
        file.write(DATA[4 * MIB :])
    assert server.get("data", "key") == DATA
    assert server.open_uploads == []


def test_transfer_manager_uploads_and_downloads_in_parts(server, bucket, tmp_path):
    (tmp_path / "up").write_bytes(DATA)
    blob = bucket.blob("a b/key")
    blob.metadata = {"x": "1"}
    options = {"chunk_size": 5 * MIB, "worker_type": transfer_manager.THREAD}
    transfer_manager.upload_chunks_concurrently(str(tmp_path / "up"), blob, **options)
    assert kinds(server) == ["multipart_start", *["multipart_part"] * 3, "multipart_complete"]
    assert server.open_uploads == []

    transfer_manager.download_chunks_concurrently(blob, str(tmp_path / "down"), **options)
    assert (tmp_path / "down").read_bytes() == DATA
    assert (blob.metadata, blob.md5_hash) == ({"x": "1"}, None)


def test_transfer_manager_aborts_when_a_part_is_refused(server, bucket, tmp_path):
    (tmp_path / "up").write_bytes(DATA)
    server.inject(Fault(kind="multipart_part", status=403))
    with pytest.raises(Exception, match="403"):
        transfer_manager.upload_chunks_concurrently(
            str(tmp_path / "up"), bucket.blob("key"), worker_type=transfer_manager.THREAD
        )
    assert kinds(server)[-1] == "multipart_abort"
    assert (server.names("data"), server.open_uploads) == ([], [])
