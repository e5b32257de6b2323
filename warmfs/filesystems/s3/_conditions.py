"""warmfs's own check of a condition, for the stores that may accept one and ignore it.

Only AWS is known to enforce them all. Ceph 16 ignores those of a copy and of a multipart upload,
and MinIO lets `If-Match` pass when the object is missing. A check is a request of its own, so a
write that lands between it and the commit goes unnoticed on such a store.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

from warmfs.errors import UnsupportedError
from warmfs.filesystems.s3._client import Client
from warmfs.filesystems.s3._errors import EXPIRED, RefusalError
from warmfs.filesystems.s3._objects import quoted, split
from warmfs.filesystems.s3._options import Params

T = TypeVar("T")

ABSENT = "*"
"""In place of an ETag: there must be no object."""


def head(client: Client, path: str, shared: Mapping[str, Any], **params: Any) -> Params | None:
    """botocore's description of the object, or None if there is none."""

    def ask() -> Any:
        try:
            return client.call("HeadObject", path, shared, **params)
        except OSError as error:
            if RefusalError.behind(error).status != 400:
                raise
        client.explain(path, shared, **params)

    with suppress(FileNotFoundError):
        return dict(client.retry.call(ask))
    return None


def send_if(
    client: Client,
    path: str,
    shared: Mapping[str, Any],
    expect: str | None,
    send: Callable[[Params], T],
) -> T:
    """Make one attempt at a commit, provided that the object's ETag is `expect`.

    `send` gets the parameters that state the condition. If the condition is false, the error is
    that of a 412, whether warmfs or the store has found out.
    """
    if expect is None:
        return send({})
    if expect == ABSENT:
        if not client.is_aws and _exists(client, path, shared):
            raise _failed(path)
        return send({"IfNoneMatch": ABSENT})
    if client.is_aws:
        return send({"IfMatch": expect})
    before = head(client, path, shared)
    if before is None or quoted(before["ETag"]) != quoted(expect):
        raise _failed(path)

    # Ceph compares the header with an ETag that has no quotes, and so refuses the standard form.
    # In a bucket that keeps versions, Ceph 16 refuses both forms.
    usual = client.quotes_if_match
    for with_quotes in (usual, not usual):
        try:
            reply = send({"IfMatch": quoted(expect) if with_quotes else expect.strip('"')})
        except OSError as error:
            is_refused = RefusalError.behind(error).status == 412
            if not is_refused or _state(head(client, path, shared)) != _state(before):
                raise
        else:
            client.quotes_if_match = with_quotes
            return reply
    raise UnsupportedError(f"the store refuses If-Match, even with the current ETag: {path!r}")


def _state(found: Params | None) -> list[Any]:
    """What identifies one write. The ETag alone repeats if the old bytes are written back."""
    return [(found or {}).get(name) for name in ("ETag", "LastModified", "VersionId", "Metadata")]


def _exists(client: Client, path: str, shared: Mapping[str, Any]) -> bool:
    """False also if the caller may write but not look. The store alone decides then."""
    try:
        return head(client, path, shared) is not None
    except OSError as error:
        # A 400 is for an object with another customer key, which a listing still shows.
        refusal = RefusalError.behind(error)
        if refusal.status not in (400, 403) or refusal.code in EXPIRED:
            raise
    bucket, key = split(path)
    try:
        page = client.retry.call(
            lambda: client.call("ListObjectsV2", bucket, shared, Prefix=key, MaxKeys=1)
        )
    except PermissionError:
        return False
    return any(entry.get("Key") == key for entry in page.get("Contents", ()))


def _failed(path: str) -> OSError:
    return RefusalError(412, "PreconditionFailed").error(path)
