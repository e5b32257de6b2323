"""Local and mounted files, under the scheme "file"."""

from warmfs.filesystems.posix._backend import PosixBackend
from warmfs.plugins import Plugin, PluginMetadata, abi

__all__ = ["plugin"]

plugin = Plugin(PluginMetadata("posix", "0.1.0", "warmfs"), {"file": PosixBackend}, abi.CURRENT)
