"""How many requests run at once, and when one is hedged, against a model of a link."""

import pytest

from tests.support import MIB
from warmfs._core.requests.hedging import HedgePolicy
from warmfs._core.requests.limiter import INITIAL_LIMIT, MAX_LIMIT, Limiter, Sample

SIZE = 4 * MIB


def ceilings(latency, connection, link, seconds=20, cpu_rate=20e9, demand=MAX_LIMIT):
    """The ceiling after each round of requests. Rates are in bytes a second."""
    limiter, now, seen = Limiter(), 0.0, []
    while now < seconds:
        count = min(int(limiter.limit), demand)
        took = max(latency + SIZE / connection, count * SIZE / min(link, cpu_rate))
        for _ in range(count):
            limiter.succeeded(took)
            limiter.measured(Sample(SIZE, now, now + took, count, count * SIZE / took / cpu_rate))
        now += took
        seen.append(limiter.ceiling)
    return seen


def test_it_grows_until_the_link_is_full():
    seen = ceilings(0.1, 20e6, 1250e6)
    needed = 1250e6 * (0.1 + SIZE / 20e6) / SIZE
    assert seen[0] > needed
    assert needed <= seen[-1] <= 1.5 * needed
    assert ceilings(0.03, 100e6, 12.5e9, cpu_rate=100e9)[-1] == MAX_LIMIT


def test_it_steps_back_where_more_does_not_help_and_seldom_tries_again():
    seen = ceilings(0.03, 100e6, 1250e6, seconds=100)
    assert seen[-1] == INITIAL_LIMIT
    assert 1 <= sum(ceiling > INITIAL_LIMIT for ceiling in seen) <= 4


@pytest.mark.parametrize(
    "limit", [{"cpu_rate": 1e9}, {"link": 125e6}, {"demand": 8}], ids=["cpu", "thin link", "reader"]
)
def test_it_does_not_try_when_something_else_is_the_limit(limit):
    assert set(ceilings(0.03, 100e6, **{"link": 12.5e9, **limit})) == {INITIAL_LIMIT}


def test_throttling_halves_concurrency_once_per_burst_and_success_restores_it():
    limiter = Limiter()
    for _ in range(30):
        limiter.throttled(now=100.0)
    assert limiter.limit == INITIAL_LIMIT / 2
    for second in range(101, 120):
        limiter.throttled(now=second)
    assert limiter.limit == 1
    for _ in range(200):
        limiter.succeeded(0.07)
    assert limiter.limit == INITIAL_LIMIT


def test_a_slow_link_backs_off_to_a_few_connections():
    limiter = Limiter()
    for second in range(10):
        limiter.slow(now=second)
    assert limiter.limit == 4


def test_idleness_and_trickles_are_stalls_but_a_slow_store_is_not():
    policy = HedgePolicy()
    policy.succeeded(0.03, 0.07, SIZE)
    assert not policy.is_stalled(elapsed=0.9, idle=0.9, received=0)
    assert policy.is_stalled(elapsed=1.1, idle=1.1, received=0)
    assert policy.is_stalled(elapsed=1.5, idle=0.1, received=1000)
    for _ in range(30):
        policy.succeeded(2.0, 4.0, SIZE)
    assert not policy.is_stalled(elapsed=3, idle=3, received=0)


def test_hedges_are_a_bounded_share_of_requests():
    policy, hedges = HedgePolicy(), 0
    for _ in range(800):
        policy.started()
        hedges += policy.take_hedge()
    assert hedges == 4 + 800 // 8
