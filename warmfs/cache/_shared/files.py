"""The files of the shared folder: named by hash, published whole, checked when read.

They are read and written with system calls, never through a mapping, so a full volume is an error
that can be handled and not a SIGBUS. A published file is never rewritten, and one that is evicted
stays readable for whoever has it open.
"""

import hashlib
import os
import struct
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import TypeVar

from warmfs._util.checksums import crc32c
from warmfs._util.descriptor import with_open
from warmfs.cache._shared.locks import NUMBER_BITS
from warmfs.cache._shared.pages import HUGE_PAGE, HugePages
from warmfs.cache._shared.quota import PROBATIONARY, PROTECTED, SHARDS, Name, Quota, weight

T = TypeVar("T")

# The seal: every published file gets this modification time, so any later write to it shows.
_SEAL_NS = 1_000_000_000 * 10**9
_MAX_RECORD = 1 << 24
# A file moves only from probationary to protected, so a search in this order cannot miss it.
_SEARCH = (PROBATIONARY, PROTECTED)
_LIKELY_FIRST = (PROTECTED, *_SEARCH)

_huge_pages = HugePages()


@lru_cache(maxsize=16)
def _trailer(blocks: int) -> struct.Struct:
    """The name's number, when the content was fetched, and each block's CRC-32C."""
    return struct.Struct(f"<Qd{blocks}I")


@lru_cache(maxsize=1024)
def digest(key: str) -> tuple[str, int]:
    """A file name and a lock number for a key. The number lies above those of the shards' locks."""
    hashed = hashlib.blake2b(key.encode(errors="surrogatepass"), digest_size=20).digest()
    return hashed.hex(), (int.from_bytes(hashed[:8]) >> 64 - NUMBER_BITS) + SHARDS


def footprint(size: int, block_size: int) -> int:
    """The most that a file of `size` bytes takes of the folder's budget, with its stat record."""
    whole, rest = divmod(size, block_size)
    last = weight(rest + _trailer(1).size) if rest else 0
    return whole * weight(block_size + _trailer(1).size) + last + weight(0)


def most_within(room: int, block_size: int) -> int:
    """The bytes, in whole blocks, of the largest part of a file whose footprint fits `room`."""
    return max(room - weight(0), 0) // weight(block_size + _trailer(1).size) * block_size


def find(quota: Quota, name: Name) -> int | None:
    """The pool that has the file."""
    for pool in _LIKELY_FIRST:
        if os.access(name.path(pool), os.F_OK, dir_fd=quota.folder.root):
            return pool
    return None


def is_protected(quota: Quota, name: Name) -> bool:
    return os.access(name.path(PROTECTED), os.F_OK, dir_fd=quota.folder.root)


def write(
    quota: Quota, name: Name, data: memoryview, block_size: int, keep: bool, pool: int | None = None
) -> None:
    crcs = [crc32c(data[at : at + block_size]) for at in range(0, len(data), block_size)]
    trailer = _trailer(len(crcs)).pack(name.number, time.time(), *crcs)
    size = len(data) + len(trailer)

    def fill(descriptor: int) -> None:
        if len(data) >= HUGE_PAGE and quota.folder.in_memory:
            _huge_pages.request(descriptor)
        if os.pwritev(descriptor, [data, trailer], 0) != size:
            raise OSError("the volume is full")
        os.utime(descriptor, ns=(time.time_ns(), _SEAL_NS))

    quota.create(name, size, keep, pool, fill)


def remove(quota: Quota, name: Name) -> None:
    for pool in _SEARCH:
        quota.remove(pool, name.shard, name.path(pool))


def write_record(quota: Quota, name: Name, record: bytes) -> None:
    """Store a record in the pool of the one that it replaces.

    If it had to be admitted afresh, it could be evicted long before its blocks.
    """
    write(quota, name, memoryview(record), _MAX_RECORD, False, find(quota, name))


def read_record(quota: Quota, name: Name) -> bytes | None:
    def read(entry: Entry) -> bytes | None:
        record = memoryview(bytearray(min(max(entry.length - _trailer(1).size, 1), _MAX_RECORD)))
        return record.tobytes() if entry.read(len(record), _MAX_RECORD, 0, record) else None

    return with_entry(quota, name, _LIKELY_FIRST, read)


