"""GET and HEAD, with little CPU for each. See `_patterns.py`."""

import errno
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar
from urllib.parse import quote

from warmfs._util.memo import Memo
from warmfs.errors import TransientError, not_found
from warmfs.filesystems.s3._client import Client
from warmfs.filesystems.s3._errors import RefusalError
from warmfs.filesystems.s3._objects import EMPTY, from_headers, split
from warmfs.filesystems.s3._patterns import PROBE_KEY, Pattern, may_be_elsewhere, pattern_of
from warmfs.filesystems.s3._replies import INFLATED, is_transcoded, size_of
from warmfs.plugins import FileStat, ReadRequest, Sink
from warmfs.plugins._http import PlainGet, Response

R = TypeVar("R", Response, Response | None)

_MAX_GZIP_PATHS = 10_000


class _UnsizedError(Exception):
    """A reply that was taken for an empty object's 416 turned out to be something else."""


class _TranscodedError(Exception):
    """A reply describes other bytes than the stored ones."""


class Reader:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._patterns: Memo[str, Pattern | None] = Memo()
        self._located: Memo[str, bool] = Memo()  # Buckets whose region botocore has learnt.
        self._gzip_paths: set[str] = set()  # Objects that were last served only with gzip accepted.

    def stat(self, path: str, revision: str | None) -> FileStat:
        def head(checksum: bool) -> Response:
            return self._as_stored(path, lambda gzip: self._head(path, revision, checksum, gzip))

        checksum = self._client.asks_crc
        reply = self._following(path, lambda: head(checksum))
        if checksum and reply.status == 403:
            reply = head(False)  # Under KMS, the checksum needs the right to decrypt.
        self._client.overlaps.notice(reply.headers)
        if reply.status == 400:
            self._client.explain(path, **_params(revision, checksum))
        if not reply.ok:
            raise self._error(reply, path)
        if (size := size_of(reply.headers)) is None:
            raise OSError(errno.EPROTO, "The store did not give the object's size", path)
        return from_headers(path, reply.headers, size, partial=False)

    def read(self, request: ReadRequest, sink: Sink) -> None:
        try:
            error_response = self._following(request.path, lambda: self._get(request, sink, True))
        except _UnsizedError:
            error_response = self._get(request, sink, False)
        if error_response is not None:
            raise self._error(error_response, request.path)

    def _as_stored(self, path: str, send: Callable[[bool], R]) -> R:
        """Call `send(accepts_gzip)` until a reply is of the stored bytes.

        Some stores inflate a gzip-encoded object unless gzip is accepted. Always accepting it
        would invite proxies to compress all other objects.
        """
        usual = path in self._gzip_paths
        try:
            return send(usual)
        except _TranscodedError:
            pass
        try:
            reply = send(not usual)
        except _TranscodedError:
            raise OSError(errno.EPROTO, f"The reply is not usable: {INFLATED}", path) from None
        if usual:
            self._gzip_paths.discard(path)
        else:
            if len(self._gzip_paths) >= _MAX_GZIP_PATHS:
                self._gzip_paths.clear()
            self._gzip_paths.add(path)
        return reply

    def _head(self, path: str, revision: str | None, checksum: bool, gzip: bool) -> Response:
        url, headers = self._request("HEAD", path, revision, checksum)
        if gzip:
            headers["accept-encoding"] = "gzip"  # After signing, since GCS rewrites it.
        deadline = self._client.retry.deadline
        reply = self._client.transport.request("HEAD", url, headers, deadline=deadline)
        if is_transcoded(reply.status, reply.headers, gzip):
            raise _TranscodedError
        return reply

    def _error(self, reply: Response, path: str) -> OSError:
        # A version that is a delete marker has a date, but no content.
        if reply.status == 405 and reply.headers.keys() & {"x-amz-delete-marker", "last-modified"}:
            return not_found(path)
        return self._client.error(RefusalError.of_reply(reply), path)

    def region(self, path: str) -> str | None:
        """The bucket's region, if requests to it are signed in the ordinary way."""
        bucket = split(path)[0]
        if bucket not in self._located:
            self._learn_region(path)
        pattern = self._pattern(bucket)
        return pattern.region if pattern else None

    def plain_get(self, request: ReadRequest) -> PlainGet:
        """The request for an object's first bytes, for a batch."""
        path = request.path

        def describe(head: Response, size: int) -> FileStat:
            if is_transcoded(head.status, head.headers, False):
                raise _TranscodedError
            return from_headers(path, head.headers, size, partial=True)

        return *self._request("GET", path, None, self._client.asks_crc), describe

    def _get(self, request: ReadRequest, sink: Sink, trust_416: bool) -> Response | None:
        return self._as_stored(request.path, partial(self._get_once, request, sink, trust_416))

    def _get_once(
        self, request: ReadRequest, sink: Sink, trust_416: bool, gzip: bool
    ) -> Response | None:
        path, client = request.path, self._client
        # Only a range from the start can be the whole object, and so come with its checksum.
        from_start = request.start == 0
        url, headers = self._request("GET", path, request.revision, from_start and client.asks_crc)
        # Whether or not the store checks this, the transport holds the reply's ETag to it.
        if request.version not in (None, EMPTY) and not client.options.local_expiry_check:
            headers["if-match"] = request.version
        if gzip:
            headers["accept-encoding"] = "gzip"
        assumed_empty = False

        def stat() -> FileStat:
            nonlocal assumed_empty
            if trust_416 and from_start:
                assumed_empty = True  # Only an empty object has no first byte.
                return FileStat(path, 0, EMPTY, partial=True)
            return self.stat(path, request.revision)

        def describe(head: Response, size: int) -> FileStat:
            if is_transcoded(head.status, head.headers, gzip):
                raise _TranscodedError
            if assumed_empty or (head.status == 416 and size and trust_416 and from_start):
                raise _UnsizedError
            if head.status == 416:
                return FileStat(path, size, "" if size else EMPTY, partial=True)
            return from_headers(path, head.headers, size, partial=True)

        return client.transport.read(
            url,
            headers,
            request,
            sink,
            describe=describe,
            stat=stat,
            deadline=client.retry.deadline,
        )

    def _following(self, path: str, send: Callable[[], R]) -> R:
        """Send again if the reply shows that the bucket is in another region."""
        bucket = split(path)[0]
        used = self._pattern(bucket)
        reply = send()
        if reply is None or not may_be_elsewhere(reply):
            return reply
        if self._pattern(bucket) == used:
            self._learn_region(path)
        return send() if used is None or self._pattern(bucket) != used else reply

    def _learn_region(self, path: str) -> None:
        # botocore follows the redirect, and remembers it whatever the final answer is.
        try:
            self._client.call("HeadObject", path)
        except OSError as error:
            if isinstance(error, TransientError):
                raise
        bucket = split(path)[0]
        self._patterns.pop(bucket, None)
        self._located[bucket] = True

    def _pattern(self, bucket: str) -> Pattern | None:
        try:
            return self._patterns[bucket]
        except KeyError:
            pass
        prepared = self._client.prepare("GetObject", f"{bucket}/{PROBE_KEY}")
        pattern = self._patterns[bucket] = pattern_of(*prepared)
        return pattern

    def _request(
        self, method: str, path: str, revision: str | None, checksum: bool
    ) -> tuple[str, dict[str, str]]:
        bucket, key = split(path)
        pattern = self._pattern(bucket)
        if pattern is None:
            operation = f"{method.title()}Object"
            return self._client.prepare(operation, path, **_params(revision, checksum))
        query = f"versionId={quote(revision, safe='~')}" if revision else ""
        extra = {"x-amz-checksum-mode": "ENABLED"} if checksum else {}
        return pattern.request(self._client.credentials(), method, key, query, extra)


def _params(revision: str | None, checksum: bool) -> dict[str, Any]:
    params = {"VersionId": revision, "ChecksumMode": "ENABLED" if checksum else None}
    return {name: value for name, value in params.items() if value}
