"""One stream of bytes through a resumable upload session."""

import base64
import errno
import hashlib
import re
from collections.abc import Sequence
from urllib.parse import parse_qsl

from warmfs.errors import TransientError
from warmfs.filesystems.gcs._resources import encode_crc
from warmfs.filesystems.gcs._target import Target
from warmfs.plugins import FileStat
from warmfs.plugins._http import Response

# Every chunk but the last is a multiple of this.
_QUANTUM = 256 * 1024


class SessionLostError(OSError):
    """The store has dropped a session."""

    maybe_published = False
    """True if the last request got no reply, and so may have completed the upload."""


class Session:
    """A resumable upload.

    The store knows how far a session got, so it also knows whether a request whose reply was lost
    has succeeded.

    That makes this the route for every write with a precondition, however small. It is also the
    only route that gives a large object an MD5.
    """

    def __init__(self, target: Target) -> None:
        self._target = target
        self._client = target.client
        self._query: dict[str, str] = {}
        self._stored = 0
        self._held: list[memoryview] = []  # What follows the stored bytes.
        self._unsure = False
        self._md5 = hashlib.md5(usedforsecurity=False) if target.attributes.md5 else None

    def begin(self) -> None:
        target, client = self._target, self._client
        query = {**target.query(target.generation), "uploadType": "resumable"}
        headers = {"X-Upload-Content-Type": target.attributes.fields["contentType"]}
        response = client.retry.call(
            lambda: client.send("POST", target.route, query, target.resource(), headers)
        )
        target.check(response)
        # Only the query is taken, so that bytes and tokens go to no host but the user's endpoint.
        self._query = dict(parse_qsl(response.headers.get("location", "").partition("?")[2]))
        if "upload_id" not in self._query:
            raise OSError(errno.EPROTO, "the store did not open an upload session", target.path)

    def add(self, pieces: Sequence[memoryview]) -> None:
        """Send these bytes, except for a copied remainder that keeps the last chunk non-empty."""
        self._hold(pieces)
        while self._unsent() > _QUANTUM:
            if self._client.retry.call(lambda: self._step(None)) is not None:
                raise OSError(errno.EPROTO, "the store ended an upload early", self._target.path)
        self._held = [memoryview(b"".join(self._held))]

    def finish(self, pieces: Sequence[memoryview], crc: int) -> FileStat:
        self._hold(pieces)
        size = self._stored + self._unsent()
        response = None
        while response is None:
            response = self._client.retry.call(lambda: self._step(crc))
        return self._target.verify(response, size, crc)

    def cancel(self) -> None:
        client = self._client
        if "upload_id" not in self._query:
            return
        # The store wants to be told that the body is empty.
        response = client.retry.call(
            lambda: client.send("DELETE", self._target.route, self._query, b"")
        )
        if response.status not in (404, 410, 499):  # 499 is how the store says "cancelled".
            client.check(response, self._target.path)

    def _hold(self, pieces: Sequence[memoryview]) -> None:
        self._held += pieces
        if self._md5:
            for piece in pieces:
                self._md5.update(piece)

    def _hashes(self, crc: int) -> str:
        md5 = f",md5={base64.b64encode(self._md5.digest()).decode()}" if self._md5 else ""
        return f"crc32c={encode_crc(crc)}{md5}"

    def _unsent(self) -> int:
        return sum(map(len, self._held))

    def _step(self, crc: int | None) -> Response | None:
        """Make progress, and return the last reply once there is one. `crc` ends the file."""
        before = self._stored
        headers = {} if crc is None else {"X-Goog-Hash": self._hashes(crc)}
        if self._unsure:
            response = self._put({"Content-Range": "bytes */*"}, [])
            if response is not None or self._stored > before:
                return response
        count = self._unsent()
        total = self._stored + count
        if crc is None:
            count = (count - 1) // _QUANTUM * _QUANTUM
        byte_range = f"{self._stored}-{self._stored + count - 1}" if count else "*"
        headers["Content-Range"] = f"bytes {byte_range}/{'*' if crc is None else total}"
        response = self._put(headers, _cut(self._held, count)[0])
        if response is None and self._stored == before:
            raise TransientError(f"the store kept nothing of a chunk of {self._target.path!r}")
        return response

    def _put(self, headers: dict[str, str], body: Sequence[memoryview]) -> Response | None:
        target = self._target
        was_unsure, self._unsure = self._unsure, True
        try:
            response = self._client.send("PUT", target.route, self._query, body, headers)
        except TransientError as error:
            self._unsure = was_unsure or error.sent
            raise
        self._unsure = False
        if response.status in (404, 410):
            lost = SessionLostError(
                errno.EIO, "the store has dropped the upload session", target.path
            )
            lost.maybe_published = was_unsure
            raise lost
        if response.status != 308:
            target.check(response)
            return response
        match = re.fullmatch(r"bytes=0-(\d{1,19})", response.headers.get("range", ""))
        gained = (int(match[1]) + 1 if match else 0) - self._stored
        if not 0 <= gained <= self._unsent():
            raise OSError(errno.EPROTO, "the store has lost its place in an upload", target.path)
        self._stored += gained
        self._held = _cut(self._held, gained)[1]
        return None


def _cut(pieces: Sequence[memoryview], count: int) -> tuple[list[memoryview], list[memoryview]]:
    """The first `count` bytes, and the rest."""
    head, tail = [], []
    for piece in pieces:
        head.append(piece[:count])
        tail.append(piece[count:])
        count = max(0, count - len(piece))
    return list(filter(None, head)), list(filter(None, tail))
