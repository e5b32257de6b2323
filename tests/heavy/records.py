"""A data set of fixed-size records in shards. DataLoader's workers import this."""

import fsspec
import torch

from tests.support import KIB, content

RECORD, PER_SHARD, SHARDS = 48 * KIB, 40, 3


def record(index):
    return content(RECORD, index)


def shards():
    return {
        f"{shard}.bin": b"".join(record(shard * PER_SHARD + n) for n in range(PER_SHARD))
        for shard in range(SHARDS)
    }


class Records(torch.utils.data.Dataset):
    """Knows nothing of warmfs. Given `files`, it reads those instead of opening its own."""

    def __init__(self, top, files=None):
        self.top, self.files = top, files

    def __len__(self):
        return SHARDS * PER_SHARD

    def __getitem__(self, index):
        shard, place = divmod(index, PER_SHARD)
        if self.files:
            self.files[shard].seek(place * RECORD)
            return index, self.files[shard].read(RECORD)
        with fsspec.open(f"{self.top}{shard}.bin") as file:
            file.seek(place * RECORD)
            return index, file.read(RECORD)


def check_epochs(dataset, method, epochs):
    """Shuffled epochs, each with workers of its own, must give every record once and intact."""
    loader = torch.utils.data.DataLoader(
        dataset,
        batch_size=4,
        shuffle=True,
        generator=torch.Generator().manual_seed(0),
        collate_fn=list,
        num_workers=2,
        multiprocessing_context=method,
    )
    for _ in range(epochs):
        found = sorted(pair for batch in loader for pair in batch)
        assert found == [(index, record(index)) for index in range(len(dataset))]
