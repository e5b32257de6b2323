"""Loads a torch.distributed.checkpoint, with all of a rank's ranges in one plan."""

import dataclasses
import io
import os
import pickle
import posixpath
import uuid
from collections import defaultdict
from collections.abc import Mapping
from contextlib import closing
from typing import Any, NamedTuple

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import StorageMeta
from torch.distributed.checkpoint.planner import LoadItemType

from warmfs.checkpoint import _devices, _torch
from warmfs.checkpoint._errors import bad, brief
from warmfs.checkpoint._fetch import Want
from warmfs.checkpoint._files import Files
from warmfs.checkpoint._layout import Entry, Layout, Part, check_within
from warmfs.checkpoint._ranges import select
from warmfs.checkpoint._stream import pacing_of_load, stream
from warmfs.checkpoint._threads import in_parallel
from warmfs.errors import changed
from warmfs.torch._dcp_format import can_serve, done, metadata_name
from warmfs.torch._dcp_records import Decoder, locate_tensor

# The metadata lists every shard of every tensor, at about 200 bytes each.
_MAX_METADATA_BYTES = 8 << 30
# Looking inside a record takes two more requests, which pays if it spares this many bytes.
_MIN_SKIPPED_BYTES = 1 << 20


class _Record(NamedTuple):
    file: str
    offset: int
    size: int


