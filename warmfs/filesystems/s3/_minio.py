"""Keeps a write from hiding objects on MinIO.

MinIO accepts both "p" and "p/q", but then leaves "p/q" out of every listing, so that a recursive
copy would miss it without a word. The check is not atomic with the write.
"""

import errno
import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from warmfs.filesystems.s3._objects import split

if TYPE_CHECKING:
    from warmfs.filesystems.s3._client import Client

_log = logging.getLogger("warmfs.write")

# For this long, many writes to one directory share one look at its ancestors.
_TRUST_SECONDS = 5.0
_MAX_DIRECTORIES = 10_000


class Overlaps:
    def __init__(self) -> None:
        self.is_minio = False
        self._directories: dict[str, float] = {}  # When each was seen to be no file.

    def notice(self, headers: Mapping[str, str]) -> None:
        """Learn from a reply who the server is, since asking would cost a request."""
        if headers.get("server", "").startswith("MinIO"):
            self.is_minio = True

    @contextmanager
    def refused(self, client: "Client", path: str) -> Iterator[None]:
        """Put this around the request that publishes `path`."""
        checked = self.is_minio
        if checked:
            self._check(client, path)
        try:
            yield
        finally:
            self._directories.pop(path, None)
        if self.is_minio and not checked:  # This was the first reply.
            try:
                self._check(client, path)
            except OSError as error:
                _log.warning("stored %r, but: %s", path, error)

    def _check(self, client: "Client", path: str) -> None:
        bucket, key = split(path)
        key = key.lstrip("/")  # As MinIO does.

        def ask(operation: str, path: str, **params: Any) -> Any:
            try:
                return client.retry.call(lambda: client.call(operation, path, **params))
            except TimeoutError:
                raise
            except OSError:
                return {}  # Nothing is there, or the caller may write but not look.

        if "//" in key:
            return  # The write itself will be refused, with a better reason.
        if len(self._directories) > _MAX_DIRECTORIES:
            self._directories.clear()
        for above in (f"{bucket}/{key[:at]}" for at, mark in enumerate(key) if mark == "/"):
            now = time.monotonic()
            if now < self._directories.get(above, -_TRUST_SECONDS) + _TRUST_SECONDS:
                continue
            if ask("HeadObject", above):
                message = f"MinIO would hide this from listings, since {above!r} is a file"
                raise OSError(errno.ENOTDIR, message, path)
            self._directories[above] = now
        if not key.endswith("/"):
            below = ask("ListObjectsV2", bucket, Prefix=key + "/", MaxKeys=2).get("Contents", ())
            if any(entry.get("Key") != key + "/" for entry in below):
                message = "On MinIO, a file of this name would hide the directory from listings"
                raise OSError(errno.EISDIR, message, path)
