"""When this process last invalidated each path.

A write does not search the caches for what it outdates. It stamps the path here, and a lookup
passes over entries that are older than the stamp. So a write costs the same however many
credentials have cached the path, takes no lock, and also covers answers that are still in flight.
"""

import time
from collections.abc import Hashable, Iterable

from warmfs.cache._expiring import generations

Stamp = tuple[int, float]
"""A generation, for this process's entries, and a wall-clock time, for other processes' records."""

MAX_STAMPS = 20_000
"""About 7 MB. Beyond this, one stamp for everything takes the place of them all."""

_NEVER: Stamp = (0, 0.0)
_EVERYTHING = "everything"
_PATH, _BELOW, _WRITE_IN = "path", "below", "write in"


class Invalidations:
    def __init__(self) -> None:
        self._stamps: dict[Hashable, Stamp] = {_EVERYTHING: _NEVER}

    def mark(self, endpoint: str, path: str, root: str, written: bool) -> None:
        """Outdate a path, and the listings of the directories above it."""
        keys = [(endpoint, _PATH, path)]
        if written:
            keys.append((endpoint, _WRITE_IN, path.rpartition("/")[0]))
        while path != root:
            path = path.rpartition("/")[0] or root
            keys.append((endpoint, _BELOW, path))
        self._stamp(keys)
        if len(self._stamps) > MAX_STAMPS:
            self.mark_all()

    def mark_all(self) -> None:
        self._stamps = {}  # If this call goes no further, the next reader adds the stamp.
        self._stamp([_EVERYTHING])

    def of_file(self, endpoint: str, path: str, siblings: bool) -> Stamp:
        """The last invalidation of a stat. With `siblings`, a write beside the file counts too."""
        stamps = self._stamps
        latest = stamps.get(_EVERYTHING) or self._stamp_everything(stamps)
        if len(stamps) > 1:
            latest = max(latest, stamps.get((endpoint, _PATH, path), _NEVER))
            if siblings:
                directory = path.rpartition("/")[0]
                latest = max(latest, stamps.get((endpoint, _WRITE_IN, directory), _NEVER))
        return latest

    def of_directory(self, endpoint: str, path: str) -> Stamp:
        """The last invalidation of a directory or of anything below it."""
        below = self._stamps.get((endpoint, _BELOW, path), _NEVER)
        return max(below, self.of_file(endpoint, path, False))

    def _stamp(self, keys: Iterable[Hashable]) -> None:
        # One call draws the stamps and stores them, with no bytecode in between. Otherwise a
        # thread could store its stamp over a later one.
        stamps = zip(generations, iter(time.time, None), strict=False)
        self._stamps.update(zip(keys, stamps, strict=False))

    @staticmethod
    def _stamp_everything(stamps: dict[Hashable, Stamp]) -> Stamp:
        return stamps.setdefault(_EVERYTHING, (next(generations), time.time()))
