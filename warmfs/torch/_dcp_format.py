"""What the reader and the writer of torch.distributed.checkpoint have in common."""

import os
from typing import Any

import torch

from warmfs.errors import PluginError
from warmfs.front._entry import canonical_scheme


def metadata_name(rank: int | None) -> str:
    """`rank` is given for a checkpoint that was saved without collectives."""
    return ".metadata" if rank is None else f"__{rank}.metadata"


def can_serve(url: str | os.PathLike[str]) -> bool:
    scheme, separator, _ = os.fspath(url).partition("://")
    try:
        return bool(canonical_scheme(scheme if separator else "file"))
    except PluginError:
        return False


def done(result: object) -> Any:
    """A torch future that has this result."""
    future = torch.futures.Future()
    future.set_result(result)
    return future
