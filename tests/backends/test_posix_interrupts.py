"""A signal handler, or Ctrl-C, at every point of a change to a local file."""

import errno
import fcntl
import gc
import itertools
import os
import sys
import warnings
from contextlib import suppress

import pytest

import warmfs
from tests.stores import Local
from warmfs.filesystems.posix import _locks, _writer

# With the limit below, the first is appended in place and the second by a copy.
SMALL, LARGE = b"outer", b"a longer outer"


@pytest.fixture(params=["nameless", "no hard links"])
def path(request, tmp_path, monkeypatch):
    def refuse(*arguments, **options):
        raise OSError(errno.EPERM, "no hard links")

    if request.param != "nameless":
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
        monkeypatch.setattr(os, "link", refuse)
    monkeypatch.setattr(_writer, "_IN_PLACE_BYTES", 8)
    monkeypatch.setattr(os, "fsync", os.fstat)  # Thousands of syncs would take minutes.
    return tmp_path / "f"


@pytest.fixture
def fs():
    return warmfs.filesystem("file", timeout=20)


def at_every_point(prepare, work, handler, only_in=""):
    """Run `work` again and again, with `handler` at the next point where Python handles signals.

    Yields what `work` raised, if anything, while that exception and its traceback are alive.
    """
    for point in itertools.count():
        left = [point]

        def profile(frame, event, _, left=left):
            if event in ("call", "c_return") and only_in in frame.f_code.co_filename:
                left[0] -= 1
                if left[0] == -1:
                    handler()

        prepare()
        try:
            try:
                sys.setprofile(profile)
                work()
            finally:
                sys.setprofile(None)
        except (KeyboardInterrupt, OSError) as error:
            yield error
        else:
            if left[0] >= 0:
                assert point > 30
                return
            yield None


def ctrl_c():
    raise KeyboardInterrupt


def assert_nothing_left(path, descriptors=True):
    assert set(os.listdir(path.parent)) <= {"f", "g"} or not descriptors
    assert not (descriptors and Local(path.parent).unfinished())
    assert not _locks._locks
    with suppress(FileNotFoundError), path.open() as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def reset(path, content=b"old"):
    for name in os.listdir(path.parent):
        (path.parent / name).unlink()
    if content is not None:
        path.write_bytes(content)


WRITES = [("overwrite", SMALL), ("append", SMALL), ("append", LARGE)]


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "data"), [*WRITES, ("create", SMALL)])
def test_ctrl_c_in_the_backend_leaves_nothing_behind(fs, path, mode, data):
    old = None if mode == "create" else b"old"
    for _ in at_every_point(
        lambda: reset(path, old), lambda: fs.pipe_file(path, data, mode), ctrl_c, "/posix/"
    ):
        assert_nothing_left(path)
        found = path.read_bytes() if path.exists() else None
        assert found in (old, b"old" * (mode == "append") + data)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_around_the_backend_leaves_nothing_once_the_handle_is_dropped(fs, path):
    def write():
        with fs.open(path, "wb") as file:
            file.write(bytes(300_000))

    def prepare():
        gc.collect(0)
        assert_nothing_left(path)
        reset(path)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*never closed")
        for error in at_every_point(prepare, write, ctrl_c, "/_core/write/"):
            assert_nothing_left(path, descriptors=False)
            assert path.read_bytes() in (b"old", bytes(300_000))
            del error


@pytest.mark.slow
@pytest.mark.parametrize("change", ["copy", "rename", "delete"])
def test_ctrl_c_in_other_changes_leaves_nothing_behind(fs, path, change):
    other = str(path.with_name("g"))
    backend = fs._store.backend
    backend._reader._ticks.sleep = lambda seconds: None
    work = {
        "copy": lambda: fs.cp_file(str(path), other),
        "rename": lambda: backend.rename(str(path), other),
        "delete": lambda: backend.delete(str(path)),
    }[change]
    for _ in at_every_point(lambda: reset(path), work, ctrl_c, "/posix/"):
        assert_nothing_left(path)


@pytest.mark.slow
@pytest.mark.parametrize("exits", [False, True])
@pytest.mark.parametrize(("mode", "data"), WRITES)
def test_a_handler_can_append_to_the_file_that_is_being_written(fs, path, mode, data, exits):
    def handler():
        fs.pipe_file(path, b"<in>", "append")
        if exits:
            raise KeyboardInterrupt

    if mode == "append":
        allowed = {b"old<in>" + data, b"old" + data + b"<in>"}
    else:
        allowed = {data, data + b"<in>"}
    for error in at_every_point(
        lambda: reset(path), lambda: fs.pipe_file(path, data, mode), handler, "/posix/"
    ):
        assert not isinstance(error, OSError)
        assert path.read_bytes() in allowed | ({b"old<in>"} if exits else set())
        assert_nothing_left(path)


@pytest.mark.slow
@pytest.mark.parametrize("in_a_pool", [False, True])
def test_a_conditional_write_never_overwrites_what_its_handler_saved(fs, path, in_a_pool):
    version = []

    def prepare():
        reset(path)
        version[:] = [fs.version(path)]

    def handler():
        fs.pipe({str(path): b"saved"} | ({str(path.with_name("g")): b""} if in_a_pool else {}))

    for error in at_every_point(
        prepare, lambda: fs.pipe_file(path, SMALL, if_version=version[0]), handler, "/posix/"
    ):
        assert error is None or isinstance(error, warmfs.FileChangedError)
        assert path.read_bytes() == b"saved"
        assert_nothing_left(path)


def test_of_a_creator_and_its_handler_one_wins(fs, path):
    won = []

    def create(data):
        with suppress(FileExistsError):
            fs.pipe_file(path, data, "create")
            won.append(data)

    for _ in at_every_point(
        lambda: reset(path, None), lambda: create(b"outer"), lambda: create(b"inner"), "/posix/"
    ):
        assert won == [path.read_bytes()]
        won.clear()
        assert_nothing_left(path)


def test_a_handler_can_ask_for_a_version_wherever_it_interrupts_that(fs, tmp_path):
    path, sizes = tmp_path / "f", []
    for _ in at_every_point(
        lambda: reset(path), lambda: fs.version(path), lambda: sizes.append(fs.size(path))
    ):
        assert sizes.pop() == 3


def test_an_append_that_readers_may_have_seen_outlasts_an_interrupt(tmp_path, monkeypatch):
    def interrupt(descriptor):
        seen.append(path.read_bytes())
        raise KeyboardInterrupt

    path, seen = tmp_path / "log", []
    path.write_bytes(b"old")
    monkeypatch.setattr("warmfs.filesystems.posix._writer.sync", interrupt)
    with pytest.raises(KeyboardInterrupt), warmfs.open(path, "ab") as file:
        file.write(b"new")
    assert seen == [path.read_bytes()] == [b"oldnew"]
