"""`warmfs cat`."""

import errno
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from stat import S_ISREG

import click

from warmfs.cli._errors import Failures
from warmfs.cli._options import Option, Size, storage_options
from warmfs.cli._output import progress, write
from warmfs.cli._places import Place, places, shrink_cache
from warmfs.errors import os_error

_CHUNK = 4 << 20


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
    shrink_cache()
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
    if _is_always_short(wanted):  # Opening a handle would also read the file's first block.
        write(place.fs.cat_file(name, wanted.start, wanted.stop))
        return
    with place.fs.open(name, "rb") as file:
        offsets = range(file.size)[wanted]
        file.seek(offsets.start)
        with progress("reading", len(offsets), wanted=_goes_to_file()) as advance:
            for start in offsets[::_CHUNK]:
                data = file.read(min(_CHUNK, offsets.stop - start))
                write(data)
                advance(len(data))


def _is_always_short(wanted: slice) -> bool:
    """Whether the range fits in one chunk, whatever the size of the file."""
    # A range such as -8:100 is empty in a huge file, but not in a small one.
    is_mixed = (wanted.start or 0) < 0 and wanted.stop is not None and wanted.stop >= 0
    return not is_mixed and len(range(sys.maxsize)[wanted]) <= _CHUNK


def _goes_to_file() -> bool:
    """Behind a pipe there may be a pager, which a bar would draw over."""
    try:
        return S_ISREG(os.fstat(sys.stdout.fileno()).st_mode)
    except OSError:
        return False
