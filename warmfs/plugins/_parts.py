"""The object stores' writer: one request for a small file, parallel parts for a large one."""

import logging
import mmap
import weakref
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import pairwise
from queue import Empty, SimpleQueue
from typing import NamedTuple, Protocol

from warmfs._util.checksums import CRCS, Crc
from warmfs._util.fork import reset_after_fork
from warmfs._util.pool import Pool, Task
from warmfs.plugins._backend import Writer

_log = logging.getLogger("warmfs.write")

# A part is one or more buffers of this size. It exceeds the smallest part that S3 and GCS take, 5
# MiB, and is a multiple of 256 KiB, as GCS requires.
BUFFER_SIZE = 8 * 1024 * 1024
# Buffers that one writer may hold. At 100 MB/s a connection and 30 ms a reply, 17 parts in flight
# fill a 10 Gb/s link, and the caller needs others to write into.
_WINDOW = 20
# Buffers that all writers together may hold before each is cut back to two parts.
_SHARED_WINDOW = 32
# A file up to this size stays on the heap, which is cheaper than faulting in a huge page for it.
_TINY = 256 * 1024
# Copies keep the GIL, and other threads get their turn between steps of this size. Releasing it for
# each write would cost up to 5 ms beside a busy thread, where a step takes 0.1 ms.
_COPY_STEP = 1024 * 1024

MAX_PARTS = 10_000
MAX_PART_BYTES = 5 * 1024**3
# The part size doubles after this many parts, and then at this interval. So 10,000 parts hold 9
# TiB, while the first 12 GiB use the smallest size.
_FIRST_DOUBLING = 1500
_DOUBLE_EVERY = 850

_NO_CRC = Crc(lambda data, crc: 0, lambda first, second, size: 0, 0)

_pool = Pool("warmfs-upload", 32, inner=True)


class Part(NamedTuple):
    """Consecutive bytes of the file that is being written."""

    number: int
    """Its position among the parts, counted from 1."""
    offset: int
    """Where it starts in the file."""
    size: int
    """Its length in bytes."""
    pieces: Sequence[memoryview]
    """Its bytes, which are valid only during the call that is given the part.

    No piece crosses a multiple of 8 MiB in the file.
    """
    crc: int
    """Its CRC by the writer's `checksum` algorithm, or 0 if the writer has none."""


EMPTY_PART = Part(1, 0, 0, [], 0)


class Upload(Protocol):
    """The requests of one write, which a backend supplies. Each method does its own retries.

    The calls are either `put` alone, or `begin`, `put_part` for each part, and `complete`.
    """

    def put(self, part: Part) -> None:
        """Publish a file that is this one part, which may be empty."""

    def begin(self) -> bool:
        """Start an upload in parts. Return False if they must come one at a time, in order."""

    def put_part(self, part: Part) -> str:
        """Send one part, which is never empty. This runs on a worker thread.

        Return a receipt for `complete`, such as the part's ETag.
        """

    def complete(self, receipts: Sequence[str], size: int, crc: int) -> None:
        """Publish the parts. `size` and `crc` describe the whole file."""

    def cancel(self) -> None:
        """Discard what `begin` started, even if it failed. No part is in flight."""


