"""The command: its options, what it refuses, and how it ends after a signal."""

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

import click

from warmfs.cli._check._redaction import Redactor, without_secrets
from warmfs.cli._errors import explain
from warmfs.cli._options import Option, json_flag, nested, storage_options
from warmfs.cli._output import complain, progress
from warmfs.cli._places import Place, places
from warmfs.cli._signals import Stopped
from warmfs.plugins import Capability

if TYPE_CHECKING:
    from warmfs.cli._check._run import Run

# Whatever the user has set, since an answer from a cache would hide the store's.
_UNCACHED = (Option("", ("cache",), False), Option("", ("cache_timeout",), 0))


@click.command()
@click.argument("url")
@json_flag
@storage_options
def check(url: str, as_json: bool, options: Sequence[Option]) -> None:
    """Check that a store keeps the promises that warmfs relies on.

    URL is a bucket, a prefix or a directory. The checks upload about 100 MiB to a new directory
    below it, touch nothing else, and remove it. The report holds no secrets.

    The status is 3 if the store breaks a promise, and 1 if a check or the removal could not be
    finished.
    """
    from warmfs.cli._check._report import Report
    from warmfs.cli._check._run import Run
    from warmfs.cli._check._stores import scratch_for

    redactor = Redactor()
    redactor.learn([url, *(nested([option]) for option in options)])
    redactor.learn_environment(os.environ)
    try:
        [place] = places([url], [*options, *_UNCACHED])
        redactor.learn(place.fs.storage_options)  # With those from fsspec's configuration.
        _require_writable(place)
        run = Run(scratch_for(place, redactor))
    except click.ClickException:
        raise
    except Exception as error:
        raise click.ClickException(redactor.redact(explain(error))) from None
    report = Report(run, redactor, as_json)
    report.begin()
    try:
        _execute(run)
    finally:
        report.finish()
    if refusal := report.refusal():
        raise click.ClickException(refusal)
    raise click.exceptions.Exit(report.status)


def _require_writable(place: Place) -> None:
    store, url = place.storage.store, without_secrets(place.given)
    if Capability.WRITE not in store.capabilities:
        problem = f"check has to write, and the {store.name} backend is read-only"
    elif store.has_buckets and not place.path:
        problem = "name a bucket"
    elif place.revision or (store.has_urls and "?" in place.path):
        problem = "name a directory, with no version or query"
    else:
        return
    raise click.ClickException(f"{url}: {problem}")


def _execute(run: "Run") -> None:
    """On a thread of its own, so that a signal cannot land between a request and its reply."""
    from warmfs._util.pool import Pool
    from warmfs.cli._check._run import CHECKS

    with progress("checking", len(CHECKS), " checks") as advance:
        running = Pool("warmfs-check", 1).submit(lambda: run.execute(advance))
        try:
            running.result()
        except Stopped:
            run.scratch.cancelled.set()
            with suppress(OSError):  # After SIGHUP the terminal is gone.
                complain(f"removing {run.scratch.url}; a second Ctrl-C quits at once")
            running.wait()
            raise
