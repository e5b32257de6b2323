"""Carries botocore's requests over warmfs's transport.

That gives all of S3's traffic one set of connections, which survive a fork, and one deadline. It
also sends a part from its buffers without a copy.
"""

import base64
import hashlib
import io
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import urlsplit

from botocore.awsrequest import AWSResponse

from warmfs.plugins._http import Body, Transport


class Pieces(io.RawIOBase):
    """A request's body. botocore wants a file, which it reads only to sign the payload."""

    def __init__(self, pieces: Sequence[memoryview]) -> None:
        self.pieces = pieces
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, sum(map(len, self.pieces)))[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        offset = self._position
        for piece in self.pieces:
            if offset < len(piece):
                part = piece[offset : offset + len(buffer)]
                buffer[: len(part)] = part
                self._position += len(part)
                return len(part)
            offset -= len(piece)
        return 0


class _Received(io.BytesIO):
    def stream(self) -> Iterator[bytes]:
        yield self.getvalue()


def content_md5(pieces: Sequence[bytes | memoryview]) -> str:
    digest = hashlib.md5(usedforsecurity=False)
    for piece in pieces:
        digest.update(piece)
    return base64.b64encode(digest.digest()).decode()


def host_of(url: str) -> str:
    """The Host header as botocore signs it."""
    parts = urlsplit(url)
    host = parts.netloc.rpartition("@")[2].lower()
    return host.removesuffix(":443" if parts.scheme == "https" else ":80")


def headers_of(request: Any) -> dict[str, str]:
    headers = {"host": host_of(request.url)}
    for name, value in request.headers.items():
        if name.lower() not in ("content-length", "expect"):
            headers[name.lower()] = value.decode() if isinstance(value, bytes) else value
    return headers


def send(transport: Transport, request: Any, deadline: float, work: int | None) -> AWSResponse:
    given = request.body
    body: Body | None
    if isinstance(given, Pieces):
        body = given.pieces
    else:
        body = given.read() if hasattr(given, "read") else given
    reply = transport.request(
        request.method, request.url, headers_of(request), body, deadline=deadline, work=work
    )
    parts: Any = dict(reply.headers), _Received(reply.body)
    return AWSResponse(request.url, reply.status, *parts)
