"""The functions that take a URL."""

import os
import posixpath
from collections.abc import Callable, Generator, Mapping
from typing import Any, cast

from warmfs.checkpoint import _devices, _into, _torch
from warmfs.checkpoint._arguments import Options, Url, parse_limit
from warmfs.checkpoint._files import Files
from warmfs.checkpoint._formats import read_layout
from warmfs.checkpoint._group import Ranks, joining
from warmfs.checkpoint._locate import FILE_SUFFIXES, current_index, locate
from warmfs.checkpoint._reader import Checkpoint, Framework, Names, listed, read_once, wants_of
from warmfs.checkpoint._stream import Pacing, pacing_of_load
from warmfs.checkpoint._threads import while_importing

# Importing it, with protobuf, takes as long as a round trip.
_TF_PARSER = "warmfs.checkpoint._tf_bundle"


class _Unset(str):
    """Tells the default framework, which `device` overrides, from one that was asked for."""


_NUMPY = cast(Framework, _Unset("numpy"))


def open(
    url: Url,
    *,
    framework: Framework = "numpy",
    cache: bool = False,
    variant: str | None = None,
    storage_options: Options = None,
) -> Checkpoint:
    """Read a checkpoint's index, and leave its tensors until they are asked for.

    The arguments and the errors are those of `load`.
    """
    return _open(url, framework, cache, variant, storage_options)


def load(
    url: Url,
    names: Names = None,
    *,
    framework: Framework = _NUMPY,
    progress: bool = False,
    cache: bool = False,
    variant: str | None = None,
    device: Any = None,
    group: Any = None,
    storage_options: Options = None,
) -> dict[str, Any]:
    """Read a checkpoint into new, writable arrays, and return them by name.

    - `url` is a file, a `*.index.json`, a TensorFlow prefix or its `.index`, or a folder with one
      checkpoint.
    - `names` selects tensors. It is a list, a function of the name, or a mapping from name to the
      index to read, such as `{"embedding": slice(0, 1024)}`.
    - `framework="torch"` returns CPU tensors in place of NumPy arrays.
    - `progress=True` shows a progress bar.
    - `cache=True` also keeps the bytes in the RAM cache.
    - `variant="fp16"` chooses such files as `model.fp16.safetensors` in a folder.
    - `device` returns torch tensors on that device, copied while the rest downloads.
    - `group` is a torch.distributed process group whose ranks all make this call. Each byte is then
      downloaded once.

    Raises `KeyError` for an unknown name, `FileNotFoundError` for a missing file or shard,
    `CheckpointError` for a damaged one, `ChecksumError` if the bytes do not match a checksum, and
    `FileChangedError` if a file was replaced meanwhile.
    """
    with joining(group) as ranks:
        if cache and ranks:
            raise ValueError("cache=True cannot be used with a group")
        framework, device = _target(framework, device)
        names = _reusable(names)
        checkpoint = _open_for(url, names, framework, cache, variant, storage_options, ranks)
        wants = wants_of(checkpoint, names)
        pacing = pacing_of_load(device is not None and device.type != "cpu", ranks)
        values = dict(_devices.moving(read_once(checkpoint, wants, pacing, progress), device))
        _devices.synchronize([device])
        return {want.name: values[want.name] for want in wants}


def iter_tensors(
    url: Url,
    names: Names = None,
    *,
    framework: Framework = _NUMPY,
    device: Any = None,
    max_bytes: int | str = "2GiB",
    group: Any = None,
    variant: str | None = None,
    storage_options: Options = None,
) -> Generator[tuple[str, Any], None, None]:
    """Yield each tensor's name and value as they arrive, in the order of the files.

    At most `max_bytes` are fetched ahead of the caller, or one larger tensor. The values are the
    caller's to keep. Closing the iterator cancels the download. A file's checksum can only fail at
    its end, so trust the values once the iterator has ended without an error.

    The other arguments, and the errors, are those of `load`.
    """

    def tensors() -> Generator[Any, None, None]:
        with joining(group) as ranks:
            kind, place = _target(framework, device)
            pacing = Pacing(parse_limit("max_bytes", max_bytes), ranks)
            selected = _reusable(names)
            checkpoint = _open_for(url, selected, kind, False, variant, storage_options, ranks)
            wants = wants_of(checkpoint, selected)
            yield None
            yield from _devices.moving(read_once(checkpoint, wants, pacing), place)

    # Run up to the first yield: a bad URL raises here, and a close always reaches the other ranks.
    next(started := tensors())
    return started


