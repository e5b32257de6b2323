"""Whole models: streamed, filled in place, built by transformers, shared by ranks, and saved."""

import importlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from benchmarks.child import Clock
from benchmarks.job import BUCKET, REGION, WARM_UP, Data, Job, Missing
from benchmarks.source import Claim, claim, cut
from benchmarks.workloads.checkpoints import tensor_claims

TINY_MODEL = "tiny-model"

_COLUMNS = 64


def _ours(module: str, name: str) -> Any:
    try:
        return getattr(importlib.import_module(f"warmfs.{module}"), name)
    except (AttributeError, ModuleNotFoundError):
        raise Missing(f"it has no {module}.{name}") from None


def _arrays(data: Data, fill: Callable[[int, int], bytearray]) -> dict[str, Any]:
    import numpy

    spans = data.spans.items()
    return {n: numpy.frombuffer(fill(*span), "float32").reshape(-1, _COLUMNS) for n, span in spans}


def _ones(start: int, size: int) -> bytearray:
    """Memory that has been written to, as that of a model's parameters has."""
    return bytearray(b"\1") * size


def iterate(client: Any, job: Job, clock: Clock) -> list[Claim]:
    """Keeps every tensor, as the peer does."""
    iter_tensors = _ours("checkpoint", "iter_tensors")
    if job.warm_up:
        list(iter_tensors(client.url(WARM_UP), storage_options=client.options))
    with clock():
        tensors = dict(iter_tensors(client.url(job.data.name), storage_options=client.options))
    return tensor_claims(job, tensors)


def fill(client: Any, job: Job, clock: Clock) -> list[Claim]:
    load_into, tensors = _ours("checkpoint", "load_into"), _arrays(job.data, _ones)
    if job.warm_up:
        load_into({}, client.url(WARM_UP), strict=False, storage_options=client.options)
    with clock():
        load_into(tensors, client.url(job.data.name), storage_options=client.options)
    return tensor_claims(job, tensors)


def save(client: Any, job: Job, clock: Clock) -> list[Claim]:
    write, tensors, url = _ours("checkpoint", "save"), _arrays(job.data, cut), client.url("saved")
    with clock():
        write(tensors, url, storage_options=client.options)
    del tensors
    with clock("read back"):
        found = _ours("checkpoint", "load")(url, storage_options=client.options)
    client.fs.rm(url, recursive=True)
    return tensor_claims(job, found)


def _build(job: Job, clock: Clock, load: Callable[[Any, str], Any]) -> list[Claim]:
    """transformers maps a local file lazily, so the clock runs until the model has answered."""
    import torch
    from transformers import AutoModelForCausalLM

    def answer(name: str) -> Any:
        model = load(AutoModelForCausalLM, name)
        with torch.no_grad():
            model(torch.zeros((1, 1), dtype=torch.long))
        return model

    answer(TINY_MODEL)  # Importing a model's code takes seconds.
    with clock():
        model = answer(job.data.name)
    return tensor_claims(job, {n: t.numpy() for n, t in model.transformer.state_dict().items()})


def from_pretrained(client: Any, job: Job, clock: Clock) -> list[Claim]:
    load = _ours("transformers", "from_pretrained")
    return _build(
        job, clock, lambda cls, name: load(cls, client.url(name), storage_options=client.options)
    )


def get_then_from_pretrained(client: Any, job: Job, clock: Clock) -> list[Claim]:
    def load(cls: Any, name: str) -> Any:
        client.download_folder(name, f"{job.scratch}/{name}")
        return cls.from_pretrained(f"{job.scratch}/{name}")

    return _build(job, clock, load)


@contextmanager
def process_group(folder: str, size: int) -> Iterator[Any]:
    """Of the processes that are given the same folder. Each takes the first rank that is free."""
    import torch.distributed as dist

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    for rank in range(size):
        with suppress(FileExistsError):
            os.mkdir(f"{folder}/rank-{rank}")
            break
    dist.init_process_group("gloo", f"file://{folder}/meeting", world_size=size, rank=rank)
    yield dist.group.WORLD
    dist.barrier()
    dist.destroy_process_group()


def load_with_group(client: Any, job: Job, clock: Clock) -> list[Claim]:
    _ours("checkpoint", "iter_tensors")  # A revision without it takes no group either.
    load, url = _ours("checkpoint", "load"), client.url(job.data.name)
    with process_group(job.scratch, 4) as group, clock():
        tensors = load(url, group=group, storage_options=client.options)
    return tensor_claims(job, tensors)


def _half(span: tuple[int, int]) -> tuple[int, int]:
    import torch.distributed as dist

    return span[0] + dist.get_rank() * span[1] // 2, span[1] // 2


def sharded_state(data: Data, fill: Callable[[int, int], bytearray]) -> dict[str, Any]:
    """DTensors, of which each of two ranks has half the rows."""
    import torch
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Shard

    mesh = init_device_mesh("cpu", (2,))
    halves = _arrays(Data(0, {name: _half(span) for name, span in data.spans.items()}), fill)
    return {n: DTensor.from_local(torch.from_numpy(a), mesh, [Shard(0)]) for n, a in halves.items()}


def _distributed_reader(client: Any, job: Job) -> Any:
    url = f"s3://{BUCKET}/{job.data.name}"
    if job.client == "s3fs":
        from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader

        # Its default cache drops 50 MiB of read-ahead at every step back, and takes minutes.
        return FsspecReader(url, default_cache_type="blockcache", **client.options)
    if job.client == "s3torchconnector":
        from s3torchconnector import S3ClientConfig, S3ReaderConstructor
        from s3torchconnector._s3client import S3Client
        from s3torchconnector.dcp import S3FileSystem, S3StorageReader

        # It ignores `no_proxy`, and so could not reach the server. The namespace still confines it.
        os.environ.pop("http_proxy", None)
        # Its reader takes no endpoint, but the filesystem inside it takes a client.
        config, optimized = (
            S3ClientConfig(force_path_style=True),
            S3ReaderConstructor.dcp_optimized(),
        )
        inner = S3Client(REGION, endpoint=job.url, s3client_config=config)
        peer = S3StorageReader(REGION, url, config, optimized)
        peer.fs = S3FileSystem(REGION, inner, reader_constructor=optimized)
        return peer
    reader = _ours("torch", "StorageReader")(url, storage_options=client.options)
    client.fs.exists(client.path(WARM_UP))  # Loads botocore, as connecting does for s3fs.
    return reader


def distributed_load(client: Any, job: Job, clock: Clock) -> list[Claim]:
    import torch.distributed.checkpoint as dcp

    reader = _distributed_reader(client, job)
    with process_group(job.scratch, 2):
        state = sharded_state(job.data, _ones)
        with clock():
            dcp.load(state, storage_reader=reader)
        return [claim(*_half(job.data.spans[n]), t.to_local().numpy()) for n, t in state.items()]
