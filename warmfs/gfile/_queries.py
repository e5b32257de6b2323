"""The functions that ask about names."""

import posixpath
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from warmfs import plugins
from warmfs.errors import not_found
from warmfs.gfile._paths import Path, locate, text
from warmfs.gfile._translate import translated
from warmfs.gfile.errors import NotFoundError, OpError
from warmfs.plugins import FileStat


class FileStatistics(NamedTuple):
    """What `stat` returns."""

    length: int
    """The size in bytes."""
    mtime_nsec: int
    """The modification time, in nanoseconds since 1970. 0 where the store keeps none."""
    is_directory: bool
    """Whether the path names a directory."""


@translated
def exists(path: Path) -> bool:
    """Whether a file or a directory is there. A failure to find out raises, and is never False."""
    return bool(text(path)) and locate(path).find() is not None


@translated
def isdir(path: Path) -> bool:
    """Whether a directory is there. A failure to find out raises, and is never False."""
    if not text(path):
        return False
    place = locate(path)
    # This answer is cached, unlike the search for a directory that a file of its name hides.
    found = place.find()
    if found and not found.is_dir and not place.has_directories:
        found = place.find(directory=True)
    return found is not None and found.is_dir


@translated
def stat(path: Path) -> FileStatistics:
    """The size, modification time and kind of a path. Raises `NotFoundError` if it is missing."""
    place = locate(path)
    found = place.stat()
    if found.partial and found.mtime_ns is None and not found.is_dir:
        found = place.stat(complete=True)
    return FileStatistics(found.size, found.mtime_ns or 0, found.is_dir)


def listdir(path: Path) -> list[str]:
    """The bare names in a directory, sorted. `NotFoundError` for anything but a directory."""
    return list(dict.fromkeys(name for name, _ in _entries(path)))


@translated
def _entries(path: Path) -> list[tuple[str, FileStat]]:
    place = locate(path)
    try:
        children = place.children()
    except NotADirectoryError:
        raise not_found(text(path)) from None
    if not children and not place.find(directory=True):
        raise not_found(text(path))
    return children


def walk(
    top: Path, topdown: bool = True, onerror: Callable[[OpError], object] | None = None
) -> Iterator[tuple[str, list[str], list[str]]]:
    """Yield `(directory, subdirectories, files)` for `top` and all below it, following links.

    A directory that cannot be listed goes to `onerror`. Without one, a missing directory is passed
    over and any other failure raises. With `topdown`, removing a subdirectory's name prunes it.
    """
    name = text(top)
    try:
        entries = _entries(name)
    except OpError as error:
        if onerror:
            onerror(error)
        elif not isinstance(error, NotFoundError):
            raise
        return
    directories = [child for child, entry in entries if entry.is_dir]
    files = [child for child, entry in entries if not entry.is_dir]
    if topdown:
        yield name, directories, files
    for child in directories:  # Not `join`: the name of an object may begin with a slash.
        yield from walk(posixpath.join(name, "") + child, topdown, onerror)
    if not topdown:
        yield name, directories, files


def join(path: Any, *paths: Any) -> Any:
    """Join paths or URLs with "/". An absolute part discards those before it."""
    return posixpath.join(path, *paths)


def get_registered_schemes() -> list[str]:
    """Every scheme that a plugin serves, and "" for plain paths."""
    return ["", *plugins.schemes()]
