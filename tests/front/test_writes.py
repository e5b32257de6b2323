"""Whole or nothing: only a clean close publishes."""

import asyncio
import contextlib
import gc
import gzip
import io
import pickle
import sys
import tarfile
import weakref
import zipfile

import fsspec
import pytest

import warmfs
from tests.stores import fresh_warmfs  # noqa: F401
from tests.support import MIB, content, eventually, finish, in_threads, run_script, start_script
from warmfs._util.reentry import is_reentered
from warmfs.errors import ChecksumError, UnsupportedError, WriteDeniedError
from warmfs.testing import Fault

OLD = {"f": b"old"}
LARGE = 9 * MIB  # Past the size at which an upload has parts.
OPEN = """
import json, os, sys, warmfs
url, options = sys.argv[1], json.loads(sys.argv[2])
"""


class Boom(Exception):
    pass


def through_fs(store, mode, **options):
    return store.fs.open(store / "f", mode, **options)


def through_warmfs(store, mode, **options):
    return warmfs.open(store.url("f"), mode, **options, **store.options)


def through_fsspec(store, mode, **options):
    return fsspec.open(store.url("f"), mode, **options, **store.options)


def through_an_opened_openfile(store, mode, **options):
    return through_fsspec(store, mode, **options).open()


@contextlib.contextmanager
def through_open_files(store, mode, **options):
    with fsspec.open_files([store.url("f")], mode, **options, **store.options) as (file,):
        yield file


@contextlib.contextmanager
def through_a_finally_in_a_context_manager(store, mode, **options):
    file = through_fs(store, mode, **options)
    try:
        yield file
    finally:
        file.close()


def through_an_exit_stack(store, mode, **options):
    stack = contextlib.ExitStack()
    file = stack.enter_context(contextlib.closing(through_fs(store, mode, **options)))

    class Manager(contextlib.nullcontext):
        __exit__ = staticmethod(stack.__exit__)

    return Manager(file)


ROUTES = [value for name, value in globals().items() if name.startswith("through_")]


def assert_untouched(store):
    assert (store.files(), store.unfinished()) == (OLD, [])


@pytest.mark.parametrize(("mode", "data"), [("wb", b"new"), ("w", "new")])
@pytest.mark.parametrize(
    ("route", "compression"),
    [(route, None) for route in ROUTES]
    + [(route, "gzip") for route in ROUTES if route is not through_an_opened_openfile],
)
def test_an_exception_keeps_the_old_content(store, route, mode, data, compression):
    store.fill(OLD)
    with pytest.raises(Boom), route(store, mode, compression=compression) as file:
        file.write(data)
        file.flush()
        raise Boom
    assert_untouched(store)
    with route(store, mode, compression=compression) as file:
        file.write(data)
    assert (gzip.decompress if compression else bytes)(store.get("f")) == b"new"


@pytest.mark.slow
def test_closing_a_compressor_does_not_close_the_file_below_it(store):
    store.fill(OLD)
    with pytest.warns(UserWarning, match="never closed"):
        with through_an_opened_openfile(store, "wb", compression="gzip") as file:
            file.write(b"new")
        del file
        gc.collect()
    assert_untouched(store)


@pytest.mark.parametrize("codec", ["bz2", "xz", "lzma", "zip"])
@pytest.mark.parametrize("route", [through_fs, through_fsspec])
def test_other_compressors(stores, route, codec):
    store = stores("gs")
    store.fill(OLD)
    with pytest.raises(Boom), route(store, "w", compression=codec) as file:
        file.write("new")
        raise Boom
    assert_untouched(store)
    with route(store, "w", compression=codec) as file:
        file.write("new")
    with route(store, "r", compression=codec) as file:
        assert file.read() == "new"


@pytest.mark.parametrize("mode", ["wb", "ab"])
@pytest.mark.parametrize("error", [Boom, KeyboardInterrupt])
def test_an_exception_aborts_an_upload_in_parts(store, mode, error):
    store.fill(OLD)
    with pytest.raises(error), through_fsspec(store, mode) as file:
        file.write(bytes(LARGE))
        raise error
    assert_untouched(store)


