"""Write handles under exceptions that repeat, encodings with a signature, and re-entry."""

import contextlib
import signal

import fsspec
import pytest

import warmfs
from tests.stores import fresh_warmfs  # noqa: F401
from tests.support import MIB
from warmfs._core.write.file import WriteFile
from warmfs.gfile import GFile


class Keeper:
    """Opens a file during the first exception that it sees, and closes it during the second."""

    def __init__(self, opener):
        self.opener, self.file = opener, None

    def __enter__(self):
        pass

    def __exit__(self, *error):
        if self.file is None:
            self.file = self.opener()
            self.file.write(b"half")
        else:
            self.file.close()
        return True


def twice_in_one_function(keeper):
    with keeper:
        raise KeyError
    with keeper:
        raise KeyError


def one_exception_in_a_loop(keeper):
    error = KeyError()
    for _ in range(2):
        with keeper:
            raise error


def in_two_calls(keeper):
    def fail():
        with keeper:
            raise KeyError

    fail()
    fail()


@pytest.mark.parametrize("opener", [warmfs.open, GFile])
@pytest.mark.parametrize("program", [twice_in_one_function, one_exception_in_a_loop, in_two_calls])
def test_a_later_exception_does_not_publish_what_an_earlier_one_opened(tmp_path, program, opener):
    (path := tmp_path / "f").write_bytes(b"old")
    program(keeper := Keeper(lambda: opener(str(path), "wb")))
    assert (keeper.file.closed, path.read_bytes()) == (True, b"old")


def test_a_later_finaliser_does_not_publish_what_an_earlier_one_opened(tmp_path):
    (path := tmp_path / "f").write_bytes(b"old")
    keeper = Keeper(lambda: warmfs.open(path, "wb"))

    class Dropped:
        def __del__(self):
            keeper.__exit__()

    Dropped()
    Dropped()
    keeper.file.discard()
    assert path.read_bytes() == b"old"


@pytest.mark.parametrize("encoding", ["utf-16", "utf-32", "utf-8-sig", "utf-16-le"])
@pytest.mark.parametrize("opener", [warmfs.open, fsspec.open])
def test_text_has_the_bytes_that_the_built_in_open_gives(store, tmp_path, opener, encoding):
    steps = [("a", ["é", "1\n"]), ("a", ["2"]), ("w", []), ("a", ["3"]), ("w", ["4", "5"])]
    for mode, texts in steps:
        with (
            opener(store.url("f"), mode, encoding=encoding, **store.options) as ours,
            open(tmp_path / "f", mode, encoding=encoding) as theirs,
        ):
            ours.writelines(texts)
            theirs.writelines(texts)
        assert store.get("f") == (tmp_path / "f").read_bytes()


def test_a_compressed_append_does_not_repeat_the_mark(tmp_path):
    options = {"encoding": "utf-16", "compression": "gzip"}
    for text in "ab":
        with warmfs.open(tmp_path / "f", "a", **options) as file:
            file.write(text)
    with warmfs.open(tmp_path / "f", "r", **options) as file:
        assert file.read() == "ab"


def test_other_encodings_cost_no_request(object_store):
    with fsspec.open(object_store.url("f"), "a", **object_store.options) as file:
        assert (file.seekable(), object_store.requests()) == (False, [])


@contextlib.contextmanager
def signalled_in(monkeypatch, owner, method, handler):
    """A real signal arrives at the start of the first call of `method`."""
    real = getattr(owner, method)

    def signalled(*arguments):
        monkeypatch.setattr(owner, method, real)
        signal.raise_signal(signal.SIGUSR1)
        return real(*arguments)

    monkeypatch.setattr(owner, method, signalled)
    previous = signal.signal(signal.SIGUSR1, lambda *_: handler())
    try:
        yield
    finally:
        signal.signal(signal.SIGUSR1, previous)


def refusals(*calls):
    errors = []
    for call in calls:
        try:
            call()
        except RuntimeError as error:
            errors.append("reentrant call" in str(error))
    return errors


@pytest.mark.parametrize("step", ["write", "commit"])
@pytest.mark.parametrize("mode", ["wb", "w"])
def test_a_handler_cannot_use_the_handle_that_it_interrupted(store, monkeypatch, mode, step):
    seen, data = [], b"x" * MIB if mode == "wb" else "x" * MIB
    file = store.fs.open(store / "f", mode)
    raw = file if mode == "wb" else file.buffer

    def handler():
        seen.extend(refusals(lambda: file.write(data[:1]), file.close, raw.commit, raw.discard))
        store.fs.pipe_file(store / "other", b"saved")

    with signalled_in(monkeypatch, type(raw._upload.writer), step, handler), file:
        file.write(data)
    assert (seen, store.files()) == ([True] * 4, {"f": b"x" * MIB, "other": b"saved"})


@pytest.mark.parametrize("step", ["__init__", "write", "commit"])
def test_nor_can_it_use_the_gfile(stores, monkeypatch, step):
    store, seen = stores("file"), []
    file = GFile(store / "f", "w")

    def handler():
        seen.extend(refusals(lambda: file.write("inner"), file.close))

    with signalled_in(monkeypatch, store.fs._store.backend.writer_class, step, handler), file:
        file.write("x" * MIB)
    assert (seen, store.files()) == ([True] * 2, {"f": b"x" * MIB})


def test_nor_can_a_finaliser(stores, monkeypatch):
    store, seen = stores("file"), []
    file = store.fs.open(store / "f", "wb")

    class Dropped:
        def __del__(self):
            seen.extend(refusals(lambda: file.write(b"inner"), file.close))

    with signalled_in(monkeypatch, type(file._upload.writer), "write", Dropped), file:
        file.write(bytes(MIB))
    assert (seen, store.files()) == ([True] * 2, {"f": bytes(MIB)})


@pytest.mark.parametrize("step", ["_check_usable", "_refuse_reentry"])
@pytest.mark.parametrize("mode", ["w", "wb"])
def test_ctrl_c_in_a_close_publishes_no_part_and_leaves_nothing(stores, monkeypatch, mode, step):
    store = stores("file")
    store.put("f", b"old")
    file = fsspec.open(store.url("f"), mode).open()
    for data in ("x" * MIB, "end"):
        file.write(data if mode == "w" else data.encode())

    def ctrl_c():
        raise KeyboardInterrupt

    with (
        signalled_in(monkeypatch, WriteFile, step, ctrl_c),
        pytest.raises(KeyboardInterrupt),
    ):
        file.close()
    assert (file.closed, store.files(), store.unfinished()) == (True, {"f": b"old"}, [])
