"""What callers use to copy or move. It adds moves to `copier.py`, which does the copying."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import chain

from warmfs._core.read.copying import Chunks, read_for_copy
from warmfs._core.read.slices import restarting
from warmfs._core.storage import OVERWRITE
from warmfs._core.store import Store
from warmfs._core.tree import changes
from warmfs._core.tree.copier import Copier
from warmfs._core.tree.delete import Deletion, is_file_or_link
from warmfs._core.tree.paths import Location, ancestors, object_key, parent
from warmfs._core.tree.plan import Locations, Pair
from warmfs._core.tree.progress import SILENT, Progress
from warmfs._core.write.upload import denial_as_error
from warmfs.errors import UnsupportedError, changed
from warmfs.plugins import Capability, FileStat


class Transfer(Copier):
    """The copying or moving of one call."""

    def move(
        self, sources: Locations, targets: Locations, recursive: bool, maxdepth: int | None
    ) -> None:
        """Rename where the store can. Otherwise copy everything, and then delete the sources."""
        self._source.store.require(Capability.WRITE, "moving")
        if (
            isinstance(sources, Location)
            and isinstance(targets, Location)
            and maxdepth is None
            and self._move_whole(sources, targets, recursive)
        ):
            return
        planner = replace(self._planner, recursive=recursive, maxdepth=maxdepth, moving=True)
        only = _only_pair(sources, targets)
        if only and self._can_move and maxdepth is None and self._move_one(planner.pair(*only)):
            return
        self.move_pairs(planner.plan(sources, targets))

    def move_trees(self, pairs: Sequence[Pair]) -> None:
        """Run a plan in which each directory comes with all that it holds. Buckets stay.

        A directory is renamed in one step, if the store can and its target does not exist yet.
        """
        directories = {pair.source.path for pair in pairs if pair.source.is_dir}
        if self._can_move and len(pairs) == 1 and not directories and self._move_one(pairs[0]):
            return
        renamed = {
            source.path
            for source, target, _ in pairs
            if source.is_dir
            and parent(source.path) not in directories
            and not (self._stopped or source.is_link or self._source.is_bucket(source.path))
            and self._move_whole(Location.of(source.path, slash=True), Location.of(target), True)
        }
        # A file that shares the name of a directory is not inside it.
        rest = [pair for pair in pairs if renamed.isdisjoint(ancestors(object_key(pair.source)))]
        self.move_pairs(rest, keep_buckets=True)

    def move_pairs(self, pairs: Sequence[Pair], keep_buckets: bool = False) -> None:
        """Run the plan of a move. With `keep_buckets`, a bucket that is moved stays, empty."""
        self._source.store.require(Capability.WRITE, "moving")
        self._deferred = False  # The sources are deleted at once, so the targets cannot wait.
        planner = self._planner
        pairs = [pair for pair in pairs if not planner.is_itself(pair)]
        for pair in pairs:
            planner.check_move(pair)
        if self._can_rename:
            self._make_directories([pair for pair in pairs if not pair.source.is_link])
            pairs = [p for p in pairs if not (is_file_or_link(p.source) and self._rename(p))]
        for stat, _, _ in pairs:
            if stat.is_link and stat.is_dir:
                raise UnsupportedError(f"the link {stat.path!r} cannot be moved to another volume")
        self.copy_pairs(pairs)
        if self._stopped:  # Some sources have no copy.
            return
        deletion = Deletion(self._source, keep_buckets=keep_buckets)
        deletion.add_entries(pair.source for pair in pairs)
        deletion.run()

    @property
    def _can_rename(self) -> bool:
        return self._options == OVERWRITE and Capability.RENAME in self._server_side

    @property
    def _can_move(self) -> bool:
        """Whether the backend can move some files and directories without a general rename."""
        allowed = Capability.WRITE in self._server_side and self._options.mode != "append"
        return allowed and self._target.store.backend._has_moves

    def _move_whole(self, source: Location, target: Location, recursive: bool) -> bool:
        """Move in one step if the store can. Refuses to move a directory into itself."""
        planner, found = self._planner, self._source.names.expand(source, fresh=True)
        if found.globbed or found.revision or not planner.same_store:
            return False
        stat = found.entries[0]
        if stat.path == target.literal:
            return True
        if not (stat.is_dir or self._can_rename or self._can_move):
            return False
        pair = Pair(stat, planner.destination(stat.is_dir, stat.path, source, target))
        if planner.is_itself(pair):
            return True
        planner.check_move(pair)
        if self._can_move:
            # A recursive move of a file takes along a directory of the same name, which needs
            # a plan.
            hidden = (
                recursive
                and not stat.is_dir
                and self._source.names.find_info(stat.path, slash=True)
            )
            return not hidden and self._move_on_server(pair)
        if not self._can_rename or (stat.is_dir and self._target.names.find_info(pair.target)):
            return False  # Two directories are merged file by file.
        return self._rename(pair)

    def _move_one(self, pair: Pair) -> bool:
        if self._planner.is_itself(pair):
            return True
        self._planner.check_move(pair)
        return self._move_on_server(pair)

    def _move_on_server(self, pair: Pair) -> bool:
        """Returns False if the store declines, and nothing has moved."""
        store, source = self._target.store, pair.source
        request, maybe_moved = self._target.write_request(pair.target, self._options), True
        try:
            with store.changing(source.path, pair.target), denial_as_error(pair.target):
                maybe_moved = store.call(store.backend._move, source, request)
        finally:
            if maybe_moved and source.is_dir:
                store.forget_all()  # Every name below the directory has changed.
        if maybe_moved and source.is_dir:
            self._source.visible.forget(source.path)
        return maybe_moved

    def _rename(self, pair: Pair) -> bool:
        """Returns False if the store cannot rename this pair, as between two volumes."""
        if self._stopped:
            return False
        store, source = self._target.store, pair.source.path
        self._make_directories([Pair(FileStat(source), pair.target)])
        try:
            with denial_as_error(pair.target):
                changes.rename(store, source, pair.target)
        except UnsupportedError:
            return False
        if pair.source.is_dir and not store.local:
            store.forget_all()  # Every name below the directory has changed.
        return True


def _only_pair(sources: Locations, targets: Locations) -> tuple[Location, Location] | None:
    """Two lists of one name each, which is how a caller asks for exactly that target."""
    if (
        isinstance(sources, list)
        and isinstance(targets, list)
        and len(sources) == len(targets) == 1
    ):
        return sources[0], targets[0]
    return None


def copy_to_stream(
    store: Store,
    source: Location,
    write: Callable[[bytes], object],
    progress: Progress = SILENT,
    if_version: str | None = None,
) -> None:
    """Pass a file's bytes to `write`. Only the first read is retried: a write cannot be undone."""
    path, revision = source.path, source.revision

    def start() -> tuple[FileStat, bytes, Chunks]:
        stat, chunks = read_for_copy(store, path, revision)
        return stat, next(chunks, b""), chunks

    if if_version is not None:
        store.forget(path, revision)
    stat, first, rest = restarting(start)
    with closing(rest):
        if if_version is not None:
            # The reply to a read of an empty file may not name its version.
            current = stat if stat.size else store.stat(path, revision)
            if (current.version, current.size) != (if_version, stat.size):
                raise changed(path)
        progress.set_total(stat.size)
        for data in chain([first], rest) if first else ():
            write(data)
            progress.advance(len(data))
