"""`warmfs cp`."""

import sys
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

import click

from warmfs._core.tree.paths import basename
from warmfs._core.tree.progress import Progress
from warmfs.cli._options import Option, json_flag, storage_options, target_options
from warmfs.cli._output import Advance, Stopped, complain, progress, say_json
from warmfs.cli._places import Place, keep_little, places

if TYPE_CHECKING:
    from warmfs._core.tree.plan import Pair
    from warmfs._core.tree.transfer import Transfer

_IN_FLIGHT = 32
_GRACE_SECONDS = 1.0


@click.command()
@click.argument("sources", metavar="SOURCE...", nargs=-1)
@click.argument("target")
@click.option("-r", "-R", "--recursive", is_flag=True, help="Copy directories and all they hold.")
@click.option("-n", "--no-clobber", is_flag=True, help="Pass over files whose target exists.")
@json_flag
@storage_options
@target_options
def cp(
    sources: Sequence[str],
    target: str,
    recursive: bool,
    no_clobber: bool,
    as_json: bool,
    options: Sequence[Option],
    target_options: Sequence[Option],
) -> None:
    """Copy files between any two stores, in parallel.

    Each file appears whole or not at all. The sources go inside TARGET if it is a directory or
    ends with a slash, if there are several, or if one is a pattern. A source directory that ends
    with a slash stands for its contents.
    """
    from warmfs._core.storage import CREATE, OVERWRITE
    from warmfs._core.tree.transfer import Transfer

    if not sources:
        raise click.UsageError("expected a SOURCE and a TARGET")
    keep_little()
    if target_options:
        origins, [goal] = places(sources, options), places([target], target_options)
    else:
        *origins, goal = places([*sources, target], options)
    began = time.perf_counter()
    plans = _plan(origins, goal, recursive)
    planned = len(_files(plans))
    if no_clobber:
        plans = [(origin, _absent(pairs, goal)) for origin, pairs in plans]
    files = _files(plans)
    size = sum(pair.source.size for pair in files)
    mode = CREATE if no_clobber else OVERWRITE
    with progress("copying", size) as advance, goal.naming_errors():
        for origin, pairs in plans:
            transfer = Transfer(origin.storage, goal.storage, mode, _Files(advance))
            is_download = goal.storage.has_os_paths and not origin.storage.has_os_paths
            _run(transfer, pairs, is_download)
    if as_json:
        seconds, skipped = time.perf_counter() - began, planned - len(files)
        say_json({"files": len(files), "bytes": size, "skipped": skipped, "seconds": seconds})


_Plans = list[tuple[Place, list["Pair"]]]


def _run(transfer: "Transfer", pairs: list["Pair"], is_download: bool) -> None:
    """On a thread of its own, so that a signal cannot land between a request and its reply."""
    from warmfs._util.pool import Pool

    copying = Pool("warmfs-cp", 1).submit(lambda: transfer.copy_pairs(pairs))
    try:
        copying.result()
    except Stopped:
        transfer.stop()
        if is_download:  # The reads in flight leave nothing behind, and may take long.
            if not copying.wait(_GRACE_SECONDS / 10):
                transfer.discard_unfinished()
        elif not copying.wait(_GRACE_SECONDS):
            if sys.stderr.isatty():
                complain("cancelling the unfinished files; a second Ctrl-C quits at once")
            copying.wait()
        raise


def _plan(origins: Sequence[Place], goal: Place, recursive: bool) -> _Plans:
    """Every file's target, for each source filesystem. Any refusal comes before any copying."""
    from warmfs._core.tree.namespace import bulk
    from warmfs._core.tree.plan import Planner

    several = len(origins) > 1
    planned = bulk.map(lambda each: _pairs(each, goal, recursive, several), origins, _IN_FLIGHT)
    plans: dict[int, tuple[Place, list[Pair]]] = {}
    claims: dict[str, str] = {}
    for origin, pairs in zip(origins, planned, strict=True):
        kept = plans.setdefault(id(origin.fs), (origin, []))[1]
        for pair in pairs:
            if not pair.source.is_dir:
                source = origin.address(pair.source)
                if claims.get(pair.target) == source:
                    continue
                if (first := claims.setdefault(pair.target, source)) != source:
                    raise ValueError(f"{first} and {source} would both be {goal.url(pair.target)}")
            kept.append(pair)
    for origin, pairs in plans.values():
        Planner(origin.storage, goal.storage).check(pairs)
    return list(plans.values())


def _pairs(origin: Place, goal: Place, recursive: bool, several: bool) -> list["Pair"]:
    from warmfs._core.tree.plan import Pair, Planner

    planner, pattern = Planner(origin.storage, goal.storage, recursive), origin.is_pattern
    target = goal.location._replace(slash=True) if several or pattern else goal.location
    pairs = []
    # A pattern is expanded as a shell would, so where a file lands does not depend on the others.
    for entry in origin.entries():
        source = origin.url(entry.path) if pattern else origin.given
        if pattern and not entry.is_dir:
            found = [Pair(entry, planner.inside(goal.path, basename(entry.path), entry.path))]
        elif entry.is_dir and not recursive:
            if pattern:
                continue
            raise ValueError(f"{source} is a directory: copy it with -r")
        else:
            contents = entry.is_dir and basename(source) in (".", "..")
            found = planner.plan(origin.storage.locate(source + "/" * contents), target)
        if planner.same_store and found and not origin.revision:
            old, new = planner.real_path(entry.path), planner.real_path(found[0].target)
            if old == new:
                raise ValueError(f"{source} would be copied onto itself")
            if entry.is_dir and new.startswith(old.rstrip("/") + "/"):
                raise ValueError(f"{source} would be copied into itself")
        pairs += found
    if pattern and not pairs and not recursive:
        raise ValueError(f"{origin.given} matches only directories: copy them with -r")
    return pairs


def _absent(pairs: list["Pair"], goal: Place) -> list["Pair"]:
    from warmfs._core.tree.namespace import bulk

    existing = bulk.map(goal.storage.names.find_file, [pair.target for pair in pairs], _IN_FLIGHT)
    return [pair for pair, there in zip(pairs, existing, strict=True) if not there]


def _files(plans: _Plans) -> list["Pair"]:
    return [pair for _, pairs in plans for pair in pairs if not pair.source.is_dir]


class _Files(Progress):
    """Adds up the bytes of a transfer's files."""

    def __init__(self, advance: Advance) -> None:
        self._advance = advance

    def for_file(self, source: str, target: str) -> AbstractContextManager[Progress]:
        return nullcontext(_Bytes(self._advance))


class _Bytes(Progress):
    def __init__(self, advance: Advance) -> None:
        self._advance, self._done = advance, 0

    def set_done(self, done: int) -> None:
        self.advance(done - self._done)  # Negative when a file starts again.

    def advance(self, count: int) -> None:
        self._done += count
        self._advance(count)
