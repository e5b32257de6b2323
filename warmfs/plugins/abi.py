"""The numbers that say whether a plugin and this warmfs can work together.

Each group of operations has two. The API number rises when an operation is added; a plugin with an
earlier one loads as it always did, and one with an unknown one loads with a warning. The ABI number
rises for any other change; a plugin with another one is refused.
"""

from dataclasses import dataclass
from typing import NamedTuple

__all__ = ["CURRENT", "PluginMetadata", "Version", "Versions"]


class Version(NamedTuple):
    """The two numbers of one group of operations."""

    abi: int
    """Rises with an incompatible change."""
    api: int
    """Rises when an operation is added."""


class Versions(NamedTuple):
    """The version of each group of operations that a plugin was written against.

    The defaults never change, so a group that is left out means its first version.
    """

    filesystem: Version = Version(abi=1, api=1)
    """Every operation of a `Backend` that is in no other group."""
    reader: Version = Version(abi=1, api=1)
    """`Backend.read` and `Sink`."""
    writer: Version = Version(abi=1, api=1)
    """`Backend.open_writer`, `Backend.delete` and `Writer`."""
    memory_region: Version = Version(abi=1, api=1)
    """`Backend.map_region`."""


CURRENT = Versions(filesystem=Version(abi=1, api=2))
"""What this warmfs implements. Filesystem API 2 adds `options_from_url` and `refresh`."""


@dataclass(frozen=True)
class PluginMetadata:
    """Who made a plugin. It plays no part in compatibility."""

    name: str
    """The name by which messages and `unregister` refer to the plugin."""
    version: str
    """The plugin's own release number."""
    author: str = ""
    """Who maintains the plugin."""
    bug_reports: str = ""
    """Where to report a fault. It is quoted when the plugin is refused."""
