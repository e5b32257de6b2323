"""Promises 1, 2, 6 and 7: one version, bounded staleness, honest errors, and no open doors."""

import logging
import math
import os
import pickle
import traceback
from types import SimpleNamespace

import pytest

import warmfs
from tests.support import MIB, content, run_script
from warmfs._core.runtime import runtime
from warmfs.errors import FileChangedError
from warmfs.plugins import Backend, FileStat, Page, Plugin, PluginMetadata
from warmfs.testing import Fault


@pytest.fixture
def clock():
    """Seconds added to the stat cache's clock."""

    class Clock:
        ahead = 0

    caches = runtime.caches
    for cache in (caches.stats, caches.listings):
        cache._clock = lambda real=cache._clock: real() + Clock.ahead
    return Clock


@pytest.mark.parametrize("change", ["overwrite", "delete"])
def test_a_handle_never_mixes_versions(server, fs, change):
    server.put("bucket", "a", old := content(8 * MIB))
    file = fs.open("bucket/a")
    assert file.read(100) == old[:100]
    new = content(8 * MIB, 1)
    server.put("bucket", "a", new) if change == "overwrite" else server.delete("bucket", "a")
    assert file.read(100) == old[100:200]
    for _ in range(2):
        with pytest.raises(FileChangedError, match="bucket/a"):
            file.read()
    server.put("bucket", "a", new)
    assert fs.open("bucket/a").read() == new


@pytest.mark.parametrize(("before", "after"), [(3, 10), (0, 10), (2 * MIB, 3 * MIB), (2 * MIB, 5)])
def test_a_stale_listing_does_not_cut_a_cold_read_short(server, fs, before, after):
    server.put("bucket", "a", content(before))
    assert fs.ls("bucket", detail=True)[0]["size"] == before
    server.put("bucket", "a", new := content(after, 1))
    assert fs.open("bucket/a").read() == new


def test_a_size_that_was_seen_binds_the_handle(server, fs):
    server.put("bucket", "a", content(2 * MIB))
    fs.ls("bucket")
    server.put("bucket", "a", content(3 * MIB, 1))
    file = fs.open("bucket/a")
    file.seek(-8, os.SEEK_END)
    with pytest.raises(FileChangedError):
        file.read()


def test_a_whole_read_that_meets_an_overwrite_starts_again(server, fs):
    server.put("bucket", "a", content(8 * MIB))
    new = content(9 * MIB, 1)
    overwrite = lambda _: server.put("bucket", "a", new)  # noqa: E731
    server.inject(Fault(kind="download", skip=2, times=1, before=overwrite))
    assert fs.cat_file("bucket/a") == new


def test_others_writes_show_within_the_stat_age(server, fs, clock):
    server.put("bucket", "a", b"old")
    assert fs.cat_file("bucket/a") == b"old"
    server.put("bucket", "a", b"newer")
    clock.ahead = 5.001
    assert (fs.size("bucket/a"), fs.cat_file("bucket/a")) == (5, b"newer")
    assert warmfs.stats().cached_bytes == 5  # The old version's blocks are gone.


def test_writing_beside_a_file_makes_the_next_open_ask_again(server, fs):
    for name in ("save/rank1", "other/a"):
        server.put("bucket", name, b"old")
        fs.cat_file(f"bucket/{name}")
        server.put("bucket", name, b"new")
    fs.pipe_file("bucket/save/rank0", b"new")
    assert (fs.cat_file("bucket/save/rank1"), fs.cat_file("bucket/other/a")) == (b"new", b"old")


def test_an_empty_file_has_one_version_however_it_was_met(server, fs):
    generation = server.put("bucket", "a", b"")
    file, key = fs.open("bucket/a"), fs.ukey("bucket/a")
    assert file.version == fs.version("bucket/a") == str(generation)
    assert fs.ukey("bucket/a") == key


def test_revalidating_keeps_the_blocks(server, fs, clock):
    server.put("bucket", "a", data := content(3 * MIB))
    fs.cat_file("bucket/a")
    server.clear_log()
    clock.ahead = 6
    assert fs.open("bucket/a").read() == data
    assert [request.kind for request in server.requests] == ["stat"]


def test_immutable_files_are_never_asked_about_again(server, gcs_options, clock):
    fs = warmfs.filesystem("gs", cache_timeout=math.inf, **gcs_options)
    server.put("bucket", "a", b"data")
    fs.ls("bucket"), fs.cat_file("bucket/a")
    server.clear_log()
    clock.ahead = 10**9
    assert (fs.ls("bucket"), fs.cat_file("bucket/a")) == (["bucket/a"], b"data")
    assert server.requests == []


def test_a_listing_feeds_the_stat_cache(server, fs):
    for name in "abc":
        server.put("bucket", name, b"xy")
    fs.ls("bucket")
    assert [fs.info(f"bucket/{name}")["size"] for name in "abc"] == [2, 2, 2]
    assert len(server.requests) == 1


def test_old_blocks_are_fetched_again_with_max_staleness(server, fs):
    warmfs.configure(max_staleness=100)
    loader = runtime.caches.blocks.loader
    server.put("bucket", "a", data := content(MIB))
    assert fs.cat_file("bucket/a") == fs.cat_file("bucket/a") == data
    loader.clock = lambda real=loader.clock: real() + 101
    assert fs.cat_file("bucket/a") == data
    assert server.bytes_sent == 2 * MIB


@pytest.mark.slow
def test_a_local_rewrite_of_the_same_size_is_never_missed(tmp_path):
    path = tmp_path / "a"
    for turn in range(50):
        path.write_bytes(data := b"%04d" % turn)
        assert warmfs.open(path).read() == data


