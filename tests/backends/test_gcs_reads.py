import errno
import gzip
import socket
import subprocess
import sys
import time
from datetime import datetime
from types import SimpleNamespace

import gcsfs
import pytest

import warmfs
from tests.backends.gcs_support import (
    MIB,
    Backend,
    Collector,
    connect,
    kinds,
    listing,
    noise,
    read,
    write,
)
from warmfs._util.checksums import crc32c
from warmfs.errors import FileChangedError, TransientError
from warmfs.filesystems.gcs._resources import download_stat, object_stat
from warmfs.plugins import ListRequest, WriteRequest
from warmfs.plugins._http import Response
from warmfs.testing import Fault, GCSServer
from warmfs.testing._server import _downloads, _routes
from warmfs.testing._server._messages import Reply

DATA = noise(300_000)


@pytest.fixture
def server():
    with GCSServer(page_size=3) as server:
        server.put("b", "k", DATA, metadata={"a": "1"})
        yield server


@pytest.fixture
def backend(server):
    return connect(server)


def test_a_first_read_doubles_as_a_stat(server, backend):
    sink = read(backend, "b/k", 5, 70_000)
    assert (sink.data, kinds(server)) == (DATA[5:70_000], ["download"])
    seen, full = sink.stat, backend.stat("b/k")
    assert seen.partial and not full.partial
    assert (seen.size, seen.version, seen.checksum) == (full.size, full.version, full.checksum)
    assert seen.checksum == ("crc32c", crc32c(DATA))
    assert seen.mtime_ns // 10**9 == full.mtime_ns // 10**9


@pytest.mark.parametrize("start", [299_999, 300_000, 400_000])
@pytest.mark.parametrize("pinned", [False, True])
def test_ranges_at_the_end(backend, start, pinned):
    version = backend.stat("b/k").version
    sink = read(backend, "b/k", start, 500_000, version=version if pinned else None)
    assert (sink.data, sink.stat.size, sink.stat.version) == (DATA[start:], len(DATA), version)


def test_an_empty_object_costs_one_request_and_its_version_works(server, backend):
    server.put("b", "e", b"")
    stat = read(backend, "b/e").stat
    assert (stat.size, kinds(server)) == (0, ["download"])
    for version in (stat.version, backend.stat("b/e").version):
        assert read(backend, "b/e", version=version).stat.version == version
        assert read(backend, "b/e", 5, version=version).stat.version == version
    backend.copy(stat, WriteRequest("b/copy"))
    write(backend, "b/e", b"full", if_version=stat.version)
    assert (server.get("b", "e"), server.get("b", "copy")) == (b"full", b"")
    with pytest.raises(FileChangedError):
        read(backend, "b/e", version=stat.version)
    with pytest.raises(FileChangedError):
        write(backend, "b/e", b"again", if_version=stat.version)


@pytest.mark.parametrize("versioning", [False, True])
def test_a_replaced_or_deleted_version_is_changed(server, backend, versioning):
    server.create_bucket("b", versioning=versioning)
    version, sink = backend.stat("b/k").version, Collector()
    server.put("b", "k", DATA[::-1])
    with pytest.raises(FileChangedError):
        read(backend, "b/k", sink=sink, version=version)
    server.delete("b", "k")
    with pytest.raises(FileChangedError):
        read(backend, "b/k", sink=sink, version=version)
    with pytest.raises(FileNotFoundError):
        read(backend, "b/k", sink=sink)
    assert sink.stat is None


def test_a_public_object_is_never_read_from_googles_cache(server, backend):
    server.grant(None, "b", "get")
    for data in (DATA, b"", b"new"):
        generation = str(server.put("b", "k", data))
        assert backend.stat("b/k").version == generation
        assert read(backend, "b/k").data == data
    server.delete("b", "k")
    for operation in (backend.stat, lambda path: read(backend, path)):
        with pytest.raises(FileNotFoundError):
            operation("b/k")


@pytest.fixture
def bare_ranges(monkeypatch):
    """A server whose XML API leaves the checksum out of a range, as the JSON API does."""

    def headers(item, request, real=_downloads.object_headers):
        found = real(item, request)
        return {name: found[name] for name in found if not request.range or name != "x-goog-hash"}

    monkeypatch.setattr(_downloads, "object_headers", headers)


