"""`local_path` gives a real file or folder, and leaves nothing behind."""

import os
import tempfile
from pathlib import Path

import pytest

import warmfs
from tests.support import MIB, content, finish, start_script
from warmfs.testing import Fault

FILES = {"config.json": b"{}", "weights[1]*.bin": content(3 * MIB), "sub/empty": b""}

USER = """
    import sys, warmfs
    with warmfs.local_path("gs://bucket/model") as path:
        print(path, flush=True)
        sys.stdin.readline()
        print(len(open(f"{path}/weights[1]*.bin", "rb").read()))
"""


@pytest.fixture
def left(server, tmp_path, monkeypatch):
    """Lists what is in the temporary folder."""
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.url)
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.setattr(tempfile, "tempdir", None)
    for name, data in (FILES | {"../model2/other": b"x"}).items():
        server.put("bucket", os.path.normpath(f"model/{name}"), data)
    return lambda: list((tmp_path / "tmp").glob("*/*"))


@pytest.mark.parametrize("url", ["gs://bucket/model", "warmgs://bucket/model/"])
def test_a_folder(left, url):
    with warmfs.local_path(url) as path:
        found = {str(p.relative_to(path)): p for p in Path(path).rglob("*") if p.is_file()}
        assert {name: p.read_bytes() for name, p in found.items()} == FILES
        assert os.path.basename(path) == "model"
    assert not left()


def test_a_file_keeps_its_name_and_goes_after_an_error_too(left):
    with pytest.raises(KeyError), warmfs.local_path("gs://bucket/model/weights[1]*.bin") as path:
        assert (Path(path).name, Path(path).read_bytes()) == list(FILES.items())[1]
        raise KeyError
    assert not left()


def test_a_local_path_is_itself_and_stays(tmp_path):
    with warmfs.local_path(tmp_path) as path:
        assert path == str(tmp_path)
    assert tmp_path.exists()


@pytest.mark.parametrize("url", ["gs://bucket/none", "gs://bucket/model/*", "/no/such/path"])
def test_what_is_missing_raises(left, url):
    with pytest.raises(FileNotFoundError), warmfs.local_path(url):
        pass


def test_a_name_cannot_lead_out_of_the_copy(left, server):
    server.put("bucket", "model/../../escaped", b"x")
    with pytest.raises(ValueError, match="outside"), warmfs.local_path("gs://bucket/model"):
        pass
    assert not left()


def test_a_folder_that_changes_during_the_download_raises(left, server):
    def replace(_):
        server.put("bucket", "model/config.json", b"[]")

    server.inject(Fault(kind="download", name="model/weights[1]*.bin", times=1, before=replace))
    with pytest.raises(warmfs.FileChangedError), warmfs.local_path("gs://bucket/model"):
        pass
    assert not left()


@pytest.mark.slow
def test_processes_share_one_copy_of_a_version_until_the_last_has_done(left, server, tmp_path):
    shared = {"WARMFS_SHARED": 1, "WARMFS_SHARED_DIR": tmp_path / "shared"}
    users = [start_script(USER, **shared) for _ in range(3)]
    [path] = {user.stdout.readline() for user in users}
    assert server.bytes_sent == 3 * MIB + 2
    server.put("bucket", "model/config.json", b"[]")
    users.append(start_script(USER, **shared))
    assert users[-1].stdout.readline() != path
    for user in users:
        assert finish(user) == f"{3 * MIB}\n"
    assert not left()


def test_other_credentials_get_no_share(left, server, tmp_path):
    warmfs.configure(shared=True, shared_dir=tmp_path / "shared")
    server.grant("reader", "bucket", "get", "list")
    server.grant("lister", "bucket", "list")
    with (
        warmfs.local_path("gs://bucket/model/", storage_options={"token": "reader"}),
        pytest.raises(PermissionError),
        warmfs.local_path("gs://bucket/model/", storage_options={"token": "lister"}),
    ):
        pass


@pytest.mark.slow
def test_the_next_call_removes_what_a_killed_process_left(left):
    with start_script(USER) as user:
        path = user.stdout.readline().strip()
        with warmfs.local_path("gs://bucket/model/config.json"):
            assert os.path.exists(path)
        user.kill()
    with warmfs.local_path("gs://bucket/model/config.json"):
        assert not os.path.exists(path)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_that_leaves_the_block_removes_nothing(left):
    with warmfs.local_path("gs://bucket/model/config.json") as path:
        if child := os.fork():
            os.waitpid(child, 0)
            assert Path(path).read_bytes() == b"{}"
    if not child:
        os._exit(0)
    assert not left()
