"""A dict for answers that can be found out again, which cannot grow without limit."""

from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")

MAX_ENTRIES = 1024


class Memo(dict[K, V]):
    """Empties itself when an assignment finds it full. Unlike an LRU cache, that needs no lock."""

    def __setitem__(self, key: K, value: V) -> None:
        if len(self) >= MAX_ENTRIES and key not in self:
            self.clear()
        super().__setitem__(key, value)
