"""Fresh memory for clients to fill, and touching it before the clock starts."""

import mmap
from contextlib import suppress


def huge_pages(size: int) -> memoryview:
    """Untouched memory that the kernel backs with huge pages, as `numpy.empty` asks it to."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # Only Linux has them.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)


def touch(size: int) -> None:
    """A virtual machine's first touch of a page is very slow, and would fall on whoever ran first.

    The kernel hands these pages out again once they are free. Small pages come from other free
    lists than huge ones, so both kinds are touched.
    """
    regions = [huge_pages(size), memoryview(mmap.mmap(-1, size // 8 + 1, flags=mmap.MAP_PRIVATE))]
    for region in regions:
        pages = region[:: mmap.PAGESIZE]
        pages[:] = bytes(len(pages))
