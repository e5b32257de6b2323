"""Requests of several MiB under faults."""

import random

import pytest

import warmfs
from tests.support import KIB, MIB, content, in_threads
from warmfs.testing import Fault

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("shared", [False, True])
def test_streams_survive_stalls_and_cuts(server, fs, tmp_path, shared, seed):
    whole = content(50 * MIB)
    files = [whole[1001 * index :] for index in range(4)]
    warmfs.configure(max_bytes="136MiB", shared=shared, shared_dir=tmp_path / "shared")
    for index, data in enumerate(files):
        server.put("bucket", str(index), data)
    effects = [
        {"hang": 0.7, "hang_after": 400 * KIB + 1},  # Stalled, and then resumed.
        {"hang": 1.6, "hang_after": 600 * KIB},  # Overtaken by a hedge, and then resumed.
        {"hang": 5, "hang_after": 500 * KIB + 7},  # Overtaken, and then given up.
        {"hang": 0.7, "hang_after": 700 * KIB, "cut_after": 700 * KIB + 1},
        {"cut_after": 800 * KIB + 3},
    ]
    for number, effect in enumerate(effects):
        server.inject(Fault(kind="download", probability=0.02, seed=10 * seed + number, **effect))

    def work(thread):
        rng = random.Random(100 * seed + thread)
        for index in rng.sample(range(len(files)), 4):
            data, step = files[index], rng.choice([300 * KIB, MIB, 5 * MIB])
            with fs.open(f"bucket/{index}") as file:
                # Not from the first byte, where a checksum would mend what went wrong.
                for at in range(file.seek(1), rng.choice([30 * MIB, len(data)]), step):
                    assert file.read(step) == data[at : at + step], (index, at)

    in_threads(1 if shared else 2, work)  # Two would leave each too little room for whole runs.
