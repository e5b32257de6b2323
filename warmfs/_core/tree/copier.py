"""Copying files, within one store or between any two. Uploads and downloads are copies too."""

import mimetypes
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from queue import SimpleQueue

from warmfs._core.read.copying import read_for_copy
from warmfs._core.read.slices import restarting
from warmfs._core.storage import OVERWRITE, Storage, WriteOptions
from warmfs._core.tree import changes
from warmfs._core.tree.links import warn_skipped
from warmfs._core.tree.namespace import bulk
from warmfs._core.tree.paths import Location, ancestors, basename, parent
from warmfs._core.tree.plan import Locations, Pair, Planner, check_distinct
from warmfs._core.tree.progress import SILENT, Progress
from warmfs._core.write.file import WriteFile
from warmfs._core.write.upload import denial_as_error
from warmfs.plugins import Capability, FileStat, WriteRequest

# A copy inside a store keeps these details, even if its bytes have to pass through this process.
_KEPT_BY_COPIES = ("metadata", "content_settings")
_FILES_IN_FLIGHT = 32
# Each large file brings its own parallel requests, and the buffers that go with them.
_LARGE_FILE = 8 * 1024 * 1024
_LARGE_FILES_IN_FLIGHT = 4


def _names_a_type(local: str, target: str) -> bool:
    """Whether a local file's name tells a content type that the target's name may not."""
    if basename(local) == basename(target):
        return False
    kind, compression = mimetypes.guess_type(local)
    return kind not in (None, "application/octet-stream") and not compression


class _Stopped(Exception):
    """Another file of the transfer has failed, or the caller was interrupted."""


