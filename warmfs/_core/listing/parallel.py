"""Fetches the pages of a long listing several at a time, and yields them as they arrive."""

import os
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from queue import Empty, SimpleQueue
from typing import TypeVar

from warmfs._core.listing.partition import NameRange, Partition
from warmfs._core.tree.paths import join
from warmfs._util.pool import Pool, Task
from warmfs._util.reentry import entry_point
from warmfs.plugins import FileStat, ListRequest, Page
from warmfs.plugins._pages import all_pages

T = TypeVar("T")
Fetch = Callable[[ListRequest], Page]

# A child that is forked in the middle of a listing has lost the threads that fetch its pages. It
# notices that after this time, and asks for the pages again.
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
    held: defaultdict[NameRange, deque[T]] = defaultdict(deque)
    fetcher, head = _Fetcher(fetch, request), 0
    try:
        while unfinished := [each for each in partition.ranges if not each.done]:
            names, page = fetcher.next_page(unfinished)
            entries = partition.accept(names, list(page.entries), page.next_token is None)
            if len(partition.ranges) > 1:  # Ask now, rather than after `keep` and the caller.
                fetcher.start([each for each in partition.ranges if not each.done])
            if not ordered:
                yield keep(entries)
                continue
            held[names].append(keep(entries))
            while head < len(partition.ranges):
                while pages := held.get(partition.ranges[head]):
                    yield pages.popleft()
                if not partition.ranges[head].done:
                    break
                head += 1
    finally:
        fetcher.cancel()


class _Fetcher:
    """Keeps one request under way for each range of names."""

    def __init__(self, fetch: Fetch, request: ListRequest) -> None:
        self._fetch, self._request = fetch, request
        self._reset()

    def _reset(self) -> None:
        self._pid = os.getpid()
        self._pages: dict[NameRange, Iterator[Page]] = {}
        self._running: dict[NameRange, Task[Page]] = {}
        self._ended: SimpleQueue[NameRange] = SimpleQueue()

    def start(self, ranges: list[NameRange]) -> None:
        if self._pid != os.getpid():
            self._reset()  # Each range begins again from the name that it has reached.
        for names in ranges:
            if names not in self._running:
                task = self._running[names] = Task(partial(next, self._pages_of(names)))
                _start(partial(_run, task, self._ended, names))

    def next_page(self, ranges: list[NameRange]) -> tuple[NameRange, Page]:
        """The page that arrives first from any of these ranges, and its range."""
        if len(ranges) == 1 and not self._running:  # A short listing needs no thread.
            return ranges[0], entry_point(next)(self._pages_of(ranges[0]))
        while True:
            self.start(ranges)
            try:
                names = self._ended.get(timeout=_POLL_SECONDS)
            except Empty:
                continue
            return names, self._running.pop(names).result()

    def cancel(self) -> None:
        for task in list(self._running.values()):
            task.cancel()

    def _pages_of(self, names: NameRange) -> Iterator[Page]:
        if names not in self._pages:
            request = replace(self._request, _after=names.after, _until=names.until)
            self._pages[names] = one_by_one(self._fetch, request)
        return self._pages[names]


def _run(task: Task[Page], ended: SimpleQueue[NameRange], names: NameRange) -> None:
    task.run()
    ended.put(names)
