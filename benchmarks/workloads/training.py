"""Epochs through a stock DataLoader. Each client brings its own dataset, and lists on the clock.

Every sample goes to the main process as a tensor, as a training step would want it, and is
compared with the source there. Nothing is decoded, which would hide the clients' differences.
"""

import os
import tarfile
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from benchmarks import isolation
from benchmarks.child import Clock
from benchmarks.clients import connect
from benchmarks.job import BUCKET, OURS, REGION, Job, Missing
from benchmarks.source import Claim, claim

SAMPLE = 100_000
LATER, LATER_EPOCHS = "epochs 2-3", 2

_WORKERS, _BATCH = 4, 32
# Longer than `stat_max_age`, as a real epoch is, so that every file has to be checked again.
_PAUSE_SECONDS = 5.5


def _item(name: str, data: bytes) -> tuple[int, Any]:
    import torch

    return int(name.rpartition("/")[2]), torch.frombuffer(data, dtype=torch.uint8)


def _prepare() -> None:
    import torch

    warnings.filterwarnings("ignore", "This DataLoader will create")
    warnings.filterwarnings("ignore", "The given buffer is not writable")
    torch.manual_seed(0)


def _epoch(dataset: Any, job: Job, **options: Any) -> list[Claim]:
    from torch.utils.data import DataLoader

    loader = DataLoader(
        dataset, _BATCH, num_workers=_WORKERS, multiprocessing_context="fork", **options
    )
    claims = [
        claim(number * SAMPLE, SAMPLE, data)
        for numbers, batch in loader
        for number, data in zip(numbers.tolist(), batch.numpy(), strict=True)
    ]
    if sorted(each.start for each in claims) != sorted(at for at, _ in job.data.spans.values()):
        raise AssertionError("the epoch did not have each sample exactly once")
    return claims


def _warmfs_torch() -> Any:
    try:
        import warmfs.torch
    except ModuleNotFoundError:
        raise Missing("it has no warmfs.torch") from None
    return warmfs.torch


def _s3torchconnector_options(job: Job) -> dict[str, Any]:
    from s3torchconnector import S3ClientConfig

    # It ignores `no_proxy`, and so could not reach the server. The namespace still confines it.
    isolation.require()
    os.environ.pop("http_proxy", None)
    config = S3ClientConfig(force_path_style=True)
    return {"region": REGION, "endpoint": job.url, "s3client_config": config}


class _OneByOne:
    """The usual map-style dataset. Each worker makes its client, as gcsfs's cannot cross a fork."""

    def __init__(self, client: Any, job: Job) -> None:
        folder = client.path("small")
        paths = os.listdir(folder) if job.client == "local" else client.fs.ls(folder)
        self._names = sorted(f"small/{path.rpartition('/')[2]}" for path in paths)
        self._job = job
        self._readers: dict[int, Callable[[str], bytes]] = {}

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, index: int) -> tuple[int, Any]:
        if os.getpid() not in self._readers:
            client = connect(self._job)
            # `cat_file` takes one request, where gcsfs's `open` and `read` take more.
            self._readers[os.getpid()] = getattr(client, "cat", client.read)
        return _item(self._names[index], self._readers[os.getpid()](self._names[index]))


def _files_maker(client: Any, job: Job) -> Callable[[], Any]:
    """What makes the client's map-style dataset, with its libraries loaded."""
    _prepare()
    if job.client in OURS:
        ours = _warmfs_torch()
        return lambda: ours.FileDataset(
            client.url("small"), lambda sample: _item(*sample), storage_options=client.options
        )
    if job.client == "s3torchconnector":
        from s3torchconnector import S3MapDataset

        return lambda: S3MapDataset.from_prefix(
            f"s3://{BUCKET}/small/",
            transform=lambda reader: _item(reader.key, reader.read()),
            **_s3torchconnector_options(job),
        )
    return lambda: _OneByOne(client, job)


def first_epoch(client: Any, job: Job, clock: Clock) -> list[Claim]:
    make = _files_maker(client, job)
    with clock():
        return _epoch(make(), job, shuffle=True)


def later_epochs(client: Any, job: Job, clock: Clock) -> list[Claim]:
    make = _files_maker(client, job)
    with clock("epoch 1"):
        claims = _epoch(dataset := make(), job, shuffle=True)
    if job.client in OURS:
        time.sleep(_PAUSE_SECONDS)
    with clock(LATER):
        for _ in range(LATER_EPOCHS):
            claims += _epoch(dataset, job, shuffle=True)
    return claims


def _members(file: Any) -> Iterator[tuple[int, Any]]:
    with tarfile.open(fileobj=file, mode="r:") as archive:
        for member in archive:
            yield _item(member.name, archive.extractfile(member).read())


def shards(client: Any, job: Job, clock: Clock) -> list[Claim]:
    _prepare()
    if job.client == "litdata":
        return _litdata(job, clock)
    if job.client == "s3torchconnector":
        return _s3torchconnector_shards(job, clock)
    ours = _warmfs_torch()
    with clock():
        dataset = ours.ShardDataset(client.url("tar"), _members, storage_options=client.options)
        return _epoch(dataset, job)


def _s3torchconnector_shards(job: Job, clock: Clock) -> list[Claim]:
    from s3torchconnector import S3IterableDataset
    from torch.utils.data import IterableDataset

    class Members(IterableDataset):
        def __iter__(self) -> Iterator[tuple[int, Any]]:
            for reader in readers:
                yield from _members(reader)

    with clock():
        readers = S3IterableDataset.from_prefix(
            f"s3://{BUCKET}/tar/", enable_sharding=True, **_s3torchconnector_options(job)
        )
        return _epoch(Members(), job)


def _litdata(job: Job, clock: Clock) -> list[Claim]:
    os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"
    import boto3
    import obstore  # noqa: F401  # Each worker would import these two on the clock.
    import pyarrow  # noqa: F401
    from litdata import StreamingDataset
    from litdata.streaming import downloader

    from benchmarks.stores.base import MEMORY_FOLDER

    # It downloads with obstore, and has no option that lets that use a plain endpoint.
    downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True
    boto3.client("s3", endpoint_url=job.url)  # It would load botocore's models on the clock.
    with tempfile.TemporaryDirectory(prefix="warmfs-bench-", dir=MEMORY_FOLDER) as cache, clock():
        dataset = StreamingDataset(
            f"s3://{BUCKET}/litdata",
            cache,
            shuffle=True,
            storage_options={"endpoint_url": job.url},
            transform=lambda sample: _item(str(sample["number"]), sample["data"]),
        )
        return _epoch(dataset, job)
