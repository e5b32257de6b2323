"""The coroutines, and the parts of fsspec that take `async_impl` at its word."""

import asyncio
import gzip
import threading

import fsspec
import pytest
from fsspec.asyn import sync
from fsspec.generic import GenericFileSystem, rsync
from fsspec.implementations.dirfs import DirFileSystem

import warmfs
from tests.support import KIB, MIB, content, eventually
from warmfs.front import _async
from warmfs.testing import Fault

DATA = content(100 * KIB)


@pytest.fixture
def hops(monkeypatch):
    """The calls that went to a thread."""
    calls, start = [], _async._pool.start
    monkeypatch.setattr(_async._pool, "start", lambda job: calls.append(job) or start(job))
    return calls


def test_a_hundred_reads_are_in_flight_at_once(server, fs):
    for index in range(100):
        server.put("bucket", str(index), content(KIB, index))
    server.inject(Fault(kind="download", hang=(release := threading.Event())))

    async def main():
        reads = asyncio.gather(*(fs._cat_file(f"bucket/{index}") for index in range(100)))
        try:
            # The loop must stay free to start this.
            await asyncio.to_thread(eventually, lambda: len({r.name for r in server.requests}) > 99)
        finally:
            release.set()
        return await reads

    assert asyncio.run(main()) == [content(KIB, index) for index in range(100)]


@pytest.mark.parametrize(
    "bounds", [(None, None), (5, 9), (-7, None), (3, -3), (9, 5), (MIB, None), (-MIB, MIB)]
)
def test_a_warm_slice_is_right_and_needs_no_thread(server, gcs_options, hops, bounds):
    server.put("bucket", "a", DATA)
    fs = warmfs.filesystem("gs", cache_timeout=600, **gcs_options)
    fs.cat_file("bucket/a")
    server.clear_log()
    expected = DATA[slice(*bounds)]
    assert asyncio.run(fs._cat_file("gs://bucket/a", *bounds)) == expected
    assert server.requests == []
    assert len(hops) == (0 if expected else 1)


@pytest.mark.parametrize("compression", [None, "gzip"])
@pytest.mark.parametrize("seek", [False, True])
def test_a_cancelled_read_leaves_the_position_alone(server, fs, compression, seek):
    data = content(3 * MIB)
    server.put("bucket", "a", gzip.compress(data, 1) if compression else data)

    async def main():
        file = await fs.open_async("bucket/a", compression=compression)
        file.seek(MIB)
        fault = server.inject(Fault(kind="download", hang=(release := threading.Event())))
        reading = asyncio.ensure_future(file.read(MIB))
        await asyncio.to_thread(eventually, lambda: fault.fired)
        reading.cancel()
        if seek:
            file.seek(-5, 1)
        release.set()
        await asyncio.to_thread(eventually, lambda: not file._in_use.locked())
        return file.tell(), await file.read(100), file.tell()

    start = MIB - 5 * seek
    assert asyncio.run(main()) == (start, data[start : start + 100], start + 100)


def test_a_cancelled_write_publishes_nothing(server, fs):
    async def main():
        file = await fs.open_async("bucket/a", "wb")
        await file.write(b"first")
        writing = asyncio.ensure_future(file.write(b"perhaps"))
        await asyncio.sleep(0)
        writing.cancel()
        await asyncio.wait([writing])
        with pytest.raises(OSError, match="cancelled"):
            await file.close()

    asyncio.run(main())
    assert not fs.exists("bucket/a")


def test_a_warm_read_sees_writes_and_obeys_the_staleness_bound(server, fs, gcs_options):
    strict = warmfs.filesystem("gs", cache_timeout=0, **gcs_options)
    fs.pipe_file("bucket/a", b"one")
    assert [asyncio.run(fs._cat_file("bucket/a")) for _ in range(2)] == [b"one"] * 2
    fs.pipe_file("bucket/a", b"two")
    assert asyncio.run(fs._cat_file("bucket/a")) == b"two"
    server.put("bucket", "a", b"six")
    assert asyncio.run(strict._cat_file("bucket/a")) == b"six"


def test_a_damaged_block_that_a_partial_read_left_is_not_served_whole(server, fs):
    server.put("bucket", "a", DATA)
    server.inject(fault := Fault(kind="download", flip_bit=True, times=1))
    assert fs.cat_file("bucket/a", 1, 9) == DATA[1:9]
    assert asyncio.run(fs._cat_file("bucket/a")) == DATA
    assert fault.fired == 1


