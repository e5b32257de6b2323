"""The shared tier, with real processes."""

import os
import random
import shutil
import signal
import stat
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import pytest

import warmfs
from tests.cache.sources import fetch_through
from tests.support import KIB, MIB, content, eventually, finish, run_script, start_script
from warmfs._core.read.opening import open_version
from warmfs._util.checksums import crc32c
from warmfs.cache._shared.folder import LAYOUT
from warmfs.cache._shared.locks import Holder, Locks
from warmfs.cache._shared.quota import SHARDS
from warmfs.errors import UnsupportedError
from warmfs.testing import Fault

DATA = content(12 * MIB)
READER = """
    import sys, warmfs
    from warmfs._util.checksums import crc32c
    fs = warmfs.filesystem("gs", token="anon", endpoint_url=sys.argv[1])
    print("ready", flush=True)
    for name in sys.stdin.readline().split():
        with fs.open(f"bucket/{name}") as file:
            print(crc32c(b"".join(iter(lambda: file.read(1 << 20), b""))), flush=True)
"""


@pytest.fixture(params=["memory", "disk"])
def folder(request, tmp_path, server):
    server.put("bucket", "a", DATA)
    if request.param == "memory" and not os.path.isdir("/dev/shm"):
        pytest.skip("no /dev/shm")
    with tempfile.TemporaryDirectory(
        dir="/dev/shm" if request.param == "memory" else tmp_path
    ) as top:
        warmfs.configure(shared=True, shared_dir=f"{top}/cache")
        yield Path(top, "cache")


def readers(server, count, *names):
    """Processes that start reading together. Only `configure` has told them to share."""
    processes = [start_script(READER, server.url) for _ in range(count)]
    for process in processes:
        assert process.stdout.readline() == "ready\n"
    for process in processes:
        print(*names, file=process.stdin, flush=True)
    return processes


def crcs(process):
    return [int(line) for line in finish(process).split()]


def blocks_in(folder):
    return sorted(
        path for path in folder.glob(f"{LAYOUT}/*/*/*") if path.stat().st_size > 100 * KIB
    )


def store_whole(fs):
    """With one request, which brings whole runs."""
    version = open_version(fs._store, "bucket/a", None)
    fetch_through(fs._store.blocks.shared, version, 0, version.size)


def bytes_in(folder):
    return sum(path.stat().st_blocks * 512 for path in folder.rglob("*") if path.is_file())


@pytest.mark.slow
def test_processes_download_each_byte_once(server, folder):
    small = {f"s{index}": content(50_000, index) for index in range(20)}
    for name, data in small.items():
        server.put("bucket", name, data)
    server.inject(Fault(kind="download", hang=0.02))
    for process in readers(server, 4, "a", *small):
        assert crcs(process) == [crc32c(data) for data in (DATA, *small.values())]
    assert server.bytes_sent == len(DATA) + 20 * 50_000


def test_blocks_outlive_their_process_and_are_not_copied(server, fs, folder):
    crcs(*readers(server, 1, "a"))
    server.clear_log()
    assert fs.cat_file("bucket/a") == DATA
    assert fs.cat_file("bucket/a", 300_000, 300_010) == DATA[300_000:300_010]
    assert (server.bytes_sent, warmfs.stats().cached_bytes) == (0, 0)


@pytest.mark.parametrize("bounds", [(10**18, None), (2**70, 2**71), (5, 5), (256 * KIB, 0)])
def test_a_cold_read_of_nothing_gives_nothing(fs, folder, bounds):
    warmfs.configure(block_size="4KiB")
    assert fs.cat_file("bucket/a", *bounds) == b""


@pytest.mark.slow
def test_immutable_files_cost_a_new_process_no_request(server, folder):
    source = """
        import math, sys, warmfs
        fs = warmfs.filesystem("gs", token="anon", endpoint_url=sys.argv[1], cache_timeout=math.inf)
        print(fs.info("bucket/a"), len(fs.open("bucket/a").read()))
    """
    first = run_script(source, server.url)
    server.clear_log()
    assert (run_script(source, server.url, WARMFS_STAT_MAX_AGE=0), server.requests) == (first, [])


@pytest.mark.slow
def test_versions_stay_apart_and_own_writes_show_in_other_processes(server, fs, folder):
    warmfs.configure(stat_max_age=3600)
    assert fs.cat_file("bucket/a") == DATA
    fs.pipe_file("bucket/a", new := content(len(DATA), 1))
    assert crcs(*readers(server, 1, "a")) == [crc32c(new)]
    assert fs.cat_file("bucket/a") == new


def test_a_shared_stat_is_no_younger_than_its_request(server, fs, folder, monkeypatch):
    fs.cat_file("bucket/a")
    warmfs.clear_cache()
    server.put("bucket", "a", b"new")
    monkeypatch.setattr(time, "time", lambda real=time.time: real() + 5)
    assert fs.cat_file("bucket/a") == b"new"


