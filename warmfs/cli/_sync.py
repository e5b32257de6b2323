"""`warmfs sync`."""

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from warmfs._stats import format_size
from warmfs.cli._errors import Failures, explain
from warmfs.cli._options import Option, follow_links, json_flag, storage_options, target_options
from warmfs.cli._output import complain, counted, progress, say, say_json
from warmfs.cli._places import shrink_cache, sources_and_target
from warmfs.cli._running import FileBytes, report_skipped, run_stoppably

if TYPE_CHECKING:
    from warmfs._core.tree.sync.run import Side, Sync


@click.command()
@click.argument("source")
@click.argument("target")
@click.option("--delete", is_flag=True, help="Remove from TARGET what SOURCE does not have.")
@click.option("--dry-run", is_flag=True, help="List what would be done, and change nothing.")
@click.option(
    "--exclude",
    metavar="PATTERN",
    multiple=True,
    help="Neither copy nor delete what matches, as in .gitignore: '*.tmp', 'logs/'. Repeatable.",
)
@click.option("--size-only", is_flag=True, help="Take files of equal size to be equal, unread.")
@follow_links
@json_flag
@storage_options
@target_options
def sync(
    source: str,
    target: str,
    delete: bool,
    dry_run: bool,
    exclude: Sequence[str],
    size_only: bool,
    follow_links: bool,
    as_json: bool,
    options: Sequence[Option],
    target_options: Sequence[Option],
) -> None:
    """Make TARGET hold what the directory SOURCE holds.

    Only new and changed files are sent. Files are compared by content, never by time. After an
    interruption, run the same command again.
    """
    from warmfs._core.tree.sync.run import Options, Side, Sync

    shrink_cache()
    [origin], goal = sources_and_target([source], target, options, target_options)
    began = time.perf_counter()
    ours, theirs = (Side(place.storage, place.location.literal) for place in (origin, goal))
    with origin.naming_errors(), goal.naming_errors():
        job = Sync(ours, theirs, Options(delete, exclude, follow_links, size_only, dry_run))
    report_skipped(origin, job.skipped)
    with progress("comparing", job.size_of(job.plan.undecided)) as advance:
        job.compare(FileBytes(advance))
    with progress("copying", job.size_of(job.plan.copy), wanted=not dry_run) as advance:
        run_stoppably(job, lambda: job.run(FileBytes(advance)), origin, goal)
    if as_json:
        say_json(_document(job, theirs) | {"seconds": time.perf_counter() - began})
    else:
        say(*(_actions(job, theirs) if dry_run else ()), _summary(job, dry_run))
    _report_trouble(job)


def _actions(job: "Sync", target: "Side") -> list[str]:
    lines = [f"{job.plan.copy[name]:<8}{target.url(name)}" for name in sorted(job.copied)]
    return lines + [f"{'delete':<8}{target.storage.url(stat.path)}" for stat in job.deleted]


def _summary(job: "Sync", dry_run: bool) -> str:
    copied, deleted = ("to copy", "to delete") if dry_run else ("copied", "deleted")
    counts = {
        deleted: len(job.deleted),
        "unchanged": len(job.plan.unchanged),
        "skipped": len(job.skipped),
        "failed": len(job.failures),
    }
    first = f"{counted(len(job.copied), 'file')} {copied} ({format_size(job.size_of(job.copied))})"
    return ", ".join([first, *(f"{count:,} {what}" for what, count in counts.items() if count)])


def _document(job: "Sync", target: "Side") -> dict[str, object]:
    return {
        "copied": [target.url(name) for name in sorted(job.copied)],
        "deleted": [target.storage.url(stat.path) for stat in job.deleted],
        "files": len(job.copied),
        "bytes": job.size_of(job.copied),
        "unchanged": len(job.plan.unchanged),
        "skipped": len(job.skipped),
        "failed": len(job.failures),
    }


def _report_trouble(job: "Sync") -> None:
    failures = Failures()
    if job.journal.error:
        complain(f"warning: the next sync will compare again: {explain(job.journal.error)}")
    for url, outcome, cause in job.failures:
        reason = getattr(cause, "strerror", None) or cause
        failures.report(OSError(f"{url} was not {outcome}: {reason}"))
    if job.untried:
        failures.report(OSError(f"gave up, with {counted(job.untried, 'more file')} to copy"))
    if job.plan.deletes_withheld:
        failures.report(OSError(f"--delete was not carried out: {job.plan.deletes_withheld}"))
    failures.finish()
