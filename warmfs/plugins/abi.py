"""The numbers that say whether a plugin and this warmfs can work together.

Each group of operations has two. The API number rises when an operation is added; a plugin with an
earlier one loads as it always did, and one with an unknown one loads with a warning. The ABI number
rises for any other change; a plugin with another one is refused.
"""

from dataclasses import dataclass
from typing import NamedTuple

__all__ = ["CURRENT", "PluginMetadata", "Version", "Versions"]


class Version(NamedTuple):
    abi: int
    api: int


class Versions(NamedTuple):
    """What a plugin was written against. The defaults never change, so silence means the first."""

    filesystem: Version = Version(abi=1, api=1)
    reader: Version = Version(abi=1, api=1)
    writer: Version = Version(abi=1, api=1)
    memory_region: Version = Version(abi=1, api=1)


CURRENT = Versions(filesystem=Version(abi=1, api=2))
"""What this warmfs implements. Filesystem API 2 adds `options_from_url` and `refresh`."""


@dataclass(frozen=True)
class PluginMetadata:
    """Who made a plugin. It plays no part in compatibility."""

    name: str
    version: str
    author: str = ""
    bug_reports: str = ""
