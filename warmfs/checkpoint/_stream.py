"""Reads tensors in batches, a bounded number of bytes ahead of whoever takes them."""

import math
import os
import warnings
from collections import defaultdict, deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from warmfs._core.read.vectored import read_vectored
from warmfs._core.read.verify import UnorderedVerifier
from warmfs._core.read.version import Version
from warmfs._util.pool import Pool, Task
from warmfs.cache._shared import PREFETCH_SHARE
from warmfs.cache._stream import Stream
from warmfs.checkpoint._fetch import Advance, Want, fetch
from warmfs.checkpoint._files import Files
from warmfs.checkpoint._group import Ranks
from warmfs.checkpoint._layout import Entry, Layout
from warmfs.checkpoint._types import Array

# For tensors on their way to another type or device. It keeps 32 connections busy.
_STAGING_BYTES = 128 << 20
# Batches start small, so that the first tensor comes soon. They double up to a size at which even a
# half-full one is fetched in requests as large as a stream's.
_FIRST_BATCH_BYTES, _MAX_BATCH_BYTES = 8 << 20, 128 << 20
_MIN_BATCHES_AHEAD = 4

_POOL = Pool("warmfs-tensors", 8)


class Pacing(NamedTuple):
    max_bytes: float = math.inf
    """The most new memory to fill ahead of the caller. With no limit, all comes in one batch."""
    ranks: Ranks | None = None
    order: Sequence[str] | None = None
    """Every name in the checkpoint, in the order wanted. By default, that of the files."""


def pacing_of_load(staged: bool, ranks: Ranks | None) -> Pacing:
    """`staged` says that some tensors are copied elsewhere once they have arrived."""
    # A group does not fetch the next batch while this one is copied, so it takes larger ones.
    return Pacing(_STAGING_BYTES * (4 if ranks else 1) if staged else math.inf, ranks)


def stream(
    files: Files,
    layout: Layout,
    wants: list[Want],
    pacing: Pacing,
    keep: bool = False,
    advance: Advance | None = None,
) -> Generator[tuple[Want, Array], None, None]:
    """Yield an array for each want. Their files must be open, and known to be long enough.

    A file that is read whole is verified before its last batch is yielded. Once this has ended or
    is closed, nothing writes to a want's `out`.
    """
    ranks, owner, pid = pacing.ranks, Stream(), os.getpid()
    batches, verifiers = _batches(layout, wants, pacing), _verifiers(files, wants)
    last_batch = {file: n for n, batch in enumerate(batches) for file in _files_of(batch)}
    read = ranks.read if ranks else partial(read_vectored, keep=keep, owner=owner)
    pending: deque[tuple[int, Task[list[Array]]]] = deque()
    if not ranks:
        _warn_of_small_shared_tier(files, wants)

    def observe(file: str, offset: int, data: memoryview) -> None:
        if file in verifiers:
            verifiers[file][0].feed(offset, data)

    def take() -> Iterator[tuple[Want, Array]]:
        if os.getpid() != pid:
            raise RuntimeError("an iterator of tensors cannot go on in a forked child")
        number, task = pending[0]
        task.run()
        arrays = task.result()
        pending.popleft()
        for file in [file for file in verifiers if last_batch[file] == number]:
            verifier, header = verifiers[file]
            verifier.feed(0, files.version(file).read(0, header))
            verifier.finish()
        if ranks:
            ranks.finish_reading()
        arrays.reverse()  # Each is popped, so that the caller can free it.
        for want in batches[number]:
            yield want, arrays.pop()

    costs, ahead = [sum(map(_cost, batch)) for batch in batches], 0
    try:
        for number, batch in enumerate(batches):
            while pending and ahead + costs[number] > pacing.max_bytes:
                ahead -= costs[pending[0][0]]
                yield from take()
            ahead += costs[number]
            pending.append((number, Task(partial(fetch, files, batch, read, observe, advance))))
            # Collectives run only while the caller waits, so that they never mix with its own.
            if len(batches) > 1 and not ranks:
                _POOL.start(pending[-1][1].run)
        while pending:
            yield from take()
    finally:
        running = [(number, task) for number, task in pending if not task.cancel()]
        owner.close()
        for number, task in running:
            if os.getpid() == pid and any(want.out is not None for want in batches[number]):
                task.wait()


