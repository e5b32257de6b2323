"""The functions that create, copy, rename and remove. None of them reads a name as a pattern."""

import errno
import os
from contextlib import suppress

from warmfs._core.storage import CREATE, OVERWRITE
from warmfs._core.tree import changes
from warmfs._core.tree.delete import Deletion, delete_file, refuse_root
from warmfs._core.tree.paths import Location, parent
from warmfs._core.tree.transfer import Transfer
from warmfs.errors import UnsupportedError, not_found, os_error
from warmfs.gfile._paths import Located, Path, locate, text
from warmfs.gfile._translate import recast, translated
from warmfs.gfile.errors import InvalidArgumentError
from warmfs.plugins import Capability


@translated
def mkdir(path: Path) -> None:
    """Create a directory, and do nothing if its name is taken.

    Its parent must exist, except on an object store.
    """
    if not text(path):
        return
    place = locate(path)
    if not place.has_directories:
        _make_marker(place)
        return
    with suppress(FileExistsError):
        changes.mkdir(place.storage.visible, place.path, parents=False)


@translated
def makedirs(path: Path) -> None:
    """Create a directory and those above it, unless they exist."""
    if not text(path):
        return
    place = locate(path)
    if place.has_directories:
        with suppress(FileExistsError):
            changes.make_directories(place.storage.names, place.path, exist_ok=True)
    found = place.find(fresh=True, stored=True)
    if found and not found.is_dir:
        raise os_error(errno.ENOTDIR, text(path))
    if not found and not place.has_directories:
        _make_marker(place)


def _make_marker(place: Located) -> None:
    """Store a marker, so that an empty directory of objects exists, if the store has them."""
    store = place.storage.store
    store.require(Capability.WRITE, "creating directories")
    if place.find(fresh=True, stored=True):
        return
    if Capability.MARKERS not in store.capabilities:
        place.storage.visible.remember(place.path)
        return
    if place.is_bucket:  # A typo must not create a bucket.
        raise not_found(place.path)
    with suppress(FileExistsError):
        changes.make_directory(store, place.path, {})


@translated
def remove(path: Path) -> None:
    """Remove a file or a link."""
    place = locate(path)
    delete_file(place.storage, place.location)


@translated
def rmtree(path: Path) -> None:
    """Remove a file, a link, or a directory with all it holds. A bucket is emptied, and stays."""
    place = locate(path)
    refuse_root(place.storage, place.path or text(path))
    if place.find(fresh=True) is None:
        raise not_found(text(path))
    only_directory = text(path).endswith("/") and not place.has_directories
    deletion = Deletion(place.storage, recursive=True, keep_buckets=True)
    deletion.add(Location.of(place.path, only_directory), literal=True)
    deletion.run()


@translated
def copy(src: Path, dst: Path, overwrite: bool = False) -> None:
    """Copy a file to exactly `dst`, which may be in another store. It appears whole or not at all.

    Raises `AlreadyExistsError` if `dst` exists, unless `overwrite` is true.
    """
    source, target = locate(src), locate(dst)
    existing = None
    with suppress(PermissionError):  # A caller who may only create objects can still upload.
        existing = target.find(fresh=True, stored=True)
    if existing and not overwrite:
        raise os_error(errno.EEXIST, text(dst))
    found = source.stat()
    if existing and existing.is_dir:
        raise os_error(errno.EISDIR, text(dst))
    _require_parent(target)
    if found.is_dir:
        raise recast(os_error(errno.EISDIR, text(src)), InvalidArgumentError)
    transfer = Transfer(source.storage, target.storage, OVERWRITE if overwrite else CREATE)
    transfer.copy_path(source.location, target.location)
    if source.is_local and target.is_local and not existing:
        _copy_permissions(source.path, target.path)


def _require_parent(place: Located) -> None:
    """Raise if the parent directory is missing, which a transfer would silently create."""
    if place.has_directories:
        place.storage.names.info(parent(place.path) or place.storage.root, slash=True)


def _copy_permissions(source: str, target: str) -> None:
    """Copy a file's permissions, less the umask.

    The new file's mode shows the umask. `os.umask` can only read it by setting it, which would race
    with other threads.
    """
    with suppress(OSError):  # Some mounts have no permissions.
        allowed = os.stat(target).st_mode & 0o666
        os.chmod(target, os.stat(source).st_mode & (allowed | (allowed & 0o444) >> 2))


@translated
def rename(src: Path, dst: Path, overwrite: bool = False) -> None:
    """Give a file or a directory the name `dst`, within one store.

    Raises `AlreadyExistsError` if `dst` exists, unless `overwrite` is true. An object store that
    cannot rename copies everything, and only then removes the sources.
    """
    source, target = locate(src), locate(dst)
    store = source.storage.store
    if store.endpoint != target.storage.store.endpoint:
        raise UnsupportedError(f"{text(src)!r} and {text(dst)!r} are in different stores: copy it")
    existing = target.find(fresh=True, stored=True)
    if existing and not overwrite:
        raise os_error(errno.EEXIST, text(dst))
    _require_parent(source)  # In this order, the first error is the one that rename(2) gives.
    _require_parent(target)
    if source.is_local:
        changes.rename(store, source.path, target.path)
        return
    found = source.find(fresh=True)
    if found is None:
        raise not_found(text(src))
    if source.path == target.path:
        return
    if source.is_bucket or source.path == store.backend.root:
        raise ValueError(f"{text(src)!r} cannot be renamed: name what is in it")
    if found.is_dir and target.path.startswith(source.path + "/"):
        raise ValueError(f"cannot move {text(src)!r} into itself, to {text(dst)!r}")
    if existing and existing.is_dir != found.is_dir:
        raise os_error(errno.EISDIR if existing.is_dir else errno.ENOTDIR, text(dst))
    if existing and existing.is_dir and target.children():
        raise os_error(errno.ENOTEMPTY, text(dst))
    # A store that can rename does so only for a plain overwrite.
    plain = overwrite or found.is_dir or Capability.RENAME in store.capabilities
    transfer = Transfer(source.storage, target.storage, OVERWRITE if plain else CREATE)
    transfer.move([source.location], [target.location], found.is_dir, None)
