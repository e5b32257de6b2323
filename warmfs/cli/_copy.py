"""`warmfs cp` and `warmfs mv`."""

import errno
import os
import sys
import time
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import click

from warmfs.cli._cat import send_to_output
from warmfs.cli._copy_plan import Rules, file_sizes, plan_copies, without_existing
from warmfs.cli._options import Option, follow_links, json_flag, storage_options, target_options
from warmfs.cli._output import progress, say_json
from warmfs.cli._places import Place, places, shrink_cache, sources_and_target
from warmfs.cli._running import FileBytes, report_skipped, run_stoppably
from warmfs.errors import os_error

if TYPE_CHECKING:
    pass

_STANDARD_STREAM = "-"
_INPUT_CHUNK = 4 << 20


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
    if _STANDARD_STREAM in sources and (
        len(sources) > 1 or target == _STANDARD_STREAM or recursive
    ):
        raise click.UsageError("standard input is one file, and needs a file's URL as its target")
    if target == _STANDARD_STREAM and (recursive or no_clobber or as_json or target_options):
        raise click.UsageError("-r, -n, -O and --json cannot be used with standard output")
    shrink_cache()
    if target == _STANDARD_STREAM:
        send_to_output(places(sources, options), slice(None))
        return
    origins, goal = sources_and_target(sources, target, options, target_options)
    began = time.perf_counter()
    if _STANDARD_STREAM in sources:
        size = _copy_input(goal, no_clobber)
        if as_json:
            _say_totals([] if size is None else [size], int(size is None), began)
        return
    plans = plan_copies(origins, goal, Rules(recursive, follow_links))
    wanted = len(file_sizes(plans)) + sum(len(plan.skipped) for plan in plans)
    for plan in plans:
        report_skipped(plan.origin, plan.skipped)
    if no_clobber:
        plans = [plan._replace(pairs=without_existing(plan.pairs, goal)) for plan in plans]
    sizes, mode = file_sizes(plans), CREATE if no_clobber else OVERWRITE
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
    from warmfs._core.tree.transfer import Transfer

    if not sources:
        raise click.UsageError("expected a SOURCE and a TARGET")
    if _STANDARD_STREAM in (*sources, target):
        raise click.UsageError("standard input and output cannot be moved: use cp")
    shrink_cache()
    origins, goal = sources_and_target(sources, target, options, target_options)
    began = time.perf_counter()
    for origin in origins:
        origin.refuse_root_and_dots("move")
        if origin.storage.is_bucket(origin.path) and not recursive:
            raise ValueError(f"{origin.given} is a bucket: move all that it holds with -r")
    plans = plan_copies(origins, goal, Rules(recursive, moving=True))
    sizes = file_sizes(plans)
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
