"""Copying and moving, within one store or between any two. `get` and `put` are the same thing."""

import posixpath
import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from fsspec.callbacks import DEFAULT_CALLBACK, Callback
from fsspec.utils import common_prefix, stringify_path

from warmfs.errors import UnsupportedError
from warmfs.front import _changes
from warmfs.front._namespace import below, bulk, join
from warmfs.front._ranges import restarting
from warmfs.front._writer import denial_as_error
from warmfs.plugins import Capability, FileStat

if TYPE_CHECKING:
    from warmfs.front._filesystem import SyncFileSystem

_CHUNK = 4 * 1024 * 1024
_FILES_IN_FLIGHT = 32
# Each large file brings its own parallel requests, and the buffers that go with them.
_LARGE_FILE = 8 * 1024 * 1024
_LARGE_FILES_IN_FLIGHT = 4


class Pair(NamedTuple):
    source: FileStat
    target: str
    revision: str | None = None


class _Stopped(Exception):
    """The caller of a transfer was interrupted."""


def stream(
    reader: Any, write: Callable[[Any], object], callback: Callback, stop: threading.Event
) -> None:
    callback.set_size(reader.size)
    while data := reader.read(_CHUNK):
        if stop.is_set():
            raise _Stopped
        write(data)
        callback.relative_update(len(data))


