"""`warmfs cp` and `warmfs mv`."""

import errno
import os
import sys
import time
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import click

from warmfs._core.tree.paths import Location, basename
from warmfs.cli._browse import send_to_output
from warmfs.cli._options import Option, follow_links, json_flag, storage_options, target_options
from warmfs.cli._output import progress, say_json
from warmfs.cli._places import Place, keep_little, places, sources_and_target
from warmfs.cli._running import FileBytes, report_skipped, run_stoppably
from warmfs.errors import os_error
from warmfs.plugins import FileStat

if TYPE_CHECKING:
    from warmfs._core.tree.links import Skipped
    from warmfs._core.tree.plan import Pair, Planner

_IN_FLIGHT = 32
_STANDARD = "-"
_INPUT_CHUNK = 4 << 20


class _Rules(NamedTuple):
    """The fields mean what those of a `Planner` do."""

    recursive: bool
    follow_links: bool = False
    moving: bool = False


class _Plan(NamedTuple):
    """What goes where, for the sources of one filesystem."""

    origin: Place
    pairs: list["Pair"]
    skipped: set["Skipped"]


@click.command()
@click.argument("sources", metavar="SOURCE...", nargs=-1)
@click.argument("target")
@click.option("-r", "-R", "--recursive", is_flag=True, help="Copy directories and all they hold.")
@click.option("-n", "--no-clobber", is_flag=True, help="Pass over files whose target exists.")
@follow_links
@json_flag
@storage_options
@target_options
def cp(
    sources: Sequence[str],
    target: str,
    recursive: bool,
    no_clobber: bool,
    follow_links: bool,
    as_json: bool,
    options: Sequence[Option],
    target_options: Sequence[Option],
) -> None:
    """Copy files between any two stores, in parallel.

    Each file appears whole or not at all. The sources go inside TARGET if it is a directory or
    ends with a slash, if there are several, or if one is a pattern. A source directory that ends
    with a slash stands for its contents. "-" is standard input or output. For a copy that can be
    resumed or repeated, use sync.
    """
    from warmfs._core.storage import CREATE, OVERWRITE
    from warmfs._core.tree.transfer import Transfer

    if not sources:
        raise click.UsageError("expected a SOURCE and a TARGET")
    if _STANDARD in sources and (len(sources) > 1 or target == _STANDARD or recursive):
        raise click.UsageError("standard input is one file, and needs a file's URL as its target")
    if target == _STANDARD and (recursive or no_clobber or as_json or target_options):
        raise click.UsageError("-r, -n, -O and --json cannot be used with standard output")
    keep_little()
    if target == _STANDARD:
        send_to_output(places(sources, options), slice(None))
        return
    origins, goal = sources_and_target(sources, target, options, target_options)
    began = time.perf_counter()
    if _STANDARD in sources:
        size = _copy_input(goal, no_clobber)
        if as_json:
            _say_totals([] if size is None else [size], int(size is None), began)
        return
    plans = _plan(origins, goal, _Rules(recursive, follow_links))
    wanted = len(_sizes(plans)) + sum(len(plan.skipped) for plan in plans)
    for plan in plans:
        report_skipped(plan.origin, plan.skipped)
    if no_clobber:
        plans = [plan._replace(pairs=_absent(plan.pairs, goal)) for plan in plans]
    sizes, mode = _sizes(plans), CREATE if no_clobber else OVERWRITE
    with progress("copying", sum(sizes)) as advance:
        for origin, pairs, _ in plans:
            transfer = Transfer(origin.storage, goal.storage, mode, FileBytes(advance))
            run_stoppably(transfer, partial(transfer.copy_pairs, pairs), origin, goal)
    if as_json:
        _say_totals(sizes, wanted - len(sizes), began)


@click.command()
@click.argument("sources", metavar="SOURCE...", nargs=-1)
@click.argument("target")
@click.option(
    "-r",
    "-R",
    "--recursive",
    is_flag=True,
    help="Also move the directories that a pattern matches, or all that a bucket holds.",
)
@json_flag
@storage_options
@target_options
def mv(
    sources: Sequence[str],
    target: str,
    recursive: bool,
    as_json: bool,
    options: Sequence[Option],
    target_options: Sequence[Option],
) -> None:
    """Move files and directories, within a store or between two.

    Files land where cp would put them. A store that cannot rename copies everything, and only then
    removes the sources.
    """
    from warmfs._core.tree.delete import refuse_root
    from warmfs._core.tree.transfer import Transfer

    if not sources:
        raise click.UsageError("expected a SOURCE and a TARGET")
    if _STANDARD in (*sources, target):
        raise click.UsageError("standard input and output cannot be moved: use cp")
    keep_little()
    origins, goal = sources_and_target(sources, target, options, target_options)
    began = time.perf_counter()
    for origin in origins:
        refuse_root(origin.storage, origin.given)
        if origin.storage.has_os_paths and basename(origin.given.rstrip("/")) in (".", ".."):
            raise ValueError(f"refusing to move {origin.given!r}: name what is to go")
        if origin.storage.is_bucket(origin.path) and not recursive:
            raise ValueError(f"{origin.given} is a bucket: move all that it holds with -r")
    plans = _plan(origins, goal, _Rules(recursive, moving=True))
    sizes = _sizes(plans)
    with progress("moving", sum(sizes)) as advance:
        for origin, pairs, _ in plans:
            transfer = Transfer(origin.storage, goal.storage, progress=FileBytes(advance))
            run_stoppably(transfer, partial(transfer.move_trees, pairs), origin, goal)
    if as_json:
        _say_totals(sizes, 0, began)


