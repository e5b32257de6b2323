"""Hierarchical buckets, whose folders outlive their files, and the store's own moves."""

import errno

import pytest
from click.testing import CliRunner

import warmfs
from tests.backends.gcs_support import kinds
from tests.support import reset_warmfs
from warmfs import gfile
from warmfs.cli._main import commands
from warmfs.errors import DeleteError
from warmfs.filesystems.gcs import _folders, _listing
from warmfs.plugins import Page
from warmfs.testing import Fault, GCSServer

FILES = ["ckpt/1/state/a", "ckpt/2/state/a", "ckpt/2/state/b", "ckpt/20/a"]
KEPT = ["ckpt/", "ckpt/1/", "ckpt/1/state/", "ckpt/20/"]
MOVED = ["ckpt/1/state/a", "ckpt/20/a", "old/run/2/state/a", "old/run/2/state/b"]
FAILURES = pytest.mark.parametrize(
    "failure",
    [{"status": 503}, {"reset": True}, {"lose_reply": True}, {"lose_reply": True, "status": 500}],
    ids=str,
)


@pytest.fixture
def server():
    """The buckets "h" and "flat" hold the same files, and "h" the empty folder ckpt/2/empty/x."""
    with GCSServer(page_size=3) as server:
        server.create_bucket("h", hierarchical=True)
        for name in FILES:
            server.put("h", name, name.encode())
            server.put("flat", name, name.encode())
        server.put("h", "ckpt/2/empty/x/gone", b"")
        server.delete("h", "ckpt/2/empty/x/gone")
        yield server
    reset_warmfs()


def connect(server, **options):
    return warmfs.filesystem("gs", **{"token": "anon", "endpoint_url": server.url, **options})


@pytest.fixture
def fs(server):
    return connect(server)


def test_an_empty_folder_exists(fs):
    empty = "h/ckpt/2/empty/x"
    assert fs.exists(empty) and fs.isdir(f"{empty}/") and not fs.exists(empty[:-3])
    assert fs.info(empty) == fs.ls("h/ckpt/2/empty", detail=True)[0]
    assert (fs.info(empty)["bucket"], fs.info(empty)["storageClass"]) == ("h", "DIRECTORY")
    assert fs.ls(empty) == []
    assert empty in fs.find("h/ckpt", withdirs=True)
    assert fs.glob("h/ckpt/*/*/*/") == [empty]
    assert fs.find("h", withdirs=True, prefix="ckpt/1")[-2:] == ["h/ckpt/1/state", f"h/{FILES[0]}"]
    assert empty not in fs.find("h", withdirs=True, prefix="ckpt/1")


@pytest.mark.parametrize("path", ["h/ckpt/2", "h/ckpt/2/", "h/ckpt/[2]", "h/*/2"])
@pytest.mark.parametrize("may_list_folders", [True, False])
def test_a_recursive_delete_leaves_no_folder(server, fs, path, may_list_folders):
    server.put("h", "ckpt/2/marked/", b"")
    server.put("h", "ckpt/2//nameless", b"")
    server.inject(Fault(kind="folder_list", status=403, times=0 if may_list_folders else None))
    fs.rm(path, recursive=True)
    assert (server.folders("h"), server.names("h")) == (KEPT, [FILES[0], FILES[3]])
    assert fs.ls("h/ckpt", detail=False) == ["h/ckpt/1", "h/ckpt/20"]
    with pytest.raises(FileNotFoundError):
        fs.rm(path, recursive=True)


def test_gfile_removes_and_renames_folders_too(server, monkeypatch):
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.url)
    gfile.rmtree("gs://h/ckpt/2")
    gfile.rename("gs://h/ckpt/20", "gs://h/ckpt/3")
    gfile.rename("gs://h/ckpt/3/a", "gs://h/ckpt/3/b")
    assert (server.folders("h"), server.names("h")) == (
        [*KEPT[:3], "ckpt/3/"],
        [FILES[0], "ckpt/3/b"],
    )
    assert "rewrite" not in kinds(server)


def test_a_bucket_is_created_and_deleted_whole(server):
    fs = connect(server, project="p")
    fs.rm("flat", recursive=True)
    fs.mkdir("flat", enable_hierarchical_namespace=True)
    fs.pipe_file("flat/a/b/c", b"")
    assert server.folders("flat") == ["a/", "a/b/"]
    fs.rm("flat", recursive=True)
    assert not fs.exists("flat")


def test_rmdir_takes_only_an_empty_folder(server, fs):
    with pytest.raises(OSError) as caught:
        fs.rmdir("h/ckpt/2/empty")
    assert caught.value.errno == errno.ENOTEMPTY
    server.inject(Fault(kind="folder_delete", lose_reply=True, times=1))
    fs.rmdir("h/ckpt/2/empty/x")
    fs.rm("h/ckpt/2/empty", recursive=True)
    assert not fs.exists("h/ckpt/2/empty")


