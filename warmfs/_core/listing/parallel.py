"""Fetches the pages of a long listing several at a time, and yields them as they arrive."""

import os
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from queue import Empty, SimpleQueue
from typing import TypeVar

from warmfs._core.listing.partition import Part, Partition
from warmfs._core.tree.paths import join
from warmfs._util.pool import Pool, Task
from warmfs._util.reentry import entry_point
from warmfs.plugins import FileStat, ListRequest, Page
from warmfs.plugins._pages import all_pages

T = TypeVar("T")
Fetch = Callable[[ListRequest], Page]

# A forked child that goes on with its parent's listing notices that after this time.
_POLL_SECONDS = 0.5

_threads = Pool("warmfs-list", 64, inner=True)
_start = entry_point(_threads.start)


def one_by_one(fetch: Fetch, request: ListRequest) -> Iterator[Page]:
    return all_pages(lambda token: fetch(replace(request, token=token)), request.path)


def in_parallel(
    fetch: Fetch, request: ListRequest, keep: Callable[[list[FileStat]], T], ordered: bool
) -> Iterator[T]:
    """Yield `keep(entries)` for each page, from a backend that lists in order.

    With `ordered`, what `keep` has made of a page is held until all pages before it are out.
    `fetch` is called inside an entry point, and the iterator must be used outside one. No request
    is made while the caller holds a page, beyond those under way.
    """
    partition = Partition(join(request.path, request.prefix))
    held: defaultdict[Part, deque[T]] = defaultdict(deque)
    fetcher, head = _Fetcher(fetch, request), 0
    try:
        while unfinished := [part for part in partition.parts if not part.done]:
            part, page = fetcher.next_page(unfinished)
            entries = partition.accept(part, list(page.entries), page.next_token is None)
            if len(partition.parts) > 1:  # They need not wait for `keep` or for the caller.
                fetcher.start([each for each in partition.parts if not each.done])
            if not ordered:
                yield keep(entries)
                continue
            held[part].append(keep(entries))
            while head < len(partition.parts):
                while pages := held.get(partition.parts[head]):
                    yield pages.popleft()
                if not partition.parts[head].done:
                    break
                head += 1
    finally:
        fetcher.cancel()


class _Fetcher:
    """Keeps one request under way for each part."""

    def __init__(self, fetch: Fetch, request: ListRequest) -> None:
        self._fetch, self._request = fetch, request
        self._reset()

    def _reset(self) -> None:
        self._pid = os.getpid()
        self._pages: dict[Part, Iterator[Page]] = {}
        self._running: dict[Part, Task[Page]] = {}
        self._ended: SimpleQueue[Part] = SimpleQueue()

    def start(self, parts: list[Part]) -> None:
        if self._pid != os.getpid():
            self._reset()  # Each part begins again from the name that it has reached.
        for part in parts:
            if part not in self._running:
                task = self._running[part] = Task(partial(next, self._pages_of(part)))
                _start(partial(_run, task, self._ended, part))

    def next_page(self, parts: list[Part]) -> tuple[Part, Page]:
        """Of whichever of these parts has one first."""
        if len(parts) == 1 and not self._running:  # A short listing needs no thread.
            return parts[0], entry_point(next)(self._pages_of(parts[0]))
        while True:
            self.start(parts)
            try:
                part = self._ended.get(timeout=_POLL_SECONDS)
            except Empty:
                continue
            return part, self._running.pop(part).result()

    def cancel(self) -> None:
        for task in list(self._running.values()):
            task.cancel()

    def _pages_of(self, part: Part) -> Iterator[Page]:
        if part not in self._pages:
            request = replace(self._request, _after=part.after, _until=part.until)
            self._pages[part] = one_by_one(self._fetch, request)
        return self._pages[part]


def _run(task: Task[Page], ended: SimpleQueue[Part], part: Part) -> None:
    task.run()
    ended.put(part)
