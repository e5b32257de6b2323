"""The directories that this process has made in stores where making one stores nothing."""

from collections import OrderedDict
from contextlib import suppress

from warmfs._core.tree.paths import ancestors, join

MAX_DIRECTORIES = 4096
"""Programs ask about a directory soon after they make it. Later its files imply it."""


class MadeDirectories:
    """The directories that were made last, each with its ancestors. It takes no lock."""

    def __init__(self) -> None:
        self._made: OrderedDict[tuple[str, str], None] = OrderedDict()

    def add(self, endpoint: str, path: str) -> None:
        # Parents come last, so that they are never evicted before their children.
        for each in filter(None, [path, *reversed(ancestors(path))]):
            self._made[endpoint, each] = None
            with suppress(KeyError):  # Another thread has just removed it.
                self._made.move_to_end((endpoint, each))
        with suppress(KeyError):
            while len(self._made) > MAX_DIRECTORIES:
                self._made.popitem(last=False)

    def has(self, endpoint: str, path: str) -> bool:
        return (endpoint, path) in self._made

    def below(self, endpoint: str, path: str) -> list[str]:
        """Those at any depth below `path`."""
        if path not in ("", "/") and not self.has(endpoint, path):
            return []
        start = join(path, "")
        return [
            each for where, each in list(self._made) if where == endpoint and each.startswith(start)
        ]

    def remove_tree(self, endpoint: str, path: str) -> None:
        for each in (*self.below(endpoint, path), path):
            self._made.pop((endpoint, each), None)
