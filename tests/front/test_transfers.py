"""put, get, copy and mv. Where each file lands is covered by fsspec's own suite."""

import errno
import io
import os
import threading

import pytest
from fsspec.callbacks import Callback

import warmfs
from tests.stores import fresh_warmfs  # noqa: F401
from tests.support import MIB, content
from warmfs.errors import DeleteError, WriteDeniedError
from warmfs.testing import Fault

TREE = {"a": b"1", "empty": b"", "e/b": content(300_000), "e/f/c": b"333"}


def under(top, files=TREE):
    return {f"{top}/{name}": data for name, data in files.items()}


class Progress(Callback):
    def __init__(self):
        super().__init__()
        self.children = []

    def branched(self, source, target, **kwargs):
        self.children.append(child := Callback())
        return child

    @property
    def totals(self):
        files = sorted((child.value, child.size) for child in self.children)
        return self.value, self.size, files


ALL_DONE = (4, 4, sorted((len(data), len(data)) for data in TREE.values()))


def test_a_tree_goes_up_across_and_down_with_progress(store, stores):
    local, fs = stores("file"), store.fs
    local.fill(under("from"))
    for act, source, target in [
        (fs.put, local / "from", store / "put"),
        (fs.copy, store / "put", store / "copy"),
        (fs.get, store / "copy", local / "to"),
    ]:
        act(source, target, recursive=True, callback=(progress := Progress()))
        assert progress.totals == ALL_DONE
    assert store.files() == under("put") | under("copy")
    assert local.files() == under("from") | under("to")


def test_one_large_file_reports_its_bytes(store, tmp_path):
    (tmp_path / "f").write_bytes(data := content(9 * MIB + 1))
    fs, buffer = store.fs, io.BytesIO()
    for act, source, target in [
        (fs.put_file, tmp_path / "f", store / "f"),
        (fs.cp_file, store / "f", store / "g"),
        (fs.get_file, store / "g", tmp_path / "new/g"),
        (fs.get_file, store / "g", buffer),
    ]:
        act(source, target, callback=(progress := Callback()))
        assert progress.value == progress.size == len(data)
    assert (tmp_path / "new/g").read_bytes() == buffer.getvalue() == data


@pytest.mark.parametrize(
    ("verb", "kind"),
    [("put", "upload"), ("get", "download"), ("copy", "rewrite"), ("mv", "rewrite")],
)
def test_files_travel_in_parallel(stores, verb, kind):
    remote, local = stores("gs"), stores("file")
    source, target = (local if verb == "put" else remote), (local if verb == "get" else remote)
    files = source.fill({f"d/{number}": b"%d" % number for number in range(8)})
    together = threading.Barrier(8, timeout=60)
    remote.server.inject(Fault(kind=kind, times=8, before=lambda request: together.wait()))
    getattr(remote.fs, verb)(source / "d", target / "e", recursive=True)
    assert not together.broken
    assert target.files().items() >= {("e" + name[1:], data) for name, data in files.items()}


@pytest.mark.parametrize("verb", ["copy", "mv"])
def test_within_a_store_no_byte_passes_through(object_store, verb):
    store = object_store
    store.fill(under("d"))
    getattr(store.fs, verb)(store / "d", store / "e", recursive=True)
    requests = store.requests()
    assert requests.count("rewrite") == 4
    assert not {"download", "upload"} & set(requests)
    assert store.files() == under("e") | (under("d") if verb == "copy" else {})


def test_a_copy_keeps_the_metadata(object_store):
    store, fs = object_store, object_store.fs
    fs.pipe_file(store / "f", b"data", metadata={"a": "1"}, content_type="text/x-a")
    fs.mv(store / "f", store / "g")
    assert fs.metadata(store / "g") == {"a": "1"}
    assert "text/x-a" in fs.info(store / "g").values()


def test_a_local_move_is_a_rename(stores):
    store = stores("file")
    store.fill(under("d"))
    inodes = [os.stat(store / name).st_ino for name in ("d", "d/a")]
    store.fs.mv(store / "d", store / "new/e")
    store.fs.mv(store / "new/e/a", store / "a")
    assert [os.stat(store / name).st_ino for name in ("new/e", "a")] == inodes


