"""What stats and listings cost, when they are freed, and who may wait for them."""

import copy
import gc
import itertools
import math
import os
import pickle
import sys
import threading
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime

import pytest
from fsspec.implementations.memory import MemoryFileSystem

import warmfs
from tests.bytecodes import interrupt, run_with_handler
from tests.support import eventually
from warmfs._core import invalidations
from warmfs._core.endpoint import endpoints
from warmfs._core.listing.cache import Listing
from warmfs._core.runtime import runtime
from warmfs._util.reentry import entry_point
from warmfs.cache._shared import SharedTier
from warmfs.plugins import Checksum, FileStat
from warmfs.testing import Fault


def kinds(server):
    found = [request.kind for request in server.requests]
    server.clear_log()
    return found


def python_calls(work):
    """The calls that `work` makes, on this thread, to functions written in Python."""
    events, previous = [], sys.getprofile()
    gc.collect()
    sys.setprofile(lambda frame, event, argument: events.append(event))
    try:
        work()
    finally:
        sys.setprofile(previous)
    return events.count("call") - 1


def reentered(work):
    return entry_point(entry_point(work))()


@pytest.fixture
def patient(gcs_options):
    return warmfs.filesystem("gs", cache_timeout=math.inf, **gcs_options)


@pytest.mark.slow
def test_a_listed_key_costs_at_most_400_bytes(server, patient):
    names = [f"datasets/train/image_{number:08}.jpg" for number in range(2000)]
    for name in names:
        server.put("bucket", name, name.encode())
    patient.ls("bucket/datasets/train")
    warmfs.clear_cache()
    tracemalloc.start()
    try:
        assert len(patient.ls("bucket/datasets/train")) == len(names)
        assert all(patient.size(f"bucket/{name}") == len(name) for name in names)
        assert kinds(server).count("stat") == 0
        gc.collect()
        held = tracemalloc.get_traced_memory()[0]
        warmfs.clear_cache()
        cached = held - tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert 100 < cached / len(names) <= 400


def test_packing_changes_no_stat():
    details = {"when": datetime(2020, 1, 2, tzinfo=UTC), "metadata": {"\udc80": "é"}}
    stats = [
        FileStat(f"d/{n:03}", n << 40, f"v{n}", -n, False, n % 2 == 0, Checksum("crc32", n), d)
        for n in range(130)
        for d in [details | {"n": n}]
    ]
    stats += [
        FileStat("d/x", partial=True),
        FileStat("d/x", is_dir=True),
        FileStat("d/y", is_dir=True),
    ]
    listing = Listing(stats, 0.0)
    listing.pack()
    assert listing.stats()[0] is not stats[0]
    assert listing.stats() == stats and stats == listing.stats()
    assert [listing.file(stat.path) for stat in stats] == [*stats[:-2], stats[-3], None]
    assert listing.file("d/") is listing.file("e") is None
    for clone in (pickle.loads(pickle.dumps(listing.stats())), copy.deepcopy(listing.stats())):
        assert clone == stats and type(clone[0]) is FileStat
    assert replace(listing.file("d/001"), size=1) == replace(stats[1], size=1)


def test_details_that_cannot_be_packed_are_kept():
    stats = [FileStat("a", details={"lock": threading.Lock()})]
    listing = Listing(stats, 0.0)
    listing.pack()
    assert listing.stats() == stats


@pytest.mark.parametrize(
    "listing",
    [
        lambda fs: fs.ls("bucket/d/e"),
        lambda fs: fs.find("bucket"),
        lambda fs: fs.glob("bucket/d/e/fi*"),
        lambda fs: fs.glob("bucket/d*/**"),
        lambda fs: list(fs.walk("bucket", refresh=True)),
    ],
    ids=["ls", "find", "prefix", "recursive_prefix", "walk"],
)
def test_every_kind_of_listing_answers_stats_and_replaces_older_ones(server, patient, listing):
    server.put("bucket", "d/e/file", b"old")
    patient.info("bucket/d/e/file")
    server.put("bucket", "d/e/file", b"newer")
    listing(patient)
    patient.pipe_file("bucket/d/e/beside", b"")
    server.clear_log()
    info = patient.info("bucket/d/e/file")
    assert (info["size"], kinds(server)) == (5, [])
    assert info == patient.info("bucket/d/e/file", refresh=True)


