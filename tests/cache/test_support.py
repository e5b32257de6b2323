"""The small parts under the caches: checksums, memory limits and the pool."""

import itertools
import threading
import zlib
from concurrent.futures import CancelledError

import pytest

from tests.support import MIB, content, eventually
from warmfs._util.checksums import CRCS, crc32c
from warmfs._util.memory import usable_memory
from warmfs._util.pool import Pool
from warmfs._util.reentry import entry_point, is_reentered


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


def test_the_tightest_cgroup_limit_counts(tmp_path):
    (tmp_path / "cgroup").write_text("0::/job/task\n")
    (tmp_path / "job/task").mkdir(parents=True)
    (tmp_path / "job/task/memory.max").write_text("max\n")
    (tmp_path / "job/memory.max").write_text(f"{64 * MIB}\n")
    assert usable_memory(tmp_path, tmp_path) == 64 * MIB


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


def test_a_task_is_cancelled_only_before_it_starts():
    pool, gate = Pool("test", 1), threading.Event()
    running = pool.submit(lambda: gate.wait() and "done")
    eventually(lambda: not pool.backlog)
    waiting = pool.submit(lambda: 1 / 0)
    assert waiting.cancel()
    eventually(lambda: not running._job)
    assert not running.cancel()
    gate.set()
    assert running.result() == "done"
    with pytest.raises(CancelledError):
        waiting.result()


def test_a_job_from_a_reentered_call_does_not_wait_for_a_full_pool():
    pool, gate = Pool("test", 1), threading.Event()
    pool.start(gate.wait)
    assert entry_point(lambda: pool.submit(entry_point(is_reentered)).result())() is True
    gate.set()
    assert pool.submit(entry_point(is_reentered)).result() is False
