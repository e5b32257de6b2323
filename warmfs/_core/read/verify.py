"""Checks every whole read against the store's checksum. No backend has to.

The stores' checksums cover whole files. A small file arrives in one reply, so it is checked before
anyone sees it, once however often it is read. A larger one is checked as it is read from its first
byte to its last.
"""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import NoReturn

from warmfs._core.requests.download import Download
from warmfs._core.store import Store
from warmfs._util.checksums import CRCS, Bytes
from warmfs._util.target import Target
from warmfs.cache._source import Memo, Receiver
from warmfs.errors import ChecksumError, UnsupportedError, changed
from warmfs.plugins import Checksum, FileStat, ReadRequest

SMALL_FILE = 256 * 1024
"""Files up to this size, the default block size, are verified when they arrive."""


def _damaged(path: str, expected: Checksum, value: int) -> ChecksumError:
    return ChecksumError(
        f"{path!r} arrived damaged: its {expected.algorithm} is {value:08x}, and the store says "
        f"{expected.value:08x}"
    )


class _WholeFileCheck:
    """What the two verifiers share. Each sets these attributes itself, which saves a call."""

    __slots__ = ("_discard", "_revision", "_stat", "_store")
    _store: Store
    _stat: FileStat
    _revision: str | None
    _discard: Callable[[], object]

    def _ask_for_checksum(self) -> Checksum | None:
        """This version's checksum, if the store has one and still has the version."""
        with suppress(FileNotFoundError, UnsupportedError):
            complete = self._store.stat(self._stat.path, self._revision, complete=True)
            if complete.version == self._stat.version:
                return complete.checksum
        return None

    def _reject(self, expected: Checksum, value: int) -> NoReturn:
        self._store.counters.checksum_failures += 1
        self._discard()
        raise _damaged(self._stat.path, expected, value)


class Verifier(_WholeFileCheck):
    """An observer of reads. It follows those that go on without a gap from the file's start.

    On a mismatch it calls `discard` and raises `ChecksumError`, before the last bytes are returned.
    """

    __slots__ = ("_expected", "_head", "_progress")

    def __init__(
        self, store: Store, stat: FileStat, revision: str | None, discard: Callable[[], object]
    ) -> None:
        self._store, self._stat, self._revision, self._discard = store, stat, revision, discard
        self._expected = stat.checksum
        self._head = bytearray() if stat.partial and not stat.checksum else None
        """The first bytes, while the checksum is unknown. Asking for it costs a request, which a
        look at a file's header should not pay."""
        # One tuple, so that threads sharing a handle cannot pair an offset with the wrong CRC.
        self._progress = (0, 0)

    def feed(
        self, start: int, data: Bytes, memo: Memo | None = None, crc32c: int | None = None
    ) -> None:
        stop = start + len(data)
        if (head := self._head) is not None:
            if not start <= len(head) < stop:
                return
            if stop <= SMALL_FILE and stop < self._stat.size:
                head[start:stop] = data
                return
            self._ask(head)
        offset, before = self._progress
        if self._expected is None or not start <= offset < stop:
            return
        algorithm = self._expected.algorithm
        crc = CRCS[algorithm]
        if start < offset:
            value = crc.extend(data[offset - start :], before)
        elif crc32c is not None and algorithm == "crc32c":
            value = crc.combine(before, crc32c, len(data))
        elif memo and isinstance(memo.memo, tuple) and memo.memo[:2] == (algorithm, before):
            value = memo.memo[2]  # An earlier read of this cached block has computed it.
        else:
            value = crc.extend(data, before)
            if memo:
                memo.memo = (algorithm, before, value)
        if stop == self._stat.size and value != self._expected.value:
            self._reject(self._expected, value)
        self._progress = (stop, value)

    def _ask(self, head: bytearray) -> None:
        if checksum := self._ask_for_checksum():
            self._progress = (len(head), CRCS[checksum.algorithm].extend(head, 0))
            self._expected = checksum
        self._head = None


class UnorderedVerifier(_WholeFileCheck):
    """Checks a file whose ranges arrive in any order, on any threads. They must not overlap."""

    def __init__(
        self, store: Store, stat: FileStat, revision: str | None, discard: Callable[[], object]
    ) -> None:
        self._store, self._stat, self._revision, self._discard = store, stat, revision, discard
        self._expected = stat.checksum
        self._asked = bool(stat.checksum)
        self._sums: dict[int, tuple[int, int]] = {}

    def feed(self, start: int, data: Bytes) -> None:
        if not self._asked:  # Only now, so that the request overlaps with the download.
            self._expected = self._ask_for_checksum()
            self._asked = True
        if self._expected and data:
            self._sums[start] = len(data), CRCS[self._expected.algorithm].extend(data, 0)

    def finish(self) -> None:
        """If the ranges were the whole file and are damaged, discard it and raise."""
        if not self._expected:
            return
        combine, at, value = CRCS[self._expected.algorithm].combine, 0, 0
        while at in self._sums:
            size, crc = self._sums[at]
            at, value = at + size, combine(value, crc, size)
        if at == self._stat.size and value != self._expected.value:
            self._reject(self._expected, value)