def test_a_folder_that_stays_is_reported(server, fs):
    server.inject(Fault(kind="folder_delete", name="ckpt/2/state/", status=403))
    with pytest.raises(DeleteError) as caught:
        fs.rm("h/ckpt/2", recursive=True)
    assert (caught.value.undeleted_files, caught.value.undeleted_dirs) == (0, 2)


def test_a_recursive_copy_takes_empty_folders(server, fs, tmp_path):
    fs.copy("h/ckpt/2", "h/copy", recursive=True)
    assert "copy/empty/x/" in server.folders("h")
    fs.copy("h/ckpt/2", "flat/copy", recursive=True)
    assert "copy/empty/x/" in server.names("flat")
    fs.get("h/ckpt/2", str(tmp_path / "copy"), recursive=True)
    assert (tmp_path / "copy/empty/x").is_dir()
    assert (tmp_path / "copy/state/b").read_bytes() == b"ckpt/2/state/b"


def test_a_flat_bucket_is_asked_for_its_layout_once_and_only_for_whole_trees(server, fs):
    assert fs.isdir("flat/ckpt/2") and not fs.exists("flat/ckpt/3")
    assert kinds(server) == ["stat", "list"] * 2
    fs.ls("flat/ckpt"), fs.find("flat"), fs.glob("flat/**/a"), fs.du("flat"), list(fs.walk("flat"))
    fs.copy("flat/ckpt/20/a", "flat/ckpt/20/b")
    fs.rm("flat/ckpt/20/a")
    assert "storage_layout" not in kinds(server)
    fs.copy("flat/ckpt/1", "flat/ckpt/4", recursive=True)
    fs.rm("flat/ckpt/1", recursive=True)
    fs.mv("flat/ckpt/2", "flat/ckpt/3", recursive=True)
    assert [kind for kind in kinds(server) if "layout" in kind or "folder" in kind] == [
        "storage_layout"
    ]


@pytest.mark.parametrize("store", ["refuses the parent", "ignores offsets"])
def test_a_directory_is_found_where_its_parents_listing_cannot_tell(server, fs, store):
    server.put("flat", "ckpt/2.txt", b"")
    if store == "ignores offsets":
        server.inject(Fault(kind="list", before=lambda r: r.query.pop("startOffset", None)))
    else:
        server.inject(Fault(kind="list", when=lambda r: r.query["prefix"][-1] != "/", status=403))
    assert fs.isdir("flat/ckpt/2") and not fs.exists("flat/ckpt/2.")


@pytest.mark.parametrize("rights", ["all", "objects"])
def test_a_folder_is_renamed_in_one_step(server, rights):
    server.grant("me", "h", "get", "list", "create", "delete", *["admin"] * (rights == "all"))
    fs = connect(server, token="me", cache_timeout=1000)
    assert fs.cat_file("h/ckpt/2/state/a") and fs.ls("h/ckpt/2/state")
    fs.mv("h/ckpt/2", "h/old/run/2", recursive=True)
    assert (server.names("h"), "old/run/2/empty/x/" in server.folders("h")) == (MOVED, True)
    assert not {"rewrite", "delete", "move", "bucket_get"} & set(kinds(server))
    assert not fs.exists("h/ckpt/2/state/a") and not fs.exists("h/ckpt/2/state")
    assert fs.cat_file("h/old/run/2/state/a") == b"ckpt/2/state/a"


@FAILURES
@pytest.mark.parametrize("kind", ["folder_insert", "folder_rename", "operation_get"])
def test_a_rename_survives_a_failure(server, fs, kind, failure):
    fault = server.inject(Fault(kind=kind, times=1, **failure))
    fs.mv("h/ckpt/2", "h/old/run/2", recursive=True)
    assert (fault.fired, server.names("h"), "rewrite" in kinds(server)) == (1, MOVED, False)


@pytest.mark.slow
def test_a_rename_is_awaited_and_not_for_ever(server, monkeypatch):
    def still_running(request):
        for operation in server._state.operations.values():
            operation["done"] = False

    monkeypatch.setattr(_folders, "_RENAME_SECONDS", 0)
    server.inject(Fault(kind="operation_get", before=still_running))
    with pytest.raises(TimeoutError, match="may yet succeed"):
        connect(server, timeout=0.5).mv("h/ckpt/2", "h/ckpt/3", recursive=True)
    assert "rewrite" not in kinds(server)


