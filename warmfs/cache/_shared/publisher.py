"""The receiver that stands between a download and its reader, and fills the shared folder."""

import mmap
import threading
from collections.abc import Callable, Sequence

from warmfs._util.target import Target, prefer_huge_pages
from warmfs.cache._policies.ranges import STREAM_REQUEST
from warmfs.cache._shared.locks import Claim
from warmfs.cache._shared.store import BlockStore
from warmfs.cache._source import Receiver, Source, pass_on

# Enough for the requests of a stream that end together. The rest go back to the kernel.
_MAX_SPARES = 8

_spares: list[memoryview] = []


def take_buffer(size: int) -> memoryview:
    """At least that many bytes. Only the pages that get used take memory."""
    if size <= STREAM_REQUEST and _spares:
        try:
            return _spares.pop()
        except IndexError:  # Another thread has taken the last.
            pass
    buffer = memoryview(mmap.mmap(-1, max(size, STREAM_REQUEST), mmap.MAP_PRIVATE))
    if size >= STREAM_REQUEST // 2:
        prefer_huge_pages(buffer)
    return buffer


def give_back(buffer: memoryview) -> None:
    if len(_spares) < _MAX_SPARES and len(buffer) == STREAM_REQUEST:
        _spares.append(buffer)


class Publisher:
    """Receives the whole blocks from `start` to `stop`, and passes on what `receiver` wants.

    They arrive in a buffer of its own, because a reader may change its buffer while the block is
    being written to the folder. They are published before they are passed on, so that a reader
    that exits leaves them all.
    """

    def __init__(
        self,
        store: BlockStore,
        source: Source,
        start: int,
        stop: int,
        receiver: Receiver,
        claims: Sequence[Claim],
    ) -> None:
        """Arriving bytes count as progress for `claims`."""
        self._store, self._source, self._receiver, self._claims = store, source, receiver, claims
        self._runs = stop - start > store.block_size and store.takes_runs()
        self._buffer = take_buffer(stop - start)
        # A request and its hedge report progress from two threads. Guards the two fields below.
        self._lock = threading.Lock()
        self._published = start
        self._closed = False
        self.target = Target([(start, self._buffer[: stop - start])])

    @property
    def wanted(self) -> bool:
        return self._receiver.wanted

    def on_cancel(self, wake: Callable[[], object]) -> None:
        self._receiver.on_cancel(wake)

    def progressed(self) -> None:
        for claim in self._claims:
            claim.heartbeat()
        with self._lock:
            if not self._closed:
                self._publish(self._runs)

    def close(self) -> None:
        """The download has ended. The whole blocks of an unfinished run are published singly."""
        self.target.close()
        with self._lock:
            if not self._closed:
                self._closed = True
                self._publish(runs=False)
                give_back(self._buffer)

    def _publish(self, runs: bool) -> None:
        target, size, total = self.target, self._store.block_size, self._source.size
        run = self._store.run_blocks * size
        while (offset := self._published) < target.stop:
            whole_run = runs and not offset % run and min(offset + run, total) <= target.stop
            end = min(offset + (run if whole_run else size), target.stop)
            if end > target.filled:
                return
            data = self._buffer[offset - target.start : end - target.start]
            self._store.publish(self._source, offset // size, data)
            self._published = end
            pass_on(self._receiver, offset, data)
