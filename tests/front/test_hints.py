"""prefetch, iter_files, cat of many paths, and cat_ranges."""

import asyncio
import itertools
import threading
from concurrent.futures import CancelledError

import pytest

import warmfs
from tests.support import KIB, MIB, content, eventually
from warmfs._core.runtime import runtime
from warmfs.testing import Fault


@pytest.fixture(params=["private", "shared"])
def tier(request, tmp_path):
    warmfs.configure(shared=request.param == "shared", shared_dir=tmp_path / "shared")


def put_files(server, count, size):
    for index in range(count):
        server.put("bucket", f"f{index:03}", content(size, index))
    return [f"gs://bucket/f{index:03}" for index in range(count)]


def meeting(server, parties, **matching):
    """Holds requests until that many are in flight together."""
    barrier = threading.Barrier(parties, timeout=20)
    server.inject(Fault(times=parties, before=lambda _: barrier.wait(), **matching))
    return barrier


def test_prefetch_returns_at_once_and_reads_then_cost_nothing(server, fs, gcs_options, tier):
    urls, gate = put_files(server, 5, 3 * MIB), threading.Event()
    server.inject(Fault(hang=gate))
    hint = warmfs.prefetch(urls, storage_options=gcs_options)
    assert not hint.done()
    with pytest.raises(TimeoutError):
        hint.wait(0.01)
    gate.set()
    assert hint.wait() == 15 * MIB
    assert [fs.cat_file(url) for url in urls] == [content(3 * MIB, i) for i in range(5)]
    assert (server.bytes_sent, warmfs.stats().hit_rate) == (15 * MIB, 1)


def test_ranges_can_be_prefetched_and_awaited(server, fs, gcs_options, tier):
    (url,) = put_files(server, 1, 8 * MIB)

    async def main():
        first = await warmfs.prefetch((url, MIB, 2 * MIB), storage_options=gcs_options)
        return first + await warmfs.prefetch([(url, -MIB, None)], storage_options=gcs_options)

    assert asyncio.run(main()) == server.bytes_sent == 2 * MIB
    assert fs.cat_file(url, -MIB) == content(8 * MIB)[-MIB:]
    assert server.bytes_sent == 2 * MIB


@pytest.mark.slow
def test_prefetch_respects_the_budget_and_keeps_the_first_files(server, fs, gcs_options, tier):
    warmfs.configure(max_bytes="32MiB")
    urls = put_files(server, 40, 2 * MIB)
    cached = warmfs.prefetch(urls, storage_options=gcs_options).wait()
    # In the shared folder, each block and each stat record takes a page more.
    assert cached == (23.25 if warmfs.configure().shared else 24) * MIB
    assert server.bytes_sent <= 32 * MIB
    server.clear_log()
    fs.cat(urls[:11])
    # Files beyond the budget may still be opening.
    assert not [r for r in server.requests if r.kind == "download" and r.name <= "f010"]


def test_prefetch_gets_into_a_full_cache(server, fs, gcs_options, tier):
    warmfs.configure(max_bytes="16MiB")
    urls = put_files(server, 24, MIB)
    for url in urls[:15] * 3:
        fs.cat_file(url)
    warmfs.prefetch(urls[16:], storage_options=gcs_options).wait()
    server.clear_log()
    fs.cat(urls[16:])
    assert server.bytes_sent == 0


@pytest.mark.slow
def test_demand_goes_ahead_of_a_prefetch_which_can_be_cancelled(server, fs, gcs_options):
    server.put("bucket", "hinted", content(64 * MIB))
    server.put("bucket", "needed", data := content(6 * MIB, 1))
    fault = server.inject(Fault(name="hinted", skip=1, hang=threading.Event()))
    hint = warmfs.prefetch("gs://bucket/hinted", storage_options=gcs_options)
    eventually(lambda: fault.fired >= 8)
    assert fs.cat_file("bucket/needed") == data
    assert hint.cancel()
    with pytest.raises(CancelledError):
        hint.wait()
    eventually(lambda: runtime.caches.blocks.table.loading.weight == 0)


