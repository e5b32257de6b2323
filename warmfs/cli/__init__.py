"""The `warmfs` command. Each command imports what it needs when it runs, so `--help` is quick."""

from warmfs.cli._main import main

__all__ = ["main"]
