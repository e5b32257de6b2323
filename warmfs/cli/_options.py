"""The options that several commands share."""

import json
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import click

WORDS = "warmfs.words"
"""The key in `Context.meta` of the words that follow the command's name."""


class Size(click.ParamType):  # type: ignore[type-arg,unused-ignore]
    """A count of bytes, spelled as in the settings. With `signed`, it may be negative."""

    name = "size"

    def __init__(self, least: int = 0, signed: bool = False) -> None:
        self._least, self._signed = least, signed

    def convert(
        self, value: object, param: click.Parameter | None, ctx: click.Context | None
    ) -> int:
        from warmfs._settings import parse_size
        from warmfs._stats import format_size

        text = str(value)
        negative = self._signed and text.startswith("-")
        try:
            size = parse_size(text[negative:])
        except ValueError as error:
            self.fail(f"{text!r}: {error}", param, ctx)
        if size < self._least:
            self.fail(f"{text!r}: expected at least {format_size(self._least)}", param, ctx)
        return -size if negative else size


class Option(NamedTuple):
    """One storage option. `scheme` is "" unless the user named one."""

    scheme: str
    keys: tuple[str, ...]
    value: Any


_OPTION = re.compile(r"(?:([a-z][a-z0-9]*):)?(\w[\w-]*(?:\.[\w-]+)*)=(.*)", re.DOTALL)
# A secret or a project that happens to be all digits is still text.
_ALWAYS_TEXT = re.compile("key|secret|token|password|user|project|profile|owner|pays", re.I)


class _StorageOption(click.ParamType):  # type: ignore[type-arg,unused-ignore]
    name = "KEY=VALUE"

    def convert(
        self, value: object, param: click.Parameter | None, ctx: click.Context | None
    ) -> Option:
        match = _OPTION.fullmatch(str(value))
        if not match:  # The text is not repeated, since it may be a secret.
            self.fail("expected KEY=VALUE or SCHEME:KEY=VALUE", param, ctx)
        keys = tuple(match[2].split("."))
        return Option(match[1] or "", keys, _value(keys[-1], match[3]))


def _value(key: str, text: str) -> Any:
    if text in ("True", "False", "None"):
        text = text.lower().replace("none", "null")
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return text
    return text if type(value) in (int, float) and _ALWAYS_TEXT.search(key) else value


def nested(options: Iterable[Option]) -> dict[str, Any]:
    """The keywords for a filesystem. Of two values for a key, the later wins."""
    result: dict[str, Any] = {}
    for _, (*parents, last), value in options:
        holder = result
        for key in parents:
            inner = holder.get(key)
            holder[key] = dict(inner) if isinstance(inner, dict) else {}
            holder = holder[key]
        holder[last] = value
    return result


storage_options = click.option(
    "-o",
    "--option",
    "options",
    type=_StorageOption(),
    multiple=True,
    help="A storage option, such as token=anon, or s3:profile=training for one scheme. Repeatable.",
)
target_options = click.option(
    "-O",
    "--target-option",
    "target_options",
    type=_StorageOption(),
    multiple=True,
    help="A storage option of the target, which then takes none from -o. Repeatable.",
)
follow_links = click.option(
    "-L",
    "--follow-links",
    is_flag=True,
    help="Enter links to directories, instead of skipping them.",
)


def _help_if_alone(ctx: click.Context, option: click.Parameter, given: bool) -> None:
    """Other commands take -h for --help. These do too, if it is their only argument."""
    if given and ctx.meta.get(WORDS) == ["-h"]:
        click.echo(ctx.get_help())
        ctx.exit()


human_flag = click.option(
    "-h",
    "--human-readable",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_help_if_alone,
    help="Show sizes in KiB, MiB and so on, as is the default. --json gives bytes.",
)
json_flag = click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")
shared_dir_option = click.option(
    "--shared-dir",
    metavar="FOLDER",
    help="The cache's folder, in place of WARMFS_SHARED_DIR.",
)