def load_into(
    module_or_state_dict: Any,
    url: Url,
    *,
    strict: bool = True,
    group: Any = None,
    variant: str | None = None,
    storage_options: Options = None,
) -> _into.IncompatibleKeys:
    """Fill the tensors of a torch module, or those of a mapping, in place.

    A DTensor reads only its own shard. Values are cast to each tensor's type. Returns the
    `missing_keys` and `unexpected_keys`, as `load_state_dict` does. With `strict` these raise
    `RuntimeError`, as a wrong shape always does, before anything has changed. After an error during
    the download, the tensors are partly filled.

    The other arguments, and the other errors, are those of `load`.
    """
    with joining(group) as ranks:
        targets = _into.Targets(module_or_state_dict)
        framework: Framework = "torch" if targets.has_torch else "numpy"
        checkpoint = _open(url, framework, False, variant, storage_options)
        return _into.fill(targets, checkpoint, strict, ranks)


def list_variables(url: Url, *, storage_options: Options = None) -> list[tuple[str, list[int]]]:
    """Each tensor's name and shape, sorted, as `tf.train.list_variables` gives them."""
    return sorted(open(url, storage_options=storage_options).get_variable_to_shape_map().items())


def latest_checkpoint(folder: Url, *, storage_options: Options = None) -> str | None:
    """The prefix of a folder's current TensorFlow checkpoint, as in `tf.train.latest_checkpoint`.

    It is the one that the folder's `checkpoint` state file names, or None if either is missing. A
    damaged state file is an error, so that a job does not mistake it for a fresh start.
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


def _reusable(names: Names) -> Mapping[str, Any] | Callable[[str], bool] | None:
    """`names` may be an iterator, and is needed twice."""
    return names if names is None or callable(names) else listed(names)


def _target(framework: Framework, device: Any) -> tuple[Framework, Any]:
    if device is None:
        return framework, None
    if framework is not _NUMPY and framework != "torch":
        raise ValueError(f"device= gives torch tensors, so framework cannot be {framework!r}")
    return "torch", _devices.parse(device)


def _open_for(
    url: Url,
    names: Mapping[str, Any] | Callable[[str], bool] | None,
    framework: Framework,
    cache: bool,
    variant: str | None,
    storage_options: Options,
    ranks: Ranks | None,
) -> Checkpoint:
    """Open no more shards than `names` needs. Ranks open all, so that they can plan alike."""
    wanted = names.__contains__ if isinstance(names, Mapping) else names
    return _open(
        url, framework, cache, variant, storage_options, None if ranks else wanted, names is None
    )


def _open(
    url: Url,
    framework: Framework,
    cache: bool,
    variant: str | None,
    storage_options: Options,
    wanted: Callable[[str], bool] | None = None,
    read_all: bool = False,
) -> Checkpoint:
    if framework not in ("numpy", "torch"):
        raise ValueError(f"framework must be 'numpy' or 'torch', not {framework!r}")
    if framework == "torch":
        _torch.import_torch()
    files = Files(url, storage_options)
    prefix, is_folder = files.url.removesuffix(".index"), files.is_folder
    if read_all and variant is None and not (is_folder or prefix.endswith(FILE_SUFFIXES)):
        # Most TensorFlow checkpoints have one shard. Guessing so saves a round trip.
        files.open_ahead(f"{prefix}.data-00000-of-00001")
        found = while_importing(_TF_PARSER, lambda: locate(files, files.url, is_folder))
    else:
        found = locate(files, files.url, is_folder, variant)
    with files.reporting_changes():
        found, layout = read_layout(files, found, wanted)
    return Checkpoint(files, found, layout, framework, cache)
