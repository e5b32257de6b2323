"""Deleting files and trees."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from errno import EISDIR
from functools import partial

from warmfs._core.storage import Storage
from warmfs._core.store import Store
from warmfs._core.tree.changes import change_once, remove_directory
from warmfs._core.tree.namespace import Expansion, bulk
from warmfs._core.tree.paths import Location, ancestors, basename, object_key, parent
from warmfs._core.tree.progress import SILENT, Progress
from warmfs.errors import DeleteError, TransientError, not_found, os_error
from warmfs.plugins import Capability, FileStat

_BATCH = 100  # The most that `Backend.delete_many` takes.
_IN_FLIGHT = 32

Failures = list[tuple[str, OSError]]


def is_file_or_link(stat: FileStat) -> bool:
    """A link to a directory is deleted as a file is, and what it points to stays."""
    return stat.is_link or not stat.is_dir


def refuse_root(storage: Storage, given: str) -> None:
    """Refuse the root, and the empty path, which a local disk reads as the working directory."""
    if not given or storage.normalize(given) == storage.root:
        raise ValueError(f"refusing to remove {given!r}: name what is to go")


def delete_file(storage: Storage, location: Location) -> None:
    """Delete one file, link or kept version. A directory is `IsADirectoryError`."""
    names, store = storage.visible, storage.store
    path, revision = location.path, location.revision
    if location.slash:
        names.info(path, revision, slash=True)  # Raises if it is missing, or is a file.
        raise os_error(EISDIR, path.removesuffix("/") + "/")
    store.require(Capability.WRITE, "deleting")
    try:
        with store.changing(path, revision=revision):
            change_once(store, partial(store.backend.delete, path, revision), FileNotFoundError)
    except FileNotFoundError:
        if not (names.real_directories or revision):
            with suppress(PermissionError, NotADirectoryError):
                names.info(path, slash=True)  # If the bucket is missing, this error names it.
                raise os_error(EISDIR, path) from None
        raise
    names.forget(path)  # An earlier `makedirs` of this name must not now show as a directory.


def delete_paths(
    storage: Storage, locations: Sequence[Location], recursive: bool, maxdepth: int | None
) -> None:
    """Delete paths and patterns. One that is missing is an error only if it is the only one."""
    deletion = Deletion(storage, recursive=recursive, maxdepth=maxdepth)
    alone = len(locations) == 1

    def add(location: Location) -> None:
        path = location.path
        try:
            if location.revision is None and (recursive or storage.visible.is_pattern(path)):
                deletion.add(location)
            elif alone or location.revision or location.slash:
                delete_file(storage, location)
            else:
                deletion.add_entries([FileStat(path)])  # A batch needs no stat of each name.
        except OSError as error:
            if alone:
                raise
            if not isinstance(error, FileNotFoundError):
                deletion.add_failure(path, error, is_dir=recursive)

    for _ in map(add, locations) if alone else bulk.map(add, locations, _IN_FLIGHT):
        pass
    deletion.run()


class Deletion:
    """Collects what is to be deleted from one store, and then deletes as much of it as it can.

    Several threads may add at once. Nothing is deleted until `run`, which is called once.
    """

    def __init__(
        self,
        storage: Storage,
        *,
        recursive: bool = False,
        maxdepth: int | None = None,
        keep_buckets: bool = False,
    ) -> None:
        """With `keep_buckets`, a bucket is emptied and stays."""
        self._storage = storage
        self._recursive, self._maxdepth = recursive, maxdepth
        self._whole_trees = recursive and maxdepth is None
        self._keep_buckets = keep_buckets
        self._entries: list[FileStat] = []
        self._revisions: list[Location] = []
        self._spared: set[str] = set()
        self._failed_files: Failures = []
        self._failed_directories: Failures = []

    @property
    def failures(self) -> Failures:
        """What could not be deleted or listed, without the directories that stay as a result."""
        return self._failed_files + self._failed_directories

    def add(self, location: Location, literal: bool = False) -> list[FileStat]:
        """Add what a path or pattern stands for now, and return that.

        Directories count only if all that they hold is deleted too. With `literal`, the path is
        never a pattern. Raises `FileNotFoundError` if it stands for nothing.
        """
        found = self._expand(location, literal)
        if location.revision:
            self._revisions.append(location)
            return found.entries
        path = location.path
        if found.globbed and path.count("/") == 1:
            # "bucket/**" matches the bucket too, but whoever writes that means to empty it.
            self._spared.add(path.removesuffix("/**"))
        entries = [stat for stat in found.entries if self._whole_trees or not stat.is_dir]
        self.add_entries(entries)
        return entries

    def add_entries(self, entries: Iterable[FileStat]) -> None:
        """Add exactly these files and directories."""
        self._entries.extend(list(entries))

    def add_failure(self, path: str, error: OSError, is_dir: bool = True) -> None:
        """Count `path` as left behind, which keeps the directories above it too."""
        (self._failed_directories if is_dir else self._failed_files).append((path, error))

    def run(self, progress: Progress = SILENT) -> None:
        """Delete, and raise `DeleteError` if anything remains. `progress` counts files."""
        self._storage.store.require(Capability.WRITE, "deleting")
        for location in dict.fromkeys(self._revisions):
            try:
                delete_file(self._storage, location)
            except OSError as error:
                self.add_failure(location.literal, error, is_dir=False)
            progress.advance(1)
        self._delete(self._entries, progress)
        if self._whole_trees and self._storage.files_hide_directories:
            self._delete_hidden()

    def _expand(self, location: Location, literal: bool) -> Expansion:
        names, path = self._storage.visible, location.path
        if self._whole_trees:
            names = names.with_folders()
        names.store.forget(path)
        if names.real_directories and not location.revision and self._is_link(path):
            return Expansion([FileStat(path)], globbed=False)
        if not literal:
            return names.expand(location, self._recursive, self._maxdepth, True, self.add_failure)
        if entries := names.find(path, self._maxdepth, "", location.slash, True, self.add_failure):
            return Expansion(entries, globbed=False)
        raise not_found(path)

    def _is_link(self, path: str) -> bool:
        names = self._storage.visible
        if stat := names.find_info(path):
            return stat.is_link
        # Only a listing shows a link that leads nowhere.
        with suppress(FileNotFoundError, NotADirectoryError):
            siblings = names.descend(parent(path) or self._storage.root, 1, basename(path), True)
            return any(each.path == path for each in siblings)
        return False

    def _delete(self, entries: Sequence[FileStat], progress: Progress) -> None:
        store = self._storage.store
        files = sorted({stat.path for stat in entries if is_file_or_link(stat)})
        size = _BATCH if Capability.DELETE_MANY in store.capabilities else 1
        batches = [files[start : start + size] for start in range(0, len(files), size)]
        results = bulk.map(partial(_delete_batch, store), batches, _IN_FLIGHT)
        for batch, failed in zip(batches, results, strict=True):
            self._failed_files += failed
            progress.advance(len(batch))
        left = self._delete_directories([stat for stat in entries if not is_file_or_link(stat)])
        for stat in entries:
            if stat.path not in left and stat.path not in self._spared:
                self._storage.visible.forget(stat.path)
        if self._failed_files or left:
            failures = [*self._failed_files, *left.items()]
            raise DeleteError(len(self._failed_files), len(left), failures)

    def _delete_directories(self, entries: Iterable[FileStat]) -> dict[str, OSError]:
        """Delete them, deepest first. Returns those that remain, each with the reason."""
        left = dict(self._failed_directories)
        not_empty = {above: error for path, error in self.failures for above in ancestors(path)}

        def delete(path: str) -> None:
            try:
                remove_directory(self._storage.store, path)
            except FileNotFoundError:
                pass
            except OSError as error:
                left[path] = error
                self.add_failure(path, error)
                not_empty.update(dict.fromkeys(ancestors(path), error))

        levels: dict[int, dict[str, FileStat]] = {}
        for stat in entries:
            if not self._is_spared(stat.path):
                levels.setdefault(stat.path.count("/"), {})[stat.path] = stat
        for depth in sorted(levels, reverse=True):
            level = levels[depth]
            left.update({p: not_empty[p] for p in level if p in not_empty and p not in left})
            empty = [p for p, stat in level.items() if p not in left and self._is_stored(stat)]
            for _ in bulk.map(delete, empty, _IN_FLIGHT):
                pass
        return left

    def _delete_hidden(self) -> None:
        """List the deleted trees again, for names that a file hid until it was deleted."""
        deleted = self._entries
        directories = {stat.path for stat in deleted if stat.is_dir}
        tops = sorted(path for path in directories if parent(path) not in directories)

        def list_again(top: str) -> list[FileStat]:
            with suppress(FileNotFoundError):  # The bucket was deleted too.
                return self._storage.visible.descend(top, fresh=True)
            return []

        # Only what lay beneath a deleted file counts, or a busy writer could keep this going.
        while files := {stat.path for stat in deleted if not stat.is_dir}:
            deleted = [
                stat
                for listing in bulk.map(list_again, tops, _IN_FLIGHT)
                for stat in listing
                if not files.isdisjoint(ancestors(object_key(stat)))
            ]
            self._delete(deleted, SILENT)

    def _is_spared(self, directory: str) -> bool:
        return directory in self._spared or (
            self._keep_buckets and self._storage.is_bucket(directory)
        )

    def _is_stored(self, directory: FileStat) -> bool:
        """Whether there is something to delete: a real directory, a marker or a bucket."""
        if self._storage.visible.real_directories:
            return True
        if Capability.MARKERS not in self._storage.store.capabilities or not directory.path:
            return False
        return not directory.partial or "/" not in directory.path


def _delete_batch(store: Store, paths: list[str]) -> Failures:
    """Returns the files that remain. A retry repeats only those with a transient error."""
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
