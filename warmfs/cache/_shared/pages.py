"""Huge pages for a file in memory, which is then read twice as fast, and freed at once.

/dev/shm is rarely mounted to use them. Linux 6.1 and later give them to a file on request.
"""

import ctypes
import mmap
import os
import sys
import time
from functools import cache

HUGE_PAGE = 2 * 1024 * 1024

_MADV_COLLAPSE, _MAP_FIXED = 25, 0x10
_FAILED = ctypes.c_void_p(-1).value
# Where memory is fragmented, the kernel may search long for a huge page, and in vain. So after a
# request that was slow or failed, none is made for a while.
_SLOW_SECONDS, _PAUSE_SECONDS = 0.25, 10.0


@cache
def _libc() -> ctypes.CDLL:
    libc, address, size = ctypes.CDLL(None), ctypes.c_void_p, ctypes.c_size_t
    libc.mmap.restype = address
    libc.mmap.argtypes = (address, size, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)
    libc.madvise.argtypes = (address, size, ctypes.c_int)
    libc.munmap.argtypes = (address, size)
    return libc


class HugePages:
    def __init__(self) -> None:
        self._resume = 0.0

    def request(self, descriptor: int) -> None:
        """Ask for a huge page at the start of a long enough, unwritten file. It may do nothing."""
        began = time.monotonic()
        if sys.platform != "linux" or began < self._resume:
            return
        if not _collapse(descriptor) or time.monotonic() - began > _SLOW_SECONDS:
            self._resume = time.monotonic() + _PAUSE_SECONDS


def _collapse(descriptor: int) -> bool:
    """Ask the kernel through an aligned mapping. It is never accessed, so it causes no SIGBUS."""
    os.pwrite(descriptor, b"\0", 0)  # The kernel refuses a range with no page at all.
    libc = _libc()
    region = libc.mmap(None, 2 * HUGE_PAGE, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
    if region == _FAILED:
        return False
    try:
        start, flags = region + -region % HUGE_PAGE, mmap.MAP_SHARED | _MAP_FIXED
        if libc.mmap(start, HUGE_PAGE, mmap.PROT_READ, flags, descriptor, 0) != start:
            return False
        return not libc.madvise(start, HUGE_PAGE, _MADV_COLLAPSE)
    finally:
        libc.munmap(region, 2 * HUGE_PAGE)
