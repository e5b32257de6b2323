"""The objects of the rows that load whole models. Builders are as in `datasets`."""

import multiprocessing
import tempfile
from pathlib import Path
from typing import Any

from benchmarks import datasets
from benchmarks.datasets import Uploader, packed, scaled
from benchmarks.job import Data
from benchmarks.source import KIB, cut
from benchmarks.workloads import models


def gibibyte_in_many_tensors(uploader: Uploader, scale: float) -> Data:
    return datasets.safetensors_model(uploader, scale * 2, finer=10)


def model_to_save(uploader: Uploader, scale: float) -> Data:
    return datasets.model_layout("saved", scale * 2)


def gpt2(uploader: Uploader, scale: float) -> Data:
    """The names and shapes of the published gpt2, whose file also holds masks that nobody uses."""
    import numpy
    import safetensors.numpy
    import torch
    import transformers

    config = transformers.GPT2Config(n_layer=scaled(12, scale), vocab_size=scaled(50257, scale))
    with torch.device("meta"):
        shapes = {name: t.shape for name, t in transformers.GPT2Model(config).state_dict().items()}
    data = packed({name: 4 * shape.numel() for name, shape in shapes.items()}, "gpt2")
    arrays: dict[str, Any] = {
        name: numpy.frombuffer(cut(*data.spans[name]), "float32").reshape(shape)
        for name, shape in shapes.items()
    }
    mask = numpy.ones((1, 1, 1024, 1024), "float32")
    arrays |= {f"h.{layer}.attn.bias": mask for layer in range(config.n_layer)}
    stored = safetensors.numpy.save(arrays, {"format": "pt"})
    data.overhead = len(stored) - data.size
    uploader.put("gpt2/model.safetensors", stored)
    uploader.put("gpt2/config.json", config.to_json_string().encode())
    tiny = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=8)
    with tempfile.TemporaryDirectory() as folder:
        transformers.GPT2LMHeadModel(tiny).save_pretrained(folder)
        _put_folder(uploader, folder, models.TINY_MODEL)
    return data


def distributed_checkpoint(uploader: Uploader, scale: float) -> Data:
    """2,000 tensors of 256 KiB, which two ranks have saved by rows with torch's own writer."""
    sizes = {f"layers.{number}.weight": 256 * KIB for number in range(scaled(2000, scale))}
    data, spawn = packed(sizes, "step-1"), multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder:
        ranks = [spawn.Process(target=_save_rank, args=(data, folder)) for _ in range(2)]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()
        if any(rank.exitcode for rank in ranks):
            raise RuntimeError("torch could not save the distributed checkpoint")
        _put_folder(uploader, f"{folder}/saved", data.name)
    return data


def _save_rank(data: Data, folder: str) -> None:
    import torch.distributed.checkpoint as dcp

    with models.process_group(folder, 2):
        dcp.save(models.sharded_state(data, cut), checkpoint_id=f"{folder}/saved")


def _put_folder(uploader: Uploader, folder: str, name: str) -> None:
    for file in Path(folder).iterdir():
        uploader.put(f"{name}/{file.name}", file.read_bytes())
