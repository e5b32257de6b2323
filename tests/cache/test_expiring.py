"""The cache behind stats and listings, under re-entry, interrupts and others' slow requests."""

import itertools
import math
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from queue import SimpleQueue

import pytest

from tests.bytecodes import interrupt, run_with_handler
from tests.support import eventually, in_threads, run_script
from warmfs._util.reentry import entry_point
from warmfs.cache import StatCache, _expiring
from warmfs.cache._expiring import ExpiringCache

FILES = ("cache/_expiring.py", "cache/_stat.py")


def fetch(cache, load, timeout=None, since=0):
    return cache.fetch("a", 3600, since, timeout, bool, load)


def absent():
    raise FileNotFoundError


@pytest.mark.parametrize("answer", [lambda: "value", absent], ids=["value", "error"])
def test_an_interrupt_at_any_bytecode_wakes_the_waiters_and_leaves_a_working_cache(answer):
    def attempt(step):
        cache, waiter, flights = StatCache(60, 2), SimpleQueue(), []
        cache.insert("x", 1), cache.insert("y", 2)

        def handler():
            flights.extend(cache._cache._flights.values())
            interrupt()

        def compute():
            cache._cache._flights["a"].waiters.append(waiter)
            joined.append(True)
            return answer()

        def work():
            with suppress(FileNotFoundError):
                cache.lookup_or_compute("a", compute)

        joined = []
        try:
            assert not run_with_handler(step, handler, work, FILES), "the interrupt was swallowed"
            return False
        except KeyboardInterrupt:
            pass
        assert all(flight.landed for flight in flights) and not cache._cache._flights
        assert not joined or not waiter.empty()
        assert cache.lookup("a") in (None, "value")
        cache.delete("a")
        assert [cache.lookup_or_compute(key, lambda: "new") for key in "ab"] == ["new", "new"]
        assert (cache.lookup("a"), len(cache)) == ("new", 2)
        return True

    assert sum(1 for _ in itertools.takewhile(attempt, itertools.count())) > 100


@pytest.mark.parametrize("invalidate", [lambda cache: cache.delete("a"), StatCache.clear])
def test_a_handler_at_any_bytecode_gets_its_answer_and_its_deletion_holds(invalidate):
    def attempt(step):
        cache, truth, seen = StatCache(60), ["old"], []

        def handler():
            seen.append(cache.lookup_or_compute("a", lambda: truth[0]))
            truth[0] = "new"
            invalidate(cache)
            seen.append(cache.lookup("a"))

        def work():
            cache.lookup_or_compute("a", lambda: truth[0])

        if not run_with_handler(step, handler, work, FILES):
            return False
        assert seen == ["old", None]
        assert cache.lookup_or_compute("a", lambda: truth[0]) == "new"
        assert len(cache) == 1
        return True

    assert sum(1 for _ in itertools.takewhile(attempt, itertools.count())) > 100


class Flight:
    """Another thread's load, which ends when it is told to."""

    def __init__(self, cache, pool):
        self.outcome = SimpleQueue()
        self.future = pool.submit(fetch, cache, self.load)
        eventually(lambda: cache._flights)
        self.entry = cache._flights["a"]

    def load(self, entry):
        outcome = self.outcome.get()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome


@pytest.fixture
def busy():
    cache = ExpiringCache(background=False)
    with ThreadPoolExecutor(2) as pool:
        flight = Flight(cache, pool)
        yield cache, flight, pool
        flight.outcome.put("theirs")


def test_a_reentered_call_joins_no_flight(busy):
    cache, flight, _ = busy
    handler = entry_point(lambda: fetch(cache, lambda _: "mine"))
    assert entry_point(handler)() == "mine"
    assert not flight.entry.waiters


def test_a_flight_from_before_an_invalidation_is_neither_joined_nor_believed(busy):
    cache, flight, _ = busy
    since = next(_expiring.generations)
    assert fetch(cache, lambda _: "mine", since=since) == "mine"
    flight.outcome.put("theirs")
    assert flight.future.result() == "theirs"
    assert cache.get("a", 3600, since).value == "mine"


