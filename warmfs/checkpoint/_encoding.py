"""Turns arrays and tensors into the bytes of safetensors files, a little at a time. No I/O."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from warmfs.checkpoint import _torch
from warmfs.checkpoint._arrays import allocate
from warmfs.checkpoint._errors import brief
from warmfs.checkpoint._layout import MAX_TENSORS, Shape
from warmfs.checkpoint._safetensors import CODES, PREFIX_BYTES
from warmfs.checkpoint._types import DTYPES, PACKED_FLOAT4, Array

# A tensor that is strided, or on a GPU, is copied in chunks of at most this size.
_CHUNK_BYTES = 16 << 20
# The safetensors library refuses a larger header.
_MAX_HEADER_BYTES = 100_000_000


class Item(NamedTuple):
    name: str
    type_name: str
    shape: Shape
    value: Any

    @property
    def width(self) -> int:
        return DTYPES[self.type_name].itemsize

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.width


def items_of(tensors: Mapping[str, Any]) -> list[Item]:
    """Raises `TypeError` or `ValueError` for anything that safetensors cannot hold."""
    if not isinstance(tensors, Mapping):
        kind = type(tensors).__name__
        raise TypeError(f"expected a mapping of tensors, such as a state_dict(), not {kind}")
    if len(tensors) > MAX_TENSORS:
        raise ValueError(f"{len(tensors):,} tensors are more than the limit of {MAX_TENSORS:,}")
    return [_item(name, value) for name, value in tensors.items()]


def _item(name: object, value: Any) -> Item:
    if not isinstance(name, str):
        raise TypeError(f"a tensor's name must be a string, not {brief(name)}")
    if name == "__metadata__":
        raise ValueError("safetensors reserves the name '__metadata__'")
    if _torch.is_tensor(value):
        if hasattr(value, "placements"):
            raise TypeError(
                f"{brief(name)} is a DTensor: save its full_tensor(), or use "
                "warmfs.torch.StorageWriter"
            )
        strided = value.layout == _torch.import_torch().strided
        if value.is_meta or value.is_nested or value.is_quantized or not strided:
            raise TypeError(f"{brief(name)} is not a dense tensor with data")
        type_name = _torch.type_name_of(value)
    elif hasattr(value, "__array__") and hasattr(value, "dtype") and hasattr(value, "shape"):
        type_name = np.dtype(value.dtype).name
    else:
        raise TypeError(f"{brief(name)} is a {type(value).__name__}, not an array or a tensor")
    if type_name not in CODES:
        raise TypeError(f"{brief(name)} is {type_name}, which safetensors cannot hold")
    return Item(name, type_name, tuple(map(int, value.shape)), value)


def into_shards(items: Sequence[Item], max_bytes: int) -> list[list[Item]]:
    """In the given order. Only a shard of one tensor has more than `max_bytes` of data."""
    shards: list[list[Item]] = [[]]
    filled = 0
    for item in items:
        if filled and filled + item.nbytes > max_bytes:
            shards.append([])
            filled = 0
        shards[-1].append(item)
        filled += item.nbytes
    # The widest elements come first, so that every tensor is aligned in a mapped file.
    return [sorted(shard, key=lambda item: -item.width) for shard in shards]


def header(items: Sequence[Item], metadata: Mapping[str, str]) -> bytes:
    fields: dict[str, object] = {"__metadata__": dict(metadata)} if metadata else {}
    at = 0
    for item in items:
        shape = item.shape
        if item.type_name == PACKED_FLOAT4:
            shape = (*shape[:-1], math.prod(shape[-1:]) * 2)
        bounds = [at, at := at + item.nbytes]
        fields[item.name] = {"dtype": CODES[item.type_name], "shape": shape, "data_offsets": bounds}
    text = json.dumps(fields, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > _MAX_HEADER_BYTES:
        raise ValueError(
            f"a safetensors header of {len(text):,} bytes is past the limit of "
            f"{_MAX_HEADER_BYTES:,}: use a smaller max_shard_size, or less metadata"
        )
    return len(text).to_bytes(PREFIX_BYTES, "little") + text


def chunks(item: Item) -> Iterator[memoryview]:
    """The item's bytes in order: its own memory if that is laid out as in the file."""
    value = item.value.detach() if _torch.is_tensor(item.value) else np.asarray(item.value)
    for chunk in _split(value) if item.nbytes else ():
        if _torch.is_tensor(chunk):
            chunk = _torch.to_array(chunk.resolve_neg().contiguous().cpu(), item.type_name)
        little = chunk.dtype.newbyteorder("<") if chunk.dtype.isbuiltin != 2 else chunk.dtype
        yield np.ascontiguousarray(chunk, little).reshape(-1).view(np.uint8).data


def _split(value: Any) -> Iterator[Any]:
    width = value.itemsize
    if math.prod(value.shape) * width <= _CHUNK_BYTES:
        yield value
    elif rows := _CHUNK_BYTES // (math.prod(value.shape[1:]) * width):
        for start in range(0, value.shape[0], rows):
            yield value[start : start + rows]
    else:
        for row in range(value.shape[0]):
            yield from _split(value[row])


def snapshot(items: Sequence[Item]) -> list[Item]:
    """Copies in this process's memory, which later changes to the items do not reach."""
    copies: list[Array] = allocate([((item.nbytes,), DTYPES["uint8"]) for item in items])
    for item, copy in zip(items, copies, strict=True):
        at = 0
        for chunk in chunks(item):
            copy[at : (at := at + len(chunk))] = chunk
    return [item._replace(value=copy) for item, copy in zip(items, copies, strict=True)]
