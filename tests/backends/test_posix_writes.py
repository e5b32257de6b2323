"""Changing local files."""

import errno
import fcntl
import multiprocessing
import os
import resource
import signal
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from warmfs.errors import FileChangedError, UnsupportedError
from warmfs.filesystems.posix._backend import PosixBackend
from warmfs.filesystems.posix._locks import with_lock
from warmfs.plugins import ListRequest, Retry, WriteRequest

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")

LARGE = 2**20 + 1
backend = PosixBackend()


def start(path, data, mode="overwrite", **request):
    writer = backend.open_writer(WriteRequest(str(path), mode, **request))
    writer.write(memoryview(data))
    return writer


def put(path, data, mode="overwrite", **request):
    writer = start(path, b"", mode, **request)
    try:
        writer.write(memoryview(data))
        writer.commit()
    finally:
        writer.abort()


def fork(function, *args):
    child = multiprocessing.get_context("fork").Process(target=function, args=args)
    child.start()
    return child


def finish(child):
    child.join()
    return child.exitcode


def failing(code):
    def fail(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    return fail


@pytest.fixture(params=["nameless", "hidden", "no hard links"])
def file(request, tmp_path, monkeypatch):
    if request.param != "nameless":
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    if request.param == "no hard links":
        monkeypatch.setattr(os, "link", failing(errno.EPERM))
    (tmp_path / "f").write_bytes(b"old")
    return tmp_path / "f"


@pytest.mark.parametrize("size", [0, 5, LARGE])
@pytest.mark.parametrize(("mode", "kept"), [("overwrite", b""), ("append", b"old")])
def test_only_a_commit_publishes(file, mode, kept, size):
    aborted, committed = start(file, b"x" * size, mode), start(file, b"y" * size, mode)
    assert [entry.path for entry in backend.list(ListRequest(str(file.parent))).entries] == [
        str(file)
    ]
    aborted.abort()
    assert file.read_bytes() == b"old"
    committed.commit()
    committed.abort()
    assert (file.read_bytes(), os.listdir(file.parent)) == (kept + b"y" * size, ["f"])


@pytest.mark.parametrize("mode", ["overwrite", "create", "append"])
def test_bad_targets_fail_at_open_under_their_own_name(file, mode):
    in_the_way = FileExistsError if mode == "create" else IsADirectoryError
    for path, error in [
        (file / "x", NotADirectoryError),
        (file.parent / "no" / "x", FileNotFoundError),
        (file.parent, in_the_way),
    ]:
        with pytest.raises(error) as caught:
            start(path, b"", mode)
        assert caught.value.filename == str(path)


def test_modes_and_links_survive(file):
    file.chmod(0o646)
    (link := file.with_name("link")).symlink_to("f")
    (dangling := file.with_name("dangling")).symlink_to("n" * 255)
    umask = os.umask(0o027)
    try:
        put(link, b"new")
        put(dangling, b"born")
    finally:
        os.umask(umask)
    assert link.is_symlink() and dangling.is_symlink()
    assert (file.read_bytes(), file.stat().st_mode & 0o777) == (b"new", 0o646)
    assert (dangling.read_bytes(), dangling.stat().st_mode & 0o777) == (b"born", 0o640)


def test_a_read_only_file_is_refused():
    def attempt():
        if os.geteuid() == 0:
            privileged = backend.identity()
            os.seteuid(65534)
            assert backend.identity() != privileged
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "f")
            put(path, b"old")
            late = start(path, b"new")
            path.chmod(0o444)
            for refused in (lambda: start(path, b""), lambda: start(path, b"", "append")):
                with pytest.raises(PermissionError):
                    refused()
            with pytest.raises(PermissionError):
                late.commit()
            assert path.read_bytes() == b"old"

    assert finish(fork(attempt)) == 0


@pytest.mark.parametrize(
    ("mode", "size"), [("overwrite", 5000), ("append", 5000), ("append", LARGE)]
)
def test_running_out_of_room_keeps_the_old_content(file, mode, size):
    def attempt():
        resource.setrlimit(resource.RLIMIT_FSIZE, (size - (mode == "overwrite"), -1))
        with pytest.raises(OSError, match=f"too large: '{file}'"):
            put(file, b"x" * size, mode)

    assert finish(fork(attempt)) == 0
    assert (file.read_bytes(), os.listdir(file.parent)) == (b"old", ["f"])


@pytest.mark.parametrize("mode", ["overwrite", "append"])
def test_a_failed_sync_publishes_nothing(file, monkeypatch, mode):
    monkeypatch.setattr(os, "fsync", failing(errno.ENOSPC))
    with pytest.raises(OSError, match="No space"):
        put(file, b"new", mode)
    assert (file.read_bytes(), os.listdir(file.parent)) == (b"old", ["f"])


def test_a_kill_leaves_nothing_in_the_way(file):
    def die():
        start(file, b"x" * LARGE)
        os.kill(os.getpid(), signal.SIGKILL)

    assert finish(fork(die)) == -signal.SIGKILL
    assert file.read_bytes() == b"old"
    if hasattr(os, "O_TMPFILE"):
        assert os.listdir(file.parent) == ["f"]
    with pytest.raises(OSError, match="not empty"):
        backend.remove_directory(str(file.parent))
    backend.delete(str(file))
    backend.remove_directory(str(file.parent))
    assert not file.parent.exists()


