"""What the workers did and saw. Times are `time.monotonic`, which all processes share."""

import math
import os
import pickle
import zlib
from contextlib import suppress
from typing import NamedTuple


class Piece(NamedTuple):
    """What came back for `content[start:stop]`, or with `line` for that slice's first line."""

    start: int | None
    stop: int | None
    line: bool
    size: int
    crc: int
    head: bytes
    """For the report."""

    @classmethod
    def of(cls, data, start=None, stop=None, line=False):
        return cls(start, stop, line, len(data), zlib.crc32(data), bytes(data[:36]))


class Read(NamedTuple):
    """Evidence that must all fit one version, which was current between `began` and `ended`."""

    file: tuple[str, str]
    """The backend and the name."""
    process: int
    call: str
    began: float
    ended: float
    found: bool | None = True
    """False for absence, and None if all that came was a `FileChangedError`."""
    size: int | None = None
    pieces: tuple[Piece, ...] = ()
    changed_at: float | None = None
    """When `FileChangedError` was first raised."""


class Write(NamedTuple):
    """Noted before it begins, and again with its outcome, so that a kill leaves it "unknown"."""

    file: tuple[str, str]
    process: int
    call: str
    """One of "overwrite", "create", "replace" (on a condition), "append" and "delete"."""
    stamp: int
    size: int
    began: float
    ended: float = math.inf
    outcome: str = "unknown"
    """Or "acknowledged", "refused" (its condition failed), "aborted", "in doubt" or "interrupted".

    An interrupted write has no end, since its last request may land after the caller has left.
    """
    base: Read | None = None
    """The read that gave a "replace" its version."""


class Tally(NamedTuple):
    backend: str
    calls: dict[str, int]


class Violation(NamedTuple):
    rule: str
    detail: str


class Journal:
    """A file of records, unbuffered so that it survives a kill. Threads and forks may share it."""

    def __init__(self, path):
        self.path = path
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    def add(self, record):
        os.write(self._descriptor, pickle.dumps(record))

    def take(self):
        """The records so far, less one that a kill cut short. Nobody may be adding any."""
        records = []
        with open(self.path, "rb") as file, suppress(EOFError, pickle.UnpicklingError):
            while True:
                records.append(pickle.load(file))
        os.ftruncate(self._descriptor, 0)
        return records
