"""Signals from another process, which arrive wherever the program happens to be."""

import os
import random
import signal
import time

import pytest

from tests.support import MIB, content, finish, start_script

pytestmark = pytest.mark.slow

TRAINING = """
    import json, signal, sys, warmfs
    shard, options = sys.argv[1], json.loads(sys.argv[2])
    warmfs.configure(max_bytes="8MiB", block_size="64KiB")
    with warmfs.open(shard, **options) as file:
        expected = file.read()
    saved = []

    def save(number, frame):
        with warmfs.open(f"{shard}.{len(saved)}", "wb", **options) as file:
            file.write(b"state %d" % len(saved))
        saved.append(True)

    signal.signal(signal.SIGTERM, save)
    for turn in range(int(sys.argv[3])):
        print("ready", flush=True)
        while len(saved) == turn:
            with warmfs.open(shard, **options) as file:
                assert b"".join(iter(lambda: file.read(10_000), b"")) == expected
            warmfs.clear_cache()
"""


@pytest.mark.parametrize("scheme", ["gs", "s3"])
def test_a_sigterm_handler_saves_a_checkpoint_whatever_it_interrupts(stores, scheme):
    store, dice, turns = stores(scheme), random.Random(0), 12
    store.put("shard", content(MIB))
    process = start_script(TRAINING, *store.arguments("shard"), turns)
    try:
        for _ in range(turns):
            if process.stdout.readline() != "ready\n":
                break
            time.sleep(dice.random() * 0.02)
            os.kill(process.pid, signal.SIGTERM)
        finish(process)
    finally:
        process.kill()
    assert [store.get(f"shard.{n}") for n in range(turns)] == [
        b"state %d" % n for n in range(turns)
    ]
