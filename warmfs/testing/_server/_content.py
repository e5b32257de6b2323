"""An object's bytes, kept in the pieces they arrived in and hashed once."""

import base64
import hashlib
import mmap
from bisect import bisect_right
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import accumulate

from warmfs._util.checksums import CRCS, crc32c
from warmfs.testing._server._messages import Refusal

# MD5 runs at about 600 MB/s, slower than the link it would be timed with. Larger objects have one
# only if their uploader sent it.
_MD5_LIMIT = 32 << 20
_HUGE_PAGE = 2 << 20


class Content:
    """Immutable bytes. A composite one has no MD5, like the service's composite objects."""

    __slots__ = ("_crc", "_md5", "_offsets", "_pieces", "has_md5", "size")

    def __init__(self, pieces: Iterable[memoryview], crc: int | None = None) -> None:
        self._pieces = [piece for piece in pieces if piece]
        self._offsets = [0, *accumulate(map(len, self._pieces))]
        self.size = self._offsets[-1]
        if crc is None:
            crc = 0
            for piece in self._pieces:
                crc = crc32c(piece, crc)
        self._crc = crc
        self._md5: bytes | None = None
        self.has_md5 = self.size <= _MD5_LIMIT

    @classmethod
    def join(cls, parts: Iterable["Content"], *, composite: bool) -> "Content":
        pieces, crc = [], 0
        for part in parts:
            pieces += part._pieces
            crc = CRCS["crc32c"].combine(crc, part._crc, part.size) if crc else part._crc
        joined = cls(pieces, crc)
        joined.has_md5 &= not composite
        return joined

    def __bytes__(self) -> bytes:
        return b"".join(self._pieces)

    def views(self, start: int, stop: int) -> list[memoryview]:
        views = []
        index = bisect_right(self._offsets, start) - 1
        while start < stop:
            base = self._offsets[index]
            views.append(self._pieces[index][start - base : stop - base])
            index += 1
            start = self._offsets[index]
        return views

    @property
    def crc32c(self) -> str:
        return base64.b64encode(self._crc.to_bytes(4, "big")).decode()

    def md5(self) -> bytes:
        if self._md5 is None:
            digest = hashlib.md5(usedforsecurity=False)
            for piece in self._pieces:
                digest.update(piece)
            self._md5 = digest.digest()
        return self._md5

    def hashes(self) -> dict[str, str]:
        """In base64, by the names of the x-goog-hash header."""
        if not self.has_md5:
            return {"crc32c": self.crc32c}
        return {"crc32c": self.crc32c, "md5": base64.b64encode(self.md5()).decode()}

    def hash_header(self) -> str:
        return ",".join([f"{name}={value}" for name, value in self.hashes().items()])

    def verify(self, claimed: Mapping[str, str | None]) -> None:
        """Refuse unless each hash that the client claimed is right."""
        if claimed.get("md5"):
            self.has_md5 = True
        for name, value in claimed.items():
            if value and value != (actual := self.hashes()[name] if name == "md5" else self.crc32c):
                label = "MD5 hash" if name == "md5" else "CRC32C"
                message = (
                    f'Provided {label} "{value}" doesn\'t match calculated {label} "{actual}".'
                )
                raise Refusal(400, message, "BadDigest")


def claimed_hashes(headers: Mapping[str, str]) -> dict[str, str | None]:
    """The hashes in a request's x-goog-hash and Content-MD5."""
    claimed = {"md5": headers.get("content-md5")}
    for entry in filter(None, headers.get("x-goog-hash", "").split(",")):
        name, _, value = entry.strip().partition("=")
        if name not in ("crc32c", "md5") or not value:
            raise Refusal(400, f"Invalid x-goog-hash: {entry!r}", "InvalidDigest")
        claimed[name] = value
    return claimed


def allocate(size: int) -> memoryview:
    """Fresh memory, in huge pages if it is large: faults on small ones are slower than the link."""
    if size < _HUGE_PAGE or not hasattr(mmap, "MADV_HUGEPAGE"):
        return memoryview(bytearray(size))
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)
