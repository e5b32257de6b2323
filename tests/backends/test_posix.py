"""Reading and listing local files."""

import mmap
import os
import sys
import time
from types import SimpleNamespace

import pytest

from warmfs.errors import FileChangedError, UnsupportedError
from warmfs.filesystems.posix._backend import PosixBackend
from warmfs.filesystems.posix._reader import Reader
from warmfs.filesystems.posix._versions import FINE_TICK_NS, Ticks
from warmfs.plugins import ListRequest, ReadRequest, WriteRequest
from warmfs.plugins._registry import registry

SECOND = 10**9
MIB = 2**20
linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")


class Collector:
    wanted = True

    def __init__(self, after_write=lambda: None):
        self.data = b""
        self.after_write = after_write

    def begin(self, stat):
        self.stat = stat

    def write(self, data):
        self.data += data
        self.after_write()


def read(backend, path, version=None, start=0, stop=2**40):
    sink = Collector()
    backend.read(ReadRequest(str(path), start, stop, version), sink)
    return sink.data


@pytest.fixture
def backend():
    return PosixBackend()


@pytest.fixture
def file(tmp_path):
    (tmp_path / "f").write_bytes(b"0123456789")
    return tmp_path / "f"


class Mount:
    """Makes every file's timestamps those of a slow clock, which only `sleep` advances."""

    def __init__(self, monkeypatch, changed, ahead=0):
        self.now = changed - ahead
        self.changed = changed
        self.while_asleep = lambda: None
        self.slept = 0
        for name in ("stat", "lstat", "fstat"):
            monkeypatch.setattr(os, name, self.stamped(getattr(os, name)))
        self.backend = PosixBackend()
        self.backend._reader = Reader(Ticks(lambda: self.now, lambda: self.now, self.sleep))

    def stamped(self, real):
        def call(*args, **kwargs):
            status = real(*args, **kwargs)
            fields = {name: getattr(status, name) for name in dir(status) if name[:3] == "st_"}
            times = dict.fromkeys(["st_mtime_ns", "st_ctime_ns"], self.changed)
            return SimpleNamespace(**fields | times | {"st_mtime": 0, "st_ctime": 0})

        return call

    def sleep(self, seconds):
        self.while_asleep()
        self.now += round(seconds * SECOND)
        self.slept += round(seconds * SECOND)


def test_the_plugin_keeps_every_capability():
    assert registry.lookup("file").capabilities == PosixBackend.capabilities


