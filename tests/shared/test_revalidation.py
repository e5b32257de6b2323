"""One listing checks many cached files, within the promises on staleness and on access."""

import os
import random
import tempfile
import threading
import time
from collections import Counter

import pytest

import warmfs
from tests.support import content, eventually, finish, in_threads, run_script, start_script
from warmfs._core.revalidation import pages, policy
from warmfs._core.runtime import runtime
from warmfs.testing import Fault, GCSServer

PAGE = 100
FILES = {f"bucket/train/{n % 7}/{n:03}.jpg": content(500, n) for n in range(3 * PAGE - 10)}
SHUFFLED = random.Random(0).sample(sorted(FILES), len(FILES))
FIRST = min(FILES)
WORKER = """
    import sys, time, warmfs
    time.time = lambda real=time.time: real() + 1000
    fs = warmfs.filesystem("gs", token="anon", endpoint_url=sys.argv[1])
    print(sum(len(fs.open(path).read()) for path in sys.argv[2:]))
"""


@pytest.fixture
def server():
    with GCSServer(page_size=PAGE) as server:
        for path, data in FILES.items():
            server.put(*path.split("/", 1), data)
        yield server


@pytest.fixture(params=["shared", "private"])
def later(request, monkeypatch):
    """Call it to let seconds pass. `stat_max_age` is 100, so that real ones do not count."""
    monkeypatch.setattr(pages, "_WAIT_SECONDS", 20)
    memory = "/dev/shm" if os.path.isdir("/dev/shm") else None
    with tempfile.TemporaryDirectory(dir=memory) as top:
        shared = request.param == "shared"
        warmfs.configure(shared=shared, shared_dir=f"{top}/cache", stat_max_age=100)
        ahead, caches = [0], runtime.caches
        monkeypatch.setattr(time, "time", lambda real=time.time: real() + ahead[0])
        for cache in (caches.stats, caches.listings, caches.versions.pages):
            cache._clock = lambda: time.monotonic() + ahead[0]

        def later(seconds):
            settle()
            ahead[0] += seconds

        yield later
        settle()


def settle():
    eventually(lambda: not runtime.caches.versions._running)


def epoch(server, fs, order=SHUFFLED, files=FILES, by_handle=False):
    """The requests that it takes to read the files."""
    server.clear_log()
    for path in order:
        assert (fs.open(path).read() if by_handle else fs.cat_file(path)) == files[path]
    settle()
    return Counter(request.kind for request in server.requests)


@pytest.mark.parametrize("by_handle", [False, True])
@pytest.mark.parametrize("order", [SHUFFLED, sorted(FILES)], ids=["shuffled", "sorted"])
def test_later_epochs_take_a_few_listings(server, fs, later, order, by_handle):
    assert epoch(server, fs, order) == {"download": len(FILES)}
    for _ in range(2):
        later(101)
        requests = epoch(server, fs, order, by_handle=by_handle)
        assert requests.keys() == {"list", "stat"}
        assert requests["list"] <= 6
        assert requests["stat"] <= 12
    assert epoch(server, fs, order, by_handle=by_handle) == {}


@pytest.mark.slow
def test_threads_share_the_listings(server, fs, later):
    fs.cat(SHUFFLED)
    later(101)
    server.clear_log()
    assert fs.cat(SHUFFLED) == FILES
    assert len(server.requests) < 40


@pytest.mark.slow
@pytest.mark.parametrize("later", ["shared"], indirect=True)
def test_one_listing_serves_every_worker(server, fs, later):
    epoch(server, fs)
    server.clear_log()
    workers = [start_script(WORKER, server.url, *SHUFFLED[n::3]) for n in range(3)]
    assert sum(int(finish(worker)) for worker in workers) == 500 * len(FILES)
    assert 3 <= sum(request.kind == "list" for request in server.requests) <= 6
    assert server.bytes_sent == 0
    server.clear_log()
    assert int(run_script(WORKER, server.url, *SHUFFLED)) == 500 * len(FILES)
    assert server.requests == []


def test_s3_is_checked_by_listings_too(server, later):
    fs = warmfs.filesystem("s3", key="testing", secret="testing", endpoint_url=server.url)
    epoch(server, fs)
    later(101)
    server.put("bucket", SHUFFLED[-1].removeprefix("bucket/"), b"new")
    requests = epoch(server, fs, files=FILES | {SHUFFLED[-1]: b"new"})
    assert requests["download"] == 1
    assert requests.total() < 20


def test_changed_and_deleted_files_are_noticed(server, fs, later):
    epoch(server, fs)
    later(101)
    *others, changed, deleted = SHUFFLED
    server.put("bucket", changed.removeprefix("bucket/"), new := content(500, -1000))
    server.delete("bucket", deleted.removeprefix("bucket/"))
    assert epoch(server, fs, others)["list"]
    assert fs.cat_file(changed) == new
    with pytest.raises(FileNotFoundError):
        fs.open(deleted)