def test_an_abort_in_a_forked_child_spares_the_parent(file):
    writer = start(file, b"new")
    assert finish(fork(writer.abort)) == 0
    writer.commit()
    assert file.read_bytes() == b"new"


def test_one_creator_wins(file):
    first, second = (start(file.with_name("g"), data, "create") for data in (b"1", b"2"))
    first.commit()
    with pytest.raises(FileExistsError):
        second.commit()
    second.abort()
    assert (file.with_name("g").read_bytes(), len(os.listdir(file.parent))) == (b"1", 2)


def test_conditional_writers_lose_no_update(file):
    def count(_):
        done = 0
        while done < 10:
            version = backend.stat(str(file)).version
            try:
                put(file, b"%04d" % (int(file.read_bytes()) + 1), if_version=version)
                done += 1
            except FileChangedError:
                pass

    file.write_bytes(b"0000")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(count, range(4)))
    assert file.read_bytes() == b"0040"


def test_if_version_fails_once_the_file_is_gone(file):
    writer = start(file, b"new", if_version=backend.stat(str(file)).version)
    backend.delete(str(file))
    with pytest.raises(FileChangedError):
        writer.commit()
    assert not file.exists()


def test_racing_appenders_lose_nothing(file):
    def records(name):
        return [b"%s%d" % (name, i) + b"." * (LARGE if i == 4 else 9) for i in range(10)]

    def append(name):
        for record in records(name):
            put(file, record + b"\n", "append")

    def in_threads(*names):
        with ThreadPoolExecutor() as pool:
            list(pool.map(append, names))

    file.unlink()
    children = [fork(in_threads, b"a", b"b"), fork(in_threads, b"c", b"d")]
    assert list(map(finish, children)) == [0, 0]
    expected = [record for name in (b"a", b"b", b"c", b"d") for record in records(name)]
    assert sorted(file.read_bytes().splitlines()) == expected


def test_a_small_append_keeps_the_file_that_others_have_open(file):
    with file.open("ab", buffering=0) as other:
        put(file, b"+ours", "append")
        other.write(b"+theirs")
    assert file.read_bytes() == b"old+ours+theirs"


def test_a_foreign_lock_is_a_timeout(file):
    impatient = PosixBackend()
    impatient.retry = Retry(deadline=0.02)
    with file.open() as other, pytest.raises(TimeoutError, match="locked"):
        fcntl.flock(other, fcntl.LOCK_EX)
        impatient.open_writer(WriteRequest(str(file))).commit()
    assert file.read_bytes() == b"old"


def test_a_mount_without_locks_refuses_only_if_version(file, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", failing(errno.ENOSYS))
    put(file, b"new")
    put(file, b"x" * LARGE, "append")
    with pytest.raises(UnsupportedError, match="locks"):
        put(file, b"", if_version=backend.stat(str(file)).version)
    assert file.read_bytes() == b"new" + b"x" * LARGE


def test_a_child_does_not_keep_the_lock_of_a_dead_parent(tmp_path):
    (path := tmp_path / "f").touch()
    wait, release = os.pipe()

    def die_holding(lock):
        if os.fork() == 0:
            os.read(wait, 1)
        os._exit(0)

    child = fork(with_lock, str(path), os.O_RDONLY, 1, die_holding)
    try:
        while child.is_alive():
            time.sleep(0.01)
        assert with_lock(str(path), os.O_RDONLY, 5, lambda lock: lock.exclusive)
    finally:
        os.write(release, b"x")
        os.close(wait)
        os.close(release)


def test_copy(file):
    source = backend.stat(str(file))
    backend.copy(source, WriteRequest(str(file)))
    backend.copy(source, WriteRequest(target := str(file.with_name("g")), "create"))
    assert file.read_bytes() == Path(target).read_bytes() == b"old"
    with pytest.raises(FileExistsError):
        backend.copy(source, WriteRequest(target, "create"))
    file.write_bytes(b"newer")
    with pytest.raises(FileChangedError):
        backend.copy(source, WriteRequest(target))
    assert (Path(target).read_bytes(), len(os.listdir(file.parent))) == (b"old", 2)


def test_rename(file, monkeypatch):
    backend.rename(str(file), str(file))
    PosixBackend(auto_mkdir=True).rename(str(file), target := f"{file.parent}/a/b/g")
    assert (Path(target).read_bytes(), file.exists()) == (b"old", False)
    monkeypatch.setattr(os, "replace", failing(errno.EXDEV))
    with pytest.raises(UnsupportedError):
        backend.rename(target, str(file))


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_no_descriptor_leaks(file):
    def open_here():  # Earlier tests' connections close at times of their own.
        links = [os.path.realpath(f"/proc/self/fd/{n}") for n in os.listdir("/proc/self/fd")]
        return [link for link in links if link.startswith(os.path.realpath(file.parent))]

    for mode in ("overwrite", "append"):
        put(file, b"x" * LARGE, mode)
        writer = start(file, b"x" * LARGE, mode)
        assert open_here()
        writer.abort()
    backend.delete(str(file))
    assert open_here() == []
