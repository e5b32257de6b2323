"""One sync: list, plan, compare, copy, and then delete."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from errno import ENOTDIR
from functools import partial
from typing import NamedTuple

from warmfs._core.storage import Storage
from warmfs._core.tree.delete import Deletion, is_file_or_link
from warmfs._core.tree.links import Skipped
from warmfs._core.tree.namespace import bulk
from warmfs._core.tree.paths import join
from warmfs._core.tree.plan import Pair, Planner, check_distinct, flaw_of_name
from warmfs._core.tree.progress import SILENT, Progress
from warmfs._core.tree.sync.compare import File, have_same_content
from warmfs._core.tree.sync.digests import are_equal
from warmfs._core.tree.sync.exclusions import Exclusions
from warmfs._core.tree.sync.journal import Journal
from warmfs._core.tree.sync.listing import TreeLister
from warmfs._core.tree.sync.plan import Tree, pair_key, plan_sync
from warmfs._core.tree.transfer import Transfer
from warmfs.errors import DeleteError, os_error
from warmfs.plugins import FileStat

_IN_FLIGHT = 32
# A sync stops after this many, since the cause is then probably one that every file would meet,
# such as a full disk.
_MAX_FAILURES = 20


class Side(NamedTuple):
    """A directory in a store."""

    storage: Storage
    top: str

    def path(self, name: str) -> str:
        return join(self.top, name)

    def url(self, name: str) -> str:
        return self.storage.url(self.path(name))


class Options(NamedTuple):
    delete: bool = False
    exclude: Sequence[str] = ()
    follow_links: bool = False
    size_only: bool = False
    dry_run: bool = False


class Failure(NamedTuple):
    url: str
    outcome: str
    """What did not happen to it: "listed", "copied" or "deleted"."""
    cause: Exception


class Sync:
    """Creating one lists both sides and plans, and changes nothing. Then `compare`, and `run`.

    Creating it raises `FileNotFoundError` for a missing source, and `ValueError` for sides that
    overlap. Trouble with single files is collected in `failures`.
    """

    def __init__(self, source: Side, target: Side, options: Options) -> None:
        self._source, self._target, self._options = source, target, options
        self._planner = Planner(source.storage, target.storage)
        target.storage.write_request(target.top)  # Raises if the store is read-only.
        self._refuse_overlap()
        self._ours, self._theirs = self._list(Exclusions(options.exclude))
        subject = [(side.storage.store.endpoint, side.top) for side in (source, target)]
        self.journal = Journal(subject, writable=not options.dry_run)
        self.plan = plan_sync(
            self._ours,
            self._theirs,
            delete=options.delete,
            size_only=options.size_only,
            known_equal=self.journal.earlier,
            flaw_of=partial(flaw_of_name, target.storage),
        )
        self._refuse_harm_to_source()
        self.skipped = [Skipped(s.path, reason) for s, reason in self._ours.others.values()]
        self.failures = [
            Failure(side.url(name), "listed", error)
            for side, tree in ((source, self._ours), (target, self._theirs))
            for name, error in sorted(tree.unlisted.items())
        ]
        for name, reason in sorted(self.plan.refused.items()):
            self.failures.append(Failure(source.url(name), "copied", ValueError(reason)))
        self.copied: list[str] = []
        """Names. After a dry run, this and `deleted` hold what a real run would do."""
        self.deleted: list[FileStat] = []
        """The target's files and links that were deleted."""
        self._transfer: Transfer | None = None
        self._failed_copies: list[str] = []
        self._stopped = False

    @property
    def untried(self) -> int:
        """How many files were neither copied nor failed, because the run gave up."""
        return len(self.plan.copy) - len(self.copied) - len(self._failed_copies)

    def size_of(self, names: Iterable[str]) -> int:
        return sum(self._ours.files[name].size for name in names)

    def compare(self, progress: Progress = SILENT) -> None:
        """Decide the plan's undecided files. `progress.for_file` counts the bytes of each."""
        plan, names = self.plan, self.plan.undecided
        answers = bulk.map(partial(self._is_unchanged, progress), names, _IN_FLIGHT)
        for name, unchanged in zip(names, answers, strict=True):
            if unchanged:
                plan.unchanged.append(name)
            else:
                plan.copy[name] = "changed"
        plan.undecided = []

    def run(self, progress: Progress = SILENT) -> None:
        """Carry out the plan. `progress.for_file` counts the bytes of each file."""
        plan = self.plan
        assert not plan.undecided
        # What was in the way may be a link, through which a copy would leave the target.
        if not self._delete(plan.delete_first):
            return
        self._copy(progress)
        if plan.delete_last and self.failures:
            plan.deletes_withheld = "not every file was copied"
        else:
            self._delete(plan.delete_last)
        ours, theirs = self._ours.files, self._theirs.files
        self.journal.compact(pair_key(name, ours[name], theirs[name]) for name in plan.unchanged)

    def stop(self) -> None:
        """As `Transfer.stop`. No deleting starts afterwards."""
        self._stopped = True
        if self._transfer:
            self._transfer.stop()

    def discard_unfinished(self) -> None:
        if self._transfer:
            self._transfer.discard_unfinished()

    def _list(self, exclusions: Exclusions) -> tuple[Tree, Tree]:
        source, target = self._source, self._target
        lister = TreeLister(*source, exclusions, follow_links=self._options.follow_links)
        target_lister = TreeLister(*target, exclusions, is_target=True)
        listing_target = bulk.submit(partial(self._list_target, target_lister))
        ours = lister.scan()
        if not (ours.files or ours.directories or source.storage.names.info(source.top).is_dir):
            raise os_error(ENOTDIR, source.top)
        theirs = listing_target.result()
        if self._options.delete and theirs.directories.keys() - ours.directories.keys():
            target_lister.add_folders()  # Or they would outlive the files that are deleted.
        if source.storage.files_hide_directories:
            # A listing that leaves out "p/q" beside "p" must not get the target's "p/q" deleted.
            for name in ours.files.keys() & theirs.directories.keys() - ours.directories.keys():
                lister.scan(name)
        return ours, theirs

    def _list_target(self, lister: TreeLister) -> Tree:
        try:
            return lister.scan()
        except FileNotFoundError:
            return lister.tree

    def _refuse_overlap(self) -> None:
        source, target, planner = self._source, self._target, self._planner
        if any(side.storage.has_buckets and not side.top for side in (source, target)):
            raise ValueError("name a bucket, or a directory in one")
        if not planner.same_store:
            return
        first, second = sorted(join(planner.real_path(s.top), "") for s in (source, target))
        if second.startswith(first):
            raise ValueError(f"{source.url('')} and {target.url('')} overlap")

    def _refuse_harm_to_source(self) -> None:
        """The sides can also overlap through a link, or through two addresses of one store."""
        sources = [*self._ours.files.values(), *self._ours.directories.values()]
        if self._planner.same_store and self._source.storage.has_os_paths:
            inside = join(os.path.realpath(self._target.top), "")
            for stat in sources:
                if stat.is_link and join(os.path.realpath(stat.path), "").startswith(inside):
                    raise ValueError(f"the link {stat.path} leads into the target")
        if to_delete := self.plan.delete_first + self.plan.delete_last:
            files = {(s.path, s.version, s.mtime_ns) for s in self._ours.files.values()}
            for stat in to_delete:
                if (stat.path, stat.version, stat.mtime_ns) in files:
                    raise ValueError(f"both stores seem to hold the very file {stat.path!r}")

    def _is_unchanged(self, progress: Progress, name: str) -> bool:
        ours = File(self._source.storage, self._ours.files[name])
        theirs = File(self._target.storage, self._theirs.files[name])
        try:
            with progress.for_file(ours.stat.path, theirs.stat.path) as counter:
                unchanged = have_same_content(ours, theirs, counter)
                counter.set_done(ours.stat.size)
        except TimeoutError:
            raise
        except OSError:  # The target may be unreadable. If the source is, the copy will say so.
            return False
        if unchanged:
            self.journal.add(pair_key(name, ours.stat, theirs.stat))
        return unchanged

    def _copy(self, progress: Progress) -> None:
        target, plan = self._target, self.plan
        if self._options.dry_run:
            self.copied += plan.copy
            return
        pairs = [Pair(self._ours.directories[name], target.path(name)) for name in plan.directories]
        pairs += [Pair(self._ours.files[name], target.path(name)) for name in plan.copy]
        if target.storage.names.real_directories:
            pairs.append(Pair(FileStat(self._source.top, is_dir=True), target.top))
        watcher = _Watcher(progress, self._note_copy, self._note_failure)
        self._transfer = Transfer(self._source.storage, target.storage, progress=watcher)
        if not self._stopped:
            self._transfer.copy_pairs(pairs)
            check_distinct(target.storage, map(target.path, [*self.copied, *plan.unchanged]))

    def _note_copy(self, path: str, source: FileStat) -> None:
        name, storage = path[len(self._target.path("")) :], self._target.storage
        self.copied.append(name)
        if not source.size or (self._planner.same_store and self._ours.files[name].checksum):
            return  # The next listings will show that the two are equal.
        with suppress(OSError):
            ours = File(self._source.storage, source)
            theirs = File(storage, storage.store.stat(path))
            if (
                source.size == theirs.stat.size
                and are_equal(ours.digests, theirs.digests) is not False
            ):
                self.journal.add(pair_key(name, source, theirs.stat))

    def _note_failure(self, source: FileStat, error: Exception) -> None:
        self.failures.append(Failure(self._source.storage.url(source.path), "copied", error))
        self._failed_copies.append(source.path)
        if len(self._failed_copies) >= _MAX_FAILURES:
            self.stop()

    def _delete(self, entries: list[FileStat]) -> bool:
        """Returns whether all are gone."""
        if self._stopped:
            return False
        left: dict[str, OSError] = {}
        if entries and not self._options.dry_run:
            deletion = Deletion(self._target.storage, keep_buckets=True)
            deletion.add_entries(entries)
            with suppress(DeleteError):
                deletion.run()
            left = dict(deletion.failures)
        self.failures += [Failure(self._target.storage.url(p), "deleted", left[p]) for p in left]
        self.deleted += [s for s in entries if is_file_or_link(s) and s.path not in left]
        return not left


class _Watcher(Progress):
    """Tells a sync how each file of its transfer ends."""

    def __init__(
        self,
        shown: Progress,
        on_copy: Callable[[str, FileStat], None],
        on_failure: Callable[[FileStat, Exception], None],
    ) -> None:
        self._shown, self._on_copy, self._on_failure = shown, on_copy, on_failure

    def excuses(self, source: FileStat, error: Exception) -> bool:
        if excused := isinstance(error, OSError | ValueError):
            self._on_failure(source, error)
        return excused

    @contextmanager
    def for_file(self, source: str, target: str) -> Iterator[Progress]:
        with self._shown.for_file(source, target) as shown:
            yield _FileWatcher(shown, partial(self._on_copy, target))


class _FileWatcher(Progress):
    def __init__(self, shown: Progress, on_copy: Callable[[FileStat], None]) -> None:
        self._shown, self._on_copy = shown, on_copy

    def set_done(self, done: int) -> None:
        self._shown.set_done(done)

    def advance(self, count: int) -> None:
        self._shown.advance(count)

    def copied(self, source: FileStat) -> None:
        self._on_copy(source)
