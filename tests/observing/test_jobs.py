"""The stats of a whole job, however its workers end, and what they leave in the folder."""

import json
import os
import stat
import subprocess
import sys
import time

import pytest

from tests.support import ROOT, eventually, finish, run_script
from warmfs._observing import processes


def command(jobs, *arguments):
    environment = os.environ | {name: str(value) for name, value in jobs.environment.items()}
    return subprocess.Popen(
        [sys.executable, "-m", "warmfs", "stats", *map(str, arguments)],
        cwd=ROOT, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True,
    )  # fmt: skip


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
@pytest.mark.parametrize("parent_reads", [False, True])
def test_workers_that_have_ended_are_counted_exactly(server, jobs, method, parent_reads):
    jobs.fill(30)
    [job, own] = jobs.run(f"""
        if {parent_reads}:
            read_each(paths(30)[20:])
        in_workers({method!r}, read_twice, [paths(20)[:10], paths(20)[10:]])
        report()
        print(json.dumps(warmfs.stats().as_dict()))
    """)
    mine = 10 * parent_reads
    assert job["http_requests"] == len(server.requests) == 20 + mine
    assert (job["bytes_served"], job["opens"]) == (1000 * (40 + mine), 40 + mine)
    assert job["processes"] == 2 + parent_reads
    assert (own["opens"], own["processes"], own["other_processes"]) == (mine, 1, 2)


@pytest.mark.slow
def test_a_worker_that_only_reads_the_inherited_cache_is_counted(jobs):
    jobs.fill(5)
    [job] = jobs.run(
        "read_each(paths(5)); in_workers('fork', read_each, [paths(5)] * 3); report()",
        WARMFS_STAT_MAX_AGE="inf",
    )
    assert (job["http_requests"], job["hits"], job["bytes_served"]) == (5, 15, 20_000)


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["terminate", "kill", "is_alive"])
def test_workers_that_are_killed_or_still_run_are_counted(server, jobs, ending):
    jobs.fill(20)
    [job] = jobs.run(f"""
        ours, theirs = multiprocessing.Pipe()
        context = multiprocessing.get_context("fork")
        worker = context.Process(target=read_and_stay, args=(paths(20), theirs), daemon=True)
        worker.start()
        ours.recv()
        worker.{ending}()
        report()
    """)
    assert job["http_requests"] == len(server.requests) == 20
    assert job["bytes_fetched"] == 20_000
    assert job["bytes_served"] >= (20_000 if ending == "is_alive" else 19_000)


@pytest.mark.slow
def test_a_reset_starts_an_epoch_and_hides_nothing_from_the_summary(jobs):
    jobs.fill(8)
    job = jobs.start(
        """
        read_each(paths(2))
        warmfs.stats(reset=True)
        for _ in range(2):
            epochs(1, 8, 2)
            report(reset=True)
        report()
        """,
        WARMFS_STATS=1,
    )
    out, err = job.communicate(timeout=60)
    assert [json.loads(line)["opens"] for line in out.splitlines()] == [8, 8, 0]
    assert err.count("warmfs stats of process") == 1
    assert f"process {job.pid}\njob: 5 processes\n" in err
    assert "17.6 KiB served" in err


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_parent_that_only_imports_warmfs_prints_the_one_summary(jobs, method):
    jobs.fill(3)
    job = jobs.start(f"in_workers({method!r}, read_each, [paths(3)] * 2)", WARMFS_STATS="yes")
    out, err = job.communicate(timeout=60)
    assert (job.returncode, out, err.count("warmfs stats of process")) == (0, "", 1)
    assert "requests    6 (" in err


@pytest.mark.slow
def test_jobs_side_by_side_do_not_count_each_other(jobs):
    jobs.fill(5)
    other = jobs.start("epochs(1, 5, 1); pause()")
    assert other.stdout.readline() == "paused\n"
    [job] = jobs.run("epochs(1, 2, 1); report()")
    assert job["opens"] == 2
    finish(other)


@pytest.mark.slow
def test_the_records_are_private_and_do_not_grow_with_the_epochs(server, jobs):
    jobs.fill(4)
    job = jobs.start("filesystem(); epochs(15, 4, 2); report(); pause()")
    stats = json.loads(job.stdout.readline())
    assert (stats["processes"], stats["http_requests"]) == (30, len(server.requests))
    assert 2 <= len(jobs.records()) <= 8
    assert stat.S_IMODE(jobs.folder.stat().st_mode) == 0o700
    for record in jobs.records():
        assert stat.S_IMODE(record.stat().st_mode) == 0o600
        assert record.stat().st_size < 20_000
        assert b"bucket" not in record.read_bytes()
    job.communicate(timeout=60)


def orphan(jobs, source):
    """Run a job that has no Python process above it, as from a shell, to its end."""
    wait = 'while [ -e /proc/$1 ]; do sleep 0.01; done; exec "$2" -c "$3"'
    start = 'sh -c "$0" sh $$ "$1" "$2" &'
    source = f"from tests.observing.jobs import *; print(os.getpid(), flush=True); {source}"
    environment = os.environ | {name: str(value) for name, value in jobs.environment.items()}
    with subprocess.Popen(
        ["sh", "-c", start, wait, sys.executable, source],
        cwd=ROOT, env=environment, stdout=subprocess.PIPE,
    ) as shell:  # fmt: skip
        shell.wait()
        pid = int(shell.stdout.read())
    eventually(lambda: processes.find(pid) is None)


@pytest.mark.slow
def test_a_job_leaves_nothing_and_clears_what_a_killed_one_left(jobs):
    jobs.fill(4)
    orphan(jobs, "read_each(paths(1)); epochs(2, 4, 2); os.kill(os.getpid(), 9)")
    assert jobs.records()
    orphan(jobs, "epochs(2, 4, 2); warmfs.stats(job=True)")
    assert jobs.records() == []


