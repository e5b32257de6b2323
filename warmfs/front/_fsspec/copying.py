"""fsspec's ways to copy and move, which include `get` and `put`."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from errno import EISDIR
from typing import Any

from fsspec.callbacks import DEFAULT_CALLBACK, Callback
from fsspec.utils import isfilelike

from warmfs._core.tree.namespace import Namespace, bulk
from warmfs._core.tree.paths import Location
from warmfs._core.tree.plan import Locations
from warmfs._core.tree.progress import SILENT, Progress
from warmfs._core.tree.transfer import Transfer, copy_to_stream
from warmfs._core.write.unwinding import unwinding_through
from warmfs.front._fsspec.base import BaseFileSystem
from warmfs.front._fsspec.keywords import check_call_options, pop_read_condition, write_options

_log = logging.getLogger("warmfs.write")

_IN_FLIGHT = 64


class _CallbackProgress(Progress):
    def __init__(self, callback: Callback) -> None:
        self._callback = callback

    def set_total(self, total: int) -> None:
        self._callback.set_size(total)

    def set_done(self, done: int) -> None:
        self._callback.absolute_update(done)

    def advance(self, count: int) -> None:
        self._callback.relative_update(count)

    @contextmanager
    def for_file(self, source: str, target: str) -> Iterator[Progress]:
        with self._callback.branched(source, target) as child:
            yield _progress(child)


def _progress(callback: Callback | None) -> Progress:
    return SILENT if callback in (None, DEFAULT_CALLBACK) else _CallbackProgress(callback)


def _locations(fs: BaseFileSystem, paths: Any, keywords: Mapping[str, Any] = {}) -> Locations:
    if isinstance(paths, list | tuple):
        return [fs._location(path, keywords) for path in paths]
    return fs._location(paths, keywords)


def _transfer(
    source: BaseFileSystem, target: BaseFileSystem, keywords: Mapping[str, Any], callback: Callback
) -> Transfer:
    rest = dict(keywords)
    options = write_options(rest.pop("mode", "overwrite"), rest)
    return Transfer(source._storage, target._apply_options(), options, _progress(callback))


def _refuse_directories(names: Namespace, sources: Locations) -> None:
    def check(source: Location) -> None:
        names.store.forget(source.path)
        stat = names.find_info(source.path, source.revision, source.slash)
        if stat and stat.is_dir:
            raise OSError(EISDIR, "Is a directory, and recursive=False was given", source.path)

    for _ in bulk.map(check, sources if isinstance(sources, list) else [sources], _IN_FLIGHT):
        pass


class Copying(BaseFileSystem):
    """Keywords that name a revision are for the source, and the others for writing the targets."""

    def cp_file(
        self, path1: Any, path2: Any, callback: Callback = DEFAULT_CALLBACK, **kwargs: Any
    ) -> None:
        """Copy one file to exactly `path2`, which may be another store's URL."""
        target = self._target_filesystem(path2, kwargs.pop("target_options", None))
        transfer = _transfer(self, target, kwargs, callback)
        transfer.copy_path(self._location(path1, kwargs), target._location(path2))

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
        target = self._target_filesystem(path2, kwargs.pop("target_options", None))
        follow = kwargs.pop("follow_links", False)
        transfer = _transfer(self, target, kwargs, callback)
        sources, targets = _locations(self, path1, kwargs), _locations(target, path2)
        transfer.copy(sources, targets, recursive, maxdepth, on_error == "ignore", follow)

    def mv(
        self,
        path1: Any,
        path2: Any,
        recursive: bool | None = None,
        maxdepth: int | None = None,
        callback: Callback = DEFAULT_CALLBACK,
        **kwargs: Any,
    ) -> None:
        """Rename, or else copy everything and only then remove the sources.

        A directory moves whole. On an object store, `recursive=False` refuses one.
        """
        target = self._target_filesystem(path2, kwargs.pop("target_options", None))
        transfer = _transfer(self, target, kwargs, callback)
        sources, targets = _locations(self, path1, kwargs), _locations(target, path2)
        if recursive is not None and not recursive and not self._names.real_directories:
            _refuse_directories(self._names, sources)
        transfer.move(sources, targets, bool(recursive), maxdepth)

    def mv_file(self, path1: Any, path2: Any, **kwargs: Any) -> None:
        """Move one file to exactly `path2`."""
        self.mv([path1], [path2], **{"recursive": False, **kwargs})

    def get_file(
        self,
        rpath: Any,
        lpath: Any = None,
        callback: Callback = DEFAULT_CALLBACK,
        outfile: Any = None,
        **kwargs: Any,
    ) -> None:
        """Download one file to a local path, or into the open binary file `outfile`."""
        outfile = lpath if outfile is None and isfilelike(lpath) else outfile
        if outfile is not None:
            expected, source = pop_read_condition(kwargs), self._location(rpath, kwargs)
            copy_to_stream(self._store, source, outfile.write, _progress(callback), expected)
            return
        check_call_options(kwargs)
        local = self._local_filesystem()
        transfer = _transfer(self, local, {}, callback)
        transfer.copy_path(self._location(rpath, kwargs), local._location(lpath))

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
        check_call_options(kwargs)
        local = self._local_filesystem()
        sources, targets = _locations(self, rpath, kwargs), _locations(local, lpath)
        transfer, follow = _transfer(self, local, {}, callback), kwargs.get("follow_links", False)
        transfer.copy(sources, targets, recursive, maxdepth, follow_links=follow)

    def put_file(
        self, lpath: Any, rpath: Any, callback: Callback = DEFAULT_CALLBACK, **kwargs: Any
    ) -> None:
        """Upload one local file to exactly `rpath`."""
        local = self._local_filesystem()
        transfer = _transfer(local, self, kwargs, callback)
        transfer.copy_path(local._location(lpath, kwargs), self._location(rpath))

    def put(
        self,
        lpath: Any,
        rpath: Any,
        recursive: bool = False,
        callback: Callback = DEFAULT_CALLBACK,
        maxdepth: int | None = None,
        **kwargs: Any,
    ) -> None:
        """Upload in parallel. Linked directories are skipped, unless `follow_links=True`."""
        # When an exception closes its file, `simplecache::` uploads the part that it has as if that
        # were the whole file.
        if unwinding_through("fsspec"):
            _log.warning("%r was closed by an exception, so nothing was written", rpath)
            return
        local = self._local_filesystem()
        sources, targets = _locations(local, lpath, kwargs), _locations(self, rpath)
        follow = kwargs.pop("follow_links", False)
        transfer = _transfer(local, self, kwargs, callback)
        transfer.copy(sources, targets, recursive, maxdepth, follow_links=follow)

    # `WarmFileSystem` supplies these two, since only its module knows the schemes.

    def _local_filesystem(self) -> BaseFileSystem:
        raise NotImplementedError

    def _target_filesystem(self, target: Any, options: Mapping[str, Any] | None) -> BaseFileSystem:
        """The filesystem of a copy's target. `options`, if given, are its storage options."""
        raise NotImplementedError
