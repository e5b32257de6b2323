"""The index of a TensorFlow V2 checkpoint, a "tensor bundle". No I/O."""

import math
import secrets
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from google.protobuf.message import DecodeError

from warmfs.checkpoint._errors import bad
from warmfs.checkpoint._layout import (
    MAX_SHARDS,
    Entry,
    Layout,
    Part,
    Shape,
    check_disjoint,
    element_count,
)
from warmfs.checkpoint._tf_messages import EntryMessage, HeaderMessage
from warmfs.checkpoint._tf_table import read_table, unmask
from warmfs.checkpoint._types import DTYPES, OBJECT_TYPES

_READER_VERSION = 1
_WHOLE_AXIS = -1

_TYPE_NAMES = dict(
    enumerate(
        (
            *("invalid", "float32", "float64", "int32", "uint8", "int16", "int8", "string"),
            *("complex64", "int64", "bool", "qint8", "quint8", "qint32", "bfloat16", "qint16"),
            *("quint16", "uint16", "complex128", "float16", "resource", "variant", "uint32"),
            *("uint64", "float8_e5m2", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e4m3b11fnuz"),
            *("float8_e5m2fnuz", "int4", "uint4", "int2", "uint2", "float4_e2m1fn"),
        )
    )
)


def parse_index(data: bytes, prefix: str) -> Layout:
    """The tensors of the checkpoint `prefix`, with partitioned ones whole and their slices hidden.

    Bytes of a name that are not UTF-8 become lone surrogates, as in `os.fsdecode`.
    """
    bundle = _Bundle(read_table(data, f"{prefix}.index"), prefix)
    entries = bundle.entries()
    check_disjoint(entries.items())
    return Layout("tensorflow", entries, {})


class _Bundle:
    def __init__(self, records: dict[bytes, bytes], prefix: str) -> None:
        self._records = records
        self._file = f"{prefix}.index"
        if b"" not in records:
            raise bad(self._file, "the index has no header")
        header = self._decode(HeaderMessage, records.pop(b""), None)
        version, count = header.version, header.num_shards
        if version.min_consumer > _READER_VERSION or _READER_VERSION in version.bad_consumers:
            raise bad(self._file, "it is in a newer version of the format than warmfs reads")
        if not 0 <= count <= MAX_SHARDS:
            raise bad(self._file, f"it claims {count:,} shards, and the limit is {MAX_SHARDS:,}")
        if header.endianness not in (0, 1):
            raise bad(self._file, f"the byte order {header.endianness} is unknown")
        self._byteorder = "big" if header.endianness else "little"
        self._shards = [f"{prefix}.data-{shard:05d}-of-{count:05d}" for shard in range(count)]

    def entries(self) -> dict[str, Entry]:
        entries = {}
        for key in [key for key in self._records if key[0]]:  # A slice's key starts with 0.
            name = key.decode(errors="surrogateescape")
            message = self._decode(EntryMessage, self._records[key], name)
            type_name = _TYPE_NAMES.get(message.dtype) or f"dtype {message.dtype}"
            if message.slices:
                shape = self._shape(message, name)
                parts = tuple(self._slice(key, name, message, shape, s) for s in message.slices)
                _check_tiling(shape, parts, self._file, name)
                size = sum(part.size for part in parts)
            else:
                parts = (self._part(message, name, None),)
                shape, size = parts[0].shape, parts[0].size
            entries[name] = Entry(type_name, shape, size, parts, self._byteorder)
        return entries

    def _decode(self, kind: Any, value: bytes, name: str | None) -> Any:
        try:
            return kind.FromString(value)
        except DecodeError:
            raise bad(self._file, "a record of the index is damaged", name) from None

    def _shape(self, message: Any, name: str) -> Shape:
        stored = message.shape
        if stored.unknown_rank:
            raise bad(self._file, "its shape is unknown", name)
        shape = tuple([dim.size for dim in stored.dim])
        element_count(shape, self._file, name)
        return shape

    def _part(self, message: Any, name: str, start: Shape | None) -> Part:
        shard, offset, size = message.shard_id, message.offset, message.size
        if not 0 <= shard < len(self._shards):
            raise bad(self._file, f"it is in shard {shard} of {len(self._shards)}", name)
        if offset < 0 or size < 0:
            raise bad(self._file, f"{size:,} bytes at offset {offset:,} are out of range", name)
        shape, type_name = self._shape(message, name), _TYPE_NAMES.get(message.dtype, "")
        if type_name in OBJECT_TYPES:
            fits = size >= math.prod(shape)
        else:
            fits = type_name not in DTYPES or size == math.prod(shape) * DTYPES[type_name].itemsize
        if not fits:
            problem = f"{size:,} bytes do not fit {type_name} of shape {list(shape)}"
            raise bad(self._file, problem, name)
        checksum = ("crc32c", unmask(message.crc32c))
        return Part(self._shards[shard], offset, size, shape, start, checksum)

    def _slice(self, key: bytes, name: str, whole: Any, shape: Shape, spec: Any) -> Part:
        extents = [
            (extent.start, extent.length if extent.HasField("length") else _WHOLE_AXIS)
            for extent in spec.extent
        ]
        if len(extents) != len(shape):
            raise bad(self._file, f"a slice has {len(extents)} axes, not {len(shape)}", name)
        box = [
            (a, dim if n == _WHOLE_AXIS else n) for (a, n), dim in zip(extents, shape, strict=True)
        ]
        where = f"the slice [{', '.join(f'{a}:{a + n}' for a, n in box)}]"
        if not all(0 <= a <= a + n <= dim for (a, n), dim in zip(box, shape, strict=True)):
            raise bad(self._file, f"{where} is outside the shape {list(shape)}", name)
        # The record is removed, so that a slice which is named a million times fails at the second.
        value = self._records.pop(slice_key(key, extents), None)
        if value is None:
            raise bad(self._file, f"{where} is missing, or named twice", name)
        message = self._decode(EntryMessage, value, name)
        part = self._part(message, name, tuple(a for a, _ in box))
        if message.dtype != whole.dtype or part.shape != tuple(n for _, n in box):
            raise bad(self._file, f"{where} is stored with another dtype or shape", name)
        return part


def slice_key(name: bytes, extents: Sequence[tuple[int, int]]) -> bytes:
    """The key of the slice with that start and length on each axis."""
    escaped = b"\xff\x00".join(run.replace(b"\x00", b"\x00\xff") for run in name.split(b"\xff"))
    rank = bytes([1, len(extents)]) if extents else b"\x00"
    numbers = b"".join(_ordered(number) for extent in extents for number in extent)
    return b"\x00" + escaped + b"\x00\x01" + rank + numbers


def _ordered(number: int) -> bytes:
    """A signed number as bytes that sort as it does: n of them, with the top n bits inverted."""
    size = max(number, ~number).bit_length() // 7 + 1
    marks = ((1 << size) - 1) << (7 * size)
    return ((number % (1 << 8 * size)) ^ marks).to_bytes(size, "big")


def _check_tiling(shape: Shape, parts: Sequence[Part], file: str, name: str) -> None:
    """Refuse slices that do not cover each element exactly once.

    Comparing every pair would take quadratic time. Instead, move each coordinate to a random
    place and add up the volumes. A tiling stays one under any such move; anything else has the
    right total with a chance of at most rank / 2**64.
    """
    moved: dict[tuple[int, int], int] = defaultdict(lambda: secrets.randbits(64))

    def volume(start: Shape | None, lengths: Shape) -> int:
        sides = enumerate(zip(start or (0,) * len(lengths), lengths, strict=True))
        return math.prod(moved[axis, a + n] - moved[axis, a] for axis, (a, n) in sides)

    if sum(volume(part.start, part.shape) for part in parts) != volume(None, shape):
        short = sum(math.prod(part.shape) for part in parts) < math.prod(shape)
        raise bad(file, "its slices leave a gap" if short else "its slices overlap", name)