def test_an_unreadable_local_file_fails_at_open_even_if_cached(tmp_path):
    (tmp_path / "a").write_bytes(b"data")
    source = """
        import os, sys, warmfs
        os.chdir(sys.argv[1])
        fs = warmfs.filesystem("file")
        assert fs.cat_file("/proc/self/cwd/a") == b"data"
        os.chmod(".", 0o755), os.chmod("a", 0)
        os.geteuid() or os.seteuid(65534)
        try:
            fs.open("/proc/self/cwd/a")
        except PermissionError:
            print("refused")
    """
    assert run_script(source, tmp_path) == "refused\n"


def test_a_local_handle_notices_a_rewrite(tmp_path):
    (tmp_path / "a").write_bytes(content(4 * MIB))
    file = warmfs.open(tmp_path / "a")
    file.read(100)
    with open(tmp_path / "a", "r+b") as other:
        other.write(content(4 * MIB, 1))
    with pytest.raises(FileChangedError):
        file.read()


@pytest.mark.slow
@pytest.mark.parametrize(("status", "error"), [(403, PermissionError), (500, TimeoutError)])
def test_an_error_is_not_absence_and_is_not_cached(server, gcs_options, status, error):
    fs = warmfs.filesystem("gs", timeout=0.15, **gcs_options)
    server.put("bucket", "a", b"x")
    server.inject(Fault(status=status))
    calls = (fs.exists, fs.isfile, fs.isdir, fs.info, fs.open, fs.cat_file, fs.ls, fs.find, fs.glob)
    for call in calls:
        with pytest.raises(error):
            call("bucket/a")
    server.clear_faults()
    assert fs.cat_file("bucket/a") == b"x"


def test_reading_needs_only_the_right_to_get(server, tmp_path):
    server.put("bucket", "d/a", data := content(3 * MIB))
    server.grant("reader", "bucket", "get")
    fs = warmfs.filesystem("gs", token="reader", endpoint_url=server.url)
    assert (fs.exists("bucket/d/a"), fs.size("bucket/d/a")) == (True, len(data))
    assert fs.open("bucket/d/a").read() == fs.cat("bucket/d/a") == data
    fs.get("bucket/d/a", tmp_path / "a")
    assert (tmp_path / "a").read_bytes() == data


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("size", [10, 3 * MIB])
def test_cached_bytes_go_only_to_credentials_that_may_read_them(server, tmp_path, shared, size):
    warmfs.configure(shared=shared, shared_dir=tmp_path / "shared")
    server.put("bucket", "a", data := content(size))
    server.grant("alice", "bucket", "get", "list")
    server.grant("bob", "bucket", "list")
    alice, bob, nobody = (
        warmfs.filesystem("gs", token=token, endpoint_url=server.url)
        for token in ("alice", "bob", "anon")
    )
    assert alice.cat_file("bucket/a") == data
    assert bob.ls("bucket") == ["bucket/a"]  # He now knows its version.
    for fs in (bob, nobody):
        for read in (fs.cat_file, lambda path, fs=fs: fs.open(path).read(5)):
            with pytest.raises(PermissionError):
                read("bucket/a")
    reopen, (_, *state) = alice.open("bucket/a").__reduce__()
    with pytest.raises(PermissionError):
        pickle.loads(pickle.dumps(reopen(bob, *state))).read()


def test_endpoints_share_nothing(server, fs):
    with type(server)() as other:
        server.put("bucket", "a", b"first")
        other.put("bucket", "a", b"other")
        assert fs.cat_file("bucket/a") == b"first"
        assert warmfs.open("gs://bucket/a", token="anon", endpoint_url=other.url).read() == b"other"


def test_no_secret_shows_in_a_log_error_repr_or_cache_file(server, tmp_path, caplog):
    secret = "s3cr3t" * 4
    warmfs.configure(shared=True, shared_dir=tmp_path / "shared")
    server.put("bucket", "a", b"data")
    server.grant(secret, "bucket", "get")
    server.inject(Fault(status=503, times=1))
    fs = warmfs.filesystem("gs", token=secret, endpoint_url=server.url)
    with caplog.at_level(logging.DEBUG), fs.open("bucket/a") as file:
        file.read()
        with pytest.raises(PermissionError) as denied:
            fs.ls("bucket")
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    shown = [caplog.text, repr(fs), repr(file), fs.to_json(include_password=False)]
    shown += [*traceback.format_exception(denied.value), *(f"{p}{p.read_bytes()}" for p in files)]
    assert len(files) >= 3
    assert secret not in "".join(shown)


@pytest.mark.parametrize("cache", [True, False])
@pytest.mark.parametrize("size", [8 * MIB, 100_000])
def test_a_backend_that_ignores_the_pinned_version_cannot_splice_two(cache, size):
    current = SimpleNamespace(data=b"A" * size, version="1")

    class Careless(Backend):
        def stat(self, path, revision=None):
            return FileStat(path, len(current.data), current.version)

        def list(self, request):
            return Page([])

        def read(self, request, sink):
            sink.begin(self.stat(request.path))
            sink.write(current.data[request.start : request.stop])

    scheme = f"careless{size}{cache}".lower()
    warmfs.plugins.register(Plugin(PluginMetadata(scheme, "1"), {scheme: Careless}))
    file = warmfs.open(f"{scheme}://f", cache=cache)
    assert file.pread(0, 4) == b"AAAA"
    current.data, current.version = b"B" * size, "2"
    warmfs.clear_cache()
    with pytest.raises(warmfs.FileChangedError):
        file.pread(size // 2, 4)
    assert warmfs.open(f"{scheme}://f", cache=cache).pread(size // 2, 4) == b"BBBB"
