"""The object stores' writer: one request for a small file, parallel parts for a large one."""

import logging
import mmap
import threading
from collections.abc import Sequence
from contextlib import suppress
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
    """Counts the buffers of all writers."""

    def __init__(self) -> None:
        self._after_fork()
        reset_after_fork(self)

    def _after_fork(self) -> None:
        self._lock = threading.RLock()  # A dropped writer is aborted from a finaliser.
        self.buffers = 0

    def add(self, count: int) -> None:
        with self._lock:
            self.buffers += count


_census = _Census()


def _new_buffer() -> memoryview:
    memory = mmap.mmap(-1, BUFFER_SIZE, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)  # Faulting in small pages is slower than the network.
    return memoryview(memory)


class PartWriter(Writer):
    """Cuts what is written into parts for an `Upload`, and sends them while the caller goes on."""

    def __init__(self, upload: Upload, crc: Crc) -> None:
        self._upload = upload
        self._crc = crc
        self._tiny: bytearray | None = bytearray()
        self._filling: list[memoryview] = []  # The buffers of the next part.
        self._filled = 0
        self._offset = 0
        self._free: list[memoryview] = []
        self._owned = 0
        self._flying: dict[Task[tuple[str, int, int]], list[memoryview]] = {}
        self._parts: list[Task[tuple[str, int, int]]] = []
        self._begun = False
        self._parallel = True
        self._failure: BaseException | None = None

    def write(self, data: memoryview) -> None:
        if self._failure is not None:
            raise self._failure
        if self._tiny is not None:
            if len(self._tiny) + len(data) <= _TINY:
                self._tiny += data
                return
            held, self._tiny = self._tiny, None
            self._fill(memoryview(held))
        self._fill(data)

    def commit(self) -> None:
        if self._failure is not None:
            raise self._failure
        if not self._begun:
            pieces = self._pieces() if self._tiny is None else [memoryview(self._tiny)]
            self._upload.put(self._part(1, 0, pieces))
        else:
            self._send()
            while self._flying:
                self._collect()
            whole = 0
            results = [future.result() for future in self._parts]
            for _, crc, size in results:
                whole = self._crc.combine(whole, crc, size)
            self._upload.complete([receipt for receipt, _, _ in results], self._offset, whole)
            self._begun = False
        self._release()

    def abort(self) -> None:
        self._failure = self._failure or ValueError("the write was aborted")
        # A part that lands after the cancellation would stay behind, and be billed.
        for running in [future for future in self._flying if not future.cancel()]:
            running.wait()
        self._release()
        if self._begun:
            self._begun = False
            try:
                self._upload.cancel()
            except OSError as error:
                _log.warning("could not cancel an unfinished upload: %s", error)

    def _fill(self, data: memoryview) -> None:
        while data:
            # A full part waits for one more byte, so that the last part is never empty.
            if self._filled == part_size(len(self._parts) + 1):
                self._send()
            used = self._filled % BUFFER_SIZE
            if not used:
                self._filling.append(self._take_buffer())
            count = min(len(data), BUFFER_SIZE - used)
            self._filling[-1][used : used + count] = data[:count]
            self._filled += count
            data = data[count:]

    def _take_buffer(self) -> memoryview:
        if not self._free and any(future.done() for future in self._flying):
            self._collect()
        while not self._free and self._flying and not self._may_grow():
            self._collect()
        if self._free:
            return self._free.pop()
        buffer = _new_buffer()
        self._owned += 1
        _census.add(1)
        return buffer

    def _may_grow(self) -> bool:
        if len(self._flying) < 2:
            return True
        return self._owned < _WINDOW and _census.buffers < _SHARED_WINDOW

    def _send(self) -> None:
        number = len(self._parts) + 1
        if number > MAX_PARTS:
            raise OSError(f"a file cannot be larger than {self._offset} bytes in this store")
        if not self._begun:
            self._begun = True
            try:
                self._parallel = self._upload.begin()
            except BaseException as error:
                self._failure = error
                raise
        while self._flying and not self._parallel:
            self._collect()
        offset, pieces = self._offset, self._pieces()

        def send() -> tuple[str, int, int]:
            try:
                part = self._part(number, offset, pieces)
                return self._upload.put_part(part), part.crc, part.size
            except BaseException as error:
                self._failure = self._failure or error
                raise
            finally:
                pieces.clear()

        future = _pool.submit(send)
        self._parts.append(future)
        self._flying[future] = self._filling
        self._offset += self._filled
        self._filling, self._filled = [], 0

    def _collect(self) -> None:
        """Wait until a part has ended, and take back its buffers."""
        while not any(future.done() for future in self._flying):
            next(iter(self._flying)).wait(0.01)
        for future in [future for future in self._flying if future.done()]:
            self._free += self._flying.pop(future)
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
        _census.add(-self._owned)
        self._tiny, self._filling, self._free, self._flying = None, [], [], {}
        self._owned = self._filled = 0
