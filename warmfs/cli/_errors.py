"""An exception as one line."""

from collections.abc import Iterator
from contextlib import contextmanager

import click

from warmfs.cli._output import complain


def explain(error: BaseException) -> str:
    if isinstance(error, click.UsageError):
        command = error.ctx.command_path if error.ctx else "warmfs"
        return f"{' '.join(error.format_message().split())} (see '{command} --help')"
    if isinstance(error, click.ClickException):
        return error.format_message()
    if isinstance(error, OSError) and error.strerror:
        return error.strerror if error.filename is None else f"{error.filename}: {error.strerror}"
    if isinstance(error, KeyError) and len(error.args) == 1:
        return str(error.args[0])
    if isinstance(error, OSError | ValueError | ImportError) and str(error):
        return str(error)
    return f"{type(error).__name__}: {error} (--debug shows where)"


class Failures:
    """Lets a command go on to its other URLs after one has failed."""

    def __init__(self) -> None:
        self._any = False

    @contextmanager
    def reporting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if click.get_current_context().find_root().params["debug"]:
                raise
            self.report(error)

    def report(self, error: BaseException) -> None:
        self._any = True
        complain(explain(error))

    def finish(self) -> None:
        if self._any:
            raise click.exceptions.Exit(1)
