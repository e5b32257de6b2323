"""Divides a download among the ranks that want it. No I/O, so that every rank plans the same."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

from warmfs.cache._policies.ranges import merge_touching

TRANSFER_BYTES = 4 << 20
"""The most that one collective moves."""
# Ranks exchange what they have each time that every one has downloaded this much. The next round
# downloads meanwhile.
_ROUND_BYTES = 8 << 20

Ranges = Mapping[str, Sequence[tuple[int, int]]]
"""Each file's sorted ranges, of which no two touch."""


class Transfer(NamedTuple):
    """A range that one rank downloads, and sends to the others that want it."""

    file: str
    start: int
    stop: int
    sender: int
    ranks: tuple[int, ...]
    """All that want it. The sender is one of them."""


def merged(ranges: Iterable[tuple[str, int, int]]) -> Ranges:
    by_file = groupby(sorted(ranges), key=lambda each: each[0])
    return {file: merge_touching(each[1:] for each in own) for file, own in by_file}


def divide(wanted: Sequence[Ranges]) -> list[list[Transfer]]:
    """Rounds of transfers that give each rank its ranges, and download each byte once."""
    rounds: dict[int, list[Transfer]] = defaultdict(list)
    loads, sender, run = [0] * len(wanted), -1, 0
    for file, start, stop, ranks in _segments(wanted):
        while start < stop:
            # Small neighbours stay with one rank, which fetches them with one request.
            if sender not in ranks or run >= TRANSFER_BYTES:
                sender, run = min(ranks, key=loads.__getitem__), 0
            size = min(stop - start, TRANSFER_BYTES - run)
            transfer = Transfer(file, start, start + size, sender, ranks)
            rounds[loads[sender] // _ROUND_BYTES].append(transfer)
            loads[sender] += size
            start, run = start + size, run + size
    return [rounds[number] for number in sorted(rounds)]


def _segments(wanted: Sequence[Ranges]) -> Iterator[tuple[str, int, int, tuple[int, ...]]]:
    """The longest ranges of which the same ranks want every byte."""
    edges = sorted(
        (file, edge, rank)
        for rank, files in enumerate(wanted)
        for file, ranges in files.items()
        for bounds in ranges
        for edge in bounds
    )
    inside: set[int] = set()
    start = 0
    for (file, edge), crossing in groupby(edges, key=lambda edge: edge[:2]):
        if inside:
            yield file, start, edge, tuple(sorted(inside))
        inside ^= {rank for _, _, rank in crossing}
        start = edge
