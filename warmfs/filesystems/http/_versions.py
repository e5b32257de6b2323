"""What a reply's headers say of the file: its size, and which version it is. No I/O."""

import hashlib
import re
from urllib.parse import urlsplit

from warmfs.plugins import FileStat
from warmfs.plugins.toolkit import Response

_CONTENT_RANGE = re.compile(r"bytes ([0-9]{1,19})-([0-9]{1,19})/([0-9]{1,19})")
_LENGTH = re.compile(r"[0-9]{1,19}")


def is_range(head: Response) -> bool:
    return head.status == 206 or "content-range" in head.headers


def file_size(head: Response) -> int | None:
    """The size of the whole file, if the reply tells it."""
    if is_range(head):
        found = _CONTENT_RANGE.fullmatch(head.headers.get("content-range", ""))
        return int(found[3]) if found else None
    length = _LENGTH.fullmatch(head.headers.get("content-length", ""))
    return int(length[0]) if length and "transfer-encoding" not in head.headers else None


def is_whole(head: Response) -> bool:
    """Whether the body is all of the file."""
    found = _CONTENT_RANGE.fullmatch(head.headers.get("content-range", ""))
    return (int(found[1]), int(found[2]) + 1) == (0, int(found[3])) if found else not is_range(head)


def version_of(head: Response, size: int, asked: str, reached: str) -> str:
    """By a strong ETag, or else the time and the size. Empty if the reply has neither.

    `asked` is the file's URL, and `reached` the one that has answered.
    """
    if etag := _strong_etag(head):
        version = etag
    elif modified := head.date("last-modified"):
        version = f"{modified.timestamp():.0f}-{size}"
    else:
        return ""
    # Validators tell apart the contents of one file, but two files can have the same. So a redirect
    # that moves on to another file makes a new version. A mirror or a new signature does not.
    if asked != reached and (path := urlsplit(reached).path) != urlsplit(asked).path:
        version += "@" + hashlib.sha256(path.encode()).hexdigest()[:16]
    return version


def describe(path: str, head: Response, size: int, version: str) -> FileStat:
    """The details are those of fsspec's HTTP filesystem, but for "url", which can be a secret."""
    headers, modified = head.headers, head.date("last-modified")
    details = {
        "mimetype": headers.get("content-type", "").partition(";")[0].strip(),
        "ETag": _strong_etag(head),
        "Last-Modified": headers.get("last-modified"),
        "Content-Encoding": headers.get("content-encoding"),
    }
    mtime_ns = int(modified.timestamp()) * 10**9 if modified else None
    return FileStat(path, size, version, mtime_ns, details={k: v for k, v in details.items() if v})


def _strong_etag(head: Response) -> str:
    """A weak one allows the bytes to differ."""
    etag = head.headers.get("etag", "")
    return "" if etag.upper().startswith("W/") or not etag.strip('"') else etag
