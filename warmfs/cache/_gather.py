"""Reads that pass the cache by: parallel requests straight into the caller's buffers."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

from warmfs._util.checksums import Bytes
from warmfs._util.memory import copy_into
from warmfs.cache._source import Cancelled, Receiver, Source, Urgency

# Twice the connections of one store, so that none idles behind a slow request.
_MAX_PENDING = 64


class Span(NamedTuple):
    """The bytes of `source` from `start`, and where they go."""

    source: Source
    start: int
    out: memoryview
    tag: int = 0

    @property
    def stop(self) -> int:
        return self.start + len(self.out)

    def cut(self, start: int, stop: int) -> "Span":
        return Span(self.source, start, self.out[start - self.start : stop - self.start], self.tag)


def plan(spans: Iterable[Span], size: int, max_gap: int) -> Iterator[list[Span]]:
    """Group sorted spans into requests, each within one multiple of `size`."""
    group: list[Span] = []
    for span in spans:
        start = span.start
        while start < span.stop:
            stop = min(span.stop, (start // size + 1) * size)
            if group and not (
                group[0].source is span.source
                and group[0].start // size == start // size
                and 0 <= start - group[-1].stop <= max_gap
            ):
                yield group
                group = []
            group.append(span.cut(start, stop))
            start = stop
    if group:
        yield group


class _Scatter:
    """Receives one request and deals its bytes out to the spans."""

    def __init__(self, spans: list[Span]) -> None:
        self.spans = spans
        self.wanted = True
        self.error: BaseException | None = None
        self.done = threading.Event()
        self._rest = deque((span.start, span.stop, span.out) for span in spans)
        self._offset = spans[0].start
        self._lock = threading.Lock()  # Held while writing, so that `stop` can outwait a write.

    def run(self, fetch: Callable[[Source, int, int, Receiver], None]) -> None:
        try:
            if self.wanted:
                source, start, stop = self.spans[0].source, self._offset, self.spans[-1].stop
                fetch(source, start, stop, self)
                if self._rest and source.size is not None:
                    raise OSError(f"the read of {source.file!r} ended before its range did")
                if self._rest:
                    self.spans = [self.spans[0].cut(start, self._offset)]
        except BaseException as error:
            if self._rest:
                self.error = error
        finally:
            self.done.set()

    def write(self, data: Bytes) -> None:
        with self._lock:
            if not self.wanted:
                raise Cancelled
            offset = self._offset
            end = self._offset = offset + len(data)
            rest = self._rest
            while rest:
                start, stop, out = rest[0]
                if start <= offset and end < stop:
                    copy_into(out[offset - start : end - start], data)
                    return
                low, high = max(start, offset), min(stop, end)
                if low < high:
                    part = memoryview(data)[low - offset : high - offset]
                    copy_into(out[low - start : high - start], part)
                if end < stop:
                    return
                rest.popleft()
            self.done.set()

    def stop(self) -> None:
        """Afterwards nothing writes to the buffers, or keeps them alive."""
        with self._lock:
            self.wanted = False
            self._rest.clear()
            self.spans = []


class Gather:
    """Runs requests in parallel, and iterates over their spans in order, as each is filled.

    After its `with` block, nothing writes to the buffers.
    """

    def __init__(
        self, requests: Iterable[list[Span]], fetch: Callable[[Source, int, int, Receiver], None]
    ) -> None:
        self._requests = iter(requests)
        self._fetch = fetch
        self._pending: deque[_Scatter] = deque()
        self._filled: deque[Span] = deque()

    def __enter__(self) -> "Gather":
        try:
            self._top_up()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        for scatter in self._pending:
            scatter.stop()

    def __next__(self) -> Span:
        if not self._filled:
            scatter = self._pending[0]
            if not scatter.done.is_set():
                counters, began = scatter.spans[0].source.counters, time.perf_counter()
                scatter.done.wait()
                counters.waits += 1
                counters.wait_seconds += time.perf_counter() - began
            if scatter.error:
                raise scatter.error
            self._filled.extend(scatter.spans)
            self._pending.popleft().stop()
            self._top_up()
        return self._filled.popleft()

    def _top_up(self) -> None:
        while len(self._pending) < _MAX_PENDING and (spans := next(self._requests, None)):
            urgency = Urgency.WANTED if self._pending else Urgency.NEEDED
            self._pending.append(_Scatter(spans))
            spans[0].source.schedule(partial(self._pending[-1].run, self._fetch), urgency)
