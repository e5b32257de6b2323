"""A process's own changes show at once, however long its caches may keep an answer."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

import fsspec
import pytest

import warmfs
from tests.stores import fresh_warmfs  # noqa: F401
from warmfs.filesystems.posix import plugin as posix
from warmfs.plugins import Capability, Plugin, PluginMetadata

BEFORE = {"d/e/f": b"old", "source": b"copied", "other": b""}


def in_a_transaction(fs, store):
    with fs.transaction:
        fs.pipe_file(store / "d/e/f", b"newer")


# What each does, and what "d/e/f" then holds.
CHANGES = {
    "write": (lambda fs, s: fs.pipe_file(s / "d/e/f", b"new"), b"new"),
    "append": (lambda fs, s: fs.pipe_file(s / "d/e/f", b"er", "append"), b"older"),
    "touch": (lambda fs, s: fs.touch(s / "d/e/f"), b""),
    "transaction": (in_a_transaction, b"newer"),
    "copy": (lambda fs, s: fs.copy(s / "source", s / "d/e/f"), b"copied"),
    "move_onto": (lambda fs, s: fs.mv(s / "source", s / "d/e/f"), b"copied"),
    "move_away": (lambda fs, s: fs.mv(s / "d/e/f", s / "away"), None),
    "move_parent": (lambda fs, s: fs.mv(s / "d", s / "away", recursive=True), None),
    "delete": (lambda fs, s: fs.rm(s / "d/e/f"), None),
    "delete_list": (lambda fs, s: fs.rm([s / "d/e/f", s / "source"]), None),
    "delete_tree": (lambda fs, s: fs.rm(s / "d", recursive=True), None),
}


def patient(store, options):
    return warmfs.filesystem(store.scheme, **options | {"cache_timeout": math.inf})


def assert_sees(fs, store, data):
    path = store / "d/e/f"
    sizes = [] if data is None else [len(data)]
    assert fs.exists(path) == (data is not None)
    with suppress(*([] if sizes else [FileNotFoundError])):
        assert fs.cat_file(path) == data
        assert fs.info(path)["size"] == len(data)
    with suppress(*([] if sizes else [FileNotFoundError])):
        assert [info["size"] for info in fs.ls(store / "d/e", detail=True)] == sizes
    for top in (store.top, store / "d"):
        assert [size for name, size in fs.du(top, total=False).items() if name == path] == sizes
    if store.scheme != "file":
        assert fs.isdir(store / "d") == (store / "d" in fs.ls(store.top)) == bool(sizes)


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_shows_through_every_instance(store, change):
    store.fill(BEFORE)
    readers = [patient(store, options) for options in (store.options, store.other_options)]
    for fs in readers:
        assert_sees(fs, store, b"old")
    act, after = CHANGES[change]
    act(store.fs, store)
    for fs in readers:
        assert_sees(fs, store, after)


def test_a_new_file_shows_in_the_listings_of_every_ancestor(store):
    store.fill(BEFORE)
    fs = patient(store, store.options)
    tops = [
        store / "d/e",
        store / "d",
        store.top,
        *([] if store.scheme == "file" else [store.bucket]),
    ]
    for top in tops:
        assert fs.ls(top) and fs.find(top)
    for top in tops:
        store.fs.makedirs(f"{top}/new/er", exist_ok=True)
        store.fs.pipe_file(f"{top}/new/er/file", b"")
        assert f"{top}/new" in fs.ls(top)
        assert f"{top}/new/er/file" in fs.find(tops[-1])


def test_a_new_bucket_shows_in_the_root(object_store):
    store = object_store
    project = {"project": "p"} if store.scheme == "gs" else {}
    fs = patient(store, store.options | project)
    assert store.bucket in fs.ls("")
    fs.mkdir(f"{store.bucket}-2")
    assert f"{store.bucket}-2" in fs.ls("")
    fs.rmdir(f"{store.bucket}-2")
    assert f"{store.bucket}-2" not in fs.ls("")


def test_a_root_that_is_a_slash_is_an_ancestor_too(tmp_path):
    local = posix.schemes["file"]

    class Remote(local):
        """A remote store with absolute paths, whose "/" is `tmp_path`."""

        capabilities = Capability.WRITE | Capability.DIRECTORIES

        def list(self, request):
            page = super().list(replace(request, path=str(tmp_path)))
            entries = [replace(s, path=s.path.removeprefix(str(tmp_path))) for s in page.entries]
            return page._replace(entries=entries)

        def open_writer(self, request):
            return super().open_writer(replace(request, path=f"{tmp_path}{request.path}"))

    plugin = warmfs.plugins.register(Plugin(PluginMetadata("rooted", "1"), {"rooted": Remote}))
    try:
        fs = warmfs.filesystem("rooted", cache_timeout=math.inf)
        for names in (["/a"], ["/a", "/b"]):
            fs.pipe_file(names[-1], b"")
            assert fs.ls("/") == names
    finally:
        warmfs.plugins.unregister(plugin)


def test_every_spelling_of_the_path(store, monkeypatch):
    store.fill(BEFORE)
    fs, path = patient(store, store.options), store / "d/e/f"
    if store.scheme == "file":
        (store.folder / "link").symlink_to("d")
        monkeypatch.chdir(store.folder)
        spellings = ["d/e/f", "./d//e/f", "link/e/f", "d/../d/e/f", store.folder / "d/e/f"]
        spellings += [f"file://{path}", f"warmfile://{path}"]
    else:
        schemes = ("gs", "gcs") if store.scheme == "gs" else ("s3", "s3a")
        spellings = [f"/{path}", *(f"{w}{s}://{path}" for s in schemes for w in ("", "warm"))]
    for number, spelling in enumerate(spellings):
        store.fs.pipe_file(spelling, data := b"x" * number)
        assert [(fs.size(s), fs.cat_file(s)) for s in spellings] == [(number, data)] * len(
            spellings
        )
    with fsspec.open(store.url("d/e/f"), "wb", **store.other_options) as file:
        file.write(b"last")
    assert_sees(fs, store, b"last")


@pytest.mark.parametrize("change", ["write", "copy", "delete"])
@pytest.mark.parametrize(
    ("operation", "question"),
    [
        ("stat", lambda fs, store: fs.info(store / "d/e/f")),
        ("read", lambda fs, store: fs.cat_file(store / "d/e/f")),
        ("list", lambda fs, store: fs.ls(store / "d/e")),
        ("list", lambda fs, store: fs.find(store / "d")),
        ("_has_directory", lambda fs, store: fs.isdir(store / "d")),
    ],
    ids=["info", "cat", "ls", "find", "isdir"],
)
def test_an_answer_in_flight_does_not_outlive_a_change(
    object_store, monkeypatch, operation, question, change
):
    store = object_store
    store.fill(BEFORE)
    fs = patient(store, store.other_options)
    backend, answered, changed = fs._store.backend, threading.Event(), threading.Event()
    real = getattr(backend, operation)

    def delay():
        if not answered.is_set():
            answered.set()
            assert changed.wait(60)

    class SlowSink:
        def __init__(self, sink):
            self.sink, self.write = sink, sink.write

        wanted = property(lambda self: self.sink.wanted)

        def begin(self, stat):
            delay()
            self.sink.begin(stat)

    def late(request, *rest):
        if operation == "read":
            return real(request, SlowSink(*rest))
        answer = real(request, *rest)
        delay()
        return answer

    monkeypatch.setattr(backend, operation, late)
    act, after = CHANGES[change]
    with ThreadPoolExecutor(1) as pool:
        asking = pool.submit(question, fs, store)
        assert answered.wait(60)
        try:
            act(store.fs, store)
            assert_sees(fs, store, after)
        finally:
            changed.set()
        with suppress(FileNotFoundError):
            asking.result()
    assert_sees(fs, store, after)


def test_changed_metadata_shows(object_store):
    store = object_store
    store.fill(BEFORE)
    fs = patient(store, store.other_options)
    assert fs.metadata(store / "source") == {}
    store.fs.setxattrs(store / "source", a="1")
    assert fs.metadata(store / "source") == {"a": "1"}
