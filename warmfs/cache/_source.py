"""What the cache is given to read from."""

import enum
from collections.abc import Callable
from typing import Protocol

from warmfs._stats import Counters
from warmfs._util.checksums import Bytes


class Urgency(enum.IntEnum):
    """Why bytes are fetched. Lower goes first, for connections and for memory."""

    NEEDED = 0
    """A reader is waiting for these bytes."""
    WANTED = 1
    """Later bytes of a read that is under way."""
    AHEAD = 2
    """A guess."""
    HINT = 3
    """The user said that they will be read."""


class Cancelled(Exception):
    """Raised into a fetch that nobody wants any more."""


class Receiver(Protocol):
    def write(self, data: Bytes) -> None:
        """Take the next bytes, by copying them. May raise `Cancelled`."""

    @property
    def wanted(self) -> bool:
        """False once the fetch may as well stop."""


class Source:
    """One version of one file. A block cannot be addressed without its version."""

    __slots__ = ("counters", "file", "keep", "key", "size")

    def __init__(
        self, file: str, version: str, size: int | None, counters: Counters, keep: bool = False
    ) -> None:
        self.file = file
        self.key = f"{version}\0{file}"
        self.size = size
        """None if unknown. A short block then marks the end, and the version is not trusted."""
        self.counters = counters
        self.keep = keep
        """The user asked for these blocks to be cached, so they skip admission."""

    def fetch(self, start: int, stop: int, receiver: Receiver) -> None:
        """Deliver that range in order, or raise. Only a source of unknown size may fall short."""
        raise NotImplementedError

    def schedule(self, job: Callable[[], object], urgency: Urgency) -> None:
        """Run `job`, which fetches from this source and raises nothing."""
        raise NotImplementedError