def test_the_latest_listing_answers(server, patient):
    for data, listing in ((b"1", patient.ls), (b"22", patient.find)):
        server.put("bucket", "d/a", data)
        listing("bucket/d")
        assert patient.size("bucket/d/a") == len(data)
    server.put("bucket", "d/a", b"333")
    patient.glob("bucket/d/a*")
    assert patient.size("bucket/d/a") == 3


def test_a_listing_answers_only_its_own_credentials(server):
    server.put("bucket", "a", b"")
    server.grant("alice", "bucket", "list")
    alice, bob = (warmfs.filesystem("gs", token=t, endpoint_url=server.url) for t in ("alice", "b"))
    assert alice.ls("bucket") == ["bucket/a"]
    with pytest.raises(PermissionError):
        bob.size("bucket/a")


def test_listings_count_towards_stat_max_entries(server, patient):
    warmfs.configure(stat_max_entries=25)
    for directory, count in {"a": 10, "b": 10, "c": 10, "large": 26}.items():
        for number in range(count):
            server.put("bucket", f"{directory}/{number}", b"")
        assert len(patient.ls(f"bucket/{directory}")) == count
    for directory, requests in {"large": ["list"], "c": [], "b": [], "a": ["list"]}.items():
        server.clear_log()
        patient.ls(f"bucket/{directory}")
        assert kinds(server) == requests


@pytest.mark.slow
def test_an_idle_process_frees_expired_stats_and_listings(server, fs):
    caches, now = runtime.caches, [0]
    caches.stats._clock = caches.listings._clock = lambda: now[0]
    server.put("bucket", "a", b""), server.put("bucket", "d/b", b"")
    fs.info("bucket/a"), fs.ls("bucket/d")
    assert (len(caches.stats), len(caches.listings)) == (1, 1)
    now[0] = 5.1
    eventually(lambda: not caches.stats._entries and not caches.listings._entries)


@pytest.mark.slow
@pytest.mark.parametrize("shared", [False, True])
def test_a_write_costs_the_same_however_many_identities_there_are(server, fs, tmp_path, shared):
    warmfs.configure(shared=shared, shared_dir=tmp_path / "shared")
    others, costs = [], []

    def change():
        with fs._store.changing("bucket/a/b/c"):
            pass

    for count in (10, 200):
        for number in range(count):
            others.append(warmfs.filesystem("gs", token=f"t{number}", endpoint_url=server.url))
        change()
        costs.append(python_calls(change))
    assert costs[1] == costs[0]


@pytest.mark.slow
def test_a_miss_takes_few_calls_however_full_the_cache_is(patient):
    warmfs.configure(stat_max_entries=1000)
    store, stat = patient._store, FileStat("bucket/a")
    names = (f"bucket/{number}" for number in itertools.count())
    for count in (1, 3000):
        for name in itertools.islice(names, count):
            store.lookup(name, None, bool, lambda _: stat)
        name = next(names)
        assert python_calls(lambda name=name: store.lookup(name, None, bool, lambda _: stat)) <= 24
    assert len(runtime.caches.stats) == 1000


def test_dropped_filesystems_and_their_endpoints_are_freed(server):
    memory = MemoryFileSystem()
    memory.pipe_file("/dropped/a", b"data")
    options = {"endpoint_url": server.url, "skip_instance_cache": True}
    dropped = [warmfs.wrap(memory, cache_key=f"key{number}") for number in range(5)]
    for fs in dropped:
        assert fs.size("/dropped/a") == 4 and fs.ls("/dropped")
    memory.rm("/dropped", recursive=True)
    dropped.append(warmfs.filesystem("gs", token="anon", **options))
    dropped[-1].pipe_file("bucket/a", b""), dropped[-1].info("bucket/a")
    assert len(endpoints) == 6
    stores = [weakref.ref(fs._store) for fs in dropped]
    del fs, dropped

    def is_freed():
        gc.collect()
        return not endpoints and not any(store() for store in stores)

    eventually(is_freed)


@pytest.mark.slow
def test_a_write_by_a_dropped_filesystem_still_shows(server, gcs_options):
    def connect():
        gc.collect()
        return warmfs.filesystem("gs", cache_timeout=3600, skip_instance_cache=True, **gcs_options)

    server.put("bucket", "a", b"1"), server.put("bucket", "b", b"1")
    connect().ls("bucket")
    connect().pipe_file("bucket/a", b"22")
    server.clear_log()
    assert (connect().size("bucket/a"), connect().size("bucket/b")) == (2, 1)
    assert kinds(server) == ["stat"]


