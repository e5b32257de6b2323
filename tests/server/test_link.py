"""The shaped link: its arithmetic on a made-up clock, and that the wire obeys it."""

import heapq
import time
import urllib.request

import pytest

from warmfs.testing import GCSServer, Link
from warmfs.testing._server._link import RateLimiter


def seconds_to_send(connections, size, oversleep=0.0):
    limiter = RateLimiter(Link())
    waking = [(0.0, 0.0, size)] * connections
    while waking:
        now, due, left = heapq.heappop(waking)
        if left:
            chunk = min(left, limiter.chunk_size)
            due = limiter.reserve(chunk, due, now)
            heapq.heappush(waking, (max(due, now) + oversleep, due, left - chunk))
    return now


@pytest.mark.parametrize("oversleep", [0, 0.004])
@pytest.mark.parametrize(
    ("connections", "rate"), [(1, 100e6), (8, 800e6), (13, 1250e6), (64, 1250e6)]
)
def test_rates(connections, rate, oversleep):
    expected = connections * 100e6 / rate
    assert expected * 0.999 <= seconds_to_send(connections, 100e6, oversleep) <= expected * 1.02


def test_a_client_that_paused_gets_no_long_burst():
    limiter, due = RateLimiter(Link()), 0.0
    for _ in range(100):
        due = limiter.reserve(1_000_000, due, now=max(due, 60))
    assert due > 60.95


def test_transfers_take_at_least_what_the_link_allows():
    data = bytes(1_000_000)
    with GCSServer(Link(latency=0.05, connection_rate=10e6)) as server:
        server.create_bucket("data")
        for method, body in [("PUT", data), ("GET", None)]:
            start = time.monotonic()
            request = urllib.request.Request(f"{server.url}/data/key", body, method=method)
            with urllib.request.urlopen(request) as response:
                answer = response.read()
            assert time.monotonic() - start >= 0.149
        assert answer == data
