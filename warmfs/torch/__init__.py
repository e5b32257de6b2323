"""PyTorch on a bucket."""

from warmfs.torch._dcp_reader import StorageReader
from warmfs.torch._dcp_writer import StorageWriter

__all__ = ["StorageReader", "StorageWriter"]
