"""How a long listing is divided into ranges of names that can be listed at once. No I/O.

Nothing is known of the names ahead, so the boundaries are guesses, made from the positions at which
the names so far have differed. A bad guess costs one request, and never an entry: the ranges
always cover every name once.
"""

from dataclasses import dataclass
from os.path import commonprefix
from string import ascii_lowercase, ascii_uppercase, digits

from warmfs.plugins import FileStat

MAX_PARTS = 16
# A shorter listing would end before the guesses had paid.
MIN_ENTRIES = 3000
# Each boundary adds a request. So many are allowed at once, and one more for every few pages.
_FIRST_BOUNDARIES, _PAGES_PER_BOUNDARY = 8, 4


def key_of(stat: FileStat) -> str:
    """What the store sorts by."""
    return stat.path + "/" if stat.is_dir else stat.path


def _shared_length(first: str, second: str) -> int:
    return len(commonprefix([first, second]))  # noqa: RUF071 (characters are meant, not whole names)


@dataclass(eq=False, slots=True)
class Part:
    """The names after `after`, up to and including `until`. An empty one sets no bound."""

    after: str = ""
    until: str = ""
    done: bool = False


class Partition:
    """The parts of one listing, in the order of their names. All of those start with `start`."""

    def __init__(self, start: str) -> None:
        self.parts = [Part()]
        self._base = len(start)
        self._first = ""
        self._pages = self._entries = self._boundaries = 0
        self._levels: set[int] = set()
        """The positions at which names are known to differ."""
        self._alphabet: set[str] = set()
        self._is_ordered = True
        self._honours_start: bool | None = None
        """Emulators may ignore where a listing should start, so the first split is a trial."""

    def accept(self, part: Part, entries: list[FileStat], is_last: bool) -> list[FileStat]:
        """Take the next page of a part, and return the entries that belong to it.

        The part moves on. It may end, or give the later of its names to new parts.
        """
        keys = sorted(map(key_of, entries))
        part.done, is_whole = is_last, len(self.parts) == 1
        is_behind = bool(keys) and keys[0] < part.after
        if is_whole:
            self._is_ordered &= not is_behind
        else:
            if part is not self.parts[0] and self._honours_start is not False:
                self._honours_start = not is_behind
            after, until = part.after, part.until
            if until and keys and keys[-1] > until:
                files = (stat.path for stat in entries if not stat.is_dir)
                part.done |= max(files, default=keys[0]) > until
            if keys and (keys[0] <= after or (until and keys[-1] > until)):
                entries = [s for s in entries if after < key_of(s) and not "" < until < key_of(s)]
                keys = sorted(map(key_of, entries))
        if keys:
            part.after = keys[-1]
            self._pages, self._entries = self._pages + 1, self._entries + len(keys)
            if not part.done and self._is_ordered:
                self._divide(part, keys)
        return entries

    def _divide(self, part: Part, keys: list[str]) -> None:
        first, last = keys[0], keys[-1]
        self._first = self._first or first
        level = _shared_length(first, last)
        self._levels.update((level, _shared_length(self._first, last)))
        self._alphabet.update(*(key[level : level + 2] for key in keys[:: len(keys) // 64 + 1]))
        most = min(
            MAX_PARTS - sum(not each.done for each in self.parts),
            _FIRST_BOUNDARIES + self._pages // _PAGES_PER_BOUNDARY - self._boundaries,
        )
        if not self._honours_start:
            most = min(most, len(self.parts) == 1)
        if most <= 0 or self._entries < MIN_ENTRIES:
            return
        if boundaries := self._guess(last, part.until, level, most):
            ends = [*boundaries[1:], part.until]
            index = self.parts.index(part) + 1
            self.parts[index:index] = map(Part, boundaries, ends)
            part.until = boundaries[0]
            self._boundaries += len(boundaries)

    def _guess(self, last: str, until: str, page_level: int, most: int) -> list[str]:
        """Up to `most` names between `last` and `until`, as far apart as is likely to pay.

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

        # One part finds out whether there are names that differ even earlier than those so far.
        beyond = [] if until else after_last(min(self._levels) - 1)[:1]
        for level in sorted(self._levels):
            # Just before the page's own level, a character may stand for a single page.
            names = after_last(level)[3::4] if level == page_level - 1 else after_last(level)
            if names and (count := min(most - len(beyond), len(names))):
                step = (len(names) + 1) / (count + 1)
                return [names[int(step * (n + 1)) - 1] for n in range(count)] + beyond
        return beyond
