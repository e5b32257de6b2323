"""Listing, globbing and directories: the answers, and what they cost."""

import os
import random
import time
import urllib.request
from datetime import UTC, datetime
from errno import ENOTEMPTY

import fsspec
import pytest

import warmfs
from tests.stores import fresh_warmfs  # noqa: F401
from warmfs._core.runtime import runtime
from warmfs.errors import UnsupportedError
from warmfs.testing import Fault

TREE = {
    "a.txt": b"1",
    "a1.csv": b"22",
    ".hidden": b"",
    "d/b.txt": b"333",
    "d/e/c.txt": b"4444",
    "d/e/f/g.csv": b"55555",
    "d.txt": b"666666",
    "d2/h.txt": b"7777777",
}
PATTERNS = [
    *("*", "**", "*.txt", "a?.csv", "[ad]*", "[!a]*", "d*/*", "*/", "d/**", "**/*.txt", "**/e/*"),
    *("*/*/*", "d/**/", "d/e/c.txt", "d", "missing", "missing/*", "a.txt/*", "d/*/f/*.csv"),
]


@pytest.fixture
def twin(stores):
    """The same tree, for fsspec's own local filesystem."""
    local = stores("file")
    local.fill(TREE)
    return local


def walked(fs, store, **options):
    found = fs.walk(store.top, **options)
    return sorted((top[len(store.top) :], sorted(d), sorted(f)) for top, d, f in found)


@pytest.mark.parametrize("maxdepth", [None, 1, 2])
def test_the_answers_are_those_of_fsspecs_local_filesystem(store, twin, maxdepth):
    store.fill(TREE)

    def answers(fs, place):
        def cut(paths):
            return sorted(path[len(place.top) :] for path in paths)

        found = {pattern: cut(fs.glob(place / pattern, maxdepth)) for pattern in PATTERNS}
        for name in ("d", "d/", "d/e", "a.txt"):
            found["ls", name] = cut(fs.ls(place / name, detail=False))
            found["du", name] = fs.du(place / name, maxdepth=maxdepth)
            found["expand", name] = cut(fs.expand_path(place / name, True, maxdepth))
            for withdirs in (False, True):
                found["find", name, withdirs] = cut(fs.find(place / name, maxdepth, withdirs))
        return found | {"walk": walked(fs, place, maxdepth=maxdepth)}

    assert answers(store.fs, store) == answers(fsspec.filesystem("file"), twin)


def test_details(store):
    store.fill(TREE)
    fs = store.fs
    listed = {info["name"]: info for info in fs.ls(store.top, detail=True)}
    assert (listed[store / "d"]["type"], listed[store / "d.txt"]["size"]) == ("directory", 6)
    assert fs.glob(store / "d.*", detail=True)[store / "d.txt"]["type"] == "file"
    assert fs.find(store / "d2", detail=True)[store / "d2/h.txt"]["size"] == 7
    assert fs.du(store / "d2", total=False) == {store / "d2/h.txt": 7}
    assert fs.sizes([store / "a.txt", store / "d.txt"]) == [1, 6]
    assert store.relative(fs.find(store.top, prefix="a")) == ["a.txt", "a1.csv"]
    assert store.relative(fs.ls(store.top, prefix="d")) == ["d", "d.txt", "d2"]


def test_walk_can_be_pruned_and_reversed(store):
    store.fill(TREE)
    seen = []
    for top, directories, _ in store.fs.walk(store.top):
        seen.append(top)
        directories[:] = [name for name in directories if name != "e"]
    assert seen == [store.top, store / "d", store / "d2"]
    upwards = [top for top, _, _ in store.fs.walk(store / "d", topdown=False)]
    assert store.relative(upwards) == ["d/e/f", "d/e", "d"]
    assert list(store.fs.walk(store / "missing")) == []


def test_a_refused_listing_is_not_an_empty_one(stores):
    store = stores("gs")
    store.fill(TREE)
    store.server.inject(Fault(kind="list", status=403))
    fs = store.fs
    for ask in (fs.ls, fs.find, fs.du, fs.isdir, lambda p: list(fs.walk(p))):
        with pytest.raises(PermissionError):
            ask(store / "d")
    with pytest.raises(PermissionError):
        fs.glob(store / "d/*")


def test_a_glob_sends_its_literal_prefix(object_store):
    store = object_store
    store.fill(TREE)
    assert store.relative(store.fs.glob(store / "d/e/c*")) == ["d/e/c.txt"]
    assert store.prefixes() == ["top/d/e/c"]
    assert store.requests() == ["list"]


