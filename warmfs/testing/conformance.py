"""Runs the conformance suite on a store of your own: `python -m warmfs.testing.conformance`."""

import json
import os
import sys
from pathlib import Path
from typing import Any

import click

from warmfs.front._entry import resolve, storage_of
from warmfs.testing._limits import LIMITS

__all__: list[str] = []


@click.command(context_settings={"ignore_unknown_options": True})
@click.option(
    "--scratch",
    required=True,
    metavar="URL",
    help="A bucket, prefix or directory. Each test creates warmfs-conformance-<random>/ below it, "
    "touches nothing else, and removes it.",
)
@click.option("--options", default="{}", metavar="JSON", help="Storage options, as an object.")
@click.option(
    "--limit",
    "limits",
    multiple=True,
    type=click.Choice(LIMITS),
    help="Names that the store cannot hold: a//b, p together with p/q, or a\\b. MinIO has the "
    "first two limits, and Azure the last.",
)
@click.argument("pytest_arguments", nargs=-1, type=click.UNPROCESSED)
def _main(
    scratch: str, options: str, limits: tuple[str, ...], pytest_arguments: tuple[str, ...]
) -> None:
    """Check that a store keeps warmfs's promises. Other arguments, such as -k, go to pytest."""
    try:
        import pytest
    except ImportError:
        raise click.ClickException("this needs pytest: pip install pytest") from None
    storage_options = _parse(options)
    try:
        fs, path = resolve(scratch, storage_options)
        storage = storage_of(fs)
        if path == storage.root:
            raise ValueError("name a bucket or a directory")
        fs.info(path if storage.names.real_directories else path.partition("/")[0])
    except PermissionError:
        pass  # A grant on the prefix alone is enough.
    except (OSError, ValueError) as error:
        raise click.ClickException(f"cannot use {scratch!r}: {error}") from None

    class Choice:
        @pytest.fixture
        def chosen_store(self) -> tuple[str, dict[str, Any]]:
            return scratch, storage_options

        @pytest.fixture
        def chosen_limits(self) -> tuple[str, ...]:
            return limits

    module = Path(__file__).with_name("_conformance") / "_own_store.py"
    isolated = ["-c", os.devnull, "--noconftest", "-p", "no:cacheprovider"]
    # A long traceback would print the fixtures' values, and so the credentials.
    quiet = ["-q", "--tb=short", "--rootdir", str(module.parent)]
    sys.exit(pytest.main([str(module), *isolated, *quiet, *pytest_arguments], [Choice()]))


def _parse(options: str) -> dict[str, Any]:
    try:
        parsed = json.loads(options)
    except ValueError:
        parsed = None
    if not isinstance(parsed, dict):
        raise click.BadParameter("expected a JSON object", param_hint="--options")
    return parsed


if __name__ == "__main__":
    _main()
