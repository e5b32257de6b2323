"""Chooses the requests that make a new version of an object, for a write or a copy."""

import errno
import mimetypes
from typing import Any

from botocore.utils import parse_to_aware_datetime

from warmfs.errors import (
    FileChangedError,
    TransientError,
    UnsupportedError,
    changed,
    not_found,
    os_error,
)
from warmfs.filesystems.s3._append import Appender
from warmfs.filesystems.s3._client import Client
from warmfs.filesystems.s3._conditions import ABSENT, head
from warmfs.filesystems.s3._objects import EMPTY, quoted, split, version_of
from warmfs.filesystems.s3._options import (
    CONTENT_PARAMS,
    Params,
    check_metadata,
    parse_params,
    with_conditions,
)
from warmfs.filesystems.s3._source import CopySource, inherited_params, is_source_gone
from warmfs.filesystems.s3._tags import has_tags, restore_tags, tags_to_keep
from warmfs.filesystems.s3._upload import S3Upload, S3Writer
from warmfs.plugins import FileStat, Writer, WriteRequest
from warmfs.plugins._parts import EMPTY_PART

# One request may copy 5 GB, but from about this size parallel parts are much faster.
SINGLE_COPY_BYTES = 1024**3


def open_writer(client: Client, request: WriteRequest) -> Writer:
    request = with_conditions(request, client.options.conditions)
    params = parse_params(request.options)
    if request.mode == "append":
        return Appender(client, request, params)
    kind, compression = mimetypes.guess_type("/" + (request._typed_like or request.path))
    if kind and not compression and "ContentType" not in client.options.params:
        params.setdefault("ContentType", kind)
    return S3Writer(S3Upload(client, request.path, params, _expectation(client, request, params)))


def put_marker(client: Client, path: str, params: Params) -> None:
    S3Upload(client, path + "/", params, ABSENT, may_repeat=True).put(EMPTY_PART)


def _expectation(client: Client, request: WriteRequest, params: Params) -> str | None:
    """The ETag that the object must have at the commit, `ABSENT`, or None for no condition."""
    if request.mode == "create":
        return ABSENT
    if request.if_version == EMPTY:
        found = head(client, request.path, params)
        if found and not found["ContentLength"]:
            return str(found["ETag"])
    return None if request.if_version is None else quoted(request.if_version)


def copy(client: Client, source: FileStat, target: WriteRequest, revision: str | None) -> None:
    target = with_conditions(target, client.options.conditions)
    params = parse_params(target.options)
    given = {**client.options.params, **params}
    _check_source_conditions(source, given)
    expect = _expectation(client, target, params)
    origin = CopySource(source.path, source.version, source.size, revision)
    in_place = source.path == target.path
    if not (in_place or revision or client.is_aws):
        _refuse_alias(client, source, target.path, params)
    if target.options.get("preserve_etag") and "-" in source.version:
        origin = origin._replace(part_sizes=_part_sizes(client, origin, params))
    replaces = bool(given.keys() & CONTENT_PARAMS)
    is_plain = not (in_place or replaces or expect or origin.part_sizes)
    if is_plain and 0 < source.size <= SINGLE_COPY_BYTES:
        if not client.copies_faithfully:
            origin.head(client, params)
        _copy_at_once(client, origin, target.path, given)
        return

    found = origin.head(client, params)
    if in_place and not revision and expect == ABSENT:
        raise os_error(errno.EEXIST, target.path)
    if in_place and not (revision or params or expect):
        return
    params = inherited_params(client, found, params, in_place=in_place)
    _rebuild(client, origin._replace(etag=found["ETag"]), found, target.path, params, expect)


def _check_source_conditions(source: FileStat, given: Params) -> None:
    """The copy is of exactly this version, so the caller's conditions on it are decided here."""
    modified = (source.mtime_ns or 0) / 1e9
    etags = (source.version, source.details.get("ETag"), '"*"')
    tests = {
        "CopySourceIfMatch": lambda etag: quoted(etag) in etags,
        "CopySourceIfNoneMatch": lambda etag: quoted(etag) not in etags,
        "CopySourceIfModifiedSince": lambda moment: modified > _seconds(moment),
        "CopySourceIfUnmodifiedSince": lambda moment: modified <= _seconds(moment),
    }
    for name, holds in tests.items():
        if name in given and not holds(given[name]):  # type: ignore[no-untyped-call]
            raise OSError(errno.EINVAL, f"The source does not meet {name}", source.path)


