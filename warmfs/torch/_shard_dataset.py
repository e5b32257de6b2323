"""An iterable dataset with many samples in each file."""

import operator
import random
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any, TypeVar

import torch
from torch.utils.data import IterableDataset, get_worker_info

from warmfs.front._entry import ReadFile
from warmfs.torch._epochs import State, check_state, resumes, seeded, warn_of_repeat
from warmfs.torch._files import FileList, Options, Url, shown
from warmfs.torch._ranks import Rank, given_rank, group_rank, own_rank
from warmfs.torch._shards import ShardQueue

T = TypeVar("T")

_NAME = "ShardDataset"
# The values that the workers share with the process that made the dataset.
_EPOCH, _EPOCH_IS_SET, _HAS_FINISHED = range(3)


class ShardDataset(IterableDataset[Any]):
    """An iterable dataset of the samples that `read(file)` yields from each file, or shard.

    `source` is a folder, a glob pattern or a list of URLs, and `file` is a seekable binary file.
    Each shard goes to one worker of one rank. So each sample comes exactly once an epoch, and the
    ranks may get different numbers of them. `rank` and `num_replicas` default to those of the
    process group, or else of torchrun.

    With `shuffle`, the shards are divided and ordered at random, by `seed` and the epoch: call
    `set_epoch` before each epoch. With `shuffle_buffer`, the samples of each shard are also
    shuffled, through a buffer of so many.

    To resume from a `state_dict`, `read` must yield the same samples in the same order each time.
    An error keeps its type, and gets a note that names the shard.
    """

    def __init__(
        self,
        source: Url | Iterable[Url],
        read: Callable[[ReadFile], Iterable[Any]],
        *,
        shuffle: bool = True,
        shuffle_buffer: int = 0,
        seed: int = 0,
        num_replicas: int | None = None,
        rank: int | None = None,
        storage_options: Options = None,
    ) -> None:
        if not callable(read):
            raise TypeError(f"read must be callable, not {type(read).__name__}")
        if operator.index(shuffle_buffer) < 0:
            raise ValueError(f"shuffle_buffer must not be negative, got {shuffle_buffer}")
        if shuffle_buffer and not shuffle:
            raise ValueError("shuffle_buffer needs shuffle=True")
        self._read, self._seed = read, operator.index(seed)
        self._shuffle, self._shuffle_buffer = bool(shuffle), int(shuffle_buffer)
        self._rank = given_rank(rank, num_replicas)
        self._rank_when_pickled: Rank | None = None
        self._files = FileList(source, storage_options)
        self._checksum = self._files.urls.checksum()
        # Persistent workers keep their copy of the dataset, and would never see a plain attribute.
        self._shared = torch.zeros(3, dtype=torch.int64, device="cpu").share_memory_()
        self._place: State | None = None
        """Where this process's latest pass is."""
        self._loaded: State | None = None

    @property
    def urls(self) -> Sequence[str]:
        """The shards, sorted."""
        return self._files.urls

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of the next pass. Call it on every rank, before each epoch."""
        self._shared[_EPOCH], self._shared[_EPOCH_IS_SET] = operator.index(epoch), 1

    def state_dict(self) -> State:
        """How far this process is in the epoch. `StatefulDataLoader` collects each worker's."""
        return dict(self._loaded or self._place or self._beginning())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass resume from a `state_dict`.

        Raises `ValueError` if the shards, the seed, or the numbers of ranks or workers differ from
        those that it was saved with.
        """
        check_state(_NAME, state, self._beginning())
        self._loaded = dict(state)

    def __iter__(self) -> Iterator[Any]:
        place, loaded, self._loaded = self._beginning(), self._loaded, None
        layout, epoch_is_set = place["layout"], bool(self._shared[_EPOCH_IS_SET])
        is_first_worker = layout["worker"] == 0
        if loaded:
            check_state(_NAME, loaded, place)  # It may have been loaded before workers were made.
            finished = loaded["shard"] == len(self._own_shards(loaded))
            if not epoch_is_set or resumes(_NAME, loaded, place["epoch"], finished):
                place = loaded
        elif is_first_worker and self._shuffle and self._shared[_HAS_FINISHED] and not epoch_is_set:
            warn_of_repeat(_NAME)
        if is_first_worker and layout["rank"] >= len(self.urls):
            warnings.warn(
                f"rank {layout['rank']} gets no samples: there are {len(self.urls)} shards for "
                f"{layout['num_replicas']} ranks",
                stacklevel=2,
            )
        self._place = place
        return self._samples(place)

    def __getstate__(self) -> State:
        # A spawned worker has no process group to ask.
        return vars(self) | {"_rank_when_pickled": group_rank() or self._rank_when_pickled}

    def __setstate__(self, state: State) -> None:
        self.__dict__.update(state)
        self._shared.share_memory_()  # After a plain pickle or a copy, it is no longer shared.

    def _beginning(self) -> State:
        # Asked only now, since the dataset may have been made before the process group.
        rank = self._rank or group_rank() or self._rank_when_pickled or own_rank()
        worker = get_worker_info()
        layout = {
            "shards": len(self.urls),
            "checksum_of_names": self._checksum,
            "seed": self._seed,
            "shuffle": self._shuffle,
            "shuffle_buffer": self._shuffle_buffer,
            "num_replicas": rank.total,
            "rank": rank.number,
            "num_workers": worker.num_workers if worker else 0,
            "worker": worker.id if worker else 0,
        }
        # `shard` counts those that are done. `size` and `samples` are of the one being read.
        epoch = int(self._shared[_EPOCH])
        return {"epoch": epoch, "shard": 0, "size": 0, "samples": 0, "layout": layout}

    def _own_shards(self, place: State) -> list[int]:
        layout, order = place["layout"], list(range(len(self.urls)))
        if self._shuffle:
            seeded(self._seed, "shards", place["epoch"]).shuffle(order)
        of_rank = order[layout["rank"] :: layout["num_replicas"]]
        return of_rank[layout["worker"] :: layout["num_workers"] or 1]

    def _samples(self, place: State) -> Iterator[Any]:
        """Go on from `place`, and keep it up to date."""
        shards = self._own_shards(place)[place["shard"] :]
        files = (self._files.locate(self.urls[shard]) for shard in shards)
        with closing(ShardQueue(files, place["layout"]["num_workers"] or 1)) as queue:
            for shard in shards:
                try:
                    with queue.open_next() as file:
                        for sample in self._rest_of(shard, file, place):
                            queue.note_progress()
                            yield sample
                except Exception as error:
                    error.add_note(f"while reading the shard {shown(self.urls[shard])!r}")
                    raise
                place.update(shard=place["shard"] + 1, size=0, samples=0)
        if place["layout"]["worker"] == 0:
            self._shared[_HAS_FINISHED] = 1

    def _rest_of(self, shard: int, file: ReadFile, place: State) -> Iterator[Any]:
        done, count = place["samples"], 0
        if done and file.size != place["size"]:
            raise ValueError(
                f"the shard had {place['size']:,} bytes when the state was saved, "
                f"and has {file.size:,} now"
            )
        place["size"] = file.size
        samples = self._read(file)
        if samples is None or isinstance(samples, str | bytes | Mapping):
            raise TypeError(f"read must yield samples, but returned {type(samples).__name__}")
        if self._shuffle_buffer:
            rng = seeded(self._seed, "samples", place["epoch"], shard)
            samples = _shuffled(samples, self._shuffle_buffer, rng)
        for count, sample in enumerate(samples, 1):
            if count > done:
                place["samples"] = count
                yield sample
        if count < done:
            raise ValueError(f"the state is from after sample {done:,}, but read gave {count:,}")


def _shuffled(items: Iterable[T], size: int, rng: random.Random) -> Generator[T, None, None]:
    buffer: list[T] = []
    for item in items:
        if len(buffer) < size:
            buffer.append(item)
        else:
            at = rng.randrange(size)
            yield buffer[at]
            buffer[at] = item
    rng.shuffle(buffer)
    while buffer:
        yield buffer.pop()
