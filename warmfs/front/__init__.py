"""What users call: the fsspec filesystems and their files. Only this joins caches and backends."""

import importlib
from typing import TYPE_CHECKING, Any

from warmfs.errors import PluginError

if TYPE_CHECKING:
    from warmfs.front._pieces import Piece as Piece
    from warmfs.front._pieces import read_pieces as read_pieces
    from warmfs.front._schemes import (
        GCSTakeover,
        S3Takeover,
        WarmFileSystem,
        WarmGCSFileSystem,
        WarmLocalFileSystem,
        WarmS3FileSystem,
    )
    from warmfs.front._schemes import resolve as resolve

__all__ = [
    "GCSTakeover",
    "S3Takeover",
    "WarmFileSystem",
    "WarmGCSFileSystem",
    "WarmLocalFileSystem",
    "WarmS3FileSystem",
]

# Imported at first use, since `import warmfs` passes through here.
_HOMES = {"Piece": "_pieces", "read_pieces": "_pieces"}
_HOMES |= dict.fromkeys([*__all__, "resolve"], "_schemes")


def __getattr__(name: str) -> Any:
    """`warmx` is the filesystem class for the scheme `x`, for entry points and pickles to name."""
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    if not name.startswith("warm"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from warmfs.front._schemes import class_for

    try:
        return class_for(name.removeprefix("warm"))
    except PluginError as error:
        raise AttributeError(str(error)) from error