def _seconds(moment: Any) -> float:
    return parse_to_aware_datetime(moment).timestamp()


def _part_sizes(client: Client, source: CopySource, params: Params) -> list[int]:
    """The ETag of an object made of parts depends on their sizes, and ends in their number."""
    count = source.etag.strip('"').rpartition("-")[2]
    numbers = range(1, int(count) + 1) if count.isdecimal() and len(count) <= 5 else ()
    sizes = []
    for number in numbers:
        sizes.append(source.head(client, params, PartNumber=number)["ContentLength"])
        if sum(sizes) > source.size:
            break
    if sum(sizes) != source.size:
        raise UnsupportedError(
            f"preserve_etag: the store gives no sizes for the parts of {source.path!r}"
        )
    return sizes


def _refuse_alias(client: Client, source: FileStat, path: str, params: Params) -> None:
    """Some stores take "/a" for "a". A move between the two would delete the only copy."""
    (bucket, key), (other_bucket, other_key) = split(source.path), split(path)
    if (bucket, key.lstrip("/")) != (other_bucket, other_key.lstrip("/")):
        return
    found = head(client, path, params)
    if found and version_of(found["ETag"], found["ContentLength"]) == source.version:
        raise OSError(errno.EINVAL, f"The store seems to take this name for {source.path!r}", path)


def set_metadata(client: Client, path: str, changes: Params, options: Params) -> None:
    check_metadata({name: "" if value is None else value for name, value in changes.items()})
    params = parse_params({**(options.get("copy_kwargs") or {}), **options})
    if (found := head(client, path, params)) is None:
        raise not_found(path)
    params = inherited_params(client, found, params, in_place=True)
    # S3 keeps the names in lower case.
    merged = {**found["Metadata"], **{name.lower(): value for name, value in changes.items()}}
    params["Metadata"] = {name: value for name, value in merged.items() if value is not None}
    old = CopySource(path, found["ETag"], found["ContentLength"])
    try:
        expect = old.etag if old.size > SINGLE_COPY_BYTES else None
        _rebuild(client, old, found, path, params, expect)
    except FileChangedError:
        raise TransientError(f"{path!r} was replaced while its metadata was being set") from None


def _rebuild(
    client: Client, source: CopySource, found: Params, path: str, params: Params, expect: str | None
) -> None:
    """Make `path` a copy of `source`, which `found` describes, with exactly these parameters."""
    at_once = expect is None and source.size <= SINGLE_COPY_BYTES and not source.part_sizes
    is_tagged, tags = has_tags(found), None
    if not at_once or (is_tagged and not client.copies_faithfully):
        tags = tags_to_keep(client, source.path, source.revision, params, is_tagged)
    if at_once:
        _copy_at_once(client, source, path, {**params, "MetadataDirective": "REPLACE"}, tags)
        return
    # Also for a small conditional copy: several stores ignore conditions on CopyObject.
    base = source if source.size else None
    S3Upload(client, path, params, expect, base=base, old_tags=tags).put(EMPTY_PART)


def _copy_at_once(
    client: Client, source: CopySource, path: str, params: Params, old_tags: str | None = None
) -> None:
    """The store should copy the source's tags, `old_tags`, unless `params` has others."""
    if "Tagging" in params:
        params = {"TaggingDirective": "REPLACE", **params}
    try:
        with client.overlaps.guarding(path):
            shared = source.params(params)
            reply = client.retry.call(lambda: client.call("CopyObject", path, shared, source.size))
    except OSError as error:
        if is_source_gone(error):
            raise changed(source.path) from None
        raise
    # A copy that has the source's ETag has its bytes. Another ETag may come of encryption or
    # parts, or of a source that was replaced at the last moment. The caller then copies again.
    etag = reply.get("CopyObjectResult", {}).get("ETag", "")
    if not (client.copies_faithfully or source.path == path or quoted(etag) == quoted(source.etag)):
        source.head(client, params)
    restore_tags(client, path, reply.get("VersionId"), params, params.get("Tagging", old_tags))