def peek(quota: Quota, name: Name, length: int, offset: int, size: int) -> bytes | None:
    """Part of a protected file in memory, with `length` bytes of content. None at any doubt."""

    def read(descriptor: int) -> bytes | None:
        number = int.from_bytes(os.pread(descriptor, 8, length), "little")
        if number != name.number or os.fstat(descriptor).st_mtime_ns != _SEAL_NS:
            return None
        data = os.pread(descriptor, size, offset)
        os.utime(descriptor, ns=(time.time_ns(), _SEAL_NS))
        return data if len(data) == size else None

    try:
        return with_open(name.path(PROTECTED), os.O_RDONLY, quota.folder.root, read)
    except OSError:
        return None


def with_entry(
    quota: Quota, name: Name, pools: Sequence[int], work: Callable[["Entry"], T]
) -> T | None:
    """Call `work` with the file from the first of `pools` that has it. None if none has."""

    def use(descriptor: int) -> T:
        return work(Entry(quota, name, pool, descriptor))

    for pool in pools:
        try:
            return with_open(name.path(pool), os.O_RDONLY, quota.folder.root, use)
        except FileNotFoundError:
            continue
    return None


class Entry:
    """An open file of the shared folder."""

    __slots__ = ("_descriptor", "_name", "_pool", "_quota", "_sealed", "length")

    def __init__(self, quota: Quota, name: Name, pool: int, descriptor: int) -> None:
        self._quota, self._name, self._pool, self._descriptor = quota, name, pool, descriptor
        status = os.fstat(descriptor)
        self.length = status.st_size
        # In memory, an unbroken seal proves that the content is intact. On a disk the CRCs must be
        # checked, since a crash may have kept a file's name and lost its content.
        self._sealed = status.st_mtime_ns == _SEAL_NS and quota.folder.in_memory

    def read(
        self, size: int, block_size: int, offset: int, out: memoryview, max_age: float = 0
    ) -> Sequence[int]:
        """Fill `out` from `offset` of a content that should have `size` bytes.

        Returns the CRC-32C of each of the file's blocks. If it is damaged or too old, returns none,
        and removes it.
        """
        descriptor, layout = self._descriptor, _trailer(-(-size // block_size))
        trailer = os.pread(descriptor, layout.size + 1, size)
        if len(trailer) == layout.size:
            number, born, *crcs = layout.unpack(trailer)
            if number != self._name.number or (max_age and not 0 <= time.time() - born <= max_age):
                intact = False
            elif self._sealed:
                intact = os.preadv(descriptor, [out], offset) == len(out)
            else:
                intact = self._read_checked(size, block_size, offset, out, crcs)
            if intact:
                try:  # noqa: SIM105 (`suppress` costs as much as the call)
                    os.utime(descriptor, ns=(time.time_ns(), _SEAL_NS))
                except OSError:
                    pass
                return crcs
        remove(self._quota, self._name)
        return ()

    def check(self, size: int, block_size: int, max_age: float) -> Sequence[int]:
        """As a `read` of the whole content, but a sealed file is not copied."""
        out = memoryview(bytearray(0 if self._sealed else size))
        return self.read(size, block_size, 0, out, max_age)

    def keep(self) -> None:
        """Move the file to the protected pool."""
        if self._pool == PROBATIONARY:
            with suppress(OSError):  # Another has promoted it, or it has been evicted.
                self._quota.promote(self._name, self.length)

    def _read_checked(
        self, size: int, block_size: int, offset: int, out: memoryview, crcs: list[int]
    ) -> bool:
        start = offset - offset % block_size
        stop = min(-(-(offset + len(out)) // block_size) * block_size, size)
        blocks = out if stop - start == len(out) else memoryview(bytearray(stop - start))
        if os.preadv(self._descriptor, [blocks], start) != len(blocks):
            return False
        for at in range(0, len(blocks), block_size):
            if crc32c(blocks[at : at + block_size]) != crcs[(start + at) // block_size]:
                return False
        if blocks is not out:
            out[:] = blocks[offset - start : offset - start + len(out)]
        return True
