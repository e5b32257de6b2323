"""Reading and listing S3, against moto."""

import multiprocessing
import ssl
import urllib.request
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import trustme

from tests.s3_server import S3Server
from warmfs.errors import FileChangedError, TransientError
from warmfs.filesystems.s3._backend import S3Backend
from warmfs.filesystems.s3._objects import from_headers, split
from warmfs.plugins import Checksum, ListRequest, ReadRequest, WriteRequest

NAMES = [
    "d/#x",
    "a%20b",
    "a b",
    "a+b",
    "a?x=1",
    "a//b",
    "/lead",
    "x/../y",
    "[*]",
    "é日本",
    "a&<b>~",
]


class Collector:
    wanted = True
    data = b""

    def begin(self, stat):
        self.stat = stat

    def write(self, data):
        self.data += data


def read(backend, path, start=0, stop=2**20, **request):
    backend.read(ReadRequest(path, start, stop, **request), sink := Collector())
    return sink


def names(backend, path, **request):
    found, token = [], None
    while True:
        entries, token = backend.list(ListRequest(path, token=token, **request))
        found += [entry.path + "/" * entry.is_dir for entry in entries]
        if token is None:
            return sorted(found)


@pytest.fixture
def server():
    with S3Server() as server:
        server.client.create_bucket(Bucket="bkt")
        server.put("bkt/f", b"0123456789", ContentType="text/plain", Metadata={"colour": "red"})
        yield server


@pytest.fixture
def backend(server):
    return S3Backend(**server.options)


@pytest.mark.parametrize(("start", "stop"), [(0, 10), (3, 5), (8, 99), (10, 11), (50, 60)])
@pytest.mark.parametrize("ignore_range", [False, True])
def test_ranges(server, backend, start, stop, ignore_range):
    version = backend.stat("bkt/f").version
    server.fail("GET", ignore_range=ignore_range)
    sink = read(backend, "bkt/f", start, stop, version=version)
    assert (sink.data, sink.stat.size) == (b"0123456789"[start:stop], 10)
    assert server.log[1].headers["if-match"] == version


@pytest.mark.parametrize("content", [b"", b"small"])
def test_a_cold_read_is_one_request_and_agrees_with_stat_and_list(server, backend, content):
    server.put("bkt/d/f", content)
    sink = read(backend, "bkt/d/f")
    assert (sink.data, len(server.log)) == (content, 1)
    full, (listed,) = backend.stat("bkt/d/f"), backend.list(ListRequest("bkt/d")).entries
    assert (sink.stat.partial, listed.partial, full.partial) == (True, True, False)
    assert {(s.size, s.version) for s in (sink.stat, listed)} == {(full.size, full.version)}
    assert listed.mtime_ns == full.mtime_ns
    assert listed.details.items() <= full.details.items()


def test_a_reply_without_a_length_is_not_taken_for_an_empty_object(server, backend):
    server.fail("GET", ignore_range=True, times=9, edit=lambda r: r.headers.pop("Content-Length"))
    assert read(backend, "bkt/f").data == b"0123456789"


def test_details(backend):
    found = backend.stat("bkt/f")
    assert found.checksum == Checksum("crc32", zlib.crc32(b"0123456789"))
    assert found.details["LastModified"].timestamp() * 10**9 == found.mtime_ns
    assert found.details["ContentType"] == "text/plain"
    assert found.details["metadata"] == {"colour": "red"}


@pytest.mark.parametrize(
    ("headers", "usable"),
    [
        ({}, True),
        ({"etag": '"e-2"', "x-amz-checksum-type": "FULL_OBJECT"}, True),
        ({"etag": '"e-2"'}, False),
        ({"x-amz-checksum-type": "COMPOSITE"}, False),
        ({"x-amz-checksum-crc32c": "AAAABw==-2"}, False),
        ({"content-length": "4"}, False),
    ],
)
def test_only_a_checksum_of_the_whole_object_is_used(headers, usable):
    headers = {"etag": '"e"', "content-length": "9", "x-amz-checksum-crc32c": "AAAABw=="} | headers
    assert from_headers("b/k", headers, 9, True).checksum == (("crc32c", 7) if usable else None)


