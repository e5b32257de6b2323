"""Reads one batch of tensors, or verifies them all: plans the ranges, and checks what arrives."""

import math
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from warmfs._core.read.vectored import Extent, read_vectored
from warmfs._util.checksums import CRCS
from warmfs.checkpoint._arrays import allocate
from warmfs.checkpoint._errors import wrong_checksum
from warmfs.checkpoint._files import Files
from warmfs.checkpoint._layout import Entry, Part, Shape
from warmfs.checkpoint._ranges import (
    MAX_RANGE_BYTES,
    ElementRange,
    Selection,
    element_ranges,
    select,
)
from warmfs.checkpoint._types import DTYPES, OBJECT_TYPES, Array, raw_dtype, swap_bytes

Advance = Callable[[int], object]
"""Told each number of bytes that is done."""
Read = Callable[[Sequence[Extent], Callable[[int], object]], None]
"""As `read_vectored`."""
Observe = Callable[[str, int, memoryview], object]
"""Shown the file, the offset and the bytes of each range that arrives."""

# Bytes that cannot land in their final place pass through one buffer of at most this size. It keeps
# 32 connections busy for about as long as each waits for its first byte.
_MAX_SCRATCH_BYTES = 64 << 20
_MAX_WAVE_JOBS = 1 << 18


class Want(NamedTuple):
    """One tensor that the caller wants, or a slice of it."""

    name: str
    entry: Entry
    selection: Selection | None
    """None for the whole tensor."""
    out: Array | None = None
    """A contiguous array of the result's shape and type, to fill in place of a new one."""

    @property
    def stored_shape(self) -> Shape:
        """The shape of the array to fill. Objects are read whole, and selected afterwards."""
        whole = self.selection is None or self.entry.type_name in OBJECT_TYPES
        return self.selection.shape if self.selection and not whole else self.entry.shape

    @property
    def nbytes(self) -> int:
        if self.selection is None or self.entry.type_name in OBJECT_TYPES:
            return self.entry.nbytes
        return math.prod(self.selection.shape) * DTYPES[self.entry.type_name].itemsize


_Consumer = Callable[[int, memoryview], None]


class _InOrder:
    """Passes on chunks that arrive in any order. Each must stay valid until its turn."""

    __slots__ = ("_at", "_consume", "_early")

    def __init__(self, start: int, consume: _Consumer) -> None:
        self._at, self._consume = start, consume
        self._early: dict[int, memoryview] = {}

    def add(self, offset: int, data: memoryview) -> None:
        self._early[offset] = data
        while self._at in self._early:
            data = self._early.pop(self._at)
            self._consume(self._at, data)
            self._at += len(data)


def _checks(part: Part, name: str) -> list[_InOrder]:
    """What verifies a whole part, if it has a checksum."""
    if part.checksum is None:
        return []
    (algorithm, expected), crc = part.checksum, 0

    def consume(offset: int, data: memoryview) -> None:
        nonlocal crc
        crc = CRCS[algorithm].extend(data, crc)
        if offset + len(data) == part.offset + part.size and crc != expected:
            raise wrong_checksum(part.file, name)

    return [_InOrder(part.offset, consume)]


def _check_whole(part: Part, name: str, data: memoryview) -> None:
    if part.checksum and CRCS[part.checksum[0]].extend(data, 0) != part.checksum[1]:
        raise wrong_checksum(part.file, name)


class _Job(NamedTuple):
    file: str
    offset: int
    size: int
    out: memoryview | None
    """None to borrow scratch memory."""
    checks: Sequence[_InOrder] = ()
    finish: Callable[[memoryview], object] | None = None
    """Given the bytes on arrival. Scratch memory is reused afterwards."""
    progress_bytes: int | None = None
    """Its share of the progress bar, if that is not `size`."""


def fetch(
    files: Files, wants: Sequence[Want], read: Read, observe: Observe, advance: Advance | None
) -> list[Array]:
    """An array for each want. Its files must be open, and known to be long enough."""
    specs = [(w.stored_shape, DTYPES[w.entry.type_name]) for w in wants if w.out is None]
    fresh = iter(allocate(specs))
    arrays = [next(fresh) if want.out is None else want.out for want in wants]
    jobs = (job for want, array in zip(wants, arrays, strict=True) for job in _plan(want, array))
    # Scratch memory is at most a tenth of the tensors' size, unless they are small.
    tenth = sum(array.nbytes for array in arrays) // 10
    _run(files, jobs, min(max(tenth, MAX_RANGE_BYTES), _MAX_SCRATCH_BYTES), read, observe, advance)
    for at, (_, entry, selection, _) in enumerate(wants):
        if entry.type_name in OBJECT_TYPES:
            arrays[at] = selection.take(arrays[at]) if selection else arrays[at]
        elif entry.byteorder != sys.byteorder:
            swap_bytes(arrays[at])
    return arrays