def test_an_archive_that_finishes_itself_after_an_exception_is_not_published(store):
    store.fill(OLD)
    with pytest.raises(Boom), through_fs(store, "wb") as file, zipfile.ZipFile(file, "w") as zipped:
        zipped.writestr("a", "1")
        raise Boom
    assert_untouched(store)
    with through_fs(store, "wb") as file, tarfile.open(fileobj=file, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("a"))
    with tarfile.open(fileobj=io.BytesIO(store.get("f"))) as archive:
        assert archive.getnames() == ["a"]


def test_a_file_that_a_handler_writes_is_published(store):
    """Such as the checkpoint that a trainer saves on its way out."""

    class SavesOnError(contextlib.nullcontext):
        def __exit__(self, *error):
            with through_fsspec(store, "w") as file:
                file.write("saved")

    with pytest.raises(Boom), SavesOnError():
        raise Boom
    try:
        raise Boom
    except Boom:
        store.fs.pipe_file(store / "g", b"too")
    assert store.files() == {"f": b"saved", "g": b"too"}


def test_the_routes_that_hide_an_exception_are_the_documented_ones(stores):
    store = stores("gs")

    def in_finally():
        file = through_fs(store, "wb")
        try:
            file.write(b"half")
            raise Boom
        finally:
            file.close()

    async def in_async_with():
        async with contextlib.AsyncExitStack() as stack:
            stack.enter_context(through_fsspec(store, "wb")).write(b"half")
            raise Boom

    for route in (in_finally, lambda: asyncio.run(in_async_with())):
        store.fill(OLD)
        with pytest.raises(Boom):
            route()
        assert store.files() == {"f": b"half"}


@pytest.mark.parametrize("cache", ["simplecache", "filecache"])
def test_an_exception_under_fsspecs_caching_layers(stores, tmp_path, cache):
    store = stores("gs")
    store.fill(OLD)
    options = {"warmgs": store.options, cache: {"cache_storage": str(tmp_path)}}
    with pytest.raises(Boom), fsspec.open(f"{cache}::{store.url('f')}", "wb", **options) as file:
        file.write(b"half")
        raise Boom
    assert_untouched(store)

    with pytest.raises(Boom), contextlib.ExitStack() as stack:
        opened = fsspec.open(f"{cache}::{store.url('f')}", "wb", **options)
        stack.enter_context(opened).write(b"half")
        raise Boom
    assert_untouched(store)

    class SavesOnError(contextlib.nullcontext):
        def __exit__(self, *error):
            with fsspec.open(f"{cache}::{store.url('f')}", "wb", **options) as file:
                file.write(b"new")

    with pytest.raises(Boom), SavesOnError():
        raise Boom
    assert store.files() == {"f": b"new"}


@pytest.mark.slow
@pytest.mark.parametrize("cycle", [False, True])
@pytest.mark.parametrize("compression", [None, "gzip"])
@pytest.mark.parametrize(("mode", "data"), [("wb", b"new"), ("w", "new")])
@pytest.mark.parametrize("route", [through_fs, through_an_opened_openfile])
def test_a_dropped_handle_warns_and_writes_nothing(store, route, mode, data, compression, cycle):
    store.fill(OLD)
    with pytest.warns(UserWarning, match="never closed"):
        holder = [route(store, mode, compression=compression)]
        holder[0].write(data)
        if cycle:
            holder.append(holder)
        del holder
        if cycle or route is through_an_opened_openfile:
            gc.collect()
    assert_untouched(store)


def test_a_dropped_wrapper_leaves_the_file_to_its_owner(store):
    store.fill(OLD)
    with through_fs(store, "wb") as file:
        io.TextIOWrapper(file).write("ne")
        io.BufferedWriter(file).write(b"w")
        assert store.files() == OLD
    assert store.files() == {"f": b"new"}


