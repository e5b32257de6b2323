"""`save_pretrained`: transformers writes a temporary folder, and that is published."""

import json
import os
import posixpath
import re
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from warmfs._core.write.file import WriteFile
from warmfs.checkpoint._publish import FileNames, Folder, publish_shards, publish_single
from warmfs.checkpoint._threads import in_parallel
from warmfs.transformers._load import from_pretrained, options_for

_INDEX = re.compile(r"(.+)\.safetensors\.index(\..+)?\.json")
_SINGLE = re.compile(r"([^.]+)(\..+)?\.safetensors")
_CHUNK_BYTES = 8 << 20


def save_pretrained(
    model_or_tokenizer: Any,
    url: str | os.PathLike[str],
    *,
    storage_options: Mapping[str, Any] | None = None,
    **kwargs: Any,
) -> None:
    """As `model_or_tokenizer.save_pretrained(url, **kwargs)`, for any URL.

    The weights are replaced whole or not at all, as by `warmfs.checkpoint.save`. The other files
    follow them, one by one. All pass through a temporary folder, which needs room for the model,
    since only transformers knows how each model's tensors are named, tied and packed in its files.
    """
    url = os.fspath(url)
    Folder(url, storage_options)  # A bad URL fails before the slow part.
    if _is_resized_adapter(model_or_tokenizer, url, storage_options):
        kwargs.setdefault("save_embedding_layers", True)
    with tempfile.TemporaryDirectory(prefix="warmfs-") as temporary:
        # With `push_to_hub`, transformers names the repository after the folder.
        top = Path(temporary, posixpath.basename(url.rstrip("/")).strip(".") or "model")
        model_or_tokenizer.save_pretrained(str(top), **kwargs)
        for local, _, names in os.walk(top):
            below = Path(local).relative_to(top).parts
            _publish(Path(local), set(names), Folder(posixpath.join(url, *below), storage_options))


def _is_resized_adapter(model: Any, url: str, options: Mapping[str, Any] | None) -> bool:
    """Whether an adapter's embeddings differ in size from its base model's.

    PEFT saves them in that case, but cannot check a base model that is in a bucket.
    """
    base = model.config.name_or_path if hasattr(model, "get_base_model") else ""
    if "://" not in base:
        return False
    try:
        stored = from_pretrained(
            type(model.config), base, storage_options=options_for(base, url, options)
        )
    except OSError:
        return True  # Saving them loses nothing.
    sizes = {getattr(each.get_text_config(), "vocab_size", 0) for each in (stored, model.config)}
    return len(sizes) > 1


def _publish(local: Path, names: set[str], folder: Folder) -> None:
    def copy(name: str, file: WriteFile) -> None:
        with open(local / name, "rb") as source:
            shutil.copyfileobj(source, file, _CHUNK_BYTES)

    for match in filter(None, map(_INDEX.fullmatch, sorted(names))):
        index, tensors = json.loads((local / match[0]).read_bytes()), defaultdict(list)
        for tensor, shard in index["weight_map"].items():
            tensors[shard].append(tensor)
        shards = [(tensors[shard], partial(copy, shard)) for shard in sorted(tensors)]
        publish_shards(folder, FileNames(*match.groups("")), shards, index["metadata"])
        names -= {match[0], *tensors}
    for match in filter(None, map(_SINGLE.fullmatch, sorted(names))):
        publish_single(folder, FileNames(*match.groups("")), partial(copy, match[0]))
        names.remove(match[0])
    for _ in in_parallel(lambda name: folder.write(name, partial(copy, name)), sorted(names)):
        pass
