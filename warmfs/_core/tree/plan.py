"""Where each file of a copy or a move goes. Refuses, before anything is done, what loses data."""

import os
import posixpath
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fsspec.utils import common_prefix

from warmfs._core.tree.namespace import bulk
from warmfs._core.tree.paths import below, join
from warmfs.front._base import Expansion, has_slash
from warmfs.front._writing import Writing
from warmfs.plugins import FileStat


class Pair(NamedTuple):
    source: FileStat
    target: str
    revision: str | None = None


def is_list(paths: Any) -> bool:
    return isinstance(paths, list | tuple)


@dataclass
class Planner:
    """Follows fsspec's rules, which its abstract tests spell out."""

    source: Writing
    target: Writing
    recursive: bool = False
    maxdepth: int | None = None
    moving: bool = False
    """Ask the store afresh, since what is deleted must be what was copied. As with the shell's
    `mv`, a directory that is named goes whole."""
    ignore_missing: bool = False
    revision: Mapping[str, Any] = field(default_factory=dict)
    """The keywords that ask for a kept version of the source."""

    @property
    def same_store(self) -> bool:
        return self.source._store.endpoint == self.target._store.endpoint

    def plan(self, sources: Any, targets: Any) -> list[Pair]:
        if is_list(targets):
            recurse = is_list(sources)
            if not recurse:
                found = self._expand(sources)
                paths = [s.path for s in found.entries if self.recursive or not s.is_dir]
                sources = [sources] if found.revision else paths
            if len(sources) != len(targets):
                raise ValueError(f"got {len(sources)} sources and {len(targets)} targets")
            named = list(zip(sources, targets, strict=True))
            pairs = self._gather(lambda paths: self._exactly(paths[0], paths[1], recurse), named)
            # A caller who has expanded the tree itself decides where each part goes.
            chosen = {self.source._strip_protocol(source) for source in sources}
            wanted = {self.target._strip_protocol(target) for target in targets}
            pairs = [p for p in pairs if p.source.path not in chosen or p.target in wanted]
        elif is_list(sources):
            top = self.target._strip_protocol(targets)
            pairs = self._gather(lambda source: self._into(source, top), sources)
        else:
            pairs = self._gather(lambda source: self._tree(source, targets), [sources])
        pairs = list({(p.source.path, p.source.is_dir, *p[1:]): p for p in pairs}.values())
        self._check(pairs)
        return pairs

    def pair(self, source: Any, target: Any) -> Pair:
        """One file or directory, to exactly that name."""
        path, revision = self.source._locate(source, self.revision)
        if self.moving:
            self.source._store.forget(path, revision)
        stat = self.source._names.info(path, revision, slash=has_slash(source))
        if stat.is_dir:
            return Pair(stat, self.target._strip_protocol(target))
        return Pair(stat, self.target._locate_target(target, {}), revision)

    def destination(self, is_dir: bool, path: str, source: Any, target: Any) -> str:
        """The new name of what `source` names: `target`, or a place inside it."""
        top = self.target._strip_protocol(target)
        if is_dir and has_slash(source):
            return str(top)
        into = has_slash(target)
        with suppress(PermissionError):  # One who may only create objects can still upload.
            into = into or self.target.isdir(top)
        if into:
            return self._inside(top, path.rpartition("/")[2], path)
        return self.target._locate_target(target, {})

    def is_itself(self, pair: Pair) -> bool:
        return (
            self.same_store
            and not pair.revision
            and self._real(pair.source.path) == self._real(pair.target)
        )

    def check_move(self, pair: Pair) -> None:
        """Refuse a pair where removing the source would take the copy with it."""
        stat, path = pair.source, pair.source.path
        if pair.revision:
            raise ValueError("a kept version cannot be moved: copy it")
        if self.same_store:
            if stat.is_dir and pair.target.startswith(join(path, "")):
                raise ValueError(f"cannot move {path!r} into itself, to {pair.target!r}")
        elif path == pair.target and not stat.is_dir and self._looks_the_same(path):
            raise ValueError(f"cannot move {path!r}: both stores seem to hold that very file")

    def _looks_the_same(self, path: str) -> bool:
        """One store can have several addresses, such as a private and a public one."""

        def look(fs: Writing) -> tuple[str, int | None] | None:
            fs._store.forget(path)
            stat = fs._names.find_file(path, complete=True)
            return (stat.version, stat.mtime_ns) if stat else None

        with suppress(PermissionError):
            return (there := look(self.target)) is not None and there == look(self.source)
        return False

    def _real(self, path: str) -> str:
        """Links give a local file any number of names."""
        return os.path.realpath(path) if self.target._store.name == "file" else path

    def _gather(self, plan: Callable[[Any], list[Pair]], items: Sequence[Any]) -> list[Pair]:
        def attempt(item: Any) -> list[Pair]:
            with suppress(*([FileNotFoundError] if self.ignore_missing else [])):
                return plan(item)
            return []

        parts = map(attempt, items) if len(items) == 1 else bulk.map(attempt, items, 64)
        return [pair for part in parts for pair in part]

    def _expand(self, source: Any) -> Expansion:
        found = self.source._expand(
            source, self.recursive, self.maxdepth, self.moving, self.revision
        )
        if self.moving and not (self.recursive or found.globbed) and found.entries[0].is_dir:
            return self.source._expand(source, True, self.maxdepth, True)
        return found

    def _kept(self, found: Expansion) -> list[FileStat]:
        """Directories count only where they go with all that they hold."""
        whole = self.recursive or (self.moving and not found.globbed)
        return [s for s in found.entries if not s.is_dir or (whole and self.maxdepth is None)]

    def _rebase(
        self, entries: Iterable[FileStat], base: str, top: str, revision: str | None = None
    ) -> list[Pair]:
        return [Pair(s, self._inside(top, below(base, s.path), s.path), revision) for s in entries]

    def _exactly(self, source: Any, target: Any, recurse: bool) -> list[Pair]:
        pair = self.pair(source, target)
        if not (pair.source.is_dir and recurse and (self.recursive or self.moving)):
            return [pair]
        found = self.source._names.find(pair.source.path, self.maxdepth, "", True, self.moving)
        return self._rebase(self._kept(Expansion(found, False)), pair.source.path, pair.target)

    def _into(self, source: Any, top: str) -> list[Pair]:
        """One of a list. A copy puts every file directly into `top`, as fsspec does."""
        found = self._expand(source)
        if self.moving and not found.globbed:
            base = found.entries[0].path
            top = self._inside(top, base.rpartition("/")[2], base)
            return self._rebase(self._kept(found), base, top, found.revision)
        return [
            Pair(stat, self._inside(top, stat.path.rpartition("/")[2], stat.path), found.revision)
            for stat in found.entries
            if not stat.is_dir
        ]

    def _tree(self, source: Any, target: Any) -> list[Pair]:
        found = self._expand(source)
        if not (entries := self._kept(found)):
            return []
        if found.globbed:
            base = common_prefix([stat.path for stat in entries])
            if any(stat.path == base and not stat.is_dir for stat in entries) or len(entries) == 1:
                base = base.rpartition("/")[0]
            base = base or self.source._store.backend.root
            top = self.target._strip_protocol(target)
        else:
            base = found.entries[0].path
            top = self.destination(any(s.is_dir for s in found.entries), base, source, target)
        return self._rebase(entries, base, top, found.revision)

    def _inside(self, top: str, name: str, source: str) -> str:
        if not name:
            return top
        if not self.target._names.real_directories:
            return join(top, name)
        if ".." in name.split("/"):
            raise ValueError(f"{source!r} holds '..', and could land outside {top!r}")
        name = posixpath.normpath(name.lstrip("/") or ".")
        return top if name == "." else join(top, name)

    def _check(self, pairs: Sequence[Pair]) -> None:
        files = [pair for pair in pairs if not pair.source.is_dir]
        counts = Counter(pair.target for pair in files)
        if self.target._names.real_directories:
            counts.update({pair.target for pair in pairs if pair.source.is_dir})
        for target, count in counts.items():
            if count > 1:
                names = sorted(pair.source.path for pair in pairs if pair.target == target)
                raise ValueError(f"{names[0]!r} and {names[1]!r} would both become {target!r}")
        if not self.same_store or len(files) == 1:
            return
        sources = {self._real(pair.source.path) for pair in files}
        for pair in files:
            if self._real(pair.target) in sources and not self.is_itself(
                pair._replace(revision=None)
            ):
                raise ValueError(
                    f"{pair.target!r} is both a source and the target of {pair.source.path!r}"
                )
