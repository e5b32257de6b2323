"""`torch.save` files. Only torch's own `weights_only` loader ever sees their pickle.

To list a file without its data, torch loads a copy whose storages are empty onto the "meta" device.
That tells which storage each tensor views, and how.
"""

import io
import pickle
from typing import Any

from warmfs.checkpoint._errors import bad, brief
from warmfs.checkpoint._layout import Entry, Layout, Part, element_count
from warmfs.checkpoint._torch import import_torch, is_dense, type_name_of
from warmfs.checkpoint._torch_archive import Archive, Record
from warmfs.checkpoint._torch_names import flatten

LEGACY_MAGIC = bytes.fromhex("8a0a6cfc9c46f9206aa85019")
"""The pickled number near the start of a file from before torch 1.6."""


def read_layout(archive: Archive, file: str, file_size: int) -> Layout | None:
    """List the file without reading its tensors. None if it can only be read whole."""
    torch = import_torch()
    try:
        saved = torch.load(archive.without_data, map_location="meta", weights_only=True)
    except pickle.UnpicklingError as error:
        raise _refused(file, error) from error
    except ImportError:
        raise
    except Exception:
        # Not everything can be built on the meta device. If the file is damaged, `read_whole` will
        # say so.
        return None
    tensors, metadata = flatten(saved, torch.Tensor, file, file_size)
    if any(map(torch.is_storage, metadata.values())):  # A bare storage would come without its data.
        return None
    entries = {}
    for name, tensor in tensors.items():
        if not is_dense(tensor):
            return None
        record = archive.records.get(getattr(tensor.untyped_storage(), "_checkpoint_offset", -1))
        if record is None:
            return None
        entries[name] = _entry(name, tensor, record, file)
    return Layout("torch", entries, metadata)


def read_whole(stream: io.BufferedIOBase, file: str, file_size: int) -> Layout:
    """Load every tensor into memory."""
    torch = import_torch()
    stream.seek(0)
    try:
        saved = torch.load(stream, map_location="cpu", weights_only=True)
    except (OSError, MemoryError):
        raise
    except Exception as error:
        raise _refused(file, error) from error
    tensors, metadata = flatten(saved, torch.Tensor, file, file_size)
    entries = {}
    for name, tensor in tensors.items():
        tensor = tensor.detach().resolve_conj().resolve_neg()
        type_name = type_name_of(tensor)
        if not is_dense(tensor) or tensor.is_meta:
            kind = "meta" if tensor.is_meta else str(tensor.layout).removeprefix("torch.")
            type_name = f"{type_name} ({'quantized' if tensor.is_quantized else kind})"
        shape = () if tensor.is_nested else tuple(tensor.shape)
        size = tensor.numel() * tensor.element_size()
        entries[name] = Entry(type_name, shape, size, (), resident=tensor)
    return Layout("torch", entries, metadata)


def _refused(file: str, error: Exception) -> Exception:
    # torch wraps the unpickler's reason in advice to turn the protection off.
    inner = error.__context__
    reason = str(inner if isinstance(inner, pickle.UnpicklingError) else error)
    return bad(file, f"torch's weights_only loader refused it: {brief(reason or repr(error))}")


def _entry(name: str, tensor: Any, record: Record, file: str) -> Entry:
    shape, width = tuple(tensor.shape), tensor.element_size()
    nbytes = element_count(shape, file, name) * width
    if not nbytes:
        return Entry(type_name_of(tensor), shape, 0, ())
    start, strides = tensor.storage_offset() * width, tuple(s * width for s in tensor.stride())
    size, dense = width, True
    for stride, length in sorted(zip(strides, shape, strict=True)):
        dense = dense and (length == 1 or stride == size)
        size += (length - 1) * stride
    if start + size > record.size:
        raise bad(file, f"it ends at byte {start + size:,} of a storage of {record.size:,}", name)
    checksum = ("crc32", record.crc) if dense and size == record.size and record.crc else None
    part = Part(
        file,
        record.offset + start,
        size,
        shape,
        None,
        checksum,
        None if tensor.is_contiguous() else strides,
    )
    return Entry(type_name_of(tensor), shape, nbytes, (part,))
