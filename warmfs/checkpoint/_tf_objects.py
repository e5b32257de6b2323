"""TensorFlow's strings and variants, whose elements vary in length. No I/O."""

import math
from typing import Literal

import numpy as np

from warmfs._util.checksums import crc32c
from warmfs.checkpoint._errors import bad, wrong_checksum
from warmfs.checkpoint._layout import Entry, Part
from warmfs.checkpoint._tf_table import varint
from warmfs.checkpoint._types import Array

_ByteOrder = Literal["little", "big"]


def decode_objects(data: memoryview, name: str, entry: Entry, part: Part) -> Array:
    """The verified elements of one part, as `bytes`. A variant stays a serialised message."""
    decode = _strings if entry.type_name == "string" else _variants
    order: _ByteOrder = "big" if entry.byteorder == "big" else "little"
    try:
        elements, crc = decode(data, math.prod(part.shape), order)
    except IndexError:
        raise bad(part.file, "the lengths of its elements do not fit its size", name) from None
    if part.checksum != ("crc32c", crc):
        raise wrong_checksum(part.file, name)
    array = np.empty(len(elements), object)
    array[:] = elements
    return array.reshape(part.shape)


def _strings(data: memoryview, count: int, order: _ByteOrder) -> tuple[list[bytes], int]:
    """All the lengths, a checksum of those, then all the strings."""
    lengths, at = [], 0
    for _ in range(count):
        length, at = varint(data, at)
        lengths.append(length)
    if at + 4 + sum(lengths) != len(data):
        raise IndexError
    # The checksum covers the lengths at a fixed width, not as they are stored.
    crc = crc32c(b"".join(n.to_bytes(4 if n < 1 << 32 else 8, order) for n in lengths))
    crc = crc32c(data[at:], crc)
    elements, at = [], at + 4
    for length in lengths:
        elements.append(bytes(data[at : at + length]))
        at += length
    return elements, crc


def _variants(data: memoryview, count: int, order: _ByteOrder) -> tuple[list[bytes], int]:
    """For each element a length, a message, and a checksum of all so far."""
    elements, at, crc = [], 0, 0
    for _ in range(count):
        length, at = varint(data, at)
        if at + length + 4 > len(data):
            raise IndexError
        elements.append(bytes(data[at : at + length]))
        crc = crc32c(data[at : at + length + 4], crc32c(length.to_bytes(8, order), crc))
        at += length + 4
    if at != len(data):
        raise IndexError
    return elements, crc
