"""Saves in the format of torch.distributed.checkpoint: a file for each rank, and `.metadata`."""

import dataclasses
import os
import pickle
import uuid
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

# The format is a pickle that names this class, so every release of torch has to keep it.
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.metadata import StorageMeta
from torch.distributed.checkpoint.storage import WriteResult

from warmfs._core.write.file import WriteFile
from warmfs.checkpoint._publish import TOKEN, Folder, new_token
from warmfs.torch._dcp_format import can_serve, done, metadata_name

_FORMAT_VERSION = "1.0.0"


class StorageWriter(dcp.StorageWriter):
    """The `storage_writer` of `torch.distributed.checkpoint.save` and `async_save`, for any URL.

    Readers find either the whole of the old checkpoint or the whole of the new one, also after a
    failure or a kill. The old one's files are deleted afterwards.
    """

    __module__ = "warmfs.torch"

    def __init__(
        self, url: str | os.PathLike[str], *, storage_options: Mapping[str, Any] | None = None
    ) -> None:
        self._options = storage_options
        self._own_rank: int | None = None
        """Set if each rank writes its own metadata."""
        self._replaced: tuple[str | None, list[str]] = None, []
        """The version of the metadata, and the data files, from before this save."""
        self.reset(os.fspath(url) or ".")

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        """Prepare for another save, to `checkpoint_id` if that is given. torch calls this."""
        if checkpoint_id:
            self.checkpoint_id = os.fspath(checkpoint_id)
            self._folder = Folder(checkpoint_id, self._options)
        self._save_id = str(uuid.uuid4())

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        """Whether a plugin serves this URL's scheme."""
        return can_serve(checkpoint_id)

    def storage_meta(self) -> Any:
        """The URL and a unique id of this save, for its metadata. torch calls this."""
        return StorageMeta(checkpoint_id=self.checkpoint_id, save_id=self._save_id)

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        """Note whether this rank writes metadata of its own. torch calls this."""
        self._own_rank = None if kwargs.get("use_collectives", True) else kwargs.get("rank")

    def prepare_local_plan(self, plan: Any) -> Any:
        """Return the plan unchanged. torch calls this."""
        return plan

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        """Note which checkpoint this save replaces.

        torch calls this on the rank that will write the metadata, before any rank writes data.
        """
        version, files = self._folder.version(metadata_name(self._own_rank)), []
        if self._own_rank is None:
            pattern = rf"\d+(_(\d+|{TOKEN})\.distcp|\.metadata)"
        elif self._folder.version(metadata_name(None)):
            raise FileExistsError(
                f"{self.checkpoint_id!r} holds a checkpoint that was saved with collectives, and "
                "readers would prefer it to this one: save somewhere else"
            )
        else:
            pattern = rf"{self._own_rank}_(\d+|{TOKEN})\.distcp"
        with suppress(PermissionError):  # Without the right to list, old files stay.
            files = self._folder.matching("__", pattern)
        self._replaced = version, files
        ranks = enumerate(plans, self._own_rank or 0)
        return [dataclasses.replace(plan, storage_data=rank) for rank, plan in ranks]

    def write_data(self, plan: Any, planner: Any) -> Any:
        """Write this rank's tensors to a file with a new name. torch calls this."""
        # The name is made here, since a planner may cache a plan and use it for several saves.
        name, results = f"__{plan.storage_data}_{new_token()}.distcp", []

        def fill(file: WriteFile) -> None:
            for item in plan.items:
                start = file.tell()
                _write_item(planner.resolve_data(item), file)
                size = file.tell() - start
                results.append(WriteResult(item.index, size, _StorageInfo(name, start, size)))

        if plan.items:
            self._folder.write(name, fill)
        return done(results)

    def finish(self, metadata: Any, results: list[list[Any]]) -> None:
        """Publish the save by writing its metadata, and delete the old files. torch calls this."""
        metadata.version = _FORMAT_VERSION
        metadata.storage_data = {r.index: r.storage_data for rank in results for r in rank}
        metadata.storage_meta = self.storage_meta()
        version, files = self._replaced
        self._folder.replace(metadata_name(self._own_rank), version, pickle.dumps(metadata))
        self._folder.delete_unused(files)


def _write_item(data: Any, file: WriteFile) -> None:
    if not torch.is_tensor(data):
        file.write(data.getbuffer())
        return
    tensor = data.detach().cpu()
    if tensor.layout == torch.strided and tensor.untyped_storage().nbytes() != tensor.nbytes:
        tensor = tensor.clone()  # torch.save would write all of the storage that it views.
    torch.save(tensor, file)
