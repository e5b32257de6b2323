"""The contracts of `stat`, `read` and `list`, checked on the backend itself."""

import zlib
from concurrent.futures import ThreadPoolExecutor

import google_crc32c
import pytest

from warmfs._util.checksums import CRCS
from warmfs.errors import FileChangedError
from warmfs.plugins import Capability, ListRequest, ReadRequest
from warmfs.testing._conformance._scratch import Recorder, Scratch, content

SIZE = 300_000  # More than one block, and no multiple of one.
TREE = {"a1": b"1", "a2": b"22", "b": b"", "sub/c": b"333", "sub/deep/d": b"4444", "sub2/e": b"5"}


class _SinkError(Exception):
    pass


class _FailingSink(Recorder):
    def write(self, data: bytes | bytearray | memoryview) -> None:
        raise _SinkError


class ReadTests:
    def test_ranges(self, scratch: Scratch) -> None:
        data = content(SIZE)
        path = scratch.put("file", data)
        stat = scratch.stat(path)
        assert (stat.path, stat.size, stat.is_dir) == (path, SIZE, False)
        inside = [(0, 1), (0, SIZE), (1, 2), (4095, 270_001), (SIZE - 1, SIZE)]
        beyond = [(SIZE - 5, SIZE + 5), (0, 2 * SIZE), (SIZE, SIZE + 1), (2 * SIZE, 3 * SIZE)]
        for version in (None, stat.version):
            for start, stop in inside + beyond:
                got = scratch.read(path, start, stop, version=version)
                assert got.data == data[start:stop], f"bytes {start} to {stop}"
                assert got.stat
                assert (got.stat.path, got.stat.size) == (path, SIZE)
                assert got.stat.version == stat.version

    def test_an_empty_file(self, scratch: Scratch) -> None:
        path = scratch.put("empty", b"")
        stat = scratch.stat(path)
        assert (stat.size, stat.is_dir) == (0, False)
        for version in (None, stat.version):
            assert scratch.read(path, 0, 100, version=version).data == b""
        assert scratch.fs.cat_file(path) == b""

    def test_each_content_has_its_own_version(self, scratch: Scratch) -> None:
        """Also where the size stays and the clock has hardly moved."""
        versions = [scratch.stat(scratch.put("file", bytes([n]) * 9)).version for n in range(3)]
        assert len(set(versions)) == 3

    def test_a_replaced_version_is_never_read(self, scratch: Scratch) -> None:
        path = scratch.put("file", b"old content")
        old = scratch.stat(path).version
        scratch.put("file", b"new content")
        sink = Recorder()
        try:
            scratch.fs._store.call(scratch.backend.read, ReadRequest(path, 0, 11, old), sink)
        except FileChangedError:
            assert sink.data == b""
        else:  # The backend may still have that version.
            assert (sink.stat and sink.stat.version, sink.data) == (old, b"old content")
        assert scratch.read(path, 0, 11).data == b"new content"

    def test_a_deleted_version_has_changed(self, scratch: Scratch) -> None:
        scratch.needs(Capability.WRITE)
        path = scratch.put("file", b"content")
        version = scratch.stat(path).version
        scratch.fs.rm_file(path)
        with pytest.raises(FileChangedError):
            scratch.read(path, 0, 7, version=version)
        with pytest.raises(FileNotFoundError):
            scratch.read(path, 0, 7)

    def test_an_error_of_the_sink_passes_through(self, scratch: Scratch) -> None:
        request = ReadRequest(scratch.put("file", b"content"), 0, 7)
        with pytest.raises(_SinkError):
            scratch.backend.retry.call(lambda: scratch.backend.read(request, _FailingSink()))

    def test_threads_share_the_backend(self, scratch: Scratch) -> None:
        data = content(SIZE)
        path = scratch.put("file", data)
        with ThreadPoolExecutor(8) as pool:
            starts = range(0, SIZE, 20_000)
            parts = pool.map(lambda start: scratch.read(path, start, start + 20_000).data, starts)
            assert b"".join(parts) == data

    def test_a_checksum_is_of_the_bytes_that_are_read(self, scratch: Scratch) -> None:
        data = content(1000)
        path = scratch.put("file", data)
        right = [None, ("crc32c", google_crc32c.value(data)), ("crc32", zlib.crc32(data))]
        right.append(("crc64nvme", CRCS["crc64nvme"].extend(data, 0)))
        for stat in (scratch.stat(path), scratch.read(path, 10, 20).stat):
            assert stat
            assert stat.checksum in right

    def test_a_second_read_comes_from_the_cache(self, scratch: Scratch) -> None:
        data = content(SIZE)
        path, counters = scratch.put("file", data), scratch.fs._store.counters
        assert scratch.fs.cat_file(path) == data
        assert scratch.fs.cat_file(path) == data  # A local file's version may have just settled.
        misses = counters.misses
        assert scratch.fs.cat_file(path, -1000) == data[-1000:]
        assert scratch.fs._store.local or counters.misses == misses
        assert scratch.fs.cat_file(scratch.put("file", data[::-1])) == data[::-1]

    @pytest.mark.parametrize("limit", [None, 1, 2])
    def test_the_pages_hold_every_child(self, scratch: Scratch, limit: int | None) -> None:
        scratch.needs_listing()
        scratch.fill(TREE)
        found = scratch.entries(ListRequest(scratch.path, limit=limit))
        sizes = {stat.path: None if stat.is_dir else stat.size for stat in found}
        expected = {"a1": 1, "a2": 2, "b": 0, "sub": None, "sub2": None}
        assert sizes == {scratch / name: size for name, size in expected.items()}

    def test_a_listed_version_can_be_read(self, scratch: Scratch) -> None:
        scratch.needs_listing()
        path = scratch.put("file", b"content")
        (stat,) = scratch.entries(ListRequest(scratch.path))
        assert scratch.read(path, 0, 7, version=stat.version).data == b"content"

    def test_a_prefix_keeps_what_starts_with_it(self, scratch: Scratch) -> None:
        scratch.needs_listing()
        scratch.fill(TREE)
        for prefix, names in {"a": ["a1", "a2"], "sub": ["sub", "sub2"], "b": ["b"]}.items():
            found = scratch.entries(ListRequest(scratch.path, prefix))
            assert {stat.path for stat in found} >= {scratch / name for name in names}

    @pytest.mark.parametrize("limit", [None, 1])
    def test_a_recursive_listing(self, scratch: Scratch, limit: int | None) -> None:
        scratch.needs(Capability.RECURSIVE_LIST)
        scratch.fill(TREE)
        found = scratch.entries(ListRequest(scratch / "sub", recursive=True, limit=limit))
        files = sorted(stat.path for stat in found if not stat.is_dir)
        assert scratch.names(files) == ["sub/c", "sub/deep/d"]

    def test_find_walk_glob_and_du_agree(self, scratch: Scratch) -> None:
        scratch.needs_listing()
        fs, names = scratch.fs, scratch.names
        scratch.fill(TREE)
        assert names(fs.find(scratch.path)) == sorted(TREE)
        assert names(fs.find(scratch.path, maxdepth=2)) == ["a1", "a2", "b", "sub/c", "sub2/e"]
        walked = [f"{top}/{name}" for top, _, files in fs.walk(scratch.path) for name in files]
        assert sorted(names(walked)) == sorted(TREE)
        assert names(fs.glob(scratch / "a?")) == ["a1", "a2"]
        assert names(fs.glob(scratch / "sub*/*")) == ["sub/c", "sub/deep", "sub2/e"]
        assert names(fs.glob(scratch / "**/d")) == ["sub/deep/d"]
        assert fs.du(scratch / "sub") == 7
