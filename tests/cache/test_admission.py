"""Hit rates over whole epochs, in a process's own cache and in the shared folder."""

import random

import pytest

from tests.cache.sources import Memory, read
from tests.support import KIB
from warmfs.cache._arena import weight
from warmfs.cache._blocks import BlockCache
from warmfs.cache._policies.readahead import ReadAhead
from warmfs.cache._shared import SharedTier
from warmfs.cache._stream import Stream
from warmfs.cache._table import BlockTable

BLOCK, CAPACITY = 4 * KIB, 200


@pytest.fixture(params=["private", "shared"])
def make_cache(request, tmp_path):
    def make(admission=True):
        if request.param == "private":
            return BlockCache(BlockTable(weight(BLOCK) * CAPACITY, admission), BLOCK)
        # A file of one page and a trailer takes two pages, and the usage file takes two.
        tier = SharedTier(str(tmp_path / "shared"), 2 * BLOCK * (CAPACITY + 1), BLOCK, admission)
        return BlockCache(BlockTable(weight(BLOCK), False), BLOCK, shared=tier)

    return make


def data_set(name, blocks, per_file=1):
    return [Memory(f"{name}{i}", bytes(BLOCK * per_file)) for i in range(blocks // per_file)]


def epoch(cache, files, rng=None):
    """Stream each file, and return the share of bytes that were not fetched."""
    before = sum(file.fetched for file in files)
    for file in rng.sample(files, len(files)) if rng else files:
        stream = Stream(ReadAhead(BLOCK))
        for start in range(0, file.size, BLOCK // 2):
            assert len(read(cache, file, start, BLOCK // 2, stream)) == BLOCK // 2
        stream.close()
    return 1 - (sum(file.fetched for file in files) - before) / sum(file.size for file in files)


@pytest.mark.slow
@pytest.mark.parametrize("per_file", [1, 20])
@pytest.mark.parametrize("shuffled", [False, True])
def test_a_data_set_of_twice_the_cache_hits_45_percent(make_cache, shuffled, per_file):
    cache, files = make_cache(), data_set("a", 2 * CAPACITY, per_file)
    rng = random.Random(1) if shuffled else None
    rates = [epoch(cache, files, rng) for _ in range(8)]
    assert sum(rates[2:]) / 6 >= 0.45, rates


@pytest.mark.slow
def test_plain_lru_stays_selectable(make_cache):
    cache, files = make_cache(admission=False), data_set("a", 2 * CAPACITY)
    assert max(epoch(cache, files) for _ in range(3)) < 0.05
    new = data_set("b", CAPACITY // 2)
    assert [epoch(cache, new) for _ in range(2)] == [0, 1]


@pytest.mark.slow
def test_a_new_working_set_takes_over(make_cache):
    cache, old, new = make_cache(), data_set("a", 2 * CAPACITY), data_set("b", CAPACITY * 3 // 4)
    for _ in range(4):
        epoch(cache, old)
    assert [epoch(cache, new) for _ in range(5)][3:] == [1, 1]


@pytest.mark.slow
def test_one_large_scan_does_not_flush_a_hot_set(make_cache):
    cache, hot = make_cache(), data_set("hot", CAPACITY * 2 // 3)
    epoch(cache, hot), epoch(cache, hot)
    epoch(cache, data_set("scan", 6 * CAPACITY, per_file=2 * CAPACITY))
    assert epoch(cache, hot) == 1


def test_what_fits_is_fetched_once(make_cache):
    cache, files = make_cache(), data_set("a", CAPACITY * 19 // 20)
    assert [epoch(cache, files, random.Random(seed)) for seed in range(3)] == [0, 1, 1]
