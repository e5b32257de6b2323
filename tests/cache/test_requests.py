"""Requests and the memory that they fill."""

import random
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from tests.cache.sources import Memory, read
from tests.support import KIB, MIB, content, eventually
from warmfs.cache._arena import Arena
from warmfs.cache._blocks import BlockCache
from warmfs.cache._policies.ranges import merge, request_size
from warmfs.cache._policies.readahead import ReadAhead
from warmfs.cache._source import Priority, Range, Retention
from warmfs.cache._stream import Stream
from warmfs.cache._table import BlockTable

BLOCK = 256 * KIB
DATA = content(4 * MIB + 1000)


class Tenant:
    def __init__(self, arena, size):
        self.size = size
        arena.allocate(self)
        self.view = self.slab[self.offset : self.offset + size]


def test_a_slot_is_reused_only_once_nobody_holds_its_block():
    arena = Arena()
    first = Tenant(arena, BLOCK)
    offset, second = first.offset, Tenant(arena, BLOCK)
    assert second.offset != offset
    del first
    assert Tenant(arena, BLOCK).offset == offset


def test_blocks_of_any_sizes_never_share_a_byte():
    arena, draw, alive = Arena(), random.Random(0), []
    for number in range(3000):
        block = Tenant(arena, draw.choice([1, 4096, 4097, 64 * KIB, 110_000, BLOCK]))
        block.view[:] = bytes([number % 255 + 1]) * block.size
        alive.append((block, number % 255 + 1))
        if len(alive) > 200:
            del alive[draw.randrange(200)]
        if number % 100 == 0:
            arena.collect(0)
    assert all(block.view == bytes([mark]) * block.size for block, mark in alive)


@pytest.mark.parametrize("cached", [True, False])
@pytest.mark.parametrize("ending", ["overtaken", "failed"])
def test_a_straggler_cannot_write_once_its_request_has_ended(cached, ending):
    stragglers = []

    class Hedged(Memory):
        def fetch(self, receiver, priority):
            stragglers.append((receiver.target, receiver.target.filled))
            super().fetch(receiver, priority)

    cache, source = BlockCache(BlockTable(2 * MIB, False), BLOCK), Hedged("a", DATA)
    source.fail_at = BLOCK + 5000 if ending == "failed" else None
    out = bytearray(MIB)
    try:
        cache.read_ranges([Range(source, 0, MIB, memoryview(out))], cache=cached)
    except OSError:
        assert ending == "failed"
    before, other = bytes(out), Memory("b", content(2 * MIB, 1))
    assert read(cache, other, 0, 2 * MIB) == other.data  # It takes over the blocks' memory.
    for target, offset in stragglers:
        target.write(offset, bytes(target.stop - offset))
    assert (out, read(cache, other, 0, 2 * MIB), other.fetched) == (before, other.data, 2 * MIB)


@pytest.mark.parametrize("error", [KeyboardInterrupt, SystemExit, RuntimeError])
def test_a_signal_handlers_exception_does_not_reach_the_thread_that_made_the_request(error):
    class Prefetched(Memory):
        def before_step(self, offset):
            if len(self.requests) == 1:
                raise error

        def schedule(self, job, priority):
            job() if priority is Priority.WAITING else backlog.append(job)

    cache, backlog = BlockCache(BlockTable(2 * MIB, False), BLOCK), []
    source = Prefetched("a", DATA)
    source.retention = Retention.KEEP
    with ThreadPoolExecutor(1) as pool:
        prefetch = pool.submit(read, cache, source, 0, BLOCK)
        eventually(lambda: backlog)
        with pytest.raises(error):  # This reader waits, so it runs the request itself.
            read(cache, Memory("a", DATA), 0, BLOCK)
        eventually(lambda: len(backlog) == 2 or prefetch.done())
        backlog[-1]()
        assert prefetch.exception() is None
    assert (prefetch.result(), source.requests) == (DATA[:BLOCK], [(0, BLOCK)] * 2)


def test_the_blocks_that_a_failed_request_did_fill_are_kept():
    cache, source = BlockCache(BlockTable(8 * MIB, False), BLOCK), Memory("a", DATA)
    source.fail_at = 2 * BLOCK + 5000
    with pytest.raises(OSError, match="scripted"):
        read(cache, source, 0, MIB)
    assert [block.index for block in cache.table] == [0, 1]


def test_one_rule_joins_ranges():
    ranges = [(0, 10), (30 * KIB, 31 * KIB), (100 * KIB, 100 * KIB), (300 * KIB, 301 * KIB)]
    assert merge(ranges, 1) == [(0, 31 * KIB), (300 * KIB, 301 * KIB)]
    assert merge(ranges, BLOCK) == [(0, 301 * KIB)]
    assert merge([(0, 10), (2 * BLOCK, 3 * BLOCK)], BLOCK) == [(0, 10), (2 * BLOCK, 3 * BLOCK)]


def test_requests_are_whole_blocks_of_1_to_4_mib_unless_a_block_is_larger():
    sizes = [request_size(total, BLOCK) // MIB for total in (1, 16 * MIB, 40 * MIB, 1 << 40)]
    assert sizes == [1, 1, 2, 4]
    assert (request_size(1 << 40, 16 * MIB), request_size(1, 300_000)) == (16 * MIB, 600_000)


def test_neighbouring_buffers_share_a_request_and_their_observers_see_them_in_order():
    cache, source, seen = BlockCache(BlockTable(8 * MIB, False), BLOCK), Memory("a", DATA), []
    observer = SimpleNamespace(feed=lambda start, data, *_: seen.append((start, bytes(data))))
    bounds = [(0, 100), (2000, 3000), (500 * KIB, 501 * KIB)]
    ranges = [Range(source, a, b, memoryview(bytearray(b - a)), observer) for a, b in bounds]
    cache.read_ranges(ranges, cache=False)
    assert seen == [(a, DATA[a:b]) for a, b in bounds]
    assert (source.requests, cache.table.size) == ([(0, 3000), bounds[2]], 0)


@pytest.mark.parametrize("blocks", [1, 4, 16])
@pytest.mark.parametrize("admission", [True, False])
def test_more_streams_than_blocks_download_each_byte_once(blocks, admission):
    cache = BlockCache(BlockTable(blocks * BLOCK, admission), BLOCK)
    readers = [(Memory(str(name), DATA), Stream(ReadAhead(BLOCK))) for name in range(24)]
    for source, _ in readers:
        source.step = MIB
    for start in range(0, len(DATA), 100_000):
        for source, stream in readers:
            assert read(cache, source, start, 100_000, stream) == DATA[start : start + 100_000]
    assert [source.fetched for source, _ in readers] == [len(DATA)] * 24
    cache.table.audit()
