"""The paths whose file this process has seen replaced by someone else.

A file that has changed once, such as "latest" beside checkpoints, is likely to change again. So
opening it always asks the store. Like the other caches, this takes no lock: a race can
only make it miss a change.
"""

from collections import OrderedDict

from warmfs.plugins import FileStat

MAX_PATHS = 10_000
"""The most paths that are remembered as seen, and as changed. Their hashes take about 3 MB."""


class ChangedPaths:
    """Each `file` is a `Store.file_key`."""

    def __init__(self) -> None:
        self._versions: OrderedDict[int, int] = OrderedDict()
        self.changed: OrderedDict[int, int] = OrderedDict()

    def has(self, file: str) -> bool:
        try:
            self.changed.move_to_end(hash(file))
        except KeyError:
            return False
        return True

    def see(self, file: str, stat: FileStat) -> None:
        # A read of an empty file may be answered without its version.
        key, version = hash(file), hash(stat.version) if stat.size else 0
        if self._versions.pop(key, version) != version:
            self.changed[key] = 0
        self._versions[key] = version
        for recent in (self.changed, self._versions):
            try:
                if len(recent) > MAX_PATHS:
                    recent.popitem(last=False)
            except KeyError:  # Other threads have emptied it.
                pass

    def note_own_change(self, file: str) -> None:
        """The next version is this process's own, and says nothing of other writers."""
        self._versions.pop(hash(file), None)
