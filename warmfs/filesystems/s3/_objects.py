"""How paths name objects, and how S3's descriptions of them become a `FileStat`."""

import base64
import errno
import re
import sys
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from warmfs._util.checksums import CRCS
from warmfs.errors import os_error
from warmfs.plugins import Checksum, FileStat
from warmfs.plugins._http import parse_date

EMPTY = '"d41d8cd98f00b204e9800998ecf8427e"'
"""The version of every empty object, which is also its ETag unless it is encrypted or multipart.

S3 answers a range of an empty object with a bare 416. This way that reply is a stat too.
"""

DIRECTORY: Mapping[str, Any] = {"StorageClass": "DIRECTORY"}
"""The details of every directory and bucket, as s3fs gives them."""

WRITES = "warmfs-writes"
"""Metadata that lets a conditional write recognise itself after a lost reply. `stat` hides it."""

# An access point, also one of an outpost or of Object Lambda, or an outpost's bucket.
_ARN = re.compile(
    r"(arn:[^/]*?(?:outpost[/:][^/]+[/:](?:accesspoint|bucket)|accesspoint)[/:][^/]+)/?(.*)", re.S
)
_METADATA = "x-amz-meta-"
_DETAILS = {
    "content-type": "ContentType",
    "content-encoding": "ContentEncoding",
    "x-amz-version-id": "VersionId",
}


def split(path: str) -> tuple[str, str]:
    """The bucket, or an access point's ARN, and the key."""
    if path.startswith("arn:") and (match := _ARN.match(path)):
        return match[1], match[2]
    bucket, _, key = path.partition("/")
    return bucket, key


def require_key(path: str) -> None:
    """Raise `IsADirectoryError` if `path` names a bucket, or the top directory."""
    if not split(path)[1]:
        raise os_error(errno.EISDIR, path)


def quoted(etag: str) -> str:
    """The ETag in quotes, which some stores leave out of listings."""
    return etag if etag.endswith('"') else f'"{etag}"'


def version_of(etag: str, size: int) -> str:
    return quoted(etag) if size else EMPTY


def encode_crc(crc: int, size: int = 4) -> str:
    return base64.b64encode(crc.to_bytes(size)).decode()


def decode_crc(text: str, size: int = 4) -> int | None:
    """None for anything else, such as a checksum of parts' checksums, which ends in "-N"."""
    try:
        packed = base64.b64decode(text, validate=True)
    except ValueError:
        return None
    return int.from_bytes(packed) if len(packed) == size else None


def from_listing(path: str, entry: Mapping[str, Any]) -> FileStat:
    """The stat for an entry of a listing.

    s3fs's `Key` and `Size` are left out: they repeat the path and the size, and cost memory.
    """
    if modified := entry.get("LastModified"):
        # Headers have whole seconds, and the two must agree.
        modified = modified.astimezone(UTC).replace(microsecond=0)
    storage_class = sys.intern(entry.get("StorageClass", ""))
    return _stat(path, entry["Size"], entry.get("ETag", ""), modified, storage_class, {})


def from_write(path: str, size: int, etag: str, revision: str | None) -> FileStat:
    """What the reply to a write tells of the version that it made."""
    details = {"ETag": quoted(etag), "VersionId": revision}
    return FileStat(path, size, version_of(etag, size), details=details, partial=True)


def from_headers(path: str, headers: Mapping[str, str], size: int, partial: bool) -> FileStat:
    if not headers.get("etag"):
        raise OSError(errno.EPROTO, "The reply has no ETag; is the endpoint an S3 service?", path)
    details: dict[str, Any] = {
        key: headers[name] for name, key in _DETAILS.items() if name in headers
    }
    details.setdefault("VersionId", None)
    details["metadata"] = {
        name.removeprefix(_METADATA): value
        for name, value in headers.items()
        if name.startswith(_METADATA) and name != _METADATA + WRITES
    }
    return _stat(
        path,
        size,
        headers["etag"],
        parse_date(headers.get("last-modified", "")),
        headers.get("x-amz-storage-class"),
        details,
        _checksum(headers, size),
        partial,
    )


def _stat(
    path: str,
    size: int,
    etag: str,
    modified: datetime | None,
    storage_class: str | None,
    details: dict[str, Any],
    checksum: Checksum | None = None,
    partial: bool = True,
) -> FileStat:
    etag = quoted(etag)  # One string serves as the ETag and as the version.
    details.update(ETag=etag, LastModified=modified, StorageClass=storage_class or "STANDARD")
    return FileStat(
        path,
        size,
        version_of(etag, size),
        None if modified is None else int(modified.timestamp()) * 10**9,
        checksum=checksum,
        details=details,
        partial=partial,
    )


def _checksum(headers: Mapping[str, str], size: int) -> Checksum | None:
    # With a range that is exactly one part, S3 gives that part's checksum.
    if headers.get("content-length") != str(size):
        return None
    # Where the type is not stated, an object made of parts has a checksum of their checksums,
    # and the "-N" that should say so is sometimes left off. A CRC64NVME is never of that type.
    kind = headers.get("x-amz-checksum-type")
    is_whole = kind == "FULL_OBJECT" if kind else "-" not in headers["etag"]
    for algorithm in ("crc32c", "crc32", "crc64nvme"):
        text = headers.get(f"x-amz-checksum-{algorithm}")
        usable = text and (is_whole or (algorithm == "crc64nvme" and not kind))
        if usable and (value := decode_crc(str(text), CRCS[algorithm].size)) is not None:
            return Checksum(algorithm, value)
    return None
