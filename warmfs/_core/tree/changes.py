"""Changes to one name: creating or removing a directory, renaming, and setting metadata."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from errno import EEXIST, ENOTDIR, ENOTEMPTY
from functools import partial
from typing import Any

from warmfs._core.store import Store
from warmfs._core.tree.namespace import Namespace
from warmfs._core.tree.paths import parent
from warmfs._core.tree.visible import VisibleNamespace
from warmfs._core.write.upload import denial_as_error
from warmfs.errors import TransientError, os_error
from warmfs.plugins import Capability


def change_once(
    store: Store, operation: Callable[[], None], already_done: type[OSError], *paths: str
) -> None:
    """Run a change to `paths` that is not idempotent, with retries.

    If a reply is lost, the retry finds the change made and raises `already_done`. That counts as
    success, but only on a retry.
    """
    retried = False

    def attempt() -> None:
        nonlocal retried
        try:
            operation()
        except TransientError as error:
            retried |= error.sent
            raise
        except already_done:
            if not retried:
                raise

    with store.changing(*paths):
        store.call(attempt)


def make_directory(store: Store, path: str, options: Mapping[str, Any]) -> None:
    """Create one real directory, marker or bucket. `FileExistsError` if it is there."""
    store.require(Capability.WRITE, "creating directories")
    create = partial(store.backend.make_directory, path, options)
    change_once(store, create, FileExistsError, path)


def make_directories(names: Namespace, path: str, exist_ok: bool, as_parent: bool = False) -> None:
    """Create a real directory and its missing parents. On an object store, do nothing.

    A file in the way is `FileExistsError`, or `NotADirectoryError` with `as_parent`.
    """
    names.store.require(Capability.WRITE, "creating directories")
    if not names.real_directories:
        return
    try:
        try:
            make_directory(names.store, path, {})
        except FileNotFoundError:
            if not parent(path):
                raise
            make_directories(names, parent(path), exist_ok=True, as_parent=True)
            make_directory(names.store, path, {})
    except OSError as error:
        # A read-only parent may refuse before it says that the directory is there.
        existing = names.find_info(path)
        if existing is None:
            raise
        if not (exist_ok and existing.is_dir):
            raise os_error(ENOTDIR if as_parent else EEXIST, path) from error


def makedirs(names: VisibleNamespace, path: str, exist_ok: bool) -> None:
    """As `make_directories`, but this process then sees the directory in an object store too."""
    make_directories(names, path, exist_ok)
    if not names.real_directories:
        names.remember(path)


def mkdir(
    names: VisibleNamespace,
    path: str,
    *,
    parents: bool,
    exist_ok: bool = False,
    marker: bool = False,
    options: Mapping[str, Any] = {},
) -> None:
    """Create a real directory or a bucket. Inside a bucket, only a `marker` is stored."""
    store, top_level = names.store, "/" not in path
    store.require(Capability.WRITE, "creating directories")
    if names.real_directories:
        if parents and parent(path):
            make_directories(names, parent(path), exist_ok=True, as_parent=True)
    elif not path:
        raise os_error(EEXIST, path)
    elif marker or (top_level and Capability.MARKERS in store.capabilities):
        store.require(Capability.MARKERS, "an empty directory")
        options = {name: value for name, value in options.items() if name != "mode"}
        # pyarrow "creates" the bucket that it writes to, and may lack the right to create one.
        if parents and top_level and (found := names.find_info(path)) and found.is_dir:
            return
    else:
        names.remember(path)
        return
    try:
        make_directory(store, path, options)
    except FileExistsError:
        if not (exist_ok and names.find_info(path, slash=True)):
            raise


def rmdir(names: VisibleNamespace, path: str) -> None:
    """Remove a directory, or raise if it is not empty."""
    names.store.require(Capability.WRITE, "removing directories")
    if not names.real_directories:
        names.store.forget(path)
        children = names.ls(path, fresh=True)
        if children:
            raise os_error(ENOTDIR if children[0].path == path else ENOTEMPTY, path)
    if not names.was_made(path):
        remove_directory(names.store, path)
    elif Capability.MARKERS in names.store.capabilities:
        with suppress(FileNotFoundError):  # It may have a marker as well.
            remove_directory(names.store, path)
    names.forget(path)


def remove_directory(store: Store, path: str) -> None:
    """Remove one real directory, marker or bucket, without a look inside."""
    change_once(store, partial(store.backend.remove_directory, path), FileNotFoundError, path)


def rename(store: Store, source: str, target: str) -> None:
    """The backend's atomic rename. `UnsupportedError` if it cannot rename this pair."""
    operation = partial(store.backend.rename, source, target)
    change_once(store, operation, FileNotFoundError, source, target)


def set_metadata(
    store: Store, path: str, changes: Mapping[str, str | None], options: Mapping[str, Any]
) -> None:
    """Change a file's user metadata. None removes a key."""
    store.require(Capability.METADATA, "metadata")
    with store.changing(path), denial_as_error(path):
        store.call(store.backend.set_metadata, path, changes, options)
