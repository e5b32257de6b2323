"""Paths, and the JSON API's descriptions of objects and buckets as `FileStat`s."""

import base64
import errno
import re
import reprlib
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Any, TypeGuard, TypeVar
from urllib.parse import quote

from warmfs.errors import not_found
from warmfs.plugins import Checksum, FileStat
from warmfs.plugins._http import Response

Resource = dict[str, Any]
T = TypeVar("T")

APPEND_LOG = "warmfs-appends"
"""The metadata key under which appends recognise their own work. It is not shown to users."""

EMPTY = "empty"
"""The version of a file that a download found empty: that reply, a 416, names no generation."""

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_CRC32C = re.compile(r"crc32c=([A-Za-z0-9+/]{6}==)")
_SURROGATE = re.compile("[\ud800-\udfff]")
# The storage class of zonal buckets, whose objects can grow without a new generation.
_GROWING = "RAPID"


def split(path: str) -> tuple[str, str]:
    bucket, _, key = path.partition("/")
    return bucket, key


def escape(name: str, path: str) -> str:
    """One segment of a URL."""
    # None of these can exist, and in a URL they would name something else.
    if name in ("", ".", ".."):
        raise not_found(path)
    return quote(name, safe="")


def bucket_route(path: str) -> str:
    return f"/storage/v1/b/{escape(split(path)[0], path)}"


def object_route(path: str) -> str:
    return f"{bucket_route(path)}/o/{escape(split(path)[1], path)}"


def generation_of(version: str | None) -> str | None:
    return None if version is None or version == EMPTY else version.partition("+")[0]


def encode_crc(crc: int) -> str:
    return base64.b64encode(crc.to_bytes(4, "big")).decode()


def decode_crc(text: str) -> int:
    data = base64.b64decode(text, validate=True)
    if len(data) != 4:
        raise ValueError("a CRC32C has four bytes")
    return int.from_bytes(data, "big")


def header_crc(response: Response) -> int | None:
    match = _CRC32C.search(response.headers.get("x-goog-hash", ""))
    return decode_crc(match[1]) if match else None


def parse_time(text: str) -> datetime:
    time = datetime.fromisoformat(text)
    return time if time.tzinfo else time.replace(tzinfo=UTC)


def _nanoseconds(time: datetime | None) -> int | None:
    return None if time is None else (time - _EPOCH) // timedelta(microseconds=1) * 1000


def malformed(path: str, cause: str) -> OSError:
    return OSError(errno.EPROTO, f"the store's reply is malformed: {cause}", path)


def is_text(value: object) -> TypeGuard[str]:
    """Whether a value from JSON can be a name: JSON also allows halves of surrogate pairs."""
    if not isinstance(value, str) or not value:
        return False
    return value.isascii() or not _SURROGATE.search(value)


def _parsed(resource: Resource, field: str, parse: Callable[[Any], T], path: str) -> T:
    value = resource.get(field)
    try:
        return parse(value)
    except (ValueError, TypeError):
        cause = f"it has no {field}" if value is None else f"its {field} is {reprlib.repr(value)}"
        raise malformed(path, cause) from None


def _digits(value: object) -> str:
    text = str(value) if type(value) is int else value
    if not (isinstance(text, str) and text.isascii() and text.isdigit() and len(text) <= 20):
        raise ValueError
    return text


def _details(path: str, resource: Resource) -> Resource:
    details = resource.copy()
    details.pop("name", None)
    details.pop("size", None)
    if resource.get("updated"):
        details["mtime"] = _parsed(resource, "updated", parse_time, path)
    if resource.get("timeCreated"):
        details["ctime"] = _parsed(resource, "timeCreated", parse_time, path)
    return details


def directory_details(bucket: str) -> Resource:
    """What gcsfs says of a directory."""
    return {"bucket": bucket, "storageClass": "DIRECTORY"}


def bucket_stat(name: str, resource: Resource) -> FileStat:
    if not is_text(resource.get("name")) or "/" in name:
        raise malformed(name, "it does not describe a bucket")
    details = _details(name, resource)
    mtime_ns = _nanoseconds(details["mtime"] if resource.get("updated") else None)
    return FileStat(name, mtime_ns=mtime_ns, is_dir=True, details=details)


def object_stat(path: str, resource: Resource) -> FileStat:
    """Raises `OSError` unless every field that the backend relies on is well formed."""
    version = _parsed(resource, "generation", _digits, path)
    # Google's own test server leaves out a size of zero.
    size = int(_parsed(resource, "size", _digits, path)) if "size" in resource else 0
    crc = _parsed(resource, "crc32c", decode_crc, path) if resource.get("crc32c") else None
    if not isinstance(metadata := resource.get("metadata") or {}, dict):
        raise malformed(path, "its metadata is not an object")
    details = _details(path, resource)
    details.setdefault("bucket", split(path)[0])
    if APPEND_LOG in metadata:
        details["metadata"] = {key: metadata[key] for key in metadata if key != APPEND_LOG}
        if not details["metadata"]:
            del details["metadata"]
    if resource.get("storageClass") == _GROWING:
        version += f"+{size}"
        crc = crc if "timeFinalized" in resource else None
    return FileStat(
        path,
        size,
        version,
        _nanoseconds(details["mtime"] if resource.get("updated") else None),
        checksum=None if crc is None else Checksum("crc32c", crc),
        details=details,
    )


def download_stat(path: str, response: Response, size: int, expected: str | None) -> FileStat:
    """What the headers of a download tell. The version is "" if they name no generation."""
    generation = version = response.headers.get("x-goog-generation", "")
    if size == 0 and (expected == EMPTY or not (expected or generation)):
        return FileStat(path, 0, EMPTY, checksum=Checksum("crc32c", 0), partial=True)
    crc = header_crc(response)
    growing = response.headers.get("x-goog-storage-class") == _GROWING
    if generation and ("+" in expected if expected else growing):
        version, crc = f"{generation}+{size}", None
    return FileStat(
        path,
        size,
        version,
        _nanoseconds(response.date("last-modified")),
        checksum=None if crc is None else Checksum("crc32c", crc),
        details={"generation": generation},
        partial=True,
    )
