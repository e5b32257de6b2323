"""Builds and signs requests without botocore, which spends about a millisecond on each.

botocore prepares one request for a bucket, which settles the URL, the region and the constant
headers. The others are made from that pattern. Nothing here does I/O.
"""

import hashlib
import hmac
import re
import time
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import quote

from warmfs.filesystems.s3._errors import RefusalError
from warmfs.plugins._http import Response

PROBE_KEY = "warmfs-probe"
NO_PAYLOAD = hashlib.sha256().hexdigest()
UNSIGNED_PAYLOAD = "UNSIGNED-PAYLOAD"

_SCOPE = re.compile(r"AWS4-HMAC-SHA256 Credential=.*?/\d{8}/([^/]+)/([^/]+)/aws4_request")
_UNRESERVED = re.compile(r"[A-Za-z0-9/._~-]*")
_PER_REQUEST = ("authorization", "x-amz-date", "x-amz-security-token", "amz-sdk-", "user-agent")
_WRONG_REGION = {"AuthorizationHeaderMalformed", "IllegalLocationConstraintException"}
_SIGNED = ("host", "content-md5", "content-type")  # And all of S3's own headers.


class Pattern(NamedTuple):
    """What all requests of one kind to a bucket have in common."""

    origin: str
    prefix: str
    """The URL's path, up to the key."""
    headers: Mapping[str, str]
    region: str | None
    """None for requests that are not signed."""
    service: str

    def request(
        self,
        credentials: Any,
        method: str,
        key: str,
        query: str,
        extra: Mapping[str, str],
        payload: str = NO_PAYLOAD,
    ) -> tuple[str, dict[str, str]]:
        """The URL and the signed headers. `query` is canonical, and header names in lower case."""
        target = self.prefix + (key if _UNRESERVED.fullmatch(key) else quote(key, safe="/~"))
        url = f"{self.origin}{target}?{query}" if query else self.origin + target
        if self.region is None:
            return url, {**self.headers, **extra}
        fields = (*self.headers.items(), *extra.items())
        second = int(time.time())
        common = _common_part(fields, payload, credentials, second, self.region, self.service)
        canonical = f"{method}\n{target}\n{query}\n{common.canonical_end}"
        signer = common.signer.copy()
        signer.update(hashlib.sha256(canonical.encode()).hexdigest().encode())
        return url, {**common.headers, "authorization": common.authorization + signer.hexdigest()}


class _Common(NamedTuple):
    """What the signatures of one second's requests with the same headers have in common."""

    headers: Mapping[str, str]
    canonical_end: str
    signer: hmac.HMAC
    """It has been fed the string to sign, but for the request's hash."""
    authorization: str
    """The header, but for the signature."""


@lru_cache(maxsize=16)
def _common_part(
    fields: tuple[tuple[str, str], ...],
    payload: str,
    credentials: Any,
    second: int,
    region: str,
    service: str,
) -> _Common:
    """botocore's `add_auth`, less its costly parsing of what is already canonical here."""
    now = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(second))
    headers = {**dict(fields), "x-amz-date": now, "x-amz-content-sha256": payload}
    if credentials.token:
        headers["x-amz-security-token"] = credentials.token
    names = sorted(name for name in headers if name in _SIGNED or name.startswith("x-amz-"))
    lines = "".join([f"{name}:{' '.join(headers[name].split())}\n" for name in names])
    signed, scope = ";".join(names), f"{now[:8]}/{region}/{service}/aws4_request"
    signer = _signer(credentials.secret_key, scope).copy()
    signer.update(f"AWS4-HMAC-SHA256\n{now}\n{scope}\n".encode())
    authorization = (
        f"AWS4-HMAC-SHA256 Credential={credentials.access_key}/{scope}, "
        f"SignedHeaders={signed}, Signature="
    )
    return _Common(headers, f"{lines}\n{signed}\n{payload}", signer, authorization)


def pattern_of(url: str, headers: Mapping[str, str]) -> Pattern | None:
    """Derive a pattern from a request for `PROBE_KEY` that botocore has prepared.

    None where only botocore can sign: directory buckets, multi-region access points.
    """
    scope = _SCOPE.match(headers.get("authorization", ""))
    parts = re.fullmatch(f"(.*?//[^/]*)([^?]*){PROBE_KEY}", url)
    ordinary = scope or "authorization" not in headers
    if not (parts and ordinary) or "x-amz-s3session-token" in headers:
        return None
    constant = {n: v for n, v in headers.items() if not n.startswith(_PER_REQUEST)}
    region, service = scope.groups() if scope else (None, "")
    return Pattern(parts[1], parts[2], constant, region, service)


def may_be_elsewhere(reply: Response) -> bool:
    """Whether the reply can mean that the bucket is in another region."""
    if reply.status == 400:  # A HEAD has no body to say why.
        return not reply.body or RefusalError.of_reply(reply).code in _WRONG_REGION
    return reply.status in (301, 302, 307)


@lru_cache(maxsize=32)
def _signer(secret: str, scope: str) -> hmac.HMAC:
    """An HMAC under the signing key. It is cached, since a key stays the same all day."""
    key = f"AWS4{secret}".encode()
    for part in scope.split("/"):
        key = hmac.digest(key, part.encode(), "sha256")
    return hmac.new(key, digestmod="sha256")