@pytest.mark.parametrize("by_handle", [False, True])
def test_a_listing_is_as_old_as_its_request(server, fs, later, monkeypatch, by_handle):
    epoch(server, fs)
    later(101)
    real = time.time
    slow = Fault(kind="list", before=lambda: monkeypatch.setattr(time, "time", lambda: real() + 60))
    server.inject(slow)
    epoch(server, fs, sorted(FILES)[1:20])
    assert slow.fired == 1
    path = sorted(FILES)[25]
    server.put("bucket", path.removeprefix("bucket/"), b"new")
    later(41)
    epoch(server, fs, [path], {path: b"new"}, by_handle)


def test_a_use_makes_a_listing_no_younger(server, fs, later):
    epoch(server, fs)
    later(101)
    epoch(server, fs, SHUFFLED[:-1])
    path = SHUFFLED[-1]
    server.put("bucket", path.removeprefix("bucket/"), b"new")
    later(70)
    assert epoch(server, fs, [path], by_handle=True) == {}
    later(31)
    assert fs.open(path).read() == b"new"


@pytest.mark.slow
def test_own_writes_and_refreshes_show_at_once(server, fs, later):
    epoch(server, fs)
    later(101)
    epoch(server, fs, SHUFFLED[:-3])
    written, refreshed, invalidated = SHUFFLED[-3:]
    fs.pipe_file(written, b"own")
    assert fs.cat_file(written) == b"own"
    for path, argument in [(refreshed, refreshed), (invalidated, None)]:
        server.put("bucket", path.removeprefix("bucket/"), b"new")
        fs.invalidate_cache(argument)
        assert fs.cat_file(path) == b"new"


@pytest.mark.slow
def test_a_listing_in_use_is_renewed_before_it_expires(server, fs, later):
    epoch(server, fs)
    later(101)
    epoch(server, fs)
    later(80)
    requests = epoch(server, fs)
    assert requests["list"] == requests["stat"] >= 3
    later(40)
    assert epoch(server, fs, by_handle=True).total() < 3


@pytest.mark.slow
def test_without_the_right_to_list_each_file_is_checked(server, later):
    server.grant("reader", "bucket", "get")
    fs = warmfs.filesystem("gs", token="reader", endpoint_url=server.url)
    epoch(server, fs)
    later(101)
    requests = epoch(server, fs)
    assert requests["list"] == 1
    assert len(FILES) <= requests["stat"] <= len(FILES) + 1


@pytest.mark.slow
def test_the_right_to_list_does_not_keep_files_readable(server, later):
    server.grant("reader", "bucket", "get", "list")
    fs = warmfs.filesystem("gs", token="reader", endpoint_url=server.url)
    epoch(server, fs)
    later(101)
    assert epoch(server, fs)["list"]
    server.grant("reader", "bucket", "list")
    later(101)
    for path in SHUFFLED[:30]:
        with pytest.raises(PermissionError):
            fs.cat_file(path)


def test_a_listing_opens_nothing_to_other_credentials(server, later):
    server.grant("reader", "bucket", "get", "list")
    server.grant("lister", "bucket", "list")
    reader, lister = (
        warmfs.filesystem("gs", token=name, endpoint_url=server.url)
        for name in ("reader", "lister")
    )
    epoch(server, reader)
    later(101)
    epoch(server, reader)
    for path in SHUFFLED[:30]:
        with pytest.raises(PermissionError):
            lister.cat_file(path)


def test_a_listing_that_hangs_holds_nobody_up(server, fs, later, monkeypatch):
    epoch(server, fs)
    later(101)
    monkeypatch.setattr(pages, "_WAIT_SECONDS", 0.01)
    server.inject(Fault(kind="list", hang=(released := threading.Event())))
    try:
        found = in_threads(12, lambda n: fs.cat_file(SHUFFLED[n]))
    finally:
        released.set()
    assert found == [FILES[path] for path in SHUFFLED[:12]]


def test_a_few_files_are_checked_singly(server, fs, later):
    few = SHUFFLED[:3]
    epoch(server, fs, few)
    for _ in range(3):
        later(101)
        assert epoch(server, fs, few) == {"stat": 3}


def test_files_that_are_refreshed_one_by_one_are_checked_singly(server, fs, later):
    epoch(server, fs)
    server.clear_log()
    for path in SHUFFLED[:20]:
        fs.invalidate_cache(path)
        assert fs.cat_file(path) == FILES[path]
    assert [request.kind for request in server.requests] == ["stat"] * 20


def test_a_filesystem_can_do_without(server, fs, gcs_options, later):
    epoch(server, fs)
    later(101)
    epoch(server, fs, SHUFFLED[20:])
    singly = warmfs.filesystem("gs", use_listings_cache=False, **gcs_options)
    assert epoch(server, singly, SHUFFLED[:20]) == {"stat": 20}


def test_listings_that_spare_no_checks_dwindle():
    planner, listings = policy.ListingPlanner(), 0
    for n in range(64_000):
        planner.note_check(f"b/d/{n}", now=n)
        listings += planner.spend()
    assert listings <= 1000 + 32


def test_a_page_starts_near_files_that_are_read_in_order():
    planner = policy.ListingPlanner()
    for n in range(500_121, 500_125):
        assert planner.choose(f"b/d/{n}", 0, 5) is None
        planner.note_check(f"b/d/{n}", 0)
    assert planner.choose("b/d/500124", 0, 5) == ("b/d", "b/d/50012")