@pytest.mark.parametrize("old", [b"", b"old"])
@pytest.mark.parametrize("new", [b"newer", None])
@pytest.mark.parametrize("local_expiry_check", [False, True])
def test_a_replaced_version_is_gone(server, old, new, local_expiry_check):
    backend = S3Backend(**server.options, local_expiry_check=local_expiry_check)
    server.put("bkt/f", old)
    version = backend.stat("bkt/f").version
    if new is None:
        backend.delete("bkt/f")
    else:
        server.put("bkt/f", new)
    with pytest.raises(FileChangedError):
        read(backend, "bkt/f", version=version)


def test_a_file_that_became_empty_has_changed(server, backend):
    version = backend.stat("bkt/f").version
    server.put("bkt/f", b"")
    server.fail("GET", status=416, code="InvalidRange")
    with pytest.raises(FileChangedError):
        read(backend, "bkt/f", version=version)


@pytest.mark.parametrize(
    ("fault", "error"),
    [
        ({"status": 503, "code": "SlowDown"}, TransientError),
        ({"status": 400, "code": "RequestTimeout"}, TransientError),
        ({"cut_after": 3}, TransientError),
        ({"status": 403, "code": "AccessDenied"}, PermissionError),
        ({"status": 400, "code": "ExpiredToken"}, PermissionError),
    ],
)
def test_errors_cost_one_request(server, backend, fault, error):
    for operation in (lambda: read(backend, "bkt/f"), lambda: backend.list(ListRequest("bkt"))):
        server.log.clear()
        server.fail("GET", **fault)
        with pytest.raises(error):
            operation()
        assert len(server.log) == 1


def test_a_denied_stat_is_not_absence(server, backend):
    server.allow = lambda seen: False
    with pytest.raises(PermissionError):
        backend.stat("bkt/f")


def test_stat_works_without_the_right_to_decrypt(server, backend):
    server.allow = lambda seen: "x-amz-checksum-mode" not in seen.headers
    assert backend.stat("bkt/f").size == 10


@pytest.mark.slow
def test_names_are_data(server, backend):
    paths = [f"bkt/{name}" for name in NAMES]
    for path in paths:
        writer = backend.open_writer(WriteRequest(path))
        writer.write(memoryview(path.encode()))
        writer.commit()
        backend.copy(backend.stat(path), WriteRequest(path + ".copy"))
    assert [backend.normalize(path + "/") for path in paths] == paths
    assert [server.get(path + ".copy").decode() for path in paths] == paths
    assert [read(backend, path).data.decode() for path in paths] == paths
    everything = sorted([*paths, *(path + ".copy" for path in paths), "bkt/f"])
    assert names(backend, "bkt", recursive=True, limit=7) == everything
    assert backend.delete_many(everything) == {}
    assert names(backend, "bkt") == []


@pytest.mark.slow
def test_listing(server, backend):
    for key in ("d/", "d/a", "d/a/b", "d/b/", "d//c"):
        server.put(f"bkt/{key}", b"")
    assert names(backend, "") == ["bkt/"]
    assert names(backend, "bkt/d") == ["bkt/d/", "bkt/d//", "bkt/d/a", "bkt/d/a/", "bkt/d/b/"]
    assert names(backend, "bkt/d", prefix="a", recursive=True) == ["bkt/d/a", "bkt/d/a/b"]
    assert names(backend, "bkt/f") == names(backend, "other") == []
    assert backend.stat("bkt").is_dir
    for missing in ("bkt/d", "other"):
        with pytest.raises(FileNotFoundError):
            backend.stat(missing)
    with pytest.raises(FileNotFoundError):
        read(backend, "other/f")


@pytest.mark.parametrize("body", ["<html/>", "<R><IsTruncated>true</IsTruncated></R>"])
def test_a_listing_that_is_not_whole_is_an_error(server, backend, body):
    server.fail("GET", edit=lambda response: response.set_data(body))
    with pytest.raises(OSError, match="HTML page|listing is cut short"):
        backend.list(ListRequest("bkt"))


