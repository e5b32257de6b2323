"""One version of a file in a store, as the block cache reads it."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from warmfs._core.requests.download import Download
from warmfs._core.store import Store
from warmfs._util.checksums import CRCS, Bytes
from warmfs.cache._slivers import unsliced
from warmfs.cache._source import Receiver, Source, Urgency
from warmfs.cache._table import Block
from warmfs.cache._verify import Verifier
from warmfs.errors import ChecksumError, FileChangedError, changed
from warmfs.plugins import Checksum, FileStat, ReadRequest


def split_key(key: str) -> tuple[str, str]:
    """Of a cached block's key: who fetched it, and which content it is."""
    identity, _, content = unsliced(key).partition(":")
    return identity, content


class Version(Source):
    __slots__ = ("revision", "stat", "store")

    size: int

    def __init__(
        self, store: Store, stat: FileStat, revision: str | None = None, keep: bool = False
    ) -> None:
        # The identity is part of the key: bytes go only to the credentials that fetched them.
        version = f"{store.identity}:{stat.size}:{stat.version}"
        super().__init__(store.file_key(stat.path), version, stat.size, store.counters, keep)
        self.store = store
        self.stat = stat
        self.revision = revision

    def fetch(self, start: int, stop: int, receiver: Receiver) -> None:
        store, path = self.store, self.stat.path
        request = ReadRequest(path, start, stop, self.stat.version, self.revision)
        try:
            Download(store.backend, store.link, self.counters, request, receiver).run()
        except (FileChangedError, FileNotFoundError) as error:
            store.forget(path, self.revision)  # So that opening it again works.
            if isinstance(error, FileChangedError):
                raise
            raise changed(path) from error

    def schedule(self, job: Callable[[], object], urgency: Urgency) -> None:
        if self.store.local and urgency is Urgency.NEEDED:
            job()  # Handing over to a thread would take longer than the read.
        else:
            self.store.link.start(job, urgency)

    def verifier(self) -> Verifier | None:
        """For a read from the first byte. None if the store has no checksum to offer."""
        if self.stat.checksum:
            return self.verifier_for(self.stat.checksum)
        first_block = self.store.blocks.block_size
        if self.stat.partial and self.size > first_block:
            return _LateVerifier(self, first_block)
        return None

    def verifier_for(self, checksum: Checksum) -> Verifier:
        return Verifier(CRCS[checksum.algorithm], self.size, partial(self.check, checksum))

    def discard(self) -> None:
        """Drop all that is cached of this version, which may be damaged."""
        blocks = self.store.blocks
        if blocks.shared:
            blocks.shared.discard(self)
        blocks.remove_file(self.file, unless=lambda key: unsliced(key) != self.key)
        self.store.forget(self.stat.path, self.revision)

    def check(self, expected: Checksum, value: int) -> None:
        if value == expected.value:
            return
        self.counters.checksum_failures += 1
        self.discard()
        raise ChecksumError(
            f"{self.stat.path!r} arrived damaged: its {expected.algorithm} is {value:08x}, and the "
            f"store says {expected.value:08x}"
        )


class _LateVerifier(Verifier):
    """For a store whose ranged replies carry no checksum.

    Asking for it costs a request, which a look at a file's header should not pay. So every
    algorithm is followed until the reader has left the first block.
    """

    __slots__ = ("_candidates", "_expected", "_first_block", "_version")

    def __init__(self, version: Version, first_block: int) -> None:
        super().__init__(CRCS["crc32c"], version.size, self._check)
        self._version = version
        self._first_block: int | None = first_block
        self._expected: Checksum | None = None
        self._candidates = [Verifier(crc, version.size, self._check) for crc in CRCS.values()]

    def feed(self, start: int, data: Bytes, known_crc: int | None = None) -> None:
        for candidate in self._following(start, len(data)):
            candidate.feed(start, data, known_crc if candidate.crc is self.crc else None)

    def feed_block(self, start: int, block: Block) -> None:
        for candidate in self._following(start, block.size):
            candidate.feed_block(start, block)

    def _following(self, start: int, size: int) -> list[Verifier]:
        limit, version = self._first_block, self._version
        if limit is not None and start + size > limit and start <= self._candidates[0].offset:
            with suppress(FileNotFoundError):
                stat = version.store.stat(version.stat.path, version.revision, complete=True)
                if stat.version == version.stat.version:
                    self._expected = stat.checksum
            crc = CRCS[self._expected.algorithm] if self._expected else None
            self._first_block = None
            self._candidates = [each for each in self._candidates if each.crc is crc]
        return self._candidates

    def _check(self, value: int) -> None:
        assert self._expected
        self._version.check(self._expected, value)
