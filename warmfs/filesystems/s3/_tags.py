"""Object tags, which S3 keeps apart from an object's other attributes."""

import errno
import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qsl, quote, urlencode

from warmfs.filesystems.s3._options import Params

if TYPE_CHECKING:
    from warmfs.filesystems.s3._client import Client

_log = logging.getLogger("warmfs.write")


def get_tags(
    client: "Client", path: str, revision: str | None, shared: Mapping[str, Any] = {}
) -> dict[str, str]:
    reply = _call(client, "GetObjectTagging", path, revision, shared)
    tags = {tag.get("Key", ""): tag.get("Value", "") for tag in reply.get("TagSet", ())}
    if "" in tags:
        raise OSError(errno.EPROTO, "The store gave a tag without a name", path)
    return tags


def set_tags(
    client: "Client",
    path: str,
    tags: Mapping[str, str],
    revision: str | None,
    shared: Mapping[str, Any] = {},
) -> None:
    if tags:
        pairs = [{"Key": key, "Value": value} for key, value in tags.items()]
        _call(client, "PutObjectTagging", path, revision, shared, Tagging={"TagSet": pairs})
    else:  # Not every store takes an empty set.
        _call(client, "DeleteObjectTagging", path, revision, shared)


def has_tags(*replies: Params) -> bool:
    """Whether any of the replies shows that the object has tags.

    Every store gives their count in the reply to a GET, but not all do so for a HEAD.
    """
    counts = [r["ResponseMetadata"]["HTTPHeaders"].get("x-amz-tagging-count") for r in replies]
    return any(count not in (None, "0") for count in counts)


def tags_to_keep(
    client: "Client", path: str, revision: str | None, params: Params, is_tagged: bool
) -> str | None:
    """The tags that a new object inherits from this one, as a query string.

    None if `params` replace them. `is_tagged` says that the object is known to have some.
    """
    given = {**client.options.params, **params}
    if "Tagging" in given or given.get("TaggingDirective") == "REPLACE":
        return None
    try:
        return urlencode(get_tags(client, path, revision, params), quote_via=quote)
    except FileNotFoundError:
        return None  # The copy or the commit finds out whether the object is gone.
    except OSError as error:
        # Tags have a permission of their own, and some stores have no tags at all.
        if isinstance(error, TimeoutError) or (
            is_tagged and not isinstance(error, PermissionError)
        ):
            raise
    if is_tagged:
        report_loss(path, "keeping them needs s3:GetObjectTagging")
    return None


def restore_tags(
    client: "Client", path: str, revision: str | None, params: Params, tags: str | None
) -> None:
    """Set a published object's tags again. Ceph 16 loses those of a copy or of parts."""
    if not tags or client.copies_faithfully:
        return
    try:
        set_tags(client, path, dict(parse_qsl(tags, keep_blank_values=True)), revision, params)
    except OSError as error:  # The write itself has succeeded, and must not be repeated.
        _log.warning("stored %r, but may have lost its tags: %s", path, error)


def report_loss(path: str, reason: str) -> None:
    _log.warning("%r loses its tags: %s", path, reason)


def _call(
    client: "Client",
    operation: str,
    path: str,
    revision: str | None,
    shared: Mapping[str, Any],
    **params: Any,
) -> Any:
    if revision:
        params["VersionId"] = revision
    return client.retry.call(lambda: client.call(operation, path, shared, **params))
