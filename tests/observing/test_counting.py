"""Every request and every wait is counted, by the stores' own logs."""

import pickle
import threading
import time

import pytest

import warmfs
from tests.s3_server import S3Server
from tests.support import MIB, content, eventually, in_threads
from warmfs.testing import Fault

SLOW = 0.1


def read_many(fs, top):
    fs.pipe({f"{top}/many/{number}": b"x" for number in range(60)})
    fs.cat([f"{top}/many/{number}" for number in range(60)])


def append(fs, top):
    with fs.open(f"{top}/a", "ab") as file:
        file.write(b"more")


def abandon(fs, top):
    with pytest.raises(ZeroDivisionError), fs.open(f"{top}/gone", "wb") as file:
        file.write(bytes(17 * MIB))
        raise ZeroDivisionError


OPERATIONS = [
    lambda fs, top: fs.pipe_file(f"{top}/a", b"data"),
    lambda fs, top: fs.pipe_file(f"{top}/large", content(17 * MIB)),
    append,
    abandon,
    lambda fs, top: fs.cat_file(f"{top}/large"),
    read_many,
    lambda fs, top: fs.exists(f"{top}/missing"),
    lambda fs, top: fs.find(top),
    lambda fs, top: fs.copy(f"{top}/a", f"{top}/b"),
    lambda fs, top: fs.mv(f"{top}/b", f"{top}/c"),
    lambda fs, top: fs.rm(top, recursive=True),
]


def check_operations(fs, top, log):
    for number, operation in enumerate(OPERATIONS):
        before = len(log())
        warmfs.stats(reset=True)
        operation(fs, top)
        counted = warmfs.stats().backends[fs._store.name]
        assert counted.http_requests == len(log()) - before > 0, number
        assert counted.waits > 0, number


@pytest.mark.slow
def test_the_requests_counted_are_those_that_gcs_saw(server, fs):
    def log():
        """The last operation's batch is one request, though its deletes are logged too."""
        kinds = [request.kind for request in server.requests]
        batch = kinds.index("batch") if "batch" in kinds else len(kinds)
        return kinds[:batch] + [kind for kind in kinds[batch:] if kind != "delete"]

    check_operations(fs, "bucket/top", log)


@pytest.mark.slow
def test_the_requests_counted_are_those_that_s3_saw():
    with S3Server() as s3:
        s3.client.create_bucket(Bucket="counted")
        fs = warmfs.filesystem("s3", key="testing", secret="testing", endpoint_url=s3.url)
        check_operations(fs, "counted/top", lambda: s3.log)


@pytest.mark.slow
def test_retries_and_hedges_are_requests_too(server, fs):
    server.inject(Fault(kind="upload", status=429, times=2))
    server.inject(Fault(kind="download", hang=3, times=1))
    fs.pipe_file("bucket/a", b"data")
    assert fs.cat_file("bucket/a") == b"data"
    stats = warmfs.stats()
    assert (stats.retries, stats.throttles, stats.hedges) == (2, 2, 1)
    assert stats.http_requests == len(server.requests) == 5
    assert stats.requests == 2  # As ever, without the uploads.
    assert "requests    5 (2 retries, 2 throttled, 1 hedges" in str(stats)


@pytest.mark.parametrize(
    ("kind", "field", "operation"),
    [
        ("upload", "write_wait_seconds", lambda fs: fs.pipe_file("bucket/b", b"data")),
        ("download", "read_wait_seconds", lambda fs: fs.cat_file("bucket/a")),
        ("list", "list_wait_seconds", lambda fs: fs.ls("bucket")),
        ("stat", "wait_seconds", lambda fs: fs.info("bucket/a")),
        ("delete", "wait_seconds", lambda fs: fs.rm_file("bucket/a")),
    ],
)
def test_a_wait_is_counted_once_under_its_kind(server, fs, kind, field, operation):
    server.put("bucket", "a", b"data")
    server.inject(Fault(kind=kind, hang=SLOW))
    began = time.perf_counter()
    operation(fs)
    elapsed, stats = time.perf_counter() - began, warmfs.stats()
    assert SLOW <= getattr(stats, field) <= stats.wait_seconds <= elapsed


@pytest.mark.slow
@pytest.mark.parametrize("shared", [False, True])
def test_waiting_for_the_request_of_another_thread_counts(server, fs, tmp_path, shared):
    warmfs.configure(shared=shared, shared_dir=tmp_path)
    server.put("bucket", "a", b"data")
    server.inject(Fault(kind="download", hang=0.5))
    in_threads(4, lambda _: fs.cat_file("bucket/a"))
    assert len(server.requests) == 1
    assert warmfs.stats().wait_seconds > 1


@pytest.mark.slow
def test_waiting_for_the_download_of_another_process_counts(server, jobs):
    jobs.fill(1)
    server.inject(Fault(kind="download", hang=0.7))
    [stats] = jobs.run("in_workers('fork', read_each, [paths(1)] * 3); report()", WARMFS_SHARED=1)
    assert len(server.requests) == 1 + stats["hedges"]
    assert stats["wait_seconds"] > 1


@pytest.mark.parametrize("kind", ["download", "upload"])
def test_a_wait_shows_before_it_ends(server, fs, kind):
    server.put("bucket", "a", b"data")
    server.inject(Fault(kind=kind, hang=(release := threading.Event())))
    thread = threading.Thread(target=lambda: fs.pipe_file("bucket/b", fs.cat_file("bucket/a")))
    began = time.perf_counter()
    thread.start()
    field = "read_wait_seconds" if kind == "download" else "write_wait_seconds"
    eventually(lambda: getattr(warmfs.stats(), field) > 0.3)
    release.set()
    thread.join()
    assert warmfs.stats().wait_seconds <= time.perf_counter() - began


def test_files_that_are_read_in_a_batch_are_waited_for(server, fs):
    names = [f"bucket/{number}" for number in range(200)]
    for name in names:
        server.put(*name.split("/"), b"x")
    server.inject(Fault(kind="download", hang=0.02))
    for _ in warmfs.iter_files([f"gs://{n}" for n in names], storage_options=fs.storage_options):
        pass
    stats = warmfs.stats()
    assert (stats.opens, stats.waits, stats.serial_waits) == (200, 200, 0)
    assert stats.read_wait_seconds >= 200 * 0.02


def test_the_parts_of_an_upload_are_no_waits_while_the_program_goes_on(server, fs):
    release = threading.Event()
    with fs.open("bucket/a", "wb") as file:
        fault = server.inject(Fault(when=lambda r: r.method == "PUT", hang=release))
        file.write(bytes(17 * MIB))
        eventually(lambda: fault.fired)
        before = warmfs.stats().waits
        release.set()
        eventually(lambda: any(r.method == "PUT" and r.status for r in server.requests))
        assert warmfs.stats().waits == before


def test_stats_that_an_earlier_release_pickled_still_load():
    class Earlier:
        def __reduce__(self):
            return object.__new__, (warmfs.Stats,), (None, {"hits": 3, "backends": {}})

    stats = pickle.loads(pickle.dumps(Earlier()))
    assert stats == warmfs.Stats(3)
    assert pickle.loads(pickle.dumps(warmfs.Stats(opens=2))).opens == 2
