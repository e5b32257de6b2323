"""`warmfs ls`, `stat` and `cat`."""

import errno
import json
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from stat import S_ISREG
from typing import Any

import click

from warmfs._stats import format_size
from warmfs.cli._errors import Failures
from warmfs.cli._options import Option, Size, human_flag, json_flag, storage_options
from warmfs.cli._output import counted, plain, progress, say, say_json, say_table, write
from warmfs.cli._places import Place, keep_little, places
from warmfs.errors import os_error
from warmfs.plugins import FileStat

_CHUNK = 4 << 20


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


def _parse_range(ctx: click.Context, param: click.Parameter, text: str) -> slice:
    if text.count(":") != 1:
        raise click.BadParameter(f"{text!r}: expected START:END, such as 0:1KiB, 1M: or -8:")
    start, end = (
        Size(signed=True).convert(each, param, ctx) if each.strip() else None
        for each in text.split(":")
    )
    if start is not None and end is not None and (start < 0) == (end < 0) and end < start:
        raise click.BadParameter(f"{text!r}: the end lies before the start")
    return slice(start, end)


@click.command()
@click.argument("urls", metavar="URL...", nargs=-1, required=True)
@click.option(
    "--range",
    "wanted",
    metavar="START:END",
    default=":",
    callback=_parse_range,
    help="Only these bytes of each file, as in a Python slice: 0:1KiB, 1M:, or -8: for the last 8.",
)
@storage_options
def cat(urls: Sequence[str], wanted: slice, options: Sequence[Option]) -> None:
    """Write files, or a range of their bytes, to standard output."""
    keep_little()
    send_to_output(places(urls, options), wanted)


def send_to_output(sources: Sequence[Place], wanted: slice) -> None:
    failures = Failures()
    for place in sources:
        with failures.reporting(), place.naming_errors():
            if place.is_pattern:
                names = [place.url(entry.path) for entry in place.entries() if not entry.is_dir]
            else:
                names = [place.given]
            for name in names:
                try:
                    _send(place, name, wanted)
                except FileNotFoundError:
                    with suppress(PermissionError):
                        if place.fs.isdir(name):
                            raise os_error(errno.EISDIR, name) from None
                    raise
    failures.finish()


def _send(place: Place, name: str, wanted: slice) -> None:
    if len(range(sys.maxsize)[wanted]) <= _CHUNK and not (
        (wanted.start or 0) < 0 <= (-1 if wanted.stop is None else wanted.stop)
    ):
        # Short in a file of any size, so it needs no handle, whose opening reads the first block.
        write(place.fs.cat_file(name, wanted.start, wanted.stop))
        return
    with place.fs.open(name, "rb") as file:
        span = range(file.size)[wanted]
        file.seek(span.start)
        with progress("reading", len(span), wanted=_goes_to_file()) as advance:
            for start in span[::_CHUNK]:
                data = file.read(min(_CHUNK, span.stop - start))
                write(data)
                advance(len(data))


def _goes_to_file() -> bool:
    """Behind a pipe there may be a pager, which a bar would draw over."""
    try:
        return S_ISREG(os.fstat(sys.stdout.fileno()).st_mode)
    except OSError:
        return False
