"""The group of commands, and the exit status of a run."""

import gc
import logging
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import click

from warmfs import plugins as registry
from warmfs._util.extension import describe_transport
from warmfs.cli._bench import bench
from warmfs.cli._browse import ls, stat
from warmfs.cli._cache import cache
from warmfs.cli._cat import cat
from warmfs.cli._check import check
from warmfs.cli._checkpoint import checkpoint
from warmfs.cli._copy import cp, mv
from warmfs.cli._demo import demo
from warmfs.cli._du import du
from warmfs.cli._errors import explain
from warmfs.cli._options import WORDS
from warmfs.cli._output import complain
from warmfs.cli._plugins import plugins
from warmfs.cli._remove import rm
from warmfs.cli._serve import serve
from warmfs.cli._signals import Stopped, catch_signals, die_by, restore_signals
from warmfs.cli._stats import stats
from warmfs.cli._sync import sync
from warmfs.cli._warm import warm

_OBJECTS_PER_COLLECTION = 50_000


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        ctx.meta[WORDS] = args[1:]
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (click.ClickException, click.exceptions.Exit):
            raise
        except Exception as error:
            if ctx.params["debug"]:
                raise
            raise click.ClickException(explain(error)) from error


def _show_version(ctx: click.Context, option: click.Parameter, asked: bool) -> None:
    if asked and not ctx.resilient_parsing:
        from importlib.metadata import version

        click.echo(f"warmfs {version('warmfs')}\ntransport: {describe_transport()}")
        ctx.exit()


@click.group(
    cls=_Commands,
    commands=[
        ls, du, stat, cat, cp, sync, mv, rm, warm, cache, stats, checkpoint, plugins, bench, demo,
        serve, check,
    ],
    context_settings={"help_option_names": ["-h", "--help"]},
    invoke_without_command=True,
    subcommand_metavar="COMMAND [ARGS]...",
)  # fmt: skip
@click.option(
    "--version",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_show_version,
    help="Show the version and the transport, and exit.",
)
@click.option("--debug", is_flag=True, help="Log every request, and show tracebacks.")
@click.option(
    "--plugin",
    "plugin_files",
    type=click.Path(exists=True, dir_okay=False),
    multiple=True,
    help="Load a plugin from a Python file. Repeatable.",
)
@click.pass_context
def commands(ctx: click.Context, debug: bool, plugin_files: Sequence[str]) -> None:
    """Cloud storage that reads like RAM.

    A URL is gs://bucket/key, s3://bucket/key, a local path, or has a scheme that `warmfs plugins`
    lists, such as https.
    """
    if debug:
        # Only warmfs's loggers, since the debug logs of the SDKs hold credentials.
        logging.basicConfig(format="%(relativeCreated)6d ms %(name)s: %(message)s")
        logging.getLogger("warmfs").setLevel(logging.DEBUG)
    for file in plugin_files:
        registry.register(file)
    if ctx.invoked_subcommand is None:
        click.echo(ctx.get_help())


def run(arguments: Sequence[str] | None = None) -> int:
    """Run one command and return its status: 0, 1 after an error, or 2 after wrong usage."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: complain(f"warning: {message}")
            return commands.main(arguments, "warmfs", standalone_mode=False) or 0
    except click.ClickException as error:
        complain(explain(error))
        return error.exit_code


def main() -> NoReturn:
    """Run the command in `sys.argv`, and exit."""
    # Imports and listings create many objects that all live on. Looking for garbage among them
    # every 700, as is the default, takes a tenth of a short command's time.
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    try:
        catch_signals()
        status = run()
        restore_signals()
    except Stopped as stopped:  # Unfinished writes have been aborted by now.
        die_by(stopped.number)
    try:
        sys.stdout.flush()
    except OSError:  # The command has reported it, and the interpreter would do so again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    gc.freeze()  # Otherwise the interpreter goes through every object several times as it exits.
    sys.exit(status)
