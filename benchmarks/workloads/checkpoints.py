"""Loading a model: with warmfs.checkpoint, and with each format's usual reader."""

import json
import pickle
import subprocess
from collections.abc import Mapping
from contextlib import closing
from typing import Any

from benchmarks import tensorflow_side
from benchmarks.child import Clock
from benchmarks.job import WARM_UP, Job
from benchmarks.source import Claim, claim

_SMALL_TENSOR = "layers.12.norm"


def tensor_claims(job: Job, tensors: Mapping[str, Any]) -> list[Claim]:
    return [claim(*span, tensors[name]) for name, span in job.data.spans.items()]


def load(client: Any, job: Job, clock: Clock) -> list[Claim]:
    import warmfs.checkpoint

    if job.warm_up:
        warmfs.checkpoint.load(client.url(WARM_UP), storage_options=client.options)
    with clock():
        tensors = warmfs.checkpoint.load(client.url(job.data.name), storage_options=client.options)
    return tensor_claims(job, tensors)


def peek(client: Any, job: Job, clock: Clock) -> list[Claim]:
    import warmfs.checkpoint

    with clock("list"):
        model = warmfs.checkpoint.open(client.url(job.data.name), storage_options=client.options)
        shapes = model.get_variable_to_shape_map()
    if shapes.keys() != job.data.spans.keys():
        raise ValueError("the listing has the wrong names")
    with model, clock("one tensor"):
        tensor = model[_SMALL_TENSOR].read()
    return [claim(*job.data.spans[_SMALL_TENSOR], tensor)]


def safetensors_from_handle(client: Any, job: Job, clock: Clock) -> list[Claim]:
    import safetensors.numpy

    with clock():
        tensors = safetensors.numpy.load(client.read(job.data.name))
    return tensor_claims(job, tensors)


def tensor_views(file: memoryview) -> dict[str, memoryview]:
    """The tensors of a safetensors file, without a copy."""
    start = 8 + int.from_bytes(file[:8], "little")
    header = json.loads(bytes(file[8:start]))
    return {name: file[start:][slice(*entry["data_offsets"])] for name, entry in header.items()}


def safetensors_in_place(client: Any, job: Job, clock: Clock) -> list[Claim]:
    """The least that a native peer can do: fetch the file into one buffer, and point into it."""
    with clock():
        tensors = tensor_views(client.cat(job.data.name))
    return tensor_claims(job, tensors)


def model_streamer(client: Any, job: Job, clock: Clock) -> list[Claim]:
    with closing(client):
        with clock():
            tensors = client.read(job.data.name)
        return tensor_claims(job, {name: tensor.numpy() for name, tensor in tensors.items()})


def safetensors_download(client: Any, job: Job, clock: Clock) -> list[Claim]:
    import safetensors.numpy

    with clock():
        client.download(job.data.name, f"{job.scratch}/model")
        tensors = safetensors.numpy.load_file(f"{job.scratch}/model")
    return tensor_claims(job, tensors)


def tensorflow_download(client: Any, job: Job, clock: Clock) -> list[Claim]:
    """TensorFlow's reader cannot read through a Python filesystem, so it gets a local copy."""
    assert job.tensorflow
    prefix = f"{job.scratch}/model"
    command = tensorflow_side.command(job.tensorflow, "read", prefix)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as reader:
        assert reader.stdin and reader.stdout
        commands, answers = reader.stdin, reader.stdout

        def step() -> Any:
            commands.write(b"\n")
            commands.flush()
            return pickle.load(answers)

        pickle.load(answers)  # It has imported TensorFlow.
        with clock():
            for suffix in (".index", ".data-00000-of-00001"):
                client.download(job.data.name + suffix, prefix + suffix)
            clock.add(step())
        return tensor_claims(job, step())


def torch_load(client: Any, job: Job, clock: Clock) -> list[Claim]:
    import torch

    with clock(), client.open(job.data.name) as file:
        tensors = torch.load(file, weights_only=True)
    return tensor_claims(job, {name: tensor.numpy() for name, tensor in tensors.items()})
