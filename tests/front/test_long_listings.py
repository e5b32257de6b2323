"""A long listing is fetched in parallel ranges, and yields its entries as their pages arrive."""

import hashlib
import os
import random
import threading
from bisect import bisect_right

import pytest

import warmfs
from tests.support import start_script
from warmfs._core.listing.partition import Partition
from warmfs.plugins import FileStat, ListRequest
from warmfs.testing import Fault, GCSServer

COUNT = 100_000
RNG = random.Random(0)
LAYOUTS = {
    "numbers": lambda n: f"{n:07}",
    "unpadded": lambda n: f"image_train_{n}.jpg",
    "hashes": lambda n: hashlib.md5(b"%d" % n).hexdigest(),
    "classes": lambda n: f"n{n // 130 * 7919 % 10**6:08}/image_{n % 130}.JPEG",
    "dates": lambda n: f"day={2000 + n // 3000}-{n // 250 % 12 + 1:02}/part-{n % 250:05}.parquet",
    "chinese": lambda n: "".join(chr(0x4E00 + n // 50**k % 50) for k in (2, 1, 0)),
}


def simulate(keys, page, honours_start=True):
    """The keys that a partition yields, its requests, and the round trips that they take."""
    partition, found, requests, rounds, positions = Partition("b/d/"), [], 0, 0, {}
    while parts := [part for part in partition.ranges if not part.done]:
        rounds += 1
        for part in parts:
            at = positions.get(part, bisect_right(keys, part.after) if honours_start else 0)
            positions[part], requests = at + page, requests + 1
            entries = [FileStat(key) for key in keys[at : at + page]]
            found += partition.accept(part, entries, at + page >= len(keys))
    return sorted(stat.path for stat in found), requests, rounds


@pytest.fixture(autouse=True)
def short_pages(monkeypatch):
    monkeypatch.setattr("warmfs._core.listing.partition.MIN_ENTRIES", 30)


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_usual_names_take_a_fraction_of_the_round_trips_and_few_more_requests(layout):
    keys = sorted(f"b/d/{LAYOUTS[layout](n)}" for n in range(COUNT))
    found, requests, rounds = simulate(keys, page=100)
    assert found == keys
    assert requests <= 1000 * 1.34 + 8
    assert rounds <= 1000 / 4


@pytest.mark.parametrize("honours_start", [True, False])
def test_any_names_come_once_each(honours_start):
    for seed in range(40):
        rng = random.Random(seed)
        letters = rng.choice(["01", "ab/", "09azAZ-./ é😀", "a!"])
        names = {"".join(rng.choices(letters, k=rng.randint(1, 12))) for _ in range(600)}
        keys = sorted(f"b/d/{name}" for name in names)
        found, requests, _ = simulate(keys, 7, honours_start)
        assert found == keys
        assert requests <= len(keys) / 7 * (1.34 if honours_start else 2) + 10


def test_a_store_that_lists_in_no_order_is_not_divided():
    keys = [f"b/d/{n:05}" for n in RNG.sample(range(5000), 5000)]
    assert simulate(keys, 10)[:2] == (sorted(keys), 500)


NAMES = [f"d/{n:04}" for n in range(0, 3000, 5)] + [
    *(f"d/{n:04}{end}" for n in range(0, 3000, 100) for end in ("/x", "/y/z", "-a", "!")),
    *(f"d/{n:02}{end}" for n in range(30) for end in ("", "/in")),  # Where the boundaries fall.
]


@pytest.fixture
def server():
    with GCSServer(page_size=10) as server:
        for name in [*NAMES, "c", "d0", "e/1"]:
            server.put("bucket", name, name.encode())
        yield server


@pytest.fixture(params=["gs", "s3"])
def fs(request, server):
    keys = {"token": "anon"} if request.param == "gs" else {"key": "testing", "secret": "testing"}
    return warmfs.filesystem(request.param, endpoint_url=server.url, **keys)


PATHS = sorted(f"bucket/{name}" for name in NAMES)


@pytest.mark.slow
def test_find_ls_and_glob_give_what_one_page_after_another_would(server, fs, monkeypatch):
    def listings():
        warmfs.clear_cache()
        return fs.find("bucket/d", detail=True), fs.ls("bucket/d", True), fs.glob("bucket/d/1*")

    parallel = listings()
    starts = [r for r in server.requests if r.query.keys() & {"startOffset", "start-after"}]
    assert len(starts) > 20
    assert list(parallel[0]) == PATHS
    monkeypatch.setattr("warmfs._core.listing.partition.MIN_ENTRIES", COUNT)
    assert parallel == listings()


@pytest.mark.slow
def test_entries_that_are_packed_as_they_arrive_are_the_same(fs, monkeypatch):
    plain = fs.find("bucket/d", detail=True)
    monkeypatch.setattr("warmfs._core.listing.loader._UNPACKED_ENTRIES", 50)
    assert fs.find("bucket/d", detail=True, refresh=True) == plain
    assert fs.find("bucket/d", detail=True) == plain


@pytest.mark.slow
def test_a_listing_too_long_to_cache_asks_for_names_only_if_they_are_enough(server, fs):
    def listings():
        return (
            fs.find("bucket/d"),
            fs.ls("bucket/d"),
            fs.glob("bucket/d/**"),
            [*fs.walk("bucket/d")],
        )

    names, details = listings(), fs.find("bucket/d", detail=True)
    warmfs.configure(stat_max_entries=50)
    server.clear_log()
    assert listings() == names
    asked = {request.query.get("fields", "").endswith("(name)") for request in server.requests}
    assert (True in asked) == (fs._store.name != "s3")
    assert fs.find("bucket/d", detail=True) == details
    fs.find("bucket/d")
    assert fs.size(PATHS[-1]) == len(PATHS[-1]) - len("bucket/")


@pytest.mark.slow
def test_the_error_of_any_part_is_raised(server, fs):
    server.inject(Fault(kind="list", skip=30, times=1, status=403))
    with pytest.raises(PermissionError):
        fs.find("bucket/d")
    server.inject(Fault(kind="list", every=7, status=503))
    assert fs.find("bucket/d") == PATHS


def test_pages_come_in_order_and_only_as_they_are_asked_for(server, fs):
    pages = fs._names.iter_ls("bucket/d", recursive=True)
    first = next(pages)
    assert len(server.requests) == 1
    assert [stat.path for page in [first, *pages] for stat in page] == PATHS


@pytest.mark.slow
def test_a_forked_child_goes_on_with_a_listing(fs):
    entries = fs._names.iter_entries(ListRequest("bucket/d", recursive=True))
    first = [next(entries) for _ in range(200)]
    if (child := os.fork()) == 0:
        try:
            os._exit(sorted(stat.path for stat in [*first, *entries]) != PATHS)
        finally:
            os._exit(1)
    assert sorted(stat.path for stat in [*first, *entries]) == PATHS
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.slow
def test_the_command_prints_names_before_the_listing_has_ended(server):
    server.inject(Fault(kind="list", skip=1, hang=(released := threading.Event())))
    options = ["-o", "token=anon", "-o", f"endpoint_url={server.url}"]
    source = "import runpy; runpy.run_module('warmfs', run_name='__main__')"
    command = start_script(source, "ls", "-r", *options, "gs://bucket/d")
    try:
        first = command.stdout.readline()
    finally:
        released.set()
    assert (first + command.stdout.read()).splitlines() == [f"gs://{path}" for path in PATHS]
    assert command.communicate()[1] == ""