def is_intact(store: Store, stat: FileStat, checksum: Checksum | None, data: Bytes) -> bool:
    """Whether a whole small file matches its checksum, or has none. False if a request must tell.

    A listing has no checksums, and many stores leave them out of a reply to a range. A request for
    each would double the cost of small files. So the version is tried as an MD5 first, where the
    backend says that it may be one, and a bucket that turns out to have no checksums is not asked
    again.
    """
    if checksum:
        return CRCS[checksum.algorithm].extend(data, 0) == checksum.value
    if md5 := _md5(store, stat):
        return hashlib.md5(data, usedforsecurity=False).hexdigest() == md5
    may_ask = stat.partial and store.backend._stat_may_add_checksum
    return not may_ask or _bucket(store, stat.path) in store.buckets_without_checksums


def _md5(store: Store, stat: FileStat) -> str | None:
    md5 = store.backend._probable_md5(stat)
    return md5 if md5 and _bucket(store, stat.path) not in store.buckets_without_md5 else None


def _bucket(store: Store, path: str) -> str:
    return path.partition("/")[0] if store.has_buckets else ""


class SmallFile:
    """The receiver of a whole small file. It calls `deliver` once the bytes are verified."""

    __slots__ = (
        "_data", "_deliver", "_parent", "_revision", "_stat", "_store", "delivered", "download",
        "target",
    )  # fmt: skip

    download: Download
    """The download that fills it. A caller that runs its own sets this, and then calls `finish`."""

    def __init__(
        self,
        store: Store,
        stat: FileStat,
        revision: str | None,
        deliver: Callable[[bytearray], object],
        parent: Receiver | None = None,
    ) -> None:
        self._store, self._stat, self._revision = store, stat, revision
        self._deliver, self._parent = deliver, parent
        self._data = bytearray(stat.size)
        self.target = Target([(0, self._data)])
        self.delivered = False

    @property
    def wanted(self) -> bool:
        return self._parent is None or self._parent.wanted

    def on_cancel(self, wake: Callable[[], object]) -> None:
        if self._parent:
            self._parent.on_cancel(wake)

    def progressed(self) -> None:
        # Not left to `finish`, since a hedge may complete it while the first attempt is stuck.
        if self.target.filled == self._stat.size and not self.delivered and self._is_intact():
            self.delivered = True
            self._deliver(self._data)

    def fetch(self) -> None:
        """Download it by its version, and deliver it or raise."""
        self._download()
        self.finish()

    def finish(self) -> None:
        """If the bytes have arrived but are not verified yet, make the requests that decide it."""
        try:
            if not self.delivered and self.target.filled == self._stat.size:
                self._resolve()
        finally:
            del self.download  # It refers back to this object.

    def _download(self) -> None:
        stat = self._stat
        request = ReadRequest(stat.path, 0, stat.size, stat.version, self._revision)
        self.download = Download(self._store, request, self)
        self.download.run()

    def _is_intact(self) -> bool:
        return is_intact(self._store, self._stat, self._checksum(), self._data)

    def _resolve(self) -> None:
        store, path, first = self._store, self._stat.path, self._data
        if not (self._checksum() or _md5(store, self._stat)):
            self._ask()
            if self._is_intact():
                return self.progressed()
        self._data = bytearray(len(first))
        self.target = Target([(0, self._data)])
        self._download()
        if self.target.filled < len(first):  # It is no longer wanted.
            return None
        if not self._checksum() and self._data == first:
            # Two downloads gave the same bytes, so only a CRC can show that they are damaged.
            # Otherwise the version is not an MD5 after all, as with some kinds of encryption.
            self._ask()
            if not self._checksum() or self._is_intact():
                store.buckets_without_md5.add(_bucket(store, path))
                return self.progressed()
        store.counters.checksum_failures += 1
        store.counters.retries += 1
        if self.delivered:
            return None
        if checksum := self._checksum():
            raise _damaged(path, checksum, CRCS[checksum.algorithm].extend(self._data, 0))
        raise ChecksumError(f"{path!r} arrived damaged twice: its MD5 is not the store's")

    def _ask(self) -> None:
        store, path = self._store, self._stat.path
        if not self._stat.partial:
            return
        try:
            stat = store.request(store.backend.stat, path, self._revision)
        except FileNotFoundError as error:
            raise changed(path) from error
        except UnsupportedError:  # A gateway that serves nothing but GET.
            stat = self._stat
        if stat.version != self._stat.version:
            raise changed(path)
        self._stat = replace(stat, partial=False)
        if not stat.checksum:
            store.buckets_without_checksums.add(_bucket(store, path))

    def _checksum(self) -> Checksum | None:
        reply = self.download.stat
        return self._stat.checksum or (reply.checksum if reply else None)
