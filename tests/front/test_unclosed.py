"""`publish_unclosed`: garbage collection and a clean exit count as a close."""

import contextlib
import gc
import gzip
import io
import json
import warnings
import zipfile

import fsspec
import pytest

import warmfs
from tests.stores import fresh_warmfs  # noqa: F401
from tests.support import MIB, run_script, start_script
from warmfs.gfile import GFile

OLD = {"f": b"old"}
OPEN = """
import fsspec, gzip, io, json, os, sys, threading, warmfs, zipfile
from warmfs.gfile import GFile
url, options = sys.argv[1], json.loads(sys.argv[2])
"""
NEVER_CLOSED = "never closed, so nothing was written"


@pytest.fixture(autouse=True)
def publish_unclosed():
    warmfs.configure(publish_unclosed=True)
    yield
    warmfs.configure(publish_unclosed=None)


@pytest.fixture
def local(stores):
    store = stores("file")
    store.fill(OLD)
    return store


@pytest.mark.filterwarnings("error")
def test_a_dropped_file_is_there_for_the_next_statement(store):
    json.dump([1], store.fs.open(store / "f", "w"))
    assert (store.files(), store.unfinished()) == ({"f": b"[1]"}, [])
    store.fs.open(store / "f", "ab").write(b"!")
    assert store.files() == {"f": b"[1]!"}


def test_gfile(local):
    json.dump([1], GFile(local / "f", "w"))
    assert local.files() == {"f": b"[1]"}


WRAPPED = {
    "text": lambda url: fsspec.open(url, "w").open(),
    "buffered": lambda url: io.BufferedWriter(warmfs.open(url, "wb")),
    "gzip": lambda url: warmfs.open(url, "w", compression="gzip"),
}


@pytest.mark.parametrize("cycle", [False, True])
@pytest.mark.parametrize("kind", WRAPPED)
def test_wrappers_hand_over_their_last_bytes_first(local, kind, cycle):
    callbacks, holder = list(gc.callbacks), [WRAPPED[kind](local.url("f"))]
    holder[0].write(b"new" if kind == "buffered" else "new")
    if cycle:
        holder.append(holder)
    del holder
    gc.collect()
    assert (gzip.decompress if kind == "gzip" else bytes)(local.get("f")) == b"new"
    assert gc.callbacks == callbacks


def test_a_zip_that_only_a_finaliser_closes(local):
    with fsspec.open(f"zip://a::{local.url('f')}", "wb", zip={"mode": "w"}) as file:
        file.write(b"data")
    del file
    gc.collect()
    assert zipfile.ZipFile(io.BytesIO(local.get("f"))).read("a") == b"data"


def fail_halfway(path):
    json.dump(["half", object()], GFile(path, "w"))


def caught(path):
    try:  # noqa: SIM105
        fail_halfway(path)
    except TypeError:
        pass


def caught_by_name(path):
    try:
        fail_halfway(path)
    except TypeError as error:
        assert "serializable" in str(error)


def suppressed(path):
    with contextlib.suppress(TypeError):
        fail_halfway(path)


def failed_before_the_write(path):
    with contextlib.suppress(ZeroDivisionError):
        warmfs.open(path, "w").write(str(1 / 0))


@pytest.mark.parametrize("program", [caught, caught_by_name, suppressed, failed_before_the_write])
def test_a_file_that_an_exception_drops_is_not_published(local, program):
    with pytest.warns(UserWarning, match=NEVER_CLOSED):
        program(local / "f")
    assert (local.files(), local.unfinished()) == (OLD, [])


def test_a_file_that_a_handler_writes_and_drops_is_published(local):
    class SavesOnError(contextlib.nullcontext):
        def __exit__(self, *error):
            json.dump(1, GFile(local / "f", "w"))

    try:
        with SavesOnError():
            raise KeyError
    except KeyError:
        json.dump(2, GFile(local / "g", "w"))
    assert local.files() == {"f": b"1", "g": b"2"}


def test_a_file_that_waits_for_a_commit_is_not_published(local):
    with pytest.warns(UserWarning, match="never committed"):
        local.fs.open(local / "f", "wb", autocommit=False).write(b"new")
    assert local.files() == OLD


