"""Feeding training and analysis: DataLoader, many files, Parquet and zarr."""

import itertools
import os
from typing import Any

from benchmarks.child import Clock
from benchmarks.clients import connect
from benchmarks.job import Job
from benchmarks.source import Claim, claim
from benchmarks.workloads.files import read_record, records


class _Records:
    """A map-style data set. Each worker makes its own client, as gcsfs's cannot cross a fork."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._records = records(job.data)
        self._clients: dict[int, Any] = {}

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: int) -> Claim:
        if os.getpid() not in self._clients:
            self._clients[os.getpid()] = connect(self._job)
            self._clients[os.getpid()].look_into("shards")
        return read_record(self._clients[os.getpid()], self._records[index])


def dataloader(client: Any, job: Job, clock: Clock) -> list[Claim]:
    import warnings

    import torch.utils.data

    warnings.filterwarnings("ignore", "This DataLoader will create")
    torch.manual_seed(0)
    loader = torch.utils.data.DataLoader(
        _Records(job),
        batch_size=32,
        shuffle=True,
        num_workers=4,
        collate_fn=list,
        multiprocessing_context="fork",
    )
    with clock("epoch 1"):
        batches = list(loader)
    with clock("epochs 2-3"):
        batches += [*loader, *loader]
    return list(itertools.chain(*batches))


def iterator(client: Any, job: Job, clock: Clock) -> list[Claim]:
    from warmfs import iter_files

    spans = {client.url(name): span for name, span in job.data.spans.items()}
    with clock():
        files = iter_files(list(spans), storage_options=client.options)
        return [claim(*span, data) for span, (_, data) in zip(spans.values(), files, strict=True)]


def check_each(client: Any, job: Job, clock: Clock) -> list[Claim]:
    """`iterator` for a native peer, which may deliver the files in any order."""
    spans, claims = job.data.spans, {}

    def check(name: str, data: Any) -> None:
        claims[name] = claim(*spans[name], data)

    with clock():
        client.read_each(spans, check)
    return [claims[name] for name in spans]


def plain_loop(client: Any, job: Job, clock: Clock) -> list[Claim]:
    with clock():
        return [claim(*span, client.cat(name)) for name, span in job.data.spans.items()]


def parquet(client: Any, job: Job, clock: Clock) -> list[Claim]:
    import pyarrow.dataset  # read_table would import it on the clock.
    import pyarrow.parquet

    path = client.path(job.data.name)
    with clock():
        tables = [
            pyarrow.parquet.read_table(path, columns=list(columns), filesystem=client.fs)
            for columns in itertools.combinations(["c2", "c9", "c15"], 2)
        ]
    return [
        claim(*job.data.spans[name], table[name].to_numpy())
        for table in tables
        for name in table.column_names
    ]


def zarr_twice(client: Any, job: Job, clock: Clock) -> list[Claim]:
    import zarr

    claims = []
    for phase in ("cold", "again"):
        with clock(phase):
            url = client.url(job.data.name)
            values = zarr.open_array(url, mode="r", storage_options=client.options)[:]
        claims.append(claim(0, job.data.size, values))
    return claims
