"""Listings of objects, of their versions and of buckets."""

import errno
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from warmfs.filesystems.s3._errors import NO_BUCKET, RefusalError
from warmfs.filesystems.s3._objects import DIRECTORY, from_listing, split
from warmfs.filesystems.s3._options import Params
from warmfs.plugins import FileStat, ListRequest, Page

if TYPE_CHECKING:
    from warmfs.filesystems.s3._client import Client

_PAGE_ENTRIES = 1000
_DIRECTORY_BUCKETS = ("--x-s3", "--xa-s3")  # And their access points.


def list_objects(client: "Client", request: ListRequest) -> Page:
    """Do `Backend.list`, for which a missing bucket has no entries."""
    try:
        return _list_bucket(client, request)
    except FileNotFoundError:
        if request.token:
            raise
        return Page([])


def is_ordered(path: str) -> bool:
    """Directory buckets list in no order. An ARN holds slashes, which would pass for folders."""
    bucket = split(path)[0]
    return bool(bucket) and "/" not in bucket and not bucket.endswith(_DIRECTORY_BUCKETS)


def has_directory(client: "Client", path: str) -> bool | None:
    """Whether anything lies below `path`, or None if one page cannot tell.

    A missing bucket raises. The reply to a HEAD has no body, so it could not say what was missing.
    """
    try:
        entries, token = _list_bucket(client, ListRequest(path, limit=1))
    except FileNotFoundError as error:
        if RefusalError.behind(error).code == NO_BUCKET:
            raise
        return False
    return None if token and not entries else bool(entries)


def _list_bucket(client: "Client", request: ListRequest) -> Page:
    bucket, key = split(request.path)
    prefix = (key + "/" if key else "") + request.prefix
    if bucket.endswith(_DIRECTORY_BUCKETS):  # They take only whole directories.
        prefix = prefix[: prefix.rfind("/") + 1]
    params: Params = {"Prefix": prefix}
    if not request.recursive:
        params["Delimiter"] = "/"
    if request.token:
        params["ContinuationToken"] = request.token
    elif after := split(request._after)[1]:
        params["StartAfter"] = after
    if request.limit:
        params["MaxKeys"] = min(request.limit, _PAGE_ENTRIES)
    reply = client.call("ListObjectsV2", request.path, **params)
    entries = _directories(request.path, prefix, reply)
    entries += [_entry(request.path, prefix, entry) for entry in reply.get("Contents", ())]
    if "IsTruncated" not in reply and not entries and "KeyCount" not in reply:
        raise _bad(request.path, "does not say whether it is complete")
    token = reply.get("NextContinuationToken") if reply.get("IsTruncated", True) else None
    if reply.get("IsTruncated") and not token:
        raise _bad(request.path, "is cut short, and has no page token")
    return _page(request, entries, token)


def list_buckets(client: "Client", request: ListRequest) -> Page:
    if request.recursive:
        raise OSError(errno.EINVAL, "name a bucket to list recursively")
    # S3 refuses an unpaged request from an account that may have over 10,000 buckets.
    params: Params = {"MaxBuckets": _PAGE_ENTRIES}
    if request.token:
        params["ContinuationToken"] = request.token
    reply = client.call("ListBuckets", "", **params)
    names = [bucket.get("Name") for bucket in reply.get("Buckets", ())]
    if not all(names):
        raise _bad("", "has a bucket without a name")
    entries = [FileStat(name, is_dir=True, details=DIRECTORY) for name in names]
    return _page(request, entries, reply.get("ContinuationToken"))


def first_entries(client: "Client", path: str) -> Iterator[FileStat]:
    """The directory's entries, from pages so short that a look at the first two is cheap."""
    token, seen = None, set()
    while True:
        entries, token = list_objects(client, ListRequest(path, token=token, limit=2))
        yield from entries
        if token is None:
            return
        if token in seen:
            raise _repeated(path)
        seen.add(token)