@pytest.mark.parametrize("size", [1000, 3 * MIB])
@pytest.mark.parametrize("earlier", [0, 3])
def test_a_whole_read_is_verified_when_ranges_carry_no_checksum(server, bare_ranges, size, earlier):
    fs = warmfs.filesystem("gs", token="anon", endpoint_url=server.url)
    for index in range(earlier):
        server.put("b", f"small{index}", b"x")
        fs.cat_file(f"b/small{index}")
    server.put("b", "new", data := noise(size))
    fault = server.inject(Fault(kind="download", flip_bit=True, times=1))
    assert (fs.cat_file("b/new"), fault.fired, warmfs.stats().checksum_failures) == (data, 1, 1)


def test_only_the_xml_api_sends_a_checksum_with_a_range(server, backend):
    first = read(backend, "b/k", 0, 100).stat
    pinned = read(backend, "b/k", 0, 100, version=first.version).stat
    assert [request.api for request in server.requests] == ["xml", "json"]
    assert (first.checksum, pinned.checksum) == (("crc32c", crc32c(DATA)), None)


@pytest.mark.parametrize("size", [1000, MIB])
@pytest.mark.parametrize("name", ["new", "a b/%2F?#é+", "a//b"])
def test_a_whole_read_is_verified_without_a_stat(server, size, name):
    fs = warmfs.filesystem("gs", token="anon", endpoint_url=server.url)
    server.put("b", name, data := noise(size))
    assert fs.cat_file(f"b/{name}") == data
    assert ("stat" in kinds(server)) == (name == "a//b")  # Which goes to the JSON API.
    warmfs.clear_cache()
    server.inject(Fault(kind="download", flip_bit=True, times=1))
    assert (fs.cat_file(f"b/{name}"), warmfs.stats().checksum_failures) == (data, 1)


@pytest.mark.parametrize("status", [200, 400, 403, 404, 405, 500, 501])
def test_an_endpoint_without_the_xml_api_is_asked_once(server, backend, monkeypatch, status):
    def download(call):
        if call.request.api == "xml":
            return Reply(status, {}, [b"<html>Some other page</html>"])
        return _downloads.download(call)

    monkeypatch.setattr(_routes, "download", download)
    for _ in range(2):
        assert backend.retry.call(lambda: read(backend, "b/k")).data == DATA
    with pytest.raises(FileNotFoundError):
        read(backend, "b/missing")
    assert [request.api for request in server.requests].count("xml") == 1


def test_a_missing_object_costs_one_request_and_keeps_the_xml_api(server, backend):
    with pytest.raises(FileNotFoundError):
        read(backend, "b/missing")
    read(backend, "b/k")
    assert [request.api for request in server.requests] == ["xml", "xml"]


def test_a_small_file_is_not_given_its_successors_checksum(server, bare_ranges):
    server.put("b", "small", b"old")
    replace = Fault(when=lambda r: not r.range, before=lambda _: server.put("b", "small", b"new"))
    replace.times = 1
    server.inject(replace)
    fs = warmfs.filesystem("gs", token="anon", endpoint_url=server.url)
    assert (fs.cat_file("b/small"), warmfs.stats().checksum_failures) == (b"new", 0)


def test_revisions(server, backend):
    server.create_bucket("b", versioning=True)
    old = backend.stat("b/k").version
    server.put("b", "k", b"new")
    assert Backend.split_revision(f"b/k#{old}") == ("b/k", old)
    assert Backend.split_revision(f"b/a#b?generation={old}") == ("b/a#b", old)
    assert Backend.split_revision("b/k#x1") == ("b/k#x1", None)
    assert read(backend, "b/k", version=old, revision=old).data == DATA
    backend.copy(backend.stat("b/k", old), WriteRequest("b/restored"), old)
    backend.delete("b/k", old)
    assert (server.get("b", "k"), server.get("b", "restored")) == (b"new", DATA)
    with pytest.raises(FileNotFoundError):
        backend.stat("b/k", old)


