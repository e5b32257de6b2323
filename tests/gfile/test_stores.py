"""gfile on local files, GCS, S3 and a plugin."""

# ruff: noqa: F811
import contextlib
import gc
import gzip
import io
import itertools
import os
import zipfile

import fsspec
import pytest

import warmfs
from tests.stores import fresh_warmfs, object_store, store, stores  # noqa: F401
from tests.support import MIB, ROOT, content
from warmfs import FileChangedError, gfile, plugins
from warmfs.gfile import errors

TREE = {"d/a.txt": b"a", "d/b.csv": b"bb", "d/.h": b"h", "d/s/c.txt": b"ccc", "e/s/c.txt": b"e"}


@pytest.fixture
def at(monkeypatch):
    """Gives gfile a store's options as a user would, and returns a function from name to URL."""

    def configure(store):
        monkeypatch.setitem(fsspec.config.conf, store.scheme, store.options)
        return lambda name: f"{store.scheme}://{store / name}"

    return configure


def write(url, data, mode="wb"):
    with gfile.GFile(url, mode) as file:
        file.write(data)


def test_write_append_and_read(store, at):
    url = at(store)("a b#%41?[é]*")
    write(url, "é\n", "w")
    write(url, b"two\n", "a")
    assert store.files() == {"a b#%41?[é]*": "é\ntwo\n".encode()}
    assert list(gfile.GFile(url)) == ["é\n", "two\n"]
    length, mtime_nsec, is_directory = gfile.stat(url)
    assert (length, is_directory) == (7, False)
    assert mtime_nsec > 10**18
    with gfile.GFile(url, "rb") as file:
        file.seek(-4, 2)
        assert (file.read(3), file.tell(), file.size()) == (b"two", 6, 7)


def test_directories(store, at):
    url = at(store)
    store.fill(TREE)
    gfile.makedirs(url("new/deep"))
    gfile.makedirs(url("new/deep"))
    gfile.mkdir(url("new/other"))
    gfile.mkdir(url("d/a.txt"))
    assert gfile.listdir(url("d")) == gfile.listdir(url("d/")) == [".h", "a.txt", "b.csv", "s"]
    assert (gfile.listdir(url("new")), gfile.listdir(url("new/deep"))) == (["deep", "other"], [])
    names = ("d", "new/deep", "d/a.txt", "d/a", "d/a.txt/x")
    assert [gfile.isdir(url(name)) for name in names] == [True, True, False, False, False]
    assert [gfile.exists(url(name)) for name in names] == [True, True, True, False, False]
    assert gfile.stat(url("d")).is_directory
    assert list(gfile.walk(url("d"))) == [
        (url("d"), ["s"], [".h", "a.txt", "b.csv"]),
        (url("d/s"), [], ["c.txt"]),
    ]
    gfile.rmtree(url("new"))
    gfile.rmtree(url("d"))
    assert store.names() == ["e/s/c.txt"]
    assert not gfile.exists(url("new"))


def test_refusals_change_nothing(store, at):
    url = at(store)
    store.fill(TREE)
    a, b, d, e, gone = map(url, ("d/a.txt", "d/b.csv", "d", "e", "d/*"))
    refusals = {
        errors.NotFoundError: [
            *((call, gone) for call in (gfile.stat, gfile.remove, gfile.rmtree, gfile.listdir)),
            (gfile.listdir, a),
            (gfile.GFile(gone).read,),
            (gfile.copy, gone, url("new")),
            (gfile.rename, gone, url("new")),
        ],
        errors.AlreadyExistsError: [(gfile.copy, a, b), (gfile.rename, a, b), (gfile.rename, d, e)],
        errors.FailedPreconditionError: [
            (gfile.remove, d),
            (gfile.makedirs, a),
            (gfile.GFile(d).read,),
            (gfile.copy, a, e, True),
            (gfile.rename, a, e, True),
            (gfile.rename, e, a, True),
            (gfile.rename, d, e, True),
        ],
        errors.InvalidArgumentError: [(gfile.copy, d, url("new")), (gfile.rename, d, url("d/s/x"))],
    }
    for kind, cases in refusals.items():
        for call, *arguments in cases:
            with pytest.raises(kind):
                call(*arguments)
    gfile.copy(a, a, overwrite=True)
    gfile.rename(a, a, overwrite=True)
    assert store.files() == TREE


