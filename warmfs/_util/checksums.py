"""CRCs of any buffer without a copy, and the CRC of two parts from the CRC of each."""

from collections.abc import Callable
from typing import NamedTuple

import anycrc
from fastcrc import crc32 as _fastcrc

Bytes = bytes | bytearray | memoryview
Extend = Callable[[Bytes, int], int]

# fastcrc releases the GIL from 16 KiB on. Beside a busy thread it takes up to 5 ms to get it back,
# while the CRC of 1 MiB takes 50 microseconds. So smaller inputs are fed in steps that keep the
# GIL.
_MIN_UNLOCKED = 1024 * 1024
_LOCKED_STEP = 16 * 1024 - 256


def _in_steps(extend: Extend, data: Bytes, crc: int, step: int) -> int:
    view = memoryview(data)
    for start in range(0, len(view), step):
        crc = extend(view[start : start + step], crc)
    return crc


def _from_fastcrc(function: Extend) -> Callable[..., int]:
    def extend(data: Bytes, crc: int = 0) -> int:
        if _LOCKED_STEP < len(data) < _MIN_UNLOCKED:
            return _in_steps(function, data, crc, _LOCKED_STEP)
        return function(data, crc)

    return extend


crc32c = _from_fastcrc(_fastcrc.iscsi)
"""`crc32c(data, crc=0)` extends `crc` with `data`, a contiguous buffer of single bytes."""

_NVME = anycrc.Model("CRC64-NVME")


def _crc64nvme(data: Bytes, crc: int) -> int:
    # fastcrc lacks this CRC. anycrc keeps the GIL, so other threads get their turn between steps.
    return _in_steps(_NVME.calc, data, crc, _MIN_UNLOCKED)


class Crc(NamedTuple):
    """One kind of CRC. For each kind, the CRC of empty data is 0."""

    extend: Extend
    """`extend(data, crc)` continues `crc` over a contiguous buffer of single bytes."""
    combine: Callable[[int, int, int], int]
    """`combine(first, second, second_size)` is the CRC of two parts end to end."""
    size: int
    """In bytes."""


CRCS = {
    "crc32c": Crc(crc32c, anycrc.Model("CRC32-ISCSI").combine, 4),
    "crc32": Crc(_from_fastcrc(_fastcrc.iso_hdlc), anycrc.Model("CRC32-ISO-HDLC").combine, 4),
    "crc64nvme": Crc(_crc64nvme, _NVME.combine, 8),
}
