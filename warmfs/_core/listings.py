"""Cached listings. They are packed, and they also answer stats of the files that they name."""

import pickle
import zlib
from array import array
from bisect import bisect_left
from collections.abc import ItemsView, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any

from warmfs.cache._expiring import Entry, ExpiringCache
from warmfs.plugins import Checksum, FileStat, ListRequest

# Neighbours' details differ little, so they are compressed together. One `info` unpacks this many.
_CHUNK_KEYS = 64
# The objects behind a listing weigh about as much as this many keys.
_MIN_WEIGHT = 4


class Listing:
    """A directory's entries, sorted by path, with a file before a directory of the same name."""

    __slots__ = ("_stats", "asked", "paths")

    def __init__(self, stats: Sequence[FileStat], asked: float) -> None:
        self.asked = asked
        """When the store was asked, by the wall clock."""
        self.paths = [stat.path for stat in stats]
        self._stats = stats

    def __len__(self) -> int:
        return len(self.paths)

    @property
    def weight(self) -> int:
        return max(len(self.paths), _MIN_WEIGHT)

    def pack(self) -> None:
        """Trade the `FileStat`s, which take about 3 kB each on GCS, for a tenth of that."""
        try:
            self._stats = _PackedStats(self.paths, self._stats)
        except (pickle.PicklingError, TypeError, AttributeError):
            return  # A backend has put more than data into `details`.

    def stats(self) -> list[FileStat]:
        return list(self._stats)

    def file(self, path: str) -> FileStat | None:
        index = bisect_left(self.paths, path)
        if index == len(self.paths) or self.paths[index] != path:
            return None
        stat = self._stats[index]
        return None if stat.is_dir else stat


class _PackedStats(Sequence[FileStat]):
    """Each stat's fixed fields as a small pickle, and its details in a compressed chunk."""

    __slots__ = ("_chunks", "_offsets", "_paths", "_rows")

    def __init__(self, paths: list[str], stats: Sequence[FileStat]) -> None:
        rows = [
            pickle.dumps(
                (s.size, s.version, s.mtime_ns, s.is_dir, s.is_link, s.partial, *(s.checksum or ()))
            )
            for s in stats
        ]
        details = [s.details if type(s.details) is dict else dict(s.details) for s in stats]
        self._paths = paths
        self._rows = b"".join(rows)
        self._offsets = array("Q", accumulate(map(len, rows), initial=0))
        self._chunks = [
            zlib.compress(pickle.dumps(details[start : start + _CHUNK_KEYS]), 1)
            for start in range(0, len(details), _CHUNK_KEYS)
        ]

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, index: Any) -> Any:
        return self._unpack(index, self._offsets[index], self._offsets[index + 1])

    def __iter__(self) -> Iterator[FileStat]:
        for index, (start, stop) in enumerate(pairwise(self._offsets)):
            yield self._unpack(index, start, stop)

    def _unpack(self, index: int, start: int, stop: int) -> FileStat:
        size, version, mtime_ns, is_dir, is_link, partial, *crc = pickle.loads(
            self._rows[start:stop]
        )
        details = _PackedDetails(self._chunks[index // _CHUNK_KEYS], index % _CHUNK_KEYS)
        checksum = Checksum(*crc) if crc else None
        path = self._paths[index]
        return FileStat(path, size, version, mtime_ns, is_dir, is_link, checksum, details, partial)


@lru_cache(maxsize=4)  # Keys are mostly asked about in order.
def _unpack_chunk(chunk: bytes) -> list[dict[str, Any]]:
    details: list[dict[str, Any]] = pickle.loads(zlib.decompress(chunk))
    return details


class _PackedDetails(Mapping[str, Any]):
    """One key's details, unpacked when they are first read. It pickles as a dictionary."""

    __slots__ = ("_chunk", "_index", "_unpacked")

    def __init__(self, chunk: bytes, index: int) -> None:
        self._chunk, self._index = chunk, index
        self._unpacked: dict[str, Any] | None = None

    def _dict(self) -> dict[str, Any]:
        if self._unpacked is None:
            self._unpacked = _unpack_chunk(self._chunk)[self._index]
        return self._unpacked

    def __getitem__(self, name: str) -> Any:
        return self._dict()[name]

    def __contains__(self, name: object) -> bool:
        return name in self._dict()

    def __iter__(self) -> Iterator[str]:
        return iter(self._dict())

    def __len__(self) -> int:
        return len(self._dict())

    def items(self) -> ItemsView[str, Any]:
        return self._dict().items()

    def __repr__(self) -> str:
        return repr(self._dict())

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self._dict(),)


class ListingCache(ExpiringCache[Listing]):
    """Holds listings with up to `max_keys` keys in all. A `scope` is an endpoint and identity."""

    def __init__(self, max_keys: float) -> None:
        super().__init__(max_weight=max_keys)
        # Whether recursive, and the length of the prefix, for each kind of listing that was made.
        # From these, `find_file` works out the keys of all listings that could name a path.
        self._kinds: set[tuple[bool, int]] = set()

    def key_for(self, scope: str, request: ListRequest) -> tuple[str, str, str, bool]:
        self._kinds.add((request.recursive, len(request.prefix)))
        return scope, request.path, request.prefix, request.recursive

    def find_file(
        self, scope: str, path: str, root: str, max_age: float, since: int
    ) -> tuple[Entry[Listing], FileStat] | None:
        """The latest listing that names the file and is fresh enough, and what it says."""
        entries, found = self._entries, None
        if not entries:
            return None
        kinds, directory, is_parent = list(self._kinds), path, True
        while directory != root:
            above, _, _ = directory.rpartition("/")
            directory = above or root
            start = len(above) + 1 if above else len(root)
            for recursive, length in kinds:
                key = (scope, directory, path[start : start + length], recursive)
                if (recursive or is_parent) and key in entries:
                    entry = self.get(key, max_age, since)
                    if entry is not None and (stat := entry.value.file(path)):
                        found, since = (entry, stat), entry.generation
            is_parent = False
        return found
