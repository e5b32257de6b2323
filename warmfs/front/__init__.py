"""The fsspec filesystems and their files: a thin adapter over the engine in `warmfs._core`."""

import importlib
from typing import TYPE_CHECKING, Any

from warmfs.errors import PluginError

if TYPE_CHECKING:
    from warmfs.front._schemes import WarmFileSystem

__all__ = ["WarmFileSystem"]

# Only `WarmFileSystem` is public. The others are here so that entry points can name them.
_CLASSES = [
    "GCSTakeover",
    "S3Takeover",
    "WarmFileSystem",
    "WarmGCSFileSystem",
    "WarmLocalFileSystem",
    "WarmS3FileSystem",
]


def __getattr__(name: str) -> Any:
    """`warmx` is the filesystem class for the scheme `x`, for entry points and pickles to name."""
    if name in _CLASSES:  # Imported at first use, since `import warmfs` passes through here.
        return getattr(importlib.import_module(f"{__name__}._schemes"), name)
    if not name.startswith("warm"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from warmfs.front._schemes import class_for

    try:
        return class_for(name.removeprefix("warm"))
    except PluginError as error:
        raise AttributeError(str(error)) from error
