"""Listings of kept versions, which are never cached."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass

from warmfs._core.tree.namespace import Namespace
from warmfs._core.tree.paths import ancestors, below, compile_glob, join, literal_prefix, parent
from warmfs.errors import UnsupportedError
from warmfs.plugins import FileStat


@dataclass(frozen=True)
class KeptVersions:
    """Answers as a `Namespace` does, with an entry for each version, under that version's name."""

    names: Namespace
    list_versions: Callable[[str, bool], Iterable[FileStat]]
    """The backend's method."""
    rename: Callable[[FileStat], FileStat]
    """Gives the stat of a version the path that names that version."""

    def ls(self, path: str, prefix: str = "") -> list[FileStat]:
        """A directory's children, or the versions of a file."""
        if not path:
            return self.names.ls(path, prefix)
        found = self._list(path, prefix, recursive=False)
        if not found:
            self.names.info(path)  # Raises, unless it is an empty directory.
        children = [stat for stat in found if stat.path != path]
        return self._named(children or [stat for stat in found if not stat.is_dir])

    def find(self, path: str, maxdepth: int | None = None, prefix: str = "") -> list[FileStat]:
        return self._named(self._tree(path, maxdepth, prefix))

    def glob(self, pattern: str, maxdepth: int | None) -> list[FileStat]:
        """The pattern may match a file's name, or the name of one of its versions."""
        root = parent(literal_prefix(pattern))
        rest = below(root, pattern)
        depth: int | None = rest.count("/") + 1
        if "**" in rest:
            depth = maxdepth and rest[: rest.index("**")].count("/") + maxdepth
        regex = compile_glob(pattern)
        found = self._tree(root, depth, "")
        return [
            named
            for stat, named in zip(found, map(self._rename, found), strict=True)
            if regex.fullmatch(stat.path) or regex.fullmatch(named.path)
        ]

    def latest(self, path: str, entries: list[FileStat], recursive: bool) -> list[FileStat]:
        """The entries of an ordinary listing of `path`, each with the details of its revision."""
        current = {}
        # Listing versions needs a permission of its own, and some stores cannot do it.
        with suppress(PermissionError, UnsupportedError):
            if path and not all(stat.is_dir for stat in entries):
                found = self._list(path, "", recursive)
                current = {stat.path: stat for stat in found if stat.details.get("IsLatest")}
        return [stat if stat.is_dir else current.get(stat.path, stat) for stat in entries]

    def _list(self, path: str, prefix: str, recursive: bool) -> list[FileStat]:
        start = join(path, prefix)
        found = self.names.store.waiting(lambda: list(self.list_versions(path, recursive)))
        return [stat for stat in found if not prefix or stat.path.startswith(start)]

    def _tree(self, path: str, maxdepth: int | None, prefix: str) -> list[FileStat]:
        try:
            found = self._list(path, prefix, recursive=maxdepth != 1)
        except FileNotFoundError:  # No such bucket.
            return []
        implied = {above for stat in found for above in ancestors(stat.path)}
        details = self.names.store.backend._directory_details
        found += [
            FileStat(name, is_dir=True, details=details(name))
            for name in implied
            if len(name) >= len(path)
        ]
        return [s for s in found if maxdepth is None or below(path, s.path).count("/") < maxdepth]

    def _rename(self, stat: FileStat) -> FileStat:
        return stat if stat.is_dir else self.rename(stat)

    def _named(self, entries: list[FileStat]) -> list[FileStat]:
        """Sorted by name. A marker has versions too, and counts once."""
        named = {(stat.path, stat.is_dir): stat for stat in map(self._rename, entries)}
        return [named[key] for key in sorted(named)]
