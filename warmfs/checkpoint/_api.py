"""The functions that take a URL."""

import os
import posixpath
from collections.abc import Callable, Mapping
from typing import Any

from warmfs.checkpoint import _torch
from warmfs.checkpoint._files import Files, while_importing
from warmfs.checkpoint._formats import read_layout
from warmfs.checkpoint._locate import FILE_SUFFIXES, current_index, locate
from warmfs.checkpoint._reader import Checkpoint, Framework, Names, listed, load_once

_Url = str | os.PathLike[str]
_Options = Mapping[str, Any] | None

_TF_PARSER = "warmfs.checkpoint._tf_bundle"  # With protobuf, it takes as long as a round trip.


def open(
    url: _Url,
    *,
    framework: Framework = "numpy",
    cache: bool = False,
    variant: str | None = None,
    storage_options: _Options = None,
) -> Checkpoint:
    """Read a checkpoint's index, and leave its tensors until they are asked for.

    The arguments and the errors are those of `load`.
    """
    return _open(url, framework, cache, variant, storage_options)


def load(
    url: _Url,
    names: Names = None,
    *,
    framework: Framework = "numpy",
    progress: bool = False,
    cache: bool = False,
    variant: str | None = None,
    storage_options: _Options = None,
) -> dict[str, Any]:
    """Read a checkpoint into new, writable arrays, by name.

    `url` is a file, a `*.index.json`, a TensorFlow prefix or its `.index`, or a folder with one
    checkpoint. `names` selects tensors: a list, a function of the name, or a mapping from name to
    the index to read, such as `{"embedding": slice(0, 1024)}`. `framework="torch"` returns CPU
    tensors. `cache=True` also keeps the bytes in the RAM cache. `variant="fp16"` chooses such
    files as `model.fp16.safetensors` in a folder.

    Raises `KeyError` for an unknown name, `FileNotFoundError` for a missing file or shard,
    `CheckpointError` for a damaged one, `ChecksumError`, and `FileChangedError` if a file was
    replaced meanwhile.
    """
    if names is None or callable(names):
        wanted = names
    else:
        names = listed(names)
        wanted = names.__contains__
    checkpoint = _open(url, framework, cache, variant, storage_options, wanted, names is None)
    return load_once(checkpoint, names, progress)


def list_variables(url: _Url, *, storage_options: _Options = None) -> list[tuple[str, list[int]]]:
    """Each tensor's name and shape, sorted, as `tf.train.list_variables` gives them."""
    return sorted(open(url, storage_options=storage_options).get_variable_to_shape_map().items())


def latest_checkpoint(folder: _Url, *, storage_options: _Options = None) -> str | None:
    """The prefix that the folder's `checkpoint` state file names. None if either is missing.

    A damaged state file is an error, so that a job does not mistake it for a fresh start.
    """
    files = Files(folder, storage_options)
    try:
        prefix = current_index(files, files.url).removesuffix(".index")
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        return None
    inside = posixpath.join(files.url, "")
    if prefix.startswith(inside):
        return posixpath.join(os.fspath(folder), prefix.removeprefix(inside))
    return prefix


def _open(
    url: _Url,
    framework: Framework,
    cache: bool,
    variant: str | None,
    storage_options: _Options,
    wanted: Callable[[str], bool] | None = None,
    read_all: bool = False,
) -> Checkpoint:
    if framework not in ("numpy", "torch"):
        raise ValueError(f"framework must be 'numpy' or 'torch', not {framework!r}")
    if framework == "torch":
        _torch.import_torch()
    files, is_folder = Files(url, storage_options), os.fspath(url).endswith("/")
    prefix = files.url.removesuffix(".index")
    if read_all and variant is None and not (is_folder or prefix.endswith(FILE_SUFFIXES)):
        # Most TensorFlow checkpoints have one shard. Guessing so saves a round trip.
        files.open_ahead(f"{prefix}.data-00000-of-00001")
        found = while_importing(_TF_PARSER, lambda: locate(files, files.url, is_folder))
    else:
        found = locate(files, files.url, is_folder, variant)
    with files.blaming_changes():
        found, layout = read_layout(files, found, wanted)
    return Checkpoint(files, found, layout, framework, cache)
