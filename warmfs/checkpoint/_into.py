"""Fills tensors that exist already: matches them with a checkpoint's, and reads into them."""

from collections.abc import Iterator, Mapping
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from warmfs.checkpoint import _devices, _torch
from warmfs.checkpoint._errors import brief
from warmfs.checkpoint._fetch import Want
from warmfs.checkpoint._group import Ranks
from warmfs.checkpoint._ranges import Index
from warmfs.checkpoint._reader import Checkpoint, read_once, wants_of
from warmfs.checkpoint._stream import pacing_of_load
from warmfs.checkpoint._types import DTYPES, OBJECT_TYPES, Array


class IncompatibleKeys(NamedTuple):
    """What `load_into` returns."""

    missing_keys: list[str]
    unexpected_keys: list[str]


class Targets:
    """The tensors of a module or a mapping, by name. Nested dicts and lists give dotted names."""

    def __init__(self, given: Any) -> None:
        self.module = None if isinstance(given, Mapping) else given
        if self.module is not None and not hasattr(given, "load_state_dict"):
            raise TypeError(f"expected a torch module or a mapping, not {type(given).__name__}")
        if self.module is not None and not hasattr(given, "named_parameters"):
            raise TypeError(f"pass the state_dict() of a {type(given).__name__}, and not itself")
        self.state = given if self.module is None else given.state_dict(keep_vars=True)
        self.values = dict(_flatten(self.state, ""))
        self.has_torch = any(map(_torch.is_tensor, self.values.values()))

    def commit(self) -> None:
        """Load the values into a module whose `state_dict` gave copies of its own tensors."""
        if self.module is not None:
            own = {*map(id, self.module.parameters()), *map(id, self.module.buffers())}
            if not own.issuperset(map(id, self.values.values())):
                self.module.load_state_dict(self.state, strict=False)


def fill(
    targets: Targets, checkpoint: Checkpoint, strict: bool, ranks: Ranks | None
) -> IncompatibleKeys:
    found, report = _match(targets, checkpoint, strict)
    shards = {name: _own_shard(name, value) for name, value in found.items()}
    places = {name: place for name, (place, _) in shards.items()}
    indices = {name: index for name, (_, index) in shards.items()}
    wants = [_in_place(want, places[want.name]) for want in wants_of(checkpoint, indices)]
    staged = {want.name for want in wants if want.out is None}
    with closing(read_once(checkpoint, wants, pacing_of_load(bool(staged), ranks))) as values:
        for name, value in values:
            if name in staged:
                _copy(places[name], value, checkpoint[name].type_name)
            del value
    if tensors := list(filter(_torch.is_tensor, found.values())):
        # The download wrote to their memory without torch, so autograd must be told.
        _torch.import_torch().autograd.graph.increment_version(tensors)
        _devices.synchronize(tensor.device for tensor in tensors)
    targets.commit()
    return report


def _match(
    targets: Targets, checkpoint: Checkpoint, strict: bool
) -> tuple[dict[str, Any], IncompatibleKeys]:
    """The tensors to fill, with one name for each. Raises unless all can be filled."""
    values = targets.values
    named = {n: v for n, v in values.items() if n in checkpoint and _is_tensor(v)}
    # Of tied weights the last counts, as in `load_state_dict`, and one is enough.
    chosen = {_identity(value): name for name, value in named.items()}
    missing = [
        name
        for name, value in values.items()
        if not (_is_tensor(value) and _identity(value) in chosen)
        # Batch norm layers do without this one, which older checkpoints lack.
        and not (targets.module is not None and name.endswith("num_batches_tracked"))
    ]
    report = IncompatibleKeys(missing, [name for name in checkpoint if name not in named])
    problems = [
        f"size mismatch for {brief(name)}: the checkpoint has {list(checkpoint[name].shape)}, "
        f"and the target {list(value.shape)}"
        for name, value in named.items()
        if tuple(value.shape) != checkpoint[name].shape
    ]
    problems += [
        f"{brief(name)} holds a {checkpoint[name].type_name}, and not numbers"
        for name in named
        if checkpoint[name].type_name in OBJECT_TYPES
    ]
    for kind, names in zip(("Missing", "Unexpected"), report, strict=True):
        if strict and names:
            problems.append(f"{kind} key(s) in state_dict: {', '.join(map(brief, names))}")
    if problems:
        raise RuntimeError("\n\t".join([f"Error(s) in loading {checkpoint.url!r}:", *problems]))
    return {name: named[name] for name in chosen.values()}, report


def _own_shard(name: str, value: Any) -> tuple[Any, Index]:
    """The memory that this process has of a tensor, and its index in the whole."""
    if not _torch.is_tensor(value):
        if not value.flags.writeable:
            raise ValueError(f"{brief(name)} is read-only")
        return value, ...
    if value.is_meta:
        raise ValueError(f"{brief(name)} is on the meta device: call to_empty() first")
    value = value.detach()
    if not hasattr(value, "placements"):
        return value, ...
    if any(placement.is_partial() for placement in value.placements):
        raise ValueError(f"{brief(name)} is a DTensor of partial values: redistribute it first")
    local, [chunk] = value.to_local(), value.__create_chunk_list__()
    if local.shape == value.shape:
        return local, ...
    if not local.numel():  # More ranks than rows, or a rank outside the tensor's mesh.
        return local.new_empty((0, *value.shape[1:])), slice(0) if value.ndim else (None, ...)
    box = zip(chunk.offsets, chunk.sizes, strict=True)
    return local, tuple(slice(start, start + size) for start, size in box)


def _in_place(want: Want, place: Any) -> Want:
    """The same want, reading straight into `place` if that has the bytes' own layout."""
    type_name = want.entry.type_name
    if want.entry.resident is not None:
        return want
    out: Array | None = None
    if not _torch.is_tensor(place):
        out = place if place.dtype == DTYPES[type_name] and place.flags.c_contiguous else None
    elif _torch.is_plain(place) and place.dtype == _torch.torch_dtype(type_name):
        out = _torch.to_array(place, type_name)
    return want._replace(out=out)


def _copy(place: Any, value: Any, type_name: str) -> None:
    if _torch.is_tensor(place):
        # Unlike `no_grad`, this also allows writes to tensors that were made in inference mode.
        with _torch.import_torch().inference_mode():
            _devices.copy_into(place, value)
    else:
        place[...] = _torch.to_array(value, type_name) if _torch.is_tensor(value) else value


def _flatten(state: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in state.items() if isinstance(state, Mapping) else enumerate(state):
        if isinstance(value, Mapping | list | tuple):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _is_tensor(value: object) -> bool:
    return isinstance(value, np.ndarray) or _torch.is_tensor(value)


def _identity(value: Any) -> object:
    """Equal for the names of a tied weight, also after `state_dict` has detached them."""
    if _torch.is_tensor(value) and hasattr(value, "placements"):
        local = value.detach().to_local()  # An empty one has no address, and nothing to fill.
        return value.shape, value.dtype, value.placements, local.numel() and _identity(local)
    if _torch.is_tensor(value) and _torch.is_dense(value) and value.data_ptr():
        return value.device, value.data_ptr(), value.dtype, value.shape, value.stride()
    return id(value)