@pytest.mark.parametrize(
    "fault",
    [{"status": 503}, {"reset": True}, {"cut_after": 50_000}, {"wrong_range": True}],
    ids=str,
)
def test_faults_are_transient_and_deliver_only_good_bytes(server, backend, fault):
    server.inject(Fault(**fault))
    sink = Collector()
    with pytest.raises(TransientError):
        read(backend, "b/k", 10, 200_000, sink)
    assert DATA[10:].startswith(sink.data)


def test_gzip_objects_are_their_stored_bytes(server, backend):
    stored = gzip.compress(DATA)
    server.put("b", "z", stored, content_encoding="gzip")
    sink = read(backend, "b/z", 7, 99)
    assert (sink.data, read(backend, "b/z").data) == (stored[7:99], stored)
    assert sink.stat.size == backend.stat("b/z").size == len(stored)


def test_an_object_inflated_on_the_way_is_refused(server, backend):
    server.put("b", "z", gzip.compress(DATA), content_encoding="gzip")
    server.inject(Fault(before=lambda request: request.headers.pop("accept-encoding", None)))
    sink = Collector()
    with pytest.raises(OSError, match="re-encoded"):
        read(backend, "b/z", sink=sink)
    assert sink.stat is None


def test_an_object_that_grows_in_place_gets_new_versions():
    resource = {"generation": "7", "storageClass": "RAPID", "crc32c": "AAAAAA=="}
    small, large = (object_stat("b/k", {**resource, "size": size}) for size in ("1", "2"))
    assert small.version != large.version and small.checksum is None
    reply = Response(206, {"x-goog-generation": "7", "x-goog-storage-class": "RAPID"})
    assert download_stat("b/k", reply, 1, None).version == small.version
    assert download_stat("b/k", reply, 2, small.version).version == large.version


def test_stat_and_list_agree_with_each_other_and_with_gcsfs(server, backend):
    stat = backend.stat("b/k")
    assert listing(backend, "b") == [stat]
    theirs = gcsfs.GCSFileSystem(token="anon", endpoint_url=server.url).info("b/k")
    assert {**stat.details, "name": stat.path, "size": stat.size, "type": "file"} == theirs
    assert isinstance(stat.details["mtime"], datetime)


def test_listing_over_short_and_empty_pages(server, backend):
    for name in ("d/", "d/a", "d/ab/", "d/ab/c", "d/b", "d/b/c", "d//e", "d2"):
        server.put("b", name, b"")
    server.inject(Fault(kind="list", page_size=0, every=2))

    def names(path, **request):
        return [entry.path + "*" * entry.is_dir for entry in listing(backend, path, **request)]

    assert names("b/d") == ["b/d*", "b/d/*", "b/d/a", "b/d/ab*", "b/d/b", "b/d/b*"]
    assert names("b/d/") == ["b/d//e"]
    assert names("b/d", prefix="a") == ["b/d/a", "b/d/ab*"]
    assert names("b/d", prefix="a", recursive=True) == ["b/d/a", "b/d/ab*", "b/d/ab/c"]
    assert names("b/missing") == names("b/k") == names("no-bucket") == []
    server.clear_faults()
    assert len(backend.list(ListRequest("b", limit=1)).entries) == 1


@pytest.mark.parametrize(
    "name",
    ["d/#x", "a%20b", "a b", "a+b", "a?x=1&y", "a//b", "/a", "[a]*", "é日本", "a/../b", "a\\'"],
)
def test_names_are_data(server, backend, name):
    path = f"b/{name}"
    assert Backend.normalize(path) == path
    write(backend, path, b"one")
    write(backend, path, b"two", "append")
    backend.set_metadata(path, {"m": "1"}, {})
    backend.copy(backend.stat(path), WriteRequest(f"{path}2"))
    assert server.names("b") == sorted(["k", name, f"{name}2"])
    assert read(backend, f"{path}2").data == b"onetwo"
    assert [e.path for e in listing(backend, "b", prefix=name, recursive=True)] == [
        path,
        f"{path}2",
    ]
    backend.delete(path)
    assert backend.delete_many([f"{path}2"]) == {}
    assert server.names("b") == ["k"]


