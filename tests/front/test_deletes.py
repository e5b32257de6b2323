"""A delete removes what it names, and never claims success with something left."""

import os
import pickle

import pytest

from tests.stores import fresh_warmfs  # noqa: F401
from tests.support import run_script
from warmfs.errors import DeleteError
from warmfs.testing import Fault

TREE = {"d/a": b"", "d/e/b": b"", "d/e/f/c": b"", "d/g/h": b"", "d2/a": b"", "d.txt": b""}


@pytest.mark.parametrize(
    ("name", "options", "gone"),
    [
        ("d", {"recursive": True}, ["d/a", "d/e/b", "d/e/f/c", "d/g/h"]),
        ("d/", {"recursive": True, "maxdepth": 2}, ["d/a", "d/e/b", "d/g/h"]),
        ("d.txt", {"recursive": True}, ["d.txt"]),
        ("d/*", {}, ["d/a"]),
        ("*/a", {}, ["d/a", "d2/a"]),
        ("d/[eg]", {"recursive": True}, ["d/e/b", "d/e/f/c", "d/g/h"]),
        ("d/e/**", {}, ["d/e/b", "d/e/f/c"]),
    ],
)
def test_only_what_is_named_goes(store, name, options, gone):
    store.fill(TREE)
    store.fs.rm(store / name, **options)
    assert store.names() == sorted(TREE.keys() - gone)


def test_a_tree_goes_with_its_empty_directories_and_with_files_that_no_cache_knew(store):
    store.fill(TREE)
    store.fs.mkdir(store / "d/e/empty", marker=True)
    store.fs.find(store / "d")
    store.put("d/late", b"")
    store.fs.rm(store / "d", recursive=True)
    assert store.names() == ["d.txt", "d2/a"]
    assert not store.fs.exists(store / "d")


def test_a_directory_needs_recursive(store):
    store.fill(TREE)
    for remove in (store.fs.rm, store.fs.rm_file):
        for name in ("d", "d/"):
            with pytest.raises(IsADirectoryError):
                remove(store / name)
    assert store.names() == sorted(TREE)


def test_a_missing_path_is_an_error_only_on_its_own(store):
    store.fill({"a": b"", "b": b""})
    for name in ("missing", "missing*"):
        for recursive in (False, True):
            with pytest.raises(FileNotFoundError):
                store.fs.rm(store / name, recursive)
    store.fs.rm([])
    store.fs.rm([store / "missing", store / "a"])
    store.fs.rm([store / "missing", store / "b"], recursive=True)
    assert store.names() == []


def test_an_empty_path_is_refused(object_store):
    object_store.fill(TREE)
    for path in ("", "/", f"{object_store.scheme}://", [object_store / "d", ""]):
        with pytest.raises(ValueError, match="refusing"):
            object_store.fs.rm(path, recursive=True)
    assert object_store.requests() == []


def test_an_empty_path_is_not_the_working_directory(stores, monkeypatch):
    store = stores("file")
    store.fill(TREE)
    monkeypatch.chdir(store.top)
    with pytest.raises(ValueError, match="refusing"):
        store.fs.rm("", recursive=True)
    assert store.names() == sorted(TREE)


@pytest.mark.slow
def test_many_files_go_in_batches(object_store):
    store = object_store
    store.fill({f"d/{number}": b"" for number in range(101)})
    store.fs.rm(store / "d", recursive=True)
    requests = store.requests()
    assert (requests.count("batch"), store.names()) == (1, [])
    assert requests.count("list") == (2 if store.scheme == "s3" else 1)


def test_names_that_a_store_hides_beneath_a_file_go_too(stores, monkeypatch):
    """As MinIO does."""
    store = stores("s3")
    store.fill({"d/p": b"", "d/p/q": b"", "d/p/q/r": b"", "d2": b""})
    real = store.fs._store.backend.list

    def hiding(request):
        page = real(request)
        covers = tuple(store / f"{name}/" for name in store.names())
        return page._replace(entries=[s for s in page.entries if not s.path.startswith(covers)])

    monkeypatch.setattr(store.fs._store.backend, "list", hiding)
    assert store.fs.find(store / "d") == [store / "d/p"]
    store.fs.rm(store / "d", recursive=True)
    assert store.names() == ["d2"]


