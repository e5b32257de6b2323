"""PyTorch on a bucket: datasets, samplers and distributed checkpoints."""

import importlib
from typing import TYPE_CHECKING, Any

from warmfs.torch._file_dataset import FileDataset
from warmfs.torch._host_sampler import HostSampler
from warmfs.torch._prefetching import prefetching
from warmfs.torch._shard_dataset import ShardDataset

if TYPE_CHECKING:
    from warmfs.torch._dcp_reader import StorageReader
    from warmfs.torch._dcp_writer import StorageWriter

__all__ = [
    "FileDataset",
    "HostSampler",
    "ShardDataset",
    "StorageReader",
    "StorageWriter",
    "prefetching",
]

# Imported at first use. torch.distributed.checkpoint takes about as long to import as torch, and
# every spawned worker of a dataset would pay for it.
_MODULES = {"StorageReader": "_dcp_reader", "StorageWriter": "_dcp_writer"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
