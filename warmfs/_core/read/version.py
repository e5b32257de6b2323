"""One version of a file in a store: the source that the block cache reads from."""

from collections.abc import Callable
from functools import partial

from warmfs._core.read.verify import SMALL_FILE, SmallFile, UnorderedVerifier, Verifier
from warmfs._core.requests.download import Download
from warmfs._core.store import Store
from warmfs._observing.counting import Wait, count_download
from warmfs._util.reentry import entry_point, is_reentered, outside_entry_point
from warmfs._util.target import new_bytes
from warmfs.cache._source import Priority, Range, Receiver, Retention, Source, pass_on
from warmfs.cache._stream import Stream
from warmfs.errors import FileChangedError, changed
from warmfs.plugins import FileStat, ReadRequest


class Version(Source):
    __slots__ = ("revision", "stat", "store")

    def __init__(
        self,
        store: Store,
        stat: FileStat,
        revision: str | None = None,
        retention: Retention = Retention.NORMAL,
    ) -> None:
        super().__init__(*store.block_keys(stat), stat.size, store.counters, retention)
        self.store = store
        self.stat = stat
        self.revision = revision

    def exactly(self) -> "Version":
        """The same version, for a reader that will not want the bytes around its ranges."""
        exact = Version(self.store, self.stat, self.revision, self.retention)
        exact.exact = True
        return exact

    def read(
        self, start: int, size: int, stream: Stream | None = None, verifier: Verifier | None = None
    ) -> bytes:
        """`size` bytes from `start`, or fewer at the end of the file."""
        size = min(size, self.size - start)
        if size <= 0:
            return b""
        return new_bytes(size, partial(self.read_into, start, stream=stream, verifier=verifier))

    def read_into(
        self,
        start: int,
        out: memoryview,
        stream: Stream | None = None,
        verifier: Verifier | None = None,
    ) -> int:
        """Fill `out` from `start`, and return the count, which is short only at the file's end."""
        count = max(min(len(out), self.size - start), 0)
        if count:
            part = Range(self, start, start + count, out[:count], verifier)
            self.store.blocks.read_ranges([part], stream)
        return count

    @property
    def arrives_whole(self) -> bool:
        """Whether every request brings the whole file, which is then verified on arrival."""
        store = self.store
        if self.size > SMALL_FILE or store.local:
            return False
        blocks = store.blocks
        return blocks.enabled and self.size <= blocks.block_size

    def verifier(self) -> Verifier | None:
        """For a read from the first byte. None if there is nothing left to check."""
        if self.stat.checksum or (self.stat.partial and not self.arrives_whole):
            return Verifier(self.store, self.stat, self.revision, self.discard)
        return None

    def unordered_verifier(self) -> UnorderedVerifier | None:
        """As `verifier`, for a read of the whole file in any order."""
        if self.verifier():
            return UnorderedVerifier(self.store, self.stat, self.revision, self.discard)
        return None

    @entry_point
    def discard(self) -> None:
        """Drop all that is cached of this version, which may be damaged."""
        blocks = self.store.blocks
        if blocks.shared and not is_reentered():
            blocks.shared.discard(self)
        blocks.remove_file(self.file, unless=lambda key: not key.endswith(self.key))
        outside_entry_point(self.store.forget, self.stat.path, self.revision)

    def count_download(self, start: int, stop: int) -> None:
        """Count a download for the diagnosis of a slow job, if the cache could have kept it."""
        store = self.store
        if not store.local and self.retention is not Retention.DROP and store.blocks.enabled:
            count_download(self.key, start, stop)

    # The interface of `Source`, which the cache calls.

    @property
    def concurrency(self) -> int:
        return self.store.scheduler.limiter.ceiling

    @property
    def timeout(self) -> float:
        return self.store.backend.retry.deadline

    def fetch(self, receiver: Receiver, priority: Priority) -> None:
        store, stat, target = self.store, self.stat, receiver.target
        whole = target.stop - target.filled == self.size <= SMALL_FILE and not store.local
        start = target.filled
        try:
            if whole or self.arrives_whole:
                deliver = partial(pass_on, receiver, 0)
                SmallFile(store, stat, self.revision, deliver, receiver).fetch()
            else:
                bounds = (target.filled, target.stop)
                request = ReadRequest(stat.path, *bounds, stat.version, self.revision)
                Download(store, request, receiver).run()
            self.count_download(start, target.filled)
        except (FileChangedError, FileNotFoundError) as error:
            # Otherwise the next open would find the version that has gone in the stat cache.
            outside_entry_point(store.forget, stat.path, self.revision)
            if isinstance(error, FileChangedError):
                raise
            raise changed(stat.path) from error

    def schedule(self, job: Callable[[], object], priority: Priority) -> None:
        if self.store.local and priority is Priority.WAITING:
            # Handing over to a thread would take longer than the read.
            self.store.waiting(job, kind=Wait.READ)
        else:
            self.store.scheduler.start(job, priority)
