"""Azure Blob Storage and Data Lake Storage, under the schemes "az", "abfs" and "abfss"."""

from warmfs.filesystems.azure._backend import AzureBackend
from warmfs.plugins import Plugin, PluginMetadata, abi

__all__ = ["plugin"]

plugin = Plugin(
    PluginMetadata("azure", "0.1.0", "warmfs"),
    dict.fromkeys(("az", "abfs", "abfss"), AzureBackend),
    abi.CURRENT,
)