def test_a_failure_to_publish_is_a_warning(stores):
    store = stores("gs")
    store.fill(OLD)
    store.refuse(lambda method, name: method in ("PUT", "POST"))
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        store.fs.open(store / "f", "wb").write(b"new")
    assert ["could not be written: WriteDeniedError" in str(each.message) for each in seen] == [
        True
    ]
    assert store.files() == OLD


@pytest.mark.slow
def test_a_clean_exit_publishes_an_upload_in_parts(store):
    script = f"{OPEN}file = fsspec.open(url, 'w', **options).open(); file.write('x' * {9 * MIB})"
    run_script(f"{script}; file.write('end')", *store.arguments("f"))
    assert store.files() == {"f": b"x" * 9 * MIB + b"end"}


@pytest.mark.slow
def test_a_clean_exit_closes_wrappers_from_the_outside_in(local):
    script = f"""{OPEN}
text = fsspec.open(url, "w", compression="gzip").open()
text.write("text")
over_gfile = gzip.open(GFile(url + ".gz", "wb"), "wt")
over_gfile.write("gfile")
archive = zipfile.ZipFile(warmfs.open(url + ".zip", "wb"), "w")
archive.writestr("a", "zip")
sys.exit()
"""
    run_script(script, *local.arguments("f"))
    assert [gzip.decompress(local.get(name)) for name in ("f", "f.gz")] == [b"text", b"gfile"]
    assert zipfile.ZipFile(io.BytesIO(local.get("f.zip"))).read("a") == b"zip"


UNFINISHED = {
    "a crash": "file = warmfs.open(url, 'w'); file.write('half'); raise KeyError",
    "a crash in a call": "json.dump(['half', object()], GFile(url, 'w'))",
    "a daemon thread": """
def work():
    with fsspec.open(url, "wb") as file:
        file.write(b"half")
        written.set()
        threading.Event().wait()
written = threading.Event()
threading.Thread(target=work, daemon=True).start()
written.wait()
""",
    "a generator": """
def work():
    with fsspec.open(url, "w") as file:
        yield file.write("half")
next(suspended := work())
""",
}


@pytest.mark.parametrize("kind", UNFINISHED)
def test_an_exit_does_not_publish_unfinished_work(local, kind):
    process = start_script(OPEN + UNFINISHED[kind], *local.arguments("f"))
    assert "so nothing was written" in process.communicate(timeout=120)[1]
    assert local.files() == OLD


@pytest.mark.parametrize("mode", ["wb", "w"])
@pytest.mark.parametrize("publish", ["0", "1"])
def test_a_daemon_thread_learns_that_the_exit_has_dropped_its_file(local, mode, publish):
    script = f"""{OPEN}
from warmfs._util.exit import after_exit_handlers
warmfs.configure(publish_unclosed={publish})
def work():
    try:
        with warmfs.open(url, {mode!r}) as file:
            file.write({b"new" if mode == "wb" else "new"!r})
            written.set()
            dropped.wait()
    except OSError as error:
        print(error, flush=True)
written, dropped = threading.Event(), threading.Event()
(thread := threading.Thread(target=work, daemon=True)).start()
written.wait()
after_exit_handlers(lambda: (dropped.set(), thread.join()), last=True)
"""
    output, errors = start_script(script, *local.arguments("f")).communicate(timeout=120)
    assert "was not written" in output and "the program is exiting" in output
    assert (NEVER_CLOSED in errors, "Traceback" in errors) == (True, False)
    assert (local.files(), local.unfinished()) == (OLD, [])


def test_a_child_never_publishes_its_parents_file(local):
    script = f"""{OPEN}
file = fsspec.open(url, "w").open()
file.write("parent")
for drop in (False, True):
    if not os.fork():
        if drop:
            del file
        sys.exit()
    os.wait()
    print(warmfs.open(url).read())
"""
    assert run_script(script, *local.arguments("f"), PYTHONUNBUFFERED=1).split() == ["b'old'"] * 2
    assert local.files() == {"f": b"parent"}