def test_a_dropped_upload_in_parts_is_aborted(store):
    store.fill(OLD)
    with pytest.warns(UserWarning, match="never closed"):
        through_fs(store, "wb").write(bytes(LARGE))
    eventually(lambda: not store.unfinished())
    assert_untouched(store)


@pytest.mark.slow
def test_a_handle_left_open_at_exit_is_aborted(store):
    store.fill(OLD)
    script = f"{OPEN}file = warmfs.open(url, 'w', **options); file.write('x' * {LARGE})"
    process = start_script(script, *store.arguments("f"))
    assert "never closed" in process.communicate(timeout=120)[1]
    assert process.returncode == 0
    assert_untouched(store)


@pytest.mark.parametrize("ending", ["close", "commit", "discard", "transaction"])
def test_a_finished_handle_runs_no_python_code_when_it_is_collected(stores, ending):
    """A Ctrl-C that arrived during such code would be lost."""
    store, called = stores("file"), []
    with store.fs.transaction if ending == "transaction" else contextlib.nullcontext():
        file = store.fs.open(store / "f", "wb")
        file.write(b"new")
        getattr(file, "close" if ending == "transaction" else ending)()
    gc.collect()
    reference = weakref.ref(file)
    sys.setprofile(lambda frame, event, _: event == "call" and called.append(frame.f_code))
    del file
    sys.setprofile(None)
    assert (reference(), called) == (None, [])
    assert store.files() == ({} if ending == "discard" else {"f": b"new"})


@pytest.mark.slow
def test_exit_is_quiet_after_a_clean_close(stores):
    store = stores("file")
    script = f"""{OPEN}
with warmfs.open(url, "wb", **options) as file:
    file.write(b"new")
# As importing torch does, keep warmfs's modules until their globals are cleared.
sys.kept = dict(sys.modules)
"""
    run_script(script, *store.arguments("f"))
    assert store.files() == {"f": b"new"}


def test_a_write_knows_when_it_has_interrupted_another(stores, monkeypatch):
    store, seen = stores("file"), []
    writer_class = store.fs._store.backend.writer_class

    def commit(self, real=writer_class.commit):
        seen.append(is_reentered())
        if len(seen) == 1:  # As a signal handler would.
            store.fs.pipe_file(store / "inner", b"inner")
        real(self)

    monkeypatch.setattr(writer_class, "commit", commit)
    store.fs.pipe_file(store / "outer", b"outer")
    assert (seen, store.files()) == ([False, True], {"inner": b"inner", "outer": b"outer"})


@pytest.mark.slow
def test_an_exit_handler_can_close_a_file(store):
    script = f"""import atexit; atexit.register(lambda: file.close()){OPEN}
file = warmfs.open(url, "wb", **options)
file.write(bytes({LARGE}))
"""
    run_script(script, *store.arguments("f"))
    assert store.files() == {"f": bytes(LARGE)}


@pytest.mark.slow
def test_a_kill_keeps_the_old_content(store):
    store.fill(OLD)
    script = f"""{OPEN}
with warmfs.open(url, "wb", **options) as file:
    file.write(bytes({LARGE}))
    print(flush=True)
    input()
"""
    with start_script(script, *store.arguments("f")) as process:
        assert process.stdout.readline() == "\n"
        process.kill()
    assert store.files() == OLD


@pytest.mark.slow
def test_a_forked_child_neither_publishes_nor_aborts(store):
    store.fill(OLD)
    script = f"""{OPEN}
import warnings; warnings.simplefilter("ignore", DeprecationWarning)
file = warmfs.open(url, "w", **options)
file.write("a" * {LARGE})
for ending in ("exit", "close", "write"):
    if not os.fork():
        if ending == "close":
            file.close()
        if ending == "write":
            try:
                file.write("child")
            except OSError as error:
                sys.exit("parent process" not in str(error))
            sys.exit(1)
        sys.exit()
    assert os.wait()[1] == 0, ending
print(flush=True)
input()
file.write("z")
file.close()
"""
    with start_script(script, *store.arguments("f")) as process:
        assert process.stdout.readline() == "\n", process.stderr.read()
        assert store.files() == OLD
        process.stdin.write("\n")
        finish(process)
    assert store.files() == {"f": b"a" * LARGE + b"z"}


