"""Where each file of a copy or a move goes. A plan that would lose data is refused up front."""

import os
import posixpath
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from warmfs._core.storage import Storage, writable_path
from warmfs._core.tree.links import Skipped, reason_to_skip
from warmfs._core.tree.namespace import Expansion, Namespace, bulk
from warmfs._core.tree.paths import (
    Location,
    basename,
    below,
    common_path,
    fold,
    join,
    literal_prefix,
    parent,
)
from warmfs.plugins import FileStat

T = TypeVar("T")

Locations = Location | list[Location]
"""One path or pattern, or a list. A list of one does not mean the same as its only member."""

_IN_FLIGHT = 64
_SURROGATE = re.compile("[\ud800-\udfff]")  # Stands for a byte of a local name that is not UTF-8.


class Pair(NamedTuple):
    """A file or directory, and the path that it is copied to."""

    source: FileStat
    target: str
    revision: str | None = None


def flaw_of_name(target: Storage, name: str) -> str | None:
    """Why no path of `target` can end in `name`, worded to follow "it", or None if one can."""
    if target.names.real_directories and ".." in name.split("/"):
        return "holds '..', and could land outside the target"
    if target.has_os_paths and "\0" in name:
        return "holds a NUL character, which a local name cannot"
    if target.has_buckets and _SURROGATE.search(name):
        return "is not UTF-8, as an object's name must be"
    return None


def check_distinct(target: Storage, paths: Iterable[str]) -> None:
    """After a copy, raise `OSError` if a disk that ignores case has made two files into one."""
    if not target.has_os_paths:
        return
    seen: dict[str, str] = {}
    for path in paths:
        if (other := seen.setdefault(fold(path), path)) != path:
            status = os.lstat(path)
            if status.st_nlink == 1 and os.path.samestat(status, os.lstat(other)):
                raise OSError(f"{other!r} and {path!r} are one name on this disk, so one is lost")


