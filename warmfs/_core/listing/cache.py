"""Cached listings. They are packed, and they also answer stats of the files that they name."""

from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from operator import attrgetter

from warmfs._core.listing.packing import PACKING_ERRORS, PackedStats
from warmfs.cache._expiring import Entry, ExpiringCache
from warmfs.plugins import FileStat, ListRequest

# Even an empty listing takes about as much memory as this many keys.
_MIN_WEIGHT = 4


def sort_stats(stats: list[FileStat]) -> list[FileStat]:
    """Sort in place by path, with a file before a directory of the same name."""
    stats.sort(key=attrgetter("is_dir"))  # Two passes need no tuple for each key.
    stats.sort(key=attrgetter("path"))
    return stats


def distinct(stats: list[FileStat]) -> list[FileStat]:
    """The entries, sorted. Of those that are listed more than once, only the last is kept."""
    later = islice(sort_stats(stats), 1, None)
    kept = [
        a for a, b in zip(stats, later, strict=False) if a.path != b.path or a.is_dir != b.is_dir
    ]
    kept += stats[-1:]
    return kept


def without_metadata(stats: list[FileStat]) -> list[FileStat]:
    """Only the names. A backend may send metadata even when it was asked for names alone."""
    no_details: dict[str, object] = {}
    return [
        FileStat(s.path, details=no_details, partial=True) if s.version and not s.is_dir else s
        for s in stats
    ]


class Listing:
    """A directory's entries, sorted by path, with a file before a directory of the same name."""

    __slots__ = ("_stats", "asked", "names_only", "paths")

    def __init__(self, stats: Sequence[FileStat], asked: float, names_only: bool = False) -> None:
        self.asked = asked
        """When the store was asked, by the wall clock."""
        self.names_only = names_only
        """Some entries have only `path` and `is_dir`. Such a listing is too long to be cached."""
        self.paths = [stat.path for stat in stats]
        self._stats = stats

    def __len__(self) -> int:
        return len(self.paths)

    @property
    def weight(self) -> int:
        return max(len(self.paths), _MIN_WEIGHT)

    def pack(self) -> None:
        with suppress(*PACKING_ERRORS):
            self._stats = PackedStats(self._stats, self.paths)

    def stats(self) -> list[FileStat]:
        return list(self._stats)

    def file(self, path: str) -> FileStat | None:
        index = bisect_left(self.paths, path)
        if index == len(self.paths) or self.paths[index] != path:
            return None
        stat = self._stats[index]
        return None if stat.is_dir else stat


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
