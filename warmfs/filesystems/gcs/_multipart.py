"""Parts in parallel, through the XML API's multipart upload."""

import errno
import html
import re
import time
from collections.abc import Callable, Mapping, Sequence

from warmfs.errors import ChecksumError, TransientError
from warmfs.filesystems.gcs._changes import observe
from warmfs.filesystems.gcs._client import Client, Query
from warmfs.filesystems.gcs._options import ACLS
from warmfs.filesystems.gcs._replies import not_acknowledged
from warmfs.filesystems.gcs._resources import (
    download_stat,
    encode_crc,
    escape,
    header_crc,
    object_stat,
    split,
)
from warmfs.filesystems.gcs._target import Target
from warmfs.plugins import FileStat
from warmfs.plugins._http import Body, Response
from warmfs.plugins._parts import Part
from warmfs.plugins._retry import may_have_landed

_HEADERS = {
    "cacheControl": "Cache-Control",
    "contentDisposition": "Content-Disposition",
    "contentEncoding": "Content-Encoding",
    "contentLanguage": "Content-Language",
    "contentType": "Content-Type",
    "customTime": "x-goog-custom-time",
    "storageClass": "x-goog-storage-class",
}
# Assembling can take several minutes. A store that keeps answering gets up to 1,000 s more.
_ASSEMBLY_SECONDS_PER_PART = 0.1


def send_intact(client: Client, path: str, send: Callable[[], Response]) -> Response:
    """Call `send`, and up to twice more while the store says that the bytes arrived damaged."""
    for _ in range(3):
        response = send()
        if response.ok or not isinstance(client.error(response, path), ChecksumError):
            break
    return response


class Multipart:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._client = target.client
        self._upload_id = ""

    def begin(self) -> bool:
        """False if this route cannot carry the write, or the store refuses it."""
        headers = self._headers()
        if self._target.generation is not None or self._target.attributes.md5 or headers is None:
            return False  # A multipart upload takes no preconditions, and its object has no MD5.
        response = self._client.retry.call(
            lambda: self._send("POST", {"uploads": ""}, b"", headers)
        )
        match = re.search(rb"<UploadId>([ -;=-~]+)</UploadId>", response.body)
        if response.ok and match:
            self._upload_id = html.unescape(match[1].decode())
        return bool(self._upload_id)

    def put_part(self, part: Part) -> str:
        query: Query = {"partNumber": part.number}
        headers = {"x-goog-hash": f"crc32c={encode_crc(part.crc)}"}

        def attempt() -> str:
            response = send_intact(
                self._client,
                self._target.path,
                lambda: self._send("PUT", query, part.pieces, headers),
            )
            self._check(response)
            if "etag" not in response.headers:
                raise not_acknowledged(self._client, self._target.path)
            if header_crc(response) not in (None, part.crc):
                raise TransientError(f"a part of {self._target.path!r} did not arrive intact")
            return response.headers["etag"]

        return self._client.retry.call(attempt)

    def complete(self, receipts: Sequence[str], size: int, crc: int) -> FileStat | None:
        """Return the new object, if the store has told its generation."""
        parts = "".join(
            f"<Part><PartNumber>{number}</PartNumber><ETag>{html.escape(etag, False)}</ETag></Part>"
            for number, etag in enumerate(receipts, 1)
        )
        body = f"<CompleteMultipartUpload>{parts}</CompleteMultipartUpload>".encode()
        path, began = self._target.path, time.monotonic()
        answered = in_doubt = False

        def attempt() -> FileStat | None:
            nonlocal answered, in_doubt
            try:
                response = self._send("POST", {}, body, {"Content-Type": "application/xml"}, size)
            except TransientError as error:
                answered = error.status is not None
                in_doubt |= may_have_landed(error)
                raise
            answered = True
            if response.status == 404 and in_doubt:
                # An upload completes only once, so a repeat cannot replace a newer object. An
                # earlier attempt has ended it, unless a lifecycle rule has.
                try:
                    seen = observe(self._client, path, began)
                except PermissionError:
                    message = "the upload has ended, and only a reader could tell how"
                    raise OSError(errno.EIO, message, path) from None
                if seen.resource and seen.shows({"size": size, "crc32c": encode_crc(crc)}):
                    return object_stat(path, seen.resource)
                if not seen.surely_since:
                    raise TransientError(f"the upload of {path!r} has ended, but does not show")
                return None
            self._check(response)
            if b"<Error>" in response.body:
                in_doubt = True
                raise TransientError(f"the store could not assemble {path!r}")
            if b"<CompleteMultipartUploadResult" not in response.body:
                raise not_acknowledged(self._client, path)
            if header_crc(response) not in (None, crc):
                raise self._target.damaged()
            stat = download_stat(path, response, size, None)
            return stat if stat.version else None

        retry = self._client.retry
        assembled_by = retry.clock() + _ASSEMBLY_SECONDS_PER_PART * len(receipts)
        while True:
            try:
                return retry.call(attempt)
            except TimeoutError:
                if not answered or retry.clock() >= assembled_by:
                    raise

    def cancel(self) -> None:
        if not self._upload_id:
            return  # Without an id, the request would delete the object itself.
        response = self._client.retry.call(lambda: self._send("DELETE", {}, b"", {}))
        if response.status != 404:
            self._check(response)

    def _check(self, response: Response) -> None:
        if response.status == 404:
            raise OSError(errno.EIO, "the store has dropped the upload", self._target.path)
        self._target.check(response)

    def _send(
        self,
        method: str,
        query: Query,
        body: Body | None,
        headers: Mapping[str, str],
        work: int | None = None,
    ) -> Response:
        path = self._target.path
        route = "".join(f"/{escape(name, path)}" for name in split(path))
        query = {**query, "uploadId": self._upload_id or None}
        if payer := self._client.payer():
            headers = {**headers, "x-goog-user-project": payer}
        return self._client.send(method, route, query, body, headers, work)

    def _headers(self) -> dict[str, str] | None:
        """The attributes as headers, or None if headers would alter them."""
        attributes = self._target.attributes
        fields = dict(attributes.fields)
        metadata = fields.pop("metadata", {})
        headers = {_HEADERS[name]: value for name, value in fields.items() if value is not None}
        headers |= {f"x-goog-meta-{key}": value for key, value in metadata.items()}
        if attributes.acl:
            headers["x-goog-acl"] = ACLS[attributes.acl]
        if attributes.kms_key_name:
            headers["x-goog-encryption-kms-key-name"] = attributes.kms_key_name
        plain = all(re.fullmatch(r"[a-z0-9._-]+", key) for key in metadata) and all(
            re.fullmatch(r"[!-~]([ -~]*[!-~])?", value) for value in headers.values()
        )
        return headers if plain else None