def test_a_move_between_volumes_copies_and_deletes(stores, monkeypatch):
    store = stores("file")
    store.fill(under("d"))
    os.mkdir(store / "d/hollow")

    refused = []

    def across(real):
        def rename(source, *rest, **options):
            if str(source).startswith(store / "d"):
                refused.append(source)
                raise OSError(errno.EXDEV, "Invalid cross-device link")
            return real(source, *rest, **options)

        return rename

    for name in ("rename", "replace"):
        monkeypatch.setattr(os, name, across(getattr(os, name)))
    store.fs.mv(store / "d", store / "m", recursive=True)
    assert (os.listdir(store.top), store.files()) == (["m"], under("m"))
    assert os.path.isdir(store / "m/hollow")
    assert store / "d" in refused


@pytest.mark.parametrize("data", [b"", b"data"])
def test_a_download_into_a_file_object_honours_if_version(store, data):
    store.put("f", b"old")
    old = store.fs.version(store / "f")
    store.put("f", data)
    with pytest.raises(warmfs.FileChangedError):
        store.fs.get_file(store / "f", out := io.BytesIO(), if_version=old)
    assert out.getvalue() == b""
    store.fs.get_file(store / "f", out, if_version=store.fs.version(store / "f"))
    assert out.getvalue() == data


