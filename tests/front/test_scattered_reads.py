"""Small reads that are scattered over a large file fetch sub-blocks, and not whole blocks."""

import os
import random

import pytest

import warmfs
from tests.support import KIB, MIB, content, in_threads
from warmfs._core.runtime import runtime
from warmfs.testing import Fault

BLOCK, SUB_BLOCK = 256 * KIB, 16 * KIB
DATA = content(64 * MIB)
# Each in a block of its own, and across two sub-blocks.
OFFSETS = [index * BLOCK + SUB_BLOCK + 5 for index in random.Random(0).sample(range(2, 256, 3), 80)]


@pytest.fixture(autouse=True)
def stored(server):
    server.put("bucket", "a", DATA)
    warmfs.configure(stat_max_age="1h")


def read_at(file, offsets, size=16 * KIB):
    for offset in offsets:
        file.seek(offset)
        assert file.read(size) == DATA[offset : offset + size]


def downloads(server):
    return sum(request.kind == "download" for request in server.requests)


def test_after_two_lone_reads_only_sub_blocks_are_fetched_and_they_are_kept(server, fs):
    read_at(fs.open("bucket/a"), OFFSETS[:12])
    assert (downloads(server), server.bytes_sent) == (13, 3 * BLOCK + 10 * 2 * SUB_BLOCK)
    server.clear_log()
    fs.invalidate_cache()  # Revalidating keeps them.
    read_at(fs.open("bucket/a"), OFFSETS[11::-1])
    assert fs.cat_file("bucket/a", OFFSETS[7], OFFSETS[7] + 9) == DATA[OFFSETS[7] :][:9]
    assert server.bytes_sent == 0
    runtime.caches.blocks.table.audit()


def test_threads_share_each_sub_block(server, fs):
    in_threads(8, lambda _: read_at(fs.open("bucket/a"), OFFSETS[:12]))
    assert server.bytes_sent == 3 * BLOCK + 10 * 2 * SUB_BLOCK


@pytest.mark.slow
def test_a_reader_that_goes_on_to_want_everything_pays_little(server, fs):
    everything = random.Random(1).sample(range(0, len(DATA), 16 * KIB), 4096)
    read_at(fs.open("bucket/a"), everything)
    assert server.bytes_sent <= len(DATA) * (1 + 1 / 128)
    assert downloads(server) <= 256 * (1 + 1 / 8)


def test_a_header_and_its_record_share_a_request(server, fs):
    with fs.open("bucket/a") as file:
        for offset in OFFSETS[:28]:
            read_at(file, [offset], 8)
            read_at(file, [offset + 8], 100 * KIB)
    assert downloads(server) == 1 + 28


def test_sub_blocks_belong_to_one_version(server, fs):
    read_at(file := fs.open("bucket/a"), OFFSETS[:6])
    server.put("bucket", "a", other := bytes(len(DATA)))
    read_at(file, OFFSETS[5:6])
    with pytest.raises(warmfs.FileChangedError):
        read_at(file, OFFSETS[6:7])
    assert fs.cat_file("bucket/a", OFFSETS[5], OFFSETS[5] + 99) == other[:99]
    assert warmfs.stats().cached_bytes <= BLOCK


def test_a_failed_checksum_drops_sub_blocks_too(server, fs):
    read_at(file := fs.open("bucket/a"), OFFSETS[:6])
    server.inject(Fault(kind="download", flip_bit=True, times=1))
    file.seek(0)
    with pytest.raises(warmfs.errors.ChecksumError):
        while file.read(MIB):
            pass
    assert warmfs.stats().cached_bytes == 0


def test_a_forked_child_reads_sub_blocks_under_the_new_lock(fs):
    read_at(file := fs.open("bucket/a"), OFFSETS[:6])
    with runtime.caches.blocks.loader.guard._lock:
        if (child := os.fork()) == 0:
            try:
                read_at(file, OFFSETS[:12])
                os._exit(0)
            finally:
                os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def shuffled_records(fs, count):
    for index in random.Random(2).sample(range(1024), count):
        start = index * 64 * KIB
        assert fs.cat_file("bucket/a", start, start + 64 * KIB) == DATA[start : start + 64 * KIB]


def test_shuffled_records_bring_their_neighbours_once_they_cover_an_eighth(server, fs):
    shuffled_records(fs, 30)
    assert server.bytes_sent <= 30 * BLOCK
    shuffled_records(fs, 1024)
    assert server.bytes_sent == len(DATA)
    assert downloads(server) < 256 * 0.6


def test_a_full_cache_fetches_no_neighbours(server, fs):
    warmfs.configure(max_bytes="12MiB")
    shuffled_records(fs, 200)
    assert server.bytes_sent == downloads(server) * BLOCK <= 200 * BLOCK


@pytest.mark.parametrize(("size", "step"), [(BLOCK, 2 * BLOCK), (BLOCK, 4 * BLOCK), (MIB, 2 * MIB)])
def test_regular_strides_are_fetched_ahead_without_their_gaps(server, fs, size, step):
    offsets = range(step, len(DATA), step)
    read_at(fs.open("bucket/a"), offsets, size)
    assert server.bytes_sent == BLOCK + len(offsets) * size
    assert warmfs.stats().read_ahead_bytes > len(offsets) * size / 2
