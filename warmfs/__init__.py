"""Cloud storage that reads like RAM."""

import importlib
from typing import Any

from warmfs import cache, errors, plugins
from warmfs._settings import Settings
from warmfs._stats import Stats
from warmfs.errors import FileChangedError
from warmfs.front._hints import Prefetch, iter_files, prefetch
from warmfs.front._runtime import clear_cache, configure, shared_usage, stats
from warmfs.front._schemes import filesystem, open, register, unregister

__all__ = [
    "FileChangedError",
    "Prefetch",
    "Settings",
    "Stats",
    "cache",
    "clear_cache",
    "configure",
    "errors",
    "filesystem",
    "iter_files",
    "open",
    "plugins",
    "prefetch",
    "register",
    "shared_usage",
    "stats",
    "unregister",
]


def __getattr__(name: str) -> Any:
    if name in ("checkpoint", "gfile", "testing"):
        return importlib.import_module(f"warmfs.{name}")
    if name == "__version__":
        from importlib.metadata import version

        return version("warmfs")
    raise AttributeError(f"module 'warmfs' has no attribute {name!r}")
