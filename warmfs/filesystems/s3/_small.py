"""Verifies a small object that arrives in one reply, without a request for its checksum.

A reader knows a checksum only from a stat, or from the reply that opened the file. A listing has
none, and most stores but AWS leave it out of every ranged reply. There the ETag is usually an MD5.
"""

import hashlib
import re
from collections.abc import Callable

from warmfs._util.checksums import CRCS, Bytes
from warmfs.errors import ChecksumError, TransientError
from warmfs.filesystems.s3._objects import split
from warmfs.plugins import FileStat, ReadRequest, Retry, Sink

# The default block. A whole read of anything larger asks for the CRC, and is verified by it.
SMALL_BYTES = 256 * 1024

_LIKE_MD5 = re.compile(r'"[0-9a-f]{32}"')


class _Gate:
    """Holds back a reply that can be verified, and passes any other on as it comes."""

    __slots__ = ("_request", "_sink", "_uses_etag", "data", "held", "lend", "write")

    def __init__(self, request: ReadRequest, sink: Sink, uses_etag: bool) -> None:
        self._request, self._sink, self._uses_etag = request, sink, uses_etag
        self.held: FileStat | None = None
        self.data = bytearray()
        self.write: Callable[[Bytes], None] = self.data.extend

    @property
    def wanted(self) -> bool:
        return self._sink.wanted

    def begin(self, stat: FileStat) -> None:
        if 0 < stat.size <= min(self._request.stop, SMALL_BYTES) and self._can_verify(stat):
            self.held = stat
        else:
            self.write = self._sink.write
            self.lend = getattr(self._sink, "lend", None)  # Never for bytes that are held.
            self._sink.begin(stat)

    def _can_verify(self, stat: FileStat) -> bool:
        if stat.checksum:
            return self._request.version is not None  # Otherwise the reader gets it, and checks.
        return self._uses_etag and _LIKE_MD5.fullmatch(stat.version) is not None


class SmallReads:
    """`stat` asks the store about a path and a revision."""

    def __init__(
        self,
        read: Callable[[ReadRequest, Sink], None],
        stat: Callable[[str, str | None], FileStat],
        uses_etags: bool,
    ) -> None:
        self._read, self._stat, self._uses_etags = read, stat, uses_etags
        self._opaque: set[str] = set()  # Buckets where an ETag turned out to be no MD5.

    def read(self, request: ReadRequest, sink: Sink, retry: Retry) -> None:
        """Do `Backend.read` for a range from the first byte."""
        uses_etag = self._uses_etags and split(request.path)[0] not in self._opaque
        earlier = None
        while True:
            gate = _Gate(request, sink, uses_etag)
            self._read(request, gate)
            stat, data = gate.held, gate.data
            if stat is None or len(data) < stat.size:  # Passed on, or no longer wanted.
                return
            if _matches(stat, data):
                break
            damage = TransientError(f"{request.path!r} does not match its checksum")
            if earlier is None:
                earlier = data
                retry.on_retry(damage)
            elif data == earlier:
                self._judge(request, stat, data)
                break
            else:
                raise damage
        sink.begin(stat)
        sink.write(data)

    def _judge(self, request: ReadRequest, stat: FileStat, data: bytearray) -> None:
        """The same bytes came twice. That proves damage only against a CRC."""
        if not stat.checksum:
            found = self._stat(request.path, request.revision)
            if found.version != stat.version:
                raise TransientError(f"{request.path!r} was replaced during a request")
            if not found.checksum or _matches(found, data):
                self._opaque.add(split(request.path)[0])
                return
        raise ChecksumError(f"{request.path!r} arrived damaged twice: its CRC is not the store's")


def _matches(stat: FileStat, data: bytearray) -> bool:
    if stat.checksum:
        return CRCS[stat.checksum.algorithm].extend(data, 0) == stat.checksum.value
    return hashlib.md5(data, usedforsecurity=False).hexdigest() == stat.version[1:-1]