class StorageReader(dcp.StorageReader):
    """The `storage_reader` of `torch.distributed.checkpoint.load`, for any URL.

    The checkpoint may have been saved by any number of ranks, with any sharding. As in torch, its
    metadata is a pickle, which can run code: load only what you trust.
    """

    __module__ = "warmfs.torch"

    def __init__(
        self, url: str | os.PathLike[str], *, storage_options: Mapping[str, Any] | None = None
    ) -> None:
        self._options = storage_options
        self.reset(os.fspath(url) or ".")

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        """Prepare for another load, from `checkpoint_id` if that is given. torch calls this."""
        if checkpoint_id:
            self.checkpoint_id = os.fspath(checkpoint_id)
        self._files = Files(self.checkpoint_id, self._options)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        """Whether a plugin serves this URL's scheme."""
        return can_serve(checkpoint_id)

    def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
        """The checkpoint's `Metadata`, which lists its tensors, as it is in the store now."""
        self.reset()  # Each load starts from the files as they are now.
        url = posixpath.join(self._files.url, metadata_name(kwargs.get("rank")))
        try:
            metadata = pickle.loads(self._files.read_all(url, _MAX_METADATA_BYTES))
        except (pickle.UnpicklingError, EOFError) as error:
            raise bad(url, f"it is not a checkpoint's metadata: {error}") from error
        metadata.storage_meta = getattr(metadata, "storage_meta", None) or StorageMeta()
        metadata.storage_meta.load_id = str(uuid.uuid4())
        return metadata

    def set_up_storage_reader(
        self, metadata: Any, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        """Remember the metadata of this load. torch calls this."""
        self._metadata = metadata

    def prepare_local_plan(self, plan: Any) -> Any:
        """Note in the plan which version of the metadata this rank has read. torch calls this."""
        files = self._files
        saves = {url: files.open(url).version for url in files.opened() if "://" in url}
        return dataclasses.replace(plan, storage_data=saves)

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        """Raise `FileChangedError` if the ranks have read different saves. torch calls this."""
        seen: dict[str, str] = {}
        for url, version in (pair for plan in plans for pair in plan.storage_data.items()):
            if seen.setdefault(url, version) != version:
                raise changed(url)
        return plans

    def read_data(self, plan: Any, planner: Any) -> Any:
        """Download this rank's part of the checkpoint into its tensors. torch calls this."""
        items: dict[_Record, list[Any]] = defaultdict(list)
        for item in plan.items:
            items[self._record_of(item)].append(item)
        files = self._files
        with files.reporting_changes():
            names = {record.file: wanted[0].storage_index.fqn for record, wanted in items.items()}
            sizes = files.open_shards(names, lambda url: files.open(url).size)
            for record, wanted in items.items():
                check_within(Part(*record, ()), sizes[record.file], wanted[0].storage_index.fqn)
            _Load(files, planner).run(items, self._partly_wanted(items))
        files.check_unchanged()  # torch's own writer gives the files of every save the same names.
        return done(None)

    def _partly_wanted(self, items: Mapping[_Record, list[Any]]) -> list[_Record]:
        """The records of which this rank wants only a part, since the sharding has changed."""

        def size(item: Any) -> int:
            stored = self._metadata.state_dict_metadata[item.storage_index.fqn]
            return int(item.lengths.numel() * stored.properties.dtype.itemsize)

        return [
            record
            for record, wanted in items.items()
            if record.size > _MIN_SKIPPED_BYTES
            and wanted[0].type != LoadItemType.BYTE_IO
            and record.size - sum(map(size, wanted)) > _MIN_SKIPPED_BYTES
        ]

    def _record_of(self, item: Any) -> _Record:
        info, name = self._metadata.storage_data[item.storage_index], item.storage_index.fqn
        if transforms := getattr(info, "transform_descriptors", None):
            problem = (
                f"it was saved with the extensions {brief(transforms)}, which only torch reads"
            )
            raise bad(self._files.url, problem, name)
        if info.relative_path.startswith("/") or ".." in info.relative_path.split("/"):
            raise bad(self._files.url, f"{brief(info.relative_path)} is outside the folder", name)
        return _Record(
            posixpath.join(self._files.url, info.relative_path), info.offset, info.length
        )


class _Load:
    """Reads a record whole, or only the wanted part of its tensor."""

    def __init__(self, files: Files, planner: Any) -> None:
        self._files, self._planner = files, planner
        self._decoder = Decoder()

    def run(self, items: Mapping[_Record, list[Any]], partly_wanted: list[_Record]) -> None:
        inside = dict(zip(partly_wanted, in_parallel(self._locate, partly_wanted), strict=True))
        wants: list[Want] = []
        uses: dict[str, list[Any]] = {}
        for record, wanted in items.items():
            for served in [[item] for item in wanted] if inside.get(record) else [wanted]:
                name = f"{served[0].storage_index.fqn} #{len(wants)}"
                wants.append(_want(name, record, inside.get(record), served[0]))
                uses[name] = served
        layout = Layout("torch", {want.name: want.entry for want in wants}, {})
        devices = set()
        with closing(stream(self._files, layout, wants, pacing_of_load(True, None))) as arrays:
            for want, array in arrays:
                value = _torch.from_array(array, want.entry.type_name)
                for item in uses[want.name]:
                    if item.type == LoadItemType.BYTE_IO:
                        self._planner.load_bytes(item, io.BytesIO(array.data))
                    else:
                        devices.add(self._place(item, want, value))
        _devices.synchronize(devices)

    def _locate(self, record: _Record) -> Entry | None:
        file, offset, size = record
        entry = locate_tensor(self._files.stream(file, offset, size), size, file)
        if entry is None:
            return None
        return entry._replace(
            parts=tuple(p._replace(offset=offset + p.offset) for p in entry.parts)
        )

    def _place(self, item: Any, want: Want, value: Any) -> Any:
        """Copy a record's tensor, or a selection of it, to its target. Returns the device."""
        file, name = want.entry.parts[0].file, item.storage_index.fqn
        if want.selection is None:
            value = self._decoder.decode(value, file, name)
            if value.shape != item.lengths:
                value = value[_box(item)]
        target = self._planner.resolve_tensor(item).detach()
        if target.shape != value.shape:
            problem = f"{list(value.shape)} is stored where {list(target.shape)} is wanted"
            raise bad(file, problem, name)
        _devices.copy_into(target, value)
        self._planner.commit_tensor(item, target)
        return target.device


def _want(name: str, record: _Record, inside: Entry | None, item: Any) -> Want:
    if inside:
        return Want(name, inside, select(_box(item), inside.shape))
    shape = (record.size,)
    return Want(name, Entry("uint8", shape, record.size, (Part(*record, shape),)), None)


def _box(item: Any) -> tuple[slice, ...]:
    bounds = zip(item.storage_offsets, item.lengths, strict=True)
    return tuple(slice(start, start + length) for start, length in bounds)
