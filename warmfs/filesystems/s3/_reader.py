"""GET and HEAD, with little CPU for each.

botocore spends about a millisecond on a request. So it prepares one for each bucket, which settles
the URL, the region and the constant headers, and the others are made from that pattern.
"""

import errno
import hashlib
import hmac
import re
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote

from warmfs.errors import TransientError, not_found
from warmfs.filesystems._http import Response
from warmfs.filesystems.s3._client import Client
from warmfs.filesystems.s3._errors import RefusalError
from warmfs.filesystems.s3._objects import EMPTY, from_headers, split
from warmfs.filesystems.s3._replies import INFLATED, is_transcoded, size_of
from warmfs.plugins import FileStat, ReadRequest, Sink

R = TypeVar("R", Response, Response | None)

_PROBE_KEY = "warmfs-probe"
_SCOPE = re.compile(r"AWS4-HMAC-SHA256 Credential=.*?/\d{8}/([^/]+)/([^/]+)/aws4_request")
_NO_PAYLOAD = hashlib.sha256().hexdigest()
_PER_REQUEST = ("authorization", "x-amz-date", "x-amz-security-token", "amz-sdk-", "user-agent")
_WRONG_REGION = {"AuthorizationHeaderMalformed", "IllegalLocationConstraintException"}
_MAX_GZIP_PATHS = 10_000


class _Pattern(NamedTuple):
    origin: str
    prefix: str
    """The URL's path, up to the key."""
    headers: Mapping[str, str]
    region: str | None
    """None for requests that are not signed."""
    service: str


class _UnsizedError(Exception):
    """A reply that was taken for an empty object's 416 turned out to be something else."""


class _TranscodedError(Exception):
    """A reply describes other bytes than the stored ones."""


class Reader:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._patterns: dict[str, _Pattern | None] = {}
        self._located: set[str] = set()  # Buckets whose region botocore has had reason to learn.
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
            refusal = self._following(request.path, lambda: self._get(request, sink, True))
        except _UnsizedError:
            refusal = self._get(request, sink, False)
        if refusal is not None:
            raise self._error(refusal, request.path)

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

    def _get(self, request: ReadRequest, sink: Sink, trust_416: bool) -> Response | None:
        return self._as_stored(request.path, partial(self._get_once, request, sink, trust_416))

    def _get_once(
        self, request: ReadRequest, sink: Sink, trust_416: bool, gzip: bool
    ) -> Response | None:
        path, client = request.path, self._client
        # No other range can be the whole object, and so come with its checksum.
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
        if reply is None or not _may_be_elsewhere(reply):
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
        self._located.add(bucket)

    def _pattern(self, bucket: str) -> _Pattern | None:
        """None where only botocore can sign: directory buckets, multi-region access points."""
        with suppress(KeyError):
            return self._patterns[bucket]
        url, headers = self._client.prepare("GetObject", f"{bucket}/{_PROBE_KEY}")
        scope = _SCOPE.match(headers.get("authorization", ""))
        parts = re.fullmatch(f"(.*?//[^/]*)([^?]*){_PROBE_KEY}", url)
        pattern = None
        ordinary = scope or "authorization" not in headers
        if parts and ordinary and "x-amz-s3session-token" not in headers:
            constant = {n: v for n, v in headers.items() if not n.startswith(_PER_REQUEST)}
            region, service = scope.groups() if scope else (None, "")
            pattern = _Pattern(parts[1], parts[2], constant, region, service)
        self._patterns[bucket] = pattern
        return pattern

    def _request(
        self, method: str, path: str, revision: str | None, checksum: bool
    ) -> tuple[str, dict[str, str]]:
        bucket, key = split(path)
        pattern = self._pattern(bucket)
        if pattern is None:
            operation = f"{method.title()}Object"
            return self._client.prepare(operation, path, **_params(revision, checksum))
        target = pattern.prefix + quote(key, safe="/~")
        query = f"versionId={quote(revision, safe='~')}" if revision else ""
        headers = dict(pattern.headers)
        if checksum:
            headers["x-amz-checksum-mode"] = "ENABLED"
        if pattern.region is not None:
            self._sign(pattern, method, target, query, headers)
        return pattern.origin + target + ("?" if query else "") + query, headers

    def _sign(
        self, pattern: _Pattern, method: str, target: str, query: str, headers: dict[str, str]
    ) -> None:
        """botocore's `add_auth`, less its costly parsing of what is already canonical here."""
        credentials: Any = self._client.credentials()
        now = headers["x-amz-date"] = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        headers["x-amz-content-sha256"] = _NO_PAYLOAD
        if credentials.token:
            headers["x-amz-security-token"] = credentials.token
        names = sorted(name for name in headers if name == "host" or name.startswith("x-amz-"))
        lines = "".join([f"{name}:{' '.join(headers[name].split())}\n" for name in names])
        signed = ";".join(names)
        canonical = "\n".join((method, target, query, lines, signed, _NO_PAYLOAD))
        scope = f"{now[:8]}/{pattern.region}/{pattern.service}/aws4_request"
        text = f"AWS4-HMAC-SHA256\n{now}\n{scope}\n{hashlib.sha256(canonical.encode()).hexdigest()}"
        signer = _signer(credentials.secret_key, scope).copy()
        signer.update(text.encode())
        headers["authorization"] = (
            f"AWS4-HMAC-SHA256 Credential={credentials.access_key}/{scope}, "
            f"SignedHeaders={signed}, Signature={signer.hexdigest()}"
        )


@lru_cache(maxsize=32)
def _signer(secret: str, scope: str) -> hmac.HMAC:
    """A key lasts all day, and botocore would derive it again for each request."""
    key = f"AWS4{secret}".encode()
    for part in scope.split("/"):
        key = hmac.digest(key, part.encode(), "sha256")
    return hmac.new(key, digestmod="sha256")


def _may_be_elsewhere(reply: Response) -> bool:
    if reply.status == 400:  # A HEAD has no body to say why.
        return not reply.body or RefusalError.of_reply(reply).code in _WRONG_REGION
    return reply.status in (301, 302, 307)


def _params(revision: str | None, checksum: bool) -> dict[str, Any]:
    params = {"VersionId": revision, "ChecksumMode": "ENABLED" if checksum else None}
    return {name: value for name, value in params.items() if value}
