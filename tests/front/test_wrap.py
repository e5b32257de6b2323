"""fsspec's memory, local and archive filesystems behind the cache."""

import asyncio
import os
import pickle
import tarfile
import tempfile
import time

import fsspec
import pytest
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.memory import MemoryFileSystem

import warmfs
from tests.support import KIB, MIB, content, in_threads

DATA = content(MIB)


@pytest.fixture(params=["memory", "file", "dir"])
def place(request, tmp_path):
    """A foreign filesystem and an empty directory in it."""
    inner, top = fsspec.filesystem("file"), str(tmp_path / "top")
    if request.param == "memory":
        inner = fsspec.filesystem("memory")
    elif request.param == "dir":
        inner, top = DirFileSystem(str(tmp_path), inner), "top"
    inner.mkdir(top)
    yield inner, top
    if inner.exists(top):
        inner.rm(top, recursive=True)


class Stranger(LocalFileSystem):
    """A filesystem of which warmfs knows nothing, and which notices overlapping calls."""

    protocol = "stranger"
    busy = overlapped = False

    def cat_file(self, *args, **kwargs):
        self.overlapped |= self.busy
        self.busy = True
        time.sleep(0.02)
        self.busy = False
        return super().cat_file(*args, **kwargs)


def test_reads_are_cached_and_follow_changes(place):
    inner, top = place
    inner.pipe_file(path := f"{top}/a", DATA)
    fs = warmfs.wrap(inner)
    assert [fs.cat_file(path), asyncio.run(fs._cat_file(path))] == [DATA, DATA]
    assert fs.cat_file(inner.unstrip_protocol(path), 5, 9) == DATA[5:9]
    assert warmfs.stats().bytes_fetched == len(DATA)
    inner.pipe_file(path, DATA[::-1])
    assert fs.cat_file(path) == DATA[::-1]


def test_a_handle_never_mixes_versions(place):
    inner, top = place
    inner.pipe_file(path := f"{top}/a", DATA)
    with warmfs.wrap(inner).open(path) as file:
        assert file.pread(1, 5) == DATA[1:6]
        inner.pipe_file(path, DATA[::-1])
        with pytest.raises(warmfs.FileChangedError):
            file.pread(900 * KIB, 5)


def test_a_tree_is_written_listed_copied_and_removed(place, tmp_path):
    inner, top = place
    fs = warmfs.wrap(inner, cache_timeout=60)
    fs.makedirs(f"{top}/d/e")
    fs.pipe({f"{top}/d/a": b"1", f"{top}/d/e/b": DATA})
    fs.copy(f"{top}/d", f"{top}/copy", recursive=True)
    fs.mv(f"{top}/d/a", f"{top}/moved")
    names = [f"{top}/{name}" for name in ("copy/a", "copy/e/b", "d/e/b", "moved")]
    assert fs.find(top) == inner.find(top) == names
    assert fs.cat(f"{top}/*/e/b") == {names[1]: DATA, names[2]: DATA}
    fs.get(f"{top}/moved", str(tmp_path / "got"))
    assert (tmp_path / "got").read_bytes() == b"1"
    with pytest.raises(FileExistsError):
        fs.open(f"{top}/moved", "xb")
    with pytest.raises(IsADirectoryError):
        fs.cat_file(f"{top}/d")
    fs.rm(top, recursive=True)
    assert not inner.exists(top)


def test_a_write_is_whole_or_nothing(place, tmp_path, monkeypatch):
    inner, top = place
    (spool := tmp_path / "spool").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(spool))
    fs = warmfs.wrap(inner)
    fs.pipe_file(path := f"{top}/a", b"old")
    with pytest.raises(KeyError), fs.open(path, "wb") as file:
        file.write(DATA)
        assert (inner.cat_file(path), len(os.listdir(spool))) == (b"old", 1)
        raise KeyError
    assert inner.cat(f"{top}/*") == {path: b"old"}
    assert os.listdir(spool) == []


def test_an_upload_that_fails_halfway_leaves_the_old_file(tmp_path):
    class Full(LocalFileSystem):
        def put_file(self, source, target, **kwargs):
            self.pipe_file(target, b"half")
            raise OSError("no space")

    (tmp_path / "a").write_bytes(b"old")
    with pytest.raises(OSError, match="no space"):
        warmfs.wrap(Full()).pipe_file(tmp_path / "a", DATA)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"a": b"old"}


def test_an_unknown_filesystem_is_written_to_only_on_request(tmp_path):
    with pytest.raises(NotImplementedError, match="partial_writes=True"):
        warmfs.wrap(Stranger()).pipe_file(tmp_path / "a", b"data")
    assert os.listdir(tmp_path) == []
    warmfs.wrap(Stranger(), partial_writes=True).pipe_file(tmp_path / "a", b"data")
    assert (tmp_path / "a").read_bytes() == b"data"


def test_an_unknown_filesystem_gets_one_call_at_a_time(tmp_path):
    for index in range(8):
        (tmp_path / str(index)).write_bytes(content(KIB, index))
    fs = warmfs.wrap(inner := Stranger(skip_instance_cache=True))
    found = in_threads(8, lambda index: fs.cat_file(tmp_path / str(index)))
    assert found == [content(KIB, index) for index in range(8)]
    assert not inner.overlapped


def test_archives_with_the_same_names_do_not_share(tmp_path):
    for seed in range(2):
        (tmp_path / "member").write_bytes(content(MIB, seed))
        os.utime(tmp_path / "member", (1, 1))
        with tarfile.open(tmp_path / "a.tar", "w") as archive:
            archive.add(tmp_path / "member", "member")
        fs = warmfs.wrap(fsspec.filesystem("tar", fo=str(tmp_path / "a.tar")))
        assert fs.ls("") == ["member"]
        assert fs.cat_file("member") == content(MIB, seed)


def test_a_store_whose_own_listings_never_expire(server, gcs_options):
    server.put("bucket", "d/a", b"one")
    fs = warmfs.wrap(fsspec.filesystem("gs", project="p", **gcs_options), cache_timeout=0)
    assert fs.cat("gs://bucket/d/*") == {"bucket/d/a": b"one"}
    server.put("bucket", "d/a", b"two")
    assert fs.cat_file("bucket/d/a") == b"two"
    fs.pipe_file("bucket/d/b", DATA)
    assert server.get("bucket", "d/b") == DATA


def test_wrappers_and_handles_pickle_and_pass_through_json(place):
    inner, top = place
    inner.pipe_file(path := f"{top}/a", DATA)
    fs = warmfs.wrap(inner, cache_timeout=9)
    for twin in (pickle.loads(pickle.dumps(fs)), fsspec.AbstractFileSystem.from_json(fs.to_json())):
        assert twin == fs != warmfs.wrap(inner, cache_key="other")
        assert twin.cat_file(path) == DATA
    assert pickle.loads(pickle.dumps(fs.open(path))).read() == DATA
    assert warmfs.stats().bytes_fetched == len(DATA)


def test_bad_arguments(fs):
    with pytest.raises(TypeError, match="fsspec filesystem, not str"):
        warmfs.wrap("memory")
    with pytest.raises(ValueError, match="no option 'token'"):
        warmfs.wrap(MemoryFileSystem(), token="secret")
    with pytest.raises(ValueError, match="asynchronous"):
        warmfs.wrap(fsspec.filesystem("http", asynchronous=True))
    assert warmfs.wrap(fs) is fs
    with pytest.warns(UserWarning, match="cache_key is ignored"):
        assert warmfs.wrap(fs, cache_key="key") is fs
