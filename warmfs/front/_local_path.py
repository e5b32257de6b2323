"""`local_path`: a temporary copy of a file or a folder, for libraries that need a real one."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from warmfs._core.local_copies import local_copy
from warmfs._core.runtime import runtime
from warmfs._core.storage import Storage
from warmfs._core.tree.paths import Location
from warmfs._core.tree.plan import Planner
from warmfs._core.tree.transfer import Transfer
from warmfs.errors import changed
from warmfs.front._schemes import filesystem, resolve


@contextmanager
def local_path(
    url: str | os.PathLike[str], *, storage_options: Mapping[str, Any] | None = None
) -> Iterator[str]:
    """A context manager that gives the path of a temporary, read-only copy of a file or a folder.

    Use it for libraries that need a real file. The copy lies in the temporary folder, under the
    name that it has in the store, and is removed when the block ends. With the shared tier,
    processes that ask for the same version share one copy. A local path is given back as it is.

    Raises `FileChangedError` if a file is replaced during the download.
    """
    storage = resolve(url, storage_options)[0]._storage
    source = storage.locate(os.fspath(url))
    if storage.has_os_paths:
        storage.names.info(source.path, slash=source.slash)
        yield source.path
        return
    name = storage.name(source.path)
    name = "copy" if name in ("", ".", "..") else name
    files = _versions(storage, source)

    def download(folder: str) -> None:
        disk = filesystem("file")._storage
        target = disk.locate(os.path.join(folder, name))
        pairs = Planner(storage, disk, recursive=True).plan([source], [target])
        Transfer(storage, disk).copy_pairs(pairs)
        if _versions(storage, source) != files:
            raise changed(source.path)

    store, shared = storage.store, runtime.caches.settings.shared
    key = repr((store.file_key(source.path), store.identity, files)) if shared else None
    with local_copy(key, download) as folder:
        yield os.path.join(folder, name)


def _versions(storage: Storage, source: Location) -> list[tuple[str, int, str]]:
    """The path, size and version of every file at or below `source`, as of now."""
    storage.store.forget(source.path, source.revision)
    stats = [storage.names.info(source.path, source.revision, slash=source.slash)]
    if stats[0].is_dir:
        stats = storage.names.find(source.path, slash=True, fresh=True)
    return [(stat.path, stat.size, stat.version) for stat in stats if not stat.is_dir]
