"""Deletes objects, in batches where their names and the store allow it."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from warmfs.errors import TransientError
from warmfs.filesystems.s3._errors import NO_BUCKET, RefusalError
from warmfs.filesystems.s3._objects import require_key, split

if TYPE_CHECKING:
    from warmfs.filesystems.s3._client import Client

_NOT_IN_XML = re.compile("[\x00-\x1f\x7f-\x9f\u2028\ufffe\uffff]")
# MinIO refuses "a//b" and "x/../b" in a URL, but in a batch it deletes "a/b" and "b".
_UNCLEAN = re.compile(r"(^|/)\s*\.{0,2}\s*(/|$)")


def delete_object(client: "Client", path: str, **params: Any) -> None:
    # The retries happen here. If warmfs repeated all of `Backend.delete` after a lost reply, that
    # would report the object as missing.
    with suppress(FileNotFoundError):
        client.retry.call(lambda: client.call("DeleteObject", path, **params))


def delete_many(client: "Client", paths: Sequence[str]) -> Mapping[str, OSError]:
    batches: dict[str, dict[str, str]] = defaultdict(dict)
    singly = []
    for path in paths:
        bucket, key = split(path)
        if key and not (_NOT_IN_XML.search(key) or _UNCLEAN.search(key)):
            batches[bucket][key] = path
        else:
            singly.append(path)
    failures: dict[str, OSError] = {}
    for bucket, batch in batches.items():
        singly += _delete_batch(client, bucket, batch, failures)
    for path in singly:
        try:
            require_key(path)
            delete_object(client, path)
        except OSError as error:
            failures[path] = error
    return failures


def _delete_batch(
    client: "Client", bucket: str, paths: Mapping[str, str], failures: dict[str, OSError]
) -> Sequence[str]:
    """Add what is refused to `failures`. Return the paths to try again one by one."""
    batch = {"Objects": [{"Key": key} for key in paths], "Quiet": True}
    try:
        reply = client.call("DeleteObjects", bucket, Delete=batch)
    except TransientError:
        raise
    except OSError as refused:
        if RefusalError.behind(refused).code == NO_BUCKET:
            return []
        return [*paths.values()]  # Some stores have no batches.
    again = []
    for entry in reply.get("Errors", ()):
        if (path := paths.get(entry.get("Key"))) is None:
            return [*paths.values()]
        error = RefusalError(0, entry.get("Code", ""), entry.get("Message", "")).error(path)
        if isinstance(error, PermissionError):
            failures[path] = error
        elif not isinstance(error, FileNotFoundError):
            again.append(path)
    return again
