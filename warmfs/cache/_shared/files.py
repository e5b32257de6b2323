"""The files of the shared folder: named by hash, published whole, checked when read.

They are read and written with system calls, never mapped, so a full volume is an error that can
be handled and not a SIGBUS. A published file is never rewritten, and one that is evicted stays
readable for whoever has it open.
"""

import hashlib
import os
import struct
import time
from contextlib import suppress
from functools import lru_cache

from warmfs._checksums import Bytes, crc32c
from warmfs.cache._shared.space import KEPT, PASSING, SHARDS, Name, Space, weight

# The content's CRC-32C, the name's number, and when the content was fetched.
_TRAILER = struct.Struct("<IQd")
# Every published file has this modification time, so any later write shows.
_SEAL_NS = 1_000_000_000 * 10**9


@lru_cache(maxsize=1024)
def _digest(key: str) -> tuple[str, int]:
    digest = hashlib.blake2b(key.encode(errors="surrogatepass"), digest_size=20).digest()
    return digest.hex(), int.from_bytes(digest[:7]) + SHARDS


def name_of(key: str, index: int = 0) -> Name:
    """The numbers of one key's files are consecutive, and above those of the shards' locks."""
    text, number = _digest(key)
    return Name(f"{text}-{index:x}", number + index)


def footprint(size: int, block_size: int) -> int:
    """What a file of `size` bytes takes of the folder's budget, with its stat record."""
    whole, rest = divmod(size, block_size)
    last = weight(rest + _TRAILER.size) if rest else 0
    return whole * weight(block_size + _TRAILER.size) + last + weight(0)


def most_within(room: int, block_size: int) -> int:
    """The bytes, in whole blocks, of the largest part of a file whose footprint fits `room`."""
    return max(room - weight(0), 0) // weight(block_size + _TRAILER.size) * block_size


def exists(space: Space, name: Name) -> bool:
    root = space.folder.root
    return any(os.access(name.path(pool), os.F_OK, dir_fd=root) for pool in (KEPT, PASSING))


def write(space: Space, name: Name, data: Bytes, keep: bool) -> None:
    trailer = _TRAILER.pack(crc32c(data), name.number, time.time())
    size = len(data) + len(trailer)
    with space.create(name, size, keep) as descriptor:
        if os.pwritev(descriptor, [data, trailer], 0) != size:
            raise OSError("the volume is full")
        os.utime(descriptor, ns=(time.time_ns(), _SEAL_NS))


def remove(space: Space, name: Name) -> None:
    for pool in (KEPT, PASSING):
        space.remove(pool, name.shard, name.path(pool))


class Entry:
    """An open file. Reads return None if it is damaged or too old, and then it is removed."""

    __slots__ = ("_descriptor", "_max_age", "_name", "_pool", "_sealed", "_space", "size")

    def __init__(self, space: Space, name: Name, max_age: float = 0) -> None:
        """Raises `FileNotFoundError`."""
        self._space, self._name, self._max_age = space, name, max_age
        root = space.folder.root
        try:
            self._pool, self._descriptor = KEPT, os.open(name.path(KEPT), os.O_RDONLY, dir_fd=root)
        except FileNotFoundError:
            self._pool = PASSING
            self._descriptor = os.open(name.path(PASSING), os.O_RDONLY, dir_fd=root)
        status = os.fstat(self._descriptor)
        self.size = status.st_size - _TRAILER.size
        # Memory does not outlive a crash, so there the seal is proof enough. A disk may have
        # kept the name and lost the content.
        self._sealed = status.st_mtime_ns == _SEAL_NS and space.folder.in_memory

    def __enter__(self) -> "Entry":
        return self

    def __exit__(self, *exception: object) -> None:
        os.close(self._descriptor)

    def read_all(self, out: memoryview) -> int | None:
        """Fill `out`, which has the size that the content should have. Returns its CRC-32C."""
        trailer = bytearray(_TRAILER.size)
        if os.preadv(self._descriptor, [out, trailer], 0) == len(out) + len(trailer):
            crc, number, born = _TRAILER.unpack(trailer)
            fresh = not self._max_age or 0 <= time.time() - born <= self._max_age
            intact = number == self._name.number and self.size == len(out)
            if fresh and intact and (self._sealed or crc32c(out) == crc):
                self._touch()
                return int(crc)
        remove(self._space, self._name)
        return None

    def read_part(self, size: int, offset: int, out: memoryview) -> bool:
        """Fill `out` from `offset` of a content that should have `size` bytes."""
        if self._sealed and self.size == size and not self._max_age:
            complete = os.preadv(self._descriptor, [out], offset) == len(out)
            self._touch()
            return complete
        whole = memoryview(bytearray(size))
        if self.read_all(whole) is None:
            return False
        out[:] = whole[offset : offset + len(out)]
        return True

    def keep(self) -> None:
        if self._pool == PASSING:
            self._space.promote(self._name, self.size + _TRAILER.size)

    def _touch(self) -> None:
        with suppress(OSError):
            os.utime(self._descriptor, ns=(time.time_ns(), _SEAL_NS))
