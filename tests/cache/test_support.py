"""The small parts under the caches: checksums, buffers, the pool and the pacer."""

import gc
import itertools
import threading
import zlib

import pytest

from tests.support import MIB, content, eventually
from warmfs._core.requests.limiter import MAX_LEVEL, Pacer
from warmfs._util.checksums import CRCS, crc32c
from warmfs._util.memory import build_bytes, usable_memory
from warmfs._util.pool import Pool
from warmfs.cache._arena import Arena


def test_crc32c_of_every_kind_of_buffer():
    data = b"123456789"
    for buffer in (data, bytearray(data), memoryview(data), memoryview(bytearray(data))):
        assert crc32c(buffer) == 0xE3069283


@pytest.mark.parametrize("cut", [0, 1, 4096, 9999, 10_000])
def test_crcs_combine(cut):
    data = content(10_000)
    for name, whole in (("crc32c", crc32c(data)), ("crc32", zlib.crc32(data))):
        crc = CRCS[name]
        parts = crc.extend(data[:cut], 0), crc.extend(data[cut:], 0)
        assert crc.combine(*parts, len(data) - cut) == whole


def test_built_bytes_end_where_the_filling_did():
    def fill(view):
        view[:3] = b"abc"
        return 3

    assert build_bytes(8 * MIB, fill) == b"abc"


def test_the_tightest_cgroup_limit_counts(tmp_path):
    (tmp_path / "cgroup").write_text("0::/job/task\n")
    (tmp_path / "job/task").mkdir(parents=True)
    (tmp_path / "job/task/memory.max").write_text("max\n")
    (tmp_path / "job/memory.max").write_text(f"{64 * MIB}\n")
    assert usable_memory(tmp_path, tmp_path) == 64 * MIB


def test_a_slot_is_reused_only_once_nobody_holds_it():
    arena = Arena(64 * 1024)
    first = arena.take()
    offset, second = first.offset, arena.take()
    assert second.offset != offset
    del first
    assert arena.take().offset == offset


def test_urgent_jobs_go_first():
    pool, gate, order = Pool("test", 1), threading.Event(), []
    pool.start(gate.wait, -1)
    for priority, name in ((2, "c"), (0, "a"), (1, "b"), (2, "d")):
        pool.start(lambda name=name: order.append(name), priority)
    gate.set()
    eventually(lambda: len(order) == 4)
    assert order == list("abcd")


def test_a_pool_follows_its_size():
    pool, gate, running = Pool("test", 2), threading.Event(), []
    for _ in range(8):
        pool.start(lambda: running.append(1) or gate.wait())
    eventually(lambda: len(running) == 2)
    pool.resize(5)
    eventually(lambda: len(running) == 5)
    gate.set()
    eventually(lambda: len(running) == 8)


def test_map_is_ordered_lazy_and_nestable():
    pool, taken = Pool("test", 2), itertools.count()
    results = pool.map(lambda n: sum(pool.map(abs, [n, n], 2)), taken, 3)
    assert list(itertools.islice(results, 4)) == [0, 2, 4, 6]
    assert next(taken) == 6


def test_throttling_halves_concurrency_once_per_burst_and_success_restores_it():
    pacer = Pacer()
    for _ in range(30):
        pacer.throttled(now=100.0)
    assert pacer.level == MAX_LEVEL / 2
    for second in range(101, 120):
        pacer.throttled(now=second)
    assert pacer.level == 1
    for _ in range(200):
        pacer.succeeded(0.03, 0.07, 4 * MIB)
    assert pacer.level == MAX_LEVEL


def test_a_slow_link_backs_off_to_a_few_connections():
    pacer = Pacer()
    for second in range(10):
        pacer.slow(now=second)
    assert pacer.level == 4


def test_silence_and_trickles_are_stalls_but_a_slow_store_is_not():
    pacer = Pacer()
    pacer.succeeded(0.03, 0.07, 4 * MIB)
    assert not pacer.is_stalled(elapsed=0.9, silent=0.9, received=0)
    assert pacer.is_stalled(elapsed=1.1, silent=1.1, received=0)
    assert pacer.is_stalled(elapsed=1.5, silent=0.1, received=1000)
    for _ in range(30):
        pacer.succeeded(2.0, 4.0, 4 * MIB)
    assert not pacer.is_stalled(elapsed=3, silent=3, received=0)


def test_hedges_are_a_bounded_share_of_requests():
    pacer, hedges = Pacer(), 0
    for _ in range(800):
        pacer.started()
        hedges += pacer.take_hedge()
    assert hedges == 4 + 800 // 8


def test_a_failed_fill_is_collected_quietly(monkeypatch):
    complaints = []
    monkeypatch.setattr("sys.unraisablehook", complaints.append)

    def fill(view):
        cycle = [view[1:]]
        try:
            raise OSError("failed")
        except OSError as error:
            cycle.append(error)
            raise

    with pytest.raises(OSError, match="failed"):
        build_bytes(100, fill)
    gc.collect()
    assert [each for each in complaints if each.exc_type is BufferError] == []