def test_a_download_into_a_file_object_starts_again_before_its_first_byte(stores):
    store = stores("gs")
    store.put("f", data := content(MIB // 2))
    fault = store.server.inject(Fault(kind="download", times=1, flip_bit=8))
    store.fs.get_file(store / "f", out := io.BytesIO())
    assert (out.getvalue(), fault.fired) == (data, 1)


@pytest.mark.parametrize("scheme", ["file", "gs", "s3"])
def test_between_any_two_stores(store, stores, scheme):
    other = stores(scheme)
    store.fill(under("d"))
    options = {"recursive": True, "target_options": other.options}
    store.fs.copy(store / "d", other.url("copy"), **options)
    store.fs.mv(store / "d", other.url("moved"), **options)
    assert (store.names(), other.files()) == ([], under("copy") | under("moved"))


def test_a_copy_between_stores_streams(stores):
    """The first part is on its way up before the last byte has been read."""
    source, target = stores("file"), stores("gs")
    source.put("f", data := content(MIB) * 32)
    uploading = threading.Event()
    target.server.inject(Fault(kind="multipart_part", before=lambda request: uploading.set()))

    class Watcher(Callback):
        def call(self):
            assert self.value != 24 * MIB or uploading.wait(60)

    source.fs.cp_file(source / "f", target.url("f"), Watcher(), target_options=target.options)
    assert target.get("f") == data


def test_a_move_merges_into_a_directory_that_exists(store):
    store.fill(under("d") | {"m/d/a": b"replaced", "m/d/kept": b"kept"})
    store.fs.mv(store / "d", store / "m", recursive=True)
    assert store.files() == under("m/d") | {"m/d/kept": b"kept"}
    assert not store.fs.exists(store / "d")


def test_a_move_takes_files_that_no_cache_knew(store):
    store.fill(under("d"))
    store.fs.find(store / "d")
    changed = store.fill({"d/a": b"changed", "d/late": b"late"})
    store.fs.mv(store / "d", store / "m", recursive=True)
    assert store.files() == under("m") | {"m" + name[1:]: data for name, data in changed.items()}


def test_a_directory_can_be_copied_but_not_moved_into_itself(store):
    store.fill(under("d"))
    for source in (store / "d", [store / "d"]):
        with pytest.raises(ValueError, match="into itself"):
            store.fs.mv(source, store / "d/inner", recursive=True)
    assert store.files() == under("d")
    store.fs.copy(store / "d", store / "d/inner", recursive=True)
    assert store.files() == under("d") | under("d/inner")


@pytest.mark.parametrize("verb", ["copy", "mv"])
@pytest.mark.parametrize(
    ("sources", "targets", "reason"),
    [
        (["x/f", "y/f"], "z/", "would both become"),
        (["x/f", "y/f"], ["y/f", "x/f"], "both a source and the target"),
        (["x/f", "y/f"], ["z"], "2 sources and 1 targets"),
    ],
)
def test_a_plan_that_would_lose_data_is_refused(store, verb, sources, targets, reason):
    files = store.fill({"x/f": b"1", "y/f": b"2"})
    targets = store / targets if isinstance(targets, str) else [store / name for name in targets]
    with pytest.raises(ValueError, match=reason):
        getattr(store.fs, verb)([store / name for name in sources], targets)
    assert store.files() == files


def test_missing_sources(store, tmp_path):
    store.put("a", b"1")
    sources = [store / "missing", store / "a"]
    with pytest.raises(FileNotFoundError):
        store.fs.copy(sources, store / "d/")
    with pytest.raises(FileNotFoundError):
        store.fs.get(store / "missing", tmp_path / "f")
    with pytest.raises(FileNotFoundError):
        store.fs.put(tmp_path / "missing", store / "f")
    assert (store.names(), os.listdir(tmp_path)) == (["a"], [])
    store.fs.copy(sources, store / "d/", on_error="ignore")
    assert store.names() == ["a", "d/a"]


def test_a_move_deletes_nothing_unless_all_was_copied(object_store):
    store = object_store
    store.fill(under("d"))
    if store.scheme == "gs":
        store.server.inject(Fault(kind="rewrite", skip=2, status=403))
    else:
        store.refuse(lambda method, name: (method, name) == ("PUT", "top/m/e/b"))
    with pytest.raises(WriteDeniedError):
        store.fs.mv(store / "d", store / "m", recursive=True)
    assert store.files().items() >= under("d").items()


def test_a_move_that_cannot_delete_says_so(object_store):
    store = object_store
    store.put("f", b"data")
    store.refuse(lambda method, name: method == "DELETE")
    if store.scheme == "gs":  # Its own move takes the right to delete as well.
        store.server.inject(Fault(kind="move", status=403))
    with pytest.raises(DeleteError):
        store.fs.mv(store / "f", store / "g")
    assert store.names() == ["f", "g"]


def test_a_failed_get_keeps_the_old_local_file(stores):
    remote, local = stores("gs"), stores("file")
    remote.put("f", content(9 * MIB))
    files = local.fill({"f": b"old"})
    remote.server.inject(Fault(kind="download", skip=1, status=403))
    with pytest.raises(PermissionError):
        remote.fs.get(remote / "f", local / "f")
    assert (local.files(), local.unfinished()) == (files, [])


def test_an_interrupted_put_leaves_no_upload(object_store, stores):
    store, local = object_store, stores("file")
    local.fill({f"d/{number}": bytes(13 * MIB) for number in range(2)})

    class Interrupting(Callback):
        def branched(self, source, target, **kwargs):
            return Interrupting()

        def call(self):
            if self.value > 8 * MIB:
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        store.fs.put(local / "d", store / "d", recursive=True, callback=Interrupting())
    assert (store.names(), store.unfinished()) == ([], [])


def test_a_get_that_meets_an_overwrite_starts_again(stores, tmp_path):
    store = stores("gs")
    store.put("f", content(9 * MIB))
    new = content(5 * MIB, seed=1)
    overwrite = Fault(kind="download", skip=1, times=1, before=lambda _: store.put("f", new))
    store.server.inject(overwrite)
    store.fs.get(store / "f", tmp_path / "f")
    assert (tmp_path / "f").read_bytes() == new


def test_put_takes_a_mode_and_write_options(object_store, tmp_path):
    store, fs = object_store, object_store.fs
    (tmp_path / "f").write_bytes(b"ab")
    fs.put(tmp_path / "f", store / "f", mode="create", metadata={"a": "1"})
    with pytest.raises(FileExistsError):
        fs.put_file(tmp_path / "f", store / "f", mode="create")
    fs.put(tmp_path / "f", store / "f", mode="append")
    assert (store.get("f"), fs.metadata(store / "f")) == (b"abab", {"a": "1"})


def test_merge(store):
    store.fill({"a": b"1", "b": b"22"})
    store.fs.merge(store / "a", [store / "b", store / "a", store / "b"])
    assert store.get("a") == b"22122"


def test_uploading_needs_only_the_right_to_create(server, tmp_path):
    server.grant("dropbox", "bucket", "create")
    fs = warmfs.filesystem("gs", token="dropbox", endpoint_url=server.url)
    (tmp_path / "f").write_bytes(b"data")
    fs.put(tmp_path / "f", "bucket/put")
    fs.put(tmp_path, "bucket/tree", recursive=True)
    with fs.open("bucket/created", "xb") as file:
        file.write(b"data")
    assert server.names("bucket") == ["created", "put", "tree/f"]
