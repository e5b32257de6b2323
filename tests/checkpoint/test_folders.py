"""Which file of a folder is loaded. tests/heavy has the folders that the real libraries save."""

import json

import numpy as np
import pytest
from safetensors.numpy import save

from warmfs import checkpoint
from warmfs.checkpoint import CheckpointError

TRAINER = "optimizer.pt scheduler.pt scaler.pt rng_state_0.pth training_args.bin config.json"


def holding(store, names):
    """Each file has one tensor, of the file's own name. The content tells the format."""
    return store.put({name: save({name: np.ones(1)}) for name in names.split()})


@pytest.mark.parametrize(
    ("weights", "others", "variant"),
    [
        ("adapter_model.bin", TRAINER, None),
        ("diffusion_pytorch_model.bin", TRAINER, None),
        ("anything.bin", TRAINER, None),
        ("epoch=1-step=8.ckpt", "hparams.yaml", None),
        ("best.pt", "train.bin optimizer.pt", None),
        ("optimizer.pt", "", None),
        ("model.fp16.safetensors", TRAINER, None),
        ("model.safetensors", "model.fp16.safetensors", None),
        ("model.fp16.safetensors", "model.safetensors model.fp1.safetensors", "fp16"),
        ("pytorch_model.non_ema.bin", "model.safetensors checkpoint", "non_ema"),
        ("own.fp16.pt", "own.pt own.bf16.pt", "fp16"),
    ],
)
def test_the_weights_are_found(store, weights, others, variant):
    assert list(checkpoint.load(holding(store, f"{weights} {others}"), variant=variant)) == [
        weights
    ]


@pytest.mark.parametrize(
    ("names", "variant", "message"),
    [
        (f"a.ckpt last.ckpt {TRAINER}", None, r"name one of \['a.ckpt', 'last.ckpt'\]$"),
        (TRAINER, None, "no checkpoint among"),
        ("scheduler.pt pytorch_model_fsdp_0/.metadata", None, "no checkpoint among"),
        ("model_index.json unet/a vae/a", None, r"pipeline; name one of \['unet', 'vae'\]"),
        (
            f"model.safetensors {TRAINER}",
            "fp16",
            r"no variant 'fp16', only \['model.safetensors'\]",
        ),
        ("model.fp16.safetensors", "fp1.", "no variant"),
        ("model.safetensors model.fp16-00001-of-00002.safetensors", "fp16", "not their index"),
    ],
)
def test_an_error_lists_the_candidates(store, names, variant, message):
    with pytest.raises(CheckpointError, match=message):
        checkpoint.open(holding(store, names), variant=variant)


def test_a_variant_of_a_file_is_refused(store):
    with pytest.raises(FileNotFoundError, match="no such folder, which `variant` needs"):
        checkpoint.load(f"{holding(store, 'model.safetensors')}/model.safetensors", variant="fp16")


def test_tensors_that_the_index_omits(store):
    index = json.dumps({"weight_map": {"a": "1", "b": "2"}}).encode()
    one, two = {"a": np.array(1), "extra": np.array(3)}, {"b": np.array(2)}
    url = store.put({"model.safetensors.index.json": index, "1": save(one), "2": save(two)})
    assert checkpoint.load(url) == {"a": 1, "b": 2, "extra": 3}
    store.put({"2": save(two | {"extra": np.array(4)})})
    with pytest.raises(CheckpointError, match="'extra': it is in another shard too"):
        checkpoint.load(url)
