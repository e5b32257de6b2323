"""How paths name objects, and how S3's descriptions of them become a `FileStat`."""

import base64
import errno
import re
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from warmfs.filesystems._http import parse_date
from warmfs.plugins import Checksum, FileStat

EMPTY = '"d41d8cd98f00b204e9800998ecf8427e"'
"""The version of every empty object, which is also its ETag unless it is encrypted or multipart.

S3 answers a range of an empty object with a bare 416. This way that reply is a stat too.
"""

WRITES = "warmfs-writes"
"""Metadata that lets a conditional write recognise itself after a lost reply. `stat` hides it."""

_ACCESS_POINT = re.compile(r"(arn:[^/]*?(?:outpost[/:][^/]+/)?accesspoint[/:][^/]+)/?(.*)", re.S)
_METADATA = "x-amz-meta-"
_DETAILS = {
    "content-type": "ContentType",
    "content-encoding": "ContentEncoding",
    "x-amz-version-id": "VersionId",
}


def split(path: str) -> tuple[str, str]:
    """The bucket, or an access point's ARN, and the key."""
    if path.startswith("arn:") and (match := _ACCESS_POINT.match(path)):
        return match[1], match[2]
    bucket, _, key = path.partition("/")
    return bucket, key


def quoted(etag: str) -> str:
    """Some stores leave the quotes out of listings."""
    return etag if etag.endswith('"') else f'"{etag}"'


def version_of(etag: str, size: int) -> str:
    return quoted(etag) if size else EMPTY


def encode_crc(crc: int) -> str:
    return base64.b64encode(crc.to_bytes(4)).decode()


def decode_crc(text: str) -> int | None:
    """None for anything else, such as a checksum of parts' checksums, which ends in "-N"."""
    if not re.fullmatch(r"[A-Za-z0-9+/]{6}==", text):
        return None
    return int.from_bytes(base64.b64decode(text))


def from_listing(path: str, entry: Mapping[str, Any]) -> FileStat:
    # Headers have whole seconds, and the two must agree.
    modified = entry["LastModified"].astimezone(UTC).replace(microsecond=0)
    return _stat(
        path, entry["Size"], entry.get("ETag", ""), modified, entry.get("StorageClass"), {}
    )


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
    details.update(
        ETag=quoted(etag), LastModified=modified, StorageClass=storage_class or "STANDARD"
    )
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
    # and the "-N" that should say so is sometimes left off.
    kind = headers.get("x-amz-checksum-type")
    if kind != "FULL_OBJECT" and (kind or "-" in headers["etag"]):
        return None
    for algorithm in ("crc32c", "crc32"):
        if (value := decode_crc(headers.get(f"x-amz-checksum-{algorithm}", ""))) is not None:
            return Checksum(algorithm, value)
    return None