@dataclass
class Transfer:
    source: "SyncFileSystem"
    target: "SyncFileSystem"
    options: Mapping[str, Any]
    """Keywords for opening each target, `mode` among them."""
    callback: Callback = DEFAULT_CALLBACK

    def __post_init__(self) -> None:
        options = dict(self.options)
        self._mode, self.options = options.pop("mode", "wb"), options
        self._fresh = False
        self._stop = threading.Event()
        self._large = threading.Semaphore(_LARGE_FILES_IN_FLIGHT)
        ours, theirs = self.source._store, self.target._store
        self._same_store = ours.endpoint == theirs.endpoint
        self._server_side = self._same_store and ours.identity == theirs.identity

    def plan(self, sources: Any, targets: Any, recursive: bool, maxdepth: int | None) -> list[Pair]:
        """Where each file and directory goes, by fsspec's rules. Refuses what would lose data."""
        if isinstance(targets, list | tuple):
            if not isinstance(sources, list | tuple):
                found = self.source._expand(sources, recursive, maxdepth, self._fresh).entries
                sources = [stat.path for stat in found if recursive or not stat.is_dir]
            if len(sources) != len(targets):
                raise ValueError(f"got {len(sources)} sources and {len(targets)} targets")
            pairs = list(bulk.map(self._pair, zip(sources, targets, strict=True), 64))
        elif isinstance(sources, list | tuple):
            expand = partial(
                self.source._expand, recursive=recursive, maxdepth=maxdepth, fresh=self._fresh
            )
            top = self.target._strip_protocol(targets)
            pairs = [
                Pair(stat, self._inside(top, stat.path.rpartition("/")[2], stat), found.revision)
                for found in bulk.map(expand, sources, 64)
                for stat in found.entries
                if not stat.is_dir
            ]
        else:
            pairs = self._plan_tree(sources, targets, recursive, maxdepth)
        self._check(pairs)
        return pairs

    def copy(self, pairs: Sequence[Pair], ignore_missing: bool = False) -> None:
        files = [pair for pair in pairs if not pair.source.is_dir]
        self._make_directories(pairs)
        self.callback.set_size(len(files))

        def copy_one(pair: Pair) -> None:
            with (
                suppress(*([FileNotFoundError] if ignore_missing else [])),
                self.callback.branched(pair.source.path, pair.target) as child,
            ):
                self.copy_file(pair, child)

        # A transaction belongs to the calling thread.
        serial = len(files) == 1 or self.target._intrans
        running = _Running()
        job = partial(running.call, copy_one)
        try:
            for _ in map(job, files) if serial else bulk.map(job, files, _FILES_IN_FLIGHT):
                self.callback.relative_update(1)
        except BaseException:
            self._stop.set()
            running.wait()  # Each aborts its write, so that nothing stays behind.
            raise

    def move(self, sources: Any, targets: Any, recursive: bool, maxdepth: int | None) -> None:
        self._fresh = True  # What is deleted must be what was copied.
        if not isinstance(sources, list | tuple) and not isinstance(targets, list | tuple):
            found = self.source._expand(sources, False, None, fresh=True)
            if not found.globbed:
                recursive = True  # As with `mv`, a directory that is named moves whole.
                if maxdepth is None and self._rename(found.entries[0], sources, targets):
                    return
        pairs = self.plan(sources, targets, recursive, maxdepth)
        pairs = [pair for pair in pairs if not self._is_itself(pair)]
        if any(pair.revision for pair in pairs):
            raise ValueError("a revision cannot be moved: copy it")
        if self.target._intrans:
            raise UnsupportedError("a move that must copy cannot be part of a transaction")
        links = [pair.source.path for pair in pairs if pair.source.is_link and pair.source.is_dir]
        if links:
            raise UnsupportedError(f"the link {links[0]!r} cannot be moved to another volume")
        self.copy(pairs)
        _changes.remove_all(self.source._names, [pair.source for pair in pairs], [], [])

    def copy_file(self, pair: Pair, callback: Callback) -> None:
        if self._is_itself(pair):
            return
        store = self.target._store
        inside = self._server_side and Capability.COPY in store.capabilities
        if inside and self._mode != "ab" and not self.target._intrans:
            stats = iter([pair.source])

            def copy() -> None:
                stat = next(stats, None) or store.stat(pair.source.path, pair.revision)
                request = self.target._write_request(pair.target, self._mode, self.options)
                callback.set_size(stat.size)
                try:
                    with store.changing(pair.target), denial_as_error(pair.target):
                        store.call(store.backend.copy, stat, request, pair.revision)
                except OSError:
                    store.forget(stat.path, pair.revision)
                    raise
                callback.absolute_update(stat.size)

            restarting(copy)
        elif pair.source.size > _LARGE_FILE:
            with self._large:
                restarting(partial(self._stream, pair, callback))
        else:
            restarting(partial(self._stream, pair, callback))

    def copy_path(self, source: Any, target: Any, options: Mapping[str, Any] = {}) -> None:
        """One file or directory to exactly that name, with `callback` counting its bytes."""
        pair = self._pair((source, target), options)
        self._make_directories([pair])
        if not pair.source.is_dir:
            self.copy_file(pair, self.callback)

    def _stream(self, pair: Pair, callback: Callback) -> None:
        if self._stop.is_set():
            raise _Stopped
        with (
            self.source._open_reader(pair.source.path, pair.revision, _CHUNK) as reader,
            self.target.open(pair.target, self._mode, **self.options) as writer,
        ):
            callback.absolute_update(0)
            stream(reader, writer.write, callback, self._stop)

    def _pair(self, paths: tuple[Any, Any], options: Mapping[str, Any] = {}) -> Pair:
        path, revision = self.source._locate(paths[0], options)
        if self._fresh:
            self.source._store.forget(path, revision)
        stat = self.source._names.info(path, revision)
        return Pair(stat, self.target._strip_protocol(paths[1]), revision)

    def _plan_tree(
        self, source: Any, target: Any, recursive: bool, maxdepth: int | None
    ) -> list[Pair]:
        found = self.source._expand(source, recursive, maxdepth, self._fresh)
        entries = [
            stat for stat in found.entries if not stat.is_dir or (recursive and maxdepth is None)
        ]
        if not entries:
            return []
        if found.globbed:
            base = common_prefix([stat.path for stat in entries])
            if len(entries) == 1:
                base = base.rpartition("/")[0]
            top = self.target._strip_protocol(target)
        else:
            base = found.entries[0].path
            is_dir = any(stat.is_dir for stat in found.entries)
            top = self._destination(is_dir, base, source, target)
        return [
            Pair(stat, self._inside(top, below(base, stat.path), stat), found.revision)
            for stat in entries
        ]

    def _destination(self, is_dir: bool, path: str, source: Any, target: Any) -> str:
        """The new name of what `source` names: `target`, or a place inside it."""
        top: str = self.target._strip_protocol(target)
        if is_dir and stringify_path(source).endswith("/"):
            return top
        into = stringify_path(target).endswith("/")
        with suppress(PermissionError):  # One who may only create objects can still upload.
            into = into or self.target.isdir(top)
        return self._inside(top, path.rpartition("/")[2], FileStat(path)) if into else top

    def _inside(self, top: str, name: str, source: FileStat) -> str:
        if not name:
            return top
        if not self.target._names.real_directories:
            return join(top, name)
        if ".." in name.split("/"):
            raise ValueError(f"{source.path!r} holds '..', and could land outside {top!r}")
        return join(top, posixpath.normpath(name.lstrip("/") or "."))

    def _check(self, pairs: Sequence[Pair]) -> None:
        files = {(pair.source.path, pair.target) for pair in pairs if not pair.source.is_dir}
        counts = Counter(target for _, target in files)
        if self.target._names.real_directories:
            counts.update({pair.target for pair in pairs if pair.source.is_dir})
        for target, count in counts.items():
            if count > 1:
                names = sorted(pair.source.path for pair in pairs if pair.target == target)
                raise ValueError(f"{names[0]!r} and {names[1]!r} would both become {target!r}")
        sources = {source for source, _ in files} if self._same_store else set()
        for source, target in files:
            if target != source and target in sources:
                raise ValueError(f"{target!r} is both a source and the target of {source!r}")

    def _is_itself(self, pair: Pair) -> bool:
        return self._same_store and pair.source.path == pair.target and not pair.revision

    def _make_directories(self, pairs: Sequence[Pair]) -> None:
        names = self.target._names
        parents = {pair.target.rpartition("/")[0] for pair in pairs}
        directories = {pair.target for pair in pairs if pair.source.is_dir}
        if names.real_directories:
            for path in sorted((parents | directories) - {""}):
                with denial_as_error(path):
                    _changes.make_directories(names, path, exist_ok=True)
        elif self._same_store and Capability.MARKERS in names.store.capabilities:
            for path in directories - parents:  # Only a marker keeps an empty directory alive.
                if "/" in path:
                    with suppress(FileExistsError):
                        _changes.make_directory(names.store, path, {})

    def _rename(self, stat: FileStat, source: Any, target: Any) -> bool:
        """Move in one step if the store can. Refuses to move a directory into itself."""
        destination = self._destination(stat.is_dir, stat.path, source, target)
        if not self._same_store:
            return False
        if stat.is_dir and destination.startswith(join(stat.path, "")):
            raise ValueError(f"cannot move {stat.path!r} into itself, to {destination!r}")
        store = self.target._store
        plain = self._mode == "wb" and not self.options
        if not (plain and self._server_side and Capability.RENAME in store.capabilities):
            return False
        if stat.is_dir and self.target._names.find_info(destination):
            return False  # The two directories are to be merged.
        self._make_directories([Pair(FileStat(stat.path), destination)])
        rename = partial(store.backend.rename, stat.path, destination)
        try:
            with denial_as_error(destination):
                _changes.change_once(store, rename, FileNotFoundError, stat.path, destination)
        except UnsupportedError:
            return False
        if stat.is_dir and not store.local:
            store.forget_all()
        return True


class _Running:
    """Counts the calls that are under way."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._count = 0

    def call(self, function: Callable[[Pair], None], pair: Pair) -> None:
        with self._changed:
            self._count += 1
        try:
            function(pair)
        finally:
            with self._changed:
                self._count -= 1
                self._changed.notify_all()

    def wait(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._count)
