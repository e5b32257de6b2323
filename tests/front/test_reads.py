"""What reads return, and what they cost on the wire."""

import io
import itertools
import logging
import pickle
import random
import threading

import fsspec
import pytest

import warmfs
from tests.support import KIB, MIB, content, eventually, in_threads
from warmfs._core.runtime import runtime
from warmfs.testing import Fault

BLOCK = 256 * KIB


def kinds(server):
    return [request.kind for request in server.requests]


def test_a_url_reads_through_the_cache(server, gcs_options):
    server.put("bucket", "a", data := content(20 * MIB))
    for _ in range(2):
        with fsspec.open("warmgs://bucket/a", **gcs_options) as file:
            assert b"".join(iter(lambda: file.read(MIB), b"")) == data
    assert server.bytes_sent == len(data)
    assert set(kinds(server)) == {"download"}
    assert len(server.requests) <= 21  # Blocks are small, requests large.


@pytest.mark.parametrize("size", [0, 1, 100_000, BLOCK])
def test_a_cold_small_object_costs_one_request_and_a_warm_one_none(server, fs, size):
    for name in "ab":
        server.put("bucket", name, content(size))
    for _ in range(2):
        assert fs.open("bucket/a").read() == fs.cat_file("bucket/b") == content(size)
    assert kinds(server) == ["download"] * 2
    assert warmfs.stats().cached_bytes == 2 * size


def test_a_missing_object_costs_one_request_each_time(server, fs):
    for _ in range(2):
        with pytest.raises(FileNotFoundError):
            fs.open("bucket/a")
    server.put("bucket", "a", b"now")
    assert fs.cat_file("bucket/a") == b"now"
    assert len(server.requests) == 3


@pytest.mark.parametrize("options", [{}, {"cache": False}])
def test_cat_file_is_a_python_slice(server, gcs_options, options):
    warmfs.configure(block_size="1KiB")
    server.put("bucket", "a", data := content(3000))
    fs = warmfs.filesystem("gs", **gcs_options, **options)
    bounds = [None, 0, 1, 1024, 2999, 3000, 5000, 10**30, -1, -1500, -3000, -5000]
    for start, end in itertools.product(bounds, bounds):
        warmfs.clear_cache()
        for _ in ("cold", "warm"):
            assert fs.cat_file("bucket/a", start, end) == data[start:end], (start, end)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["handle", "whole"])
def test_sixteen_threads_move_a_cold_object_once(server, fs, how):
    server.put("bucket", "a", data := content(24 * MIB))

    def read(_):
        if how == "whole":
            return fs.cat_file("bucket/a") == data
        with fs.open("bucket/a") as file:
            return b"".join(iter(lambda: file.read(MIB), b"")) == data

    assert all(in_threads(16, read))
    assert server.bytes_sent == len(data)


def test_a_large_read_uses_parallel_connections(server, fs):
    server.put("bucket", "a", data := content(32 * MIB))
    barrier = threading.Barrier(8, timeout=20)
    server.inject(Fault(kind="download", skip=1, times=8, before=lambda _: barrier.wait()))
    assert fs.cat_file("bucket/a") == data
    assert not barrier.broken