def test_revisions(server, backend):
    server.client.put_bucket_versioning(Bucket="bkt", VersioningConfiguration={"Status": "Enabled"})
    old = server.put("bkt/v", b"old")["VersionId"]
    server.put("bkt/v", b"newer")
    assert backend.split_revision(f"bkt/v?versionId={old}") == ("bkt/v", old)
    found = backend.stat("bkt/v", old)
    assert found.details["VersionId"] == old
    assert read(backend, "bkt/v", version=found.version, revision=old).data == b"old"
    backend.copy(found, WriteRequest("bkt/v"), old)
    backend.delete("bkt/v", old)
    assert read(backend, "bkt/v").data == b"old"
    with pytest.raises(FileNotFoundError):
        backend.stat("bkt/v", old)


@pytest.mark.parametrize("first", [read, S3Backend.stat])
def test_a_bucket_in_another_region_redirects_once(server, backend, first):
    server.regions["bkt"] = "eu-west-2"
    first(backend, "bkt/f")
    server.log.clear()
    assert read(backend, "bkt/f").data == b"0123456789"
    assert len(server.log) == 1
    assert "%2Feu-west-2%2F" in backend.sign("bkt/f", 60, {})


def test_a_first_write_follows_the_redirect(server, backend):
    server.regions["bkt"] = "eu-west-2"
    writer = backend.open_writer(WriteRequest("bkt/g"))
    writer.write(memoryview(b"data"))
    writer.commit()
    assert server.get("bkt/g") == b"data"


@pytest.mark.parametrize(
    ("bucket", "options", "url"),
    [
        ("bkt", {}, "https://bkt.s3.eu-west-1.amazonaws.com/a%20b"),
        ("b.k.t", {}, "https://s3.eu-west-1.amazonaws.com/b.k.t/a%20b"),
        ("bkt", {"endpoint_url": "http://host:80/base"}, "http://host:80/base/bkt/a%20b"),
        (
            "bkt",
            {"config_kwargs": {"s3": {"use_accelerate_endpoint": True}}},
            "https://bkt.s3-accelerate.amazonaws.com/a%20b",
        ),
        (
            "arn:aws:s3:eu-west-1:123456789012:accesspoint/point",
            {},
            "https://point-123456789012.s3-accesspoint.eu-west-1.amazonaws.com/a%20b",
        ),
    ],
)
def test_urls_are_those_of_botocore(bucket, options, url):
    backend = S3Backend(client_kwargs={"region_name": "eu-west-1"}, **options)
    path = f"{bucket}/a b"
    assert split(path) == (bucket, "a b")
    ours, headers = backend._reader._request("GET", path, None, False)
    theirs, their_headers = backend._client.prepare("GetObject", path)
    assert (ours, headers["host"]) == (theirs, their_headers["host"])
    assert ours == url


def test_a_signature_that_only_botocore_makes(server):
    backend = S3Backend(**server.options)
    backend._reader._patterns["bkt"] = None
    assert read(backend, "bkt/f", 2, 4, version=backend.stat("bkt/f").version).data == b"23"


@pytest.mark.slow
def test_a_signed_url(server, backend):
    assert backend.sign("bkt/missing", 60, {"method": "PUT"})
    url = backend.sign("bkt/f", 60, {})
    assert len(server.log) == 1
    assert "X-Amz-Expires=60" in url
    with urllib.request.urlopen(url) as reply:
        assert reply.read() == b"0123456789"
    with pytest.raises(ValueError, match="604800"):
        backend.sign("bkt/f", 10**6, {})


@pytest.mark.filterwarnings("ignore:Unverified HTTPS")
def test_tls_is_verified(tmp_path):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(bundle := tmp_path / "ca.pem")
    with S3Server(ssl_context=context) as server:
        trusting = S3Backend(**server.options, client_kwargs={"verify": bundle})
        trusting.make_directory("bkt", {})
        trusting.open_writer(WriteRequest("bkt/f")).commit()
        assert trusting.stat("bkt/f").size == 0
        with pytest.raises(OSError, match="certificate"):
            S3Backend(**server.options).stat("bkt/f")


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_threads_and_forked_children_share_a_backend(backend):
    def use(_=None):
        assert read(backend, "bkt/f").data == b"0123456789"
        assert names(backend, "bkt") == ["bkt/f"]

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(use, range(16)))
    child = multiprocessing.get_context("fork").Process(target=use)
    child.start()
    use()
    child.join()
    assert child.exitcode == 0
