"""Stats in about a tenth of the memory, for listings. It works alike for every backend."""

import pickle
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import fields
from functools import lru_cache
from itertools import chain, cycle, repeat
from operator import attrgetter
from typing import Any

from warmfs.plugins import Checksum, FileStat

# Neighbours' details differ little, so they are compressed together. One `info` unpacks this many.
_CHUNK_KEYS = 64

_FIELDS = tuple(field.name for field in fields(FileStat))
_ROW_FIELDS = tuple(
    name for name in _FIELDS if name not in ("path", "is_dir", "checksum", "details")
)
_all_fields, _row_fields = attrgetter(*_FIELDS), attrgetter(*_ROW_FIELDS)
_set = object.__setattr__  # `FileStat` is frozen.


class PackedStats(Sequence[FileStat]):
    """Holds each stat's small fields as a pickle, its row, and its details in a compressed chunk.

    Raises what `pickle` does if a backend has put more than data into `details`.
    """

    __slots__ = ("_chunks", "_is_dir", "_paths", "_rows")

    def __init__(self, stats: Sequence[FileStat], paths: list[str]) -> None:
        """`paths` are those of the stats. The list is kept, and not copied."""
        details = [s.details if type(s.details) is dict else dict(s.details) for s in stats]
        self._paths = paths
        self._is_dir = [stat.is_dir for stat in stats]
        self._rows = [pickle.dumps((*_row_fields(s), *(s.checksum or ()))) for s in stats]
        self._chunks = [
            zlib.compress(pickle.dumps(details[start : start + _CHUNK_KEYS]), 1)
            for start in range(0, len(details), _CHUNK_KEYS)
        ]

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, index: Any) -> Any:
        packed = (self._rows[index], self._chunks[index // _CHUNK_KEYS], index % _CHUNK_KEYS)
        return _lazy_stat(self._paths[index], self._is_dir[index], packed)

    def __iter__(self) -> Iterator[FileStat]:
        chunks = chain.from_iterable(repeat(chunk, _CHUNK_KEYS) for chunk in self._chunks)
        packed = zip(self._rows, chunks, cycle(range(_CHUNK_KEYS)), strict=False)
        return map(_lazy_stat, self._paths, self._is_dir, packed)


class _LazyStat(FileStat):
    """Unpacks a field when it is first read, since most callers of a listing want only names."""

    __slots__ = ("_packed",)
    _packed: tuple[bytes, bytes, int]
    """The row, the chunk, and the position in that chunk."""

    def __getattr__(self, name: str) -> Any:
        if name not in _FIELDS:
            raise AttributeError(name)
        row, chunk, position = self._packed
        if name == "details":
            _set(self, name, _unpack_chunk(chunk)[position])
        else:
            values = pickle.loads(row)
            for field, value in zip(_ROW_FIELDS, values, strict=False):
                _set(self, field, value)
            checksum = values[len(_ROW_FIELDS) :]
            _set(self, "checksum", Checksum(*checksum) if checksum else None)
        return getattr(self, name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FileStat) and _all_fields(self) == _all_fields(other)

    def __reduce__(self) -> tuple[Any, ...]:
        return FileStat, _all_fields(self)


def _lazy_stat(path: str, is_dir: bool, packed: tuple[bytes, bytes, int]) -> FileStat:
    stat = object.__new__(_LazyStat)
    _set(stat, "path", path)
    _set(stat, "is_dir", is_dir)
    _set(stat, "_packed", packed)
    return stat


@lru_cache(maxsize=4)  # Keys are mostly asked about in order.
def _unpack_chunk(chunk: bytes) -> list[dict[str, Any]]:
    details: list[dict[str, Any]] = pickle.loads(zlib.decompress(chunk))
    return details
