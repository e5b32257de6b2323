"""A distributed checkpoint stores each shard of a tensor as a record: a whole `torch.save` file."""

import io
from typing import IO, Any

import torch

from warmfs._util.checksums import CRCS
from warmfs.checkpoint import _torch, _torch_file
from warmfs.checkpoint._errors import bad, wrong_checksum
from warmfs.checkpoint._layout import Entry
from warmfs.checkpoint._torch_archive import read_archive


def locate_tensor(record: IO[bytes], size: int, file: str) -> Entry | None:
    """Where a record's tensor lies in it. None if only `torch.load` can tell. Reads no data."""
    archive = read_archive(record, file)
    layout = archive and _torch_file.read_layout(archive, file, size)
    entry = layout.entries.get("") if layout else None
    return entry if entry and entry.parts and entry.parts[0].checksum else None


class Decoder:
    """Gives the tensors of records that are in memory.

    Parsing a record costs more than downloading a small one. But all records of one shape and type
    start with the same bytes, so one parse serves them all.
    """

    def __init__(self) -> None:
        self._known: dict[int, list[tuple[bytes, Entry]]] = {}
        """By a record's size: the bytes before its data, and its tensor."""

    def decode(self, record: Any, file: str, name: str) -> Any:
        """`record` is a torch tensor of bytes. The result may share its memory."""
        data = record.numpy().data
        entry = self._entry(data, file)
        if entry is None:
            try:
                return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
            except Exception as error:
                raise bad(file, f"torch.load refused it: {error}", name) from error
        [part] = entry.parts
        stop = part.offset + part.size
        # In a zip archive the data is followed by a signature of four bytes, and then its CRC.
        expected = int.from_bytes(data[stop + 4 : stop + 8], "little")
        if expected and CRCS["crc32"].extend(data[part.offset : stop], 0) != expected:
            raise wrong_checksum(file, name)
        flat = record[part.offset : stop].view(_torch.torch_dtype(entry.type_name))
        if part.strides is None:
            return flat.view(entry.shape)
        return flat.as_strided(entry.shape, [step // flat.itemsize for step in part.strides])

    def _entry(self, data: memoryview, file: str) -> Entry | None:
        known = self._known.setdefault(len(data), [])
        for head, entry in known:
            if data[: len(head)].tobytes() == head:
                return entry
        found = locate_tensor(io.BytesIO(data), len(data), file)
        if found:
            known.append((data[: found.parts[0].offset].tobytes(), found))
        return found
