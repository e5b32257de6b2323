"""What the cache is given to read from, and what it gives back."""

import enum
from collections.abc import Callable
from typing import NamedTuple, Protocol

from warmfs._stats import Counters
from warmfs._util.checksums import Bytes
from warmfs._util.target import Target
from warmfs.cache._policies.ranges import BULK_REQUEST


class Priority(enum.IntEnum):
    """Why bytes are fetched. Lower goes first, for connections and for memory."""

    WAITING = 0
    """A reader is waiting for these bytes."""
    UPCOMING = 1
    """Later bytes of a read that is under way."""
    READ_AHEAD = 2
    """A policy expects that they will be read."""
    PREFETCH = 3
    """The user said that they will be read."""


class Retention(enum.Enum):
    """What becomes of a source's blocks once they have been read."""

    NORMAL = enum.auto()
    """The admission policy decides."""
    KEEP = enum.auto()
    """The user asked for them to be cached, so they skip admission."""
    DROP = enum.auto()
    """They are dropped. A copy reads its source this way, to leave the cache as it was."""


class Cancelled(Exception):
    """The error of a request that nobody wanted any more."""


class Receiver(Protocol):
    """The side of a request that a source sees."""

    @property
    def target(self) -> Target:
        """The buffers to fill, from `target.filled` up to `target.stop`."""

    @property
    def wanted(self) -> bool:
        """False once the fetch may as well stop."""

    def progressed(self) -> None:
        """Call this after adding to the target, from any thread."""

    def on_cancel(self, wake: Callable[[], object]) -> None:
        """Have `wake` called when `wanted` turns false."""


def pass_on(receiver: Receiver, offset: int, data: Bytes) -> None:
    """Give a receiver its part of these bytes, unless it still lacks some that come before them."""
    target = receiver.target
    if offset <= target.filled:
        target.write(offset, memoryview(data)[: max(target.stop - offset, 0)])
        receiver.progressed()


class Memo(Protocol):
    """Where an observer may note what it found out about bytes that stay the same."""

    memo: object


class Observer(Protocol):
    def feed(
        self, start: int, data: Bytes, memo: Memo | None = None, crc32c: int | None = None
    ) -> None:
        """See the next bytes of a range, on the reader's thread. An error ends the read.

        A whole cached block comes with its `memo`, or with its CRC-32C if that is known. The cache
        holds no lock during the call, which may itself use warmfs's entry points.
        """


class Source:
    """One version of one file. A block cannot be addressed without its version."""

    __slots__ = ("counters", "exact", "file", "key", "retention", "size")

    largest_request = BULK_REQUEST

    def __init__(
        self,
        file: str,
        key: str,
        size: int,
        counters: Counters,
        retention: Retention = Retention.NORMAL,
    ) -> None:
        """`key` names this version of this file, and no other."""
        self.file = file
        self.key = key
        self.size = size
        self.counters = counters
        self.retention = retention
        self.exact = False
        """Its readers want only their ranges, so as little as possible is fetched around them."""

    @property
    def concurrency(self) -> int:
        """How many requests are worth running at once."""
        raise NotImplementedError

    @property
    def timeout(self) -> float:
        """The seconds that a fetch may go without progress."""
        raise NotImplementedError

    def fetch(self, receiver: Receiver, priority: Priority) -> None:
        """Fill the receiver's target, or raise. Return early once it is not wanted.

        Below `Priority.WAITING`, it may also return early and leave the rest to `read_stored`.
        """
        raise NotImplementedError

    def schedule(self, job: Callable[[], object], priority: Priority) -> None:
        """Run `job`, which fetches from this source, on this thread or another.

        `job` raises the fetch's error. Another thread may ignore that, since the request also
        passes it to its readers.
        """
        raise NotImplementedError

    def read_stored(self, part: "Range", before_waiting: Callable[[], object] | None) -> int:
        """Copy what this machine has of the start of `part`, and return the offset reached.

        With `before_waiting`, bytes that another process is fetching are waited for. Without it,
        this only looks for them, and copies nothing.
        """
        return part.start

    def store_neighbours(self, offset: int) -> bool:
        """Called when a small read has missed at `offset`.

        Returns True if this source fetches the blocks around it into a store of its own. Otherwise
        the caller may fetch them into its cache.
        """
        return False


class SourceWrapper(Source):
    """Forwards everything, so that a subclass need only say what it changes."""

    __slots__ = ("inner",)

    def __init__(self, inner: Source) -> None:
        super().__init__(inner.file, inner.key, inner.size, inner.counters, inner.retention)
        self.inner, self.exact = inner, inner.exact

    @property
    def concurrency(self) -> int:
        return self.inner.concurrency

    @property
    def timeout(self) -> float:
        return self.inner.timeout

    def fetch(self, receiver: Receiver, priority: Priority) -> None:
        self.inner.fetch(receiver, priority)

    def schedule(self, job: Callable[[], object], priority: Priority) -> None:
        self.inner.schedule(job, priority)


class Range(NamedTuple):
    """The bytes of `source` from `start` up to `stop`, which lie within it, and where they go."""

    source: Source
    start: int
    stop: int
    out: memoryview | None
    """A flat view of that many bytes. With None, the range is only brought into the cache."""
    observer: Observer | None = None

    def cut(self, start: int, stop: int) -> "Range":
        out = None if self.out is None else self.out[start - self.start : stop - self.start]
        return Range(self.source, start, stop, out, self.observer)
