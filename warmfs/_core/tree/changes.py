"""Creating directories, and removing files and directories."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from errno import EEXIST, EISDIR, ENOTDIR, ENOTEMPTY
from functools import partial
from typing import Any

from warmfs._core.store import Store
from warmfs._core.tree.namespace import Namespace, bulk
from warmfs.errors import DeleteError, TransientError, os_error
from warmfs.plugins import Capability, FileStat

_BATCH = 100
_IN_FLIGHT = 32

Failures = list[tuple[str, OSError]]


def change_once(
    store: Store, operation: Callable[[], None], own_success: type[OSError], *paths: str
) -> None:
    """Run a change with retries. After a lost reply, `own_success` means that it went through."""
    retried = False

    def attempt() -> None:
        nonlocal retried
        try:
            operation()
        except TransientError:
            retried = True
            raise
        except own_success:
            if not retried:
                raise

    with store.changing(*paths):
        store.call(attempt)


def make_directory(store: Store, path: str, options: Mapping[str, Any]) -> None:
    store.require(Capability.WRITE, "creating directories")
    create = partial(store.backend.make_directory, path, options)
    change_once(store, create, FileExistsError, path)


def make_directories(names: Namespace, path: str, exist_ok: bool, as_parent: bool = False) -> None:
    """Create a real directory and its missing parents."""
    try:
        try:
            make_directory(names.store, path, {})
        except FileNotFoundError:
            if not (parent := path.rpartition("/")[0]):
                raise
            make_directories(names, parent, exist_ok=True, as_parent=True)
            make_directory(names.store, path, {})
    except OSError as error:
        # A read-only parent may refuse before it says that the directory is there.
        existing = names.find_info(path)
        if existing is None:
            raise
        if not (exist_ok and existing.is_dir):
            raise os_error(ENOTDIR if as_parent else EEXIST, path) from error


def remove_file(names: Namespace, path: str, revision: str | None = None) -> None:
    store = names.store
    store.require(Capability.WRITE, "deleting")
    try:
        with store.changing(path, revision=revision):
            change_once(store, partial(store.backend.delete, path, revision), FileNotFoundError)
    except FileNotFoundError:
        with suppress(PermissionError):
            if not names.real_directories and not revision and names.find_info(path, slash=True):
                raise os_error(EISDIR, path) from None
        raise


def remove_directory(names: Namespace, path: str) -> None:
    """Remove an empty directory."""
    names.store.require(Capability.WRITE, "removing directories")
    if not names.real_directories:
        names.store.forget(path)
        children = names.ls(path, fresh=True)
        if children:
            raise os_error(ENOTDIR if children[0].path == path else ENOTEMPTY, path)
    _remove_directory(names.store, path)


def remove_all(
    names: Namespace, entries: Sequence[FileStat], refused: Failures, unlisted: Failures
) -> None:
    """Remove what can be removed of `entries`, then raise `DeleteError` if any remain.

    `refused` are files that are already known to remain, and `unlisted` directories.
    """
    store = names.store
    store.require(Capability.WRITE, "deleting")
    files = sorted({stat.path for stat in entries if not stat.is_dir or stat.is_link})
    size = _BATCH if Capability.DELETE_MANY in store.capabilities and len(files) > 1 else 1
    batches = [files[start : start + size] for start in range(0, len(files), size)]
    left = refused + [
        failure
        for failed in bulk.map(partial(_remove_batch, store), batches, _IN_FLIGHT)
        for failure in failed
    ]

    directories = {stat.path: stat for stat in entries if stat.is_dir and not stat.is_link}
    kept = dict(unlisted)
    blocked = {above: error for path, error in left + unlisted for above in ancestors(path)}

    def remove(path: str) -> None:
        try:
            _remove_directory(store, path)
        except FileNotFoundError:
            pass
        except OSError as error:
            kept[path] = error
            blocked.update(dict.fromkeys(ancestors(path), error))

    levels: dict[int, list[str]] = {}
    for path in directories:
        levels.setdefault(path.count("/"), []).append(path)
    for _, level in sorted(levels.items(), reverse=True):
        kept.update((path, blocked[path]) for path in level if path in blocked and path not in kept)
        stored = [p for p in level if p not in kept and _is_stored(names, directories[p])]
        for _ in bulk.map(remove, stored, _IN_FLIGHT):
            pass
    if left or kept:
        raise DeleteError(len(left), len(kept), [*left, *kept.items()])


def remove_uncovered(names: Namespace, removed: Sequence[FileStat]) -> None:
    """MinIO lists "p/q" only once the file "p" is gone, so look at the removed trees again."""
    directories = {stat.path for stat in removed if stat.is_dir}
    tops = sorted(path for path in directories if path.rpartition("/")[0] not in directories)

    def below_now(top: str) -> list[FileStat]:
        with suppress(FileNotFoundError):  # The bucket went too.
            return names.descend(top, fresh=True)
        return []

    # Only what lay beneath a removed file counts, or a busy writer could keep this going.
    while covers := {stat.path for stat in removed if not stat.is_dir}:
        found = [stat for part in bulk.map(below_now, tops, _IN_FLIGHT) for stat in part]
        removed = [
            stat
            for stat in found
            if not covers.isdisjoint(ancestors(stat.path + "/" * stat.is_dir))
        ]
        remove_all(names, removed, [], [])


def _is_stored(names: Namespace, directory: FileStat) -> bool:
    """Whether there is something to remove: a real directory, a marker or a bucket."""
    if names.real_directories:
        return True
    markers = Capability.MARKERS in names.store.capabilities
    return markers and bool(directory.path) and (not directory.partial or "/" not in directory.path)


def ancestors(path: str) -> list[str]:
    return [path[:index] for index, character in enumerate(path) if character == "/"]


def _remove_directory(store: Store, path: str) -> None:
    change_once(store, partial(store.backend.remove_directory, path), FileNotFoundError, path)


def _remove_batch(store: Store, paths: list[str]) -> Failures:
    errors: dict[str, OSError] = {}
    waiting = paths

    def attempt() -> None:
        nonlocal waiting
        if len(paths) == 1:
            with suppress(FileNotFoundError):
                store.backend.delete(paths[0])
            return
        failed = store.backend.delete_many(waiting)
        waiting = [path for path, error in failed.items() if isinstance(error, TransientError)]
        errors.update((path, error) for path, error in failed.items() if path not in waiting)
        if waiting:
            raise failed[waiting[0]]

    try:
        with store.changing(*paths):
            store.call(attempt)
    except OSError as error:
        errors.update(dict.fromkeys(waiting, error))
    return list(errors.items())
