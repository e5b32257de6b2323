"""The budget is resident memory, under any mix of sizes. tests/heavy has the slower mixes."""

import sys

import pytest

from tests import memory
from tests.cache.sources import Memory
from tests.support import MIB
from warmfs.cache._arena import OVERHEAD, weight
from warmfs.cache._source import Priority
from warmfs.cache._table import BlockTable


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize(
    ("eviction", "way", "phases"),
    [
        ("admission", "iter_files", "110000 stream 110000"),
        ("admission", "cat", "20000 stream"),
        ("lru", "threads", "preads streams 400000"),
    ],
)
def test_a_process_grows_by_little_more_than_the_budget(eviction, way, phases):
    memory.check(64, eviction, way, phases)


def fill(table, name, size, cost):
    source = Memory(name, b"")
    for index in range(2 * table.max_bytes // cost):
        block = table.claim(source, index, size, cost, Priority.WAITING)
        table.finish(block, 0)
        table.use(block, 0, size)
    table.audit()
    return len(list(table))


@pytest.mark.slow
@pytest.mark.parametrize("admission", [True, False])
def test_the_objects_of_tiny_blocks_still_count_once_those_are_gone(admission):
    table = BlockTable(64 * MIB, admission)
    count = fill(table, "tiny", 100, weight(100))
    table.remove_version(next(iter(table.versions)))
    fill(table, "large", MIB, MIB)
    assert 64 * MIB < table.weight + count * OVERHEAD < 70 * MIB
    table.remove_version(next(iter(table.versions)))
    assert fill(table, "tiny", 100, weight(100)) == count


def test_blocks_that_weigh_only_their_bytes_leave_nothing_behind():
    table = BlockTable(160_000, False)
    fill(table, "tiny", 16, 16)
    assert fill(table, "large", 16_000, 16_000) == 10