def test_a_waiter_with_a_shorter_timeout_stops_waiting(busy):
    cache, flight, _ = busy
    assert fetch(cache, lambda _: "mine", timeout=0.01) == "mine"
    assert cache.get("a", 3600).value == "mine" and not flight.future.done()


def test_a_waiter_takes_the_stores_answer_but_not_the_owners_timeout(busy):
    cache, flight, pool = busy
    waiter = pool.submit(fetch, cache, lambda _: "mine", 3600)
    eventually(lambda: flight.entry.waiters)
    flight.outcome.put(TimeoutError())
    assert waiter.result() == "mine"

    cache.clear()
    flight = Flight(cache, pool)
    waiter = pool.submit(fetch, cache, lambda _: "mine", 3600)
    eventually(lambda: flight.entry.waiters)
    flight.outcome.put(PermissionError())
    assert isinstance(waiter.exception(), PermissionError)


@pytest.mark.slow
def test_a_waiter_outlasts_its_timeout_while_the_flight_makes_progress():
    class Listing:
        """A flight that has moved on whenever it is looked at, and lands after two waits."""

        def __init__(self):
            self.waiters, self.looks = [], itertools.count()

        progress = property(lambda self: next(self.looks))
        landed = property(lambda self: self.progress > 6)

    began = time.monotonic()
    assert _expiring._IdleTimeout(0.25).wait_for(Listing())
    assert time.monotonic() - began > 0.25


def test_keys_that_hash_in_python_survive_many_threads():
    class Key(int):
        def __hash__(self):
            time.sleep(0)
            return int(self) % 3

        def __eq__(self, other):
            return int(self) == int(other)

    cache = StatCache(60, 4)

    def work(index):
        for turn in range(index, index + 100):
            key = Key(turn % 7)
            assert cache.lookup_or_compute(key, lambda key=key: int(key)) == key
            cache.insert(key, int(key)) if turn % 3 else cache.delete(key)

    in_threads(4, work)
    assert len(cache) <= 4


def test_weights_count_towards_the_limit():
    cache = ExpiringCache(max_weight=100, background=False)
    for key, weight in {"a": 40, "b": 40, "too heavy": 101, "c": 40}.items():
        entry = cache.begin(key, 60)
        entry.weight = weight
        cache.put(entry, key)
    assert [key for key in ("a", "b", "too heavy", "c") if cache.get(key, 60)] == ["b", "c"]


def test_an_idle_cache_frees_what_expires_and_then_its_thread_ends(monkeypatch):
    monkeypatch.setattr(_expiring, "_SWEEP_INTERVAL_SECONDS", 0.001)
    now = [0]
    cache = ExpiringCache(clock=lambda: now[0])
    for _ in range(2):
        for key, lifetime in {"brief": 5, "for ever": math.inf, "wanted longer": 5}.items():
            cache.insert(key, key, lifetime)
        assert cache.get("wanted longer", math.inf)
        now[0] += 6
        eventually(lambda: not cache._sweeping[0])
        assert sorted(cache._entries) == ["for ever", "wanted longer"]


@pytest.mark.slow
def test_the_sweeper_holds_up_no_exit_and_starts_again_after_a_fork():
    source = """
        import os, warnings
        from tests.support import eventually
        from warmfs.cache import _expiring
        warnings.simplefilter("ignore", DeprecationWarning)
        _expiring._SWEEP_INTERVAL_SECONDS = 0.01
        cache = _expiring.ExpiringCache()
        cache.insert("kept", 1, 3600)
        if os.fork() == 0:
            cache.insert("brief", 1, 0.001)
            eventually(lambda: list(cache._entries) == ["kept"])
            os._exit(0)
        print(os.wait()[1])
    """
    assert run_script(source) == "0\n"
