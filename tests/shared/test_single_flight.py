"""Processes that are alive and working never download what another is downloading."""

import gc
import os
import threading
import time

import pytest

import warmfs
from tests.cache.sources import Memory, fetch_through
from tests.support import KIB, MIB, content, eventually, finish, run_script, start_script
from warmfs.cache._shared import SharedTier
from warmfs.cache._shared.quota import PROBATIONARY, SHARDS
from warmfs.cache._source import Range
from warmfs.testing import Fault

BLOCK = 4 * KIB
DATA = content(100_000)
STEP_SECONDS = 0.5

# For each line of input, which gives the time, it does one more step of its work.
OTHER = """
import sys, time
from tests.cache.sources import Memory, fetch_through, receiver_for
from tests.support import content
from warmfs.cache._shared import SharedTier

now = 0.0
time.time = time.monotonic = lambda: now

def step():
    global now
    print("waiting", flush=True)
    now = float(input())

class Slow(Memory):
    step = 5000

    def before_step(self, offset):
        step()

tier, source = SharedTier(sys.argv[1], 1 << 30, 4096, True), Slow(sys.argv[2], content(100_000))
step()
exec(sys.argv[3])
"""
DOWNLOAD = "fetch_through(tier, source, 0, source.size)"


class Lockstep:
    """A clock that moves only when this process sleeps. Other processes then take one step."""

    def __init__(self, folder):
        self.folder = folder
        self.now = 1_000_000.0
        self.sleeps = 0
        self.working, self.started = [], []

    def start(self, name, work=DOWNLOAD, stopped=False):
        """Returns once it is in the middle of its work."""
        process = start_script(OTHER, self.folder, name, work)
        self.started.append(process)
        assert process.stdout.readline() == "waiting\n"
        assert self._step(process)
        self.working += [] if stopped else [process]

    def sleep(self, seconds):
        self.sleeps += 1
        assert self.sleeps < 1000, "it waits for ever"
        self.now += STEP_SECONDS
        self.working = list(filter(self._step, self.working))

    def _step(self, process):
        print(self.now, file=process.stdin, flush=True)
        if process.stdout.readline():
            return True
        self.started.remove(process)
        finish(process)
        return False


@pytest.fixture
def others(tmp_path, monkeypatch):
    others = Lockstep(tmp_path)
    clock = type(time)("time")
    vars(clock).update(vars(time), sleep=others.sleep)
    clock.time = clock.monotonic = lambda: others.now
    for module in ("tier", "quota", "locks"):
        monkeypatch.setattr(f"warmfs.cache._shared.{module}.time", clock)
    yield others
    for process in others.started:
        process.kill()
        process.communicate()


@pytest.fixture
def tier(tmp_path):
    return SharedTier(str(tmp_path), 1 << 30, BLOCK, True)


def downloaded(tier, name, start=0):
    """What this process has to download in order to read a file."""
    source = Memory(name, DATA)
    assert fetch_through(tier, source, start, source.size) == DATA[start:]
    return source.fetched


# The time in a lock goes round every 4,096 s.
@pytest.mark.slow
@pytest.mark.parametrize("now", [1_000_000.0, 4096 * 300 - 3.0])
def test_a_slow_holder_is_waited_for_as_long_as_bytes_reach_it(tier, others, now):
    others.now = now
    others.start("a")
    assert downloaded(tier, "a", start=24 * BLOCK) == 0
    assert others.sleeps * STEP_SECONDS == 10


@pytest.mark.slow
def test_a_stopped_holder_is_not_held_against_one_that_works(tier, others):
    others.start("a", stopped=True)
    assert downloaded(tier, "a") == len(DATA)
    others.start("b")
    assert downloaded(tier, "b", start=2 * BLOCK) == 0


@pytest.mark.slow
def test_a_stopped_holder_is_waited_for_once_and_not_for_each_file_or_by_each_process(tier, others):
    others.start("a", stopped=True)
    others.start("b", stopped=True)
    assert downloaded(tier, "a") == len(DATA)
    assert others.sleeps * STEP_SECONDS == 2.5
    assert downloaded(SharedTier(tier.path, 1 << 30, BLOCK, True), "b") == len(DATA)
    assert others.sleeps * STEP_SECONDS == 2.5


def test_a_slow_first_read_keeps_others_from_asking(tier, others):
    work = """
receiver = receiver_for(source, 0, source.size)[0]
tier.exclusive(source.file, lambda: source.fetch(tier.publisher(source, 0, source.size, receiver)))
"""
    others.start("a", work)
    assert tier.exclusive("a", lambda: list(others.working)) == []


