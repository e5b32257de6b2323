"""Reads safetensors, TensorFlow and PyTorch checkpoints from any warmfs URL or local path."""

from importlib.util import find_spec as _find_spec

if _missing := [n for n in ("numpy", "ml_dtypes", "google.protobuf") if not _find_spec(n)]:
    raise ModuleNotFoundError(
        f"warmfs.checkpoint needs {', '.join(_missing)}: "
        "pip install cramjam ml_dtypes numpy protobuf",
        name=_missing[0],
    )

from warmfs.checkpoint._api import latest_checkpoint, list_variables, load, open
from warmfs.checkpoint._layout import CheckpointError
from warmfs.checkpoint._reader import Checkpoint, Tensor

__all__ = [
    "Checkpoint",
    "CheckpointError",
    "Tensor",
    "latest_checkpoint",
    "list_variables",
    "load",
    "open",
]
