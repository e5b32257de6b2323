"""Replaces a checkpoint of several files in one step.

The data files of each save have new names, so they disturb no reader. The index that names them is
written last, and only if the index is still the one that the save began from. Once that write has
succeeded, every other save that was under way is bound to fail. So all older data files can be
deleted, those of killed saves included.
"""

import json
import logging
import os
import posixpath
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from warmfs._core.storage import CREATE, OVERWRITE, WriteOptions, writable_path
from warmfs._core.tree.changes import make_directories
from warmfs._core.tree.delete import Deletion
from warmfs._core.write.file import WriteFile
from warmfs.checkpoint._threads import in_background
from warmfs.errors import FileChangedError
from warmfs.front._entry import resolve, storage_of
from warmfs.plugins import Capability, FileStat

_log = logging.getLogger("warmfs.write")

Fill = Callable[[WriteFile], object]
"""Writes a file's content."""

TOKEN = "[0-9a-f]{12}"
"""Matches a `new_token`."""


def new_token() -> str:
    return os.urandom(6).hex()


class Folder:
    """Where a checkpoint is saved. Files are named relative to it."""

    def __init__(
        self, url: str | os.PathLike[str], storage_options: Mapping[str, Any] | None
    ) -> None:
        # A filesystem can be pickled, and a `Storage` cannot.
        self._fs, self.path = resolve(url, storage_options)

    @property
    def key(self) -> str:
        """Equal for all spellings of its URL."""
        return storage_of(self._fs).store.file_key(self.path)

    def step_up(self) -> str:
        """For a URL that names a file: become its folder, and return the file's name."""
        self.path, name = posixpath.split(given := self.path)
        if not self.path and storage_of(self._fs).has_buckets:
            raise ValueError(f"{given!r} names a bucket, and no file in it")
        return name

    def write(self, name: str, fill: Fill, options: WriteOptions = OVERWRITE) -> None:
        storage = storage_of(self._fs)
        path = writable_path(storage.locate(self._path(name)))
        request = storage.write_request(path, options)
        if storage.names.real_directories:
            make_directories(storage.names, posixpath.dirname(path), exist_ok=True)
        with storage.open_writer(request, autocommit=True) as file:
            fill(file)

    def replace(self, name: str, version: str | None, data: bytes) -> None:
        """Write a file if it still has that version, or for None if it is still missing."""
        options = CREATE if version is None else WriteOptions(if_version=version)
        try:
            if Capability.CONDITIONAL_WRITE not in storage_of(self._fs).store.capabilities:
                options = OVERWRITE
                if self.version(name) != version:
                    raise FileExistsError(name)
            self.write(name, lambda file: file.write(data), options)
        except (FileChangedError, FileExistsError) as error:
            if self.version(name) and self._fs.cat_file(self._path(name)) == data:
                return  # The reply to the write was lost, and its retry was refused.
            problem = f"another save to {self.path!r} finished first, so this one was dropped"
            raise FileChangedError(problem) from error

    def version(self, name: str) -> str | None:
        """The store's answer now. None if there is no such file."""
        storage = storage_of(self._fs)
        storage.store.forget(self._path(name))
        stat = storage.names.find_file(self._path(name))
        return stat.version if stat else None

    def matching(self, prefix: str, pattern: str) -> list[str]:
        """The names that are `prefix` followed by a match of `pattern`."""
        try:
            found = storage_of(self._fs).names.children(self.path, prefix)
        except FileNotFoundError:
            return []
        names = (posixpath.basename(stat.path) for stat in found if not stat.is_dir)
        return [name for name in names if re.fullmatch(re.escape(prefix) + pattern, name)]

    def delete(self, names: Iterable[str]) -> None:
        deletion = Deletion(storage_of(self._fs), recursive=False)
        deletion.add_entries(FileStat(self._path(name)) for name in names)
        deletion.run()

    def delete_unused(self, names: Sequence[str]) -> None:
        """Delete files that no checkpoint uses. A save does not fail for leaving them."""
        try:
            self.delete(names)
        except OSError as error:
            _log.warning("unused files are left in %r: %s", self.path, error)

    def _path(self, name: str) -> str:
        return posixpath.join(self.path, name)


class FileNames(NamedTuple):
    """The names of one safetensors checkpoint, as transformers spells them."""

    stem: str
    variant: str = ""
    """With its leading dot."""

    @property
    def single_file(self) -> str:
        return f"{self.stem}{self.variant}.safetensors"

    @property
    def index_file(self) -> str:
        return f"{self.stem}.safetensors.index{self.variant}.json"

    def new_shards(self, count: int) -> list[str]:
        start = f"{self.stem}{self.variant}-{new_token()}"
        return [f"{start}-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1)]

    def shards_in(self, folder: Folder) -> list[str]:
        pattern = rf"({TOKEN}-)?\d+-of-\d+\.safetensors"
        return folder.matching(f"{self.stem}{self.variant}-", pattern)


def publish_single(folder: Folder, names: FileNames, fill: Fill) -> None:
    """Save one file. Readers prefer it to an index, so writing it replaces the checkpoint."""

    def find_old_shards() -> tuple[str | None, list[str]]:
        with suppress(PermissionError):  # A save must work with permission to write alone.
            # An index beside a single file belongs to a save that is about to delete that file.
            index = folder.version(names.index_file)
            if index and not folder.version(names.single_file):
                return index, names.shards_in(folder)
        return None, []

    def fill_and_wait(file: WriteFile) -> None:
        fill(file)
        # The search must end before this file is committed, since an index that appears after that
        # belongs to a later save.
        earlier.result()

    earlier = in_background(find_old_shards)
    folder.write(names.single_file, fill_and_wait)
    index, shards = earlier.result()
    try:
        if index and folder.version(names.index_file) == index:
            folder.delete([names.index_file])
            folder.delete_unused(shards)
    except OSError as error:
        _log.warning("the shards of an earlier save are left in %r: %s", folder.path, error)


def publish_shards(
    folder: Folder,
    names: FileNames,
    shards: Sequence[tuple[Iterable[str], Fill]],
    metadata: Mapping[str, Any],
) -> None:
    """Each shard is the names of its tensors, and what writes it. `metadata` is the index's."""
    index, single = folder.version(names.index_file), folder.version(names.single_file)
    old, new = names.shards_in(folder), names.new_shards(len(shards))
    weight_map = {
        tensor: name for name, (tensors, _) in zip(new, shards, strict=True) for tensor in tensors
    }
    text = json.dumps({"metadata": metadata, "weight_map": weight_map}, indent=2) + "\n"
    try:
        for name, (_, fill) in zip(new, shards, strict=True):
            folder.write(name, fill)
    except BaseException:
        folder.delete_unused(new)
        raise
    try:
        folder.replace(names.index_file, index, text.encode())
    except FileChangedError:  # After any other error the index may be there, and need them.
        folder.delete_unused(new)
        raise
    # An earlier single file hides the index, so this save takes effect when that file is deleted.
    if single and folder.version(names.single_file) == single:
        folder.delete([names.single_file])
    folder.delete_unused(old)
