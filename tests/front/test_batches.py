"""Many small files through `cat` and `iter_files`, most of which one thread reads in a batch."""

import threading

import pytest

import warmfs
from tests.s3_server import S3Server
from tests.support import KIB, MIB, content, eventually, in_threads
from warmfs._core.read import batch
from warmfs._util.extension import transport_problem
from warmfs.plugins._http.pool import connections
from warmfs.testing import Fault

pytestmark = pytest.mark.skipif(bool(transport_problem()), reason="batches need the C extension")

FILES = {f"bucket/é {index:03}+?": content(1000 + index, index) for index in range(300)}
LATE = list(FILES)[250]
"""A file whose turn comes when the batch is running."""


@pytest.fixture
def batched(monkeypatch):
    """The paths that a batch has asked for."""
    paths, finish = [], batch.Batcher._finish

    def spy(self, store, read, stat, data):
        paths.append(read.flight.key[1])
        finish(self, store, read, stat, data)

    monkeypatch.setattr(batch.Batcher, "_finish", spy)
    return paths


@pytest.fixture
def stored(server):
    for path, data in FILES.items():
        server.put(*path.split("/"), data)


@pytest.fixture(params=["cat", "iter_files"])
def read_all(request, fs, gcs_options):
    def iterate():
        files = warmfs.iter_files([f"gs://{path}" for path in FILES], storage_options=gcs_options)
        return {url.removeprefix("gs://"): data for url, data in files}

    # A "?" makes `cat` check that the name is no pattern, which the listing answers.
    return (
        iterate if request.param == "iter_files" else lambda: fs.ls("bucket") and fs.cat([*FILES])
    )


def downloads(server, path=None):
    name = path and path.partition("/")[2]
    return sum(r.kind == "download" and name in (None, r.name) for r in server.requests)


def test_each_file_costs_one_request_and_is_cached(server, stored, fs, read_all, batched):
    warmfs.configure(stat_max_age="1h")
    result = read_all()
    assert (result, list(result)) == (FILES, list(FILES))
    assert len(batched) >= 150
    stats, size = warmfs.stats(), sum(map(len, FILES.values()))
    assert (stats.misses, stats.bytes_fetched, stats.bytes_served) == (300, size, size)
    assert (read_all(), fs.cat_file(LATE), downloads(server)) == (FILES, FILES[LATE], 300)


@pytest.mark.slow
@pytest.mark.parametrize(
    "effect",
    [
        {"status": 503},
        {"reset": True},
        {"cut_after": 100},
        {"flip_bit": True},
        {"wrong_range": True},
        {"hang": 3600},
        {"hang": 3600, "hang_after": 100},
    ],
    ids=str,
)
def test_a_file_that_meets_a_fault_is_read_again(server, stored, read_all, batched, effect):
    is_late = lambda request: request.name == LATE.partition("/")[2]  # noqa: E731
    fault = server.inject(Fault(kind="download", when=is_late, times=1, **effect))
    assert read_all() == FILES
    assert (fault.fired, LATE in batched, downloads(server, LATE)) == (1, True, 2)


@pytest.mark.parametrize("ignore_range", [False, True])
def test_a_large_file_among_small_ones(server, stored, gcs_options, batched, ignore_range):
    server.put(*LATE.split("/"), large := content(3 * MIB))
    server.inject(
        Fault(
            kind="download",
            ignore_range=True,
            times=1,
            when=lambda r: ignore_range and r.name in LATE,
        )
    )
    files = warmfs.iter_files([f"gs://{path}" for path in FILES], storage_options=gcs_options)
    assert [data for _, data in files] == list((FILES | {LATE: large}).values())
    assert LATE in batched
    assert ignore_range or server.bytes_sent == sum(map(len, (FILES | {LATE: large}).values()))


@pytest.mark.slow
def test_missing_and_empty_files_come_in_their_turn(server, fs, batched):
    files = {f"bucket/{index}": content(100, index) for index in range(300)}
    for path, data in (files | {"bucket/200": b""}).items():
        if path != "bucket/210":
            server.put(*path.split("/"), data)
    result = fs.cat(list(files), on_error="return")
    assert isinstance(result.pop("bucket/210"), FileNotFoundError)
    assert result == {path: files[path] for path in result} | {"bucket/200": b""}
    assert (len(result), {"bucket/200", "bucket/210"} <= set(batched)) == (299, True)


def test_large_files_are_not_batched(server, fs, batched):
    paths = [f"bucket/{index}" for index in range(150)]
    for path in paths:
        server.put(*path.split("/"), content(257 * KIB))
    assert set(fs.cat(paths).values()) == {content(257 * KIB)}
    assert batched == []
    assert 150 <= downloads(server) <= 150 + warmfs.stats().hedges  # A busy machine causes some.


def test_threads_that_read_the_same_files_share_the_requests(server, stored, read_all, batched):
    warmfs.configure(stat_max_age="1h")
    assert in_threads(4, lambda _: read_all()) == [FILES] * 4
    assert (downloads(server), bool(batched)) == (300, True)


def test_a_write_during_a_batch_is_seen_at_once(server, stored, fs, read_all, batched):
    warmfs.configure(stat_max_age="1h")
    written = threading.Event()
    is_late = lambda request: request.name == LATE.partition("/")[2]  # noqa: E731
    fault = server.inject(Fault(kind="download", when=is_late, times=1, hang=written, hang_after=9))

    def write():
        eventually(lambda: fault.fired)
        fs.pipe_file(LATE, b"new")
        written.set()

    result = in_threads(2, lambda index: write() if index else read_all())[0]
    assert result[LATE] in (FILES[LATE], b"new")
    assert (LATE in batched, fs.cat_file(LATE)) == (True, b"new")


def test_closing_the_iterator_leaves_nothing_running(server, stored, gcs_options, fs, batched):
    files = warmfs.iter_files([f"gs://{path}" for path in FILES], storage_options=gcs_options)
    while not batched:
        next(files)
    files.close()
    eventually(lambda: not any(slot.user for slot in connections._live()))
    assert downloads(server) < 300
    assert [fs.cat_file(path) for path in FILES] == list(FILES.values())


@pytest.mark.slow
def test_a_batch_is_signed_for_s3_and_verified(batched):
    def damage(response):
        response.set_data(bytes(len(response.get_data())))

    files = {f"bkt/é {index}+": content(100, index) for index in range(90)}
    with S3Server() as server:
        server.client.create_bucket(Bucket="bkt")
        for path, data in files.items():
            server.put(path, data)
        urls = [f"s3://{path}" for path in files]
        found = warmfs.iter_files(urls, in_flight=4, storage_options=server.options)
        result = [next(found)[1] for _ in range(40)]
        server.fail("GET", edit=damage)
        assert result + [data for _, data in found] == list(files.values())
        assert len(batched) > 60
        assert sum(seen.method == "GET" for seen in server.log) == 91
