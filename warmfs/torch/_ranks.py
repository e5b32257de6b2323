"""Which part of a distributed job this process is."""

import os
from typing import NamedTuple

import torch.distributed


class Rank(NamedTuple):
    number: int
    total: int


def given_rank(rank: int | None, num_replicas: int | None) -> Rank | None:
    """The user's arguments, checked. None if there are none."""
    if rank is None and num_replicas is None:
        return None
    if rank is None or num_replicas is None:
        raise ValueError("give both rank and num_replicas, or neither")
    if not 0 <= rank < num_replicas:
        raise ValueError(f"rank must be from 0 to num_replicas - 1, got {rank} of {num_replicas}")
    return Rank(rank, num_replicas)


def group_rank() -> Rank | None:
    """In the default process group. A forked worker has its parent's, and a spawned one none."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return Rank(torch.distributed.get_rank(), torch.distributed.get_world_size())
    return None


def launcher_rank(number: str = "RANK", total: str = "WORLD_SIZE") -> Rank | None:
    """From two of the variables that torchrun sets."""
    values = os.environ.get(number), os.environ.get(total)
    if not (values[0] and values[1]):
        return None
    if not (values[0].isdecimal() and values[1].isdecimal() and int(values[0]) < int(values[1])):
        raise ValueError(f"{number}={values[0]!r} and {total}={values[1]!r} do not name a rank")
    return Rank(int(values[0]), int(values[1]))


def own_rank() -> Rank:
    return group_rank() or launcher_rank() or Rank(0, 1)


def host_ranks(rank: Rank, ranks_per_host: int | None) -> range:
    """The ranks that share this one's machine. If nothing tells, it is taken to be alone."""
    if ranks_per_host is not None:
        if ranks_per_host < 1:
            raise ValueError(f"ranks_per_host must be at least 1, got {ranks_per_host}")
        local = Rank(rank.number % ranks_per_host, ranks_per_host)
    elif rank == launcher_rank():  # The ranks of a subgroup are not the launcher's.
        local = launcher_rank("LOCAL_RANK", "LOCAL_WORLD_SIZE") or Rank(0, 1)
    else:
        local = Rank(0, 1)
    first = rank.number - local.number
    return range(max(first, 0), min(first + local.total, rank.total))
