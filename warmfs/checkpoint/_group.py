"""Reads for the ranks of a torch.distributed group, which share out the download.

All ranks must run the same collectives in the same order. So whatever can fail on one rank alone
is followed by a `_gather`, and a rank that has failed joins that with its error in place of a
message. Every rank then raises, and none runs another collective.
"""

import os
import pickle
from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple

from warmfs._core.read.vectored import Extent, read_vectored
from warmfs._util.pool import Pool, Task
from warmfs.cache._stream import Stream
from warmfs.checkpoint._arrays import allocate
from warmfs.checkpoint._division import TRANSFER_BYTES, Ranges, Transfer, divide, merged
from warmfs.checkpoint._torch import import_torch
from warmfs.checkpoint._types import DTYPES
from warmfs.errors import FileChangedError
from warmfs.plugins import FileStat

# With more, requests share the network so evenly that all end together, and the exchange starts
# late.
_ROUNDS_AHEAD = 4
_TRANSFERS_IN_FLIGHT = 8

_POOL = Pool("warmfs-group", _ROUNDS_AHEAD)


class _Failure(NamedTuple):
    """An error on its way to the other ranks."""

    pickled: bytes | None
    text: str


class _Overlap(NamedTuple):
    """The part of a transfer that lies in one of this rank's extents."""

    number: int
    extent: Extent


class _Scratch(NamedTuple):
    """Room for one transfer."""

    host: memoryview
    gpu: Any
    """A tensor, if the group can only move those that are on a GPU."""


@contextmanager
def joining(group: Any) -> Iterator["Ranks | None"]:
    """Around all the work of one call. An error inside it is raised on every rank."""
    if group is None:
        yield None
        return
    ranks = Ranks(group)
    try:
        yield ranks
        ranks.finish_reading()
    except BaseException as error:
        ranks.report(error)
        raise