@pytest.mark.slow
def test_a_full_disk_keeps_the_old_content(stores):
    store = stores("file")
    store.fill(OLD)
    script = f"""{OPEN}
import contextlib, resource
file = warmfs.open(url, "wb")
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
with contextlib.suppress(OSError):
    file.write(bytes(2_000_000))
try:
    file.close()
except OSError as error:
    print(error)
"""
    assert "too large" in run_script(script, *store.arguments("f"))
    assert_untouched(store)


def test_a_local_write_keeps_the_mode_and_follows_a_link(stores):
    store = stores("file")
    store.fill(OLD)
    (store.folder / "f").chmod(0o640)
    (store.folder / "link").symlink_to("f")
    store.fs.pipe_file(store / "link", b"new")
    assert (store.folder / "link").is_symlink()
    assert (store.get("f"), (store.folder / "f").stat().st_mode & 0o777) == (b"new", 0o640)


@pytest.mark.parametrize("size", [3, LARGE])
@pytest.mark.parametrize("mode", ["wb", "ab", "xb"])
def test_a_denied_write_is_no_permission_error(object_store, mode, size):
    store = object_store
    store.fill(OLD)
    store.refuse(lambda method, name: method in ("PUT", "POST"))
    path = store / ("new" if mode == "xb" else "f")
    with pytest.raises(WriteDeniedError) as raised, store.fs.open(path, mode) as file:
        file.write(bytes(size))
    assert not isinstance(raised.value, PermissionError)
    assert file.closed
    assert_untouched(store)


def test_every_denied_way_to_write_is_no_permission_error(object_store, tmp_path):
    store, fs = object_store, object_store.fs
    store.fill(OLD)
    (tmp_path / "local").write_bytes(b"new")
    store.refuse(lambda method, name: method in ("PUT", "POST", "PATCH"))
    for write in (
        lambda: fs.pipe(store / "g", b"new"),
        lambda: fs.touch(store / "g"),
        lambda: fs.put(tmp_path / "local", store / "g"),
        lambda: fs.copy(store / "f", store / "g"),
        lambda: fs.mv(store / "f", store / "g"),
        lambda: fs.setxattrs(store / "f", a="b"),
    ):
        with pytest.raises(WriteDeniedError):
            write()
    assert_untouched(store)


def test_a_denied_local_write_is_no_permission_error(tmp_path):
    script = """
    import os, sys, warmfs
    fs = warmfs.filesystem("file")
    fs.pipe_file(sys.argv[1] + "/first", b"")
    os.chmod(sys.argv[1], 0o555)
    if os.geteuid() == 0:
        os.seteuid(65534)
    for write in (fs.touch, lambda path: fs.open(path, "ab").close()):
        try:
            write(sys.argv[1] + "/f")
        except warmfs.errors.WriteDeniedError:
            print("denied")
    """
    assert run_script(script, tmp_path).split() == ["denied"] * 2


def test_a_close_after_a_failed_write_raises(stores):
    store = stores("gs")
    store.fill(OLD)
    store.refuse(lambda method, name: method in ("PUT", "POST"))
    file = through_fs(store, "wb")
    with pytest.raises(WriteDeniedError):
        for _ in range(20):
            file.write(bytes(8 * MIB))
    store.server.clear_faults()
    with pytest.raises(OSError, match="earlier write failed"):
        file.close()
    assert_untouched(store)


def test_a_dead_store_fails_the_close(stores):
    store = stores("gs")
    store.server.inject(Fault(status=503))
    file = warmfs.open(store.url("f"), "w", timeout=0.2, **store.options)
    file.write("new")
    with pytest.raises(TimeoutError):
        file.close()


def test_damage_on_the_way_publishes_nothing(stores):
    store = stores("gs")
    store.fill(OLD)
    store.server.inject(Fault(kind="upload", flip_bit=True))
    with pytest.raises((ChecksumError, TimeoutError)):
        warmfs.filesystem("gs", timeout=0.5, **store.options).pipe_file(store / "f", content(999))
    assert_untouched(store)