class Copier:
    """The copying of one call. Each target appears whole or not at all."""

    def __init__(
        self,
        source: Storage,
        target: Storage,
        options: WriteOptions = OVERWRITE,
        progress: Progress = SILENT,
    ) -> None:
        """`options` are for writing each target. Inside a transaction, the targets join it."""
        target.store.require(Capability.WRITE, "writing")
        self._source, self._target = source, target
        self._options = options
        self._progress = progress
        self._planner = Planner(source, target)
        self._deferred = target.is_deferring
        same_identity = source.store.identity == target.store.identity
        on_server = self._planner.same_store and same_identity
        self._server_side = target.store.capabilities if on_server else Capability.NONE
        """What the store can do for this transfer by itself."""
        self._stopped = False
        self._running: set[threading.RLock] = set()
        """Each file that is being copied holds a lock, so that the caller can wait for it."""
        self._writers: set[WriteFile] = set()
        self._large_slots: SimpleQueue[None] = SimpleQueue()
        for _ in range(_LARGE_FILES_IN_FLIGHT):
            self._large_slots.put(None)

    def copy(
        self,
        sources: Locations,
        targets: Locations,
        recursive: bool = False,
        maxdepth: int | None = None,
        ignore_missing: bool = False,
        follow_links: bool = False,
    ) -> None:
        """Plan a copy and run it, and warn of what it skips. The progress counts files."""
        planner = Planner(
            self._source,
            self._target,
            recursive,
            maxdepth,
            ignore_missing=ignore_missing,
            follow_links=follow_links,
        )
        pairs = planner.plan(sources, targets)
        warn_skipped(planner.skipped)
        self.copy_pairs(pairs, ignore_missing)

    def copy_path(self, source: Location, target: Location) -> None:
        """Copy one file or directory to exactly that name. The progress counts its bytes."""
        pair = self._planner.pair(source, target)
        self._make_directories([pair])
        if not pair.source.is_dir:
            self._copy_file(pair, self._progress)

    def copy_pairs(self, pairs: Sequence[Pair], ignore_missing: bool = False) -> None:
        """Run a plan, in parallel. An error or an interrupt is raised once all files have ended."""
        files = [pair for pair in pairs if not pair.source.is_dir]
        self._make_directories(pairs)
        self._progress.set_total(len(files))
        copy = partial(self._copy_one_of_many, ignore_missing)
        serial = len(files) == 1 or self._deferred  # A transaction belongs to this thread.
        copied = []
        try:
            outcomes = map(copy, files) if serial else bulk.map(copy, files, _FILES_IN_FLIGHT)
            for done, pair in zip(outcomes, files, strict=True):
                self._progress.advance(int(done))
                if done:
                    copied.append(pair.target)
        except BaseException:
            self.stop()
            for lock in list(self._running):
                with lock:  # Wait until that file has aborted its write.
                    pass
            raise
        if not (self._stopped or self._deferred or ignore_missing):
            check_distinct(self._target, copied)

    def stop(self) -> None:
        """From any thread: start no more files, and abort each one at its next chunk."""
        self._stopped = True

    def discard_unfinished(self) -> None:
        """After `stop`, abort the open targets now, without waiting for their sources' reads."""
        for writer in list(self._writers):
            writer.discard()

    def _check_stopped(self) -> None:
        if self._stopped:
            raise _Stopped

    def _copy_one_of_many(self, ignore_missing: bool, pair: Pair) -> bool:
        """Returns whether the file is dealt with. An error, unless excused, stops the others."""
        # Re-entrant, because an interrupt may leave it held by the very thread that then waits.
        lock = threading.RLock()
        with lock:
            try:
                self._running.add(lock)
                with self._progress.for_file(pair.source.path, pair.target) as progress:
                    self._copy_file(pair, progress)
            except _Stopped:
                return False
            except BaseException as error:
                if isinstance(error, Exception) and self._progress.excuses(pair.source, error):
                    return False
                missing = isinstance(error, FileNotFoundError) and ignore_missing
                if not missing or self._source.names.find_file(pair.source.path):
                    self.stop()
                    raise
            finally:
                self._running.discard(lock)
        return True

    def _copy_file(self, pair: Pair, progress: Progress) -> None:
        self._check_stopped()
        if self._options == OVERWRITE and self._planner.is_itself(pair):
            return
        request = self._target.write_request(pair.target, self._options)
        if self._source.has_os_paths and _names_a_type(pair.source.path, pair.target):
            request = replace(request, _typed_like=pair.source.path)
        if Capability.COPY in self._server_side and request.mode != "append" and not self._deferred:
            if self._copy_on_server(pair, request, progress):
                return
            details = pair.source.details
            kept = {name: details[name] for name in _KEPT_BY_COPIES if name in details}
            request = replace(request, options={**kept, **request.options})
        with self._slot_for(pair.source):
            restarting(partial(self._copy_through_memory, pair, request, progress))

    @contextmanager
    def _slot_for(self, source: FileStat) -> Iterator[None]:
        """Limits how many large files are copied at once."""
        if source.size <= _LARGE_FILE:
            yield
            return
        # An interrupt here can lose a slot, but it also ends the transfer that owns the slots.
        self._large_slots.get()
        try:
            yield
        finally:
            self._large_slots.put(None)

    def _copy_on_server(self, pair: Pair, request: WriteRequest, progress: Progress) -> bool:
        """Returns False if the store declines."""
        store, planned = self._target.store, iter([pair.source])

        def copy() -> bool:
            # The first attempt copies the version in the plan, and later ones the current one.
            stat = next(planned, None) or store.stat(pair.source.path, pair.revision)
            progress.set_total(stat.size)
            try:
                with store.changing(pair.target), denial_as_error(pair.target):
                    if store.call(store.backend.copy, stat, request, pair.revision) is False:
                        return False
            except OSError:
                store.forget(stat.path, pair.revision)
                raise
            progress.set_done(stat.size)
            progress.copied(stat)
            return True

        return restarting(copy)

    def _copy_through_memory(self, pair: Pair, request: WriteRequest, progress: Progress) -> None:
        self._check_stopped()
        stat, chunks = read_for_copy(self._source.store, pair.source.path, pair.revision)
        with closing(chunks), self._target.open_writer(request, not self._deferred) as writer:
            try:
                self._writers.add(writer)
                self._check_stopped()
                progress.set_done(0)
                progress.set_total(stat.size)
                for data in chunks:
                    self._check_stopped()
                    writer.write(data)
                    progress.advance(len(data))
            finally:
                self._writers.discard(writer)
        progress.copied(stat)

    def _make_directories(self, pairs: Sequence[Pair]) -> None:
        names = self._target.names
        parents = {parent(pair.target) for pair in pairs}
        directories = {pair.target for pair in pairs if pair.source.is_dir}
        if names.real_directories:
            for path in sorted((parents | directories) - {""}):
                with denial_as_error(path):
                    changes.make_directories(names, path, True, as_parent=path not in directories)
        elif self._planner.same_store and Capability.MARKERS in names.store.capabilities:
            # An empty directory exists only if it has a marker.
            occupied = {above for pair in pairs for above in ancestors(pair.target)}
            for path in directories - occupied:
                if "/" in path:
                    with suppress(FileExistsError), denial_as_error(path):
                        changes.make_directory(names.store, path, {})
