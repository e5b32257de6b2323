"""PyTorch on a bucket: datasets, samplers and distributed checkpoints."""

from warmfs.torch._dcp_reader import StorageReader
from warmfs.torch._dcp_writer import StorageWriter
from warmfs.torch._file_dataset import FileDataset
from warmfs.torch._host_sampler import HostSampler
from warmfs.torch._prefetching import prefetching
from warmfs.torch._shard_dataset import ShardDataset

__all__ = [
    "FileDataset",
    "HostSampler",
    "ShardDataset",
    "StorageReader",
    "StorageWriter",
    "prefetching",
]
