"""Runs of blocks, and what read-ahead leaves to the shared tier."""

import os
import random
import tempfile
from pathlib import Path

import pytest

from tests.cache.sources import Memory, fetch_through, read, receiver_for
from tests.support import KIB, MIB, content
from warmfs.cache._blocks import BlockCache
from warmfs.cache._policies.readahead import ReadAhead
from warmfs.cache._shared import SharedTier
from warmfs.cache._shared.folder import LAYOUT
from warmfs.cache._stream import Stream
from warmfs.cache._table import BlockTable

BLOCK, RUN = 256 * KIB, 2 * MIB
DATA = content(23 * MIB + 1000)


@pytest.fixture(params=["memory", "disk"])
def folder(request, tmp_path):
    if request.param == "memory" and not os.path.isdir("/dev/shm"):
        pytest.skip("no /dev/shm")
    with tempfile.TemporaryDirectory(
        dir="/dev/shm" if request.param == "memory" else tmp_path
    ) as top:
        yield top


def process(folder, max_bytes=1 << 30):
    """The cache as a new process has it."""
    tier = SharedTier(str(folder), max_bytes, BLOCK, True)
    return BlockCache(BlockTable(64 * MIB, False, ahead_share=0.9), BLOCK, shared=tier)


def sizes_in(folder):
    """Of the files, in whole blocks."""
    return sorted(path.stat().st_size // BLOCK for path in Path(folder, LAYOUT).glob("*/*/*"))


def stream(cache, source):
    reader = Stream(ReadAhead(BLOCK))
    return b"".join(read(cache, source, at, MIB, reader) for at in range(0, source.size, MIB))


def test_a_stream_is_stored_in_runs_that_serve_any_range(folder):
    source, draw = Memory("a", DATA), random.Random(0)
    assert stream(process(folder), source) == DATA
    # The first run came in two requests, and the last ends with the file.
    assert sizes_in(folder) == [1] * 8 + [4] + [8] * 10
    cache = process(folder)
    for _ in range(100):
        start, size = draw.randrange(len(DATA)), draw.choice([1, 5000, BLOCK, 3 * MIB])
        assert read(cache, source, start, size) == DATA[start : start + size]
    assert (source.fetched, cache.table.size) == (len(DATA), 0)


def test_a_small_read_fetches_its_block_alone_and_a_stream_goes_round_it(folder):
    source, start = Memory("a", DATA), 5 * RUN + 3 * BLOCK
    assert read(process(folder), source, start + 5, 64 * KIB) == DATA[start + 5 :][: 64 * KIB]
    assert (source.requests, sizes_in(folder)) == ([(start, start + BLOCK)], [1])
    assert (stream(process(folder), source), source.fetched) == (DATA, len(DATA))


def test_a_small_cache_holds_single_blocks_and_reads_runs(folder):
    first, second = Memory("a", DATA), Memory("b", DATA)
    stream(process(folder, 64 * MIB), first)
    assert max(sizes_in(folder)) == 1
    stream(process(folder), second)
    assert (stream(process(folder, 64 * MIB), second), second.fetched) == (DATA, len(DATA))


def test_the_whole_blocks_of_a_run_that_failed_are_kept(folder):
    source, cache = Memory("a", DATA), process(folder)
    request, received = receiver_for(source, 0, RUN)
    source.fail_at = 3 * BLOCK + 5000
    with pytest.raises(OSError, match="scripted"):
        cache.shared.fetch(source, request, request.priority)
    assert received[: request.target.filled] == DATA[: 3 * BLOCK]
    assert [cache.shared.present(source, index) for index in range(4)] == [1, 1, 1, 0]


@pytest.mark.slow
def test_a_reader_that_changes_its_buffer_cannot_spoil_the_folder(folder):
    class Scribbled(Memory):
        def before_step(self, offset):
            out[:] = bytes(len(out))

    source = Scribbled("a", DATA)
    request, out = receiver_for(source, 0, 2 * RUN)
    process(folder).shared.fetch(source, request, request.priority)
    source = Memory("a", DATA)
    assert (read(process(folder), source, 0, 2 * RUN), source.requests) == (DATA[: 2 * RUN], [])


def test_a_small_warm_read_takes_the_short_way_and_counts_as_a_hit(folder):
    stream(process(folder), Memory("a", DATA))
    source, cache = Memory("a", DATA), process(folder)
    if not folder.startswith("/dev/shm"):
        pytest.skip("on a disk, every read checks a CRC")
    for start in (5 * MIB + 7, BLOCK + 7, len(DATA) - 1000):  # A run, a block, the last run.
        assert cache.peek(source, start, 1000) == DATA[start:][:1000]
    assert cache.peek(source, len(DATA) - 10, 11) is None
    assert cache.peek(Memory("a", DATA, version="2"), 5 * MIB, 1000) is None
    assert (source.counters.hits, source.counters.bytes_served) == (3, 3000)


@pytest.mark.parametrize("damage", ["written", "renamed"])
def test_the_short_way_refuses_a_damaged_file(folder, damage):
    source = Memory("a", DATA)
    read(process(folder), source, 0, 2 * BLOCK)
    first, second = sorted(Path(folder, LAYOUT).glob("*/*/*"), key=lambda path: path.name)
    if damage == "renamed":
        second.rename(first)
    else:
        first.write_bytes(bytes(100) + first.read_bytes()[100:])
    assert process(folder).peek(source, 1, 10) is None
    assert read(process(folder), source, 1, 10) == DATA[1:11]


def test_a_version_is_discarded_with_its_runs(folder):
    source, cache = Memory("a", DATA), process(folder)
    stream(cache, source)
    cache.shared.discard(source)
    assert (sizes_in(folder), cache.shared.size()) == ([], 0)


def test_runs_do_without_huge_pages(folder, monkeypatch):
    monkeypatch.setattr("warmfs.cache._shared.pages._MADV_COLLAPSE", -1)
    monkeypatch.setattr("warmfs.cache._shared.files._huge_pages._resume", 0)
    source = Memory("a", DATA)
    assert stream(process(folder), source) == stream(process(folder), source) == DATA
    assert source.fetched == len(DATA)


def test_read_ahead_skips_the_blocks_that_the_shared_tier_has(folder):
    source, cache = Memory("a", DATA), process(folder)
    there = range(4 * MIB, 12 * MIB + BLOCK)
    read(process(folder), source, there.start, len(there))
    reader = Stream(ReadAhead(BLOCK))
    assert read(cache, source, 0, MIB, reader) == DATA[:MIB]
    # Read-ahead has reached the end, and has neither downloaded those blocks nor copied them.
    assert source.fetched == len(DATA)
    assert not any(block.index * BLOCK in there for block in cache.table)
    assert (read(cache, source, MIB, len(DATA), reader), source.fetched) == (DATA[MIB:], len(DATA))


def test_read_ahead_comes_back_for_skipped_blocks_that_never_arrive(folder):
    source, cache, reader = Memory("a", DATA), process(folder), Stream(ReadAhead(BLOCK))
    process(folder).shared.reserve(
        source.file, MIB, len(DATA), None, lambda: read(cache, source, 0, MIB, reader)
    )
    assert source.fetched == MIB
    assert read(cache, source, MIB, MIB, reader) == DATA[MIB : 2 * MIB]
    read(cache, source, 2 * MIB, MIB, reader)
    assert source.fetched == len(DATA)


@pytest.mark.slow
@pytest.mark.parametrize("shuffled", [False, True])
def test_runs_of_a_data_set_of_twice_the_cache_hit_45_percent(tmp_path, shuffled):
    block, runs, draw = 4 * KIB, 100, random.Random(1)
    # A run's trailer takes a page, and the usage file six.
    tier = SharedTier(str(tmp_path), (9 * runs + 6) * block, block, True)
    files = [Memory(str(name), bytes(16 * block)) for name in range(runs)]
    for epoch in range(8):
        for file in draw.sample(files, runs) if shuffled else files:
            if epoch == 2:
                file.requests.clear()
            fetch_through(tier, file, 0, file.size)
    assert {path.stat().st_size // block for path in Path(tmp_path, LAYOUT).glob("*/*/*")} == {8}
    assert sum(file.fetched for file in files) <= 0.55 * 6 * sum(file.size for file in files)
