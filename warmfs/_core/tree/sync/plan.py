"""What a sync has to do, decided from two listings. Nothing here does I/O.

A name is a path relative to the top of its tree.
"""

import hashlib
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field

from warmfs._core.tree.paths import ancestors, fold
from warmfs._core.tree.sync.digests import are_equal, digests_of
from warmfs.plugins import FileStat


@dataclass
class Tree:
    """The listing of one side, by name."""

    real_directories: bool = False
    has_buckets: bool = False
    files: dict[str, FileStat] = field(default_factory=dict)
    directories: dict[str, FileStat] = field(default_factory=dict)
    others: dict[str, tuple[FileStat, str]] = field(default_factory=dict)
    """Links that were not followed, pipes and the like, each with what it is."""
    excluded: set[str] = field(default_factory=set)
    unlisted: dict[str, OSError] = field(default_factory=dict)
    """Directories whose contents are unknown."""


@dataclass
class Plan:
    """Each file of the source is in one of the first three fields, unless it is `refused`."""

    copy: dict[str, str] = field(default_factory=dict)
    """Each name with the reason: "new" or "changed"."""
    unchanged: list[str] = field(default_factory=list)
    undecided: list[str] = field(default_factory=list)
    """Files of equal size, which have to be read to be compared."""
    refused: dict[str, str] = field(default_factory=dict)
    """Files and whole directories that the target cannot take, each with the reason."""
    directories: list[str] = field(default_factory=list)
    """To be created."""
    delete_first: list[FileStat] = field(default_factory=list)
    """Entries of the target that are in the way of a copy."""
    delete_last: list[FileStat] = field(default_factory=list)
    """The other entries that only the target has. They go once every copy has succeeded."""
    deletes_withheld: str | None = None
    """Why nothing is deleted, although that was asked for."""


def pair_key(name: str, source: FileStat, target: FileStat) -> str | None:
    """Names a pair of versions. Equal keys mean the same two contents, whatever the stores."""
    if not (source.version and target.version):
        return None
    text = ascii((name, source.size, source.version, target.size, target.version))
    return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()


def plan_sync(
    source: Tree,
    target: Tree,
    *,
    delete: bool = False,
    size_only: bool = False,
    known_equal: Container[str | None] = (),
    flaw_of: Callable[[str], str | None] = lambda name: None,
) -> Plan:
    """`known_equal` holds the `pair_key` of versions that were found or made equal earlier.

    `flaw_of` says why the target cannot hold a name, if it cannot.
    """
    plan = Plan()
    files, directories = _holdable(source, target, flaw_of, plan.refused)
    obstacles = _obstacles(files, directories, target)
    extra = _extra(source, target, obstacles) if delete else []
    if extra and (reason := _reason_not_to_delete(source, target)):
        plan.deletes_withheld, extra = reason, []

    # On a disk that ignores case, deleting "A" after writing "a" would delete the new file.
    wanted = set(map(fold, [*files, *directories])) if extra and target.real_directories else ()
    early = obstacles | {name for name, _ in extra if fold(name) in wanted}
    for name, stat in extra:
        (plan.delete_first if _is_within(name, early) else plan.delete_last).append(stat)

    blocked = set(target.unlisted)
    if target.real_directories:
        for name in sorted(obstacles - {name for name, _ in extra}):
            blocked.add(name)
            plan.refused[name] = f"the target has {_kind(target, name)} there" + (
                "" if delete else ", which --delete would replace"
            )

    for name in sorted(files):
        if blocked and _is_within(name, blocked):
            continue
        ours, theirs = source.files[name], target.files.get(name)
        if theirs is None:
            plan.copy[name] = "new"
        elif ours.size != theirs.size:
            plan.copy[name] = "changed"
        elif size_only or not ours.size or pair_key(name, ours, theirs) in known_equal:
            plan.unchanged.append(name)
        else:
            digests = digests_of(ours, source.has_buckets), digests_of(theirs, target.has_buckets)
            if (equal := are_equal(*digests)) is False:
                plan.copy[name] = "changed"
            else:
                (plan.unchanged if equal else plan.undecided).append(name)
    missing = directories - target.directories.keys()
    plan.directories = sorted(name for name in missing if not _is_within(name, blocked))
    return plan


def _holdable(
    source: Tree, target: Tree, flaw_of: Callable[[str], str | None], refused: dict[str, str]
) -> tuple[set[str], set[str]]:
    """The source's files and directories that the target can hold under exactly their names."""

    def flaw(name: str) -> str | None:
        if found := flaw_of(name):
            return f"its name {found}"
        if target.real_directories and not {"", "."}.isdisjoint(name.split("/")):
            return "its name has an empty or '.' part, which the target would drop"
        return None

    directories = {name for name in source.directories if not flaw(name)}
    for name in source.files:
        if reason := flaw(name):
            refused[name] = reason
        elif target.real_directories and name in directories:
            refused[name] = "a directory has the same name, and the target cannot hold both"
    return source.files.keys() - refused.keys(), directories


def _obstacles(files: set[str], directories: set[str], target: Tree) -> set[str]:
    """Names that the source needs, and that are something else in the target.

    A link counts, since a write through it could land outside the target.
    """
    found = target.others.keys() & (files | directories)
    found |= target.files.keys() & (directories - files)
    return found | target.directories.keys() & (files - directories)


def _extra(source: Tree, target: Tree, obstacles: set[str]) -> list[tuple[str, FileStat]]:
    """What only the target has. What stands for an excluded or a skipped entry is not extra."""
    entries = [
        *(each for each in target.files.items() if each[0] not in source.files),
        *(each for each in target.directories.items() if each[0] not in source.directories),
        *((name, stat) for name, (stat, _) in target.others.items()),
        # The source has both a file and a directory of this name, and the directory wins.
        *((name, target.files[name]) for name in obstacles & target.files.keys() & {*source.files}),
    ]
    kept = {name for name, _ in entries if _is_within(name, source.others)}
    occupied = {above for name in kept | target.excluded for above in ancestors(name)}
    return sorted(
        (
            (name, stat)
            for name, stat in entries
            if name not in kept and not (stat.is_dir and name in occupied)
        ),
        key=lambda each: each[0],
    )


def _reason_not_to_delete(source: Tree, target: Tree) -> str | None:
    if source.unlisted or target.unlisted:
        return "a listing is incomplete"
    if not (source.files or source.directories or source.others or source.excluded):
        return "the source is empty, as a volume that is not mounted would be"
    return None


def _is_within(name: str, tops: Container[str]) -> bool:
    names: Iterable[str] = (name, *ancestors(name))
    return any(each in tops for each in names)


def _kind(tree: Tree, name: str) -> str:
    if name in tree.others:
        return tree.others[name][1]
    return "a file" if name in tree.files else "a directory"
