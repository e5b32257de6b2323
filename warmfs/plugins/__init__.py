"""The backend interface, its version numbers and the registry."""

from warmfs.plugins import abi
from warmfs.plugins._backend import (
    Backend,
    Capability,
    Checksum,
    FileStat,
    ListRequest,
    Page,
    ReadRequest,
    Sink,
    Writer,
    WriteRequest,
)
from warmfs.plugins._plugin import Plugin
from warmfs.plugins._registry import PluginStatus, describe, register, schemes, unregister
from warmfs.plugins._retry import Retry
from warmfs.plugins.abi import PluginMetadata

__all__ = [
    "Backend",
    "Capability",
    "Checksum",
    "FileStat",
    "ListRequest",
    "Page",
    "Plugin",
    "PluginMetadata",
    "PluginStatus",
    "ReadRequest",
    "Retry",
    "Sink",
    "WriteRequest",
    "Writer",
    "abi",
    "describe",
    "register",
    "schemes",
    "unregister",
]