def test_copy_rename_and_remove(store, at):
    url = at(store)
    store.fill(TREE)
    gfile.copy(url("d/a.txt"), url("copy"))
    gfile.copy(url("d/b.csv"), url("copy"), overwrite=True)
    gfile.rename(url("copy"), url("moved"))
    gfile.rename(url("d/.h"), url("d/a.txt"), overwrite=True)
    gfile.remove(url("d/b.csv"))
    gfile.rename(url("d"), url("d2"))
    gfile.mkdir(url("empty"))
    gfile.rename(url("e"), url("empty"), overwrite=True)
    files = {name: data for name, data in store.files().items() if name[-1] != "/"}
    assert files == {"moved": b"bb", "d2/a.txt": b"h", "d2/s/c.txt": b"ccc", "empty/s/c.txt": b"e"}
    assert not any(gfile.exists(url(name)) for name in ("d", "e", "copy"))


def test_glob(store, at):
    url = at(store)
    store.fill(TREE | {"d/[x]*": b""})
    expected = {
        "d/*": ["d/.h", "d/[x]*", "d/a.txt", "d/b.csv", "d/s"],
        "*/s/*.txt": ["d/s/c.txt", "e/s/c.txt"],
        "?/s/c.txt": ["d/s/c.txt", "e/s/c.txt"],
        "**/*.txt": ["d/a.txt"],
        "[^d]/s": ["e/s"],
        r"d/\[x\]\*": ["d/[x]*"],
        "d/a.txt": ["d/a.txt"],
        "d/a.txt/*": [],
        "missing/*": [],
    }
    for pattern, names in expected.items():
        assert gfile.glob(url(pattern)) == list(map(url, names))


def test_glob_lists_only_what_can_match(object_store, at):
    url = at(object_store)
    object_store.fill(TREE)
    object_store.requests()
    assert gfile.glob(url("d*/s/c*")) == [url("d/s/c.txt")]
    assert object_store.prefixes() == ["top/d", "top/d/s/c"]


def test_a_second_read_makes_no_request(object_store, at):
    url, data = at(object_store)("file"), content(MIB)
    fsspec.config.conf[object_store.scheme] = object_store.options | {"cache_timeout": 600}
    object_store.put("file", data)
    assert gfile.GFile(url, "rb").read() == data
    object_store.requests()
    assert gfile.GFile(url, "rb").read() == data
    assert object_store.requests() == []


def test_buckets_are_neither_made_nor_removed(object_store, at):
    at(object_store)
    object_store.fill(TREE)
    bucket = f"{object_store.scheme}://{object_store.bucket}"
    gfile.makedirs(bucket)
    for call in (gfile.mkdir, gfile.makedirs):
        with pytest.raises(errors.NotFoundError):
            call(bucket + "x")
    with pytest.raises(errors.InvalidArgumentError):
        gfile.rename(bucket, bucket + "x")
    gfile.rmtree(bucket)
    assert (object_store.names(), gfile.isdir(bucket), gfile.listdir(bucket)) == ([], True, [])


def test_a_refusal_is_not_absence(object_store, at):
    url = at(object_store)
    object_store.refuse(lambda method, name: True)
    for call in (gfile.exists, gfile.isdir, gfile.listdir, gfile.glob, gfile.rmtree):
        with pytest.raises(errors.PermissionDeniedError):
            call(url("d/*"))
    with pytest.raises(errors.PermissionDeniedError):
        list(gfile.walk(url("d")))
    seen = []
    assert list(gfile.walk(url("d"), onerror=seen.append)) == []
    assert [error.error_code for error in seen] == [7]


def test_rmtree_reports_what_is_left(stores, at):
    gcs = stores("gs")
    url = at(gcs)
    gcs.fill(TREE)
    gcs.refuse(lambda method, name: method == "DELETE" and name.endswith("b.csv"))
    with pytest.raises(errors.PermissionDeniedError, match="b.csv"):
        gfile.rmtree(url("d"))
    assert gcs.names() == ["d/b.csv", "e/s/c.txt"]


def test_copy_crosses_stores_and_rename_does_not(stores, at):
    chain, data = [stores(scheme) for scheme in ("file", "gs", "s3", "file")], content(MIB + 1)
    urls = [at(each)("file") for each in chain]
    chain[0].put("file", data)
    for source, target in itertools.pairwise(urls):
        with pytest.raises(errors.UnimplementedError):
            gfile.rename(source, target)
        gfile.copy(source, target)
    assert [each.get("file") for each in chain] == [data] * 4


