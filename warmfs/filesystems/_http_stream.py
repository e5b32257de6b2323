"""A glibc stream whose buffer drains into Python, and can be moved to memory that is lent to it."""

import ctypes
import mmap
import threading
from collections.abc import Callable
from ctypes import c_int, c_size_t, c_ssize_t, c_void_p
from typing import NamedTuple

from warmfs._util.memory import Loan, address_of

# A receiver is asked for its memory only after the first batch, which therefore stays small.
_FIRST_BATCH = 256 * 1024

# From glibc's ABI.
_FULLY_BUFFERED = 0
# What follows the flags in a FILE: read pointer, end and base; write base, pointer and end; buffer
# base and end. `putc_unlocked` compiles them into programs, so they cannot move.
_Bounds = c_void_p * 8

_Drain = ctypes.CFUNCTYPE(c_ssize_t, c_void_p, c_void_p, c_size_t)

Receive = Callable[[memoryview | bytes], bool]
Borrow = Callable[[], Loan | None]


class _StreamFunctions(ctypes.Structure):
    _fields_ = (("read", c_void_p), ("write", _Drain), ("seek", c_void_p), ("close", c_void_p))


class Libc(NamedTuple):
    free: ctypes.CDLL
    quick: ctypes.CDLL
    """The same, called with the GIL held: never on a stream that another thread is draining."""

    @classmethod
    def load(cls) -> "Libc":
        """Raises `OSError` or `AttributeError` unless it is glibc."""
        libc = cls(ctypes.CDLL("libc.so.6"), ctypes.PyDLL("libc.so.6"))
        libc.quick.fopencookie.restype = libc.quick.fmemopen.restype = c_void_p
        libc.quick._IO_un_link.restype = None
        return libc


def untouched(size: int) -> "ctypes.Array[ctypes.c_char]":
    """Mapped, so that small replies make little of it resident."""
    return (ctypes.c_char * size).from_buffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE))


class BodyStream:
    """Carries one body after another. C code writes to `file`."""

    def __init__(self, libc: Libc, batch_size: int) -> None:
        self._libc = libc
        self._receive: Receive | None = None
        self._borrow: Borrow | None = None
        self._lock = threading.Lock()  # Keeps a flush from another thread apart from `close`.
        buffer = untouched(batch_size)
        self._own = Loan(memoryview(buffer).cast("B"), None)
        self._first = Loan(self._own.view[:_FIRST_BATCH], None)
        self._drain: object = _Drain(self._drain_batch)
        functions = _StreamFunctions(write=self._drain)
        self.file = c_void_p(libc.quick.fopencookie(None, b"w", functions))
        if not self.file.value:
            raise MemoryError
        # Off glibc's list of streams: `exit` and anybody's `fflush(NULL)` would drain it too.
        libc.quick._IO_un_link(self.file)
        libc.quick.setvbuf(self.file, buffer, c_int(_FULLY_BUFFERED), c_size_t(batch_size))
        libc.quick.fputc(0, self.file)  # Until its first byte, glibc ignores the write pointers.
        self._bounds = _Bounds.from_address(self.file.value + ctypes.sizeof(c_void_p))
        self._aim(self._first)

    def start(self, receive: Receive, borrow: Borrow) -> None:
        """`receive` must copy its batch, and returns False to end the body. Neither may raise.

        `borrow` is asked after a batch for memory to gather the next one in.
        """
        self._receive, self._borrow = receive, borrow

    def flush(self) -> None:
        """Deliver what is held. Any thread may call this; batches never overlap or swap."""
        with self._lock:
            if self.file:
                self._libc.free.fflush(self.file)

    def finish(self) -> None:
        """Deliver the last batch, even of a failed transfer, and be ready for another."""
        with self._lock:
            self._borrow = None
            self._libc.quick.fflush(self.file)
            self._aim(self._first)  # Neither refused bytes nor a loan may reach the next body.
            self._libc.quick.clearerr(self.file)
            self._receive = None

    def close(self) -> None:
        with self._lock:
            self._libc.free.fclose(self.file)
            self.file, self._drain = c_void_p(), None

    def _drain_batch(self, cookie: None, data: int, size: int) -> int:
        """Runs under glibc's lock on the stream."""
        receive, target = self._receive, self._target
        # Otherwise glibc has passed the buffer by, for a write that is larger than it.
        gathered = data == self._address and size <= len(target.view)
        batch = target.view[:size] if gathered else ctypes.string_at(data, size)
        taken = receive is not None and receive(batch)
        following = self._first
        if taken and self._borrow:
            if gathered and target.owner is not None and size < len(target.view):
                following = Loan(target.view[size:], target.owner)
            else:
                following = self._borrow() or self._own
        if following is not target:
            self._aim(following)
        return size if taken else 0

    def _aim(self, target: Loan) -> None:
        """Empty the stream, and leave it no pointer into its earlier buffer."""
        start = self._address = address_of(target.view)
        stop = start + len(target.view)
        self._bounds[:] = [start, start, start, start, start, stop, start, stop]
        self._target = target


def behaves(libc: Libc) -> bool:
    """Whether this glibc's streams follow a moved buffer. No standard says that they must."""
    stream, body = BodyStream(libc, 512), bytes(range(251)) * 8
    lent, arrived = memoryview(bytearray(len(body))), bytearray()

    def receive(batch: memoryview | bytes) -> bool:
        lent[len(arrived) : len(arrived) + len(batch)] = batch
        arrived.extend(batch)
        return True

    def borrow() -> Loan | None:
        view = lent[len(arrived) : len(arrived) + 700]
        return Loan(view, lent) if view else None

    def carry(size: int, flush_at: int, borrow: Borrow) -> bool:
        arrived.clear()
        stream.start(receive, borrow)
        for at in range(0, size, 200):
            piece = body[at : min(at + 200, size)]
            libc.quick.fwrite(piece, c_size_t(1), c_size_t(len(piece)), stream.file)
            if at == flush_at:
                stream.flush()
        stream.finish()
        return arrived == body[:size] == lent[:size]

    # An empty body, one that is given up in the middle of a loan, and two whole ones.
    cases = ((0, 0, borrow), (800, 600, borrow), (2008, -1, lambda: None), (2008, 1000, borrow))
    try:
        return all(carry(*case) for case in cases)
    finally:
        stream.close()
