"""`warmfs ls` and `warmfs stat`."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import click

from warmfs._stats import format_size
from warmfs.cli._errors import Failures
from warmfs.cli._options import Option, human_flag, json_flag, storage_options
from warmfs.cli._output import counted, plain, say, say_json, say_table
from warmfs.cli._places import Place, places
from warmfs.plugins import FileStat


@click.command()
@click.argument("urls", metavar="URL...", nargs=-1, required=True)
@click.option("-l", "--long", is_flag=True, help="Show sizes, times in UTC, and a total.")
@click.option("-r", "-R", "--recursive", is_flag=True, help="List the files at every depth.")
@human_flag
@json_flag
@storage_options
def ls(
    urls: Sequence[str], long: bool, recursive: bool, as_json: bool, options: Sequence[Option]
) -> None:
    """List a directory, or what a pattern matches."""
    failures, rows = Failures(), []
    for place in places(urls, options):
        with failures.reporting(), place.naming_errors():
            for entries in _pages(place, recursive):
                if as_json or long:
                    rows += [_summary(place, entry) for entry in entries]
                else:
                    say(*(_url(place, entry) for entry in entries))
    if as_json:
        say_json(rows)
    elif long and rows:
        say_table(map(_long_row, rows), "><<")
        sizes = [row["size"] for row in rows if row["type"] == "file"]
        say(f"{counted(len(sizes), 'file')}, {format_size(sum(sizes))}")
    failures.finish()


def _pages(place: Place, recursive: bool) -> Iterator[list[FileStat]]:
    """A directory's entries as they arrive, and anything else at once."""
    names, path = place.storage.names, place.path
    pages = iter(()) if place.revision or place.is_pattern else names.iter_ls(path, recursive)
    first = None
    with suppress(PermissionError):  # It may be a file, which needs no right to list.
        first = next(pages, None)
    if first is None:
        yield _listing(place, recursive)
        return
    with suppress(PermissionError):  # A grant on "d/*" does not cover the name "d".
        if recursive and not place.location.slash and (file := names.find_file(path)):
            first.insert(0, file)
    yield first
    yield from pages


def _listing(place: Place, recursive: bool) -> list[FileStat]:
    if recursive:
        return [entry for entry in place.entries(True) if entry.is_link or not entry.is_dir]
    if place.revision or place.is_pattern:
        return place.entries()
    return place.storage.names.ls(place.path, slash=place.location.slash)


def _url(place: Place, entry: FileStat) -> str:
    url = place.address(entry)
    return url + "/" if entry.is_dir and not url.endswith("/") else url


def _summary(place: Place, entry: FileStat) -> dict[str, Any]:
    modified = None
    if entry.mtime_ns is not None:
        with suppress(ValueError, OverflowError, OSError):  # A year that has five digits.
            modified = datetime.fromtimestamp(entry.mtime_ns // 1000 / 1e6, UTC)
    return {
        "url": _url(place, entry),
        "type": "directory" if entry.is_dir else "file",
        "size": None if entry.is_dir else entry.size,
        "modified": modified,
        "version": None if entry.is_dir else entry.version,
    }


def _long_row(row: dict[str, Any]) -> tuple[str, str, str]:
    size = "-" if row["size"] is None else format_size(row["size"])
    return size, f"{row['modified']:%Y-%m-%d %H:%M:%S}" if row["modified"] else "-", row["url"]


@click.command()
@click.argument("url")
@json_flag
@storage_options
def stat(url: str, as_json: bool, options: Sequence[Option]) -> None:
    """Show what the store knows about a file."""
    [place] = places([url], options)
    with place.naming_errors():
        path, revision, slash, _ = place.location
        entry = place.storage.names.info(path, revision, complete=True, slash=slash)
    summary, details = _summary(place, entry), plain(entry.details)
    if as_json:
        say_json(summary | {"details": details})
        return
    if not entry.is_dir and entry.size >= 1024:
        summary["size"] = f"{entry.size} ({format_size(entry.size)})"
    fields = plain(summary) | {k: v for k, v in sorted(details.items()) if k not in summary}
    say_table(
        (
            (name, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
            for name, value in fields.items()
            if value not in (None, "", {})
        ),
        "<<",
    )