def _plan(want: Want, array: Array) -> Iterable[_Job]:
    name, entry, selection, _ = want
    if entry.type_name in OBJECT_TYPES:
        return [
            _Job(p.file, p.offset, p.size, None, (), partial(_place_objects, name, entry, p, array))
            for p in entry.parts
        ]
    if not array.size:
        return ()
    part = entry.parts[0]
    is_one_range = part.size <= MAX_RANGE_BYTES and part.start is None and not part.strides
    if selection is None and is_one_range:
        # Nearly every tensor of a load comes this way, which is much cheaper than the general plan.
        check = part.checksum and partial(_check_whole, part, name)
        return (_Job(part.file, part.offset, part.size, _bytes_of(array), (), check),)
    return _plan_ranges(name, entry, selection or select(..., entry.shape), array)


def _plan_ranges(name: str, entry: Entry, selection: Selection, array: Array) -> Iterator[_Job]:
    out = array.reshape(-1).view(raw_dtype(array.itemsize)).reshape(selection.counts)
    for part in entry.parts:
        whole, found = element_ranges(part, selection.ranges, out)
        checks = _checks(part, name) if whole else ()
        for source in found:
            if source.strides is None:
                yield _Job(part.file, source.offset, source.size, _bytes_of(source.target), checks)
            else:
                copy = partial(_copy_strided, source)
                yield _Job(
                    part.file, source.offset, source.size, None, checks, copy, source.target.nbytes
                )


def _bytes_of(array: Array) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def _copy_strided(source: ElementRange, data: memoryview) -> None:
    target = source.target
    target[...] = np.ndarray(target.shape, target.dtype, data, strides=source.strides)


def _place_objects(
    name: str, entry: Entry, part: Part, out: Array | None, data: memoryview
) -> None:
    from warmfs.checkpoint._tf_objects import decode_objects

    elements = decode_objects(data, name, entry, part)
    if out is not None:
        box = zip(part.start, part.shape, strict=True) if part.start else ()
        index: tuple[Any, ...] = (*(slice(low, low + length) for low, length in box), ...)
        out[index] = elements


def verify(files: Files, entries: Mapping[str, Entry], advance: Advance | None) -> None:
    """Read every open file from end to end, checking each tensor's checksum and the store's."""
    parts: dict[str, dict[tuple[int, int], tuple[str, Part]]] = defaultdict(dict)
    for name, entry in entries.items():
        for part in entry.parts:
            if part.checksum and part.size and (entry.type_name in DTYPES):
                parts[part.file][part.offset, part.size] = name, part  # Tied tensors count once.

    def chunks(file: str, start: int, stop: int, checks: list[_InOrder]) -> Iterator[_Job]:
        for offset in range(start, stop, MAX_RANGE_BYTES):
            yield _Job(file, offset, min(MAX_RANGE_BYTES, stop - offset), None, checks)

    def jobs(file: str) -> Iterator[_Job]:
        size, verifier = files.open(file).size, files.verifier(file)
        whole = [_InOrder(0, verifier)] if verifier else []
        at = 0
        for _, (name, part) in sorted(parts[file].items()):
            yield from chunks(file, at, part.offset, whole)
            at = part.offset + part.size
            if entries[name].type_name in OBJECT_TYPES:
                decode = partial(_place_objects, name, entries[name], part, None)
                yield _Job(file, part.offset, part.size, None, whole, decode)
            else:
                yield from chunks(file, part.offset, at, _checks(part, name) + whole)
        yield from chunks(file, at, size, whole)

    every_job = (job for file in files.opened() for job in jobs(file))
    _run(files, every_job, _MAX_SCRATCH_BYTES, read_vectored, None, advance)


def _run(
    files: Files,
    jobs: Iterable[_Job],
    scratch_bytes: int,
    read: Read,
    observe: Observe | None,
    advance: Advance | None,
) -> None:
    """Fetch the jobs in waves: as many at a time as the scratch memory allows, usually all."""
    scratch = memoryview(bytearray())
    for wave, borrowed in _waves(jobs, scratch_bytes):
        if borrowed > len(scratch):
            size = borrowed if borrowed < scratch_bytes // 2 else max(borrowed, scratch_bytes)
            scratch = allocate([((size,), DTYPES["uint8"])])[0].data
        extents, at = [], 0
        for job in wave:
            out = job.out
            if out is None:
                out, at = scratch[at : at + job.size], at + job.size
            extents.append(Extent(files.version(job.file), job.offset, out))
        read(extents, partial(_arrived, wave, extents, observe, advance))


def _waves(jobs: Iterable[_Job], scratch_bytes: int) -> Iterator[tuple[list[_Job], int]]:
    wave: list[_Job] = []
    borrowed = 0
    for job in jobs:
        need = job.size if job.out is None else 0
        if wave and (borrowed + need > scratch_bytes or len(wave) == _MAX_WAVE_JOBS):
            yield wave, borrowed
            wave, borrowed = [], 0
        wave.append(job)
        borrowed += need
    if wave:
        yield wave, borrowed


def _arrived(
    wave: list[_Job],
    extents: list[Extent],
    observe: Observe | None,
    advance: Advance | None,
    index: int,
) -> None:
    job, data = wave[index], extents[index].out
    if observe:
        observe(job.file, job.offset, data)
    if job.finish:
        job.finish(data)
    for check in job.checks:
        check.add(job.offset, data)
    if advance:
        advance(job.size if job.progress_bytes is None else job.progress_bytes)
