"""fsspec's ways to create directories and to delete."""

from typing import Any

from fsspec.utils import stringify_path

from warmfs._core.tree import changes
from warmfs._core.tree.delete import delete_file, delete_paths, refuse_root
from warmfs.front._fsspec.base import BaseFileSystem
from warmfs.front._fsspec.keywords import check_call_options
from warmfs.plugins import Capability


class Trees(BaseFileSystem):
    def mkdir(
        self, path: Any, create_parents: bool = True, marker: bool = False, **kwargs: Any
    ) -> None:
        """Create a directory, or on an object store a bucket.

        Directories in a bucket need no creating. `marker=True` stores an empty "name/" object, so
        that other processes see the empty directory too.
        """
        exist_ok = kwargs.pop("exist_ok", False)
        changes.mkdir(
            self._apply_options().visible,
            self._strip_protocol(path),
            parents=create_parents,
            exist_ok=exist_ok,
            marker=marker,
            options=kwargs,
        )

    def makedirs(self, path: Any, exist_ok: bool = False) -> None:
        """Create a directory and those above it.

        On an object store this sends nothing, and only this process sees the empty directory.
        """
        try:
            name = self._strip_protocol(path)
        except (TypeError, ValueError):
            if self._names.real_directories:
                raise
            name = ""  # There is nothing to create, so another store's URL does no harm.
        changes.makedirs(self._names, name, exist_ok)

    def rmdir(self, path: Any) -> None:
        """Remove an empty directory."""
        changes.rmdir(self._names, self._strip_protocol(path))

    def rm_file(self, path: Any, **kwargs: Any) -> None:
        """Remove one file. Its name is never read as a pattern."""
        check_call_options(kwargs)
        delete_file(self._storage, self._location(path, kwargs))

    def rm(
        self, path: Any, recursive: bool = False, maxdepth: int | None = None, **kwargs: Any
    ) -> None:
        """Remove a path, a pattern or a list of them. `DeleteError` says how many remain.

        A missing path is an error on its own, and is passed over in a longer list.
        """
        paths = list(path) if isinstance(path, list | tuple | set) else [path]
        self._store.require(Capability.WRITE, "deleting")
        check_call_options(kwargs)
        for given in paths:
            refuse_root(self._storage, stringify_path(given))
        locations = [self._location(given, kwargs) for given in paths]
        delete_paths(self._storage, locations, recursive, maxdepth)
