"""A process sees the directories that it has made, although an object store keeps none."""

import pytest

import warmfs
from tests.stores import fresh_warmfs  # noqa: F401
from warmfs import gfile
from warmfs._core import made_directories


@pytest.mark.parametrize("make", ["makedirs", "mkdir"])
def test_a_made_directory_looks_alike_in_every_store(store, make):
    store.put("a/file", b"")
    getattr(store.fs, make)(store / "a/b/c")
    fs = warmfs.filesystem(store.scheme, **store.other_options)
    for name in ("a/b", "a/b/c", "a/b/c/"):
        path = store / name
        assert (fs.isdir(path), fs.exists(path), fs.isfile(path)) == (True, True, False)
        assert fs.info(path, refresh=True)["type"] == "directory"
    assert not fs.exists(store / "a/b/c/d") and not fs.exists(store / "a/bc")
    assert (fs.ls(store / "a/b/c"), store.relative(fs.ls(store / "a"))) == ([], ["a/b", "a/file"])
    assert store.relative(fs.find(store / "a", withdirs=True)) == ["a", "a/b", "a/b/c", "a/file"]
    assert store.relative(fs.glob(store / "a/b*/*")) == ["a/b/c"]
    assert [dirs for _, dirs, _ in fs.walk(store / "a")] == [["b"], ["c"], []]
    assert store.names() == ["a/file"]


def test_removing_forgets(store):
    fs = store.fs
    for name in ("a/b/c", "a/d/e", "a/f/g"):
        fs.makedirs(store / name)
    with pytest.raises(OSError, match="not empty"):
        fs.rmdir(store / "a/b")
    with pytest.raises(IsADirectoryError):
        fs.rm_file(store / "a/b")
    fs.rmdir(store / "a/b/c")
    fs.rm(store / "a/d", recursive=True)
    assert store.relative(fs.find(store / "a", withdirs=True)) == ["a", "a/b", "a/f", "a/f/g"]
    fs.pipe_file(store / "a/f/file", b"")
    fs.mv(store / "a/f", store / "moved", recursive=True)
    assert store.relative(fs.ls(store / "a")) == ["a/b"]
    fs.rm(store / "a", recursive=True)
    assert not any(fs.exists(store / name) for name in ("a", "a/b", "a/d/e", "a/f/g"))


def test_a_file_is_never_taken_for_a_directory(object_store):
    store, fs = object_store, object_store.fs
    store.put("p", b"data")
    fs.makedirs(store / "p", exist_ok=True)
    assert (fs.isdir(store / "p"), fs.size(store / "p")) == (False, 4)
    assert [info["type"] for info in fs.ls(store.top, detail=True)] == ["file"]
    fs.rm(store / "p")
    assert not fs.exists(store / "p")


def test_no_bucket_is_invented(object_store):
    fs, bucket = object_store.fs, f"{object_store.bucket}-missing"
    fs.makedirs(f"{bucket}/a")
    assert not fs.exists(bucket)
    with pytest.raises(FileNotFoundError):
        fs.touch(f"{bucket}/a/file")


def test_copies_land_where_they_do_without_makedirs(object_store, tmp_path):
    (tmp_path / "file").write_bytes(b"data")
    object_store.fs.makedirs(object_store / "new")
    object_store.fs.put(str(tmp_path), object_store / "new", recursive=True)
    assert object_store.names() == ["new/file"]


def test_only_the_latest_are_remembered(stores, monkeypatch):
    store = stores("gs")
    monkeypatch.setattr(made_directories, "MAX_DIRECTORIES", 5)
    for index in range(10):
        store.fs.makedirs(store / str(index))
    assert store.requests() == []
    assert store.relative(store.fs.ls(store.top)) == ["7", "8", "9"]


def test_gfile_agrees(stores, monkeypatch):
    store = stores("gs")
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", store.server.url)
    store.fs.makedirs(store / "a/b")
    assert gfile.isdir(store.url("a/b")) and gfile.stat(store.url("a/b")).is_directory
    assert (gfile.listdir(store.url("a")), gfile.listdir(store.url("a/b"))) == (["b"], [])
    gfile.makedirs(store.url("a/b"))
    assert store.names() == ["a/b/"]  # Other processes must see what gfile makes.
    gfile.rmtree(store.url("a"))
    assert not store.fs.exists(store / "a/b")
