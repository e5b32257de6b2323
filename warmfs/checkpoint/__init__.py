"""Loads safetensors, TensorFlow and PyTorch checkpoints, and saves safetensors, at any URL."""

from importlib.util import find_spec as _find_spec

if _missing := [n for n in ("numpy", "ml_dtypes", "google.protobuf") if not _find_spec(n)]:
    raise ModuleNotFoundError(
        f"warmfs.checkpoint needs {', '.join(_missing)}: "
        "pip install cramjam ml_dtypes numpy protobuf",
        name=_missing[0],
    )

from warmfs.checkpoint._api import (
    iter_tensors,
    latest_checkpoint,
    list_variables,
    load,
    load_into,
    open,
)
from warmfs.checkpoint._errors import CheckpointError
from warmfs.checkpoint._reader import Checkpoint, Tensor
from warmfs.checkpoint._save import save, save_async

__all__ = [
    "Checkpoint",
    "CheckpointError",
    "Tensor",
    "iter_tensors",
    "latest_checkpoint",
    "list_variables",
    "load",
    "load_into",
    "open",
    "save",
    "save_async",
]
