"""How a long listing is divided into ranges of names that can be listed at once. No I/O.

Nothing is known of the names ahead, so the boundaries are guesses, made from the positions at which
the names so far have differed. A bad guess costs one request, and never an entry: the ranges
always cover every name once.
"""

from dataclasses import dataclass
from string import ascii_lowercase, ascii_uppercase, digits

from warmfs._core.tree.paths import common_prefix, object_key
from warmfs.plugins import FileStat

MAX_RANGES = 16
# A shorter listing would end before dividing it had saved any time.
MIN_ENTRIES = 3000
# Each boundary adds a request. Eight are allowed from the start, and one more for every four pages.
_FIRST_BOUNDARIES, _PAGES_PER_BOUNDARY = 8, 4


@dataclass(eq=False, slots=True)
class NameRange:
    """The names after `after`, up to and including `until`. An empty string sets no bound."""

    after: str = ""
    until: str = ""
    done: bool = False

    def holds(self, key: str) -> bool:
        return self.after < key and (not self.until or key <= self.until)


class Partition:
    """The ranges of one listing, in order. Every name in the listing begins with `start`."""

    def __init__(self, start: str) -> None:
        self.ranges = [NameRange()]
        self._base = len(start)
        self._first = ""
        self._pages = self._entries = self._boundaries = 0
        self._levels: set[int] = set()
        """The positions at which names are known to differ."""
        self._alphabet: set[str] = set()
        self._is_ordered = True
        self._honours_start: bool | None = None
        """Emulators may ignore where a listing should start, so the first split is a trial."""

    def accept(self, current: NameRange, entries: list[FileStat], is_last: bool) -> list[FileStat]:
        """Take the next page of a range, and return the entries that belong to it.

        The range then starts after this page. It may end, or be divided into further ranges.
        """
        keys = sorted(map(object_key, entries))
        current.done, is_whole = is_last, len(self.ranges) == 1
        is_behind = bool(keys) and keys[0] < current.after
        if is_whole:
            self._is_ordered &= not is_behind
        else:
            if current is not self.ranges[0] and self._honours_start is not False:
                self._honours_start = not is_behind
            after, until = current.after, current.until
            if until and keys and keys[-1] > until:
                files = (stat.path for stat in entries if not stat.is_dir)
                current.done |= max(files, default=keys[0]) > until
            if keys and (keys[0] <= after or (until and keys[-1] > until)):
                entries = [stat for stat in entries if current.holds(object_key(stat))]
                keys = sorted(map(object_key, entries))
        if keys:
            current.after = keys[-1]
            self._pages, self._entries = self._pages + 1, self._entries + len(keys)
            if not current.done and self._is_ordered:
                self._divide(current, keys)
        return entries

    def _divide(self, current: NameRange, keys: list[str]) -> None:
        first, last = keys[0], keys[-1]
        self._first = self._first or first
        level = len(common_prefix([first, last]))
        self._levels.update((level, len(common_prefix([self._first, last]))))
        self._alphabet.update(*(key[level : level + 2] for key in keys[:: len(keys) // 64 + 1]))
        most = min(
            MAX_RANGES - sum(not each.done for each in self.ranges),
            _FIRST_BOUNDARIES + self._pages // _PAGES_PER_BOUNDARY - self._boundaries,
        )
        if not self._honours_start:
            most = min(most, len(self.ranges) == 1)
        if most <= 0 or self._entries < MIN_ENTRIES:
            return
        if boundaries := self._guess(last, current.until, level, most):
            ends = [*boundaries[1:], current.until]
            index = self.ranges.index(current) + 1
            self.ranges[index:index] = map(NameRange, boundaries, ends)
            current.until = boundaries[0]
            self._boundaries += len(boundaries)

    def _guess(self, last: str, until: str, page_level: int, most: int) -> list[str]:
        """Up to `most` names between `last` and `until`, spread as widely as the names seem to be.

        The names of the page that ended with `last` differed from the position `page_level` on.
        """

        def after_last(level: int) -> list[str]:
            if not self._base <= level < min(page_level, len(last)):
                return []
            known = self._alphabet
            kinds = (digits, ascii_lowercase, ascii_uppercase)
            if last[level] not in known:
                known = set(next((kind for kind in kinds if last[level] in kind), ""))
            names = (last[:level] + each for each in sorted(known) if each.isalnum())
            return [name for name in names if last < name and not "" < until <= name]

        # One range finds out whether any names differ at an earlier position than those so far.
        beyond = [] if until else after_last(min(self._levels) - 1)[:1]
        for level in sorted(self._levels):
            # At the position just before the page's own, one character may cover only a single
            # page. So only every fourth becomes a boundary.
            names = after_last(level)[3::4] if level == page_level - 1 else after_last(level)
            if names and (count := min(most - len(beyond), len(names))):
                step = (len(names) + 1) / (count + 1)
                return [names[int(step * (n + 1)) - 1] for n in range(count)] + beyond
        return beyond
