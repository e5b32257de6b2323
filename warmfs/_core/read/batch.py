"""Reads many small files whole on one thread, which costs less CPU than a thread for each.

Each file's task is offered here first. One thread opens the accepted files with the backend's
batch, and finishes their tasks. A file that needs more than one plain request, because it is
large, missing, damaged or slow, goes back to the pool and is read in the ordinary way.
"""

import logging
import math
import time
from collections import deque
from typing import Any, Generic, NamedTuple, TypeVar

from warmfs._core.lookup.entry import StatEntry
from warmfs._core.read.slices import read_if_cached
from warmfs._core.read.verify import SMALL_FILE, is_intact
from warmfs._core.read.version import Version
from warmfs._core.requests.limiter import INITIAL_LIMIT
from warmfs._core.store import Store
from warmfs._observing.counting import Wait, count_wait
from warmfs._util.pool import Pool, Task
from warmfs._util.reentry import calls, outside_entry_point
from warmfs.cache._expiring import Entry
from warmfs.cache._shared import Claim
from warmfs.plugins import FileStat, ReadRequest
from warmfs.plugins._backend import _ReadBatch

R = TypeVar("R")
Data = TypeVar("Data", bytes, bytes | None)

# This many files are read singly first. They show whether the files are small, and find the
# credentials and the bucket's region.
_TRIAL_FILES = 16
# A file that is handed back costs a second round trip, so batching ends once more than this share
# of the files are handed back.
_MAX_HANDED_BACK = 1 / 8
_MAX_IN_FLIGHT = 256

_log = logging.getLogger("warmfs.requests")
_threads = Pool("warmfs-batch", 64, inner=True)


class _Read(NamedTuple):
    task: Task[Any]
    flight: Entry[StatEntry]
    asked: float
    claim: Claim | None
    """Makes the other processes of the shared tier wait for this download."""


class Batcher(Generic[R]):
    """For one call that reads many files on `pool`. A task that it finishes gets `bytes`."""

    def __init__(self, pool: Pool, in_flight: int) -> None:
        self._pool, self._in_flight = pool, min(in_flight, _MAX_IN_FLIGHT)
        self._small = self._other = 0.0
        self._store: Store | None = None
        self._batch: _ReadBatch | None = None
        self._queue: deque[tuple[str, Task[R]]] = deque()
        self._turn = [None]
        """Whoever pops this runs the batch, and puts it back when there is nothing left to do."""

    def note(self, content: Data) -> Data:
        """Tell it of a file that was read in the ordinary way. Returns `content`."""
        if content and len(content) <= SMALL_FILE:
            self._small += 1
        else:
            self._other += 1
        return content

    def offer(self, store: Store, path: str, task: Task[Any]) -> bool:
        """Take over the task that reads the current version of `path`, if a batch suits it."""
        if data := read_if_cached(store, path):
            task.finish(data)
            return True
        if self._small < _TRIAL_FILES or self._other > self._small * _MAX_HANDED_BACK:
            return False
        if self._store is None:
            self._store, self._batch = store, store.backend._open_batch()
        if store is not self._store or self._batch is None or calls.depth:
            return False
        blocks = store.blocks
        if not blocks.enabled or blocks.block_size > SMALL_FILE:
            return False
        throttled = store.scheduler.limiter.limit < INITIAL_LIMIT
        if throttled or blocks.table.keys_of(store.file_key(path)):
            return False
        self._queue.append((path, task))
        if self._turn:
            if len(self._queue) == 1:  # Otherwise a thread is on its way.
                _threads.start(self._take_turn)
        else:
            self._batch.wake()
        return True

    def _take_turn(self) -> None:
        while self._queue:
            try:
                self._turn.pop()
            except IndexError:
                return
            try:
                assert self._store and self._batch
                self._run(self._store, self._batch)
            finally:
                self._turn.append(None)

    def _run(self, store: Store, batch: _ReadBatch) -> None:
        running: dict[str, _Read] = {}
        try:
            while self._queue or running:
                while self._queue and len(running) < self._in_flight:
                    self._start(store, batch, running, *self._queue[0])
                    self._queue.popleft()
                for request, stat, data in batch.collect() if running else ():
                    self._finish(store, running[request.path], stat, data)
                    del running[request.path]
                    # The other files are queued behind this one, and are not stuck. Tell the
                    # processes that wait for them.
                    for read in running.values() if store.blocks.shared else ():
                        if read.claim:
                            read.claim.heartbeat()
        except Exception:
            _log.debug("a batch of small files failed", exc_info=True)
            self._other = math.inf
            while self._queue:
                self._hand_back(self._queue.popleft()[1])
        finally:
            batch.close()
            for read in running.values():
                self._give_up(store, read)

    def _start(
        self, store: Store, batch: _ReadBatch, running: dict[str, _Read], path: str, task: Task[R]
    ) -> None:
        if task.done():  # It has been cancelled.
            return
        blocks, known = store.blocks, store.recall(path, None)
        is_large = known is not None and known.stat.size > blocks.block_size
        flight = None if is_large or path in running else store.begin_opening(path)
        if flight is None:
            return self._hand_back(task)
        claim = blocks.shared.claim_small(store.file_key(path)) if blocks.shared else None
        running[path] = _Read(task, flight, time.time(), claim)
        # Another reader may have fetched it since it was offered.
        is_cold = (claim or not blocks.shared) and not store.may_be_cached(path)
        if is_cold and batch.add(ReadRequest(path, 0, blocks.block_size)):
            store.counters.requests += 1
            store.counters.http_requests += 1
        else:
            self._give_up(store, running.pop(path))

    def _finish(self, store: Store, read: _Read, stat: FileStat | None, data: bytes) -> None:
        counters, blocks = store.counters, store.blocks
        counters.bytes_fetched += len(data)
        whole = stat is not None and stat.size == len(data)
        if stat and whole and not is_intact(store, stat, stat.checksum, data):
            stat = None
        # The settings may have changed since the request was made.
        if stat and blocks.enabled and len(data) == min(stat.size, blocks.block_size):
            version = Version(store, stat)
            blocks.insert(version, data, None)
            version.count_download(0, len(data))
        self._end(store, read, stat)
        if stat and whole:
            self._small += 1
            counters.opens += 1
            counters.bytes_served += len(data)
            # Count the wait that a thread would have had, if it had read the file singly.
            count_wait(counters, Wait.READ, max(time.time() - read.asked, 0))
            read.task.finish(data)
        else:
            self._other += stat is None  # A large file is counted when it has been read.
            self._hand_back(read.task)

    def _give_up(self, store: Store, read: _Read) -> None:
        self._end(store, read, None)
        self._hand_back(read.task)

    def _end(self, store: Store, read: _Read, stat: FileStat | None) -> None:
        store.end_opening(read.flight, stat, read.asked)
        if read.claim:
            read.claim.release()

    def _hand_back(self, task: Task[R]) -> None:
        outside_entry_point(self._pool.start, task.run)