@pytest.mark.slow
def test_a_double_star_costs_pages_and_not_folders(stores):
    store = stores("gs")
    files = store.fill({f"{number:04}/f": b"" for number in range(3000)})
    for pattern in ("**/f", "*/f"):
        warmfs.clear_cache()
        assert store.relative(store.fs.glob(store / pattern)) == list(files)
        assert store.requests() == ["list"] * 3


def test_a_double_star_is_one_listing_on_s3(stores):
    store = stores("s3")
    files = store.fill({f"{number:02}/f": b"" for number in range(20)})
    assert store.relative(store.fs.glob(store / "**/f")) == list(files)
    assert store.requests() == ["list"]


def test_short_and_empty_pages_are_not_the_end(stores):
    store = stores("gs")
    store.fill(TREE)
    store.server.inject(Fault(kind="list", page_size=0, every=2))
    store.server.inject(Fault(kind="list", page_size=1))
    assert store.relative(store.fs.find(store.top)) == sorted(TREE)
    assert all(store.fs.isdir(store / name) for name in ("d", "d2", "d/e"))


@pytest.mark.parametrize("listing", ["ls", "find"])
def test_a_listing_expires_like_a_stat(object_store, monkeypatch, listing):
    store, now = object_store, [time.monotonic()]
    monkeypatch.setattr(runtime.caches.listings, "_clock", lambda: now[0])

    def names(**options):
        return store.relative(getattr(store.fs, listing)(store / "", **options))

    assert store.fs.find(store.top) == []
    store.put("a", b"")
    assert names() == ["a"]  # Absence was not kept.
    store.put("b", b"")
    store.requests()
    now[0] += 4.9
    assert (names(), store.requests()) == (["a"], [])
    now[0] += 0.2
    assert names() == ["a", "b"]
    store.put("c", b"")
    assert names(refresh=True) == ["a", "b", "c"]
    assert names() == ["a", "b", "c"]
    store.put("d", b"")
    store.fs.invalidate_cache(store.top)
    assert names() == ["a", "b", "c", "d"]


def test_invalidating_a_file_that_is_also_a_directory(object_store):
    store = object_store
    store.fill({"p": b"", "p/q": b"1"})
    fs = warmfs.filesystem(store.scheme, cache_timeout=600, **store.options)
    assert (fs.size(store / "p"), fs.size(store / "p/q")) == (0, 1)
    store.put("p/q", b"22")
    fs.invalidate_cache(store / "p/")
    assert fs.size(store / "p/q") == 2


def test_directories_are_free_on_an_object_store(object_store):
    store = object_store
    store.fs.makedirs(store / "a/b", exist_ok=True)
    store.fs.makedirs(store / "a/b")
    store.fs.mkdir(store / "a/b")
    store.fs.mkdirs(store.bucket, exist_ok=True)
    assert store.requests() == []
    store.fs.mkdir(store.bucket)
    with pytest.raises(FileNotFoundError):
        store.fs.ls(f"{store.bucket}-missing")
    assert (store.fs.ls(store.bucket), store.names()) == ([store.top], [])


def test_making_and_removing_an_empty_directory(store):
    fs = store.fs
    fs.mkdir(store / "a/b", marker=True)
    assert store.relative(fs.find(store / "a", withdirs=True)) == ["a", "a/b"]
    with pytest.raises(OSError) as raised:
        fs.rmdir(store / "a")
    assert raised.value.errno == ENOTEMPTY
    fs.mkdir(store / "a/b", marker=True, exist_ok=True)
    fs.rmdir(store / "a/b")
    assert not fs.exists(store / "a/b")


def test_touch(store):
    store.fill({"kept": b"1", "emptied": b"2"})
    for name in ("kept", "new"):
        store.fs.touch(store / name, truncate=False)
    store.fs.touch(store / "emptied")
    assert store.files() == {"kept": b"1", "emptied": b"", "new": b""}


def test_modified_checksum_and_ukey(store):
    fs, path = store.fs, store / "f"
    start = datetime.now(UTC).replace(microsecond=0).timestamp() - 1
    fs.pipe_file(path, b"one")
    for moment in (fs.modified(path), fs.created(path)):
        assert start <= moment.timestamp() <= time.time()
    first = (fs.checksum(path), fs.ukey(path))
    fs.cat_file(path)
    fs.ls(store.top, refresh=True)
    assert (fs.checksum(path), fs.ukey(path)) == first
    fs.pipe_file(path, b"two")
    assert fs.checksum(path) != first[0] and fs.ukey(path) != first[1]
    for ask in (fs.modified, fs.checksum, fs.ukey, fs.size):
        with pytest.raises(FileNotFoundError):
            ask(store / "missing")


