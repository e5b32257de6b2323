"""The object stores' writer: one request for a small file, parallel parts for a large one."""

import logging
import mmap
import weakref
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import NamedTuple, Protocol

from warmfs._util.checksums import Crc
from warmfs._util.fork import reset_after_fork
from warmfs._util.pool import Pool, Task
from warmfs.plugins import Writer

_log = logging.getLogger("warmfs.write")

# Parts are made of these. At least S3's and GCS's 5 MiB, and a multiple of GCS's 256 KiB.
BUFFER_SIZE = 8 * 1024 * 1024
# Buffers that one writer may hold. Sixteen connections of 100 MB/s fill a 10 Gb/s link.
_WINDOW = 16
# Buffers that all writers together may hold before each is cut back to two parts.
_SHARED_WINDOW = 32
# A file up to this size stays on the heap: touching a huge page costs more than it does.
_TINY = 256 * 1024
# Copies keep the GIL, and other threads get their turn between steps of this size. Releasing it for
# each write would cost up to 5 ms beside a busy thread, where a step takes 0.1 ms.
_COPY_STEP = 1024 * 1024

MAX_PARTS = 10_000
MAX_PART_BYTES = 5 * 1024**3
# Parts double this often: 10,000 then hold 9 TiB, and the first 12 GiB use the smallest.
_FIRST_DOUBLING = 1500
_DOUBLE_EVERY = 850

_pool = Pool("warmfs-upload", 32, inner=True)


class Part(NamedTuple):
    """Consecutive bytes of the file. `pieces` are valid only during the call that gets them."""

    number: int
    """From 1."""
    offset: int
    size: int
    pieces: Sequence[memoryview]
    crc: int


EMPTY_PART = Part(1, 0, 0, [], 0)


class Upload(Protocol):
    """A store's side of one write. Each method does its own retries.

    The calls are either `put` alone, or `begin`, `put_part` for each part, and `complete`.
    """

    def put(self, part: Part) -> None:
        """Publish a file that is this one part, which may be empty."""

    def begin(self) -> bool:
        """Start an upload in parts. Return False if they must come one at a time, in order."""

    def put_part(self, part: Part) -> str:
        """Send one part, on a worker thread, and return its receipt. No part is empty."""

    def complete(self, receipts: Sequence[str], size: int, crc: int) -> None:
        """Publish the parts. `size` and `crc` describe the whole file."""

    def cancel(self) -> None:
        """Discard what `begin` started, even if it failed. No part is in flight."""


def part_size(number: int) -> int:
    doublings = max(0, (number - _FIRST_DOUBLING - 1) // _DOUBLE_EVERY + 1)
    return min(BUFFER_SIZE << doublings, MAX_PART_BYTES)


class _Census:
    """Knows the buffers of all writers. One that is freed leaves by itself."""

    def __init__(self) -> None:
        self._after_fork()
        reset_after_fork(self)

    def _after_fork(self) -> None:
        self.buffers: set[weakref.ref[mmap.mmap]] = set()


_census = _Census()


class _Sending:
    """A part on its way."""

    __slots__ = ("buffers", "ended", "task")

    task: Task[tuple[str, int, int]]
    """Its result is the part's receipt, CRC and size."""

    def __init__(self, buffers: list[memoryview]) -> None:
        self.buffers = buffers
        self.ended = False


class PartWriter(Writer):
    """Cuts what is written into parts for an `Upload`, and sends them while the caller goes on.

    After an interrupt in `write` it is unknown how much was taken, so only `abort` is allowed.
    """

    def __init__(self, upload: Upload, crc: Crc) -> None:
        self._upload = upload
        self._crc = crc
        self._tiny: bytearray | None = bytearray()
        self._filling: list[memoryview] = []  # The buffers of the next part.
        self._filled = 0
        self._offset = 0
        self._free: list[memoryview] = []
        self._owned: list[mmap.mmap] = []
        self._parts: list[_Sending] = []
        self._in_flight: list[_Sending] = []
        self._wakeups: SimpleQueue[None] = SimpleQueue()
        self._begun = self._writing = False
        self._parallel = True
        self._failure: BaseException | None = None

    def write(self, data: memoryview) -> None:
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
        self._check()
        self._writing = True
        if not self._begun:
            pieces = self._pieces() if self._tiny is None else [memoryview(self._tiny)]
            self._upload.put(self._part(1, 0, pieces))
        else:
            self._send_filled()
            self._wait_until_fewer_than(1)
            whole = 0
            results = [part.task.result() for part in self._parts]
            for _, crc, size in results:
                whole = self._crc.combine(whole, crc, size)
            self._upload.complete([receipt for receipt, _, _ in results], self._offset, whole)
            self._begun = False
        self._release()

    def abort(self) -> None:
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
        while data:
            # A full part waits for one more byte, so that the last part is never empty.
            size = part_size(len(self._parts) + 1)
            if self._filled == size:
                self._send_filled()
            elif not self._filled and len(data) > size and type(data.obj) is bytes:
                # The caller cannot change these bytes, so they are sent from where they are.
                self._wait_until_fewer_than(_WINDOW)
                self._send([data[:size]], [])
                data = data[size:]
            else:
                used = self._filled % BUFFER_SIZE
                if not used:
                    self._filling.append(self._take_buffer())
                count = min(len(data), BUFFER_SIZE - used, _COPY_STEP)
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
            memory.madvise(
                mmap.MADV_HUGEPAGE
            )  # Faulting in small pages is slower than the network.
        _census.buffers.add(weakref.ref(memory, _census.buffers.discard))
        self._owned.append(memory)
        return memoryview(memory)

    def _may_grow(self) -> bool:
        if len(self._in_flight) < 2:
            return True
        return len(self._owned) < _WINDOW and len(_census.buffers) < _SHARED_WINDOW

    def _send_filled(self) -> None:
        self._send(self._pieces(), self._filling)
        self._filling, self._filled = [], 0

    def _send(self, pieces: list[memoryview], buffers: list[memoryview]) -> None:
        number, size = len(self._parts) + 1, sum(map(len, pieces))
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
        part = _Sending(buffers)
        part.task = Task(partial(self._put_part, part, number, self._offset, pieces))
        self._parts.append(part)  # Before it starts, so that `abort` is sure to know of it.
        self._in_flight.append(part)
        self._offset += size
        _pool.start(part.task.run)

    def _put_part(
        self, sending: _Sending, number: int, offset: int, pieces: list[memoryview]
    ) -> tuple[str, int, int]:
        try:
            part = self._part(number, offset, pieces)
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
        starts = range(0, self._filled, BUFFER_SIZE)
        return [b[: self._filled - start] for b, start in zip(self._filling, starts, strict=True)]

    def _part(self, number: int, offset: int, pieces: Sequence[memoryview]) -> Part:
        crc = 0
        for piece in pieces:
            crc = self._crc.extend(piece, crc)
        return Part(number, offset, sum(map(len, pieces)), pieces, crc)

    def _release(self) -> None:
        _census.buffers.difference_update([weakref.ref(memory) for memory in self._owned])
        self._tiny, self._filled = None, 0
        self._filling, self._free, self._owned, self._parts, self._in_flight = [], [], [], [], []
