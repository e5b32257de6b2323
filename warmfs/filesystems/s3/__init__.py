"""Amazon S3 and the stores that speak its protocol, under the schemes "s3" and "s3a"."""

from warmfs.filesystems.s3._backend import S3Backend
from warmfs.plugins import Plugin, PluginMetadata, abi

__all__ = ["plugin"]

plugin = Plugin(
    PluginMetadata("s3", "0.1.0", "warmfs"), {"s3": S3Backend, "s3a": S3Backend}, abi.CURRENT
)