def test_one_bad_name_is_reported_and_the_rest_are_fetched(server, gcs_options):
    urls = put_files(server, 3, KIB)
    hint = warmfs.prefetch(["gs://bucket/missing", *urls], storage_options=gcs_options)
    with pytest.raises(FileNotFoundError, match="missing"):
        hint.wait()
    assert hint.bytes_cached == server.bytes_sent == 3 * KIB


def test_the_iterator_is_ordered_parallel_and_bounded(server, gcs_options):
    urls, taken = put_files(server, 30, 10 * KIB), itertools.count()
    barrier = meeting(server, 8)
    lazily = (url for url, _ in zip(urls, taken, strict=False))
    files = warmfs.iter_files(lazily, in_flight=8, storage_options=gcs_options)
    assert next(files) == (urls[0], content(10 * KIB))
    assert (next(taken), barrier.broken) == (8, False)
    assert list(files) == [(urls[i], content(10 * KIB, i)) for i in range(1, 30)]
    assert len(server.requests) == 30


@pytest.mark.slow
def test_the_iterator_raises_in_turn_and_reads_large_files_in_turn(server, gcs_options):
    urls = put_files(server, 3, 9 * MIB)
    files = warmfs.iter_files([*urls, "gs://bucket/missing"], storage_options=gcs_options)
    assert next(files)[1] == content(9 * MIB)
    assert server.bytes_sent <= (9 + 2 + 2) * MIB
    assert [data for _, data in itertools.islice(files, 2)] == [content(9 * MIB, i) for i in (1, 2)]
    with pytest.raises(FileNotFoundError):
        next(files)
    with pytest.raises(TypeError, match="single"):
        warmfs.iter_files(urls[0])


def test_cat_of_many_paths_overlaps_its_requests(server, fs):
    urls, barrier = put_files(server, 20, KIB), meeting(server, 20)
    assert fs.cat(urls) == {url[5:]: content(KIB, i) for i, url in enumerate(urls)}
    assert (len(server.requests), barrier.broken) == (20, False)
    assert list(fs.cat("bucket/f00[01]")) == ["bucket/f000", "bucket/f001"]
    paths = ["bucket/f000", "bucket/missing"]
    assert list(fs.cat(paths, on_error="omit")) == paths[:1]
    assert isinstance(fs.cat(paths, on_error="return")[paths[1]], FileNotFoundError)
    with pytest.raises(FileNotFoundError):
        fs.cat(paths)


def test_cat_ranges_merges_neighbours_and_overlaps_the_rest(server, fs, tier):
    server.put("bucket", "a", data := content(40 * MIB))
    starts = [cluster * 10 * MIB + i * 9000 for i in range(100) for cluster in (3, 1, 0, 2)]
    barrier = meeting(server, 4, kind="download")
    found = fs.cat_ranges(["bucket/a"] * 400, starts, [start + 5000 for start in starts])
    assert found == [data[start : start + 5000] for start in starts]
    assert [request.kind for request in server.requests] == ["stat"] + ["download"] * 4
    assert not barrier.broken


def test_cat_ranges_without_a_cache_still_merges(server, gcs_options):
    server.put("bucket", "a", data := content(MIB))
    fs, starts = warmfs.filesystem("gs", cache=False, **gcs_options), range(0, 90_000, 9000)
    found = fs.cat_ranges(["bucket/a"] * 10, list(starts), [start + 5000 for start in starts])
    assert (found, len(server.requests)) == ([data[at : at + 5000] for at in starts], 2)


def test_cat_ranges_takes_slices_and_reports_errors_in_place(server, fs):
    server.put("bucket", "a", b"0123456789")
    paths = ["bucket/a", "bucket/missing", "bucket/a", "bucket/a"]
    found = fs.cat_ranges(paths, [-3, 0, 5, None], [None, 1, 2, 99])
    assert isinstance(found.pop(1), FileNotFoundError)
    assert found == [b"789", b"", b"0123456789"]
    with pytest.raises(FileNotFoundError):
        fs.cat_ranges(paths, 0, 1, on_error="raise")
    with pytest.raises(ValueError, match="4 paths, 1 starts"):
        fs.cat_ranges(paths, [0], 1)
