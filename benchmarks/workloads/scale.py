"""Workloads that run at two sizes, to show how time and memory grow."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from benchmarks.child import Clock
from benchmarks.datasets import RECORD, scaled
from benchmarks.job import Job
from benchmarks.source import Claim, claim, cut
from benchmarks.workloads.files import read_files


def list_folder(client: Any, job: Job, clock: Clock) -> list[Claim]:
    with clock():
        entries = client.fs.ls(client.path("tiny"), detail=True)
    expected = [(client.path(name), size) for name, (_, size) in job.data.spans.items()]
    if sorted((entry["name"], entry["size"]) for entry in entries) != expected:
        raise ValueError("the listing is wrong")
    return []


def cache_files(client: Any, job: Job, clock: Clock) -> list[Claim]:
    with clock("fill"):
        claims = read_files(client, job.data, threads=64)
    # Writing a file is what drops its blocks. The same bytes leave the data set as it was.
    chosen = itertools.islice(job.data.spans.items(), 1000)
    contents = {client.path(name): bytes(cut(*span)) for name, span in chosen}
    with clock("invalidate"), ThreadPoolExecutor(64) as pool:
        list(pool.map(client.fs.pipe_file, contents, contents.values()))
    return claims


def many_threads(client: Any, job: Job, clock: Clock) -> list[Claim]:
    """Each thread reads its own stretch of the object, through its own handle."""
    threads = scaled(256, job.scale)
    share = job.data.size // threads // RECORD * RECORD

    def read(thread: int) -> list[Claim]:
        spans = [(thread * share + offset, RECORD) for offset in range(0, share, RECORD)]
        pieces = client.read_ranges(job.data.name, spans)
        return [claim(*span, piece) for span, piece in zip(spans, pieces, strict=True)]

    with clock(), ThreadPoolExecutor(threads) as pool:
        return list(itertools.chain(*pool.map(read, range(threads))))
