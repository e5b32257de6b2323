"""What users call: the fsspec filesystems and their files. Only this joins caches and backends."""

from warmfs.errors import PluginError
from warmfs.front._pieces import Piece as Piece
from warmfs.front._pieces import read_pieces as read_pieces
from warmfs.front._schemes import (
    GCSTakeover,
    S3Takeover,
    WarmFileSystem,
    WarmGCSFileSystem,
    WarmLocalFileSystem,
    WarmS3FileSystem,
    class_for,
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


def __getattr__(name: str) -> type[WarmFileSystem]:
    """`warmx` is the filesystem class for the scheme `x`, for entry points and pickles to name."""
    if not name.startswith("warm"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return class_for(name.removeprefix("warm"))
    except PluginError as error:
        raise AttributeError(str(error)) from error
