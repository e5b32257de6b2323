"""The names that a program sees: those in the store, and the directories that it has made.

`makedirs` stores nothing in an object store, yet programs go on to check that their directory is
there. Copies and moves use the plain `Namespace`, since whether a target is a directory decides
where files land, and that must not differ from gcsfs and s3fs.
"""

from warmfs._core.listing.cache import sort_stats
from warmfs._core.runtime import runtime
from warmfs._core.tree.namespace import Namespace
from warmfs._core.tree.paths import below
from warmfs.plugins import FileStat


class VisibleNamespace(Namespace):
    """The store is asked first, so that a file is never taken for a directory."""

    def remember(self, path: str) -> None:
        """Note that a directory was made, with those above it."""
        runtime.made_directories.add(self.store.endpoint, path)

    def forget(self, path: str) -> None:
        """Note that `path` is gone, with all below it."""
        runtime.made_directories.remove_tree(self.store.endpoint, path)

    def was_made(self, path: str) -> bool:
        """Whether this process made the directory. Never for a bucket, which `makedirs` skips."""
        is_bucket = self.store.has_buckets and "/" not in path
        return not is_bucket and runtime.made_directories.has(self.store.endpoint, path)

    def info(
        self, path: str, revision: str | None = None, complete: bool = False, slash: bool = False
    ) -> FileStat:
        try:
            return super().info(path, revision, complete, slash)
        except FileNotFoundError:
            if revision or not self.was_made(path):
                raise
        return self._implied(path)

    def _list(self, path: str, prefix: str, recursive: bool, fresh: bool) -> list[FileStat]:
        entries = super()._list(path, prefix, recursive, fresh)
        made = {
            each
            for each in runtime.made_directories.below(self.store.endpoint, path)
            if below(path, each).startswith(prefix)
            and (recursive or "/" not in below(path, each))
            and self.was_made(each)
        }
        if not made:
            return entries
        made -= {stat.path for stat in entries}
        return sort_stats([*entries, *map(self._implied, made)])