@pytest.mark.slow
def test_max_bytes_bounds_the_machine(server, folder):
    warmfs.configure(max_bytes="8MiB")
    server.put("bucket", "b", other := content(12 * MIB, 1))
    for process in readers(server, 3, "a", "b", "a"):
        assert crcs(process) == [crc32c(DATA), crc32c(other), crc32c(DATA)]
    assert 5 * MIB < bytes_in(folder) <= 8 * MIB


def test_size_and_clear(server, fs, folder):
    fs.cat_file("bucket/a")
    path, size = warmfs.shared_usage()
    assert (path, len(DATA) <= size <= 1.03 * len(DATA)) == (str(folder), True)
    warmfs.clear_cache(shared=True)
    assert (warmfs.shared_usage()[1], blocks_in(folder)) == (0, [])
    assert (fs.cat_file("bucket/a"), server.bytes_sent) == (DATA, 2 * len(DATA))


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize(("max_bytes", "unit"), [(32 * MIB, 256 * KIB), (256 * MIB, 2 * MIB)])
def test_damaged_blocks_are_fetched_again(server, fs, folder, whole, max_bytes, unit):
    warmfs.configure(max_bytes=max_bytes)
    store_whole(fs)
    assert len(blocks_in(folder)) == len(DATA) // unit
    flipped, cut, emptied, zeroed, swapped, other, *_ = blocks_in(folder)
    with flipped.open("r+b") as file:
        # In each block, since the intact ones of a run may be read before the damage is met.
        for at in range(0, unit, 256 * KIB):
            os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, at)[0] ^ 1]), at)
    os.truncate(cut, 1000)
    os.truncate(emptied, 0)
    zeroed.write_bytes(bytes(zeroed.stat().st_size))
    swapped.write_bytes(other.read_bytes())
    warmfs.clear_cache()
    server.clear_log()
    step = len(DATA) if whole else 100_000
    parts = (fs.cat_file("bucket/a", at, at + step) for at in range(0, len(DATA), step))
    assert b"".join(parts) == DATA
    assert (server.bytes_sent, warmfs.stats().checksum_failures) == (5 * unit, 0)


def test_a_damaged_usage_file_heals(server, fs, folder):
    fs.cat_file("bucket/a", 0, MIB)
    (folder / LAYOUT / "usage").write_bytes(content(8192))
    # Until the first pass has recounted every shard, it evicts some blocks for no reason.
    for _ in range(3):
        warmfs.clear_cache()
        server.clear_log()
        assert fs.cat_file("bucket/a") == DATA
    assert server.bytes_sent == 0


@pytest.mark.slow
@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP])
def test_an_owner_that_dies_or_stops_mid_fetch_blocks_nobody(server, fs, folder, blow):
    fault = server.inject(Fault(kind="download", skip=1, hang=threading.Event()))
    (victim,) = readers(server, 1, "a")
    try:
        eventually(lambda: fault.fired >= 2)
        victim.send_signal(blow)
        server.clear_faults()
        assert fs.cat_file("bucket/a") == DATA
    finally:
        victim.kill()
        victim.communicate()


@pytest.mark.slow
@pytest.mark.parametrize("block_size", ["32KiB", "4KiB"], ids=["blocks", "runs"])
def test_kills_at_any_moment_leave_nothing_to_clean(server, fs, folder, block_size):
    warmfs.configure(max_bytes="4MiB", block_size=block_size)
    rng = random.Random(0)
    for _ in range(2):
        for victim in readers(server, 3, *"a" * 100):
            time.sleep(rng.uniform(0.05, 0.2))
            victim.kill()
            out, err = victim.communicate()
            assert ({*out.split()} <= {str(crc32c(DATA))}, err) == (True, "")
    assert bytes_in(folder) <= 4 * MIB + 96 * KIB
    server.put("bucket", "b", data := content(2 * MIB, 1))
    for _ in range(5):
        warmfs.clear_cache()
        server.clear_log()
        assert fs.cat_file("bucket/b") == data
    assert server.bytes_sent == 0


@pytest.mark.slow
def test_a_process_stopped_inside_the_usage_file_costs_only_caching(server, fs, folder):
    holder = start_script(
        """
        import sys
        from warmfs.cache._shared.folder import Folder
        folder = Folder(sys.argv[1])
        folder.locks.hold(0, int(sys.argv[2]), lambda _: (print("held", flush=True), input()))
        """,
        folder,
        SHARDS,
    )
    assert holder.stdout.readline() == "held\n"
    assert fs.cat_file("bucket/a", 0, MIB) == DATA[:MIB]
    assert blocks_in(folder) == []
    holder.stdin.write("\n")
    finish(holder)


@pytest.mark.slow
def test_clear_outwaits_a_shard_that_caching_would_pass_over(fs, folder, monkeypatch):
    fs.cat_file("bucket/a")
    claim, busy = Locks._acquire, set(range(0, SHARDS, 8))

    def stuck_once(self, wanted):
        shard = wanted.first
        return (
            busy.remove(shard) or Holder(shard, shard + 1, 0)
            if shard in busy
            else claim(self, wanted)
        )

    monkeypatch.setattr(Locks, "_acquire", stuck_once)
    monkeypatch.setattr(Holder, "stuck", True)
    warmfs.clear_cache(shared=True)
    assert (busy, blocks_in(folder)) == (set(), [])


