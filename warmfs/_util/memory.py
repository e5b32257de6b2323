"""Large buffers that are cheap to fill, and how much memory this process may use."""

import ctypes
import io
import mmap
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_HUGE_PAGE = 2 * 1024 * 1024
# A larger buffer is nearly all huge pages, and clearing it first would delay its download.
_MAX_POPULATED = 16 * 1024 * 1024
_MADV_POPULATE_WRITE = 23
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)

# `bytes(size)` would first clear memory that is about to be overwritten.
_unfilled_bytes = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)
_MIN_UNFILLED = 64 * 1024
# Below this, letting go of the GIL and getting it back takes longer than the copy.
_MIN_UNLOCKED_COPY = 256 * 1024
# A smaller loan would wake Python more often than the transport's own buffer does.
MIN_LOAN = 512 * 1024


class Loan(NamedTuple):
    """The memory where a receiver's next bytes belong, lent so that they can arrive in place.

    The borrower fills `view` in order, and gives each filled part to the receiver's `write` as it
    would any other bytes. Giving it anything else ends the loan. A borrower that has been overtaken
    can do no harm: the memory is then nobody else's.
    """

    view: memoryview
    owner: object
    """Keeps the memory from being reused."""


def address_of(buffer: memoryview) -> int:
    """For a buffer that is writable and not empty."""
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


def copy_into(out: memoryview, data: bytes | bytearray | memoryview) -> None:
    """`out[:] = data`, during which other threads can run if that is worth it."""
    size = len(out)
    if size < _MIN_UNLOCKED_COPY or type(data) is not memoryview or data.readonly:
        out[:] = data
    else:
        assert size == data.nbytes
        ctypes.memmove(address_of(out), address_of(data), size)


def prefer_huge_pages(buffer: memoryview) -> None:
    """Ask the kernel to back a large writable buffer with huge pages, where it can.

    Faulting in 4 KiB pages runs at about 2 GB/s, which costs more CPU than the download that
    fills them. Huge pages fill at 10 GB/s.
    """
    if buffer.nbytes < 2 * _HUGE_PAGE or not hasattr(mmap, "MADV_HUGEPAGE"):
        return
    address = address_of(buffer)
    start = -(-address // _HUGE_PAGE) * _HUGE_PAGE
    stop = (address + buffer.nbytes) // _HUGE_PAGE * _HUGE_PAGE
    _madvise(start, stop - start, mmap.MADV_HUGEPAGE)


def _populate(buffer: memoryview) -> None:
    """One call, without the GIL, in place of a fault for each page. An old kernel refuses it."""
    if buffer.nbytes <= _MAX_POPULATED and sys.platform == "linux":
        address = address_of(buffer)
        skew = address % mmap.PAGESIZE
        _madvise(address - skew, buffer.nbytes + skew, _MADV_POPULATE_WRITE)


class _Holder(io.BytesIO):
    def close(self) -> None:
        """After a failed fill, a traceback still has views, and Python 3.13 would complain."""


def build_bytes(size: int, fill: Callable[[memoryview], int]) -> bytes:
    """Bytes written in place by `fill`, which returns how many of the `size` it wrote."""
    # A BytesIO adopts a bytes object that nobody else holds, and hands it back uncopied.
    holder = _Holder(bytes(size) if size < _MIN_UNFILLED else _unfilled_bytes(None, size))
    view = holder.getbuffer()
    if size >= _HUGE_PAGE:
        prefer_huge_pages(view)
        _populate(view)
    filled = fill(view)
    view.release()
    return holder.getvalue()[:filled]


def usable_memory(proc: Path = Path("/proc/self"), cgroups: Path = Path("/sys/fs/cgroup")) -> int:
    """The machine's memory, or the tightest limit of this process's cgroup and its parents."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    try:
        memberships = (proc / "cgroup").read_text().splitlines()
    except OSError:
        memberships = []
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        if not controllers:
            mount, name = cgroups, "memory.max"
        elif "memory" in controllers.split(","):
            mount, name = cgroups / "memory", "memory.limit_in_bytes"
        else:
            continue
        group = Path(path.lstrip("/"))
        for level in (group, *group.parents):
            with suppress(OSError, ValueError):  # No limit is spelled "max".
                limits.append(int((mount / level / name).read_text()))
    return min(limits)
