"""Files on web servers, read-only, under the schemes "http" and "https"."""

from warmfs.filesystems.http._backend import HTTPBackend, HTTPSBackend
from warmfs.filesystems.http._download import Downloader
from warmfs.plugins import Plugin, PluginMetadata, abi

__all__ = ["Downloader", "plugin"]

plugin = Plugin(
    PluginMetadata("http", "0.1.0", "warmfs"),
    {"http": HTTPBackend, "https": HTTPSBackend},
    abi.CURRENT,
)
"""The plugin that serves the schemes "http" and "https"."""
