"""Once someone else has replaced a file, every open of it asks the store."""

import asyncio

import pytest

import warmfs
from tests.support import MIB, content, in_threads
from warmfs._core import changed_paths
from warmfs.plugins import FileStat

READS = {
    "open": lambda fs: fs.open("bucket/latest").read(),
    "cat_file": lambda fs: fs.cat_file("bucket/latest"),
    "cat": lambda fs: fs.cat(["bucket/latest"])["bucket/latest"],
    "async": lambda fs: asyncio.run(fs._cat_file("bucket/latest")),
}


@pytest.fixture(autouse=True, params=[False, True], ids=["private", "shared"])
def settings(request, tmp_path):
    warmfs.configure(stat_max_age=3600, shared=request.param, shared_dir=tmp_path / "cache")


def see_change(server, fs):
    server.put("bucket", "latest", b"one")
    assert fs.cat_file("bucket/latest") == b"one"
    server.put("bucket", "latest", b"two")
    assert fs.cat_file("bucket/latest") == b"one"
    fs.invalidate_cache("bucket/latest")
    assert fs.cat_file("bucket/latest") == b"two"


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_every_open_asks(server, fs, read):
    see_change(server, fs)
    server.put("bucket", "steady", b"same")
    fs.cat_file("bucket/steady")
    fs.ls("bucket")
    server.clear_log()
    assert (read(fs), read(fs), fs.cat_file("bucket/steady")) == (b"two", b"two", b"same")
    assert [request.kind for request in server.requests] == ["stat", "stat"]
    server.put("bucket", "latest", b"three")
    assert read(fs) == b"three"
    server.clear_log()
    assert (fs.size("bucket/latest"), server.requests) == (5, [])


def test_a_handle_that_met_the_change_counts(server, fs):
    server.put("bucket", "latest", content(4 * MIB))
    with fs.open("bucket/latest") as file:
        file.read(1)
        server.put("bucket", "latest", b"two")
        with pytest.raises(warmfs.FileChangedError):
            file.read()
    assert fs.cat_file("bucket/latest") == b"two"
    server.put("bucket", "latest", b"three")
    assert fs.cat_file("bucket/latest") == b"three"


def test_own_writes_do_not_count(server, fs):
    for data in (b"one", b"two", b"", b"three"):
        fs.pipe_file("bucket/latest", data)
        assert fs.cat_file("bucket/latest") == data
        server.clear_log()
        assert (fs.cat_file("bucket/latest"), server.requests) == (data, [])


def test_threads_still_fetch_each_byte_once(server, fs):
    see_change(server, fs)
    server.put("bucket", "latest", data := content(MIB))
    server.clear_log()
    assert in_threads(8, lambda _: fs.open("bucket/latest").read()) == [data] * 8
    assert server.bytes_sent == len(data)


def test_the_memory_is_bounded_and_keeps_the_paths_in_use(monkeypatch):
    monkeypatch.setattr(changed_paths, "MAX_PATHS", 10)
    paths = changed_paths.ChangedPaths()
    for n in range(100):
        for version in "ab":
            paths.see(f"file {n}", FileStat("", 1, version))
        assert paths.has("file 0")
    assert (len(paths.changed), len(paths._versions), paths.has("file 1")) == (10, 10, False)
