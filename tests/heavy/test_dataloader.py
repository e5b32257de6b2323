"""torch's DataLoader, whose workers are new processes in every epoch.

Each job is a process of its own: a fork server keeps the environment that it started with, and
forking the test process would copy the server's threads and sockets.
"""

# ruff: noqa: F401, F811  # Tests take the imported fixtures as arguments.

import json

import pytest

from tests.heavy import records
from tests.heavy.consumers import bucket, confined_children, downloaded, fresh_warmfs, stores
from tests.support import run_script

pytestmark = [pytest.mark.usefixtures("confined_children"), pytest.mark.timeout(400)]

JOB = """
    import multiprocessing, sys, warnings
    from tests.heavy import records

    warnings.filterwarnings("ignore", "This DataLoader will create")
    warnings.filterwarnings("ignore", ".* is multi-threaded, use of fork")
    multiprocessing.set_forkserver_preload(["torch"])
    top, method, epochs, handles = sys.argv[1:]
    files = None
    if handles == "True":
        import warmfs

        files = [warmfs.open(f"{top}{shard}.bin") for shard in range(records.SHARDS)]
        assert files[0].read(records.RECORD) == records.record(0)
    records.check_epochs(records.Records(top, files), method, int(epochs))
"""


def run_job(bucket, method, epochs, handles=False, **environment):
    size = sum(map(len, bucket.fill(records.shards()).values()))
    run_script(JOB, bucket.url(""), method, epochs, handles, **environment)
    return size


@pytest.mark.parametrize(
    ("bucket", "method"),
    [("gs", "fork"), ("gs", "spawn"), ("gs", "forkserver"), ("s3", "fork")],
    indirect=["bucket"],
)
def test_with_the_shared_tier_each_byte_is_downloaded_once(bucket, tmp_path, method):
    epochs = 2 if method == "spawn" else 3  # Each spawned worker imports torch afresh.
    size = run_job(bucket, method, epochs, WARMFS_SHARED=1, WARMFS_SHARED_DIR=tmp_path / "shared")
    assert downloaded(bucket) == size


@pytest.mark.parametrize("bucket", ["gs"], indirect=True)
def test_without_it_every_epoch_downloads_again(bucket):
    size = run_job(bucket, "fork", 3)
    assert downloaded(bucket) >= 3 * size


@pytest.mark.parametrize("bucket", ["gs"], indirect=True)
@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_workers_read_through_handles_that_the_parent_has_used(bucket, tmp_path, method):
    size = run_job(bucket, method, 2, True, WARMFS_SHARED=1, WARMFS_SHARED_DIR=tmp_path / "shared")
    assert downloaded(bucket) == size


@pytest.mark.parametrize("bucket", ["gs"], indirect=True)
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_the_stats_of_the_job_include_the_workers_of_every_epoch(bucket, method):
    size = sum(map(len, bucket.fill(records.shards()).values()))
    report = "    import json, warmfs; print(json.dumps(warmfs.stats(job=True).as_dict()))"
    stats = json.loads(run_script(JOB + report, bucket.url(""), method, 2, False))
    assert stats["processes"] > 2
    assert stats["bytes_served"] >= 2 * size
    assert stats["http_requests"] == len(bucket.server.requests)