def test_the_coroutines_do_what_their_twins_do(server, fs):
    async def main():
        await fs._pipe({"bucket/d/a": b"1", "bucket/d/e/b": b"22"})
        await fs._copy("bucket/d/a", "bucket/d/c")
        assert await fs._ls("bucket/d") == ["bucket/d/a", "bucket/d/c", "bucket/d/e"]
        assert await fs._cat_ranges(["bucket/d/e/b"], [1], [2]) == [b"2"]
        assert [step async for step in fs._walk("bucket/d")] == list(fs.walk("bucket/d"))
        await fs._rm("bucket/d/e", recursive=True)
        with pytest.raises(FileNotFoundError):
            await fs._cat_file("bucket/d/e/b")

    asyncio.run(main())
    assert server.names("bucket") == ["d/a", "d/c"]
    assert sync(fs.loop, fs._cat_file, "bucket/d/c") == b"1"


def test_an_asynchronous_file_publishes_only_on_a_clean_exit(server, fs):
    async def main():
        async with await fs.open_async("bucket/a", "wb") as file:
            await file.write(DATA)
        with pytest.raises(KeyError):
            async with await fs.open_async("bucket/a", "wb") as file:
                await file.write(b"half")
                raise KeyError
        async with await fs.open_async("bucket/a") as file:
            file.seek(3)
            return await file.read(4), file.size

    assert asyncio.run(main()) == (DATA[3:7], len(DATA))
    assert server.get("bucket", "a") == DATA


def test_dir_filesystem(server, fs, gcs_options):
    folder = DirFileSystem("warmgs://bucket/d", fs)
    folder.pipe_file("a", DATA)
    with folder.open("e/b", "wb") as file:
        file.write(b"b")
    assert folder.find("") == ["a", "e/b"]
    assert folder.cat(["a", "e/b"]) == {"a": DATA, "e/b": b"b"}
    twin = warmfs.filesystem("gs", asynchronous=True, **gcs_options)
    assert asyncio.run(DirFileSystem("bucket/d", twin, asynchronous=True)._cat_file("a")) == DATA


@pytest.mark.parametrize("asynchronous", [False, True])
def test_reference_filesystem(server, gcs_options, asynchronous):
    server.put("bucket", "a", DATA)
    references = {"x": ["warmgs://bucket/a", 10, 5], "y": ["warmgs://bucket/a"]}
    fs = fsspec.filesystem(
        "reference",
        fo=references,
        remote_protocol="warmgs",
        remote_options=gcs_options | {"asynchronous": asynchronous},
        asynchronous=asynchronous,
    )
    if asynchronous:
        assert asyncio.run(fs._cat_file("x")) == DATA[10:15]
    else:
        assert fs.cat(["x", "y"]) == {"x": DATA[10:15], "y": DATA}
        with fs.open("x") as file:
            assert file.read() == DATA[10:15]


@pytest.mark.parametrize("kind", ["simplecache", "filecache", "blockcache"])
def test_fsspecs_disk_caches_fill_and_serve(server, gcs_options, tmp_path, kind):
    url = f"{kind}::warmgs://bucket/a"
    options = {"warmgs": gcs_options, kind: {"cache_storage": str(tmp_path)}}
    with fsspec.open(url, "wb", **options) as file:
        file.write(DATA)
    assert server.get("bucket", "a") == DATA
    for _ in range(2):
        warmfs.clear_cache()
        server.clear_log()
        with fsspec.open(url, **options) as file:
            assert file.read() == DATA
    assert server.bytes_sent == 0


def test_get_mapper(server, gcs_options):
    mapper = fsspec.get_mapper("warmgs://bucket/m", **gcs_options)
    mapper["a"] = b"1"
    mapper.setitems({"b/c": b"2", "d": b"3"})
    del mapper["d"]
    assert dict(mapper) == {"a": b"1", "b/c": b"2"}
    assert mapper.getitems(["a", "z"], on_error="omit") == {"a": b"1"}
    assert "z" not in mapper and mapper.get("z") is None
    mapper.clear()
    assert server.names("bucket") == []


def test_rsync(server, monkeypatch, tmp_path):
    # Some releases of GenericFileSystem drop storage options, and with them the endpoint.
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.url)
    (tmp_path / "in/e").mkdir(parents=True)
    (tmp_path / "in/a").write_bytes(DATA)
    (tmp_path / "in/e/b").write_bytes(b"b")
    server.put("bucket", "d/stale", b"x")
    generic = GenericFileSystem()
    rsync(f"file://{tmp_path}/in", "warmgs://bucket/d", delete_missing=True, fs=generic)
    assert server.names("bucket") == ["d/a", "d/e/b"]
    rsync("warmgs://bucket/d", f"file://{tmp_path}/out", fs=generic)
    assert (tmp_path / "out/a").read_bytes() == DATA
    assert (tmp_path / "out/e/b").read_bytes() == b"b"


def test_a_write_beside_a_cached_file_makes_the_next_read_ask_again(server, fs):
    warmfs.configure(stat_max_age="1h")
    server.put("bucket", "d/x", b"old")
    assert asyncio.run(fs._cat_file("bucket/d/x")) == b"old"
    server.put("bucket", "d/x", b"new")
    fs.pipe_file("bucket/d/y", b"")
    assert asyncio.run(fs._cat_file("bucket/d/x")) == b"new"
