"""A distributed sampler under which the machines' caches add up."""

import operator
from collections.abc import Iterator, Mapping, Sized
from typing import Any

import torch
from torch.utils.data import DistributedSampler

from warmfs.torch._epochs import State, check_state, resumes, seeded, warn_of_repeat
from warmfs.torch._ranks import Rank, given_rank, host_ranks, own_rank

_NAME = "HostSampler"
# Indices become Python objects so many at a time. A million at once would take 40 MB.
_CHUNK = 4096


# Lightning divides any sampler among the ranks once more, unless it is a `DistributedSampler`.
class HostSampler(DistributedSampler[int]):
    """Gives each machine a fixed random part of the data, which its ranks reshuffle each epoch.

    So each machine's cache has to hold only its own part. Use it as `DistributedSampler`, whose
    arguments it shares: call `set_epoch` before each epoch. Every rank gets as many indices, so a
    few repeat, or with `drop_last` are left out.

    `exchange` is the share of the data that is dealt among all machines, chosen anew for each
    epoch; 1 is a global shuffle.

    The ranks of a machine are those that torchrun names, or each `ranks_per_host` consecutive
    ranks. Without either, each rank keeps a part of its own.
    """

    def __init__(
        self,
        dataset: Sized,
        seed: int = 0,
        *,
        exchange: float = 0.0,
        shuffle: bool = True,
        drop_last: bool = False,
        num_replicas: int | None = None,
        rank: int | None = None,
        ranks_per_host: int | None = None,
    ) -> None:
        if not 0 <= exchange <= 1:
            raise ValueError(f"exchange must be from 0 to 1, got {exchange}")
        if exchange and not shuffle:
            raise ValueError("exchange needs shuffle=True")
        own: Rank = given_rank(rank, num_replicas) or own_rank()
        super().__init__(dataset, own.total, own.number, shuffle, operator.index(seed), drop_last)
        self._size, self._exchange = len(dataset), float(exchange)
        self._host = host_ranks(own, ranks_per_host)
        self._epoch_is_set = False
        self._position = 0
        self._loaded: State | None = None

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of the next pass. Call it on every rank, before each epoch."""
        epoch = operator.index(epoch)
        if epoch != self.epoch:
            self._position = 0
        self.epoch: int = epoch
        self._epoch_is_set = True

    def state_dict(self) -> State:
        """How far the sampler is in the epoch.

        One rank's state serves every rank, if all machines have the same number of ranks.
        """
        return dict(self._loaded or self._state())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass resume from a `state_dict`.

        Raises `ValueError` if it was saved with arguments that give another order.
        """
        check_state(_NAME, state, self._state())
        self._loaded = dict(state)
        if not self._epoch_is_set:
            self.epoch = state["epoch"]

    def __iter__(self) -> Iterator[int]:
        start = 0
        if loaded := self._loaded:
            finished = loaded["position"] == len(self)
            applies = resumes(_NAME, loaded, self.epoch, finished)
            start = loaded["position"] if applies else 0
            # A loader may make an iterator that it never uses, so the state waits for one that is.
            self._loaded = loaded if applies and not finished else None
        elif self.shuffle and 0 < len(self) == self._position and not self._epoch_is_set:
            warn_of_repeat(_NAME)
        self._position = start
        return self._indices(self.epoch, start)

    def _indices(self, epoch: int, start: int) -> Iterator[int]:
        self._loaded = None
        order = self._order(epoch)
        for offset in range(start, len(order), _CHUNK):
            for position, index in enumerate(order[offset : offset + _CHUNK].tolist(), offset + 1):
                self._position = position
                yield index

    def _order(self, epoch: int) -> Any:
        """This rank's indices for an epoch, as a tensor."""
        size, ranks, host = self._size, self.num_replicas, self._host
        # Each rank owns an equal stretch of this, and a machine's part is those of its ranks. So
        # machines may differ in their number of ranks.
        everything = self._permutation(size, "parts")
        if count := round(size * self._exchange):
            places = self._permutation(size, "exchange", epoch)[:count]
            everything[places] = everything[places.roll(1)]
        part = everything[size * host.start // ranks : size * host.stop // ranks]
        wanted = len(self) * len(host)
        if not len(part):  # There are fewer samples than ranks.
            part = everything
        part = part[self._permutation(len(part), "order", epoch, host.start)]
        if wanted > len(part):
            part = part.repeat(-(-wanted // len(part)))
        return part[self.rank - host.start : wanted : len(host)]

    def _permutation(self, size: int, *purpose: object) -> Any:
        if not self.shuffle:
            return torch.arange(size, device="cpu")
        generator = torch.Generator().manual_seed(seeded(self.seed, *purpose).getrandbits(63))
        return torch.randperm(size, generator=generator, device="cpu")

    def _state(self) -> State:
        layout = {
            "samples": self._size,
            "seed": self.seed,
            "exchange": self._exchange,
            "shuffle": self.shuffle,
            "drop_last": self.drop_last,
            "num_replicas": self.num_replicas,
            "ranks_per_host": len(self._host),
        }
        return {"epoch": self.epoch, "position": self._position, "layout": layout}
