"""CRCs of any buffer without a copy, and the CRC of two parts from the CRC of each."""

import ctypes
import zlib
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import google_crc32c

Bytes = bytes | bytearray | memoryview

# Read-only views must be copied for google-crc32c; pieces this small stay in the CPU's cache.
_COPY_STEP = 128 * 1024
# Up to here a copy is quicker than making a ctypes array.
_SMALL = 32 * 1024


def crc32c(data: Bytes, crc: int = 0) -> int:
    """Extend `crc` with `data`, a contiguous buffer of single bytes."""
    if isinstance(data, bytes) or len(data) <= _SMALL:
        return int(google_crc32c.extend(crc, bytes(data)))
    if isinstance(data, memoryview) and data.readonly:
        for start in range(0, len(data), _COPY_STEP):
            crc = google_crc32c.extend(crc, bytes(data[start : start + _COPY_STEP]))
        return crc
    # google-crc32c refuses memoryviews, but takes a ctypes array over the same memory.
    return int(google_crc32c.extend(crc, (ctypes.c_char * len(data)).from_buffer(data)))


class Crc(NamedTuple):
    """A 32-bit reflected CRC."""

    extend: Callable[[Bytes, int], int]
    polynomial: int

    def combine(self, first: int, second: int, second_size: int) -> int:
        """The CRC of two parts end to end."""
        a, b, c, d = _shift_tables(self.polynomial, second_size)
        shifted = a[first & 255] ^ b[first >> 8 & 255] ^ c[first >> 16 & 255] ^ d[first >> 24]
        return shifted ^ second


CRCS = {"crc32c": Crc(crc32c, 0x82F63B78), "crc32": Crc(zlib.crc32, 0xEDB88320)}

_ONE = 1 << 31  # The polynomial 1: reflected CRCs keep the lowest power in the highest bit.


def _multiply(a: int, b: int, polynomial: int) -> int:
    product = 0
    for power in range(32):
        if a & (_ONE >> power):
            product ^= b
        b = (b >> 1) ^ (polynomial if b & 1 else 0)
    return product


@lru_cache(maxsize=32)
def _shift_tables(polynomial: int, size: int) -> list[list[int]]:
    """For each byte of a CRC, what it becomes once `size` more bytes have passed."""
    factor, square = _ONE, _ONE >> 8
    while size:
        if size & 1:
            factor = _multiply(factor, square, polynomial)
        square = _multiply(square, square, polynomial)
        size >>= 1
    tables = []
    for byte in range(4):
        table = [0]
        for bit in range(8):
            image = _multiply(1 << (8 * byte + bit), factor, polynomial)
            table += [entry ^ image for entry in table]
        tables.append(table)
    return tables
