"""Small jobs that run in processes of their own, and read `bucket/0000` and on."""

import json
import multiprocessing
import os
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import warmfs


def paths(count):
    return [f"bucket/{number:04}" for number in range(count)]


def filesystem():
    return warmfs.filesystem("gs", **options())


def options():
    return {"token": "anon", "endpoint_url": os.environ["STORE"]}


def read_each(names):
    return [len(filesystem().cat_file(name)) for name in names]


def read_together(names):
    filesystem().cat(list(names))


def read_on_threads(names):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(filesystem().cat_file, names))


def read_ahead_of_slow_steps(names):
    """Each file is fetched alone, but while the program works."""
    urls = [f"gs://{name}" for name in names]
    for _ in warmfs.iter_files(urls, in_flight=4, storage_options=options()):
        time.sleep(0.04)


def read_twice(names):
    read_each(names * 2)


def read_and_stay(names, done):
    read_each(names)
    done.send(None)
    time.sleep(60)


def in_workers(method, work, parts):
    workers = [multiprocessing.get_context(method).Process(target=work, args=(p,)) for p in parts]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
        assert worker.exitcode == 0


def epochs(count, files, workers, work=read_together):
    """Shuffled, and as with a DataLoader, by new workers each time."""
    for epoch in range(count):
        order = random.Random(epoch).sample(paths(files), files)
        if workers:
            in_workers("fork", work, [order[index::workers] for index in range(workers)])
        else:
            work(order)


def report(**keywords):
    print(json.dumps(warmfs.stats(job=True, **keywords).as_dict()), flush=True)


def pause():
    """Until the test sends a line."""
    print("paused", flush=True)
    sys.stdin.readline()