def test_deleting_the_folder_mid_run_is_survived(server, fs, folder):
    with fs.open("bucket/a") as file:
        parts = []
        while part := file.read(MIB):
            parts.append(part)
            shutil.rmtree(folder, ignore_errors=True)
    assert b"".join(parts) == DATA
    for _ in range(2):
        warmfs.clear_cache()
        server.clear_log()
        assert fs.cat_file("bucket/a") == DATA
    assert server.bytes_sent == 0


@pytest.mark.slow
@pytest.mark.parametrize("taken", [0, 16])
def test_a_small_or_full_volume_means_less_caching_and_one_warning(server, tmp_path, taken):
    mount = f"mount -t tmpfs -o size=16m tmpfs {tmp_path}"
    private = ["unshare", "--mount", "--map-root-user", "sh", "-c"]
    if (
        not shutil.which("unshare")
        or subprocess.run([*private, mount], capture_output=True).returncode
    ):
        pytest.skip("cannot mount a small volume here")
    server.put("bucket", "a", DATA)
    source = f"""
import os, warmfs
from warmfs._util.checksums import crc32c
with open("{tmp_path}/other", "wb") as other:
    other.write(bytes({taken} << 20))
warmfs.configure(shared=True, shared_dir="{tmp_path}/cache")
for _ in range(2):
    warmfs.clear_cache()
    print(crc32c(warmfs.open("gs://bucket/a", token="anon", endpoint_url="{server.url}").read()))
volume = os.statvfs("{tmp_path}")
print(volume.f_bavail * volume.f_frsize >> 20, warmfs.shared_usage()[1] >> 20)
"""
    result = subprocess.run(
        [*private, f'{mount} && exec "$0" -', sys.executable],
        input=source,
        capture_output=True,
        text=True,
    )
    first, second, free, cached = map(int, result.stdout.split())
    assert first == second == crc32c(DATA)
    assert result.stderr.count("RuntimeWarning") == 1
    assert (free, cached) == (0, 0) if taken else free >= 7 and cached >= 6


def test_the_folder_is_private(fs, folder):
    fs.cat_file("bucket/a")
    for path in (folder, *folder.rglob("*")):
        assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600)


@pytest.mark.parametrize("where", ["cache", f"cache/{LAYOUT}"])
def test_a_planted_symlink_is_refused(tmp_path, where):
    (tmp_path / "elsewhere").mkdir(0o700)
    (tmp_path / where).parent.mkdir(exist_ok=True)
    (tmp_path / where).symlink_to(tmp_path / "elsewhere")
    with pytest.raises(PermissionError, match="symbolic link"):
        warmfs.configure(shared=True, shared_dir=tmp_path / "cache")
    assert (list((tmp_path / "elsewhere").iterdir()), warmfs.configure().shared) == ([], False)


def test_a_folder_of_another_user_or_open_to_others_is_refused(tmp_path, monkeypatch):
    (tmp_path / LAYOUT).mkdir()
    (tmp_path / LAYOUT).chmod(0o777)
    with pytest.raises(PermissionError, match="open to other users"):
        warmfs.configure(shared=True, shared_dir=tmp_path)
    monkeypatch.setattr(os, "geteuid", lambda real=os.geteuid: real() + 1)
    with pytest.raises(PermissionError, match="another user"):
        warmfs.configure(shared=True, shared_dir=tmp_path)


@pytest.mark.slow
def test_another_layouts_files_are_neither_read_nor_touched(server, fs, folder):
    fs.cat_file("bucket/a")
    (folder / LAYOUT).rename(folder / "v0")
    before = sorted(folder.glob("v0/*/*/*"))
    server.clear_log()
    assert crcs(*readers(server, 1, "a")) == [crc32c(DATA)]
    assert (server.bytes_sent, sorted(folder.glob("v0/*/*/*"))) == (len(DATA), before)


def test_a_platform_without_the_means_says_so_and_the_rest_works(server, fs, tmp_path, monkeypatch):
    monkeypatch.setattr(os.path, "isdir", lambda path: False)
    with pytest.raises(UnsupportedError, match="/dev/shm.*shared_dir"):
        warmfs.configure(shared=True)
    monkeypatch.setitem(sys.modules, "fcntl", None)
    with pytest.raises(UnsupportedError, match="file locks"):
        warmfs.configure(shared=True, shared_dir=tmp_path)
    monkeypatch.undo()
    server.put("bucket", "a", b"fine")
    assert fs.cat_file("bucket/a") == b"fine"


@pytest.mark.slow
def test_a_file_opened_from_a_listing_is_found_by_others(server, fs, folder):
    fs.ls("bucket")
    assert fs.cat_file("bucket/a") == DATA
    server.clear_log()
    assert crcs(readers(server, 1, "a")[0]) == [crc32c(DATA)]
    assert server.bytes_sent == 0
