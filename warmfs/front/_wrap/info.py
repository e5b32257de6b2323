"""What a foreign filesystem's `info` and errors mean. Nothing here does I/O."""

import os
import ssl
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from email.utils import parsedate_to_datetime
from errno import EACCES
from typing import Any

from warmfs.errors import TransientError, UnsupportedError, not_found, os_error
from warmfs.plugins import FileStat

# Keys of `info`, in lower case and without "_" or "-". Any one of these identifies the content.
_TAGS = ("generation", "etag", "blobid", "sha256", "sha", "md5hash", "contentmd5", "digest", "crc")
_TIMES = ("mtime", "lastmodified", "modified", "updated", "modificationtime", "modify")
# Without any of `_TAGS`, all of these together identify it.
_WEAK_KEYS = ("etag", *_TIMES, "created", "ino")
_UNVERSIONED = "unversioned-"

# The HTTP clients' own classes, by name, since none of those libraries need be installed.
_TRANSIENT = {
    "ClientConnectionError", "ClientPayloadError", "ConnectionError", "TimeoutError",
    "TransportError",
}  # fmt: skip


def to_stat(path: str, info: Mapping[str, Any]) -> FileStat:
    """`info` must hold a file's size."""
    fields = {
        name.lower().replace("_", "").replace("-", ""): value
        for name, value in info.items()
        if value not in (None, "")
    }
    mtime = next(filter(None, (_seconds(fields.get(name)) for name in _TIMES)), None)
    mtime_ns = None if mtime is None else round(mtime * 1e9)
    link = bool(fields.get("islink"))
    if info["type"] == "directory":
        return FileStat(path, mtime_ns=mtime_ns, is_dir=True, is_link=link)
    size = int(info["size"])
    return FileStat(path, size, f"{size}:{_content_tag(fields)}", mtime_ns, is_link=link)


def same_version(earlier: str, now: str) -> bool:
    """Where the filesystem tells nothing but the size, that has to do."""
    return earlier.partition(_UNVERSIONED)[0] == now.partition(_UNVERSIONED)[0]


def _content_tag(fields: Mapping[str, Any]) -> str:
    for name in _TAGS:
        if name in fields and not str(fields[name]).startswith("W/"):  # That marks a weak ETag.
            return f"{name}=" + str(fields[name]).strip('"')
    weak = [
        f"{name}={_seconds(fields[name]) or fields[name]}" for name in _WEAK_KEYS if name in fields
    ]
    # With nothing to go by, each look finds a new version, so that staleness stays bounded.
    return ",".join(weak) or _UNVERSIONED + os.urandom(8).hex()


def _seconds(moment: object) -> float | None:
    if isinstance(moment, str):
        for parser in (parsedate_to_datetime, datetime.fromisoformat):
            with suppress(ValueError):
                return parser(moment).timestamp()
    if isinstance(moment, datetime):
        return moment.timestamp()
    return moment if isinstance(moment, int | float) else None


def translate(error: Exception, path: str, http: bool) -> Exception:
    """The error as a backend must raise it.

    Some filesystems raise `FileNotFoundError` from whatever went wrong, and HTTP's always does.
    """
    if isinstance(error, FileNotFoundError):
        cause = error.__cause__
        if isinstance(cause, Exception) and not isinstance(cause, FileNotFoundError):
            found = translate(cause, path, http)
            if http or isinstance(found, TransientError | PermissionError):
                return found
        return not_found(path)
    response = getattr(error, "response", None)
    status = getattr(error, "status", None) or getattr(response, "status_code", None)
    if status in (404, 410):
        return not_found(path)
    if status in (401, 403):
        return os_error(EACCES, path)
    if isinstance(status, int):
        message = f"the server answered {status} for {path!r}"
        if status in (408, 429, 500, 502, 503, 504):
            return TransientError(message, throttled=status in (429, 503))
        return OSError(message)
    message = f"{type(error).__name__} for {path!r}: {error}"
    names = {cls.__name__ for cls in type(error).__mro__}
    if isinstance(error, ssl.SSLError):
        return OSError(message)
    if names & _TRANSIENT:
        return TransientError(message)
    if isinstance(error, NotImplementedError):
        return UnsupportedError(f"the wrapped filesystem does not support this, for {path!r}")
    return error if isinstance(error, OSError | ValueError | TypeError) else OSError(message)
