"""Where a Parquet file's column chunks lie. It reads just enough of Thrift's compact protocol.

pyarrow could parse the footer, but programs that use DuckDB or fastparquet have not loaded it, and
it cannot stop after the row groups that are needed.
"""

from bisect import bisect_right
from typing import NamedTuple

MAGIC = b"PAR1"
TAIL = 8
"""A file ends with its footer's length, and then the magic."""

_TRUE, _FALSE, _BYTE, _I16, _I32, _I64, _DOUBLE, _BINARY, _LIST, _SET, _MAP, _STRUCT = range(1, 13)
# The numbers of the fields that lead to a chunk's place, from parquet.thrift.
_ROW_GROUPS, _COLUMNS, _META_DATA = 4, 1, 3
_COMPRESSED_SIZE, _DATA_PAGE, _DICTIONARY_PAGE = 7, 9, 11

Chunk = tuple[int, int]
"""The start and stop of one column in one row group."""


class _Group(NamedTuple):
    chunks: list[Chunk]
    end: int
    """Where its description ends in the footer."""


class Footer:
    """Parses row groups as they are asked for. Threads may share it, and it takes no lock.

    A footer that is damaged, or whose chunks are out of order, raises `ValueError`, `IndexError`
    or `RecursionError`.
    """

    def __init__(self, data: bytes) -> None:
        self._data = data
        self.count, self._first = _list_header(data, _find(data, 0, _ROW_GROUPS))[1:]
        """How many row groups there are."""
        self._groups: dict[int, _Group] = {}

    def chunks(self, group: int) -> list[Chunk]:
        """In the order of the columns, which is also that in the file."""
        groups = self._groups
        while (known := len(groups)) <= group:
            before = groups[known - 1] if known else _Group([(0, 0)], self._first)
            parsed = _row_group(self._data, before.end)
            edges = [before.chunks[-1][1], *(edge for chunk in parsed.chunks for edge in chunk)]
            same_columns = not known or len(parsed.chunks) == len(before.chunks)
            if not (parsed.chunks and same_columns) or edges != sorted(edges):
                raise ValueError("the column chunks are not in order")
            groups.setdefault(known, parsed)
        return groups[group].chunks

    def group_at(self, offset: int, max_chunks: int) -> int | None:
        """The first row group that ends after `offset`.

        None if there is none, or if `max_chunks` more have been parsed without reaching it.
        """
        groups = self._groups
        while not groups or self.chunks(len(groups) - 1)[-1][1] <= offset:
            if (known := len(groups)) >= self.count or max_chunks <= 0:
                return None
            max_chunks -= len(self.chunks(known))
        return bisect_right(range(len(groups)), offset, key=lambda n: groups[n].chunks[-1][1])


def _row_group(data: bytes, at: int) -> _Group:
    chunks, field = list[Chunk](), 0
    while data[at]:
        field, kind, at = _field_header(data, at, field)
        if field != _COLUMNS:
            at = _skip(data, at, kind)
            continue
        _, count, at = _list_header(data, at)
        for _ in range(count):
            numbers: dict[int, int] = {}
            at = _chunk_numbers(data, at, numbers)
            start, dictionary = numbers.get(_DATA_PAGE, 0), numbers.get(_DICTIONARY_PAGE, 0)
            start = dictionary if 0 < dictionary < start else start
            chunks.append((start, start + numbers.get(_COMPRESSED_SIZE, -1)))
    return _Group(chunks, at + 1)


def _chunk_numbers(data: bytes, at: int, numbers: dict[int, int], inside: bool = False) -> int:
    """Collect the integers of a ColumnChunk's ColumnMetaData by field. Returns the struct's end."""
    field = 0
    while data[at]:
        field, kind, at = _field_header(data, at, field)
        if inside and kind == _I64:
            value, at = _varint(data, at)
            numbers[field] = _signed(value)
        elif not inside and field == _META_DATA:
            at = _chunk_numbers(data, at, numbers, inside=True)
        else:
            at = _skip(data, at, kind)
    return at + 1


def _find(data: bytes, at: int, wanted: int) -> int:
    """Where the value of a struct's field begins."""
    field = 0
    while data[at]:
        field, kind, at = _field_header(data, at, field)
        if field == wanted:
            return at
        at = _skip(data, at, kind)
    raise ValueError("the footer has no row groups")


def _field_header(data: bytes, at: int, previous: int) -> tuple[int, int, int]:
    """The field's number and kind, and where its value begins."""
    header = data[at]
    if header >> 4:
        return previous + (header >> 4), header & 15, at + 1
    number, at = _varint(data, at + 1)
    return _signed(number), header, at


def _list_header(data: bytes, at: int) -> tuple[int, int, int]:
    """The kind and count of the elements, and where they begin."""
    header = data[at]
    count, at = _varint(data, at + 1) if header >> 4 == 15 else (header >> 4, at + 1)
    if count > len(data):
        raise ValueError("a list is longer than the footer")
    return header & 15, count, at


def _skip(data: bytes, at: int, kind: int) -> int:
    """The end of a value."""
    if _I16 <= kind <= _I64:
        while data[at] > 127:
            at += 1
        return at + 1
    if kind == _BINARY:
        length, at = _varint(data, at)
        return at + length
    if kind == _STRUCT:
        while header := data[at]:
            at = _skip(data, at + 1 if header >> 4 else _varint(data, at + 1)[1], header & 15)
        return at + 1
    if kind in (_LIST, _SET):
        kind, count, at = _list_header(data, at)
        for _ in range(count):
            at = _skip(data, at, max(kind, _BYTE))  # Here, a boolean takes a byte.
        return at
    if kind in (_TRUE, _FALSE):  # The field's header holds the value.
        return at
    if kind in (_BYTE, _DOUBLE):
        return at + (1 if kind == _BYTE else 8)
    raise ValueError(f"Parquet has no values of kind {kind}")


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = shift = 0
    while (byte := data[at]) > 127:
        value |= (byte & 127) << shift
        at, shift = at + 1, shift + 7
        if shift > 63:
            raise ValueError("an integer is too long")
    return value | byte << shift, at + 1


def _signed(zigzag: int) -> int:
    return zigzag >> 1 ^ -(zigzag & 1)
