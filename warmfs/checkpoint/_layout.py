"""Where a checkpoint keeps each tensor, in terms that all formats share. No I/O."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from warmfs.checkpoint._errors import bad, brief

# Limits on what a file may claim. The largest public models have about 140,000 tensors, in a few
# hundred shards, with an index of 15 MB.
MAX_INDEX_BYTES = 256 << 20
MAX_TENSORS = 2_000_000
MAX_SHARDS = 99_999
MAX_RANK = 32  # NumPy 1 allows no more.

Shape = tuple[int, ...]


class Part(NamedTuple):
    """A box of a tensor's elements, stored in one range of one file."""

    file: str
    offset: int
    size: int
    shape: Shape
    start: Shape | None = None
    """Its first corner in the tensor. None if it is the whole tensor."""
    checksum: tuple[str, int] | None = None
    """An algorithm of `CRCS`, and its value over the range."""
    strides: Shape | None = None
    """In bytes. None for row-major."""


class Entry(NamedTuple):
    """One tensor. Its parts tile it exactly."""

    type_name: str
    shape: Shape
    nbytes: int
    parts: tuple[Part, ...]
    byteorder: str = "little"
    resident: Any = None
    """The torch tensor itself, where the file could only be read whole."""


class Layout(NamedTuple):
    format: str
    entries: dict[str, Entry]
    metadata: Mapping[str, Any]


def element_count(shape: Shape, file: str, tensor: str) -> int:
    """Refuses a shape that no array can have."""
    if len(shape) > MAX_RANK:
        raise bad(file, f"it has {len(shape)} axes, and the limit is {MAX_RANK}", tensor)
    count = math.prod(shape)
    # NumPy also refuses an empty array whose other axes overflow.
    if (shape and min(shape) < 0) or (count or math.prod(filter(None, shape))) >= 1 << 58:
        raise bad(file, f"the shape {brief(list(shape))} is impossible", tensor)
    return count


def check_count(count: int, file: str) -> None:
    if count > MAX_TENSORS:
        raise bad(file, f"it lists more than the limit of {MAX_TENSORS:,} tensors")


def check_index_size(size: int, file: str, what: str = "the index") -> None:
    if size > MAX_INDEX_BYTES:
        raise bad(file, f"{what} claims {size:,} bytes, and the limit is {MAX_INDEX_BYTES:,}")


def check_within(part: Part, file_size: int, tensor: str) -> None:
    if part.offset + part.size > file_size:
        problem = (
            f"it ends at byte {part.offset + part.size:,} of a file of {file_size:,}; "
            "the file is truncated or the offset is out of range"
        )
        raise bad(part.file, problem, tensor)


def check_disjoint(entries: Iterable[tuple[str, Entry]]) -> None:
    """No byte belongs to two tensors, so a load never takes more memory than its files hold."""
    ranges = sorted(
        (part.file, part.offset, part.size, name)
        for name, entry in entries
        for part in entry.parts
        if part.size
    )
    last_file, end, last_name = "", 0, ""
    for file, offset, size, name in ranges:
        if offset < end and file == last_file:
            raise bad(file, f"its bytes overlap those of {brief(last_name)}", name)
        last_file, end, last_name = file, offset + size, name
