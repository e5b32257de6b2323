"""fsspec's ways to create directories, and to copy, move and remove."""

import logging
import threading
from collections.abc import Mapping
from contextlib import suppress
from errno import EEXIST, EISDIR
from typing import Any

from fsspec.callbacks import DEFAULT_CALLBACK, Callback
from fsspec.utils import isfilelike, stringify_path

from warmfs._core.tree import changes
from warmfs._core.tree.namespace import bulk
from warmfs._core.tree.transfer import Transfer, stream
from warmfs._core.write.unwinding import fsspec_is_unwinding
from warmfs.errors import os_error
from warmfs.front._base import REVISION_OPTIONS, check_call_options, has_slash
from warmfs.front._peers import PeerMethods
from warmfs.plugins import Capability, FileStat

_log = logging.getLogger("warmfs.write")

_IN_FLIGHT = 32


class SyncFileSystem(PeerMethods):
    def mkdir(
        self, path: Any, create_parents: bool = True, marker: bool = False, **kwargs: Any
    ) -> None:
        """On an object store this creates a bucket. Directories there need no creating, but
        `marker` stores an empty "name/" object, which makes one exist while it is empty."""
        name, store, names = self._strip_protocol(path), self._store, self._names
        store.require(Capability.WRITE, "creating directories")
        exist_ok = kwargs.pop("exist_ok", False)
        if names.real_directories:
            if create_parents and (parent := name.rpartition("/")[0]):
                changes.make_directories(names, parent, exist_ok=True, as_parent=True)
        elif not name:
            raise os_error(EEXIST, name)
        elif marker or ("/" not in name and Capability.MARKERS in store.capabilities):
            store.require(Capability.MARKERS, "an empty directory")
            kwargs.pop("mode", None)
            # pyarrow "creates" the bucket that it writes to, where it may have no right to.
            if create_parents and "/" not in name and self.isdir(name):
                return
        else:
            return
        try:
            changes.make_directory(store, name, kwargs)
        except FileExistsError:
            if not (exist_ok and names.find_info(name, slash=True)):
                raise

    def makedirs(self, path: Any, exist_ok: bool = False) -> None:
        """On an object store this does nothing, and costs nothing."""
        self._store.require(Capability.WRITE, "creating directories")
        if self._names.real_directories:
            changes.make_directories(self._names, self._strip_protocol(path), exist_ok)

    def rmdir(self, path: Any) -> None:
        changes.remove_directory(self._names, self._strip_protocol(path))

    def rm_file(self, path: Any, **kwargs: Any) -> None:
        check_call_options(kwargs)
        if has_slash(path):
            self._stat(path)
            raise os_error(EISDIR, str(path))
        changes.remove_file(self._names, *self._locate(path, kwargs))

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
            if not stringify_path(given) or self._strip_protocol(given) == self._store.backend.root:
                raise ValueError(f"refusing to remove {given!r}: name what is to go")
        alone = len(paths) == 1
        refused: changes.Failures = []
        unlisted: changes.Failures = []

        def expand(given: Any) -> list[FileStat]:
            name, revision = self._locate(given, kwargs)
            try:
                if revision is None and (recursive or self._is_pattern(name)):
                    return self._doomed(given, recursive, maxdepth, unlisted)
                if not (alone or revision or has_slash(given)):
                    return [FileStat(name)]  # Batches need no look at each name.
                self.rm_file(given, **kwargs)
            except OSError as error:
                if alone:
                    raise
                if not isinstance(error, FileNotFoundError):
                    (unlisted if recursive else refused).append((name, error))
            return []

        parts = map(expand, paths) if alone else bulk.map(expand, paths, _IN_FLIGHT)
        entries = [stat for part in parts for stat in part]
        changes.remove_all(self._names, entries, refused, unlisted)
        if recursive and maxdepth is None and self._is_s3:
            changes.remove_uncovered(self._names, entries)

    def cp_file(
        self, path1: Any, path2: Any, callback: Callback = DEFAULT_CALLBACK, **kwargs: Any
    ) -> None:
        self._transfer_to(path2, kwargs, callback).copy_path(path1, path2)

    def copy(
        self,
        path1: Any,
        path2: Any,
        recursive: bool = False,
        maxdepth: int | None = None,
        on_error: str | None = None,
        callback: Callback = DEFAULT_CALLBACK,
        **kwargs: Any,
    ) -> None:
        """Copy in parallel, inside the store where it can.

        `path2` may be another store's URL, whose storage options are `target_options`.
        `on_error="ignore"` passes over sources that are missing.
        """
        transfer = self._transfer_to(path2, kwargs, callback)
        transfer.copy(path1, path2, recursive, maxdepth, ignore_missing=on_error == "ignore")

    def mv(
        self,
        path1: Any,
        path2: Any,
        recursive: bool = False,
        maxdepth: int | None = None,
        callback: Callback = DEFAULT_CALLBACK,
        **kwargs: Any,
    ) -> None:
        """Rename, or else copy everything and only then remove the sources."""
        self._transfer_to(path2, kwargs, callback).move(path1, path2, recursive, maxdepth)

    def mv_file(self, path1: Any, path2: Any, **kwargs: Any) -> None:
        self.mv([path1], [path2], **kwargs)

    def get_file(
        self,
        rpath: Any,
        lpath: Any = None,
        callback: Callback = DEFAULT_CALLBACK,
        outfile: Any = None,
        **kwargs: Any,
    ) -> None:
        outfile = lpath if outfile is None and isfilelike(lpath) else outfile
        if outfile is not None:
            with self.open(rpath, "rb", **kwargs) as reader:
                stream(reader, outfile.write, callback or DEFAULT_CALLBACK, threading.Event())
        else:
            self._download(kwargs, callback).copy_path(rpath, lpath)

    def get(
        self,
        rpath: Any,
        lpath: Any,
        recursive: bool = False,
        callback: Callback = DEFAULT_CALLBACK,
        maxdepth: int | None = None,
        **kwargs: Any,
    ) -> None:
        """Download in parallel. Each local file appears whole or not at all."""
        self._download(kwargs, callback).copy(rpath, lpath, recursive, maxdepth)

    def put_file(
        self, lpath: Any, rpath: Any, callback: Callback = DEFAULT_CALLBACK, **kwargs: Any
    ) -> None:
        Transfer(self._local(), self, kwargs, callback).copy_path(lpath, rpath)

    def put(
        self,
        lpath: Any,
        rpath: Any,
        recursive: bool = False,
        callback: Callback = DEFAULT_CALLBACK,
        maxdepth: int | None = None,
        **kwargs: Any,
    ) -> None:
        if fsspec_is_unwinding():
            _log.warning("%r was closed by an exception, so nothing was written", rpath)
            return
        Transfer(self._local(), self, kwargs, callback).copy(lpath, rpath, recursive, maxdepth)

    def _download(self, kwargs: Mapping[str, Any], callback: Callback) -> Transfer:
        check_call_options(kwargs)
        revision = {key: kwargs.get(key) for key in REVISION_OPTIONS}
        return Transfer(self, self._local(), revision, callback)

    def _transfer_to(self, path: Any, kwargs: Mapping[str, Any], callback: Callback) -> Transfer:
        options, target = dict(kwargs), self._owner_of(path)
        if (storage_options := options.pop("target_options", None)) is not None:
            target = type(target)(**storage_options)
        return Transfer(self, target, options, callback)

    def _doomed(
        self, given: Any, recursive: bool, maxdepth: int | None, unlisted: changes.Failures
    ) -> list[FileStat]:
        """What removing a tree or a pattern takes away."""
        name = self._strip_protocol(given)
        self._store.forget(name)
        if self._names.real_directories and self._is_link(name):
            return [FileStat(name)]
        found = self._expand(
            given, recursive, maxdepth, True, on_error=lambda *each: unlisted.append(each)
        )
        whole = recursive and maxdepth is None
        # "bucket/**" matches the bucket too, but whoever writes that means to empty it.
        spared = name.removesuffix("/**") if found.globbed and name.count("/") == 1 else None
        return [s for s in found.entries if not s.is_dir or (whole and s.path != spared)]

    def _is_link(self, path: str) -> bool:
        stat = self._names.find_info(path)
        if stat is None:  # Only a listing shows a link that leads nowhere.
            parent, _, name = path.rpartition("/")
            with suppress(FileNotFoundError, NotADirectoryError):
                siblings = self._names.descend(parent or self.root_marker, 1, name, fresh=True)
                return any(each.path == path for each in siblings)
        return stat is not None and stat.is_link

    def _local(self) -> "SyncFileSystem":
        raise NotImplementedError

    def _owner_of(self, target: Any) -> "SyncFileSystem":
        """The filesystem that a copy's target belongs to."""
        raise NotImplementedError
