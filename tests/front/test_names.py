"""Names are data."""

import gzip
import os

import fsspec
import pytest

import warmfs
from tests.s3_server import SETUP_KEY
from tests.stores import fresh_warmfs  # noqa: F401
from tests.support import content

AWKWARD = [
    *("#x", "a#1", "a%20b", "a b", "a+b", "a?x=1", "a?versionId=1", "a", "[ab]", "b", "*", "**"),
    *("é", "e\u0301", "日本/🙂", "[d]/*", "~", "$HOME", "a\tb", " ", "a\\b", "x:y"),
]


@pytest.mark.slow
def test_awkward_names_survive_every_operation(store, tmp_path):
    fs = store.fs
    files = {name: name.encode() for name in AWKWARD}

    def under(top):
        return {f"{top}/{name}": data for name, data in files.items()}

    for name, data in under("d").items():
        fs.makedirs((store / name).rpartition("/")[0], exist_ok=True)
        with fs.open(store.url(name), "xb") as file:
            file.write(data)
    assert store.files() == under("d")
    assert store.relative(fs.find(store / "d")) == sorted(under("d"))
    assert store.relative(fs.glob(store / "d/**", withdirs=False)) == sorted(under("d"))
    paths = {store / name: data for name, data in under("d").items()}
    assert fs.cat(list(paths)) == fs.cat(store / "d", recursive=True) == paths
    assert [fs.info(path)["name"] for path in paths] == list(paths)

    fs.get(store / "d", tmp_path / "down", recursive=True)
    assert {name: (tmp_path / "down" / name).read_bytes() for name in files} == files
    fs.put(tmp_path / "down", store / "up", recursive=True)
    fs.copy(store / "up", store / "copy", recursive=True)
    fs.mv(store / "up", store / "moved", recursive=True)
    assert store.files() == under("d") | under("copy") | under("moved")
    fs.rm([store / name for name in under("d")])
    fs.rm(store / "copy", recursive=True)
    assert store.files() == under("moved")


@pytest.mark.parametrize("name", ["[ab]", "*", "?"])
def test_a_name_that_exists_is_not_a_pattern(store, tmp_path, name):
    others = store.fill({"a": b"1", "b": b"2"})
    store.put(name, b"literal")
    fs = store.fs
    assert fs.cat(store / name) == b"literal"
    fs.get(store / name, tmp_path / "got")
    fs.put(tmp_path / "got", store / f"put{name}")
    fs.copy(store / name, store / f"copy{name}")
    fs.mv(store / f"copy{name}", store / "moved")
    fs.rm(store / name)
    assert store.files() == others | {"moved": b"literal", f"put{name}": b"literal"}


def test_urls_are_not_decoded(store):
    files = store.fill({"d/#x": b"1", "a%20b": b"2", "a b": b"3", "a?x=1": b"4", "a": b"5"})
    for name, data in files.items():
        with warmfs.open(store.url(name), **store.options) as file:
            assert file.read() == data
        with fsspec.open(store.url(name), **store.options) as file:
            assert file.read() == data


def test_a_doubled_slash_is_part_of_the_name(object_store, tmp_path):
    store, fs = object_store, object_store.fs
    files = {"a/b": b"1", "a//b": b"2", "a///c": b"3", "a/./b": b"4", "a/x/../b": b"5"}
    fs.pipe({store / name: data for name, data in files.items()})
    assert store.files() == files
    assert store.relative(fs.find(store / "a")) == sorted(files)
    walked = [f"{top}/{name}" for top, _, names in fs.walk(store / "a") for name in names]
    assert sorted(store.relative(walked)) == sorted(files)
    fs.copy(store / "a", store / "c", recursive=True)
    fs.mv(store / "a", store / "m", recursive=True)
    assert store.files() == {top + name[1:]: data for top in "cm" for name, data in files.items()}
    fs.rm(store / "c", recursive=True)
    fs.rm([store / "m/x/../b", store / "m/./b"])
    with pytest.raises(ValueError, match="would both become"):
        fs.get(store / "m", tmp_path / "down", recursive=True)
    assert os.listdir(tmp_path) == []
    fs.rm(store / "m//b")
    assert store.names() == ["m///c", "m/b"]


def test_a_file_beside_a_directory_of_its_name(object_store, tmp_path):
    store, fs = object_store, object_store.fs
    files = store.fill({"p": b"file", "p/q": b"below"})
    assert [fs.info(store / name)["type"] for name in ("p", "p/")] == ["file", "directory"]
    assert (fs.cat(store / "p"), fs.ls(store / "p")) == (b"file", [store / "p/q"])
    assert sorted(info["type"] for info in fs.ls(store.top, detail=True)) == ["directory", "file"]
    assert store.relative(fs.find(store.top)) == store.relative(fs.find(store / "p")) == list(files)
    assert next(fs.walk(store.top))[1:] == (["p"], ["p"])
    with pytest.raises(ValueError, match="would both become"):
        fs.get(store.top, tmp_path / "down", recursive=True)

    fs.copy(store / "p", store / "both", recursive=True)
    fs.mv(store / "p", store / "alone")
    fs.rm(store / "both/", recursive=True)
    assert store.files() == {"alone": b"file", "both": b"file", "p/q": b"below"}
    store.put("p", b"file")
    fs.rm(store / "p")
    assert store.names() == ["alone", "both", "p/q"]