def test_invalidations_stay_within_their_limit_and_none_is_lost(server, patient, monkeypatch):
    monkeypatch.setattr(invalidations, "MAX_STAMPS", 10)
    server.put("bucket", "a", b"1")
    assert patient.size("bucket/a") == 1
    patient.pipe_file("bucket/a", b"22")
    for number in range(30):
        patient._store.forget(f"bucket/{number}")
        assert len(runtime.invalidations._stamps) <= 10
    assert patient.size("bucket/a") == 2


@pytest.mark.slow
@pytest.mark.parametrize(("question", "kind"), [("size", "stat"), ("ls", "list")])
def test_a_callers_timeout_is_its_own(server, gcs_options, question, kind):
    server.put("bucket", "d/a", b"data")
    path, answer = ("bucket/d/a", 4) if question == "size" else ("bucket/d", ["bucket/d/a"])
    short, long = (warmfs.filesystem("gs", timeout=t, **gcs_options) for t in (0.5, 600))
    warmfs.configure(stat_max_age=3600)
    for order in ((short, long), (long, short)):
        warmfs.clear_cache(), server.clear_log()
        server.inject(Fault(kind=kind, status=500))
        with ThreadPoolExecutor(2) as pool:
            try:
                asking = {}
                for fs in order:
                    asking[fs] = pool.submit(getattr(fs, question), path)
                    eventually(lambda: server.requests)
                assert isinstance(asking[short].exception(60), TimeoutError)
            finally:
                server.clear_faults()
            assert asking[long].result() == answer


def test_a_reentered_call_leaves_the_shared_tier_alone(server, patient, tmp_path, monkeypatch):
    warmfs.configure(shared=True, shared_dir=tmp_path / "shared")
    store = patient._store
    server.put("bucket", "a", b"1")
    assert store.stat("bucket/a").size == 1

    def handler():
        with store.changing("bucket/a"):
            server.put("bucket", "a", b"22")
        return store.stat("bucket/a").size

    with monkeypatch.context() as patch:
        for name in ("exclusive", "get_record", "set_record"):
            patch.setattr(SharedTier, name, None)
        assert reentered(handler) == 2
    runtime.caches.stats.clear()
    assert store.stat("bucket/a").size == 2  # The old record is still there, and is passed over.


def test_a_reentered_call_leaves_the_opening_of_the_shared_tier_for_later(tmp_path):
    folder = tmp_path / "shared"
    assert reentered(lambda: warmfs.configure(shared=True, shared_dir=folder)).shared
    assert not folder.exists()
    assert runtime.caches.blocks.shared.path == str(folder)


def test_an_interrupt_at_any_bytecode_of_a_change_leaves_nothing_stale(patient):
    store, size = patient._store, [0]

    def look():
        return store.lookup("bucket/a", None, bool, lambda _: FileStat("bucket/a", size[0])).size

    def change():
        with store.changing("bucket/a"):
            size[0] += 1

    files = ("_core/store.py", "_core/invalidations.py", "/contextlib.py")
    for step in itertools.count():
        assert look() == size[0]
        with suppress(KeyboardInterrupt):
            assert not run_with_handler(step, interrupt, change, files)
            break
    assert step > 100


@pytest.mark.slow
def test_configure_at_any_bytecode_of_configure_loses_neither_change():
    for step in itertools.count():
        runtime.reset()
        inner, outer = (
            lambda: warmfs.configure(stat_max_age=7),
            lambda: warmfs.configure(stat_max_entries=9),
        )
        if not run_with_handler(step, inner, outer, ("_core/runtime.py",)):
            break
        settings = warmfs.configure()
        assert (settings.stat_max_age, settings.stat_max_entries) == (7, 9)
        assert os.environ["WARMFS_STAT_MAX_AGE"] == "7.0"
        assert os.environ["WARMFS_STAT_MAX_ENTRIES"] == "9"
    assert step > 100


@pytest.mark.slow
def test_an_interrupted_configure_changes_everything_or_nothing():
    for step in itertools.count():
        runtime.reset()
        before = warmfs.configure().stat_max_age
        with suppress(KeyboardInterrupt):
            files = ("_core/runtime.py",)
            assert not run_with_handler(
                step, interrupt, lambda: warmfs.configure(stat_max_age=7), files
            )
            break
        state = (runtime.caches.settings.stat_max_age, os.environ.get("WARMFS_STAT_MAX_AGE"))
        assert state in ((before, None), (7, "7.0"))
        assert warmfs.configure(stat_max_entries=9).stat_max_age == state[0]
    assert step > 100
