"""Compares two files of one size that their listings cannot tell apart, by reading what it must."""

import hashlib
from collections.abc import Iterator
from contextlib import closing

from warmfs._core.read.copying import Chunks, read_for_copy
from warmfs._core.storage import Storage
from warmfs._core.tree.progress import SILENT, Progress
from warmfs._core.tree.sync.digests import ETAG, MD5, Digests, are_equal, digests_of, likely_md5
from warmfs._util.checksums import CRCS
from warmfs.errors import changed
from warmfs.plugins import FileStat


class File:
    """One side of a comparison. `stat` is always of the version that the evidence is about."""

    def __init__(self, storage: Storage, stat: FileStat) -> None:
        self.storage, self.stat = storage, stat

    @property
    def digests(self) -> Digests:
        return digests_of(self.stat, self.storage.has_buckets)

    def complete(self) -> None:
        """Learn all that the store knows. S3 gives a CRC to a `stat`, but not in a listing."""
        if self.stat.partial:
            self._move_to(self.storage.store.stat(self.stat.path, complete=True))

    def read(self, progress: Progress = SILENT) -> Chunks:
        stat, chunks = read_for_copy(self.storage.store, self.stat.path, None)
        with closing(chunks):
            self._move_to(stat)
            progress.set_done(0)
            for data in chunks:
                yield data
                progress.advance(len(data))

    def _move_to(self, stat: FileStat) -> None:
        if stat.size != self.stat.size:
            raise changed(stat.path)
        self.stat = stat


def have_same_content(source: File, target: File, progress: Progress = SILENT) -> bool:
    """`progress` counts the bytes of one of the two. Raises `OSError` if one cannot be read.

    Equal files are called different in one case: an object has no CRC, and an ETag that looks like
    an MD5 but is none.
    """
    # Prefer to read a local file, and then one whose store has no digest to offer.
    read, other = sorted(
        (source, target), key=lambda file: (not file.storage.store.local, bool(file.digests))
    )
    our_md5, their_md5 = likely_md5(read.digests), likely_md5(other.digests)
    if their_md5 and not read.digests:
        our_md5 = _digest(read, MD5, progress)
        if our_md5 == their_md5 or MD5 in other.digests:
            return our_md5 == their_md5
    read.complete()
    other.complete()
    digests = other.digests
    if (equal := are_equal(read.digests, digests)) is not None:
        return equal
    if algorithm := MD5 if MD5 in digests else min(digests.keys() - {ETAG}, default=None):
        return _digest(read, algorithm, progress) == digests[algorithm]
    if our_md5 and their_md5:
        return False
    with closing(read.read(progress)) as ours, closing(other.read()) as theirs:
        return _same_bytes(ours, theirs)


def _digest(file: File, algorithm: str, progress: Progress) -> str:
    if algorithm == MD5:
        md5 = hashlib.md5(usedforsecurity=False)
        for data in file.read(progress):
            md5.update(data)
        return md5.hexdigest()
    crc = 0
    for data in file.read(progress):
        crc = CRCS[algorithm].extend(data, crc)
    return f"{crc:x}"


def _same_bytes(first: Iterator[bytes], second: Iterator[bytes]) -> bool:
    """Stops at the first difference. The two may be cut into chunks differently."""
    pending = bytearray()
    for data in first:
        while len(pending) < len(data) and (more := next(second, None)) is not None:
            pending += more
        if not pending.startswith(data):
            return False
        del pending[: len(data)]
    return not pending and not any(second)
