import random

import pytest

from tests.cache.sources import Memory, read
from tests.support import KIB, MIB, content
from warmfs.cache._blocks import BlockCache
from warmfs.cache._policies.readahead import ReadAhead, largest_window
from warmfs.cache._stream import Stream
from warmfs.cache._table import BlockTable

MAX_WINDOW = largest_window(32)


def windows(reads, stalls=True):
    ahead, seen = ReadAhead(256 * KIB), []
    for start, size in reads:
        ahead.observe(start, start + size)
        if stalls:
            ahead.grow(MAX_WINDOW)
        seen.append(ahead.window)
    return seen


def stream(start, size, count, gap=0):
    return [(start + i * (size + gap), size) for i in range(count)]


def test_it_grows_for_a_stream_wherever_that_starts():
    for start in (0, 1000 * MIB):
        seen = windows(stream(start, MIB, 20))
        assert seen == sorted(seen)
        assert seen[2] > 0
        assert seen[-1] == MAX_WINDOW


def test_it_grows_only_when_the_reader_waits():
    assert set(windows(stream(0, MIB, 20), stalls=False)) == {0}


def test_a_look_at_a_header_or_one_record_starts_nothing():
    assert set(windows([(0, 100), (100, 4000)])) == {0}
    assert set(windows([(50 * MIB, 8), (50 * MIB + 8, MIB)])) == {0}


def test_it_stays_off_for_random_reads():
    rng = random.Random(0)
    for size, span in ((16 * KIB, 512 * MIB), (64 * KIB, 16 * MIB), (MIB, 1024 * MIB)):
        assert set(windows([(rng.randrange(1, span), size) for _ in range(300)])) == {0}


def test_it_stays_off_for_a_sparse_stride_and_for_rereading():
    assert set(windows(stream(MIB, MIB, 30, gap=9 * MIB))) == {0}
    assert set(windows([(MIB, 64 * KIB)] * 100)) == {0}


def test_it_survives_short_seeks_both_ways():
    reads = [*stream(0, MIB, 8), (12 * MIB, MIB), (9 * MIB, MIB), (13 * MIB, MIB)]
    assert min(windows(reads)[7:]) == MAX_WINDOW


def test_a_far_jump_stops_it_and_a_second_read_resumes_it():
    seen = windows([*stream(0, MIB, 8), *stream(900 * MIB, 256 * KIB, 2)])
    assert seen[-2:] == [0, MAX_WINDOW // 2]


@pytest.mark.parametrize(("pause", "grows"), [(0.05, True), (0.2, False)])
def test_it_goes_on_growing_just_after_a_wait(pause, grows):
    now, reader = 0.0, Stream(ReadAhead(4 * KIB))
    cache = BlockCache(BlockTable(64 * MIB, True), 4 * KIB, clock=lambda: now)
    source = Memory("a", content(4 * MIB))
    read(cache, source, 0, 4 * KIB, reader)
    window, reader.resumed = reader.window, now
    now += pause
    read(cache, source, 4 * KIB, 4 * KIB, reader)
    assert source.fetched == reader.window + 8 * KIB
    assert reader.window == (2 * window if grows else window) > 0


@pytest.mark.parametrize("gap", [MIB // 2, MIB])
def test_regular_strides_are_no_stream(gap):
    assert set(windows(stream(MIB, MIB, 30, gap=gap))) == {0}


def test_small_gaps_are_read_through():
    assert windows(stream(MIB, MIB, 30, gap=64 * KIB))[-1] == MAX_WINDOW


def test_read_ahead_ends_with_a_stretch_that_is_like_those_before():
    reads = [each for start in range(1, 200, 40) for each in stream(start * MIB, MIB, 6)]
    assert windows(reads)[-6:] == [0, 0, 3 * MIB, 2 * MIB, MIB, 0]


def test_a_strided_reader_that_turns_to_streaming_gets_read_ahead_again():
    reads = [*stream(MIB, MIB, 6, gap=MIB), *stream(13 * MIB, MIB, 20)]
    assert windows(reads)[-1] == MAX_WINDOW
