"""Brings blocks into the table: claims them, merges them into requests, and wakes their readers."""

import copy
import sys
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from warmfs._util.fork import reset_after_fork
from warmfs.cache._admission import FIRST_USE_SHARE
from warmfs.cache._arena import Arena
from warmfs.cache._fetch import Fetch, Stream
from warmfs.cache._readahead import MAX_REQUEST, MAX_WINDOW, neighbourhood, request_size
from warmfs.cache._source import Cancelled, Receiver, Source, Urgency
from warmfs.cache._table import Block, BlockTable, FetchState

if TYPE_CHECKING:
    from warmfs.cache._shared import SharedTier

# A block that has waited this long for its reader gives way to other read-ahead.
_ABANDONED_SECONDS = 10.0
# Streams that stalled this recently share the room for read-ahead equally.
_ACTIVE_SECONDS = 2.0
# Blocks arrive in bursts. A window that grew only at the next wait would leave the link idle.
_HURRY_SECONDS = 0.1
# Where the size is unknown, every block beyond the end costs a useless fetch.
_MAX_BLIND_BLOCKS = 16


class Loader:
    """`lock` guards the table, the blocks' states and waiters, and the fields of this class.

    Nothing waits, fetches or starts a thread while holding it: methods that claim blocks return
    their fetches, for the caller to `start` once it has let go.
    """

    def __init__(
        self,
        table: BlockTable,
        block_size: int,
        max_staleness: float,
        clock: Callable[[], float],
        shared: "SharedTier | None",
        beside: "Loader | None" = None,
    ) -> None:
        """`beside` loads blocks of another size into the same table, and lends its lock."""
        self.table = table
        self.lock: threading.Lock = beside.lock if beside else threading.Lock()
        self._borrowers: list[Loader] = []
        self.block_size = block_size
        self._max_staleness = max_staleness
        self._clock = clock
        self.shared = shared
        # The shared tier stores this many blocks together, if one request brings them all.
        self._run_blocks = shared.run_blocks if shared else 1
        self._arena = Arena(max(block_size, 1))
        self._active: OrderedDict[int, float] = OrderedDict()
        # With `max_staleness`: (key, index) -> (birth, whether the whole file expires with it).
        self._births: OrderedDict[tuple[str, int], tuple[float, bool]] = OrderedDict()
        if beside:
            beside._borrowers.append(self)
        else:
            reset_after_fork(self)

    def _after_fork(self) -> None:
        if self.lock.locked():
            self.table.repair()
        self.lock = threading.Lock()
        for borrower in self._borrowers:
            borrower.lock = self.lock
        for block in list(self.table.loading.blocks):
            self.table.fail(block)

    def plan(
        self, source: Source, start: int, stop: int, stream: Stream, rewind: bool = True
    ) -> list[Fetch]:
        """Claim what a reader at `start` will need up to `stop`, and its read-ahead. Locked.

        A reader whose block is missing has lost its read-ahead, which `rewind` asks for again.
        With `start` at `stop`, only read-ahead is claimed.
        """
        self._abandon_unread()
        table, size = self.table, self.block_size
        urgency = Urgency.HINT if source.keep else Urgency.WANTED
        span = min(stop - start, MAX_WINDOW, table.allowance(urgency))
        if source.size is None:
            span = self._blind_span(source, start, span)
        window = 0
        if stream.ahead and stream.ahead.window and source.size is not None:
            share = table.allowance(Urgency.AHEAD) // max(len(self._active), 1)
            window = min(stream.ahead.window, share)
        # Several requests must fit in what little room there is, or the link would idle.
        per_request = min(
            request_size(span + window), max(table.allowance(Urgency.AHEAD) // 4, size)
        )
        if self.shared and per_request > (run := self._run_blocks * size):
            per_request -= per_request % run

        fetches: list[Fetch] = []
        if start == stop:
            stream.frontier = max(stream.frontier, stop)
        elif table.get(source.key, start // size) is None:
            if rewind:
                stream.frontier = start
            first = min(stop, start - start % size + per_request)
            self._claim(source, start, first, stream, Urgency.NEEDED, per_request, fetches)
        horizon = start + span
        if horizon < stop:
            horizon -= horizon % per_request  # Wait until there is a whole request to make.
        self._claim(
            source, max(start, stream.frontier), horizon, stream, urgency, per_request, fetches
        )
        if window and stream.ahead and source.size is not None and stream.frontier >= stop:
            horizon = min(max(stream.ahead.end, stop) + window, start + max(span, MAX_WINDOW))
            if horizon < source.size and window >= 2 * per_request:
                horizon -= horizon % per_request
            horizon = min(horizon, source.size)
            self._claim(
                source, stream.frontier, horizon, stream, Urgency.AHEAD, per_request, fetches
            )
        return fetches

    def plan_neighbours(self, source: Source, start: int, stop: int, stream: Stream) -> list[Fetch]:
        """Claim the blocks around a small read in a file that is being read all over. Locked."""
        table, size = self.table, self.block_size
        streaming = stream.ahead is not None and stream.ahead.window
        if source.size is None or source.keep or streaming or stop - start > size:
            return []
        blocks = table.versions.get(source.key, {})
        around = neighbourhood(start, len(blocks) * size, source.size)
        fetches: list[Fetch] = []
        # In a full cache they would be gone before their turn came.
        if around and table.weight + MAX_REQUEST <= table.max_bytes * FIRST_USE_SHARE:
            # A stream of their own, since this reader's handle is often closed at once.
            self._claim(source, *around, Stream(), Urgency.AHEAD, MAX_REQUEST, fetches)
        return fetches

    def request(
        self, source: Source, start: int, stop: int, stream: Stream, urgency: Urgency
    ) -> bool:
        """Start fetching a range that nobody waits for yet. False if room ran out."""
        fetches: list[Fetch] = []
        with self.lock:
            self._abandon_unread()
            size, frontier = request_size(stop - start), stream.frontier
            stop = min(stop, source.size or 0)
            reached = self._claim(source, start, stop, stream, urgency, size, fetches)
            stream.frontier = frontier  # That belongs to the stream's own read-ahead.
        self.start(fetches)
        return reached >= stop

    def adopt(self, source: Source, start: int, stop: int) -> Fetch:
        """A receiver for whole blocks that are already on their way. Call `settle` at its end."""
        fetch = self._new_fetch(source, None, Urgency.NEEDED)
        fetch.started = fetch.needed = True
        with self.lock:
            for offset in range(start, stop, self.block_size):
                index, size = offset // self.block_size, min(self.block_size, stop - offset)
                block = None
                if self.table.get(source.key, index) is None:
                    block = self.table.claim(source, index, size, Urgency.NEEDED)
                if block:
                    block.fetch, block.state = fetch, FetchState.FETCHING
                fetch.blocks.append(block or size)
        return fetch

    def fetch(self, source: Source, start: int, stop: int, receiver: Receiver) -> None:
        """Deliver a range without adding to the table."""
        if self.shared:
            self.shared.fetch(source, start, stop, receiver)
        else:
            source.fetch(start, stop, receiver)

    def note_stall(self, stream: Stream) -> None:
        """Locked."""
        if stream.ahead:
            stream.ahead.stall()
            if stream.ahead.window:
                self._active.pop(id(stream), None)
                now = self._active[id(stream)] = self._clock()
                while now - next(iter(self._active.values())) > _ACTIVE_SECONDS:
                    self._active.popitem(last=False)

    def note_progress(self, stream: Stream) -> None:
        """Locked. A reader that has only just stopped waiting is about to wait again."""
        if stream.ahead and self._clock() - stream.resumed < _HURRY_SECONDS:
            stream.ahead.stall()

    def forget(self, stream: Stream) -> None:
        """Locked. The stream has reached the end of its file."""
        self._active.pop(id(stream), None)

    def start(self, fetches: list[Fetch]) -> None:
        for fetch in fetches:
            self._queue(fetch, Urgency.HINT if fetch.source.keep else fetch.urgency)

    def wait(self, block: Block, source: Source, stream: Stream) -> None:
        """Return when the block is FINISHED or in ERROR."""
        with self.lock:
            if block.state in (FetchState.FINISHED, FetchState.ERROR):
                return
            signal = threading.Lock()
            signal.acquire()
            block.waiters = [*(block.waiters or ()), signal]
            fetch: Fetch = block.fetch
            fetch.needed |= fetch.stream is not stream
        if not (fetch.started or fetch.hurried or (source.keep and fetch.stream is stream)):
            # It is still queued, or an interrupt kept its owner from queueing it. Whichever of
            # the two jobs runs first does the work.
            self._queue(fetch, Urgency.HINT if source.keep else Urgency.NEEDED)
        elif sys.is_finalizing():
            self.settle(fetch, None)  # Its thread will never run again, so the reader starts anew.
        began = time.perf_counter()
        signal.acquire()
        stream.resumed = self._clock()
        if not source.keep:
            source.counters.waits += 1
            source.counters.wait_seconds += time.perf_counter() - began

    def settle(self, fetch: Fetch, error: BaseException | None) -> None:
        """End a fetch. Each block that it did not fill fails, and its waiters wake."""
        with self.lock:
            for block in fetch.blocks:
                if isinstance(block, Block) and block.state is not FetchState.FINISHED:
                    self._fail(block, error or Cancelled())
            fetch.blocks.clear()

    def _skip(self, fetch: Fetch, count: int) -> None:
        """Give up a fetch's next blocks, which their reader will find in the shared tier."""
        error = Cancelled()
        with self.lock:
            for block in fetch.blocks[:count]:
                assert isinstance(block, Block)
                self._fail(block, error)
            del fetch.blocks[:count]

    def _fail(self, block: Block, error: BaseException) -> None:
        block.error, block.fetch = error, None
        self.table.fail(block)
        _wake(block)

    def prune(self) -> None:
        """Drop the blocks that are older than `max_staleness`. Locked."""
        now = self._clock()
        while self._births:
            name, (born, whole_file) = next(iter(self._births.items()))
            if now - born <= self._max_staleness:
                return
            del self._births[name]
            if block := self.table.get(*name):
                if block.state is not FetchState.FINISHED:
                    continue
                if whole_file:
                    self.table.remove_version(block.key)
                self.table.remove(block)

    def _claim(
        self,
        source: Source,
        start: int,
        stop: int,
        stream: Stream,
        urgency: Urgency,
        per_request: int,
        fetches: list[Fetch],
    ) -> int:
        """Claim the missing blocks of a range, as far as there is room, and return how far."""
        if start >= stop:
            return stop
        table, size = self.table, self.block_size
        per_fetch = 1 if source.size is None else max(per_request // size, 1)
        run = self._run_blocks if per_request >= self._run_blocks * size else 1
        index, last = start // size, -(-stop // size)
        fetch = None
        while index < last:
            if table.get(source.key, index):
                fetch = None
                index += 1
                continue
            unit = 1 if index % run else run
            if fetch is None or len(fetch.blocks) + unit > per_fetch:
                # A trickle of one-block requests would cost more than waiting for room.
                whole = min(per_fetch * size, stop - index * size)
                if urgency is not Urgency.NEEDED and table.room(urgency) < whole:
                    break
                fetch = None
            length = size if source.size is None else min(size, source.size - index * size)
            block = table.claim(source, index, length, urgency)
            if block is None:
                break
            if fetch is None:
                fetch = self._new_fetch(source, stream, urgency)
                fetches.append(fetch)
            fetch.blocks.append(block)
            block.fetch, block.stream = fetch, stream
            if self._arena.suits(length):
                # By its first byte, a burst of evictions would have gone back to the kernel.
                block.memory = self._arena.take_resident()
            block.guessed = urgency is Urgency.AHEAD
            if urgency is Urgency.NEEDED:
                urgency = Urgency.WANTED  # Only the first block is waited for.
            index += 1
        stream.frontier = max(stream.frontier, index * size)
        return index * size

    def _blind_span(self, source: Source, start: int, span: int) -> int:
        """Cut `span` short at a block that has shown where the file ends."""
        size = self.block_size
        span = min(span, _MAX_BLIND_BLOCKS * size)
        for index in range(start // size, -(-(start + span) // size)):
            block = self.table.get(source.key, index)
            if block and block.size < size:
                return (index + 1) * size - start
        return span

    def _new_fetch(self, source: Source, stream: Stream | None, urgency: Urgency) -> Fetch:
        publish = partial(self._publish, source.size is None)
        return Fetch(source, stream, urgency, self._arena, publish)

    def _queue(self, fetch: Fetch, urgency: Urgency) -> None:
        fetch.source.schedule(partial(self._run, fetch), urgency)
        fetch.hurried |= urgency is Urgency.NEEDED

    def _run(self, fetch: Fetch) -> None:
        with self.lock:
            if fetch.started:
                return
            fetch.started = True
            blocks = [block for block in fetch.blocks if isinstance(block, Block)]
            for block in blocks:
                block.state = FetchState.FETCHING
        start = blocks[0].index * self.block_size
        stop = start + sum(block.size for block in blocks)
        del blocks, block  # Holding them would keep evicted blocks' memory in use.
        try:
            if fetch.wanted:
                self._fill(fetch, start, stop)
                if fetch.wanted:
                    fetch.end()
        except BaseException as error:
            self.settle(fetch, error)
        else:
            self.settle(fetch, None)

    def _fill(self, fetch: Fetch, start: int, stop: int) -> None:
        source, shared = fetch.source, self.shared
        if shared is None:
            source.fetch(start, stop, fetch)
        elif fetch.urgency is Urgency.AHEAD:
            # Its reader can take the rest from the shared tier, with one copy instead of three.
            shared.fetch(source, start, stop, fetch, partial(self._skip, fetch))
        else:
            downloaded = shared.fetch(source, start, stop, fetch)
            if downloaded and fetch.stream and fetch.urgency is Urgency.NEEDED:
                # Nobody else brought it, so what read-ahead skipped may not be coming either.
                fetch.stream.frontier = 0

    def _publish(self, unversioned: bool, blocks: list[Block]) -> None:
        with self.lock:
            now = self._clock()
            for block in blocks:
                self.table.finish(block, len(block.view))
                block.born, block.fetch = now, None
                if block.guessed:
                    block.counters.read_ahead_bytes += block.size
                if self._max_staleness and block.queue:
                    self._record_birth(block, unversioned)
                if block.waiters:
                    _wake(block)

    def _record_birth(self, block: Block, unversioned: bool) -> None:
        self._births.pop((block.key, block.index), None)
        self._births[block.key, block.index] = (block.born, unversioned)
        # Evicted blocks leave their entries behind, which must not pile up until they expire.
        if len(self._births) > 2 * self.table.count + 1024:
            for name in [name for name in self._births if not self.table.get(*name)]:
                del self._births[name]

    def _abandon_unread(self) -> None:
        now = self._clock()
        while block := self.table.unread.oldest():
            waited_for = block.stream is not None and not block.stream.closed
            if waited_for and now - block.born <= _ABANDONED_SECONDS:
                return
            self.table.abandon(block)


def _wake(block: Block) -> None:
    for signal in block.waiters or ():
        signal.release()
    block.waiters = None


def own_copy(error: BaseException) -> BaseException:
    """A twin of an error that several threads raise, so that their tracebacks stay apart."""
    try:
        twin = copy.copy(error)
    except Exception:
        return error
    if twin.args != error.args:
        return error
    twin.__cause__ = error.__cause__
    return twin.with_traceback(error.__traceback__)