class Ranks:
    """This rank's side of one call. Every method is a collective."""

    def __init__(self, group: Any) -> None:
        self._torch = torch = import_torch()
        self._dist = torch.distributed
        if not isinstance(group, self._dist.ProcessGroup):
            raise TypeError(
                "group must be a process group that has this rank, such as "
                f"torch.distributed.group.WORLD, not {group!r}"
            )
        self._group = group
        self._rank, self._size = self._dist.get_rank(group), self._dist.get_world_size(group)
        self._gpu = None
        if "cpu:" not in (backends := self._dist.get_backend_config(group)):
            if "cuda:" not in backends:
                raise ValueError(f"the group needs a backend for the CPU or CUDA, not {backends}")
            self._gpu = group.bound_device_id or torch.device("cuda", torch.cuda.current_device())
        self._pid = os.getpid()
        self._may_report = True
        """Whether the other ranks' next collective is a `_gather`, which can take an error."""

    def agree(self, stats: Sequence[FileStat], max_bytes: float) -> float:
        """Raise unless all have the same first file, and the same version of any file.

        Returns the smallest `max_bytes`.
        """
        mine = {stat.path: (stat.size, stat.version) for stat in stats}
        seen: dict[str, object] = {}
        answers = self._gather((mine, max_bytes))
        for rank, (files, _) in enumerate(answers):
            first, own = next(iter(files)), next(iter(answers[0][0]))
            differing = [p for p, found in files.items() if seen.setdefault(p, found) != found]
            if first != own or differing:
                self._may_report = False
                raise FileChangedError(
                    f"rank {rank} opened another version of {differing[0]!r}; open it again"
                    if first == own
                    else f"rank 0 opened {own!r}, but rank {rank} opened {first!r}"
                )
        return float(min(limit for _, limit in answers))

    def check(self) -> None:
        """Raise if another rank has failed."""
        self._gather(None)

    def read(self, extents: Sequence[Extent], on_done: Callable[[int], object]) -> None:
        """As `read_vectored`. A rank with nothing left to read calls `finish_reading`."""
        bounds = ((e.version.stat.path, e.offset, e.offset + len(e.out)) for e in extents)
        self._serve(self._gather(merged(bounds)), extents, on_done)

    def finish_reading(self) -> None:
        """Keep in step with the ranks that still read, until none does."""
        while (answers := self._gather(None)) != [None] * self._size:
            self._serve(answers, [], lambda number: None)

    def report(self, error: BaseException) -> None:
        """Have the other ranks raise too, unless they know already or cannot be reached."""
        if not self._may_report or os.getpid() != self._pid:  # The group is the parent's.
            return
        pickled = None
        if isinstance(error, Exception):
            with suppress(Exception):
                pickled = pickle.dumps(error)
        text = "it closed its iterator" if isinstance(error, GeneratorExit) else repr(error)
        with suppress(Exception):
            self._gather(_Failure(pickled, text))

    def _gather(self, message: object) -> list[Any]:
        answers: list[Any] = [None] * self._size
        self._may_report = False
        with self._torch.cuda.device(self._gpu) if self._gpu else nullcontext():
            self._dist.all_gather_object(answers, message, group=self._group)
        for rank, answer in enumerate(answers):
            if isinstance(answer, _Failure):
                raise _error_of(rank, answer)
        self._may_report = True
        return answers

    def _serve(
        self,
        wanted: list[Ranges | None],
        extents: Sequence[Extent],
        on_done: Callable[[int], object],
    ) -> None:
        every_round = divide([ranges or {} for ranges in wanted])
        rounds = [[t for t in transfers if self._rank in t.ranks] for transfers in every_round]
        overlaps = _overlaps([transfer for transfers in rounds for transfer in transfers], extents)
        buffers = self._scratch_buffers()  # Now, while running out of memory can be reported.
        missing = [len(extent.out) for extent in extents]
        for number in [number for number, size in enumerate(missing) if not size]:
            on_done(number)
        shares = [
            [each.extent for t in transfers if t.sender == self._rank for each in overlaps[t]]
            for transfers in rounds
        ]
        with closing(_downloading(shares)) as downloads:
            for transfers in rounds:
                next(downloads)
                self.check()
                self._exchange([t for t in transfers if len(t.ranks) > 1], overlaps, buffers)
                for number, extent in (overlap for t in transfers for overlap in overlaps[t]):
                    missing[number] -= len(extent.out)
                    if not missing[number]:
                        on_done(number)

    def _scratch_buffers(self) -> list[_Scratch]:
        torch, gpu = self._torch, self._gpu
        return [
            _Scratch(host.data, gpu and torch.empty(TRANSFER_BYTES, dtype=torch.uint8, device=gpu))
            for host in allocate([((TRANSFER_BYTES,), DTYPES["uint8"])] * _TRANSFERS_IN_FLIGHT)
        ]

    def _exchange(
        self,
        transfers: list[Transfer],
        overlaps: dict[Transfer, list[_Overlap]],
        buffers: list[_Scratch],
    ) -> None:
        self._may_report = False
        running: deque[Callable[[], None]] = deque()
        for number, transfer in enumerate(transfers):
            if len(running) == len(buffers):
                running.popleft()()
            extents = [overlap.extent for overlap in overlaps[transfer]]
            running.append(self._start(transfer, extents, buffers[number % len(buffers)]))
        for finish in running:
            finish()
        self._may_report = True

    def _start(
        self, transfer: Transfer, extents: list[Extent], scratch: _Scratch
    ) -> Callable[[], None]:
        """Start sending or receiving, and return the function that waits for the end."""
        dist, group, sending = self._dist, self._group, transfer.sender == self._rank
        # Within one tensor the bytes move in place. Several tensors are packed together.
        packed = extents if len(extents) > 1 else []
        buffer = scratch.host[: transfer.stop - transfer.start] if packed else extents[0].out
        places = [(buffer[e.offset - transfer.start :][: len(e.out)], e.out) for e in packed]
        for inside, out in places if sending else ():
            inside[:] = out
        host = tensor = self._torch.frombuffer(buffer, dtype=self._torch.uint8)
        if self._gpu:
            tensor = scratch.gpu[: len(buffer)]
        if self._gpu and sending:
            tensor.copy_(host)
        sender = dist.get_global_rank(group, transfer.sender)
        if len(transfer.ranks) == self._size:
            works = [dist.broadcast(tensor, sender, group, async_op=True)]
        elif sending:
            others = [dist.get_global_rank(group, r) for r in transfer.ranks if r != self._rank]
            works = [dist.isend(tensor, other, group) for other in others]
        else:
            works = [dist.irecv(tensor, sender, group)]

        def finish() -> None:
            for work in works:
                work.wait()
            if self._gpu and not sending:
                host.copy_(tensor)
            for inside, out in () if sending else places:
                out[:] = inside

        return finish


def _downloading(shares: list[list[Extent]]) -> Generator[None, None, None]:
    """Yield as each share has arrived. Once this is closed, nothing writes to them."""
    owner = Stream()
    tasks = [Task(partial(read_vectored, share, owner=owner)) for share in shares]
    try:
        for task in tasks:
            _POOL.start(task.run)
        for task in tasks:
            task.run()
            yield task.result()
    finally:
        running = [task for task in tasks if not task.cancel()]
        owner.close()
        for task in running:
            task.wait()


def _overlaps(
    transfers: list[Transfer], extents: Sequence[Extent]
) -> dict[Transfer, list[_Overlap]]:
    """Where each transfer's bytes go. The transfers must cover the extents."""
    ordered = sorted(transfers)
    starts = [transfer[:2] for transfer in ordered]
    overlaps = defaultdict(list)
    for number, (version, offset, out) in enumerate(extents):
        at = bisect_right(starts, (version.stat.path, offset)) - 1
        while out:
            size = min(ordered[at].stop - offset, len(out))
            overlaps[ordered[at]].append(_Overlap(number, Extent(version, offset, out[:size])))
            at, offset, out = at + 1, offset + size, out[size:]
    return overlaps


def _error_of(rank: int, failure: _Failure) -> Exception:
    if failure.pickled:
        with suppress(Exception):
            error: Exception = pickle.loads(failure.pickled)
            error.add_note(f"This was raised on rank {rank} of the group.")
            return error
    return RuntimeError(f"rank {rank} of the group stopped loading: {failure.text}")
