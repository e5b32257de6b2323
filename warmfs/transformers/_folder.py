"""A local copy of a model's small files, which transformers can only read from a disk."""

import os
import posixpath
import re
import shutil
import tempfile
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from warmfs.checkpoint._threads import in_parallel
from warmfs.front._entry import resolve

_FOR_MODELS = re.compile(r"(?!tokenizer).*config.*\.json|.*\.py|adapter_model\.(safetensors|bin)")
_FOR_CONFIGS = re.compile(r"(?!tokenizer).*config.*\.json|.*\.py")
# Weights, training state and data. Tokenizers and processors give their own files any name.
_NOT_FOR_OTHERS = re.compile(
    r".*\.(safetensors|bin|pt|pth|ckpt|pkl|h5|msgpack|ot|onnx|onnx_data|gguf|tflite|distcp|"
    r"parquet|arrow|jsonl|tar|zip|png|jpg|gif|mp4|pdf)|events\.out\..*|\..*"
)
_SUBFOLDERS = re.compile(
    r"additional_chat_templates|custom_generate|.*(tokenizer|processor)(_\d+)?"
)

_until_exit: list["SmallFiles"] = []


class SmallFiles:
    """Lists a model's folder, and copies files from it to `path`."""

    def __init__(self, url: str, storage_options: Mapping[str, Any] | None) -> None:
        self._fs, self._source = resolve(url, storage_options)
        self.names, self._folders = self._children("")
        temporary = tempfile.mkdtemp(prefix="warmfs-")
        self.remove = weakref.finalize(self, _remove, temporary, os.getpid())
        # transformers takes hints from the name, and files remote code under it.
        self.path = os.path.join(temporary, posixpath.basename(self._source) or "model")
        os.mkdir(self.path)

    def fetch_for_model(self) -> None:
        self._fetch(_FOR_MODELS.fullmatch)

    def fetch_for_config(self, named: str) -> None:
        self._fetch(lambda name: name == named or _FOR_CONFIGS.fullmatch(name))

    def fetch_for_others(self) -> None:
        self._fetch(lambda name: not _NOT_FOR_OTHERS.fullmatch(name))

    def keep_until_exit(self) -> None:
        """A tokenizer reads its files again when it is saved, and so does a pickle of it."""
        _until_exit.append(self)

    def _children(self, below: str) -> tuple[list[str], list[str]]:
        """The names of the files, and of the folders."""
        path = posixpath.join(self._source, below)
        found: dict[bool, list[str]] = {False: [], True: []}
        for info in self._fs.ls(posixpath.join(path, ""), detail=True, refresh=True):
            name = posixpath.basename(info["name"])
            if name not in ("", ".", "..") and "\0" not in name:
                found[info["type"] == "directory"].append(name)
        return found[False], found[True]

    def _fetch(self, is_wanted: Callable[[str], object]) -> None:
        names = list(filter(is_wanted, self.names))
        for folder in filter(_SUBFOLDERS.fullmatch, self._folders):
            names += [f"{folder}/{name}" for name in filter(is_wanted, self._children(folder)[0])]
            os.mkdir(os.path.join(self.path, folder))

        def fetch(name: str) -> None:
            source = self._fs.open(posixpath.join(self._source, name), "rb")
            with source, Path(self.path, name).open("wb") as target:
                shutil.copyfileobj(source, target, 8 << 20)

        for _ in in_parallel(fetch, names):
            pass


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # A forked child shares the folder with its parent.
        shutil.rmtree(folder, ignore_errors=True)
