"""From a gfile path to a filesystem and its own path."""

import errno
import os
import posixpath
from typing import NamedTuple

from warmfs._core.storage import Storage
from warmfs._core.tree.paths import Location
from warmfs.errors import not_found
from warmfs.front._entry import URL_SCHEME, WarmFileSystem, filesystem, options_from_url, storage_of
from warmfs.plugins import FileStat

Path = str | bytes | os.PathLike[str] | os.PathLike[bytes]


class Located(NamedTuple):
    fs: WarmFileSystem
    path: str

    @property
    def storage(self) -> Storage:
        return storage_of(self.fs)

    @property
    def location(self) -> Location:
        return Location.of(self.path)

    @property
    def is_local(self) -> bool:
        return self.storage.has_os_paths

    @property
    def has_directories(self) -> bool:
        return self.storage.names.real_directories

    @property
    def is_bucket(self) -> bool:
        return self.storage.is_bucket(self.path)

    def stat(self, complete: bool = False) -> FileStat:
        return self.storage.visible.info(self.path, complete=complete)

    def find(
        self, fresh: bool = False, directory: bool = False, stored: bool = False
    ) -> FileStat | None:
        """None if nothing is there. A file hides a directory of its name, unless `directory`.

        With `stored`, a directory that only this process knows of does not count.
        """
        names = self.storage.names if stored else self.storage.visible
        if fresh:
            self.storage.store.forget(self.path)
        try:
            return names.find_info(self.path, slash=directory)
        except OSError as error:
            if error.errno in (errno.ENAMETOOLONG, errno.ELOOP):
                return None
            raise

    def children(self, prefix: str = "") -> list[tuple[str, FileStat]]:
        """The bare names in a directory, sorted. Empty or an error if it is not one."""
        top = self.path if self.path.endswith("/") or not self.path else self.path + "/"
        entries = self.storage.visible.children(self.path, prefix)
        return [(entry.path.removeprefix(top), entry) for entry in entries]


def text(path: Path) -> str:
    return os.fsdecode(path)


def locate(path: Path) -> Located:
    """As in TensorFlow, a local path is cleaned by its spelling alone, and "~" is just a name."""
    name = text(path)
    match = URL_SCHEME.match(name)
    fs = filesystem(match[1] if match else "file", **options_from_url(name))
    storage = storage_of(fs)
    if storage.has_os_paths:
        name = name[match.end() :] if match else name
        if not name:
            raise not_found(name)  # To the filesystem, it would be the working directory.
        name = posixpath.normpath(name)
        name = name if name.startswith("/") else f"./{name}"
    return Located(fs, storage.normalize(name))