@pytest.mark.parametrize("path", ["b/..", "b/.", "../b", ".."])
def test_dots_never_name_something_else(server, backend, path):
    for operation in (backend.stat, backend.delete):
        with pytest.raises(FileNotFoundError):
            operation(path)
    assert server.requests == []


def test_buckets(server):
    backend = connect(server, project="p")
    for name in "cdef":
        backend.make_directory(name, {"enable_versioning": True})
    assert listing(backend, "") == [backend.stat(name) for name in "bcdef"]
    assert backend.stat("c").details["versioning"] == {"enabled": True}
    with pytest.raises(FileExistsError):
        backend.make_directory("c", {})
    with pytest.raises(IsADirectoryError):
        read(backend, "c")
    with pytest.raises(OSError) as caught:
        backend.remove_directory("b")
    assert caught.value.errno == errno.ENOTEMPTY
    backend.remove_directory("c")
    with pytest.raises(FileNotFoundError):
        backend.stat("c")


def test_markers(server, backend):
    backend.make_directory("b/d", {})
    assert server.names("b") == ["d/", "k"]
    with pytest.raises(FileExistsError):
        backend.make_directory("b/d", {})
    with pytest.raises(FileNotFoundError):
        backend.stat("b/d")
    backend.remove_directory("b/d")
    with pytest.raises(FileNotFoundError):
        backend.remove_directory("b/d")
    assert server.names("b") == ["k"]


def test_reading_needs_only_get(server):
    server.grant("reader", "b", "get")
    backend = connect(server, token="reader")
    assert read(backend, "b/k").data == DATA
    assert backend.stat("b/k").size == len(DATA)
    assert backend.stat("b").is_dir
    server.clear_log()
    with pytest.raises(PermissionError, match="storage.objects.list"):
        listing(backend, "b")
    assert kinds(server) == ["list"]


def test_requester_pays(server):
    server.create_bucket("b", requester_pays=True)
    with pytest.raises(PermissionError, match="requester_pays=True"):
        read(connect(server), "b/k")
    server.clear_log()
    backend = connect(server, requester_pays=True, project="payer")
    for mode in ("create", "overwrite", "append"):
        write(backend, "b/large", bytes(9 * MIB), mode)
    backend.copy(read(backend, "b/k").stat, WriteRequest("b/copy"))
    assert backend.delete_many([entry.path for entry in listing(backend, "b")]) == {}
    assert server.names("b") == []
    assert {r.query.get("userProject") for r in server.requests if r.kind != "batch"} == {"payer"}


@pytest.fixture
def emulator():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "gcp_storage_emulator", "start", "--in-memory"]
    command += ["--host", "127.0.0.1", "--port", str(port), "--default-bucket", "b"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.05)
            yield SimpleNamespace(url=f"http://127.0.0.1:{port}", ca_file=None)
        finally:
            process.kill()


def test_against_an_independent_emulator(emulator):
    backend, large = connect(emulator), noise(17 * MIB)
    write(backend, "b/d/small", DATA)
    write(backend, "b/d/empty", b"", "create")
    write(backend, "b/large", large)
    assert read(backend, "b/d/small", 10, 20).data == DATA[10:20]
    assert read(backend, "b/d/empty").stat.size == 0
    assert read(backend, "b/large", 3).data == large[3:]
    stat = backend.stat("b/d/small")
    assert read(backend, "b/d/small", 400_000, version=stat.version).data == b""
    write(backend, "b/d/small", b"more", "append")
    with pytest.raises(FileChangedError):
        read(backend, "b/d/small", version=stat.version)
    backend.copy(backend.stat("b/d/small"), WriteRequest("b/copy"))
    assert read(backend, "b/copy").data == DATA + b"more"
    assert backend.delete_many(["b/copy", "b/d/empty", "b/missing"]) == {}
    assert [entry.path for entry in listing(backend, "b")] == ["b/d", "b/large"]
    assert [entry.path for entry in listing(backend, "b/d")] == ["b/d/small"]
