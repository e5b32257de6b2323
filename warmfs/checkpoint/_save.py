"""`save` and `save_async`. Saves to one place take effect in the order in which they were made."""

import logging
import os
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any

from warmfs._core.write.file import WriteFile
from warmfs._util.fork import reset_after_fork
from warmfs._util.latch import Latch
from warmfs._util.reentry import calls
from warmfs.checkpoint import _encoding, _torch
from warmfs.checkpoint._arguments import Options, Url, parse_limit
from warmfs.checkpoint._encoding import Item
from warmfs.checkpoint._errors import brief
from warmfs.checkpoint._layout import MAX_SHARDS
from warmfs.checkpoint._publish import FileNames, Folder, publish_shards, publish_single
from warmfs.errors import FileChangedError

_log = logging.getLogger("warmfs.write")

_SUFFIX = ".safetensors"
_OTHER_SUFFIXES = (".pt", ".pth", ".bin", ".json", ".index", ".npz")


def save(
    tensors: Mapping[str, Any],
    url: Url,
    *,
    max_shard_size: int | str = "5GB",
    metadata: Mapping[str, str] | None = None,
    storage_options: Options = None,
) -> None:
    """Write a mapping from names to arrays or torch tensors as safetensors, without copying them.

    `url` is a folder, which gets `model.safetensors`, or a name that ends in `.safetensors`. Past
    `max_shard_size` there are shards and an index in that file's place. `metadata` goes into each
    file's header. Readers find either the whole of the old checkpoint or the whole of this one,
    also after a failure or a kill.

    Raises `TypeError` or `ValueError` before it writes anything, and `FileChangedError` if another
    process has saved shards there meanwhile.
    """
    job = _Save(_encoding.items_of(tensors), url, max_shard_size, metadata, storage_options)
    for earlier in _background.of(job.key):
        # A signal handler must not wait: the call that it interrupted may be holding up that save.
        if calls.depth:
            earlier.superseded = True
        else:
            earlier.ended.wait()
    job.run()


def save_async(
    tensors: Mapping[str, Any],
    url: Url,
    *,
    max_shard_size: int | str = "5GB",
    metadata: Mapping[str, str] | None = None,
    storage_options: Options = None,
) -> Future[None]:
    """Copy the tensors into memory, and `save` that copy on another thread.

    The tensors may be changed as soon as this returns. The future gives the save's error, which is
    also logged. Saves to one place take effect in the order of the calls, and the program waits for
    them before it exits.
    """
    job = _Save(_encoding.items_of(tensors), url, max_shard_size, metadata, storage_options)
    job.take_snapshot()
    return _background.start(job)


class _Save:
    """One save, with its arguments checked."""

    def __init__(
        self,
        items: list[Item],
        url: Url,
        max_shard_size: int | str,
        metadata: Mapping[str, str] | None,
        storage_options: Options,
    ) -> None:
        self.url = os.fspath(url)
        self._folder, self._names = _place(self.url, storage_options)
        self._metadata = _checked(metadata or {})
        if any(_torch.is_tensor(item.value) for item in items):
            self._metadata.setdefault("format", "pt")  # Before version 5, transformers demands it.
        self._shards = _encoding.into_shards(items, parse_limit("max_shard_size", max_shard_size))
        if len(self._shards) > MAX_SHARDS:
            raise ValueError(f"max_shard_size gives more than the limit of {MAX_SHARDS:,} shards")
        self._headers = [_encoding.header(shard, self._metadata) for shard in self._shards]
        self._total = sum(item.nbytes for item in items)
        self.key = self._folder.key, self._names
        self.superseded = False
        self.ended = Latch()

    def take_snapshot(self) -> None:
        self._shards = list(map(_encoding.snapshot, self._shards))

    def run(self) -> None:
        fills = [partial(self._write, number) for number in range(len(self._shards))]
        try:
            if len(fills) == 1:
                publish_single(self._folder, self._names, fills[0])
            else:
                names = [[item.name for item in shard] for shard in self._shards]
                shards = list(zip(names, fills, strict=True))
                publish_shards(self._folder, self._names, shards, {"total_size": self._total})
        finally:
            # A future's error keeps this object alive, so let go of the snapshot.
            self._shards = []

    def _write(self, number: int, file: WriteFile) -> None:
        file.write(self._headers[number])
        for item in self._shards[number]:
            for chunk in _encoding.chunks(item):
                file.write(chunk)
                if self.superseded:
                    raise FileChangedError(f"a later save to {self.url!r} has taken its place")


class _Background:
    """The saves of `save_async` that have not ended."""

    def __init__(self) -> None:
        self._after_fork()
        reset_after_fork(self)

    def _after_fork(self) -> None:
        self._jobs: list[_Save] = []

    def of(self, key: object) -> list[_Save]:
        return [job for job in list(self._jobs) if job.key == key]

    def start(self, job: _Save) -> Future[None]:
        future: Future[None] = Future()
        future.set_running_or_notify_cancel()
        arguments = (job, self.of(job.key), future)
        thread = threading.Thread(None, self._run, "warmfs-save", arguments, daemon=False)
        try:
            self._jobs.append(job)
            thread.start()
        except BaseException:
            job.superseded = True
            job.ended.set()
            raise
        return future

    def _run(self, job: _Save, earlier: list[_Save], future: Future[None]) -> None:
        try:
            try:
                while earlier:
                    earlier.pop().ended.wait()
                job.run()
            finally:
                job.ended.set()
                self._jobs.remove(job)
        except BaseException as error:
            # Nobody may ever look at the future.
            _log.error("the save to %r failed: %r", job.url, error)
            future.set_exception(error)
        else:
            future.set_result(None)


_background = _Background()


def _place(url: str, storage_options: Options) -> tuple[Folder, FileNames]:
    if url.endswith(_OTHER_SUFFIXES):
        raise ValueError(
            f"{url!r} would mislead: name a folder, or a file that ends in {_SUFFIX!r}. "
            "For a folder of that name, add a '/'"
        )
    folder = Folder(url, storage_options)
    stem = folder.step_up().removesuffix(_SUFFIX) if url.endswith(_SUFFIX) else "model"
    return folder, FileNames(stem)


def _checked(metadata: Mapping[str, str]) -> dict[str, str]:
    for pair in metadata.items():
        if not all(isinstance(text, str) for text in pair):
            raise TypeError(f"safetensors metadata maps strings to strings, unlike {brief(pair)}")
    return dict(metadata)
