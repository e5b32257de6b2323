"""Google Cloud Storage, under the schemes "gs" and "gcs"."""

from warmfs.filesystems.gcs._backend import GCSBackend
from warmfs.plugins import Plugin, PluginMetadata, abi

__all__ = ["plugin"]

plugin = Plugin(
    PluginMetadata("gcs", "0.1.0", "warmfs"), {"gs": GCSBackend, "gcs": GCSBackend}, abi.CURRENT
)
