"""Stats in about a tenth of the memory, for listings. It works alike for every backend."""

import pickle
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import fields
from functools import lru_cache
from operator import attrgetter
from typing import Any, NamedTuple

from warmfs.plugins import Checksum, FileStat

# Neighbours' details differ little, so they are compressed together. One `info` unpacks this many.
_CHUNK_KEYS = 64

PACKING_ERRORS = (pickle.PicklingError, TypeError, AttributeError)
"""What packing raises if a backend has put more than plain data into `details`."""

_FIELDS = tuple(field.name for field in fields(FileStat))
_ROW_FIELDS = tuple(
    name for name in _FIELDS if name not in ("path", "is_dir", "checksum", "details")
)
_all_fields, _row_fields = attrgetter(*_FIELDS), attrgetter(*_ROW_FIELDS)
_set = object.__setattr__  # `FileStat` is frozen.


class _Chunk(NamedTuple):
    rows: bytes
    """A pickle of the stats' small fields."""
    details: bytes
    """A compressed pickle."""


def packed(stats: Sequence[FileStat]) -> list[FileStat]:
    """Equal stats that unpack their fields when those are read. May raise `PACKING_ERRORS`."""
    result = list(stats)
    loose = [index for index, stat in enumerate(stats) if type(stat) is not _LazyStat]
    for start in range(0, len(loose), _CHUNK_KEYS):
        indexes = loose[start : start + _CHUNK_KEYS]
        some = [stats[index] for index in indexes]
        rows = [(*_row_fields(s), *(s.checksum or ())) for s in some]
        details = [s.details if type(s.details) is dict else dict(s.details) for s in some]
        chunk = _Chunk(pickle.dumps(rows), zlib.compress(pickle.dumps(details), 1))
        for position, (index, stat) in enumerate(zip(indexes, some, strict=True)):
            result[index] = _lazy_stat(stat.path, stat.is_dir, chunk, position)
    return result


def packed_if_possible(stats: list[FileStat]) -> list[FileStat]:
    with suppress(*PACKING_ERRORS):
        return packed(stats)
    return stats


class PackedStats(Sequence[FileStat]):
    """As the result of `packed`, without an object for each stat."""

    __slots__ = ("_chunks", "_is_dir", "_paths", "_positions")

    def __init__(self, stats: Sequence[FileStat], paths: list[str]) -> None:
        """`paths` are those of the stats. The list is kept, and not copied."""
        lazy = packed(stats)
        self._paths = paths
        self._is_dir: list[bool] = list(map(attrgetter("is_dir"), lazy))
        self._chunks: list[_Chunk] = list(map(attrgetter("_chunk"), lazy))
        self._positions = bytes(map(attrgetter("_position"), lazy))

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, index: Any) -> Any:
        place = (self._chunks[index], self._positions[index])
        return _lazy_stat(self._paths[index], self._is_dir[index], *place)

    def __iter__(self) -> Iterator[FileStat]:
        return map(_lazy_stat, self._paths, self._is_dir, self._chunks, self._positions)


class _LazyStat(FileStat):
    """Unpacks a field when it is first read, since most callers of a listing want only names."""

    __slots__ = ("_chunk", "_position")
    _chunk: _Chunk
    _position: int

    def __getattr__(self, name: str) -> Any:
        if name not in _FIELDS:
            raise AttributeError(name)
        if name == "details":
            _set(self, name, _unpack_details(self._chunk.details)[self._position])
        else:
            values = _unpack_rows(self._chunk.rows)[self._position]
            for field, value in zip(_ROW_FIELDS, values, strict=False):
                _set(self, field, value)
            checksum = values[len(_ROW_FIELDS) :]
            _set(self, "checksum", Checksum(*checksum) if checksum else None)
        return getattr(self, name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FileStat) and _all_fields(self) == _all_fields(other)

    def __reduce__(self) -> tuple[Any, ...]:
        return FileStat, _all_fields(self)


def _lazy_stat(path: str, is_dir: bool, chunk: _Chunk, position: int) -> FileStat:
    stat = object.__new__(_LazyStat)
    _set(stat, "path", path)
    _set(stat, "is_dir", is_dir)
    _set(stat, "_chunk", chunk)
    _set(stat, "_position", position)
    return stat


@lru_cache(maxsize=64)  # Enough for a shuffled pass over a few thousand files.
def _unpack_rows(rows: bytes) -> list[tuple[Any, ...]]:
    unpacked: list[tuple[Any, ...]] = pickle.loads(rows)
    return unpacked


@lru_cache(maxsize=4)  # Keys are mostly asked about in order.
def _unpack_details(details: bytes) -> list[dict[str, Any]]:
    unpacked: list[dict[str, Any]] = pickle.loads(zlib.decompress(details))
    return unpacked
