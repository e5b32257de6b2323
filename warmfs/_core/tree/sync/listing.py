"""Lists one side of a sync, afresh, and notes whatever it could not see."""

from warmfs._core.storage import Storage
from warmfs._core.tree.links import reason_to_skip
from warmfs._core.tree.namespace import bulk, implied
from warmfs._core.tree.paths import below, join
from warmfs._core.tree.sync.exclusions import Exclusions
from warmfs._core.tree.sync.plan import Tree
from warmfs.plugins import Capability, FileStat

_IN_FLIGHT = 32


class TreeLister:
    """Builds the `Tree` below `top`. Excluded directories are not entered."""

    def __init__(
        self,
        storage: Storage,
        top: str,
        exclusions: Exclusions,
        *,
        follow_links: bool = False,
        is_target: bool = False,
    ) -> None:
        """In a target, no link counts as a file, so that nothing is written through it."""
        self._storage, self._top, self._exclusions = storage, top, exclusions
        self._follow_links, self._is_target = follow_links, is_target
        self.tree = Tree(storage.names.real_directories, storage.has_buckets)

    def scan(self, directory: str = "") -> Tree:
        """Add what the directory of this name holds. An error in listing that one is raised."""
        names = self._storage.names
        path = join(self._top, directory) if directory else self._top
        if Capability.RECURSIVE_LIST in names.store.capabilities and path != self._storage.root:
            found = names.descend(path, fresh=True)
            self._add([implied(path), *found] if found else [])
            return self.tree
        level = self._add(self._children(path))
        while level:
            listings = bulk.map(self._children_if_any, level, _IN_FLIGHT)
            level = [path for children in listings for path in self._add(children)]
        return self.tree

    def add_folders(self) -> None:
        """Add the folders of a hierarchical bucket, which a listing of its files only implies."""
        self._add(list(self._storage.store.backend._list_folders(self._top)))

    def _children(self, path: str) -> list[FileStat]:
        return [s for s in self._storage.names.descend(path, 1, fresh=True) if s.path != path]

    def _children_if_any(self, path: str) -> list[FileStat]:
        try:
            return self._children(path)
        except OSError as error:  # One that has vanished counts too: it may have been renamed.
            self.tree.unlisted[below(self._top, path)] = error
            return []

    def _add(self, entries: list[FileStat]) -> list[str]:
        """Returns the paths of the directories to enter."""
        tree, inside, directories = self.tree, join(self._top, ""), []
        for stat in entries:
            if stat.path == self._top:
                continue
            if not stat.path.startswith(inside):
                raise OSError(f"the listing of {self._top!r} holds {stat.path!r}, from elsewhere")
            name = stat.path[len(inside) :]
            if self._exclusions.covers(name, stat.is_dir):
                tree.excluded.add(name)
            elif reason := reason_to_skip(self._storage, stat, self._follow_links):
                tree.others[name] = stat, reason
            elif stat.is_link and self._is_target:
                tree.others[name] = stat, "a link"
            elif stat.is_dir:
                tree.directories[name] = stat
                directories.append(stat.path)
            else:
                tree.files[name] = stat
        return directories
