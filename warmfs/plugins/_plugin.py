"""A plugin's declaration."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from warmfs.plugins._backend import Backend
from warmfs.plugins.abi import PluginMetadata, Versions


@dataclass(frozen=True)
class Plugin:
    """Backends by URL scheme. A scheme is lower-case letters and digits."""

    metadata: PluginMetadata
    schemes: Mapping[str, type[Backend]]
    versions: Versions = field(default_factory=Versions)