def test_a_holder_of_a_shard_that_lost_the_processor_costs_no_block(tier, others):
    others.start("a", f"tier._locks().hold(0, {SHARDS}, lambda _: (step(), step(), step()))")
    assert [downloaded(tier, "b"), downloaded(tier, "b")] == [len(DATA), 0]


@pytest.mark.slow
def test_locks_survive_another_tier_on_the_same_folder(tier):
    probe = """
        import sys
        from warmfs.cache._shared import SharedTier
        tier = SharedTier(sys.argv[1], 1 << 30, 4096, True)
        print(bool(tier.reserve("a", 0, 1, None, lambda: True)))
    """

    def request():
        SharedTier(tier.path, 1 << 20, BLOCK, False)  # As `configure` makes and drops them.
        gc.collect()
        return run_script(probe, tier.path)

    assert tier.reserve("a", 0, 1, None, request) == "False\n"
    assert run_script(probe, tier.path) == "True\n"


@pytest.mark.parametrize("call", ["access", "open"])
def test_a_block_is_found_while_a_prefetch_moves_it(tmp_path, monkeypatch, call):
    def fresh_tier(moment):
        tier = SharedTier(str(tmp_path / str(moment)), 1 << 30, BLOCK, True)
        tier._quota._choose_pool = lambda *_, **__: PROBATIONARY
        tier.publish(source, 0, memoryview(source.data))
        return tier

    def move_after(moment):
        def look(*arguments, **options):
            try:
                return real(*arguments, **options)
            finally:
                if next(looks, None) == moment:
                    tier._quota.promote(tier._name(source, 0, False), BLOCK)

        return look

    source, real = Memory("a", DATA[:BLOCK]), getattr(os, call)
    for moment in range(3):
        tier, looks = fresh_tier(moment), iter(range(3))
        with monkeypatch.context() as patch:
            patch.setattr(os, call, move_after(moment))
            part = Range(source, 0, BLOCK, None)
            assert tier.present(source, 0) if call == "access" else tier.read(part)


def test_a_renewed_stat_record_lasts_as_long_as_its_blocks(tmp_path):
    tier = SharedTier(str(tmp_path), 256 * KIB, BLOCK, True)
    tier.set_record("a", b"old")
    for name in "bcb":  # The cache is now too full to admit a newcomer.
        downloaded(tier, name)
    tier.set_record("a", b"new")
    for name in "de":
        downloaded(tier, name)
    assert tier.get_record("a") == b"new"


READER = """
    import sys, warmfs
    fs = warmfs.filesystem("gs", token="anon", endpoint_url=sys.argv[1])
    exec(sys.argv[2])
"""


@pytest.fixture
def shared(server, tmp_path):
    warmfs.configure(shared=True, shared_dir=tmp_path, stat_max_age=3600)
    server.put("bucket", "a", content(MIB))


@pytest.mark.slow
def test_a_reader_that_knows_the_version_waits_for_anothers_first_read(
    server, fs, shared, monkeypatch
):
    fs.ls("bucket")
    fault = server.inject(Fault(kind="download", times=1, hang=(answer := threading.Event())))
    other = start_script(READER, server.url, "fs.cat_file('bucket/a')")
    eventually(lambda: fault.fired)
    monkeypatch.setattr("warmfs.cache._shared.locks.IDLE_TIMEOUT_SECONDS", 1000)
    monkeypatch.setattr("warmfs.cache._shared.tier._sleep", lambda pause: answer.set() or pause)
    try:
        assert fs.cat_file("bucket/a", 0, 1000) == content(MIB)[:1000]
    finally:
        answer.set()
        finish(other)
    assert server.bytes_sent == MIB


def test_a_first_read_does_not_repeat_blocks_that_are_on_their_way(server, fs, shared, monkeypatch):
    fault = server.inject(Fault(kind="download", times=1, hang=(answer := threading.Event())))
    other = start_script(READER, server.url, "fs.ls('bucket'); fs.cat_file('bucket/a')")
    eventually(lambda: fault.fired)
    warmfs.configure(stat_max_age=0)  # So the other's record has expired.
    monkeypatch.setattr("warmfs.cache._shared.locks.IDLE_TIMEOUT_SECONDS", 1000)
    monkeypatch.setattr("warmfs.cache._shared.tier._sleep", lambda pause: answer.set() or pause)
    try:
        assert fs.cat_file("bucket/a") == content(MIB)
    finally:
        answer.set()
        finish(other)
    assert server.bytes_sent == MIB


@pytest.mark.slow
def test_a_first_read_does_not_repeat_blocks_beyond_its_first(server, fs, shared):
    run_script(READER, server.url, "fs.cat_file('bucket/a', 600_000, 600_010)")
    warmfs.configure(stat_max_age=0)
    assert (fs.cat_file("bucket/a"), server.bytes_sent) == (content(MIB), MIB)
