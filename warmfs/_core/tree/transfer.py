"""Copying and moving, within one store or between any two. `get` and `put` are the same thing."""

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from fsspec.callbacks import DEFAULT_CALLBACK, Callback

from warmfs._core.read.slices import restarting
from warmfs._core.tree import changes
from warmfs._core.tree.namespace import bulk
from warmfs._core.tree.plan import Pair, Planner, is_list
from warmfs._core.write.file import denial_as_error
from warmfs.errors import UnsupportedError
from warmfs.front._base import REVISION_OPTIONS
from warmfs.front._writing import HINTS, Writing, check_mode
from warmfs.plugins import Capability, FileStat, WriteRequest

_CHUNK = 4 * 1024 * 1024
_FILES_IN_FLIGHT = 32
# Each large file brings its own parallel requests, and the buffers that go with them.
_LARGE_FILE = 8 * 1024 * 1024
_LARGE_FILES_IN_FLIGHT = 4


class _Stopped(Exception):
    """Another file of the transfer has failed, or its caller was interrupted."""


def stream(
    reader: Any, write: Callable[[Any], object], callback: Callback, stop: threading.Event
) -> None:
    callback.set_size(reader.size)
    while data := reader.read(_CHUNK):
        if stop.is_set():
            raise _Stopped
        write(data)
        callback.relative_update(len(data))


