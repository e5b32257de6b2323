"""From an index such as `[2:5, ::2]` to the byte ranges that hold it. No I/O."""

import math
import operator
from collections.abc import Iterator
from types import EllipsisType
from typing import NamedTuple, SupportsIndex

from warmfs.checkpoint._layout import Part, Shape
from warmfs.checkpoint._types import Array

_Axis = SupportsIndex | slice | EllipsisType | None
Index = _Axis | tuple[_Axis, ...]

# The most bytes in one range: what a scratch buffer must hold, and a step of the progress bar.
MAX_RANGE_BYTES = 16 << 20
# A gap up to this is read through. It takes a tenth as long as a request's wait for its first byte.
MAX_GAP_BYTES = 256 << 10


class Selection(NamedTuple):
    ranges: tuple[range, ...]
    """The positions wanted on each axis of the tensor."""
    shape: Shape
    """The result's, without the axes that integers removed."""

    @property
    def counts(self) -> Shape:
        return tuple(map(len, self.ranges))

    def take(self, array: Array) -> Array:
        """A copy of these elements of a tensor that is already in memory."""
        slices = (
            slice(r[0], None if r.stop < 0 else r.stop, r.step) if r else slice(0)
            for r in self.ranges
        )
        return array[(*slices, ...)].reshape(self.shape).copy()


class ElementRange(NamedTuple):
    """A range of a file, and the elements of the result that it holds."""

    offset: int
    size: int
    target: Array
    strides: Shape | None
    """How the target's elements lie in the range. None if the range is the target's memory."""


def select(index: Index, shape: Shape) -> Selection:
    """Apply NumPy's basic indexing."""
    items = list(index) if isinstance(index, tuple) else [index]
    ellipses = [at for at, item in enumerate(items) if item is ...]
    used = sum(item is not None for item in items) - len(ellipses)
    if len(ellipses) > 1:
        raise IndexError("an index can have only one ellipsis")
    if used > len(shape):
        raise IndexError(f"{used} indices are too many for the shape {list(shape)}")
    at = ellipses[0] if ellipses else len(items)
    items[at : at + 1] = [slice(None)] * (len(shape) - used)
    ranges: list[range] = []
    result = []
    for item in items:
        if item is None:
            result.append(1)
            continue
        length = shape[len(ranges)]
        if isinstance(item, slice):
            ranges.append(range(length)[item])
            result.append(len(ranges[-1]))
            continue
        position = _integer(item)
        if not -length <= position < length:
            raise IndexError(f"{position} is out of bounds for axis {len(ranges)} of size {length}")
        ranges.append(range(position % length, position % length + 1))
    return Selection(tuple(ranges), tuple(result))


def _integer(item: object) -> int:
    if (
        isinstance(item, SupportsIndex)
        and not isinstance(item, bool)
        and not getattr(item, "ndim", 0)
    ):
        return operator.index(item)
    raise TypeError(f"index with integers, slices, ... and None, not {type(item).__name__}")


def element_ranges(
    part: Part, ranges: tuple[range, ...], out: Array
) -> tuple[bool, Iterator[ElementRange]]:
    """Whether all of `part` is wanted, and the ranges of its file that hold its share of `out`.

    `out` has one axis for each of `ranges`. The ranges of a whole, dense part tile it in order.
    """
    strides = part.strides or [
        math.prod(part.shape[axis + 1 :]) * out.itemsize for axis in range(len(part.shape))
    ]
    offset, steps = part.offset, []
    for axis, wanted in enumerate(ranges):
        before = (slice(None),) * axis
        if wanted.step < 0:
            wanted, out = wanted[::-1], out[(*before, slice(None, None, -1))]
        low = part.start[axis] if part.start else 0
        first, stop = (
            len(range(wanted.start, min(edge, wanted.stop), wanted.step))
            for edge in (low, low + part.shape[axis])
        )
        if first == stop:
            return False, iter(())
        out = out[(*before, slice(first, stop))]
        offset += (wanted[first] - low) * strides[axis]
        steps.append(wanted.step * strides[axis] if stop - first > 1 else 0)
    whole = out.shape == part.shape
    order = sorted(range(out.ndim), key=lambda axis: -steps[axis])
    return whole, _cut(offset, tuple(steps[axis] for axis in order), out.transpose(order))


def _cut(offset: int, steps: Shape, target: Array) -> Iterator[ElementRange]:
    """Halve the box, along the axis with the longest step, until one range can hold it."""
    size, widest_gap, dense = target.itemsize, 0, True
    for count, step in zip(reversed(target.shape), reversed(steps), strict=True):
        if count > 1:
            widest_gap, dense = max(widest_gap, step - size), dense and step == size
            size += (count - 1) * step
    if size <= MAX_RANGE_BYTES and widest_gap <= MAX_GAP_BYTES:
        yield ElementRange(
            offset, size, target, None if dense and target.flags.c_contiguous else steps
        )
        return
    axis = next(axis for axis, count in enumerate(target.shape) if count > 1)
    before, half = (slice(None),) * axis, target.shape[axis] // 2
    yield from _cut(offset, steps, target[(*before, slice(half))])
    yield from _cut(offset + half * steps[axis], steps, target[(*before, slice(half, None))])