def cut(sizes: Iterable[int], first: float, largest: float) -> list[int]:
    """The number of each size's batch. Batches double from `first` to `largest` bytes.

    Only a batch of one is larger than that.
    """
    numbers, number, filled, limit = [], 0, 0, min(first, largest)
    for size in sizes:
        if filled and filled + size > limit:
            number, filled, limit = number + 1, 0, min(2 * limit, largest)
        filled += size
        numbers.append(number)
    return numbers


def _batches(layout: Layout, wants: list[Want], pacing: Pacing) -> list[list[Want]]:
    if pacing.max_bytes == math.inf:
        return [wants]
    entries = layout.entries
    order = pacing.order or sorted(entries, key=lambda name: _position(entries[name]))
    place = {name: at for at, name in enumerate(order)}
    wants = sorted(wants, key=lambda want: place[want.name])
    if pacing.ranks:
        # Ranks may want different tensors. Batches that are cut from the whole checkpoint are the
        # same on every rank.
        every = cut((entries[name].nbytes for name in order), math.inf, pacing.max_bytes)
        numbers = [every[place[want.name]] for want in wants]
    else:
        largest = min(pacing.max_bytes / _MIN_BATCHES_AHEAD, _MAX_BATCH_BYTES)
        every = numbers = cut(map(_cost, wants), _FIRST_BATCH_BYTES, largest)
    batches: list[list[Want]] = [[] for _ in range(max(every, default=0) + 1)]
    for number, want in zip(numbers, wants, strict=True):
        batches[number].append(want)
    return batches


def _position(entry: Entry) -> tuple[str, int]:
    return (entry.parts[0].file, entry.parts[0].offset) if entry.parts else ("", 0)


def _cost(want: Want) -> int:
    return want.nbytes if want.out is None else 0


def _files_of(wants: Iterable[Want]) -> set[str]:
    return {part.file for want in wants for part in want.entry.parts}


def _verifiers(files: Files, wants: list[Want]) -> dict[str, tuple[UnorderedVerifier, int]]:
    """For each file of which all is wanted but a header, a verifier and the header's size."""
    wanted: dict[str, int] = defaultdict(int)
    starts: dict[str, list[int]] = defaultdict(list)
    for want in wants:
        # A tensor with a checksum of its own needs no other.
        if len(want.entry.parts) == 1 and not (part := want.entry.parts[0]).checksum:
            wanted[part.file] += want.nbytes
            starts[part.file].append(part.offset)
    verifiers = {}
    for file, size in wanted.items():
        version, header = files.version(file), min(starts[file])
        is_whole = header + size >= version.size and _is_cached(version, header)
        if is_whole and (verifier := version.unordered_verifier()):
            verifiers[file] = verifier, header
    return verifiers


def _is_cached(version: Version, stop: int) -> bool:
    blocks = version.store.blocks
    return all(blocks.has(version, at) for at in range(0, stop, blocks.block_size or stop + 1))


def _warn_of_small_shared_tier(files: Files, wants: list[Want]) -> None:
    whole = [want for want in wants if want.selection is None and want.entry.parts]
    shared = whole and files.version(whole[0].entry.parts[0].file).store.blocks.shared
    if shared and (size := sum(w.nbytes for w in whole)) > shared.max_bytes * PREFETCH_SHARE:
        warnings.warn(
            f"the shared cache is too small for the {size >> 20:,} MiB of {files.url!r}, so a "
            "process that starts later downloads them again. Set WARMFS_MAX_BYTES to "
            f"{math.ceil(size / PREFETCH_SHARE / 2**20)}MiB or more, "
            "or use group= where there is one.",
            RuntimeWarning,
            stacklevel=1,
        )
