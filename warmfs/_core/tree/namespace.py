"""Files and directories, seen in one way whether a store's directories are real or only implied.

On an object store a file and a directory may share a name. Then "p" means the file, while "p/" and
any call that lists mean the directory.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from errno import ENOTDIR
from itertools import chain
from typing import Any, NamedTuple, Self

from warmfs._core.appends import delayed_appends
from warmfs._core.listing.cache import distinct, sort_stats
from warmfs._core.listing.loader import list_all, stream_pages
from warmfs._core.store import Store
from warmfs._core.tree.paths import (
    Location,
    below,
    compile_glob,
    has_wildcard,
    join,
    literal_prefix,
)
from warmfs._util.pool import Pool
from warmfs.errors import UnsupportedError, not_found, os_error
from warmfs.plugins import Capability, FileStat, ListRequest

bulk = Pool("warmfs-bulk", 64)
"""Runs one job for each of many paths."""

_IN_FLIGHT = 32

OnError = Callable[[str, OSError], None]


class Expansion(NamedTuple):
    """What a path or a pattern stands for."""

    entries: list[FileStat]
    """Sorted. Unless `globbed`, the first is what the path itself names."""
    globbed: bool
    revision: str | None = None


def check_depth(maxdepth: int | None) -> None:
    if maxdepth is not None and maxdepth < 1:
        raise ValueError(f"maxdepth must be at least 1, got {maxdepth}")


def implied(path: str, details: Mapping[str, Any] | None = None) -> FileStat:
    """A directory that exists only through the names below it."""
    return FileStat(path, is_dir=True, details=details or {}, partial=True)


class Namespace:
    """Answers questions about the names in a store. It changes nothing."""

    def __init__(self, store: Store, folders: bool = False, names_only: bool = False) -> None:
        self.store = store
        self._folders, self._names_only = folders, names_only
        self.real_directories = Capability.DIRECTORIES in store.capabilities

    def with_folders(self) -> Self:
        """The same names, but a deep listing also has the empty folders of a hierarchical bucket.

        Learning that a bucket has no folders may cost a request, so plain listings leave them out.
        """
        return type(self)(self.store, True, self._names_only)

    def names_only(self) -> Self:
        """For a caller that looks only at `path` and `is_dir`, which speeds up a huge listing."""
        # Where directories are real, recursion needs to know of links too.
        return type(self)(self.store, self._folders, not self.real_directories)

    def info(
        self, path: str, revision: str | None = None, complete: bool = False, slash: bool = False
    ) -> FileStat:
        """The file or directory. `slash` says that only a directory will do."""
        store = self.store
        if self.real_directories or revision or not store.can_list:
            stat = store.stat(path, revision, complete)
            if slash and not stat.is_dir:
                raise os_error(ENOTDIR, path)
            return stat
        if path == store.backend.root or store.is_known_directory(path):
            return self._implied(path)
        remember = store.begin_directory_check(path)
        absence: OSError | None = None
        if not slash:
            try:
                return store.stat(path, None, complete)
            except (FileNotFoundError, PermissionError) as error:
                # A grant on "d/*" does not cover the name "d", so it may be a directory even now.
                absence = error
        if delayed_appends.below(store.endpoint, path):
            return self._implied(path)
        if self._has_directory(path):
            if not slash:  # With a slash, nothing has ruled out a file of the same name.
                remember()
            return self._implied(path)
        if slash and (stat := store.stat(path)).is_dir:  # An empty bucket.
            return stat
        raise absence or not_found(path)

    def find_info(
        self, path: str, revision: str | None = None, slash: bool = False
    ) -> FileStat | None:
        """As `info`, with None where the store says that nothing is there."""
        try:
            return self.info(path, revision, slash=slash)
        except (FileNotFoundError, NotADirectoryError):
            return None

    def find_file(
        self, path: str, revision: str | None = None, complete: bool = False
    ) -> FileStat | None:
        """The file at `path`, if there is one. Needs no right to list."""
        if path == self.store.backend.root:
            return None
        try:
            stat = self.store.stat(path, revision, complete)
        except (FileNotFoundError, NotADirectoryError):
            return None
        return None if stat.is_dir else stat

    def ls(
        self, path: str, prefix: str = "", fresh: bool = False, slash: bool = False
    ) -> list[FileStat]:
        """A directory's children, or a file alone."""
        if not self.store.can_list:
            return [self._unlisted_file(path)]
        try:
            entries = self._list(path, prefix, False, fresh)
        except NotADirectoryError:
            entries = []
        if entries:
            return self._children(path, entries, fresh)
        stat = self.info(path, complete=True, slash=slash)
        return [] if stat.is_dir else [stat]

    def iter_ls(self, path: str, recursive: bool) -> Iterator[list[FileStat]]:
        """A directory's children, or the files at every depth, in order as their pages arrive.

        It yields nothing for anything else, nor for a store that does not list in order.
        """
        if not self.store.backend._lists_in_order(path):
            return
        request = ListRequest(path, recursive=recursive)
        for entries in stream_pages(self.store, request, ordered=True):
            if recursive:
                found = [stat for stat in entries if not stat.is_dir]
            else:
                found = self._children(path, entries, fresh=False)
            if found:
                yield sort_stats(found)

    def children(self, path: str, prefix: str = "") -> list[FileStat]:
        """A directory's children. Empty for a missing one, unless directories are real."""
        return self._children(path, self._list(path, prefix, False, False), False)

    def descend(
        self,
        path: str,
        maxdepth: int | None = None,
        prefix: str = "",
        fresh: bool = False,
        on_error: OnError | None = None,
        links: bool = False,
    ) -> list[FileStat]:
        """Everything below a directory, sorted, with the directory itself if it has a marker.

        Raises `FileNotFoundError` or `NotADirectoryError` only where directories are real.
        `on_error` is told of subdirectories that cannot be listed, which otherwise raise.
        `links` enters linked directories, and needs a `maxdepth` to be sure of ending.
        """
        recursive = Capability.RECURSIVE_LIST in self.store.capabilities
        if recursive and maxdepth != 1 and path != self.store.backend.root:
            found = self._list(path, prefix, True, fresh)
            if self._folders and self.store.backend._has_folders:
                found = self._add_folders(path, prefix, found)
            return sort_stats(_with_implied(path, found, maxdepth, self._implied))
        found = self._list(path, prefix, False, fresh)
        level, depth = [stat for stat in found if stat.path != path], 1

        def expand(directory: FileStat) -> list[FileStat]:
            try:
                if recursive:
                    entries = self.descend(directory.path, maxdepth and maxdepth - 1, "", fresh)
                else:
                    entries = self._list(directory.path, "", False, fresh)
            except (FileNotFoundError, NotADirectoryError):
                return []  # Removed since its parent was listed.
            except OSError as error:
                if on_error is None:
                    raise
                on_error(directory.path, error)
                return []
            return [stat for stat in entries if stat.path != directory.path]

        while level and depth != maxdepth:
            directories = [stat for stat in level if stat.is_dir and (links or not stat.is_link)]
            level = [stat for part in bulk.map(expand, directories, _IN_FLIGHT) for stat in part]
            found, depth = found + level, depth + 1
            if recursive:
                break
        return sort_stats(found)

    def find(
        self,
        path: str,
        maxdepth: int | None = None,
        prefix: str = "",
        slash: bool = False,
        fresh: bool = False,
        on_error: OnError | None = None,
        required: bool = False,
    ) -> list[FileStat]:
        """What `path` names and everything below it, sorted.

        If nothing is there, the list is empty, or with `required` the store's error is raised.
        """
        look = self.info if required else self.find_info
        if fresh:
            self.store.forget(path)
        if not self.store.can_list:
            return [self._unlisted_file(path)]
        if self.real_directories:
            top = look(path, slash=slash)
            if top is None or not top.is_dir:
                return [top] if top else []
            return [top, *self.descend(path, maxdepth, prefix, fresh, on_error)]
        try:
            found = self.descend(path, maxdepth, prefix, fresh, on_error)
        except FileNotFoundError:  # No such bucket.
            if required:
                raise
            return []
        if not found:
            top = None if prefix else look(path, slash=slash)
            return [top] if top else []
        if found[0].path != path:
            found.insert(0, self._implied(path))
        with suppress(PermissionError):  # A grant on "d/*" does not cover the name "d".
            if not (slash or prefix) and (file := self.find_file(path)):
                found.insert(0, file)
        return found

    def with_contents(
        self,
        entries: list[FileStat],
        maxdepth: int | None,
        fresh: bool,
        on_error: OnError | None = None,
    ) -> list[FileStat]:
        """The entries and everything below those that are directories, sorted."""
        tops = {stat.path for stat in entries if stat.is_dir and not stat.is_link}
        if maxdepth is None:
            tops = {path for path in tops if path.rpartition("/")[0] not in tops}

        def contents(path: str) -> list[FileStat]:
            return self.descend(path, maxdepth, "", fresh, on_error)

        parts = [entries, *bulk.map(contents, sorted(tops), _IN_FLIGHT)]
        return distinct([stat for part in parts for stat in part])

    def glob(self, pattern: str, maxdepth: int | None, slash: bool, fresh: bool) -> list[FileStat]:
        """What matches a pattern. `slash` says that it ended in one, and wants directories."""
        literal = literal_prefix(pattern)
        root = literal.rpartition("/")[0] or self.store.backend.root
        rest = below(root, pattern)
        depth: int | None = rest.count("/") + 1
        if "**" in rest:
            depth = maxdepth and rest[: rest.index("**")].count("/") + maxdepth
        try:
            found = self.descend(root, depth, below(root, literal), fresh, links="**" not in rest)
        except (FileNotFoundError, NotADirectoryError):
            return []
        if found and found[0].path != root:
            found.insert(0, self._implied(root))
        regex = compile_glob(pattern + "/" * slash)
        # "d/**" matches "d/" and "d/*" does not, so only there do directories get their slash.
        marked = slash or pattern.endswith("/**")
        return [
            stat
            for stat in found
            if regex.fullmatch(stat.path + "/" * (marked and stat.is_dir))
            and (stat.path != root or (root and rest == "**"))
        ]

    def has_wildcard(self, path: str) -> bool:
        """In a URL, "?" starts the query, and brackets may hold an IPv6 address."""
        return "*" in path.partition("?")[0] if self.store.has_urls else has_wildcard(path)

    def is_pattern(self, path: str) -> bool:
        """Whether to treat `path` as a glob. A name that exists is taken literally."""
        return self.has_wildcard(path) and self.find_info(path) is None

    def expand(
        self,
        location: Location,
        recursive: bool = False,
        maxdepth: int | None = None,
        fresh: bool = False,
        on_error: OnError | None = None,
    ) -> Expansion:
        """What a path or pattern stands for. Raises `FileNotFoundError` if that is nothing."""
        check_depth(maxdepth)
        path, revision, slash, _ = location
        if fresh:
            self.store.forget(path, revision)
        globbed = revision is None and self.is_pattern(path)
        if globbed:
            entries = self.glob(path, maxdepth, slash, fresh)
            if recursive and maxdepth != 1:
                entries = self.with_contents(entries, maxdepth and maxdepth - 1, fresh, on_error)
        elif recursive and revision is None:
            entries = self.find(path, maxdepth, "", slash, fresh, on_error, required=True)
        else:
            entries = [self.info(path, revision, slash=slash)]
        if not entries:
            raise not_found(path)
        return Expansion(entries, globbed, revision)

    def _unlisted_file(self, path: str) -> FileStat:
        """The file at `path`, in a store that cannot list. Anything else may be a directory."""
        with suppress(FileNotFoundError):
            if not path.endswith("/"):
                return self.info(path, complete=True)
        raise self._cannot_list(path)

    def _cannot_list(self, path: str) -> UnsupportedError:
        name = self.store.name
        return UnsupportedError(
            f"{path!r} is not a file, and {name}:// cannot list: name each file"
        )

    def _implied(self, path: str) -> FileStat:
        return implied(path, self.store.backend._directory_details(path))

    def _has_directory(self, path: str) -> bool:
        store = self.store
        can_ask = Capability.BUCKETS in store.capabilities
        answer = store.call(store.backend._has_directory, path) if can_ask else None
        if answer is None:
            return next(self.iter_entries(ListRequest(path, limit=1)), None) is not None
        return answer

    def _add_folders(self, path: str, prefix: str, listed: list[FileStat]) -> list[FileStat]:
        start = join(path, prefix) if prefix else ""
        folders = {
            stat.path: stat
            for stat in self.store.backend._list_folders(path)
            if stat.path.startswith(start)
        }
        others = [stat for stat in listed if not (stat.is_dir and stat.path in folders)]
        return [*others, *folders.values()]

    def _children(self, path: str, entries: list[FileStat], fresh: bool) -> list[FileStat]:
        top, children = path, []
        while True:
            # "a//b" lies in a directory without a name, which no path could ask for.
            nameless = path + "/"
            children += [stat for stat in entries if stat.path not in (path, nameless)]
            if not any(stat.is_dir and stat.path == nameless for stat in entries):
                return sort_stats(children) if path != top else children
            path, entries = nameless, self._list(nameless, "", False, fresh)

    def _list(self, path: str, prefix: str, recursive: bool, fresh: bool) -> list[FileStat]:
        if not self.store.can_list:
            raise self._cannot_list(path)
        return list_all(self.store, ListRequest(path, prefix, recursive), fresh, self._names_only)

    def iter_entries(self, request: ListRequest) -> Iterator[FileStat]:
        """The backend's own entries, unsorted and uncached, as their pages arrive."""
        if request.limit is None:
            return chain.from_iterable(stream_pages(self.store, request))
        return chain.from_iterable(page.entries for page in self.store.pages(request))


def _with_implied(
    root: str, entries: list[FileStat], maxdepth: int | None, describe: Callable[[str], FileStat]
) -> list[FileStat]:
    """A recursive listing, with the directories that its names imply, down to `maxdepth`."""
    directories = {stat.path for stat in entries if stat.is_dir}
    found = list(entries)
    for stat in entries:
        parent = stat.path.rpartition("/")[0]
        while len(parent) > len(root) and parent not in directories:
            directories.add(parent)
            if not parent.endswith("/"):
                found.append(describe(parent))
            parent = parent.rpartition("/")[0]
    if maxdepth is None:
        return found
    return [stat for stat in found if below(root, stat.path).count("/") < maxdepth]
