"""`warmfs rm`."""

import errno
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

import click

from warmfs.cli._errors import Failures
from warmfs.cli._options import Option, json_flag, storage_options
from warmfs.cli._output import progress, say, say_json
from warmfs.cli._places import LOOKUPS_IN_FLIGHT, Place, places
from warmfs.cli._running import BarProgress
from warmfs.errors import DeleteError

if TYPE_CHECKING:
    from warmfs._core.tree.delete import Deletion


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
    from warmfs._core.tree.delete import Deletion
    from warmfs._core.tree.namespace import bulk

    found = places(urls, options)
    for place in found:
        place.refuse_root_and_dots("remove")
    deletions = {
        place.storage: Deletion(place.storage, recursive=recursive, keep_buckets=True)
        for place in found
    }
    failures, files = Failures(), {}
    for added in bulk.map(
        lambda p: _add(deletions[p.storage], p, recursive), found, LOOKUPS_IN_FLIGHT
    ):
        if not isinstance(added, OSError):
            files.update(added)
        elif not (force and isinstance(added, FileNotFoundError | NotADirectoryError)):
            failures.report(added)
    if not dry_run:
        with progress("removing", len(files), " files") as advance:
            for deletion in deletions.values():
                with suppress(DeleteError):  # Each failure is reported below.
                    deletion.run(BarProgress(advance))
        left = {
            storage.url(path): error
            for storage, deletion in deletions.items()
            for path, error in deletion.failures
        }
        for url, error in left.items():
            failures.report(OSError(f"{url} was not removed: {error.strerror or error}"))
            files.pop(url, None)
    if as_json:
        say_json(list(files.values()))
    elif dry_run:
        say(*files.values())
    failures.finish()


def _add(deletion: "Deletion", place: Place, recursive: bool) -> dict[str, str] | OSError:
    """Add what a URL stands for. Returns the URL of each file, and how to show it to the user."""
    from warmfs._core.tree.delete import is_file_or_link

    try:
        with place.naming_errors():
            entries = deletion.add(place.location)
    except OSError as error:
        return error
    if not entries and not recursive:
        return OSError(errno.EISDIR, "Is a directory: remove it with -r", place.given)
    if place.revision:
        return {place.url(place.location.literal): place.given}
    return {url: url for url in (place.url(s.path) for s in entries if is_file_or_link(s))}