def test_normalize(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", "/home/me")
    expected = {
        "": f"{tmp_path}",
        "./a/": f"{tmp_path}/a",
        "~/a": "/home/me/a",
        "./~": f"{tmp_path}/~",
        "//": "/",
        "/a//./.b/": "/a/.b",
        "/link/../b": "/link/../b",
    }
    assert {path: PosixBackend.normalize(path) for path in expected} == expected


def test_unknown_options_are_refused():
    with pytest.raises(ValueError, match="'token'"):
        PosixBackend(token="secret")


@pytest.mark.parametrize(("start", "stop"), [(0, 10), (3, 5), (8, 99), (10, 11), (50, 60)])
def test_ranges(backend, file, start, stop):
    version = backend.stat(str(file)).version
    assert read(backend, file, version, start, stop) == b"0123456789"[start:stop]


@pytest.mark.parametrize(
    ("name", "error"),
    [("no", FileNotFoundError), ("f/x", NotADirectoryError), ("", IsADirectoryError)],
)
def test_kinds_of_path(backend, file, name, error):
    with pytest.raises(error):
        read(backend, file.parent / name)


@pytest.mark.parametrize(
    "change", [lambda f: f.write_bytes(b"9876543210"), os.unlink, lambda f: f.chmod(0o600)]
)
def test_a_change_ends_the_version_even_with_mtime_restored(backend, file, change):
    before = file.stat()
    version = backend.stat(str(file)).version
    read(backend, file, version)
    change(file)
    if file.exists():
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(FileChangedError):
        read(backend, file, version)


def test_a_rewrite_during_a_read_delivers_no_new_byte(backend, file):
    file.write_bytes(b"a" * 2 * MIB)
    sink = Collector(lambda: file.write_bytes(b"b" * 2 * MIB))
    with pytest.raises(FileChangedError):
        backend.read(ReadRequest(str(file), 0, 2 * MIB), sink)
    assert set(sink.data) == set(b"a")


@pytest.mark.parametrize(
    ("changed", "ahead", "size", "tick"),
    [
        (1001 * SECOND + 5, 0, 10, FINE_TICK_NS),
        (1001 * SECOND + 5, 3600 * SECOND, 10, FINE_TICK_NS),
        (1001 * SECOND, 0, 2 * MIB, SECOND + FINE_TICK_NS),
        (1002 * SECOND, 600 * SECOND, 2 * MIB, 2 * SECOND + FINE_TICK_NS),
    ],
)
def test_bytes_are_read_only_once_the_tick_is_over(monkeypatch, file, changed, ahead, size, tick):
    file.write_bytes(b"a" * size)
    mount = Mount(monkeypatch, changed, ahead)
    mount.while_asleep = lambda: file.write_bytes(b"b" * size)
    found = mount.backend.stat(str(file))
    assert mount.backend.list(ListRequest(str(file.parent))).entries[0].size == size
    assert mount.slept == 0
    assert read(mount.backend, file, found.version, 0, 2) == b"bb"
    assert read(mount.backend, file, found.version, 2, 4) == b"bb"
    assert mount.slept == tick
    assert mount.backend.stat(str(file)) == found


def test_a_small_file_on_a_coarse_clock_is_told_apart_by_content(monkeypatch, file):
    mount = Mount(monkeypatch, 1002 * SECOND)
    old = mount.backend.stat(str(file))
    assert read(mount.backend, file, old.version, 0, 2) == b"01"
    file.write_bytes(b"abcdefghij")
    with pytest.raises(FileChangedError):
        read(mount.backend, file, old.version, 2, 4)
    with pytest.raises(FileChangedError):
        mount.backend.open_writer(WriteRequest(str(file), if_version=old.version)).commit()

    new = mount.backend.stat(str(file))
    mount.now += 9 * SECOND
    assert mount.backend.stat(str(file)).details == new.details
    assert (read(mount.backend, file, new.version), mount.slept) == (b"abcdefghij", 0)
    mount.backend.open_writer(WriteRequest(str(file), if_version=new.version)).commit()
    assert file.read_bytes() == b""


def test_a_file_that_changes_during_every_wait_is_read_at_the_second_try(monkeypatch, file):
    mount = Mount(monkeypatch, 1001 * SECOND + 5)
    mount.while_asleep = lambda: setattr(mount, "changed", mount.now + FINE_TICK_NS)
    with pytest.raises(FileChangedError):
        read(mount.backend, file, mount.backend.stat(str(file)).version)
    assert read(mount.backend, file, mount.backend.stat(str(file)).version) == b"0123456789"


def test_an_old_file_with_an_mtime_in_the_future_costs_no_wait():
    status = SimpleNamespace(st_ctime_ns=time.time_ns() - 9 * SECOND, st_mtime_ns=2**62)
    assert Ticks().remaining_ns(status) == 0


def test_details_have_the_keys_of_fsspec(backend, file):
    from fsspec.implementations.local import LocalFileSystem

    (link := file.with_name("link")).symlink_to("f")
    for path in map(str, (file, link)):
        found = backend.stat(path)
        ours = {"name": path, "size": found.size, "type": "file", **found.details}
        assert ours == LocalFileSystem().info(path) | {"etag": found.version}


def test_links_that_lead_nowhere_are_listed(backend, tmp_path):
    for name, destination in {"dangling": "nothing", "loop": "loop", "up": "."}.items():
        (tmp_path / name).symlink_to(destination)
    entries = backend.list(ListRequest(str(tmp_path))).entries
    assert {(os.path.basename(e.path), e.is_link, e.is_dir) for e in entries} == {
        ("dangling", True, False),
        ("loop", True, False),
        ("up", True, True),
    }


def test_listing_by_prefix_and_page(backend, tmp_path):
    for name in ("a1", "a2", "a\udcff", "b"):
        (tmp_path / name).touch()
    first = backend.list(ListRequest(str(tmp_path), "a", limit=2))
    rest = backend.list(ListRequest(str(tmp_path), "a", token=first.next_token))
    assert [e.path[-2:] for e in [*first.entries, *rest.entries]] == ["a1", "a2", "a\udcff"]
    assert rest.next_token is None
    with pytest.raises(NotADirectoryError):
        backend.list(ListRequest(str(tmp_path / "b")))


def test_a_pipe_neither_hangs_nor_passes_for_empty(backend, tmp_path):
    os.mkfifo(path := str(tmp_path / "pipe"))
    found = backend.stat(path)
    assert found.size > 0
    with pytest.raises(UnsupportedError, match="pipe"):
        read(backend, path, found.version)
    with pytest.raises(UnsupportedError, match="pipe"):
        backend.open_writer(WriteRequest(path))


@linux
def test_a_proc_file_gets_its_true_size(backend):
    with open(path := "/proc/self/cmdline", "rb") as file:
        expected = file.read()
    found = backend.stat(path)
    assert (found.size, read(backend, path, found.version)) == (len(expected), expected)
    with pytest.raises(UnsupportedError):
        backend.map_region(path)


def test_a_region_outlives_a_replacement(backend, file):
    with backend.map_region(str(file)) as region:
        backend.open_writer(WriteRequest(str(file))).commit()
        assert (bytes(region), region.readonly) == (b"0123456789", True)
    assert bytes(backend.map_region(str(file))) == b""


@pytest.mark.parametrize("listed", [False, True])
def test_a_size_never_counts_half_of_an_append(backend, tmp_path, monkeypatch, listed):
    path, seek = tmp_path / "log", os.lseek
    path.write_bytes(bytes(mmap.PAGESIZE))

    def wait_for_the_write(*arguments):
        os.truncate(path, mmap.PAGESIZE + 904)
        return seek(*arguments)

    monkeypatch.setattr(os, "lseek", wait_for_the_write)
    if listed:
        [found] = backend.list(ListRequest(str(tmp_path))).entries
    else:
        found = backend.stat(str(path))
    assert found.size == mmap.PAGESIZE + 904
