"""Reading and writing plain objects."""

import random
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from benchmarks.child import Clock
from benchmarks.datasets import RECORD, scaled
from benchmarks.job import WARM_UP, Data, Job
from benchmarks.source import KIB, MIB, Checker, Claim, claim, cut


def streamed(client: Any, data: Data) -> list[Claim]:
    checker = Checker()
    client.stream(data.name, checker.feed)
    return [checker.claim(data.size)]


def stream(client: Any, job: Job, clock: Clock) -> list[Claim]:
    with clock():
        return streamed(client, job.data)


def whole(client: Any, job: Job, clock: Clock) -> list[Claim]:
    with clock():
        data = client.cat(job.data.name)
    return [claim(0, job.data.size, data)]


def _read_spans(client: Any, job: Job, clock: Clock, spans: list[tuple[int, int]]) -> list[Claim]:
    with clock():
        pieces = client.read_ranges(job.data.name, spans)
        return [claim(*span, piece) for span, piece in zip(spans, pieces, strict=True)]


def checkpoint(client: Any, job: Job, clock: Clock) -> list[Claim]:
    return _read_spans(client, job, clock, [span for _, span in sorted(job.data.spans.items())])


def random_spans(total: int, count: int, size: int) -> list[tuple[int, int]]:
    generator = random.Random(0)
    return [(generator.randrange(total - size), size) for _ in range(count)]


def sparse(client: Any, job: Job, clock: Clock) -> list[Claim]:
    return _read_spans(client, job, clock, random_spans(job.data.size, 60, 16 * KIB))


def read_files(client: Any, data: Data, threads: int) -> list[Claim]:
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(lambda name: claim(*data.spans[name], client.read(name)), data.spans))


def small(client: Any, job: Job, clock: Clock) -> list[Claim]:
    with clock():
        return read_files(client, job.data, threads=32)


def cat_many(client: Any, job: Job, clock: Clock) -> list[Claim]:
    paths = [client.path(name) for name in job.data.spans]
    with clock():
        contents = client.fs.cat(paths)
    return [claim(*span, contents[client.path(name)]) for name, span in job.data.spans.items()]


def keep_each(client: Any, job: Job, clock: Clock) -> list[Claim]:
    """`cat_many` for a native peer."""
    contents: dict[str, Any] = {}
    with clock():
        client.read_each(job.data.spans, contents.__setitem__)
    return [claim(*span, contents[name]) for name, span in job.data.spans.items()]


def records(data: Data) -> list[tuple[str, int, int]]:
    """Each record's shard, its offset there, and its start in the source stream."""
    return [
        (name, offset, start + offset)
        for name, (start, size) in data.spans.items()
        for offset in range(0, size, RECORD)
    ]


def read_record(client: Any, record: tuple[str, int, int]) -> Claim:
    name, offset, start = record
    return claim(start, RECORD, client.read_range(name, offset, RECORD))


def epochs(client: Any, job: Job, clock: Clock) -> list[Claim]:
    everything = records(job.data)
    orders = [random.Random(epoch).sample(everything, len(everything)) for epoch in range(3)]
    claims: list[Claim] = []
    with clock(), ThreadPoolExecutor(16) as pool:
        client.look_into("shards")
        for order in orders:
            claims += pool.map(lambda record: read_record(client, record), order)
    return claims


def write(client: Any, job: Job, clock: Clock) -> list[Claim]:
    data = job.data
    chunks = [bytes(cut(start, MIB)) for start in range(0, data.size, MIB)]
    if job.warm_up:
        with client.open(WARM_UP, "wb") as file:
            file.write(b"x")
    with clock(), client.open(data.name, "wb") as file:
        for chunk in chunks:
            file.write(chunk)
    return [Claim(0, data.size, None, stored_as=data.name)]


# The workloads below read from memory, where even a check would blur the times.


def stream_unchecked(client: Any, job: Job, clock: Clock) -> list[Claim]:
    with clock():
        client.stream(job.data.name, lambda chunk: None)
    return streamed(client, job.data)


def warm_seeks(client: Any, job: Job, clock: Clock) -> list[Claim]:
    claims = streamed(client, job.data)
    spans = random_spans(job.data.size, scaled(200_000, job.scale), 4 * KIB)
    with client.open(job.data.name) as file, clock():
        for start, size in spans:
            file.seek(start)
            file.read(size)
    pieces = client.read_ranges(job.data.name, spans)
    return claims + [claim(*span, piece) for span, piece in zip(spans, pieces, strict=True)]


_COPY_PASSES = 16
_COPY_SIZE = 16 * MIB


def warm_readinto(client: Any, job: Job, clock: Clock) -> list[Claim]:
    claims = streamed(client, job.data)
    target = memoryview(bytearray(b"\1") * job.data.size)
    with client.open(job.data.name) as file, clock():
        for _ in range(_COPY_PASSES):
            file.seek(0)
            for start in range(0, len(target), _COPY_SIZE):
                file.readinto(target[start : start + _COPY_SIZE])
    return [*claims, claim(0, len(target), target)]


def memcpy(client: Any, job: Job, clock: Clock) -> list[Claim]:
    source = memoryview(cut(0, job.data.size))
    target = memoryview(bytearray(b"\1") * job.data.size)
    with clock():
        for _ in range(_COPY_PASSES):
            for start in range(0, len(target), _COPY_SIZE):
                target[start : start + _COPY_SIZE] = source[start : start + _COPY_SIZE]
    return [claim(0, len(target), target)]