@dataclass(frozen=True)
class Planner:
    """Pairs sources with targets by the rules of `cp`, as fsspec's abstract tests state them."""

    source: Storage
    target: Storage
    recursive: bool = False
    maxdepth: int | None = None
    moving: bool = False
    """Bypass cached metadata, since what is deleted must be what was copied. As with the shell's
    `mv`, a directory that is named moves whole."""
    ignore_missing: bool = False
    follow_links: bool = False
    """Enter the links to directories that a tree holds. One that is named is always entered."""
    skipped: list[Skipped] = field(default_factory=list)
    """Planning adds the entries of a tree or a pattern that cannot be copied."""

    @property
    def same_store(self) -> bool:
        return self.source.store.endpoint == self.target.store.endpoint

    def plan(self, sources: Locations, targets: Locations) -> list[Pair]:
        """Raises `ValueError` as `check` does, and `FileNotFoundError` for a missing source."""
        if isinstance(targets, list):
            pairs = self._one_to_one(sources, targets)
        elif isinstance(sources, list):
            pairs = self._plan_each(lambda source: self._into(source, targets.literal), sources)
        else:
            pairs = self._plan_each(lambda source: self._tree(source, targets), [sources])
        pairs = list({(p.source.path, p.source.is_dir, *p[1:]): p for p in pairs}.values())
        self.check(pairs)
        return pairs

    def pair(self, source: Location, target: Location) -> Pair:
        """One file or directory, to exactly that name."""
        if self.moving:
            self.source.store.forget(source.path, source.revision)
        stat = self.source.names.info(source.path, source.revision, slash=source.slash)
        if stat.is_dir:
            return Pair(stat, target.literal)
        return Pair(stat, writable_path(target), source.revision)

    def destination(self, is_dir: bool, path: str, source: Location, target: Location) -> str:
        """The new name of `path`, which `source` names: `target`, or a place inside it."""
        if is_dir and source.slash:
            return target.literal
        if target.slash or self.is_directory(target.literal):
            return self.inside(target.literal, self.source.name(path), path)
        return writable_path(target)

    def inside(self, top: str, name: str, source: str) -> str:
        """The target `name` below `top`. Refuses an object's name that could escape from there."""
        if not name:
            return top
        if flaw := flaw_of_name(self.target, name):
            raise ValueError(f"{source!r} cannot be copied to {top!r}: its name {flaw}")
        if not self.target.names.real_directories:
            return join(top, name)
        name = posixpath.normpath(name.lstrip("/") or ".")
        return top if name == "." else join(top, name)

    def real_path(self, path: str) -> str:
        """A path of the target's store without its links, which give a file many names."""
        return os.path.realpath(path) if self.target.has_os_paths else path

    def is_itself(self, pair: Pair) -> bool:
        return (
            self.same_store
            and not pair.revision
            and self.real_path(pair.source.path) == self.real_path(pair.target)
        )

    def check(self, pairs: Sequence[Pair]) -> None:
        """Refuse two sources with one target, and a target that is another pair's source."""
        files = [pair for pair in pairs if not pair.source.is_dir]
        counts = Counter(pair.target for pair in files)
        if self.target.names.real_directories:
            counts.update({pair.target for pair in pairs if pair.source.is_dir})
        for target, count in counts.items():
            if count > 1:
                names = sorted(pair.source.path for pair in pairs if pair.target == target)
                raise ValueError(f"{names[0]!r} and {names[1]!r} would both become {target!r}")
        if not self.same_store or len(files) == 1:
            return
        sources = {self.real_path(pair.source.path) for pair in files}
        for pair in files:
            target = self.real_path(pair.target)
            if target in sources and target != self.real_path(pair.source.path):
                raise ValueError(
                    f"{pair.target!r} is both a source and the target of {pair.source.path!r}"
                )

    def check_move(self, pair: Pair) -> None:
        """Refuse a pair where deleting the source would take the copy with it."""
        stat, path = pair.source, pair.source.path
        if pair.revision:
            raise ValueError("a kept version cannot be moved: copy it")
        if self.same_store:
            if stat.is_dir and pair.target.startswith(join(path, "")):
                raise ValueError(f"cannot move {path!r} into itself, to {pair.target!r}")
        elif path == pair.target and not stat.is_dir and self._looks_the_same(path):
            raise ValueError(f"cannot move {path!r}: both stores seem to hold that very file")

    def _looks_the_same(self, path: str) -> bool:
        """Whether both stores hold one file at `path`, as two addresses of one store would."""

        def look(storage: Storage) -> tuple[str, int | None] | None:
            storage.store.forget(path)
            stat = storage.names.find_file(path, complete=True)
            return (stat.version, stat.mtime_ns) if stat else None

        with suppress(PermissionError):
            return (there := look(self.target)) is not None and there == look(self.source)
        return False

    def is_directory(self, target: str) -> bool:
        with suppress(PermissionError):  # One who may only create objects can still upload.
            stat = self.target.names.find_info(target)
            return stat is not None and stat.is_dir
        return False

    def _plan_each(self, plan: Callable[[T], list[Pair]], items: Sequence[T]) -> list[Pair]:
        def attempt(item: T) -> list[Pair]:
            try:
                return plan(item)
            except FileNotFoundError:
                if not self.ignore_missing:
                    raise
                return []

        parts = map(attempt, items) if len(items) == 1 else bulk.map(attempt, items, _IN_FLIGHT)
        return [pair for part in parts for pair in part]

    @property
    def _source_names(self) -> Namespace:
        """A move must leave no folder behind, and a copy takes those that its target can keep."""
        keeps = self.same_store or self.target.names.real_directories
        wanted = self.moving or (keeps and self.recursive and self.maxdepth is None)
        return self.source.names.with_folders() if wanted else self.source.names

    def _expand(self, source: Location) -> Expansion:
        names = self._source_names
        found = names.expand(source, self.recursive, self.maxdepth, self.moving)
        if self.moving and not (self.recursive or found.globbed) and found.entries[0].is_dir:
            return names.expand(source, True, self.maxdepth, True)
        return found

    def _copyable(self, entries: list[FileStat], top: str) -> list[FileStat]:
        """Skip what cannot be copied, and add what linked directories hold if they are followed.

        `maxdepth` counts from `top`. A move keeps everything, since it may be able to rename it.
        """
        if self.moving:
            return entries
        kept, waiting = {}, list(entries)
        while waiting:
            stat = waiting.pop()
            enters = stat.is_dir and stat.is_link and self.recursive
            levels = None
            if enters and self.maxdepth is not None:
                levels = self.maxdepth - below(top, stat.path).count("/") - 1
                enters = levels > 0
            if stat.is_dir and not enters:
                kept[stat.path, True] = stat
            elif reason := reason_to_skip(self.source, stat, self.follow_links):
                self.skipped.append(Skipped(stat.path, reason))
            else:
                kept[stat.path, stat.is_dir] = stat
                if enters:
                    waiting += self.source.names.descend(stat.path, levels)
        return [kept[key] for key in sorted(kept)]

    def _without_skipped(self, found: Expansion, source: Location) -> Expansion:
        """What `source` names outright is never skipped: if it cannot be copied, that raises."""
        if found.globbed:
            top = parent(literal_prefix(source.path))
            return found._replace(entries=self._copyable(found.entries, top))
        return found._replace(
            entries=found.entries[:1] + self._copyable(found.entries[1:], source.path)
        )

    def _to_copy(self, found: Expansion) -> list[FileStat]:
        """The files, and the directories too if all that they hold is copied."""
        whole = self.recursive or (self.moving and not found.globbed)
        return [s for s in found.entries if not s.is_dir or (whole and self.maxdepth is None)]

    def _rebase(
        self, entries: Iterable[FileStat], base: str, top: str, revision: str | None = None
    ) -> list[Pair]:
        """Each entry goes to the place below `top` that it has below `base`."""
        return [Pair(s, self.inside(top, below(base, s.path), s.path), revision) for s in entries]

    def _one_to_one(self, sources: Locations, targets: list[Location]) -> list[Pair]:
        """A list of targets names the target of each source, or of each match of a pattern."""
        recurse = isinstance(sources, list)
        if not isinstance(sources, list):
            found = self._expand(sources)
            matches = [Location.of(s.path) for s in found.entries if self.recursive or not s.is_dir]
            sources = [sources] if found.revision else matches
        if len(sources) != len(targets):
            raise ValueError(f"got {len(sources)} sources and {len(targets)} targets")
        named = list(zip(sources, targets, strict=True))
        pairs = self._plan_each(lambda each: self._exactly(*each, recurse), named)
        # A caller who has listed a directory and its contents decides where each part goes.
        chosen = {source.literal for source in sources}
        wanted = {target.literal for target in targets}
        return [p for p in pairs if p.source.path not in chosen or p.target in wanted]

    def _exactly(self, source: Location, target: Location, recurse: bool) -> list[Pair]:
        pair = self.pair(source, target)
        if not (pair.source.is_dir and recurse and (self.recursive or self.moving)):
            return [pair]
        found = self._source_names.find(pair.source.path, self.maxdepth, "", True, self.moving)
        entries = self._to_copy(self._without_skipped(Expansion(found, False), source))
        return self._rebase(entries, pair.source.path, pair.target)

    def _into(self, source: Location, top: str) -> list[Pair]:
        """One of a list of sources. A copy puts every file directly into `top`."""
        found = self._without_skipped(self._expand(source), source)
        if self.moving and not found.globbed:
            base = found.entries[0].path
            top = self.inside(top, basename(base), base)
            return self._rebase(self._to_copy(found), base, top, found.revision)
        return [
            Pair(stat, self.inside(top, self.source.name(stat.path), stat.path), found.revision)
            for stat in found.entries
            if not stat.is_dir
        ]

    def _tree(self, source: Location, target: Location) -> list[Pair]:
        """A single source, which keeps its shape."""
        found = self._expand(source)
        if not (entries := self._to_copy(found)):
            return []
        if found.globbed:
            base = common_path(stat.path for stat in entries)
            if any(stat.path == base and not stat.is_dir for stat in entries) or len(entries) == 1:
                base = parent(base)
            base, top = base or self.source.root, target.literal
        else:
            base = found.entries[0].path
            top = self.destination(any(s.is_dir for s in found.entries), base, source, target)
        # Only after `base` is chosen, so that a skipped match does not move the others.
        return self._rebase(
            self._to_copy(self._without_skipped(found, source)), base, top, found.revision
        )
