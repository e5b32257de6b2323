"""The Hugging Face Hub, read-only, under the scheme "hf"."""

from warmfs.filesystems.hf._backend import HubBackend
from warmfs.plugins import Plugin, PluginMetadata, abi

__all__ = ["plugin"]

plugin = Plugin(PluginMetadata("huggingface", "0.1.0", "warmfs"), {"hf": HubBackend}, abi.CURRENT)