def part_size(number: int) -> int:
    doublings = max(0, (number - _FIRST_DOUBLING - 1) // _DOUBLE_EVERY + 1)
    return min(BUFFER_SIZE << doublings, MAX_PART_BYTES)


def split_part(part: Part, crc: Crc) -> list[Part]:
    """The part, cut into ones of `BUFFER_SIZE`. They keep its number."""
    if part.size <= BUFFER_SIZE:
        return [part]
    groups: list[list[memoryview]] = []
    at = 0
    for piece in part.pieces:
        if at % BUFFER_SIZE == 0:
            groups.append([])
        groups[-1].append(piece)
        at += len(piece)
    return [
        _make_part(part.number, part.offset + index * BUFFER_SIZE, pieces, crc)
        for index, pieces in enumerate(groups)
    ]


def _make_part(number: int, offset: int, pieces: Sequence[memoryview], crc: Crc) -> Part:
    value = 0
    for piece in pieces:
        value = crc.extend(piece, value)
    return Part(number, offset, sum(map(len, pieces)), pieces, value)


class _AllWriters:
    """The buffers of all writers, held weakly, so that a freed one stops being counted."""

    def __init__(self) -> None:
        self._after_fork()
        reset_after_fork(self)

    def _after_fork(self) -> None:
        self.buffers: set[weakref.ref[mmap.mmap]] = set()


_all_writers = _AllWriters()


class _PendingPart:
    """A part that has been handed to a worker thread."""

    __slots__ = ("buffers", "ended", "task")

    task: Task[tuple[str, int, int]]
    """Its result is the part's receipt, CRC and size."""

    def __init__(self, buffers: list[memoryview]) -> None:
        self.buffers = buffers
        self.ended = False


class PartWriter(Writer):
    """Cuts what is written into parts for an `Upload`, and sends them while the caller goes on.

    Parts have 8 MiB at first, and double after the first 12 GiB, so that there are at most 10,000.
    After an interrupt in `write` it is unknown how much was taken, so only `abort` is allowed.
    """

    def __init__(self, upload: Upload, checksum: str | None = None) -> None:
        """`checksum` is the algorithm of a `Checksum`, for the CRCs that `upload` is given."""
        if checksum is not None and checksum not in CRCS:
            raise ValueError(f"checksum={checksum!r}: expected one of {', '.join(CRCS)}, or None")
        self._upload = upload
        self._crc = CRCS[checksum] if checksum else _NO_CRC
        self._tiny: bytearray | None = bytearray()
        self._filling: list[memoryview] = []  # The buffers of the next part.
        self._borrowed: dict[int, memoryview] = {}  # The caller's own, by offset in that part.
        self._filled = 0
        self._offset = 0
        self._free: list[memoryview] = []
        self._owned: list[mmap.mmap] = []
        self._parts: list[_PendingPart] = []
        self._in_flight: list[_PendingPart] = []
        self._wakeups: SimpleQueue[None] = SimpleQueue()
        self._begun = self._writing = False
        self._parallel = True
        self._failure: BaseException | None = None

    def write(self, data: memoryview) -> None:
        """Buffer `data`, and start sending each part that is full.

        Waits if too many are in flight.
        """
        self._check()
        self._writing = True
        if self._tiny is not None and len(self._tiny) + len(data) <= _TINY:
            self._tiny += data
        else:
            held, self._tiny = self._tiny, None
            if held:
                self._fill(memoryview(held))
            self._fill(data)
        self._writing = False

    def commit(self) -> None:
        """Send what is left, wait for all parts, and publish the file."""
        self._check()
        self._writing = True
        if not self._begun:
            pieces = self._pieces() if self._tiny is None else [memoryview(self._tiny)]
            self._upload.put(_make_part(1, 0, pieces, self._crc))
        else:
            self._send()
            self._wait_until_fewer_than(1)
            whole = 0
            results = [part.task.result() for part in self._parts]
            for _, crc, size in results:
                whole = self._crc.combine(whole, crc, size)
            self._upload.complete([receipt for receipt, _, _ in results], self._offset, whole)
            self._begun = False
        self._release()

    def abort(self) -> None:
        """Wait for the parts in flight, and then cancel the upload."""
        self._failure = self._failure or ValueError("the write was aborted")
        # A part that lands after the cancellation would stay behind, and be billed.
        for task in [part.task for part in self._parts if not part.task.cancel()]:
            task.wait()
        self._release()
        if self._begun:
            try:
                self._upload.cancel()
            except OSError as error:
                _log.warning("could not cancel an unfinished upload: %s", error)
            self._begun = False

    def _check(self) -> None:
        if self._failure is not None:
            raise self._failure
        if self._writing:
            raise ValueError("an earlier call did not complete, so the write can only be aborted")

    def _fill(self, data: memoryview) -> None:
        # The caller cannot change a `bytes`, so it is sent without a copy, unless `data` is a small
        # view that would keep a much larger object alive. It still takes a buffer, which stays
        # untouched, so that it counts towards the limits on buffers.
        whole = len(data.obj) if type(data.obj) is bytes else 0
        may_borrow = _TINY <= whole <= 2 * len(data)
        while data:
            # A full part waits for one more byte, so that the last part is never empty.
            if self._filled == part_size(len(self._parts) + 1):
                self._send()
            used = self._filled % BUFFER_SIZE
            if not used:
                self._filling.append(self._take_buffer())
            count = min(len(data), BUFFER_SIZE - used)
            # The end of a large `bytes` is copied, since its part may wait long for more.
            if may_borrow and (whole <= BUFFER_SIZE or len(data) > part_size(len(self._parts) + 1)):
                self._borrowed[self._filled] = data[:count]
            else:
                count = min(count, _COPY_STEP)
                self._filling[-1][used : used + count] = data[:count]
            self._filled += count
            data = data[count:]

    def _take_buffer(self) -> memoryview:
        self._collect()
        while not self._free and not self._may_grow():
            self._wait_until_fewer_than(len(self._in_flight))
        if self._free:
            return self._free.pop()
        memory = mmap.mmap(-1, BUFFER_SIZE, flags=mmap.MAP_PRIVATE)
        with suppress(AttributeError, OSError):
            # Faulting in small pages is slower than the network.
            memory.madvise(mmap.MADV_HUGEPAGE)
        _all_writers.buffers.add(weakref.ref(memory, _all_writers.buffers.discard))
        self._owned.append(memory)
        return memoryview(memory)

    def _may_grow(self) -> bool:
        if len(self._in_flight) < 2:
            return True
        return len(self._owned) < _WINDOW and len(_all_writers.buffers) < _SHARED_WINDOW

    def _send(self) -> None:
        number = len(self._parts) + 1
        if number > MAX_PARTS:
            self._failure = OSError(
                f"a file cannot be larger than {self._offset} bytes in this store"
            )
            raise self._failure
        if not self._begun:
            self._begun = True
            try:
                self._parallel = self._upload.begin()
            except Exception as error:
                self._failure = error
                raise
        if not self._parallel:
            self._wait_until_fewer_than(1)
        part = _PendingPart(self._filling)
        part.task = Task(partial(self._put_part, part, number, self._offset, self._pieces()))
        self._parts.append(part)  # Before it starts, so that `abort` is sure to know of it.
        self._in_flight.append(part)
        self._offset += self._filled
        self._filling, self._borrowed, self._filled = [], {}, 0
        _pool.start(part.task.run)

    def _put_part(
        self, sending: _PendingPart, number: int, offset: int, pieces: list[memoryview]
    ) -> tuple[str, int, int]:
        try:
            part = _make_part(number, offset, pieces, self._crc)
            return self._upload.put_part(part), part.crc, part.size
        except BaseException as error:
            self._failure = self._failure or error
            raise
        finally:
            pieces.clear()
            sending.ended = True
            self._wakeups.put(None)

    def _wait_until_fewer_than(self, count: int) -> None:
        """Wait for parts to end, until fewer than `count` are in flight."""
        self._collect()
        while len(self._in_flight) >= count:
            # A signal that another thread receives does not end the wait, so it has a timeout.
            with suppress(Empty):
                self._wakeups.get(timeout=0.1)
            self._collect()

    def _collect(self) -> None:
        """Take back the buffers of the parts that have ended, and raise a part's error."""
        for part in [part for part in self._in_flight if part.ended]:
            self._in_flight.remove(part)
            self._free += part.buffers
            part.buffers = []
        if self._failure is not None:
            raise self._failure

    def _pieces(self) -> list[memoryview]:
        """The next part's bytes: those borrowed, and between them those in the buffers."""
        cuts = {*range(0, self._filled, BUFFER_SIZE), self._filled}
        for start, piece in self._borrowed.items():
            cuts |= {start, start + len(piece)}
        return [
            self._borrowed.get(start)
            or self._filling[start // BUFFER_SIZE][start % BUFFER_SIZE :][: stop - start]
            for start, stop in pairwise(sorted(cuts))
        ]

    def _release(self) -> None:
        _all_writers.buffers.difference_update([weakref.ref(memory) for memory in self._owned])
        self._tiny, self._borrowed, self._filled = None, {}, 0
        self._filling, self._free, self._owned, self._parts, self._in_flight = [], [], [], [], []
