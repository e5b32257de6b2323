"""`warmfs du`."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import click

from warmfs._core.tree.paths import ancestors, below, join
from warmfs._stats import format_size
from warmfs.cli._errors import Failures
from warmfs.cli._options import Option, human_flag, json_flag, storage_options
from warmfs.cli._output import counted, progress, say_json, say_table
from warmfs.cli._places import Place, places
from warmfs.plugins import FileStat


@click.command()
@click.argument("urls", metavar="URL...", nargs=-1, required=True)
@click.option(
    "-d",
    "--max-depth",
    type=click.IntRange(min=0),
    default=0,
    metavar="N",
    help="Also show the directories down to N levels below.",
)
@click.option("-s", "--summarize", is_flag=True, help="Show only the totals, as is the default.")
@human_flag
@json_flag
@storage_options
def du(
    urls: Sequence[str], max_depth: int, summarize: bool, as_json: bool, options: Sequence[Option]
) -> None:
    """Add up the files of a directory, or of each match.

    URL may be a pattern.
    """
    if summarize and max_depth:
        raise click.UsageError("-s and -d contradict each other")
    failures = Failures()
    rows: list[dict[str, Any]] = []
    for place in places(urls, options):
        with failures.reporting(), place.naming_errors():
            for entry in place.entries():
                rows += _usage(place, entry, max_depth)
    if as_json:
        say_json(rows)
    else:
        cells = [(format_size(r["bytes"]), counted(r["files"], "file"), r["url"]) for r in rows]
        say_table(cells, ">><")
    failures.finish()


def _usage(place: Place, top: FileStat, max_depth: int) -> Iterator[dict[str, Any]]:
    """A row for each directory that holds files, and last the total."""
    from warmfs._core.tree.links import special_kind

    if not top.is_dir:
        yield {"url": place.address(top), "bytes": top.size, "files": 1}
        return
    storage, inside = place.storage, join(top.path, "")
    sizes: Counter[str] = Counter()
    counts: Counter[str] = Counter()
    with progress("listing", None, " files") as advance:
        for stat in place.walk(top.path):
            if not (stat.is_dir or special_kind(storage, stat)):
                above = ancestors(below(top.path, stat.path))[:max_depth]
                for directory in [inside, *(f"{inside}{name}/" for name in above)]:
                    sizes[directory] += stat.size
                    counts[directory] += 1
                advance(1)
    for directory in [*sorted(counts.keys() - {inside}), inside]:
        yield {"url": place.url(directory), "bytes": sizes[directory], "files": counts[directory]}
