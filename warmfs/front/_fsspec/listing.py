"""fsspec's questions about names: info, listings and globs."""

import hashlib
import operator
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from errno import EISDIR
from itertools import groupby
from typing import Any

from warmfs._core.read.version import Version
from warmfs._core.tree.namespace import Namespace, bulk, check_depth
from warmfs._core.tree.paths import below, has_wildcard, join, literal_prefix, parent
from warmfs._util.spelling import warn_caller
from warmfs.errors import UnsupportedError
from warmfs.front._fsspec.base import BaseFileSystem
from warmfs.front._fsspec.keywords import check_call_options
from warmfs.front._fsspec.versions import KeptVersions
from warmfs.plugins import Capability, FileStat, ListRequest

Info = dict[str, Any]

_IN_FLIGHT = 64


def describe(stat: FileStat) -> Info:
    info: Info = {"name": stat.path, "size": stat.size}
    info["type"] = "directory" if stat.is_dir else "file"
    if stat.mtime_ns is not None:
        info["mtime"] = stat.mtime_ns / 1e9
    if stat.version and "ETag" not in stat.details:
        info["etag"] = stat.version  # Hugging Face keys its downloads on this alone.
    for name, value in stat.details.items():
        info[name] = dict(value) if isinstance(value, dict) else value  # Do not share the cache's.
    return info


def _has_name(directory: FileStat) -> bool:
    """False for an object store's root, and for the directory between the slashes of "a//b"."""
    return directory.path == "/" or directory.path[-1:] not in ("", "/")


def _limit(options: Info) -> int | None:
    """The most entries that a listing may have, in gcsfs's or s3fs's spelling."""
    limit = options.get("max_results") or options.get("max_items")
    if limit is not None and operator.index(limit) < 0:
        raise ValueError(f"a listing cannot be limited to {limit} entries")
    return limit or None


def _first_children(names: Namespace, path: str, prefix: str, limit: int) -> list[FileStat]:
    """The first `limit` children, from as few pages as possible. Empty if that is not enough."""
    start, found = join(path, prefix), []
    with suppress(NotADirectoryError):
        for page in names.store.pages(ListRequest(path, prefix, limit=limit)):
            found += [s for s in page.entries if s.path.startswith(start) and s.path != path]
            if len(found) >= limit:
                break
    if not all(_has_name(stat) for stat in found):
        return []  # Only the whole listing can deal with a name such as "a//b".
    return sorted(found, key=lambda stat: stat.path)


