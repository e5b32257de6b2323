"""Memory for the tensors of one load."""

import ctypes
import math
import mmap
from collections.abc import Sequence
from typing import Any

import numpy as np

from warmfs._util.freeing import when_freed
from warmfs._util.target import prefer_huge_pages
from warmfs.checkpoint._layout import Shape
from warmfs.checkpoint._types import Array

_HUGE_PAGE = 2 << 20
# Rounding an array of at least this size up to whole pages wastes 6% at most.
_MIN_MAPPED_BYTES = 16 * mmap.PAGESIZE

# Unlike `mmap.madvise`, this does not raise if the pages are locked. Those go with the last array.
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def allocate(specs: Sequence[tuple[Shape, np.dtype[Any]]]) -> list[Array]:
    """Uninitialised arrays, each freed on its own.

    Faulting in small pages is slower than the network, and most tensors are too small for a huge
    page each. So they share one mapping, in which each owns whole pages and gives them back when
    it is dropped.
    """
    counts = [math.prod(shape) for shape, _ in specs]
    sizes = [_mapped_size(count, dtype) for count, (_, dtype) in zip(counts, specs, strict=True)]
    total = sum(sizes)
    if total < _HUGE_PAGE:
        return [np.empty(shape, dtype) for shape, dtype in specs]
    try:
        memory = mmap.mmap(-1, total + -total % _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"no memory for {total:,} bytes of tensors") from error
    prefer_huge_pages(memoryview(memory)[:total])
    # A reference to this keeps the mapping alive, so its addresses cannot become another's.
    first_byte = ctypes.c_char.from_buffer(memory)
    arrays, at = [], 0
    for (shape, dtype), count, size in zip(specs, counts, sizes, strict=True):
        if not size:
            arrays.append(np.empty(shape, dtype))
            continue
        # Every view of the array, and every torch tensor over it, keeps `owner` alive.
        owner = np.frombuffer(memory, dtype, count, at)
        when_freed(owner, _madvise, ctypes.byref(first_byte, at), size, mmap.MADV_DONTNEED)
        arrays.append(owner.reshape(shape))
        at += size
    return arrays


def _mapped_size(count: int, dtype: np.dtype[Any]) -> int:
    size = count * dtype.itemsize
    return 0 if size < _MIN_MAPPED_BYTES or dtype.hasobject else size + -size % mmap.PAGESIZE
