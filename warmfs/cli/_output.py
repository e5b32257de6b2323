"""What reaches the terminal: lines, tables, JSON, messages and progress bars."""

import json
import math
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime
from typing import TYPE_CHECKING, Any

import click

from warmfs._util.urls import public_text
from warmfs.cli._signals import Stopped

if TYPE_CHECKING:
    from warmfs.testing import Link

Advance = Callable[[int], None]

_BAR_DELAY_SECONDS = 0.5
_LINES_PER_WRITE = 1000

_bars: list[object] = []


def escape(text: str) -> str:
    """`text` on one line, with nothing in it that a terminal would obey or hide."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else _escaped(each) for each in text)


def _escaped(character: str) -> str:
    if "\udc80" <= character <= "\udcff":  # A byte of a local name that is not UTF-8.
        return f"\\x{ord(character) - 0xDC00:02x}"
    return ascii(character)[1:-1]


def write(data: bytes) -> None:
    """Send bytes to standard output. If its reader has gone, the command ends without a word."""
    try:
        view = memoryview(data)
        while view:  # Under `python -u` the stream is raw, and may take only a part.
            view = view[sys.stdout.buffer.write(view) :]
        sys.stdout.buffer.flush()
    except BrokenPipeError:
        raise Stopped(signal.SIGPIPE) from None
    except OSError as error:  # As an `OSError`, it would count against one URL only.
        raise click.ClickException(f"standard output: {error.strerror}") from error


def say(*lines: str) -> None:
    for start in range(0, len(lines), _LINES_PER_WRITE):
        text = "".join(escape(line) + "\n" for line in lines[start : start + _LINES_PER_WRITE])
        write(text.encode(sys.stdout.encoding, "backslashreplace"))


def complain(message: str) -> None:
    wipe = "\r\x1b[K" if _bars else ""  # The bar comes back below, at its next step.
    print(f"{wipe}warmfs: {escape(public_text(message))}", file=sys.stderr, flush=True)


def say_table(rows: Iterable[Sequence[str]], align: str, indent: str = "") -> None:
    """`align` has "<" or ">" for each column."""
    cells = [[escape(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    if widths and align[-1] == "<":
        widths[-1] = 0
    pattern = indent + "  ".join(f"{{:{s}{w or ''}}}" for s, w in zip(align, widths, strict=False))
    say(*(pattern.format(*row) if row[-1] else pattern.format(*row).rstrip() for row in cells))


def say_json(value: object) -> None:
    """One document on one line, in ASCII."""
    say(json.dumps(plain(value)))


def plain(value: Any) -> Any:
    """`value` in JSON's types."""
    if isinstance(value, Mapping):
        return {str(key): plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    if isinstance(value, datetime):
        return value.isoformat()
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    return value if value is None or isinstance(value, str | int) else str(value)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def rate(size: int, seconds: float) -> str:
    speed = size / max(seconds, 1e-9) / 1e6
    return f"{speed:,.0f} MB/s" if speed >= 10 else f"{speed:.2f} MB/s"


def describe_link(link: "Link") -> str:
    """The limits of a simulated link, leaving out a rate that has none."""
    rates = {"a connection": link.connection_rate, "in all": link.total_rate}
    limits = [f"{rate(int(each), 1)} {scope}" for scope, each in rates.items() if each < math.inf]
    return ", ".join([f"{link.latency * 1000:g} ms to the first byte", *limits])


@contextmanager
def progress(
    label: str, total: int | None, unit: str = "B", wanted: bool = True
) -> Iterator[Advance]:
    """A bar on standard error, if that is a terminal and the work lasts. Threads may share it."""
    if not (wanted and sys.stderr.isatty()):
        yield lambda count: None
        return
    from tqdm import tqdm

    lock = threading.Lock()
    with tqdm(
        desc=label,
        total=total,
        unit=unit,
        unit_scale=unit == "B",
        delay=_BAR_DELAY_SECONDS,
        dynamic_ncols=True,
        leave=False,
        miniters=0,
        smoothing=0.05,
    ) as bar:

        def advance(count: int) -> None:
            with lock:
                bar.update(count)

        _bars.append(bar)
        try:
            yield advance
        finally:
            _bars.pop()