def list_versions(client: "Client", path: str, recursive: bool) -> Iterator[FileStat]:
    bucket, key = split(path)
    if not bucket:
        raise OSError(errno.EINVAL, "name a bucket to list versions")
    if key:
        with suppress(PermissionError):  # A grant on "d/" does not cover the prefix "d".
            yield from _own_versions(client, path, key)
    prefix = key + "/" if key else ""
    for reply in _version_pages(client, path, prefix, None if recursive else "/"):
        yield from _directories(path, prefix, reply)
        yield from (_version(path, prefix, each) for each in reply.get("Versions", ()))


def _own_versions(client: "Client", path: str, key: str) -> Iterator[FileStat]:
    """The versions of the file `path`. A listing has them before those of any longer name."""
    for reply in _version_pages(client, path, key, "/"):
        versions = reply.get("Versions", ())
        yield from (_version(path, key, each) for each in versions if each.get("Key") == key)
        named = (*versions, *reply.get("DeleteMarkers", ()), *reply.get("CommonPrefixes", ()))
        if any(each.get("Key") != key for each in named):
            return


def _version_pages(
    client: "Client", path: str, prefix: str, delimiter: str | None
) -> Iterator[Params]:
    params: Params = {"Prefix": prefix, **({"Delimiter": delimiter} if delimiter else {})}
    seen = set()
    while True:
        reply = client.retry.call(lambda: client.call("ListObjectVersions", path, **params))
        if "IsTruncated" not in reply:
            raise _bad(path, "does not say whether it is complete")
        yield reply
        if not reply["IsTruncated"]:
            return
        key, version = reply.get("NextKeyMarker"), reply.get("NextVersionIdMarker")
        if not key:
            raise _bad(path, "is cut short, and has no page token")
        if (key, version) in seen:
            raise _repeated(path)
        seen.add((key, version))
        params["KeyMarker"] = key
        params.pop("VersionIdMarker", None)
        if version:
            params["VersionIdMarker"] = version


def _page(request: ListRequest, entries: list[FileStat], token: str | None) -> Page:
    if token and token == request.token:
        raise _repeated(request.path)
    return Page(entries, token or None)


def _directories(path: str, prefix: str, reply: Mapping[str, Any]) -> list[FileStat]:
    names = [_path(path, prefix, each.get("Prefix")) for each in reply.get("CommonPrefixes", ())]
    return [FileStat(name.removesuffix("/"), is_dir=True, details=DIRECTORY) for name in names]


def _entry(listed: str, prefix: str, entry: Mapping[str, Any]) -> FileStat:
    path = _path(listed, prefix, entry.get("Key"))
    if path.endswith("/"):  # A directory marker.
        return FileStat(path[:-1], is_dir=True, details=DIRECTORY)
    if entry.get("Size", -1) < 0:
        raise _bad(listed, f"gives no size for {path!r}")
    try:
        return from_listing(path, entry)
    except (OverflowError, ValueError):
        raise _bad(listed, f"gives an impossible date for {path!r}") from None


def _version(listed: str, prefix: str, entry: Mapping[str, Any]) -> FileStat:
    stat = _entry(listed, prefix, entry)
    if stat.is_dir:
        return stat
    # "null" is S3's name for the version that was written while the bucket kept none.
    more = {"VersionId": entry.get("VersionId") or "null", "IsLatest": bool(entry.get("IsLatest"))}
    return replace(stat, details={**stat.details, **more})


def _path(listed: str, prefix: str, key: str | None) -> str:
    if not key:
        raise _bad(listed, "has an entry without a name")
    # A recursive delete would remove such an entry too. MinIO drops a prefix's leading slashes.
    if not key.startswith((prefix, prefix.lstrip("/"))):
        raise _bad(listed, f"includes {key!r}, which lies outside it")
    return f"{split(listed)[0]}/{key}"


def _repeated(path: str) -> OSError:
    return _bad(path, "repeats a page token, and would never end")


def _bad(path: str, fault: str) -> OSError:
    return OSError(errno.EPROTO, f"The store's listing {fault}", path)
