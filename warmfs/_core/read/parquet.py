"""Read-ahead for Parquet, whose readers take the same few columns from one row group after another.

Those reads are far apart and unevenly spaced, but the footer says where each lies. It is parsed by
pyarrow, and only in a program that has already imported pyarrow.
"""

import bisect
import logging
import sys
from typing import Any

from warmfs._core.read.slices import merge
from warmfs._core.read.version import Version
from warmfs.cache._fetch import Stream
from warmfs.cache._source import Urgency

_log = logging.getLogger("warmfs.parquet")

_MAGIC = b"PAR1"
_TAIL = 8  # The footer's length, then the magic.
# Beyond this, parsing the footer would take longer than the round trips it saves.
_MAX_FOOTER = 4 * 1024 * 1024
# Row groups fetched ahead for each that the reader has gone through.
_GAIN = 16


class ColumnReadAhead:
    """Follows the jumps of one handle. It only ever guesses, so it never raises."""

    MIN_SIZE = 1024 * 1024

    def __init__(self, version: Version) -> None:
        self._version = version
        self._metadata: Any = None
        self._given_up = False
        self._early: list[tuple[int, int]] = []
        """Reads from before the footer was parsed."""
        self._starts: list[int] = []
        self._chunks: dict[int, list[tuple[int, int]]] = {}
        self._columns: dict[int, set[int]] = {}
        """The columns read so far, by row group."""
        self._requested: set[tuple[int, int]] = set()

    def observe(self, start: int, stop: int, stream: Stream) -> None:
        if self._given_up or stop >= self._version.size:
            return
        self._early.append((start, stop))
        try:
            if self._metadata is None and (len(self._early) < 2 or not self._parse()):
                return
            for span in self._early:
                group = self._record(*span)
            self._early.clear()
            # One row group alone is no pattern: Dask gives each to a task of its own.
            if len(self._columns) > 1:
                self._request_after(group, stream)
        except Exception as error:
            _log.debug("no column read-ahead for %r: %s", self._version.stat.path, error)
            self._given_up = True

    def _parse(self) -> bool:
        self._given_up = True
        version, blocks = self._version, self._version.store.blocks
        # Whoever reads Parquet has just read the footer, so a miss means another format.
        if "pyarrow" not in sys.modules or not blocks.has(version, version.size - _TAIL):
            return False
        tail = blocks.read(version, version.size - _TAIL, _TAIL)
        length = int.from_bytes(tail[:4], "little") + _TAIL
        if tail[4:] != _MAGIC or length > min(_MAX_FOOTER, version.size):
            return False
        import pyarrow
        import pyarrow.parquet

        footer = _MAGIC + blocks.read(version, version.size - length, length)
        metadata = pyarrow.parquet.read_metadata(pyarrow.BufferReader(footer))
        groups = (metadata.row_group(index) for index in range(metadata.num_row_groups))
        self._starts = [_span(group.column(0))[0] for group in groups]
        self._metadata = metadata
        self._given_up = len(self._starts) < 3 or self._starts != sorted(self._starts)
        return not self._given_up

    def _record(self, start: int, stop: int) -> int:
        """Note the columns that a read covers most of, and return its row group."""
        group = max(bisect.bisect_right(self._starts, start) - 1, 0)
        if group not in self._chunks:
            columns = self._metadata.row_group(group)
            self._chunks = {group: [_span(columns.column(i)) for i in range(columns.num_columns)]}
        for column, (first, last) in enumerate(self._chunks[group]):
            if first == start or 2 * (min(stop, last) - max(start, first)) > last - first:
                self._columns.setdefault(group, set()).add(column)
        return group

    def _request_after(self, group: int, stream: Stream) -> None:
        version, blocks = self._version, self._version.store.blocks
        columns = set().union(*list(self._columns.values())[-2:])
        for later in range(group, min(group + _GAIN * len(self._columns), len(self._starts))):
            missing = [column for column in columns if (later, column) not in self._requested]
            if not missing:
                continue
            chunks = self._metadata.row_group(later)
            spans = sorted(_span(chunks.column(column)) for column in missing)
            for start, stop in merge(spans, blocks.block_size):
                if not blocks.request(version, start, stop, stream, Urgency.AHEAD):
                    return
            self._requested.update((later, column) for column in missing)


def _span(chunk: Any) -> tuple[int, int]:
    start = chunk.data_page_offset
    if chunk.has_dictionary_page and 0 < chunk.dictionary_page_offset < start:
        start = chunk.dictionary_page_offset
    return max(start, 0), start + chunk.total_compressed_size
