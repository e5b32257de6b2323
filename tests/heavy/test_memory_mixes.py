"""Mixes of sizes that take tens of thousands of requests to fill the cache."""

import sys

import pytest

from tests import memory


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize(
    ("budget", "eviction", "way", "phases"),
    [
        (192, "admission", "iter_files", "1000 stream"),
        (64, "admission", "threads", "stream 1000"),
        (64, "admission", "cat", "1000 stream"),
        (64, "admission", "handles", "mixed stream mixed"),
        (256, "lru", "threads", "132000 streams preads"),
    ],
)
def test_a_process_grows_by_little_more_than_the_budget(budget, eviction, way, phases):
    memory.check(budget, eviction, way, phases)