def test_a_reader_keeps_to_one_version(store, at):
    url = at(store)("file")
    store.put("file", content(2 * MIB))
    file = gfile.GFile(url, "rb")
    file.seek(MIB)
    store.put("file", content(2 * MIB + 1, seed=1))
    with pytest.raises(errors.FailedPreconditionError) as caught:
        file.read()
    assert isinstance(caught.value, FileChangedError)


def _directly(file):
    with file:
        file.write(b"half")
        raise KeyError


def _never_written(file):
    with contextlib.closing(file):
        raise KeyError


def _through_gzip(file):
    with contextlib.closing(file), gzip.GzipFile(fileobj=file, mode="wb") as out:
        out.write(b"half")
        raise KeyError


@pytest.mark.parametrize("fail", [_directly, _never_written, _through_gzip])
def test_an_exception_publishes_nothing(store, at, fail):
    store.put("file", b"old")
    with pytest.raises(KeyError):
        fail(gfile.GFile(at(store)("file"), "wb"))
    assert (store.files(), store.unfinished()) == ({"file": b"old"}, [])


def test_a_dropped_writer_warns(tmp_path):
    with pytest.warns(UserWarning, match="never closed"):
        gfile.GFile(tmp_path / "file", "w").write("lost")
        gc.collect()
    assert os.listdir(tmp_path) == []


def test_both_directions_see_what_is_not_yet_published(store, at):
    old, new = content(100_000), content(9 * MIB, seed=1)
    store.put("file", old)
    with gfile.GFile(at(store)("file"), "a+b") as file:
        assert file.read(10) == old[:10]
        file.write(new)
        assert file.read() == old[10:] + new
        file.write(b"!")
        assert (file.read(), file.size()) == (b"!", len(old + new) + 1)
        assert store.get("file") == old
    assert store.get("file") == old + new + b"!"


def test_zipfile_and_numpy(store, at):
    import numpy as np

    url = at(store)
    with gfile.GFile(url("a.zip"), "wb") as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr("name", "text")
    assert zipfile.ZipFile(io.BytesIO(store.get("a.zip"))).read("name") == b"text"
    assert zipfile.ZipFile(gfile.GFile(url("a.zip"), "rb")).read("name") == b"text"
    with gfile.GFile(url("a.npy"), "wb") as file:
        np.save(file, np.arange(5))
    assert np.load(gfile.GFile(url("a.npy"), "rb")).tolist() == [0, 1, 2, 3, 4]


def test_the_empty_path_is_not_the_working_directory(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.chdir(tmp_path)
    for path in ("", "file://"):
        with pytest.raises(errors.NotFoundError):
            gfile.rmtree(path)
    assert os.listdir(tmp_path) == ["file"]


def test_a_plugins_scheme(tmp_path, monkeypatch):
    plugin = plugins.register(ROOT / "examples/warmfs-sqlite/warmfs_sqlite.py", replace=True)
    try:
        monkeypatch.setitem(fsspec.config.conf, "warmsqlite", {"database": str(tmp_path / "db")})
        assert "sqlite" in gfile.get_registered_schemes()
        gfile.makedirs("sqlite://d/s")
        write("sqlite://d/s/a", b"data")
        gfile.copy("sqlite://d/s/a", "sqlite://b")
        gfile.rename("sqlite://d", "sqlite://e")
        assert gfile.glob(["sqlite://*", "sqlite://*/*/a"]) == [
            "sqlite://b",
            "sqlite://e",
            "sqlite://e/s/a",
        ]
        assert gfile.GFile("sqlite://e/s/a").read() == "data"
        with pytest.raises(errors.UnimplementedError):
            write("sqlite://b", b"more", "a")
        gfile.rmtree("sqlite://e")
        assert list(gfile.walk("sqlite://")) == [("sqlite://", [], ["b"])]
    finally:
        plugins.unregister(plugin)


def test_a_write_joins_the_filesystems_transaction(tmp_path):
    with warmfs.filesystem("file").transaction:
        with gfile.GFile(tmp_path / "f", "w") as file:
            file.write("new")
        assert not (tmp_path / "f").exists()
    assert (tmp_path / "f").read_text() == "new"