def test_a_marker_is_not_a_file(object_store, tmp_path):
    store, fs = object_store, object_store.fs
    store.fill({"d/": b"", "d/f": b"1", "d/empty/": b""})
    for name in ("d", "d/", "d/empty", "d/empty/"):
        assert (fs.isdir(store / name), fs.isfile(store / name)) == (True, False)
        with pytest.raises((FileNotFoundError, IsADirectoryError)):
            fs.cat_file(store / name)
    assert store.relative(fs.ls(store / "d")) == ["d/empty", "d/f"]
    assert store.relative(fs.find(store.top)) == ["d/f"]
    with pytest.raises(IsADirectoryError):
        fs.pipe_file(store / "d/", b"data")
    fs.get(store / "d", tmp_path / "d", recursive=True)
    assert ((tmp_path / "d/empty").is_dir(), (tmp_path / "d/f").read_bytes()) == (True, b"1")
    fs.mv(store / "d", store / "m", recursive=True)
    assert store.names() == ["m/empty/", "m/f"]


@pytest.mark.parametrize("name", ["d/../../out", "d/x/../../../out", "d/.."])
@pytest.mark.parametrize("source", ["d", "d/", "d/**", "d/*"])
def test_a_get_never_writes_outside_its_target(object_store, tmp_path, name, source):
    store = object_store
    store.fill({name: b"data", "d/plain": b"data"})
    (target := tmp_path / "a/b/target").mkdir(parents=True)
    with pytest.raises(ValueError, match=r"holds '\.\.'"):
        store.fs.get(store / source, target, recursive=True)
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []


def test_a_name_that_looks_absolute_stays_inside_the_target(object_store, tmp_path):
    store = object_store
    store.put(f"d/{tmp_path}/out", b"data")
    store.fs.get(store / "d", tmp_path / "target", recursive=True)
    assert os.listdir(tmp_path) == ["target"]
    assert (tmp_path / f"target{tmp_path}/out").read_bytes() == b"data"


def test_a_copy_or_move_onto_itself_loses_nothing(store):
    fs, files = store.fs, store.fill({"d/f": b"data"})
    for act in (fs.copy, fs.mv):
        act(store / "d/f", store.url("d/f"))
        act(store / "d/f", store / "d")
        act([store / "d/f"], [store / "d/f"])
        act(store / "d/*", store / "d/")
        act(store / "d/", store / "d", recursive=True)
        act(store / "d", store.top, recursive=True)
        act(store / "d/f", store / "d/f", target_options=store.other_options)
        assert store.files() == files
    fs.copy(store / "d/f", store / "d/f", content_type="text/plain")
    fs.mv(store / "d/f", store / "d/f", content_type="text/plain")
    assert store.files() == files


def test_a_local_file_onto_itself_by_another_name(stores):
    store = stores("file")
    store.put("d/f", b"data")
    os.symlink("d", store / "link")
    os.link(store / "d/f", store / "hard")
    for act in (store.fs.copy, store.fs.get, store.fs.put, store.fs.mv):
        for other in ("link/f", "d/../d/f", "hard"):
            act(store / "d/f", store / other)
            assert store.get(other) == b"data"
    assert store.get("hard") == b"data"


def test_a_move_onto_itself_through_another_address_of_the_store(object_store):
    store = object_store
    files = store.fill({"f": b"data"})
    alias = store.options | {"endpoint_url": store.server.url.replace("127.0.0.1", "localhost")}
    if store.scheme == "s3":  # The server checks signatures against its one address.
        alias["key"] = SETUP_KEY
    with pytest.raises(ValueError, match="that very file"):
        store.fs.mv(store / "f", store / "f", target_options=alias)
    assert store.files() == files


def test_a_gzip_encoded_object_is_its_stored_bytes(object_store, tmp_path):
    store, fs, path = object_store, object_store.fs, object_store / "f.json"
    text = content(300_000).hex().encode()
    store.put("f.json", stored := gzip.compress(text), encoding="gzip")

    def got():
        fs.get(path, tmp_path / "f")
        return (tmp_path / "f").read_bytes()

    def copied():
        fs.copy(path, store / "copy")
        return fs.cat_file(store / "copy")

    for read, expected in [
        (lambda: fs.open(path).read(), stored),
        (lambda: fs.cat(path), stored),
        (lambda: fs.cat_file(path, 270_000, 270_010), stored[270_000:270_010]),
        (lambda: fs.cat_ranges([path], [-10], [None]), [stored[-10:]]),
        (lambda: fs.size(path), len(stored)),
        (lambda: fs.open(path, compression="gzip").read(), text),
        (got, stored),
        (copied, stored),
    ]:
        warmfs.clear_cache()
        assert read() == expected


def test_a_path_of_another_store_is_refused(store):
    with pytest.raises(ValueError, match="not a path of"):
        store.fs.pipe_file("az://container/f", b"")
    with pytest.raises(TypeError):
        store.fs.info(None)