def test_a_bucket_goes_only_if_it_is_named(object_store):
    store = object_store
    store.fill(TREE)
    store.fs.rm(f"{store.bucket}/**", recursive=True)
    assert store.names() == []
    store.fill(TREE)
    store.fs.rm(store.bucket, recursive=True)
    assert not store.fs.exists(store.bucket)


def test_what_remains_is_counted(stores):
    store = stores("gs")
    store.fill(TREE | {"d/e/f/c2": b""})
    store.refuse(lambda method, name: method == "DELETE" and name.startswith("top/d/e/f/"))
    with pytest.raises(DeleteError, match=r"2 file\(s\) and 3 director") as raised:
        store.fs.rm(store / "d", recursive=True)
    error = pickle.loads(pickle.dumps(raised.value))
    assert (error.undeleted_files, error.undeleted_dirs) == (2, 3)
    assert {type(cause) for _, cause in error.failures} == {PermissionError}
    assert store.relative(store.fs.find(store / "d")) == ["d/e/f/c", "d/e/f/c2"]


def test_a_refused_batch_counts_all_its_files(object_store):
    store = object_store
    store.fill(TREE)
    store.refuse(lambda method, name: method in ("POST", "DELETE"))
    with pytest.raises(DeleteError) as raised:
        store.fs.rm(store / "d", recursive=True)
    assert (raised.value.undeleted_files, raised.value.undeleted_dirs) == (4, 4)
    with pytest.raises(DeleteError):
        store.fs.rm([store / "d/a", store / "d.txt"])
    with pytest.raises(PermissionError):
        store.fs.rm(store / "d.txt")
    assert store.names() == sorted(TREE)


@pytest.mark.slow
def test_what_remains_on_disk_is_counted(tmp_path):
    script = f"""
    import os, sys, tempfile, warmfs
    fs = warmfs.filesystem("file", auto_mkdir=True)
    fs.touch(sys.argv[1] + "/first")  # Imports what is needed, while it may.
    fs.rm(sys.argv[1], recursive=True)
    if os.geteuid() == 0:
        os.seteuid(65534)
    with tempfile.TemporaryDirectory() as top:
        os.chdir(top)
        fs.pipe({TREE})
        os.chmod("d/e/f", 0o555)
        os.chmod("d/g", 0)
        try:
            fs.rm("d", recursive=True)
        except warmfs.errors.DeleteError as error:
            print(error.undeleted_files, error.undeleted_dirs)
        os.chmod("d/g", 0o755)
        print(*map(os.path.relpath, fs.find("d")))
    """
    assert run_script(script, tmp_path).split() == ["1", "4", "d/e/f/c", "d/g/h"]


@pytest.mark.parametrize("failure", [{"status": 503}, {"lose_reply": True}])
def test_passing_faults_leave_nothing(stores, failure):
    store = stores("gs")
    store.fill(TREE)
    faults = [store.server.inject(Fault(kind=k, times=1, **failure)) for k in ("delete", "batch")]
    store.fs.rm(store / "d.txt")
    store.server.inject(Fault(kind="delete", status=503, times=2))
    store.fs.rm(store.top, recursive=True)
    assert (store.names(), [fault.fired for fault in faults]) == ([], [1, 1])


def test_a_link_goes_and_its_target_stays(stores):
    store = stores("file")
    files = store.fill({"kept/f": b"data"})
    os.mkdir(store / "d")
    for top in ("", "d/"):
        for name, target in {"dir": "kept", "file": "kept/f", "dangling": "nowhere"}.items():
            os.symlink(store / target, store / f"{top}{name}")
    for name in ("d", "dir/", "file", "dangling"):
        store.fs.rm(store / name, recursive=True)
    assert (os.listdir(store.top), store.files()) == (["kept"], files)