class Listing(BaseFileSystem):
    """Unlike fsspec's own, none of these turns an error into "not there"."""

    def info(self, path: Any, refresh: bool = False, **kwargs: Any) -> Info:
        """A dict with the `name`, `size` and `type` of a path, and what else the store tells.

        `refresh` asks the store even if the answer is cached.
        """
        return self._describe(self._stat(path, kwargs, refresh, complete=True))

    def exists(self, path: Any, refresh: bool = False, **kwargs: Any) -> bool:
        """Whether a file or a directory is there. A failure to find out raises."""
        return self._find_stat(path, kwargs, refresh) is not None

    def isdir(self, path: Any) -> bool:
        """Whether a directory is there. A failure to find out raises."""
        stat = self._find_stat(path, {}, False)
        return stat is not None and stat.is_dir

    def isfile(self, path: Any) -> bool:
        """Whether a file is there. A failure to find out raises."""
        name, revision, slash, _ = self._location(path)
        return not slash and self._names.find_file(name, revision) is not None

    def size(self, path: Any) -> int:
        """A file's size in bytes."""
        return self._stat(path).size

    def sizes(self, paths: Sequence[Any], batch_size: int | None = None) -> list[int]:
        """The size of each file, found in parallel. `batch_size` has no effect."""
        return list(bulk.map(self.size, paths, _IN_FLIGHT))

    def version(self, path: Any) -> str:
        """The file's version as of now. Give it to `open` as `if_version`."""
        return self._stat(path, refresh=True).version

    def modified(self, path: Any, *, refresh: bool = False, **kwargs: Any) -> datetime:
        """A file's modification time, in UTC.

        A directory of an object store has none, and raises `IsADirectoryError`.
        """
        stat = self._stat(path, kwargs, refresh)
        if stat.partial and not stat.is_dir:  # A read's headers round the time to a second.
            stat = self._stat(path, kwargs, complete=True)
        if stat.is_dir and stat.mtime_ns is None:
            raise OSError(EISDIR, "Is a directory, of which the store keeps no time", stat.path)
        return datetime.fromtimestamp((stat.mtime_ns or 0) // 1000 / 1e6, UTC)

    def created(self, path: Any, **kwargs: Any) -> datetime:
        """When this version was created, or else its modification time."""
        info = self.info(path, **kwargs)
        moment = info.get("created", info.get("ctime"))
        if isinstance(moment, int | float):
            return datetime.fromtimestamp(moment, UTC)
        return moment if isinstance(moment, datetime) else self.modified(path, **kwargs)

    def ukey(self, path: Any) -> str:
        """A hash that changes when the file's content does."""
        stat = self._stat(path)
        # A local file's version changes its form once the file is no longer new. Its etag does not.
        version = stat.details.get("etag", stat.version) if self._store.local else stat.version
        text = f"{self._store.file_key(stat.path)}\0{stat.size}\0{version}"
        return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()

    def checksum(self, path: Any, refresh: bool = False) -> int:
        """A number that changes when the file's content does. It is no hash of the bytes."""
        self._refresh(path, refresh)
        return int(self.ukey(path)[:32], 16)

    def ls(
        self,
        path: Any,
        detail: bool = False,
        prefix: str = "",
        refresh: bool = False,
        **kwargs: Any,
    ) -> list[Any]:
        """The names in a directory, or with `detail` their info dicts.

        `prefix` selects the names that start with it, and `refresh` asks the store again.
        `max_results=n` lists only that many entries, and `versions=True` every kept version.
        """
        kwargs.pop("max_depth", None)  # Harmless here, where there is only one level.
        check_call_options(kwargs)
        self._refresh(path, refresh)
        name, revision, slash, literal = self._location(path)
        if revision:
            return [self.info(path) if detail else literal]
        if (delimiter := kwargs.pop("delimiter", "/")) in ("", None):
            flat = self.find(path, detail=detail, prefix=prefix, **kwargs)
            return list(flat.values() if detail else flat)
        if delimiter != "/":
            warn_caller(f"delimiter={delimiter!r} is ignored: only '/' separates directories")
        found = self._children(name, detail, kwargs, prefix, slash)
        if detail:
            return [self._describe(stat) for stat in found]
        names: list[str] = self._names_or_infos(found, detail)
        return names

    def find(
        self,
        path: Any,
        maxdepth: int | None = None,
        withdirs: bool = False,
        detail: bool = False,
        prefix: str = "",
        refresh: bool = False,
        **kwargs: Any,
    ) -> Any:
        """The sorted paths of all files below `path`, or with `detail` their info dicts by path.

        `withdirs` includes directories. `prefix` and `refresh` are as for `ls`.
        """
        check_depth(maxdepth)
        check_call_options(kwargs)
        top = self._location(path)
        if kwargs.get("versions"):
            found = self._kept_versions().find(top.literal, maxdepth, prefix)
        else:
            names = self._names.with_folders() if withdirs else self._names
            names = names if detail else names.names_only()
            found = names.find(top.literal, maxdepth, prefix, top.slash, refresh)
            if detail:
                found = [self._completed(s) if s.path == top.literal else s for s in found]
                found = self._in_detail(top.literal, found, maxdepth != 1)
        wanted = [stat for stat in found if not stat.is_dir or (withdirs and _has_name(stat))]
        return self._names_or_infos(wanted[: _limit(kwargs)], detail)

    def glob(
        self,
        path: Any,
        maxdepth: int | None = None,
        detail: bool = False,
        withdirs: bool = True,
        refresh: bool = False,
        **kwargs: Any,
    ) -> Any:
        """The sorted paths that match a pattern, or with `detail` their info dicts by path."""
        check_depth(maxdepth)
        check_call_options(kwargs)
        pattern, revision, slash, literal = self._location(path)
        if revision is None and kwargs.get("versions"):
            found = self._kept_versions().glob(pattern, maxdepth)
        elif revision is None and self._names.has_wildcard(pattern):
            names = self._names.with_folders() if slash else self._names
            names = names if detail else names.names_only()
            found = names.glob(pattern, maxdepth, slash, refresh)
            if detail:
                root = parent(literal_prefix(pattern))
                found = self._in_detail(root, found, any(parent(s.path) != root for s in found))
        elif self.exists(path, refresh):
            return {literal: self.info(path)} if detail else [literal]
        else:
            found = []
        wanted = [stat for stat in found if withdirs or not stat.is_dir]
        return self._names_or_infos(wanted[: _limit(kwargs)], detail)

    def walk(
        self,
        path: Any,
        maxdepth: int | None = None,
        topdown: bool = True,
        on_error: Any = "omit",
        detail: bool = False,
        **kwargs: Any,
    ) -> Iterator[tuple[str, Any, Any]]:
        """As fsspec's, but "omit" passes over missing directories only. Links are not entered."""
        check_depth(maxdepth)
        check_call_options(kwargs)
        top = self._strip_protocol(path)
        try:
            entries = self._children(top, detail, kwargs)
        except OSError as error:
            if callable(on_error):
                on_error(error)
            elif on_error == "raise" or not isinstance(
                error, FileNotFoundError | NotADirectoryError
            ):
                raise
            return
        stats = {below(top, stat.path): stat for stat in entries if stat.is_dir}
        dirs: Any = {name: self._describe(stat) for name, stat in stats.items()}
        files: Any = {below(top, s.path): self._describe(s) for s in entries if not s.is_dir}
        if not detail:
            dirs, files = list(dirs), list(files)
        if topdown:
            yield top, dirs, files
        for name in dirs if maxdepth != 1 else ():
            if name in stats and not stats[name].is_link:
                depth = maxdepth and maxdepth - 1
                yield from self.walk(stats[name].path, depth, topdown, on_error, detail, **kwargs)
        if not topdown:
            yield top, dirs, files

    def du(
        self,
        path: Any,
        total: bool = True,
        maxdepth: int | None = None,
        withdirs: bool = False,
        **kwargs: Any,
    ) -> Any:
        """The bytes of all files below `path`, or without `total` each one's size by path."""
        found = self.find(path, maxdepth, withdirs, detail=True, **kwargs)
        sizes = {name: info["size"] for name, info in found.items()}
        return sum(sizes.values()) if total else sizes

    def expand_path(
        self,
        path: Any,
        recursive: bool = False,
        maxdepth: int | None = None,
        assume_literal: bool = False,
        **kwargs: Any,
    ) -> list[str]:
        """As fsspec's, but a name that exists is never read as a pattern."""
        check_depth(maxdepth)
        paths = list(path) if isinstance(path, list | tuple | set) else [path]

        def expand(given: Any) -> list[str]:
            location = self._location(given)
            pattern = self._names.has_wildcard(location.path) and not assume_literal
            if location.revision or not (recursive or pattern):
                return [location.literal]
            if assume_literal:
                return [
                    s.path for s in self._names.find(location.path, maxdepth, "", location.slash)
                ]
            try:
                return [s.path for s in self._names.expand(location, recursive, maxdepth).entries]
            except FileNotFoundError:
                return []

        needs_requests = recursive or any(has_wildcard(str(given)) for given in paths)
        parallel = needs_requests and len(paths) > 1
        parts = bulk.map(expand, paths, _IN_FLIGHT) if parallel else map(expand, paths)
        if found := sorted({name for part in parts for name in part}):
            return found
        raise FileNotFoundError(path)

    def invalidate_cache(self, path: Any = None) -> None:
        """Ask the store again about `path` and all below it. Unchanged files keep their blocks."""
        location = self._location(path) if path else None
        if Capability.SNAPSHOT in self._store.capabilities:
            self._store.backend.refresh(location.literal if location else self._storage.root)
        if location and not location.slash and self._store.is_known_file(location.literal):
            self._store.forget(location.literal)
        else:
            self._store.forget_all()

    def _children(
        self, path: str, detail: bool, options: Info, prefix: str = "", slash: bool = False
    ) -> list[FileStat]:
        limit = _limit(options)
        if options.get("versions"):
            return self._kept_versions().ls(path, prefix)[:limit]
        found = _first_children(self._names, path, prefix, limit) if limit else []
        names = self._names if detail else self._names.names_only()
        found = (found or names.ls(path, prefix, bool(options.get("refresh")), slash))[:limit]
        return self._in_detail(path, found, False) if detail else found

    def _kept_versions(self) -> KeptVersions:
        raise UnsupportedError(
            f"listing versions is unsupported by the {self._store.name!r} backend"
        )

    def _in_detail(self, path: str, entries: list[FileStat], recursive: bool) -> list[FileStat]:
        """Add what only a detailed listing of `path` tells."""
        return entries

    _describe = staticmethod(describe)

    def _names_or_infos(self, found: Sequence[FileStat], detail: bool) -> Any:
        if not detail:
            return [path for path, _ in groupby(sorted(stat.path for stat in found))]
        # Where a file and a directory share a name, the file stands for it.
        named = {stat.path: stat for stat in reversed(found)}
        return {path: self._describe(named[path]) for path in sorted(named)}

    def _describe_version(self, version: Version) -> Info:
        return self._describe(self._completed(version.stat, version.revision))

    def _completed(self, stat: FileStat, revision: str | None = None) -> FileStat:
        """The same version of a file, with the details that a read's headers leave out."""
        if stat.partial and not stat.is_dir:
            current = self._names.find_file(stat.path, revision, complete=True)
            if current and current.version == stat.version:
                return current
        return stat

    def _refresh(self, path: Any, refresh: bool, options: Info | None = None) -> None:
        if refresh:
            self._store.forget(*self._locate(path, options or {}))

    def _stat(
        self, path: Any, options: Info | None = None, refresh: bool = False, complete: bool = False
    ) -> FileStat:
        check_call_options(options or {})
        self._refresh(path, refresh, options)
        name, revision, slash, _ = self._location(path, options or {})
        return self._names.info(name, revision, complete, slash)

    def _find_stat(self, path: Any, options: Info, refresh: bool) -> FileStat | None:
        try:
            return self._stat(path, options, refresh)
        except (FileNotFoundError, NotADirectoryError):
            return None