@pytest.mark.slow
def test_damaged_and_abandoned_records_go_and_other_files_stay(jobs):
    jobs.fill(2)
    jobs.run("read_each(paths(2))")
    [record] = jobs.records()
    record.write_bytes(record.read_bytes()[:-3])
    old, recent, notes = (jobs.folder / n for n in ("0000000a_1-1", "0000000a_2-2", "notes.txt"))
    for file in (old, recent, notes):
        file.write_text("?")
    for file in (old, notes):
        os.utime(file, (0, time.time() - 8 * 24 * 3600))
    assert finish(command(jobs, "--json")) == "[]\n"
    assert jobs.records() == [recent, notes]


@pytest.mark.slow
def test_turned_off_it_leaves_no_file_and_starts_no_thread(jobs):
    jobs.fill(1)
    jobs.run(
        """
        import threading, pytest
        read_each(paths(1))
        assert warmfs.stats().opens == 1
        assert "warmfs-stats" not in [thread.name for thread in threading.enumerate()]
        with pytest.raises(OSError, match="turned off by WARMFS_STATS"):
            warmfs.stats(job=True)
        """,
        WARMFS_STATS=0,
    )
    assert not jobs.folder.exists()


@pytest.mark.slow
@pytest.mark.parametrize("flaw", ["open to others", "a link", "a file"])
def test_a_folder_that_cannot_be_used_is_reported_and_reads_go_on(jobs, tmp_path, flaw):
    jobs.fill(1)
    (elsewhere := tmp_path / "elsewhere").mkdir(0o700)
    if flaw == "a link":
        jobs.folder.symlink_to(elsewhere)
    elif flaw == "a file":
        jobs.folder.touch()
    else:
        elsewhere = elsewhere.rename(jobs.folder)
        elsewhere.chmod(0o777)
    job = jobs.start("print(read_each(paths(1)), warmfs.stats().opens); report()")
    out, err = job.communicate(timeout=60)
    assert out == "[1000] 1\n"
    assert err.count("missing from its job's stats") == 1
    assert "Traceback" in err and jobs.folder.name in err.splitlines()[-1]
    assert list(elsewhere.iterdir()) == []


@pytest.mark.slow
@pytest.mark.parametrize(("name", "value"), [("WARMFS_STATS", "2"), ("WARMFS_STATS_DIR", "gs://b")])
def test_a_bad_variable_is_named(name, value):
    script = """
        import sys, pytest, warmfs
        with pytest.raises(ValueError, match=f"{sys.argv[1]}=.*expected"):
            warmfs.filesystem("file")
    """
    run_script(script, name, **{name: value})


@pytest.mark.slow
def test_a_worker_that_joins_all_its_threads_still_ends(jobs):
    jobs.fill(1)
    jobs.run("""
        import threading
        def work(names):
            read_each(names)
            for thread in threading.enumerate():
                if not thread.daemon and thread is not threading.current_thread():
                    thread.join()
        filesystem()
        in_workers("fork", work, [paths(1)])
    """)


@pytest.mark.slow
def test_the_command_shows_a_running_job(jobs):
    jobs.fill(6)
    assert finish(command(jobs)) == "no job of this user is using warmfs on this machine\n"
    job = jobs.start("epochs(1, 6, 2); pause()")
    assert job.stdout.readline() == "paused\n"

    text = finish(command(jobs, job.pid))
    assert text.startswith(f"process {job.pid} ({os.path.basename(sys.executable)} -c), counted")
    assert "job: 2 processes" in text and "requests    6 (" in text
    [found] = json.loads(finish(command(jobs, "--json")))
    assert found["pid"] == processes.lineage()[-1].pid  # The test's process has started it.
    assert (found["processes"], found["backends"]["gs"]["bytes_served"]) == (2, 6000)
    finish(job)


@pytest.mark.slow
def test_the_command_watches_a_job_until_it_ends(jobs):
    jobs.fill(6)
    job = jobs.start("read_each(paths(2)); pause(); read_each(paths(6)[2:]); pause()")
    assert job.stdout.readline() == "paused\n"
    watcher = command(jobs, job.pid, "-n0.1", "--json")
    [look] = json.loads(watcher.stdout.readline())
    assert (look["opens"], "recent" in look) == (2, False)
    print(file=job.stdin, flush=True)
    while look["opens"] < 6:
        [look] = json.loads(watcher.stdout.readline())
    assert look["recent"]["opens"] == 4
    job.communicate(timeout=60)
    finish(watcher)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ([2**30], 1, f"there is no process {2**30}"),
        ([os.getpid()], 1, "not a Python job that has used warmfs"),
        (["train.py"], 2, "not a valid integer"),
        (["-n", "nan"], 2, "expected a number"),
    ],
    ids=["no process", "no job", "a name", "nan"],
)
def test_the_command_explains_a_wrong_argument(jobs, arguments, status, message):
    process = command(jobs, *arguments)
    out, err = process.communicate(timeout=60)
    assert (process.returncode, out, err.count("\n")) == (status, "", 1)
    assert message in err


@pytest.mark.slow
def test_metrics_can_be_those_of_the_job(jobs):
    jobs.fill(4)
    jobs.run("""
        from tests.front.test_otel import InMemoryMetricReader, MeterProvider, collect
        warmfs.export_metrics(MeterProvider([reader := InMemoryMetricReader()]), job=True)
        for done in (1, 2):
            epochs(1, 4, 2)
            assert collect(reader)["warmfs.bytes_served", "By", "gs"] == 4000 * done
    """)
