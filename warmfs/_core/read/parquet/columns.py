"""Which column chunks of one file are going to be read, judged from those that have been. No I/O.

Each column is followed by itself, through all handles. So it does not matter which of a library's
threads reads it, nor what other queries read at the same time.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable

from warmfs._core.read.parquet.footer import Chunk, Footer
from warmfs.cache._policies.ranges import merge_touching

# Row groups fetched ahead for each that has been read. A reader that starts at the first one nearly
# always goes on. One that starts elsewhere has a filter or a share of the file, and will stop.
_GAIN_FROM_START = 4.0
_GAIN = 0.25
# A reader that uses less than this share of the row groups that it passes gets no read-ahead.
_DENSE = 0.75
# pyarrow's eight threads take turns at one handle in any order, so eight reads may just be late.
_LATE_GROUPS = 8
# The read-ahead within a chunk that is read a little at a time, as a multiple of what was read.
_GAIN_IN_CHUNK = 8
_MAX_AHEAD_BYTES, _MAX_AHEAD_GROUPS = 128 * 1024 * 1024, 256
# One read parses at most this many chunks, which takes as long as the round trip that it may save.
_CHUNKS_PER_READ = 2000


class Scan:
    """The row groups that one handle has read from, in whichever columns."""

    __slots__ = ("_has_gone_back", "_has_neighbours", "_previous", "groups")

    def __init__(self) -> None:
        self.groups: set[int] = set()
        self._previous = 0
        self._has_gone_back = self._has_neighbours = False

    def add(self, group: int) -> None:
        self.groups.add(group)
        self._has_neighbours |= group - 1 in self.groups or group + 1 in self.groups
        self._has_gone_back |= group < self._previous
        self._previous = group

    @property
    def late(self) -> int:
        """How many of the row groups that it has passed over may still come."""
        return _LATE_GROUPS if self._has_gone_back and self._has_neighbours else 0


class _Column:
    __slots__ = ("first", "last", "read", "requested")

    def __init__(self, group: int) -> None:
        self.read: set[int] = set()
        self.first = self.last = self.requested = group
        """Row groups: the first and last that were read, and the last that was prefetched."""

    def add(self, group: int) -> None:
        self.read.add(group)
        if group < self.first:
            self.first = self.requested = group
        self.last = max(self.last, group)

    def horizon(self, scan: Scan) -> int:
        """The last row group that should be on its way."""
        count = len(self.read)
        if count < 2 or count < _DENSE * (self.last - self.first + 1 - scan.late):
            return -1
        from_start = not self.first or (self.first <= scan.late and 0 in scan.groups)
        ahead = int(count * (_GAIN_FROM_START if from_start else _GAIN))
        return self.last + min(ahead, _MAX_AHEAD_GROUPS)

    def is_due(self, scan: Scan, groups: int) -> bool:
        """Whether half of its read-ahead has been used. Waiting for that makes larger requests."""
        horizon = self.horizon(scan)
        return (
            self.requested < min(horizon, groups - 1) and 2 * self.requested <= self.last + horizon
        )


class ColumnReadAhead:
    """Threads may share it, since a race only loses a prediction. It raises as `Footer` does."""

    def __init__(self, footer: Footer) -> None:
        self._footer = footer
        self._columns: dict[int, _Column] = {}

    def observe(
        self, scan: Scan, start: int, stop: int, prefetch: Callable[[list[Chunk]], int]
    ) -> None:
        """Record a read. `prefetch` returns how many of the ranges it has found room for."""
        footer, touched = self._footer, set[int]()
        if (first := footer.group_at(start, _CHUNKS_PER_READ)) is None:
            return
        for group in range(first, footer.count):
            chunks = footer.chunks(group)
            # A chunk counts when its first byte is read.
            low, high = bisect_left(chunks, (start,)), bisect_left(chunks, (stop,))
            for index in range(low, high):
                column = self._columns.get(index)
                if column is None or group in column.read:  # Another query has begun.
                    column = self._columns[index] = _Column(group)
                column.add(group)
            scan.add(group)
            touched.update(range(low, high))
            if stop <= chunks[-1][1]:
                prefetch(self._within_group(group, start, stop))
                break
        self._prefetch_later_groups(scan, touched, prefetch)

    def _within_group(self, group: int, start: int, stop: int) -> list[Chunk]:
        chunks = self._footer.chunks(group)
        index = max(bisect_right(chunks, (stop,)) - 1, 0)
        low, high = chunks[index]
        if low < start and stop < high:
            return [(start, min(high, stop + (stop - low) * _GAIN_IN_CHUNK))]
        # With no earlier row group to go by, a run of neighbouring columns is expected to go on.
        count = 0
        while (column := self._columns.get(index - count)) and column.read == {group}:
            count += 1
        if stop != high or start < low:
            return []
        return merge_touching(chunks[index + 1 : index + 1 + int(count * _GAIN)])

    def _prefetch_later_groups(
        self, scan: Scan, indexes: set[int], prefetch: Callable[[list[Chunk]], int]
    ) -> None:
        footer, wanted = self._footer, list[tuple[Chunk, int, _Column]]()
        due = {index for index in indexes if self._columns[index].is_due(scan, footer.count)}
        if not due:
            return
        # Columns that have reached the same row group are included, so neighbours share requests.
        leader = self._columns[min(due)]
        last, horizon = leader.last, min(leader.horizon(scan), footer.count - 1)
        together = {
            index: column
            for index, column in list(self._columns.items())
            if index in due
            or (-scan.late <= last - column.last <= 1 + scan.late and column.horizon(scan) >= 0)
        }
        room = _MAX_AHEAD_BYTES // len(together)
        for index, column in together.items():
            size = 0
            for group in range(column.requested + 1, horizon + 1):
                low, high = chunk = footer.chunks(group)[index]
                wanted.append((chunk, group, column))
                if (size := size + high - low) > room:
                    break
        wanted.sort(key=lambda each: each[0])
        ranges = merge_touching(
            chunk for chunk, group, column in wanted if group not in column.read
        )
        count = prefetch(ranges) if ranges else 0
        for (start, _), group, column in wanted:
            if count == len(ranges) or start < ranges[count][0]:
                column.requested = group
