"""Cloud storage that reads like RAM."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from warmfs import errors, plugins
from warmfs.errors import FileChangedError
from warmfs.front._registration import register, unregister

if TYPE_CHECKING:
    from warmfs import cache
    from warmfs._core.runtime import clear_cache, configure, shared_usage, stats
    from warmfs._settings import Settings
    from warmfs._stats import Stats
    from warmfs.front._hints import Prefetch, iter_files, prefetch
    from warmfs.front._local_path import local_path
    from warmfs.front._otel import export_metrics
    from warmfs.front._schemes import filesystem, open
    from warmfs.front._wrap import wrap

__all__ = [
    "FileChangedError",
    "Prefetch",
    "Settings",
    "Stats",
    "cache",
    "clear_cache",
    "configure",
    "errors",
    "export_metrics",
    "filesystem",
    "iter_files",
    "local_path",
    "open",
    "plugins",
    "prefetch",
    "register",
    "shared_usage",
    "stats",
    "unregister",
    "wrap",
]

# Imported at first use, so that `import warmfs` costs little in a program that may never use it.
_PACKAGES = ("cache", "checkpoint", "gfile", "testing", "torch", "transformers")
_MODULES = {
    "_settings": ("Settings",),
    "_stats": ("Stats",),
    "front._hints": ("Prefetch", "iter_files", "prefetch"),
    "front._local_path": ("local_path",),
    "front._otel": ("export_metrics",),
    "_core.runtime": ("clear_cache", "configure", "shared_usage", "stats"),
    "front._schemes": ("filesystem", "open"),
    "front._wrap": ("wrap",),
}

# The summary is wanted even if only this process's workers read.
if os.environ.get("WARMFS_STATS"):
    importlib.import_module("warmfs._observing.recorder")


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return importlib.import_module(f"warmfs.{name}")
    if name == "__version__":
        from importlib.metadata import version

        return version("warmfs")
    for module, names in _MODULES.items():
        if name in names:
            value = globals()[name] = getattr(importlib.import_module(f"warmfs.{module}"), name)
            return value
    raise AttributeError(f"module 'warmfs' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