@pytest.mark.parametrize("mode", ["wb", "xb", "ab"])
def test_a_reply_lost_after_the_commit_is_success(object_store, mode):
    store = object_store
    before = b"" if mode == "xb" else store.fill(OLD)["f"]
    if store.scheme == "gs":
        kind = {"wb": "upload", "xb": "upload_chunk", "ab": "compose"}[mode]
        fault = store.server.inject(Fault(kind=kind, lose_reply=True, times=1))
    else:
        fault = store.server.fail("PUT", lose_reply=True)
    with through_fs(store, mode) as file:
        file.write(b"new")
    assert fault.fired if store.scheme == "gs" else not fault.times
    assert store.files() == {"f": (before if mode == "ab" else b"") + b"new"}


def test_parts_go_up_together_while_the_caller_writes(object_store):
    store, data = object_store, content(MIB) * 25
    with through_fs(store, "wb") as file:
        file.write(data)
        kinds = []
        eventually(lambda: kinds.extend(store.requests()) or kinds.count("multipart_part") >= 2)
        assert store.names() == []
    assert store.get("f") == data


def test_one_of_many_creators_wins(store):
    files = [through_fs(store, "xb") for _ in range(4)]

    def create(index):
        with contextlib.suppress(FileExistsError), files[index]:
            files[index].write(b"%d" % index)
            files[index].close()
            return b"%d" % index

    assert [won for won in in_threads(4, create) if won] == [store.get("f")]
    with pytest.raises(FileExistsError):
        through_fs(store, "x")
    assert store.unfinished() == []


def test_if_version_loses_no_update(store):
    store.put("f", b"0")

    def increment(_):
        while True:
            with contextlib.suppress(warmfs.FileChangedError):
                with through_fs(store, "rb") as file:
                    number, version = int(file.read()), file.version
                return store.fs.pipe_file(store / "f", b"%d" % (number + 1), if_version=version)

    in_threads(4, increment)
    assert store.files() == {"f": b"4"}


def test_appenders_race_and_lose_nothing(store):
    store.put("f", b"head\n")

    def append(index):
        with through_fsspec(store, "a") as file:
            file.write(f"{index}\n")

    in_threads(4, append)
    head, *lines = store.get("f").split()
    assert (head, sorted(lines), store.names()) == (b"head", [b"0", b"1", b"2", b"3"], ["f"])


def test_an_append_tells_its_place(store):
    store.fill(OLD)
    with through_fs(store, "ab") as file:
        assert (file.tell(), file.write(b"12"), file.tell()) == (3, 2, 5)


def test_the_handle_is_a_python_file(store):
    with through_fs(store, "wb") as file:
        assert (file.writable(), file.readable(), file.seekable()) == (True, False, False)
        assert file.write(memoryview(b"abcd").cast("H")) == 4
        assert file.write(memoryview(b"e-f-")[::2]) == 2
        file.writelines([b"g", bytearray(b"h")])
        for refused in (file.fileno, file.read, lambda: file.seek(0)):
            with pytest.raises(io.UnsupportedOperation):
                refused()
        for wrong in (lambda: file.write("text"), lambda: pickle.dumps(file)):
            with pytest.raises(TypeError):
                wrong()
    file.close()
    with pytest.raises(ValueError, match="closed"):
        file.write(b"late")
    assert store.files() == {"f": b"abcdefgh"}


@pytest.mark.parametrize(
    ("mode", "options", "error"),
    [
        ("r+b", {}, UnsupportedError),
        ("wq", {}, ValueError),
        ("w", {"encoding": "unheard-of"}, LookupError),
        ("wb", {"compression": "unheard-of"}, ValueError),
        ("xb", {"if_version": "1"}, ValueError),
    ],
)
def test_a_bad_open_changes_nothing(store, mode, options, error):
    store.fill(OLD)
    with pytest.raises(error):
        through_fs(store, mode, **options)
    assert_untouched(store)