@pytest.mark.parametrize("reason", ["refused", "merge", "another bucket"])
def test_a_move_by_copying_leaves_no_folder(server, fs, reason):
    bucket = "flat" if reason == "another bucket" else "h"
    if reason == "refused":
        server.inject(Fault(kind="folder_rename", status=403))
    elif reason == "merge":
        server.put("h", "old/other", b"")
    fs.mv("h/ckpt/2/", f"{bucket}/old", recursive=True)
    assert [name for name in server.folders("h") if name.startswith("ckpt")] == KEPT
    assert server.get(bucket, "old/state/b") == b"ckpt/2/state/b"
    assert fs.isdir(f"{bucket}/old/empty/x")


@FAILURES
@pytest.mark.parametrize("bucket", ["h", "flat"])
def test_a_file_is_moved_by_the_store(server, fs, bucket, failure):
    server.put(bucket, "latest", b"old")
    assert fs.cat_file(f"{bucket}/latest") == b"old"
    server.inject(Fault(kind="move", times=1, **failure))
    fs.mv(f"{bucket}/ckpt/20/a", f"{bucket}/latest")
    assert (fs.cat_file(f"{bucket}/latest"), fs.exists(f"{bucket}/ckpt/20/a")) == (
        b"ckpt/20/a",
        False,
    )
    assert not {"rewrite", "delete", "storage_layout"} & set(kinds(server))


def test_a_repeated_move_leaves_a_newer_source_alone(server, fs):
    server.inject(Fault(kind="move", lose_reply=True, times=1))
    server.inject(Fault(kind="move", before=lambda _: server.put("flat", FILES[3], b"newer")))
    fs.mv(f"flat/{FILES[3]}", "flat/moved")
    assert (server.get("flat", "moved"), server.get("flat", FILES[3])) == (b"ckpt/20/a", b"newer")


@pytest.mark.parametrize("status", [400, 403, 404, 501])
def test_a_file_is_copied_where_the_store_cannot_move_it(server, fs, status):
    server.inject(Fault(kind="move", status=status))
    fs.mv(f"flat/{FILES[3]}", "flat/moved")
    assert server.names("flat") == [*FILES[:3], "moved"]


def test_a_move_keeps_its_conditions_and_attributes(server, fs):
    with pytest.raises(FileExistsError):
        fs.mv(f"flat/{FILES[3]}", f"flat/{FILES[0]}", mode="create")
    assert (server.names("flat"), server.get("flat", FILES[0])) == (FILES, FILES[0].encode())
    fs.mv("h/ckpt/20", "h/typed", recursive=True, content_type="x/y")
    assert server.stat("h", "typed/a")["contentType"] == "x/y"


def test_a_file_takes_the_directory_of_its_name_along(server, fs):
    server.put("flat", "ckpt/20", b"file")
    fs.mv("flat/ckpt/20", "flat/new", recursive=True)
    assert server.names("flat") == [*FILES[:3], "new", "new/a"]


def test_a_repeated_page_token_ends_a_listing(fs, monkeypatch):
    monkeypatch.setattr(_listing, "list_page", lambda *_: Page([], "same"))
    with pytest.raises(OSError, match="repeated a page token"):
        fs.ls("flat/ckpt")


@pytest.mark.slow
def test_a_name_with_a_thousand_slashes_is_listed(server, fs):
    name = "d/" + "/" * 1000 + "x"
    server.put("flat", name, b"")
    assert fs.ls("flat/d", detail=False) == [f"flat/{name}"]


def test_a_directory_that_was_made_goes_with_its_folder(server, fs):
    for name in ("x", "y"):
        fs.makedirs(f"h/{name}/sub")
        server.put("h", f"{name}/sub/gone", b"")
        server.delete("h", f"{name}/sub/gone")
    fs.rm("h/x", recursive=True)
    fs.mv("h/y", "h/z", recursive=True)
    assert [fs.exists(f"h/{name}/sub") for name in "xyz"] == [False, False, True]
    assert [name for name in server.folders("h") if "ckpt" not in name] == ["z/", "z/sub/"]


def test_the_commands_move_and_remove_folders(server, monkeypatch):
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.url)
    for line in (
        "mv gs://h/ckpt/2 gs://h/best",
        "mv gs://h/best/state/a gs://h/a",
        "rm -r gs://h/ckpt",
    ):
        result = CliRunner().invoke(commands, line.split())
        assert result.exit_code == 0, result.output
    assert server.folders("h") == ["best/", "best/empty/", "best/empty/x/", "best/state/"]
    assert (server.names("h"), "rewrite" in kinds(server)) == (["a", "best/state/b"], False)


def test_sync_deletes_the_folders_that_its_source_lacks(server, monkeypatch):
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.url)
    for name in FILES[1:3]:
        server.delete("flat", name)
    result = CliRunner().invoke(commands, ["sync", "--delete", "gs://flat/ckpt", "gs://h/ckpt"])
    assert (result.exit_code, server.folders("h")) == (0, KEPT), result.output
