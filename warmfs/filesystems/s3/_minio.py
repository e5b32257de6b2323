"""Keeps a write from hiding objects on MinIO.

MinIO accepts both "p" and "p/q", but then leaves "p/q" out of every listing, so that a recursive
copy would miss it without a word. The check is not atomic with the write.
"""

import errno
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from warmfs._util.latch import Latch
from warmfs.filesystems.s3._objects import split

_log = logging.getLogger("warmfs.write")

# For this long, many writes to one directory share one look at its ancestors.
_TRUST_SECONDS = 5.0
_MAX_DIRECTORIES = 10_000
# After this many writes to one directory, a listing of it is cheaper than a look below each name.
_WRITES_TO_LIST = 4
# Reading a full page costs about as much as looking below this many names.
_WRITES_TO_A_PAGE = 64
# How long to wait for another thread's request. A signal handler may have interrupted that thread.
_WAIT_SECONDS = 1.0


class _Directory:
    """What one listing has shown of a directory that gets many writes."""

    def __init__(self) -> None:
        self.writes = 0
        """Writes that were checked without a listing. A complete listing halves the count."""
        self.listed = Latch()
        """Not set while a listing is under way."""
        self.listed.set()
        self.subdirectories: set[str] = set()
        self.trusted_until = 0.0

    def list(self, ask: Callable[..., Any]) -> None:
        """List the subdirectories, unless that takes more pages than the writes so far justify."""
        began, listed = time.monotonic(), Latch()
        found: set[str] = set()
        token: dict[str, str] = {}
        try:
            self.listed = listed
            for _ in range(max(1, self.writes // _WRITES_TO_A_PAGE)):
                page = ask(**token)
                found.update(entry.get("Prefix") for entry in page.get("CommonPrefixes", ()))
                if page.get("IsTruncated") is False:
                    self.subdirectories, self.trusted_until = found, began + _TRUST_SECONDS
                    self.writes //= 2
                    return
                if not page.get("NextContinuationToken"):
                    return
                token = {"ContinuationToken": page["NextContinuationToken"]}
        finally:
            listed.set()


class OverlapGuard:
    """On MinIO, refuses a file that lies below another file, or that has a directory's name."""

    def __init__(self, call: Callable[..., Any]) -> None:
        """`call(operation, path, **params)` runs one of S3's operations, with retries."""
        self._call = call
        self.is_minio = False
        self._directories: dict[str, float] = {}  # When each was seen to be no file.
        self._busy: dict[str, _Directory] = {}
        self._asking: dict[str, Latch] = {}

    def notice(self, headers: Mapping[str, str]) -> None:
        """Learn from a reply who the server is, since asking would cost a request."""
        if headers.get("server", "").startswith("MinIO"):
            self.is_minio = True

    @contextmanager
    def guarding(self, path: str) -> Iterator[None]:
        """Wrap the request that publishes `path`. Raises first if that would hide an object."""
        checked = self.is_minio
        if checked:
            self._check(path)
        try:
            yield
        finally:
            self._directories.pop(path, None)
        if self.is_minio and not checked:  # This was the first reply.
            try:
                self._check(path)
            except OSError as error:
                _log.warning("stored %r, but: %s", path, error)

    def _check(self, path: str) -> None:
        bucket, key = split(path)
        key = key.lstrip("/")  # As MinIO does.
        if "//" in key:
            return  # The write itself will be refused, with a better reason.
        if len(self._directories) > _MAX_DIRECTORIES:
            self._busy.clear()  # They rely on `_directories` to know of this client's writes.
            self._directories.clear()
        for above in (f"{bucket}/{key[:at]}" for at, mark in enumerate(key) if mark == "/"):
            if not self._is_trusted(above) and self._is_file(above):
                message = f"MinIO would hide this from listings, since {above!r} is a file"
                raise OSError(errno.ENOTDIR, message, path)
        if not key.endswith("/") and self._may_be_directory(bucket, key):
            below = self._ask("ListObjectsV2", bucket, Prefix=key + "/", MaxKeys=2)
            if any(entry.get("Key") != key + "/" for entry in below.get("Contents", ())):
                message = "On MinIO, a file of this name would hide the directory from listings"
                raise OSError(errno.EISDIR, message, path)

    def _ask(self, operation: str, path: str, **params: Any) -> Any:
        try:
            return self._call(operation, path, **params)
        except TimeoutError:
            raise
        except OSError:
            return {}  # Nothing is there, or the caller may write but not look.

    def _is_trusted(self, above: str) -> bool:
        return time.monotonic() < self._directories.get(above, -_TRUST_SECONDS) + _TRUST_SECONDS

    def _is_file(self, above: str) -> bool:
        """Threads that start on a directory together share one request."""
        ours = Latch()
        try:
            if (first := self._asking.setdefault(above, ours)) is not ours:
                first.wait(_WAIT_SECONDS)
            if self._is_trusted(above):
                return False
            now = time.monotonic()
            if self._ask("HeadObject", above):
                return True
            self._directories[above] = now
            return False
        finally:
            self._asking.pop(above, None)
            ours.set()

    def _may_be_directory(self, bucket: str, key: str) -> bool:
        """False if a recent listing of the parent, and this client's own writes, rule that out."""
        prefix = key[: key.rfind("/") + 1]
        name = f"{bucket}/{prefix}"
        known = self._busy.get(name) or self._busy.setdefault(name, _Directory())
        if known.listed.wait(_WAIT_SECONDS) and time.monotonic() >= known.trusted_until:
            known.writes = writes = known.writes + 1
            if writes >= _WRITES_TO_LIST and writes.bit_count() == 1:
                known.list(
                    partial(self._ask, "ListObjectsV2", bucket, Prefix=prefix, Delimiter="/")
                )
        is_trusted = time.monotonic() < known.trusted_until
        ours = f"{bucket}/{key}" in self._directories
        return ours or not is_trusted or f"{key}/" in known.subdirectories
