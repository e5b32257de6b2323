"""Chooses the file in a folder that holds the weights. Two candidates are an error. No I/O."""

import re
from collections.abc import Collection
from fnmatch import fnmatchcase

from warmfs.checkpoint._errors import bad, brief

STATE_FILE = "checkpoint"
SAVED_MODEL_INDEX = "variables/variables.index"

# For transformers and accelerate, PEFT, and diffusers, in the order in which each looks.
_USUAL_NAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "adapter_model.safetensors",
    "adapter_model.bin",
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model.safetensors.index.json",
    "diffusion_pytorch_model.bin",
    "diffusion_pytorch_model.bin.index.json",
)
# The first kind that the folder has decides. `.bin` comes last, since data files share it.
_KINDS = (
    ("*.safetensors.index.json", "*.safetensors.index.*.json", "*.safetensors.*.index.json"),
    ("*.safetensors",),
    ("*.bin.index.json", "*.bin.index.*.json", "*.bin.*.index.json"),
    ("*.index",),
    ("*.pt",),
    ("*.pth",),
    ("*.ckpt",),
    ("*.bin",),
)
# What transformers' Trainer and accelerate save beside the weights.
_TRAINING_STATE = re.compile(
    r"(optimizer|scheduler|scaler|sampler|rng_state|training_args|dl_state_dict)"
    r"(_\d+)*\.(pt|pth|bin)"
)
_ONE_OF_SEVERAL = re.compile(r"-\d+-of-0*([2-9]|[1-9]\d+)\.")


def usual_names(variant: str | None) -> list[str]:
    """The names that need no listing, likeliest first."""
    if variant is None:
        return [STATE_FILE, *_USUAL_NAMES]
    return [f".{variant}.".join(name.rsplit(".", 1)) for name in _USUAL_NAMES]


def choose(
    names: Collection[str], folders: Collection[str], folder: str, variant: str | None
) -> str:
    """The file to open in a folder that holds these files and folders."""
    for name in usual_names(variant):
        if name in names:
            return name
    is_saved_model = any(name.startswith("saved_model.pb") for name in names)
    if is_saved_model and "variables" in folders and variant is None:
        return SAVED_MODEL_INDEX
    if "model_index.json" in names and folders and not _candidates(names):
        raise bad(folder, f"it is a diffusers pipeline; name one of {brief(sorted(folders))}")
    weights = sorted(names) if len(names) + len(folders) == 1 else _candidates(names)
    for patterns in _KINDS:
        matches = [name for name in weights if _is_one_of(name, patterns)]
        if variant is not None:
            matches = [name for name in matches if re.search(rf"\.{re.escape(variant)}[.-]", name)]
        if any(map(_ONE_OF_SEVERAL.search, matches)):
            raise bad(folder, f"it holds shards such as {brief(matches[0])}, but not their index")
        if len(matches) > 1:
            raise bad(folder, f"it holds several checkpoints; name one of {brief(matches)}")
        if matches:
            return matches[0]
    if variant is not None and (whole := [n for n in weights if not _ONE_OF_SEVERAL.search(n)]):
        raise bad(folder, f"it has no variant {brief(variant)}, only {brief(whole)}")
    if ".metadata" in names:
        raise bad(folder, "it is a distributed checkpoint: use torch.distributed.checkpoint.load")
    raise bad(folder, f"unknown format: no checkpoint among {brief(sorted([*names, *folders]))}")


def _candidates(names: Collection[str]) -> list[str]:
    return sorted(
        name
        for name in names
        if any(_is_one_of(name, patterns) for patterns in _KINDS)
        and not _TRAINING_STATE.fullmatch(name)
    )


def _is_one_of(name: str, patterns: Collection[str]) -> bool:
    return not name.startswith(".") and any(fnmatchcase(name, pattern) for pattern in patterns)