class Transfer:
    """One call's worth of copying. Each target appears whole or not at all."""

    def __init__(
        self,
        source: Writing,
        target: Writing,
        options: Mapping[str, Any],
        callback: Callback | None,
    ) -> None:
        """`options` are keywords for writing each target, `mode` among them, and those that name
        a revision of the source."""
        target._store.require(Capability.WRITE, "writing")
        self._source, self._target = source, target
        self._callback = callback or DEFAULT_CALLBACK
        self._options = {key: value for key, value in options.items() if key not in HINTS}
        self._mode = check_mode(self._options.pop("mode", "overwrite"))
        revision = {key: self._options.pop(key, None) for key in REVISION_OPTIONS}
        self._plain = self._mode == "overwrite" and not self._options
        self._deferred = target._intrans
        self._stop = threading.Event()
        self._large = threading.Semaphore(_LARGE_FILES_IN_FLIGHT)
        self._planner = Planner(source, target, revision=revision)
        same_caller = source._store.identity == target._store.identity
        inside = self._planner.same_store and same_caller
        self._server_side = target._store.capabilities if inside else Capability.NONE

    def copy(
        self,
        sources: Any,
        targets: Any,
        recursive: bool,
        maxdepth: int | None,
        ignore_missing: bool = False,
    ) -> None:
        """The callback counts files, and each of its branches the bytes of one."""
        planner = replace(
            self._planner, recursive=recursive, maxdepth=maxdepth, ignore_missing=ignore_missing
        )
        self._copy_all(planner.plan(sources, targets), ignore_missing)

    def copy_path(self, source: Any, target: Any) -> None:
        """One file or directory to exactly that name. The callback counts its bytes."""
        pair = self._planner.pair(source, target)
        self._make_directories([pair])
        if not pair.source.is_dir:
            self._copy_file(pair, self._callback)

    def move(self, sources: Any, targets: Any, recursive: bool, maxdepth: int | None) -> None:
        self._source._store.require(Capability.WRITE, "moving")
        self._deferred = False  # The sources go at once, so the targets cannot wait.
        planner = replace(self._planner, recursive=recursive, maxdepth=maxdepth, moving=True)
        if not (is_list(sources) or is_list(targets)) and maxdepth is None:
            found = self._source._expand(sources, False, None, True, planner.revision)
            named = not (found.globbed or found.revision)
            if named and self._move_whole(found.entries[0], sources, targets):
                return
        pairs = [pair for pair in planner.plan(sources, targets) if not planner.is_itself(pair)]
        for pair in pairs:
            planner.check_move(pair)
        if self._can_rename:
            self._make_directories([pair for pair in pairs if not pair.source.is_link])
            pairs = [p for p in pairs if _is_real_directory(p.source) or not self._rename(p)]
        for stat, _, _ in pairs:
            if stat.is_link and stat.is_dir:
                raise UnsupportedError(f"the link {stat.path!r} cannot be moved to another volume")
        self._copy_all(pairs)
        changes.remove_all(self._source._names, [pair.source for pair in pairs], [], [])

    def _copy_all(self, pairs: Sequence[Pair], ignore_missing: bool = False) -> None:
        files = [pair for pair in pairs if not pair.source.is_dir]
        self._make_directories(pairs)
        self._callback.set_size(len(files))

        def copy_one(pair: Pair) -> bool:
            try:
                with self._callback.branched(pair.source.path, pair.target) as child:
                    self._copy_file(pair, child)
            except _Stopped:
                return False
            except BaseException as error:
                gone = isinstance(error, FileNotFoundError) and ignore_missing
                if not gone or self._source._names.find_file(pair.source.path):
                    self._stop.set()
                    raise
            return True

        serial = len(files) == 1 or self._deferred  # A transaction belongs to this thread.
        running = _Running()
        job = partial(running.call, copy_one)
        try:
            for done in map(job, files) if serial else bulk.map(job, files, _FILES_IN_FLIGHT):
                self._callback.relative_update(int(done))
        except BaseException:
            self._stop.set()
            running.wait()  # Each aborts its write, so that nothing stays behind.
            raise

    def _copy_file(self, pair: Pair, callback: Callback) -> None:
        if self._stop.is_set():
            raise _Stopped
        if self._plain and self._planner.is_itself(pair):
            return
        request = self._target._write_request(pair.target, self._mode, self._options)
        if Capability.COPY in self._server_side and self._mode != "append" and not self._deferred:
            self._copy_inside(pair, request, callback)
        else:
            with self._large if pair.source.size > _LARGE_FILE else nullcontext():
                restarting(partial(self._stream, pair, request, callback))

    def _copy_inside(self, pair: Pair, request: WriteRequest, callback: Callback) -> None:
        store, planned = self._target._store, iter([pair.source])

        def copy() -> None:
            stat = next(planned, None) or store.stat(pair.source.path, pair.revision)
            callback.set_size(stat.size)
            try:
                with store.changing(pair.target), denial_as_error(pair.target):
                    store.call(store.backend.copy, stat, request, pair.revision)
            except OSError:
                store.forget(stat.path, pair.revision)
                raise
            callback.absolute_update(stat.size)

        restarting(copy)

    def _stream(self, pair: Pair, request: WriteRequest, callback: Callback) -> None:
        if self._stop.is_set():
            raise _Stopped
        with (
            self._source._open_reader(pair.source.path, pair.revision, _CHUNK) as reader,
            self._target._start_write(request, not self._deferred) as writer,
        ):
            callback.absolute_update(0)
            stream(reader, writer.write, callback, self._stop)

    def _make_directories(self, pairs: Sequence[Pair]) -> None:
        names = self._target._names
        parents = {pair.target.rpartition("/")[0] for pair in pairs}
        directories = {pair.target for pair in pairs if pair.source.is_dir}
        if names.real_directories:
            for path in sorted((parents | directories) - {""}):
                with denial_as_error(path):
                    changes.make_directories(names, path, True, as_parent=path not in directories)
        elif self._planner.same_store and Capability.MARKERS in names.store.capabilities:
            # Only a marker keeps an empty directory alive.
            occupied = {above for pair in pairs for above in changes.ancestors(pair.target)}
            for path in directories - occupied:
                if "/" in path:
                    with suppress(FileExistsError), denial_as_error(path):
                        changes.make_directory(names.store, path, {})

    @property
    def _can_rename(self) -> bool:
        return self._plain and Capability.RENAME in self._server_side

    def _move_whole(self, stat: FileStat, source: Any, target: Any) -> bool:
        """Move in one step if the store can. Refuses to move a directory into itself."""
        planner = self._planner
        if not planner.same_store:
            return False
        if stat.path == self._target._strip_protocol(target):
            return True
        if not (stat.is_dir or self._can_rename):
            return False
        pair = Pair(stat, planner.destination(stat.is_dir, stat.path, source, target))
        if planner.is_itself(pair):
            return True
        planner.check_move(pair)
        if not self._can_rename or (stat.is_dir and self._target._names.find_info(pair.target)):
            return False  # Two directories are merged file by file.
        return self._rename(pair)

    def _rename(self, pair: Pair) -> bool:
        store, source = self._target._store, pair.source.path
        self._make_directories([Pair(FileStat(source), pair.target)])
        rename = partial(store.backend.rename, source, pair.target)
        try:
            with denial_as_error(pair.target):
                changes.change_once(store, rename, FileNotFoundError, source, pair.target)
        except UnsupportedError:
            return False
        if pair.source.is_dir and not store.local:
            store.forget_all()
        return True


def _is_real_directory(stat: FileStat) -> bool:
    return stat.is_dir and not stat.is_link


class _Running:
    """Counts the calls that are under way."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._count = 0

    def call(self, function: Callable[[Pair], bool], pair: Pair) -> bool:
        with self._changed:
            self._count += 1
        try:
            return function(pair)
        finally:
            with self._changed:
                self._count -= 1
                self._changed.notify_all()

    def wait(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._count)