def _say_totals(sizes: list[int], skipped: int, began: float) -> None:
    seconds = time.perf_counter() - began
    say_json({"files": len(sizes), "bytes": sum(sizes), "skipped": skipped, "seconds": seconds})


def _copy_input(goal: Place, no_clobber: bool) -> int | None:
    """Returns the size, or None if the target exists and was passed over."""
    from warmfs._core.storage import CREATE, OVERWRITE, writable_path
    from warmfs._core.tree.changes import make_directories
    from warmfs._core.tree.paths import parent
    from warmfs._core.tree.plan import Planner

    storage = goal.storage
    if goal.location.slash or Planner(storage, storage).is_directory(goal.path):
        raise OSError(errno.EISDIR, "Is a directory, and standard input has no name", goal.given)
    if sys.stdin is None:
        raise os_error(errno.EBADF, "standard input")
    path, size = writable_path(goal.location), 0
    with goal.naming_errors():
        if no_clobber and storage.names.find_file(path):
            return None
        if parent(path):
            make_directories(storage.names, parent(path), exist_ok=True, as_parent=True)
        request = storage.write_request(path, CREATE if no_clobber else OVERWRITE)
        with progress("copying", None) as advance, storage.open_writer(request) as file:
            # Python's buffered `read` would end a non-blocking stream that is merely slow.
            while data := os.read(sys.stdin.fileno(), _INPUT_CHUNK):
                size += file.write(data)
                advance(len(data))
    return size


def _plan(origins: Sequence[Place], goal: Place, rules: _Rules) -> list[_Plan]:
    """Every file's target, for each source filesystem. Any refusal comes before any copying."""
    from warmfs._core.tree.namespace import bulk
    from warmfs._core.tree.plan import Planner

    plan_one = partial(_plan_one, goal, rules, len(origins) > 1)
    # On a worker of the pool, the directories of a tree would be listed one at a time.
    planned = (
        map(plan_one, origins) if len(origins) == 1 else bulk.map(plan_one, origins, _IN_FLIGHT)
    )
    plans: dict[int, _Plan] = {}
    claims: dict[str, str] = {}
    for origin, pairs, skipped in planned:
        plan = plans.setdefault(id(origin.fs), _Plan(origin, [], set()))
        plan.skipped.update(skipped)
        for pair in pairs:
            if not pair.source.is_dir:
                source = origin.address(pair.source)
                if claims.get(pair.target) == source:
                    continue
                if (first := claims.setdefault(pair.target, source)) != source:
                    raise ValueError(f"{first} and {source} would both be {goal.url(pair.target)}")
            plan.pairs.append(pair)
    for origin, pairs, _ in plans.values():
        Planner(origin.storage, goal.storage).check(pairs)
    return list(plans.values())


def _plan_one(goal: Place, rules: _Rules, several: bool, origin: Place) -> _Plan:
    from warmfs._core.tree.links import Skipped, special_kind
    from warmfs._core.tree.plan import Pair, Planner

    pattern, verb = origin.is_pattern, "moved" if rules.moving else "copied"
    # As in the shell, a directory that `mv` names goes whole.
    recursive = rules.recursive or (rules.moving and not pattern)
    planner = Planner(origin.storage, goal.storage, **rules._replace(recursive=recursive)._asdict())
    target = goal.location._replace(slash=True) if several or pattern else goal.location
    pairs = []
    # A pattern is expanded as a shell would, so where a file lands does not depend on the others.
    for entry in origin.entries(fresh=rules.moving):
        source = origin.url(entry.path) if pattern else origin.given
        if pattern and not entry.is_dir:
            if not rules.moving and (kind := special_kind(origin.storage, entry)):
                planner.skipped.append(Skipped(entry.path, kind))
                continue
            found = [Pair(entry, planner.inside(goal.path, basename(entry.path), entry.path))]
        elif entry.is_dir and not recursive:
            if pattern:
                continue
            raise ValueError(f"{source} is a directory: copy it with -r")
        else:
            contents = entry.is_dir and basename(source) in (".", "..")
            location = origin.storage.locate(source + "/" * contents)
            found = _pairs(planner, entry, location, target)
        if planner.same_store and found and not origin.revision:
            old, new = planner.real_path(entry.path), planner.real_path(found[0].target)
            if old == new:
                raise ValueError(f"{source} would be {verb} onto itself")
            if entry.is_dir and new.startswith(old.rstrip("/") + "/"):
                raise ValueError(f"{source} would be {verb} into itself")
        pairs += found
    if pattern and not (pairs or planner.skipped or recursive):
        action = "move" if rules.moving else "copy"
        raise ValueError(f"{origin.given} matches only directories: {action} them with -r")
    return _Plan(origin, pairs, set(planner.skipped))


def _pairs(planner: "Planner", entry: FileStat, source: Location, target: Location) -> list["Pair"]:
    from warmfs._core.tree.plan import Pair

    if planner.moving and entry.is_link:  # The link moves, and what it leads to stays.
        return [Pair(entry, planner.destination(False, entry.path, source, target))]
    return planner.plan(source, target)


def _absent(pairs: list["Pair"], goal: Place) -> list["Pair"]:
    from warmfs._core.tree.namespace import bulk

    existing = bulk.map(goal.storage.names.find_file, [pair.target for pair in pairs], _IN_FLIGHT)
    return [pair for pair, there in zip(pairs, existing, strict=True) if not there]


def _sizes(plans: list[_Plan]) -> list[int]:
    return [pair.source.size for plan in plans for pair in plan.pairs if not pair.source.is_dir]
