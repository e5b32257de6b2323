"""obstore's native calls, with large objects split into parallel ranges.

obstore reads one object over one connection, and `get_ranges` joins neighbouring ranges into one
request. So its best use is to split the object here, and to reuse small buffers: ranges that are
all held at once spend most of their time in page faults.
"""

import asyncio
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import obstore.store

from benchmarks.job import ACCESS_KEY, BUCKET, REGION, SECRET_KEY, Job
from benchmarks.memory import huge_pages
from benchmarks.source import GIB, MIB

_RANGE = 4 * MIB
_FILES_IN_FLIGHT = 64
# A range that ends beyond a small object fetches it in one call. `get` and then `bytes` are two,
# each with its own wait for the GIL.
_BEYOND_THE_END = GIB


class ObstoreClient:
    def __init__(self, job: Job) -> None:
        # The default timeout of 30 s covers a whole body, which a slow link outlasts.
        options: Any = {"allow_http": True, "timeout": "10m"}
        if job.ca_file:
            options["root_certificate"] = Path(job.ca_file).read_text()
        self._store: Any
        if job.store == "s3":
            self._store = obstore.store.S3Store(
                BUCKET,
                endpoint=job.url,
                region=REGION,
                access_key_id=ACCESS_KEY,
                secret_access_key=SECRET_KEY,
                unsigned_payload=True,  # Spares it a SHA-256 of every upload.
                client_options=options,
            )
        else:
            self._store = obstore.store.GCSStore(
                BUCKET, base_url=job.url, bearer_token="testing", client_options=options
            )
        self._connections = job.connections

    def open(self, name: str, mode: str) -> Any:
        assert mode == "wb"
        return obstore.open_writer(self._store, name, max_concurrency=max(self._connections, 12))

    def look_into(self, folder: str) -> None:
        """Its reads need no listing."""

    def read(self, name: str) -> Any:
        return self._store.get_range(name, start=0, end=_BEYOND_THE_END)

    def read_range(self, name: str, start: int, size: int) -> Any:
        return self._store.get_range(name, start=start, length=size)

    def read_ranges(self, name: str, spans: Sequence[tuple[int, int]]) -> Iterator[Any]:
        in_flight = max(self._connections, _FILES_IN_FLIGHT)
        return _in_order(lambda span: self.read_range(name, *span), spans, in_flight)

    def stream(self, name: str, consume: Callable[[Any], None]) -> None:
        spans = _split(self._size(name))
        for chunk in _in_order(lambda s: self.read_range(name, *s), spans, self._connections):
            consume(chunk)

    def cat(self, name: str) -> memoryview:
        whole = huge_pages(self._size(name))

        def keep(start: int, data: Any) -> None:
            whole[start : start + len(data)] = data

        self._scatter(name, len(whole), keep)
        return whole

    def download(self, name: str, target: str) -> None:
        def keep(start: int, data: Any) -> None:
            with open(target, "r+b") as file:
                file.seek(start)
                file.write(data)

        Path(target).touch()
        self._scatter(name, self._size(name), keep)

    def read_each(self, names: Iterable[str], consume: Callable[[str, Any], None]) -> None:
        """Hand each object to `consume` as it arrives, with 64 in flight."""
        waiting = iter(names)

        async def work() -> None:
            for name in waiting:
                consume(name, await self._store.get_range_async(name, start=0, end=_BEYOND_THE_END))

        async def run() -> None:
            await asyncio.gather(*(work() for _ in range(_FILES_IN_FLIGHT)))

        asyncio.run(run())

    def _size(self, name: str) -> int:
        return int(self._store.head(name)["size"])

    def _scatter(self, name: str, size: int, keep: Callable[[int, Any], None]) -> None:
        with ThreadPoolExecutor(self._connections) as pool:
            list(pool.map(lambda span: keep(span[0], self.read_range(name, *span)), _split(size)))


def _split(size: int) -> list[tuple[int, int]]:
    return [(start, min(_RANGE, size - start)) for start in range(0, size, _RANGE)]


def _in_order(fetch: Callable[[Any], Any], items: Iterable[Any], in_flight: int) -> Iterator[Any]:
    with ThreadPoolExecutor(in_flight) as pool:
        futures = (pool.submit(fetch, item) for item in items)
        window = deque(itertools.islice(futures, in_flight))
        while window:
            result = window.popleft().result()
            window.extend(itertools.islice(futures, 1))
            yield result


connect = ObstoreClient
