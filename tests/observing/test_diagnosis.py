"""Each cause on a workload that has it, and silence once its remedy is applied."""

import re

import pytest

from tests.support import KIB, MIB, content
from warmfs._observing.diagnosis import Evidence, diagnose
from warmfs._observing.sample import Downloads, DownloadSample
from warmfs._stats import Counters
from warmfs.testing import Fault

LATENCY = 0.03


@pytest.fixture
def cause(server, jobs):
    def run(source, **environment):
        server.inject(Fault(hang=LATENCY))  # After any fault of the test's own.
        [jobs.last] = jobs.run(f"{source}\nreport()", **environment)
        return jobs.last["diagnosis"]

    return run


def remedy(sentence):
    return dict(re.findall(r"(WARMFS_\w+)=(\w+)", sentence))


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
def test_one_file_at_a_time(jobs, cause, workers):
    jobs.fill(40)
    sentence = cause(f"epochs(1, 40, {workers}, read_each)")
    assert sentence.startswith("Files are read one at a time") and "iter_files" in sentence


@pytest.mark.slow
@pytest.mark.parametrize("way", ["read_together", "read_on_threads", "read_ahead_of_slow_steps"])
def test_files_that_are_fetched_together_or_ahead_are_healthy(jobs, cause, way):
    jobs.fill(40)
    assert cause(f"epochs(1, 40, 0, {way})") is None


@pytest.mark.slow
def test_a_stream_and_a_save_are_healthy(server, cause):
    server.put("bucket", "large", content(30 * MIB))
    source = """
with filesystem().open("bucket/large") as file:
    while file.read(100_000):
        pass
for number in range(20):
    filesystem().pipe_file(f"bucket/out/{number}", b"data")
"""
    assert cause(source) is None


@pytest.mark.slow
@pytest.mark.parametrize("max_bytes", ["1GiB", "2MiB"])
def test_workers_that_do_not_share(jobs, cause, max_bytes):
    jobs.fill(60, 50 * KIB)
    sentence = cause("epochs(3, 60, 2)", WARMFS_MAX_BYTES=max_bytes)
    assert sentence.startswith("The workers do not share a cache, so 67% of")
    assert ("WARMFS_MAX_BYTES" in remedy(sentence)) == (max_bytes == "2MiB")
    assert cause("epochs(3, 60, 2)", **{"WARMFS_MAX_BYTES": max_bytes} | remedy(sentence)) is None
    assert jobs.last["bytes_fetched"] == pytest.approx(60 * 50 * KIB, rel=0.1)


@pytest.mark.slow
def test_workers_that_each_read_their_own_part_once_are_healthy(jobs, cause):
    jobs.fill(60)
    assert cause("epochs(1, 60, 3)") is None


@pytest.mark.slow
@pytest.mark.parametrize(("shared", "workers"), [(0, 0), (1, 0), (1, 2)])
def test_a_cache_too_small_for_the_epoch(jobs, cause, tmp_path, shared, workers):
    jobs.fill(80, 100 * KIB)
    source = f"epochs(3, 80, {workers})"
    sentence = cause(source, WARMFS_SHARED=shared, WARMFS_MAX_BYTES="2MiB")
    assert re.match(r"The cache of 2\.0 MiB is too small for about [78]\.\d MiB of data", sentence)
    fresh = {"WARMFS_SHARED": shared, "WARMFS_SHARED_DIR": tmp_path / "second"}
    assert cause(source, **fresh, **remedy(sentence)) is None
    assert jobs.last["bytes_fetched"] == pytest.approx(80 * 100 * KIB, rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "source",
    [
        "epochs(1, 80, 0)",
        "for _ in 'abc': filesystem().get(paths(80), os.environ['WARMFS_STATS_DIR'] + '/copy/')",
    ],
    ids=["one pass", "copies"],
)
def test_reads_that_no_cache_would_help_are_healthy(jobs, cause, source):
    jobs.fill(80, 100 * KIB)
    assert cause(source, WARMFS_MAX_BYTES="2MiB") is None


@pytest.mark.slow
@pytest.mark.parametrize(("every", "is_named"), [(4, True), (40, False)])
def test_a_store_that_throttles(server, jobs, cause, every, is_named):
    jobs.fill(60)
    server.inject(Fault(kind="download", status=429, every=every))
    sentence = cause("epochs(1, 60, 0, read_on_threads)")
    assert sentence.startswith("The store is throttling") if is_named else sentence is None


@pytest.mark.slow
def test_a_reset_forgets_the_cause(jobs, cause):
    jobs.fill(60)
    assert cause("epochs(3, 60, 2)\nassert warmfs.stats(job=True, reset=True).diagnosis") is None


def test_a_cause_that_costs_a_long_job_little_is_not_named():
    counters = Counters(wait_seconds=30, opens=1000, serial_waits=1000, serial_wait_seconds=30)
    evidence = Evidence(counters, Downloads(), 60, 1, MIB, False)
    assert "took 50% of the time" in diagnose(evidence)
    assert diagnose(evidence._replace(seconds=3600)) is None
    counters.opens = counters.serial_waits = 1_000_000  # From a local disk.
    assert diagnose(evidence) is None


def sample_of(keys, size):
    sample = DownloadSample()
    for key in keys:
        sample.add(str(key), 0, size)
    return sample


@pytest.mark.parametrize(("files", "size"), [(30, 1000), (20_000, 1000), (4, 2000 * MIB)])
def test_the_sample_estimates_distinct_and_repeated_bytes(files, size):
    first = sample_of([*range(files), *range(files)], size)
    both = first + sample_of(range(files // 2, files // 2 + files), size)
    found = both.since(DownloadSample())
    assert found.distinct == pytest.approx(1.5 * files * size, rel=0.12)
    assert found.repeated_within / found.total == pytest.approx(1 / 3, abs=0.04)
    assert found.repeated_across / found.total == pytest.approx(1 / 6, abs=0.04)
    later = both.since(first)
    assert later.repeated_within == 0
    assert later.repeated_across / later.total == pytest.approx(1 / 2, abs=0.08)
