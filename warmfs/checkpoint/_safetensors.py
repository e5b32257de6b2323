"""The header of a safetensors file: a 64-bit length, then that much JSON. No I/O."""

from typing import Any

from warmfs.checkpoint._errors import bad, brief
from warmfs.checkpoint._layout import (
    Entry,
    Layout,
    Part,
    check_count,
    check_disjoint,
    check_index_size,
    check_within,
    element_count,
)
from warmfs.checkpoint._text import json_object
from warmfs.checkpoint._types import PACKED_FLOAT4

PREFIX_BYTES = 8

_TYPES = {  # The name and the bits of an element.
    "BOOL": ("bool", 8),
    **{f"I{bits}": (f"int{bits}", bits) for bits in (8, 16, 32, 64)},
    **{f"U{bits}": (f"uint{bits}", bits) for bits in (8, 16, 32, 64)},
    **{f"F{bits}": (f"float{bits}", bits) for bits in (16, 32, 64)},
    "BF16": ("bfloat16", 16),
    "C64": ("complex64", 64),
    "F8_E4M3": ("float8_e4m3fn", 8),
    "F8_E4M3FNUZ": ("float8_e4m3fnuz", 8),
    "F8_E5M2": ("float8_e5m2", 8),
    "F8_E5M2FNUZ": ("float8_e5m2fnuz", 8),
    "F8_E8M0": ("float8_e8m0fnu", 8),
    "F4": ("F4", 4),
    "F6_E2M3": ("F6_E2M3", 6),
    "F6_E3M2": ("F6_E3M2", 6),
}
CODES = {name: code for code, (name, bits) in _TYPES.items() if bits >= 8} | {PACKED_FLOAT4: "F4"}
"""What a header calls each type that can be written."""


def header_size(head: bytes, file_size: int, file: str) -> int:
    """The length of the JSON, from the file's first bytes."""
    if file_size < PREFIX_BYTES:
        raise bad(file, f"it is truncated: {file_size} bytes cannot hold a safetensors header")
    size = int.from_bytes(head[:PREFIX_BYTES], "little")
    check_index_size(size, file, "the safetensors header")
    if PREFIX_BYTES + size > file_size:
        raise bad(file, f"it is truncated: the header claims {size:,} bytes of {file_size:,}")
    return size


def parse_header(header: bytes, file_size: int, file: str) -> Layout:
    """As in the safetensors library, the tensors must fill the rest of the file exactly."""
    try:
        fields = json_object(header.decode(), file, "the safetensors header")
    except UnicodeDecodeError:
        raise bad(file, "the safetensors header is not UTF-8") from None
    metadata = fields.pop("__metadata__", None) or {}
    if not isinstance(metadata, dict):
        raise bad(file, "__metadata__ is not a JSON object")
    check_count(len(fields), file)
    base = PREFIX_BYTES + len(header)
    entries = {name: _entry(name, field, base, file) for name, field in fields.items()}
    for name, entry in entries.items():
        check_within(entry.parts[0], file_size, name)
    check_disjoint(entries.items())
    if spare := file_size - base - sum(entry.nbytes for entry in entries.values()):
        raise bad(file, f"{spare:,} of its bytes belong to no tensor")
    return Layout("safetensors", entries, metadata)


def _entry(name: str, field: Any, base: int, file: str) -> Entry:
    try:
        code, dims, (start, stop) = field["dtype"], field["shape"], field["data_offsets"]
        well_formed = type(dims) is list and set(map(type, (start, stop, *dims))) == {int}
    except (TypeError, KeyError, ValueError):
        well_formed = False
    if not well_formed:
        raise bad(file, f"expected a dtype, a shape and data_offsets, not {brief(field)}", name)
    if not isinstance(code, str) or code not in _TYPES:
        raise bad(file, f"the dtype {brief(code)} is unknown", name)
    if not 0 <= start <= stop < 1 << 63:
        raise bad(file, f"the offsets {brief([start, stop])} are out of range", name)
    type_name, bits = _TYPES[code]
    shape, size = tuple(dims), stop - start
    if element_count(shape, file, name) * bits != size * 8:
        raise bad(file, f"{size:,} bytes do not fit {type_name} of shape {dims}", name)
    if code == "F4" and shape[-1] % 2 == 0:
        type_name, shape = PACKED_FLOAT4, (*shape[:-1], shape[-1] // 2)
    return Entry(type_name, shape, size, (Part(file, base + start, size, shape),))
