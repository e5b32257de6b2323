"""`warmfs rm`."""

import errno
from collections.abc import Sequence
from dataclasses import dataclass, field

import click

from warmfs.cli._errors import Failures
from warmfs.cli._options import Option, json_flag, storage_options
from warmfs.cli._output import Advance, progress, say, say_json
from warmfs.cli._places import Place, places
from warmfs.errors import DeleteError
from warmfs.plugins import FileStat

_IN_FLIGHT = 32
# Files between two steps of the bar: one full round of batches.
_ROUND = 3200


@dataclass
class _Doomed:
    """What one URL stands for."""

    place: Place
    files: list[FileStat] = field(default_factory=list)
    directories: list[FileStat] = field(default_factory=list)
    buckets: list[FileStat] = field(default_factory=list)
    """Emptied, and kept."""
    unlisted: list[tuple[str, OSError]] = field(default_factory=list)
    error: OSError | None = None


@click.command()
@click.argument("urls", metavar="URL...", nargs=-1, required=True)
@click.option("-r", "-R", "--recursive", is_flag=True, help="Remove directories and all they hold.")
@click.option("-f", "--force", is_flag=True, help="Pass over URLs that name nothing.")
@click.option("--dry-run", is_flag=True, help="List the files, and remove nothing.")
@json_flag
@storage_options
def rm(
    urls: Sequence[str],
    recursive: bool,
    force: bool,
    dry_run: bool,
    as_json: bool,
    options: Sequence[Option],
) -> None:
    """Remove files. A bucket is emptied, and stays."""
    from warmfs._core.tree.namespace import bulk

    found = places(urls, options)
    for place in found:
        is_dot = place.fs._scheme == "file" and _last_name(place.given) in (".", "..")
        if is_dot or place.path == place.fs._store.backend.root:
            raise ValueError(f"refusing to remove {place.given}: name what is to go")
    failures, plans = Failures(), []
    for plan in bulk.map(lambda place: _plan(place, recursive), found, _IN_FLIGHT):
        if plan.error is None:
            plans.append(plan)
        elif not (force and isinstance(plan.error, FileNotFoundError | NotADirectoryError)):
            failures.report(plan.error)
    names = list(dict.fromkeys(plan.place.address(each) for plan in plans for each in plan.files))
    if not dry_run:
        with progress("removing", len(names), " files") as advance:
            left = _remove(plans, advance)
        for url, error in left.items():
            failures.report(OSError(f"{url} was not removed: {error.strerror or error}"))
        names = [name for name in names if name not in left]
    if as_json:
        say_json(names)
    elif dry_run:
        say(*names)
    failures.finish()


def _last_name(path: str) -> str:
    return path.rstrip("/").rpartition("/")[2]


def _plan(place: Place, recursive: bool) -> _Doomed:
    plan = _Doomed(place)
    try:
        with place.naming_errors():
            entries = place.fs._doomed(place.given, recursive, None, plan.unlisted)
            if not entries and not recursive:
                raise OSError(errno.EISDIR, "Is a directory: remove it with -r", place.given)
    except OSError as error:
        plan.error = error
        return plan
    has_buckets = place.fs._scheme in ("gs", "s3")
    for entry in entries:
        if entry.is_link or not entry.is_dir:
            plan.files.append(entry)
        elif "/" in entry.path or not has_buckets:
            plan.directories.append(entry)
        else:
            plan.buckets.append(entry)
    return plan


def _remove(plans: Sequence[_Doomed], advance: Advance) -> dict[str, OSError]:
    """Returns what remains, and why. Directories that those keep alive are not named too."""
    from warmfs._core.tree.changes import remove_all, remove_uncovered

    left: dict[str, OSError] = {}
    merged: dict[int, _Doomed] = {}
    for plan in plans:
        if plan.place.revision:
            try:
                plan.place.fs.rm_file(plan.place.given)
            except OSError as error:
                left[plan.place.given] = error
            advance(1)
            continue
        whole = merged.setdefault(id(plan.place.fs), _Doomed(plan.place))
        whole.files += plan.files
        whole.directories += plan.directories
        whole.buckets += plan.buckets
        whole.unlisted += plan.unlisted
    for plan in merged.values():
        names = plan.place.fs._names
        files = list({each.path: each for each in plan.files}.values())
        failed: list[tuple[str, OSError]] = []
        for start in range(0, len(files), _ROUND):
            try:
                remove_all(names, files[start : start + _ROUND], [], [])
            except DeleteError as error:
                failed += error.failures
            advance(min(_ROUND, len(files) - start))
        try:
            remove_all(names, plan.directories, failed, plan.unlisted)
            if plan.place.fs._is_s3:
                remove_uncovered(names, files + plan.directories + plan.buckets)
        except DeleteError as error:
            own = {path for path, _ in failed + plan.unlisted}
            causes = {id(cause) for _, cause in failed + plan.unlisted}
            for path, cause in error.failures:
                if path in own or id(cause) not in causes:
                    left[plan.place.url(path)] = cause
    return left
