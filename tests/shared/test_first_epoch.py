"""What shortens a first epoch works with the shared tier too."""

import random

import pytest

import warmfs
from tests.support import KIB, MIB, content, eventually, finish, run_script, start_script
from warmfs._core.runtime import runtime

BLOCK, RECORD = 256 * KIB, 64 * KIB
DATA = content(32 * MIB)
STARTS = random.Random(2).sample(range(0, len(DATA), RECORD), len(DATA) // RECORD)
WORKER = """
    import sys, warmfs
    fs = warmfs.filesystem("gs", token="anon", endpoint_url=sys.argv[1])
    for start in map(int, sys.argv[2:]):
        fs.cat_file("bucket/a", start, start + 1)
"""


@pytest.fixture(autouse=True)
def shared(server, tmp_path):
    server.put("bucket", "a", DATA)
    warmfs.configure(shared=True, shared_dir=tmp_path / "cache", stat_max_age="1h")


def read(fs, starts):
    for start in starts:
        assert fs.cat_file("bucket/a", start, start + RECORD) == DATA[start : start + RECORD]
        eventually(
            lambda: not (fs._store.scheduler._ahead.backlog or fs._store.scheduler._ahead._busy)
        )


def downloads(server):
    return sum(request.kind == "download" for request in server.requests)


@pytest.mark.slow
def test_shuffled_records_bring_their_neighbours_once_they_cover_an_eighth(server, fs):
    read(fs, STARTS[:6])
    assert server.bytes_sent <= 6 * BLOCK
    read(fs, STARTS)
    assert server.bytes_sent == len(DATA)
    assert downloads(server) < 128 * 0.7
    assert warmfs.stats().waits < 128 * 0.4


@pytest.mark.slow
def test_what_other_processes_have_fetched_counts(server, fs):
    run_script(WORKER, server.url, *range(0, len(DATA) // 2, BLOCK))
    server.clear_log()
    read(fs, [len(DATA) - MIB])
    assert server.bytes_sent == len(DATA) // 2
    assert runtime.caches.blocks.table.size == BLOCK


def test_a_full_folder_gets_no_neighbours(server, fs):
    warmfs.configure(max_bytes="8MiB")
    read(fs, STARTS[:100])
    assert server.bytes_sent == downloads(server) * BLOCK


@pytest.mark.slow
def test_small_files_go_in_batches_and_are_still_fetched_once(server, fs):
    files = {f"bucket/small/{n}": content(20_000, n) for n in range(300)}
    for path, data in files.items():
        server.put(*path.split("/", 1), data)
    source = """
        import sys, warmfs
        from warmfs._core.read.batch import Batcher
        from warmfs.cache._shared import locks
        locks.IDLE_TIMEOUT_SECONDS = 100  # On a busy machine, a holder may seem stuck.
        batched, finish = [], Batcher._finish
        Batcher._finish = lambda *arguments: batched.append(finish(*arguments))
        fs = warmfs.filesystem("gs", token="anon", endpoint_url=sys.argv[1])
        print(flush=True), sys.stdin.readline()
        assert sum(map(len, fs.cat(sys.argv[2:]).values())) == 300 * 20_000
        print(len(batched), warmfs.stats().hedges)
    """
    orders = [list(files), list(files), list(files)[::-1]]
    workers = [start_script(source, server.url, *order) for order in orders]
    for worker in workers:
        worker.stdout.readline()
    for worker in workers:
        print(file=worker.stdin, flush=True)
    batched, hedges = map(
        sum, zip(*(map(int, finish(each).split()) for each in workers), strict=True)
    )
    assert batched > 0 or warmfs.stats().transport != "native"
    # A request of a batch that stalls is made again, and counts as no hedge.
    assert 300 <= downloads(server) < 400 + hedges
    server.clear_log()
    assert (fs.cat(list(files)), server.requests) == (files, [])
