"""When a listing is the cheaper way to check cached files, and which page to ask for. No I/O."""

from bisect import bisect_left
from collections import deque
from collections.abc import Iterable
from operator import attrgetter
from typing import NamedTuple

from warmfs._core.tree.paths import common_prefix

# This many files must need a check within `max_age` before a first listing is made.
_MIN_FILES = 4
# Costs and credit are counted in single checks. A page is billed as about twelve, and needs a
# `stat` as well.
_LISTING_COST = 16
# A check that a listing has spared earns a credit of 1, and any other check earns this. So where
# listings spare none, as in a shuffled pass over many millions of files, one is made for every 64
# checks.
_SINGLE_CHECK_CREDIT = 0.25
_FIRST_CREDIT = 32 * _LISTING_COST
_MAX_CREDIT = 256 * _LISTING_COST
# A range that was listed this recently belongs to a running job. A new worker of that job renews
# it at once, without first waiting for `_MIN_FILES` checks.
_RECENT_SECONDS = 60.0
_MAX_RANGES = 4096

_after = attrgetter("after")


class KeyRange(NamedTuple):
    """The paths that one page covered: those after `after`, up to and including `last`."""

    after: str
    last: str
    folder: str
    """What was listed, at every depth."""
    asked: float
    """When, by the wall clock."""


Ranges = tuple[KeyRange, ...]
"""Sorted by `after`. They only say where to look: what a page says of a file is in the page."""


def find(ranges: Ranges, path: str) -> KeyRange | None:
    index = bisect_left(ranges, path, key=_after)
    return ranges[index - 1] if index and path <= ranges[index - 1].last else None


def merged(ranges: Iterable[KeyRange]) -> Ranges:
    """Sorted, without those that another covers, and without the oldest if there are too many."""
    newest = sorted(ranges, key=attrgetter("asked"))[-_MAX_RANGES:]
    kept: list[KeyRange] = []
    for each in sorted({each.after: each for each in newest}.values()):
        if not kept or each.last > kept[-1].last:
            kept.append(each)
    return tuple(kept)


class ListingPlanner:
    """Follows one process's checks in one bucket. Threads may race, at the cost of a request."""

    def __init__(self) -> None:
        self.ranges: Ranges = ()
        self.record = b""
        """The shared tier's record of ranges, as it was when last merged into `ranges`."""
        self.credit: float = _FIRST_CREDIT
        """Add 1 for each check that a listing has spared."""
        self.resume = 0.0
        """No listing is made before this time."""
        self._recent: deque[tuple[float, str]] = deque(maxlen=_MIN_FILES)

    def note_check(self, path: str, now: float) -> None:
        """A cached file needs a check, and no fresh page covers it."""
        self.credit += _SINGLE_CHECK_CREDIT
        if all(path != other for _, other in list(self._recent)):
            self._recent.append((now, path))

    def choose(self, path: str, now: float, max_age: float) -> tuple[str, str] | None:
        """The folder to list and the path to start after. None if a single check is better."""
        if now < self.resume:
            return None
        ranges, recent = self.ranges, list(self._recent)
        known = find(ranges, path)
        if known and now - known.asked < _RECENT_SECONDS:
            return known.folder, known.after
        if len(recent) < _MIN_FILES or now - recent[0][0] > max_age:
            return None
        if known:
            return known.folder, known.after
        # Files that are read in order share much of their names, so the page starts near them.
        # Shuffled ones share little, and their pages follow one another from the folder's start.
        names = [path[:-1], *(other for _, other in recent)]
        common = common_prefix(names)
        index = bisect_left(ranges, path, key=_after)
        return common.rpartition("/")[0], max(common, ranges[index - 1].last if index else "")

    def spend(self) -> bool:
        """Pay for one listing, if earlier ones have earned it."""
        if self.credit < _LISTING_COST:
            return False
        self.credit = min(self.credit, _MAX_CREDIT) - _LISTING_COST
        return True