def test_metadata(object_store):
    store, fs, path = object_store, object_store.fs, object_store / "f"
    fs.pipe_file(path, b"data", metadata={"run": "7"}, content_type="text/x-run")
    assert fs.setxattrs(path, step="3") == {"run": "7", "step": "3"}
    fs.setxattr(path, run=None)
    assert (fs.metadata(path), fs.getxattr(path, "step")) == ({"step": "3"}, "3")
    assert "text/x-run" in fs.info(path).values()
    fs.metadata(path)["step"] = "scribbled"
    fs.info(path)["metadata"]["step"] = "scribbled"
    assert (fs.metadata(path), store.get("f")) == ({"step": "3"}, b"data")


def test_a_signed_url_opens_the_file(stores):
    store = stores("s3")
    store.put("a b#?", b"data")
    for url in (store.fs.sign(store / "a b#?", expiration=60), store.fs.url(store / "a b#?")):
        with urllib.request.urlopen(url, timeout=60) as reply:
            assert reply.read() == b"data"
    with pytest.raises(UnsupportedError):
        warmfs.filesystem("file").sign("/f")


def test_recursion_does_not_enter_links(stores):
    store = stores("file")
    store.fill({"d/f": b""})
    os.symlink(store.top, store / "d/loop")
    assert store.relative(store.fs.find(store.top)) == ["d/f"]
    assert store.relative(store.fs.glob(store / "**/f")) == ["d/f"]
    assert len(list(store.fs.walk(store.top))) == 2
    assert store.relative(store.fs.glob(store / "d/*/d/f")) == ["d/loop/d/f"]


@pytest.mark.slow
def test_no_answer_depends_on_what_was_asked_before(store):
    files = {"f": b"data", "empty": b"", "d/g": b"1", "d/e/h": b"2"}
    if store.scheme != "file":
        files |= {"d": b"also a file", "marked/": b"", "d/e/": b"", "d//i": b"3"}
    store.fill(files)
    time.sleep(0.02)  # A local file's version settles.
    fs = store.fs
    verbs = ["info", "exists", "isfile", "isdir", "size", "ls", "find", "cat_file", "ukey", "du"]
    names = ["f", "empty", "d", "d/", "d/e", "marked", "marked/", "missing", "f/"]
    questions = [(verb, name) for verb in [*verbs, "modified"] for name in names]

    def answer(verb, name):
        try:
            return getattr(fs, verb)(store / name)
        except OSError as error:
            return type(error)

    cold = {}
    for question in questions:
        warmfs.clear_cache()
        cold[question] = answer(*question)
    for seed in range(3):
        warmfs.clear_cache()
        if seed == 0:
            fs.find(store.top)
        for question in random.Random(seed).sample(questions, len(questions)):
            assert answer(*question) == cold[question], question


def test_fsspecs_aliases_and_conveniences(store, tmp_path):
    fs = store.fs
    fs.write_text(store / "a", "one\ntwo\n")
    fs.write_bytes(store / "b", b"123")
    assert (fs.head(store / "b", 2), fs.tail(store / "b", 2)) == (b"12", b"23")
    assert fs.read_block(store / "a", 0, 2, delimiter=b"\n") == b"one\n"
    fs.cp(store / "a", store / "c")
    fs.rename(store / "c", store / "d")
    fs.move(store / "d", store / "e")
    fs.download(store / "e", tmp_path / "e")
    fs.upload(tmp_path / "e", store / "f")
    fs.delete(store / "e")
    assert (fs.read_text(store / "f"), fs.lexists(store / "e")) == ("one\ntwo\n", False)
    assert [info["size"] for info in fs.listdir(store.top)] == [8, 3, 8]
    assert (fs.disk_usage(store.top), fs.stat(store / "b")["size"]) == (19, 3)
    assert fs.tree(store.top).split()[-1] == "f"


def test_a_mapper(store):
    mapper = store.fs.get_mapper(store / "m", create=True)
    mapper["a/b"] = b"1"
    mapper.setitems({"c": b"2", "d": b"3"})
    del mapper["d"]
    assert (dict(mapper), "a" in mapper, mapper.get("d")) == ({"a/b": b"1", "c": b"2"}, False, None)
    assert mapper.getitems(["c", "d"], on_error="omit") == {"c": b"2"}
    mapper.clear()
    assert store.names() == []


@pytest.mark.parametrize("path", ["nope", "nope/name"])
def test_a_missing_bucket_is_named(object_store, path):
    fs, message = object_store.fs, f"bucket 'nope' at {object_store.server.url}"
    calls = [fs.info, fs.ls, fs.cat, fs.rm, fs.rmdir, lambda path: fs.rm(path, recursive=True)]
    for call in calls * 2:  # The second round meets whatever the first has cached.
        with pytest.raises(FileNotFoundError, match=message):
            call(path)
    assert (fs.exists(path), fs.find(path), fs.glob(f"{path}/*")) == (False, [], [])
