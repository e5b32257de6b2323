"""The zip archive that `torch.save` writes: a pickle, and a record for each storage. No torch."""

import io
import struct
import zipfile
import zlib
from typing import IO, NamedTuple

from warmfs.checkpoint._errors import bad, brief
from warmfs.checkpoint._layout import check_index_size

ZIP_MAGIC = b"PK\x03\x04"

_LOCAL_HEADER_BYTES = 30
_HAS_DESCRIPTOR = 8
_ALIGNMENT = 64
_MAX_RATIO = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: 1032}
# What torch needs besides the storages. Without ".format_version" it looks each storage's offset
# up, instead of computing where its own writer would have put it.
_COPIED = ("data.pkl", "byteorder", "version", ".data/version", "constants.pkl")
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, struct.error, EOFError, RuntimeError, ValueError)


class Record(NamedTuple):
    offset: int
    size: int
    crc: int
    """0 if torch was told to write none."""


class Archive(NamedTuple):
    without_data: io.BytesIO
    """A copy in which every storage is empty."""
    records: dict[int, Record]
    """The real storage for each offset in the copy."""


def read_archive(stream: IO[bytes], file: str) -> Archive | None:
    """Read the archive's directory and its pickle, and no storage.

    Returns None unless the storages are laid out as torch does it on a little-endian machine.
    """
    try:
        with zipfile.ZipFile(stream) as archive:
            infos = sorted(archive.infolist(), key=lambda info: info.header_offset)
            if "data.pkl" not in map(_name, infos):
                raise bad(file, "unknown format: a zip archive, but torch.save did not write it")
            ends = dict(
                zip(infos, [*(i.header_offset for i in infos[1:]), archive.start_dir], strict=True)
            )
            _check_sizes(ends, file)
            stream.seek(_LOCAL_HEADER_BYTES + len(infos[0].filename.encode()))
            # The tag of the padding that only torch writes, perhaps after a zip64 field.
            return _strip_storages(archive, ends) if b"FB" in stream.read(32) else None
    except OSError:
        raise
    except _ZIP_ERRORS as error:
        raise bad(file, f"it is truncated, or a damaged zip archive: {brief(str(error))}") from None


def _name(info: zipfile.ZipInfo) -> str:
    return info.filename.partition("/")[2]


def _check_sizes(ends: dict[zipfile.ZipInfo, int], file: str) -> None:
    for info, end in ends.items():
        if (
            not 0 <= info.header_offset <= end - info.compress_size - _LOCAL_HEADER_BYTES
            or info.file_size > _MAX_RATIO.get(info.compress_type, 0) * info.compress_size
        ):
            raise bad(file, f"the record {brief(info.filename)} claims more bytes than it has")
    check_index_size(sum(i.file_size for i in ends if _name(i) in _COPIED), file, "the pickle")


def _strip_storages(archive: zipfile.ZipFile, ends: dict[zipfile.ZipInfo, int]) -> Archive | None:
    copy, records = io.BytesIO(), {}
    with zipfile.ZipFile(copy, "w") as without_data:
        for info, end in ends.items():
            if info.compress_type != zipfile.ZIP_STORED:
                return None
            if _name(info) in _COPIED:
                info.CRC = info.CRC or None  # type: ignore[assignment]  # None is not checked.
                data = archive.read(info)
                if _name(info) == "byteorder" and data != b"little":
                    return None
                without_data.writestr(info.filename, data)
            elif _name(info).startswith("data/"):
                record = _record(info, end)
                if record is None:
                    return None
                without_data.writestr(info.filename, b"")
                records[copy.tell()] = record
    copy.seek(0)
    return Archive(copy, records)


def _record(info: zipfile.ZipInfo, end: int) -> Record | None:
    """Find a storage's bytes by counting back from the next record.

    The padding before them is known only to their own header, which would cost a request each.
    """
    if not info.file_size:
        return Record(0, 0, 0)
    descriptor = 24 if max(info.header_offset, info.file_size) >= 0xFFFFFFFF else 16
    offset = end - descriptor - info.file_size
    if offset % _ALIGNMENT or not info.flag_bits & _HAS_DESCRIPTOR:
        return None
    return Record(offset, info.file_size, info.CRC)
