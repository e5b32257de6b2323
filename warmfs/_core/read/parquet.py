"""Read-ahead for Parquet, whose readers take the same few columns from one row group after another.

Those reads are far apart and unevenly spaced, but the footer says where each lies. It is parsed by
pyarrow, and only in a program that has already imported pyarrow.
"""

import bisect
import logging
import sys
from collections.abc import Callable, Iterator
from typing import Any

from warmfs._core.read.version import Version
from warmfs.cache._policies.ranges import merge

_log = logging.getLogger("warmfs.parquet")

_MAGIC = b"PAR1"
_TAIL = 8  # The footer's length, then the magic.
# Beyond this, parsing the footer would take longer than the round trips it saves.
_MAX_FOOTER = 4 * 1024 * 1024
# Row groups fetched ahead for each that the reader has gone through.
_GAIN = 16


def read_footer(version: Version) -> Any:
    """pyarrow's `FileMetaData`, or None if this is no Parquet file that pyarrow is reading."""
    size = version.size
    # Whoever reads Parquet has just read the footer, so a miss means another format.
    if "pyarrow" not in sys.modules or not version.store.blocks.has(version, size - _TAIL):
        return None
    tail = version.read(size - _TAIL, _TAIL)
    length = int.from_bytes(tail[:4], "little") + _TAIL
    if tail[4:] != _MAGIC or length > min(_MAX_FOOTER, size):
        return None
    import pyarrow
    import pyarrow.parquet

    footer = _MAGIC + version.read(size - length, length)
    return pyarrow.parquet.read_metadata(pyarrow.BufferReader(footer))


class ColumnReadAhead:
    """A policy that follows the jumps of one handle. It only predicts, so it never raises."""

    MIN_SIZE = 1024 * 1024

    def __init__(self, size: int, block_size: int, footer: Callable[[], Any]) -> None:
        """`footer` is called once, at the second jump, and returns what `read_footer` does."""
        self._size, self._block_size, self._footer = size, block_size, footer
        self._metadata: Any = None
        self._given_up = False
        self._early: list[tuple[int, int]] = []
        """Reads from before the footer was parsed."""
        self._starts: list[int] = []
        self._chunks: dict[int, list[tuple[int, int]]] = {}
        self._columns: dict[int, set[int]] = {}
        """The columns read so far, by row group."""
        self._requested: set[tuple[int, int]] = set()

    def observe(self, start: int, stop: int) -> Iterator[list[tuple[int, int]]]:
        """Record a read, and yield the ranges to prefetch for each row group to come.

        Those that the caller stops at are yielded again after a later read.
        """
        if self._given_up or stop >= self._size:
            return
        self._early.append((start, stop))
        try:
            if self._metadata is None and (len(self._early) < 2 or not self._parse()):
                return
            for bounds in self._early:
                group = self._record(*bounds)
            self._early.clear()
            # One row group alone is no pattern: Dask gives each to a task of its own.
            if len(self._columns) > 1:
                yield from self._ranges_after(group)
        except Exception as error:
            _log.debug("no column read-ahead: %s", error)
            self._given_up = True

    def _parse(self) -> bool:
        self._given_up = True
        if (metadata := self._footer()) is None:
            return False
        groups = (metadata.row_group(index) for index in range(metadata.num_row_groups))
        self._starts = [_bounds(group.column(0))[0] for group in groups]
        self._metadata = metadata
        self._given_up = len(self._starts) < 3 or self._starts != sorted(self._starts)
        return not self._given_up

    def _record(self, start: int, stop: int) -> int:
        """Note the columns that a read covers most of, and return its row group."""
        group = max(bisect.bisect_right(self._starts, start) - 1, 0)
        if group not in self._chunks:
            columns = self._metadata.row_group(group)
            self._chunks = {group: [_bounds(columns.column(i)) for i in range(columns.num_columns)]}
        for column, (first, last) in enumerate(self._chunks[group]):
            if first == start or 2 * (min(stop, last) - max(start, first)) > last - first:
                self._columns.setdefault(group, set()).add(column)
        return group

    def _ranges_after(self, group: int) -> Iterator[list[tuple[int, int]]]:
        columns = set().union(*list(self._columns.values())[-2:])
        for later in range(group, min(group + _GAIN * len(self._columns), len(self._starts))):
            missing = [column for column in columns if (later, column) not in self._requested]
            if not missing:
                continue
            chunks = self._metadata.row_group(later)
            ranges = sorted(_bounds(chunks.column(column)) for column in missing)
            yield merge(ranges, self._block_size)
            self._requested.update((later, column) for column in missing)


def _bounds(chunk: Any) -> tuple[int, int]:
    start = chunk.data_page_offset
    if chunk.has_dictionary_page and 0 < chunk.dictionary_page_offset < start:
        start = chunk.dictionary_page_offset
    return max(start, 0), start + chunk.total_compressed_size
