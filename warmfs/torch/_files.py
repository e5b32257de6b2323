"""From a folder, a pattern or a list of URLs to the files of a dataset."""

import os
from collections.abc import Iterable, Iterator, Mapping
from errno import ENOENT
from typing import Any, NamedTuple

from warmfs._core.storage import Storage
from warmfs._core.store import Store
from warmfs._core.tree.paths import Location, below, compile_glob, literal_prefix
from warmfs._util.urls import public_url
from warmfs.errors import UnsupportedError
from warmfs.front._entry import Resolver, WarmFileSystem, storage_of
from warmfs.plugins import Capability, FileStat, ListRequest
from warmfs.torch._names import PackedNames

Url = str | os.PathLike[str]
Options = Mapping[str, Any] | None


class File(NamedTuple):
    """One file of a dataset, in a form that can be pickled. `path` is normalised."""

    fs: WarmFileSystem
    path: str
    revision: str | None

    @property
    def store(self) -> Store:
        return storage_of(self.fs).store


def file_at(resolver: Resolver, url: str) -> File:
    fs = resolver.filesystem(url)
    location = storage_of(fs).locate(url)
    return File(fs, location.path, location.revision)


class FileList:
    """Lists its source once. Raises `FileNotFoundError` or `ValueError` if that has no file."""

    def __init__(self, source: Url | Iterable[Url], options: Options) -> None:
        self._resolver = Resolver(options)
        self._listed: tuple[WarmFileSystem, int] | None = None
        """The filesystem of listed files, and where the path begins in their URLs."""
        if isinstance(source, str | os.PathLike):
            self.urls = self._list(as_text(source))
            return
        self.urls = PackedNames(map(self._check, source))
        if not self.urls:
            raise ValueError("the list of files is empty")

    def locate(self, url: str) -> File:
        """`url` is one of `urls`."""
        if self._listed is None:
            return file_at(self._resolver, url)
        # A listed name is not parsed again, since part of it might look like a revision.
        fs, start = self._listed
        return File(fs, url[start:], None)

    def _check(self, given: Url) -> str:
        """An unknown scheme or option fails now, and not in a worker."""
        url = as_text(given)
        self._resolver.filesystem(url)
        return url

    def _list(self, url: str) -> PackedNames:
        fs = self._resolver.filesystem(url)
        storage = storage_of(fs)
        location = storage.locate(url)
        if location.revision is not None:
            return PackedNames([url])
        head = "" if storage.has_os_paths else f"{_scheme_of(url)}://"
        self._listed = fs, len(head)
        if names := PackedNames(head + path for path in _find(storage, location)):
            return names
        hint = " (braces are not expanded: use * or a list)" if "{" in url else ""
        raise FileNotFoundError(
            ENOENT, f"No file in this folder, or of this pattern{hint}", shown(url)
        )


def as_text(url: object) -> str:
    text = os.fspath(url) if isinstance(url, os.PathLike) else url
    if not isinstance(text, str):
        raise TypeError(f"a file is named by a URL or a path, not by {type(url).__name__}")
    if not text:
        raise ValueError("a URL or a path cannot be empty")
    return text


def shown(url: str) -> str:
    """For messages. A web address may hold a password, or a signature in its query."""
    return public_url(url) if _scheme_of(url).endswith(("http", "https")) else url


def _scheme_of(url: str) -> str:
    scheme, separator, _ = url.partition("://")
    return scheme if separator else ""


def _find(storage: Storage, location: Location) -> Iterator[str]:
    """The paths of the files that match a pattern or lie below a folder, or of the one named."""
    names, path = storage.names, location.path
    if names.is_pattern(path):
        regex, literal = compile_glob(path), literal_prefix(path)
        root = literal.rpartition("/")[0] or storage.root
        depth = None if "**" in path else below(root, path).count("/") + 1
        yield from filter(regex.fullmatch, _paths(storage, root, below(root, literal), depth))
        return
    is_empty, list_error = True, None
    try:
        for found in _paths(storage, path, "", None):
            is_empty = False
            yield found
    except (PermissionError, UnsupportedError) as error:  # One file needs no listing.
        list_error = error
    if is_empty and not location.slash and names.find_file(path):
        yield path
    elif list_error:
        raise list_error


def _paths(storage: Storage, folder: str, prefix: str, depth: int | None) -> Iterator[str]:
    """As `_walk`, with nothing for what is not a folder."""
    try:
        yield from (stat.path for stat in _walk(storage, folder, prefix, depth))
    except (FileNotFoundError, NotADirectoryError):
        if storage.names.find_info(folder, slash=True):
            raise  # Something below it has vanished, and the list would be short.


def _walk(
    storage: Storage, folder: str, prefix: str, depth: int | None, above: tuple[str, ...] = ()
) -> Iterator[FileStat]:
    """The files below a folder, down to `depth` at least, through linked folders too.

    They are taken a page at a time, since a million stats would fill gigabytes.
    """
    if storage.has_os_paths:
        real = os.path.realpath(folder)
        if real in above:  # A link has led back up.
            return
        above += (real,)
    can_recurse = Capability.RECURSIVE_LIST in storage.store.capabilities and folder != storage.root
    at_once = can_recurse and depth != 1
    for stat in storage.names.iter_entries(ListRequest(folder, prefix, at_once)):
        if stat.path == folder or not below(folder, stat.path).startswith(prefix):
            continue
        if not stat.is_dir:
            yield stat
        elif not at_once and depth != 1:
            yield from _walk(storage, stat.path, "", depth and depth - 1, above)
