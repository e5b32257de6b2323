"""`warmfs cache`: shows or clears the cache that a machine's processes share."""

import click

import warmfs
from warmfs._stats import format_size
from warmfs.cli._options import json_flag, shared_dir_option
from warmfs.cli._output import say, say_json


@click.group(no_args_is_help=False)
def cache() -> None:
    """Show the shared cache's size, or clear it."""


@cache.command()
@shared_dir_option
@json_flag
def size(shared_dir: str | None, as_json: bool) -> None:
    """Show how much the shared cache holds, and where."""
    settings = warmfs.configure(shared_dir=shared_dir)
    folder, used = warmfs.shared_usage()
    if as_json:
        say_json({"folder": folder, "bytes": used, "max_bytes": settings.max_bytes})
    else:
        say(f"{format_size(used)} in {folder} (max_bytes is {format_size(settings.max_bytes)})")


@cache.command()
@shared_dir_option
@json_flag
def clear(shared_dir: str | None, as_json: bool) -> None:
    """Empty the shared cache. Running jobs fetch their blocks again."""
    warmfs.configure(shared_dir=shared_dir)
    folder, before = warmfs.shared_usage()
    warmfs.clear_cache(shared=True)
    freed = max(before - warmfs.shared_usage()[1], 0)
    if as_json:
        say_json({"folder": folder, "freed_bytes": freed})
    else:
        say(f"Freed {format_size(freed)} in {folder}")