@pytest.mark.slow
def test_random_reads_fetch_their_blocks_only(server, fs):
    server.put("bucket", "a", data := content(64 * MIB))
    offsets = [random.Random(seed).randrange(len(data) // BLOCK) * BLOCK + 5 for seed in range(20)]
    with fs.open("bucket/a") as file:
        for offset in offsets:
            file.seek(offset)
            assert file.read(40 * KIB) == data[offset : offset + 40 * KIB]
    assert server.bytes_sent == len({5, *offsets}) * BLOCK


@pytest.mark.slow
def test_a_stream_is_read_ahead_and_closing_it_cancels_the_rest(server, fs):
    server.put("bucket", "a", content(64 * MIB))
    gate = threading.Event()
    beyond = lambda request: int(request.range[6:].split("-")[0]) >= 4 * MIB  # noqa: E731
    fault = server.inject(Fault(kind="download", when=beyond, hang=gate))
    with fs.open("bucket/a") as file:
        file.read(MIB)
        eventually(lambda: fault.fired >= 4)
    eventually(lambda: runtime.caches.blocks.table.loading.weight == 0)
    gate.set()
    assert warmfs.stats().bytes_fetched <= 6 * MIB
    warmfs.clear_cache()
    assert warmfs.stats().read_ahead_wasted_bytes == warmfs.stats().read_ahead_bytes > 0


def test_a_read_larger_than_the_cache_passes_it_by(server, fs):
    warmfs.configure(max_bytes="4MiB")
    server.put("bucket", "hot", content(MIB))
    server.put("bucket", "huge", data := content(16 * MIB, 1))
    fs.cat_file("bucket/hot")
    assert fs.cat_file("bucket/huge") == data
    fs.cat_file("bucket/hot")
    assert server.bytes_sent == 17 * MIB


@pytest.mark.parametrize(("size", "downloads"), [(3 * MIB, 1), (3 * MIB + 1, 2)])
def test_a_read_of_up_to_three_quarters_of_the_cache_is_kept(server, fs, size, downloads):
    warmfs.configure(max_bytes="4MiB")
    server.put("bucket", "a", data := content(size))
    assert [fs.cat_file("bucket/a") for _ in range(2)] == [data] * 2
    assert (server.bytes_sent > size) == (downloads == 2)


def test_a_read_that_passes_the_cache_by_uses_what_is_there(server, fs):
    warmfs.configure(max_bytes="4MiB")
    server.put("bucket", "a", data := content(7 * MIB // 2))
    assert fs.cat_file("bucket/a", 0, 2 * MIB) + fs.cat_file("bucket/a", 2 * MIB) == data
    assert (fs.cat_file("bucket/a"), server.bytes_sent) == (data, len(data))


@pytest.mark.parametrize("budget", [0, "1KiB", "256KiB", "1MiB"])
def test_any_budget_gives_the_right_bytes(server, fs, budget):
    limit = warmfs.configure(max_bytes=budget).max_bytes
    server.put("bucket", "a", data := content(3 * MIB))

    def read(_):
        with fs.open("bucket/a") as file:
            return b"".join(iter(lambda: file.read(200_000), b"")) == data

    assert all(in_threads(6, read))
    assert warmfs.stats().cached_bytes <= limit


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"cache": False}])
def test_a_handle_behaves_like_bytes_io(tmp_path, options):
    warmfs.configure(block_size="8KiB", max_bytes="128KiB")
    rng = random.Random(3)
    data = b"\n".join(content(rng.choice([0, 9, 300, 70_000]), i) for i in range(30))
    data += b"x" * 150_000
    (tmp_path / "a").write_bytes(data)
    model, file = io.BytesIO(data), warmfs.open(tmp_path / "a", **options)
    for _ in range(3000):
        size = rng.choice([0, 1, 7, 4096, 20_000, 70_000, 200_000])
        match rng.randrange(8):
            case 0:
                offset = rng.randrange(len(data) + 10)
                assert file.seek(offset) == model.seek(offset)
            case 1:
                offset = -min(size, model.tell(), len(data))
                whence = rng.choice([1, 2])
                assert file.seek(offset, whence) == model.seek(offset, whence)
            case 2:
                assert file.read(size) == model.read(size)
            case 3:
                ours, theirs = bytearray(size), bytearray(size)
                assert (file.readinto(ours), ours) == (model.readinto(theirs), theirs)
            case 4:
                limit = rng.choice([-1, None, size])
                assert file.readline(limit) == model.readline(limit)
            case 5:
                got = file.read1(size)
                assert got == model.read(len(got))
                assert got or not size or model.tell() >= len(data)
            case 6:
                assert data[model.tell() :].startswith(file.peek())
            case 7:
                offset = rng.randrange(len(data) + 10)
                assert file.pread(offset, size) == data[offset : offset + size]
        assert file.tell() == model.tell()


def test_handles_are_real_io_objects(server, fs):
    server.put("bucket", "a", "é1\r\n€2\nlast".encode())
    with fs.open("bucket/a", "r", encoding="utf-8") as text:
        assert list(text) == ["é1\n", "€2\n", "last"]
    file = fs.open("bucket/a")
    assert isinstance(file, io.BufferedIOBase)
    assert (file.readable(), file.seekable(), file.writable(), file.size) == (True, True, False, 14)
    for unsupported in (file.fileno, lambda: file.write(b"x")):
        with pytest.raises(io.UnsupportedOperation):
            unsupported()
    with pytest.raises(ValueError, match="negative"):
        file.seek(-1)
    file.readline()
    file.close()
    calls = (file.read, file.readline, file.tell, file.peek, lambda: file.seek(0))
    for call in (*calls, lambda: file.read(1), lambda: file.pread(0, 1)):
        with pytest.raises(ValueError, match="closed"):
            call()


def test_readinto_takes_any_contiguous_buffer(server, fs):
    numpy = pytest.importorskip("numpy")
    expected = numpy.arange(100_000, dtype="float32").reshape(100, 1000)
    server.put("bucket", "a", expected.tobytes())
    out = numpy.empty_like(expected)
    assert fs.open("bucket/a").readinto(out) == expected.nbytes
    assert (out == expected).all()


def test_positional_reads_are_thread_safe(server, fs):
    server.put("bucket", "a", data := content(8 * MIB))
    file = fs.open("bucket/a")

    def read(seed):
        rng = random.Random(seed)
        spans = [(rng.randrange(len(data)), rng.randrange(600_000)) for _ in range(40)]
        return all(file.pread(start, size) == data[start : start + size] for start, size in spans)

    assert all(in_threads(12, read))
    assert (file.tell(), server.bytes_sent <= len(data)) == (0, True)


def test_filesystems_and_handles_pickle(server, fs):
    server.put("bucket", "a", data := content(MIB))
    file = pickle.loads(pickle.dumps(fs)).open("bucket/a")
    file.read(100)
    frozen = pickle.dumps(file)
    assert pickle.loads(frozen).read() == data[100:]
    server.put("bucket", "a", content(MIB, 1))
    warmfs.clear_cache()
    with pytest.raises(warmfs.FileChangedError):
        pickle.loads(frozen).read()


def test_one_budget_serves_all_backends(server, fs, tmp_path):
    server.put("bucket", "a", content(MIB))
    (tmp_path / "a").write_bytes(content(MIB))
    fs.cat_file("bucket/a")
    warmfs.open(tmp_path / "a", cache=False).read()
    assert warmfs.stats().cached_bytes == MIB
    for _ in range(2):
        assert fsspec.open(f"warmfile://{tmp_path}/a").open().read() == content(MIB)
    assert warmfs.stats().cached_bytes == 2 * MIB
    assert warmfs.stats().backends["file"].bytes_fetched == 2 * MIB


def test_requests_are_logged(server, fs, caplog):
    server.put("bucket", "a", b"x")
    with caplog.at_level(logging.DEBUG, "warmfs"):
        fs.cat_file("bucket/a")
        eventually(lambda: "206" in caplog.text)
    assert "GET" in caplog.text
