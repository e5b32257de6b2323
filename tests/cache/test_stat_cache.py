import threading

import pytest

from tests.support import eventually, in_threads
from warmfs.cache import StatCache


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


def test_an_entry_is_valid_while_its_age_is_within_the_limit():
    clock = Clock()
    cache = StatCache(1, clock=clock)
    cache.insert("a", 41)
    clock.now = 1
    assert cache.lookup("a") == 41
    clock.now = 2  # The hit made it no younger.
    assert cache.lookup("a") is None
    cache.insert("a", 42)
    clock.now = 3
    assert cache.lookup("a") == 42


def test_no_age_turns_it_off():
    cache = StatCache(0)
    cache.insert("a", 1)
    assert (cache.lookup("a"), len(cache)) == (None, 0)
    assert [cache.lookup_or_compute("a", lambda n=n: n) for n in (1, 2)] == [1, 2]


def test_the_least_recent_entry_is_evicted():
    cache = StatCache(60, 4)
    for key in "abcd":
        cache.insert(key, key)
    cache.lookup("a")
    cache.insert("e", "e")
    assert [cache.lookup(key) for key in "abcde"] == ["a", None, "c", "d", "e"]


def test_delete_and_clear():
    cache = StatCache(60)
    cache.insert("a", 1)
    cache.insert("b", 2)
    assert (cache.delete("a"), cache.delete("a"), cache.lookup("b")) == (True, False, 2)
    cache.clear()
    assert cache.lookup("b") is None


def test_only_successes_are_stored():
    cache = StatCache(60)
    with pytest.raises(ZeroDivisionError):
        cache.lookup_or_compute("a", lambda: 1 / 0)
    assert [cache.lookup_or_compute("a", lambda n=n: n) for n in (1, 2)] == [1, 1]


def test_one_computation_per_key_and_none_blocks_another_key():
    cache, calls, release = StatCache(60), [], threading.Event()

    def slow():
        calls.append(1)
        release.wait()
        return "slow"

    def work(index):
        if index:
            return cache.lookup_or_compute("a", slow)
        eventually(lambda: calls)
        value = cache.lookup_or_compute("b", lambda: "quick")
        release.set()
        return value

    assert in_threads(17, work) == ["quick"] + ["slow"] * 16
    assert len(calls) == 1


def test_an_interrupted_computation_strands_nobody():
    cache, entered = StatCache(60), threading.Event()

    def interrupted():
        entered.set()
        eventually(lambda: cache._cache._flights["a"].waiters)
        raise KeyboardInterrupt

    def work(index):
        if index == 0:
            with pytest.raises(KeyboardInterrupt):
                cache.lookup_or_compute("a", interrupted)
            return None
        entered.wait()
        return cache.lookup_or_compute("a", lambda: "mine")

    assert in_threads(2, work) == [None, "mine"]


def test_an_answer_that_raced_with_a_delete_is_not_stored():
    cache = StatCache(60)
    assert cache.lookup_or_compute("a", lambda: cache.delete("a") or "old") == "old"
    question = cache._cache.begin("b", 60)
    cache.delete("b")
    cache._cache.put(question, "old")
    assert len(cache) == 0


def test_age_counts_from_the_question_and_a_slow_answer_loses():
    clock = Clock()
    cache = StatCache(5, clock=clock)
    questions = [cache._cache.begin(key, 5) for key in "ab"]
    clock.now = 4
    cache.insert("a", "new")
    for question in questions:
        cache._cache.put(question, "old")
    clock.now = 6
    assert (cache.lookup("a"), cache.lookup("b")) == ("new", None)
