"""One new version of an object: a PUT, or a multipart upload that may begin with a copy."""

import errno
import hashlib
import itertools
import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from warmfs._util.checksums import CRCS
from warmfs._util.pool import Pool
from warmfs.errors import ChecksumError, TransientError, changed, os_error
from warmfs.filesystems.s3._client import Client
from warmfs.filesystems.s3._conditions import ABSENT, head, send_if
from warmfs.filesystems.s3._errors import BAD_CHECKSUM, CONFLICT, NO_UPLOAD, RefusalError
from warmfs.filesystems.s3._objects import (
    WRITES,
    decode_crc,
    encode_crc,
    from_write,
)
from warmfs.filesystems.s3._options import Params
from warmfs.filesystems.s3._source import CopySource, is_source_gone
from warmfs.filesystems.s3._tags import report_loss, restore_tags
from warmfs.filesystems.s3._wire import Pieces, content_md5
from warmfs.plugins import FileStat
from warmfs.plugins._parts import (
    BUFFER_SIZE,
    MAX_PARTS,
    Part,
    PartWriter,
    split_part,
)
from warmfs.plugins._shield import shielded

# How many appends by others may land between a lost reply and its check. Each takes 12 of the
# 2,048 bytes that an object's metadata may have.
_HISTORY = 32

_pool = Pool("warmfs-s3-copy", 16, inner=True)


def history(found: Params | None) -> list[str]:
    """The marks of the latest conditional writes that built this object."""
    return list(found.get("Metadata", {}).get(WRITES, "").split()) if found else []


def _etag_of_parts(etags: Sequence[str]) -> str | None:
    """The ETag that S3 gives an object made of these parts, unless it is encrypted."""
    try:
        joined = b"".join(bytes.fromhex(etag.strip('"')) for etag in etags)
    except ValueError:
        return None
    return f'"{hashlib.md5(joined, usedforsecurity=False).hexdigest()}-{len(etags)}"'


class S3Upload:
    """The `Upload` of one new version of an object.

    `expect` is the ETag that the object must have at the commit, `ABSENT`, or None for any. The new
    object starts with a copy of `base`, if that is given.

    A conditional write adds a random mark to the object's metadata, after the marks of the writes
    that it builds on. When a reply is lost, the mark tells this write's success from that of
    another writer with the same bytes. If another writer's object is there instead, it may have
    replaced ours, so the outcome is unknown. That raises its own error, unless `may_repeat` says
    that the caller can treat it as a failed condition.

    `old_tags` are those of the object that this one is built from, as a query string.
    """

    def __init__(
        self,
        client: Client,
        path: str,
        params: Params,
        expect: str | None = None,
        *,
        base: CopySource | None = None,
        may_repeat: bool = False,
        old_tags: str | None = None,
    ) -> None:
        self.result: FileStat | None = None
        """The version that was made, once it is published."""
        self._old_tags = old_tags
        self._cancelled = False
        self._may_repeat = may_repeat
        self._client = client
        self._path = path
        self._params = params = {**client.options.params, **params}
        self._expect = expect
        self._base = base
        self._earlier = history(params)
        self._mark = secrets.token_urlsafe(8)
        # What a completed upload in parts should have.
        self._etag: str | None = None
        self._sent_crc: str | None = None
        if expect is not None:
            marks = " ".join([*self._earlier, self._mark][-_HISTORY:])
            params["Metadata"] = {**params.get("Metadata", {}), WRITES: marks}
        self._algorithm = params.get("ChecksumAlgorithm", "CRC32").upper()
        self._crc_name = f"Checksum{self._algorithm}"
        self.checksum = self._algorithm.lower()
        self.crc = CRCS[self.checksum]
        self._with_crc = client.sends_crc
        self._whole_crc = False
        self._id: str | None = None
        self._copied: list[tuple[Params, int]] = []
        self._part_crcs: dict[int, str] = {}

    def put(self, part: Part) -> None:
        if self._base:
            try:
                self.begin()
                self.complete([self.put_part(part)] if part.size else [], part.size, part.crc)
            except BaseException:
                with suppress(OSError):
                    self.cancel()
                raise
            return

        def send(condition: Params) -> Any:
            return self._or_without_crc(
                lambda: self._with_tags("PutObject", **self._body(part), **condition)
            )

        self._publish(send, part.size)

    def begin(self) -> bool:
        def start() -> None:
            self._abort()  # An earlier attempt, with a CRC, may have left an upload.
            # Shielded, so that no interrupt comes between the store's reply and saving the upload's
            # id.
            shielded(self._create)
            if self._base:
                self._copy(self._base)

        self._or_without_crc(start)
        return True

    def _create(self) -> None:
        asked = {"ChecksumAlgorithm": self._algorithm, "ChecksumType": "FULL_OBJECT"}

        def create() -> None:
            if not self._cancelled:
                reply = self._with_tags(
                    "CreateMultipartUpload", **(asked if self._with_crc else {})
                )
                self._id = reply["UploadId"]
                self._whole_crc = self._with_crc and reply.get("ChecksumType") == "FULL_OBJECT"

        self._client.retry.call(create)
        if self._cancelled:  # The caller was interrupted, and has left.
            self._abort()

    def put_part(self, part: Part) -> str:
        """The receipt has a line for each of the store's parts."""
        if not self._client.equal_parts:
            return self._send_part(len(self._copied) + part.number, part)
        # The writer's parts grow, so they are cut back to the size of the first.
        if part.offset + part.size > (limit := MAX_PARTS * BUFFER_SIZE):
            message = f"With parts of equal size, a file can have at most {limit:,} bytes"
            raise OSError(errno.EFBIG, message, self._path)
        etags = []
        for small in split_part(part, self.crc):
            etags.append(self._send_part(small.offset // BUFFER_SIZE + 1, small))
        return "\n".join(etags)

    def _send_part(self, number: int, part: Part) -> str:
        def send() -> Any:
            return self._call(
                "UploadPart", UploadId=self._id, PartNumber=number, **self._body(part)
            )

        reply = self._client.retry.call(send)
        # A store that keeps checksums wants them again at the end; one that doesn't may object.
        if self._with_crc and (self._whole_crc or self._crc_name in reply):
            self._part_crcs[number] = encode_crc(part.crc, self.crc.size)
        return str(reply["ETag"])

    def complete(self, receipts: Sequence[str], size: int, crc: int) -> None:
        parts = [part for part, _ in self._copied]
        etags = [etag for receipt in receipts for etag in receipt.split("\n")]
        for number, etag in enumerate(etags, len(parts) + 1):
            parts.append({"PartNumber": number, "ETag": etag})
            if number in self._part_crcs:
                parts[-1][self._crc_name] = self._part_crcs[number]
        self._etag = _etag_of_parts([part["ETag"] for part in parts])
        total = size + (self._base.size if self._base else 0)
        params: Params = {"UploadId": self._id, "MultipartUpload": {"Parts": parts}}
        if self._whole_crc and (start := self._copied_crc()) is not None:
            self._sent_crc = encode_crc(self.crc.combine(start, crc, size), self.crc.size)
            params[self._crc_name] = self._sent_crc
            params.update(ChecksumType="FULL_OBJECT", MpuObjectSize=total)

        def send(condition: Params) -> Any:
            return self._call("CompleteMultipartUpload", work=total, **params, **condition)

        self._publish(send, total)
        self._id = None
        if self.result:
            tags = self._params.get("Tagging", self._old_tags)
            revision = self.result.details["VersionId"]
            restore_tags(self._client, self._path, revision, self._params, tags)

    def cancel(self) -> None:
        self._cancelled = True
        self._abort()

    def _abort(self) -> None:
        if (upload := self._id) is None:
            return
        try:
            self._client.retry.call(lambda: self._call("AbortMultipartUpload", UploadId=upload))
        except OSError as error:
            self._id = None
            if RefusalError.behind(error).code != NO_UPLOAD:
                raise
        self._id = None  # An interrupt skips this line, so that the next call tries again.

    def _call(self, operation: str, **params: Any) -> Any:
        reply = self._client.call(operation, self._path, self._params, **params)
        if self._crc_name in reply or "ChecksumAlgorithm" in reply:
            self._client.checks_crc = True
        return reply

    def _with_tags(self, operation: str, **params: Any) -> Any:
        """Call the operation with the old tags, or without them if the caller may not set tags."""
        if not self._old_tags:
            return self._call(operation, **params)
        with suppress(PermissionError):
            return self._call(operation, **params, Tagging=self._old_tags)
        if "Body" in params:
            params["Body"].seek(0)
        reply = self._call(operation, **params)
        self._old_tags = None
        report_loss(self._path, "keeping them needs s3:PutObjectTagging")
        return reply

    def _body(self, part: Part) -> Params:
        client = self._client
        body: Params = {"Body": Pieces(part.pieces)}
        if self._with_crc:
            body["ChecksumAlgorithm"] = self._algorithm
            body[self._crc_name] = encode_crc(part.crc, self.crc.size)
        # Without TLS, nothing would guard the bytes on their way to a store that ignores CRCs.
        if not self._with_crc or (client.url.startswith("http:") and not client.checks_crc):
            body["ContentMD5"] = content_md5(part.pieces)
        return body

    def _or_without_crc(self, send: Callable[[], Any]) -> Any:
        """Call `send`, and again without a CRC if the store is too old to accept one."""
        try:
            return send()
        except OSError as error:
            refusal = RefusalError.behind(error)
            about_crc = refusal.status == 400 and "checksum" in refusal.message.lower()
            if isinstance(error, TransientError) or not self._with_crc:
                raise
            if not (about_crc or refusal.status == 501):
                raise
        self._with_crc = False
        reply = send()
        if self._base is None:  # With a base, the store may be refusing CRCs for copied parts only.
            self._client.sends_crc = False
        return reply

    def _copy(self, source: CopySource) -> None:
        bounds = source.part_bounds()
        shared = source.params(self._params)

        def copy(job: tuple[int, tuple[int, int]]) -> tuple[Params, int]:
            number, (start, stop) = job
            size = stop - start
            params: Params = {"UploadId": self._id, "PartNumber": number}
            if len(bounds) > 2:  # S3 refuses any range of a small source.
                params["CopySourceRange"] = f"bytes={start}-{stop - 1}"
            result = self._client.retry.call(
                lambda: self._client.call("UploadPartCopy", self._path, shared, size, **params)
            )["CopyPartResult"]
            part = {name: result[name] for name in ("ETag", self._crc_name) if result.get(name)}
            return part | {"PartNumber": number}, size

        try:
            self._copied = list(_pool.map(copy, enumerate(itertools.pairwise(bounds), 1), 16))
        except OSError as error:
            if is_source_gone(error):
                raise changed(source.path) from None
            raise
        # A source that is unchanged after the last part was unchanged for all of them. An append's
        # source is its target, which the commit checks.
        is_append = (source.path, source.etag) == (self._path, self._expect)
        if not (self._client.copies_faithfully or is_append):
            source.head(self._client, self._params)

    def _copied_crc(self) -> int | None:
        whole = 0
        for part, size in self._copied:
            if (crc := decode_crc(part.get(self._crc_name, ""), self.crc.size)) is None:
                return None
            whole = self.crc.combine(whole, crc, size)
        return whole

    def _publish(self, send: Callable[[Params], Any], size: int) -> None:
        """Repeat the request that commits until its outcome is known."""
        in_doubt = conflicted = False
        only_throttled = True

        def attempt() -> Any:
            nonlocal in_doubt, conflicted, only_throttled
            try:
                return send_if(self._client, self._path, self._params, self._expect, send)
            except TransientError as error:
                refusal = RefusalError.behind(error)
                if self._id is not None and refusal.code in BAD_CHECKSUM:
                    # The parts are stored already, so asking again would change nothing.
                    raise ChecksumError(
                        f"the parts of {self._path!r} do not add up to its checksum"
                    ) from None
                if refusal.code != CONFLICT:
                    # A request that was refused with a 4xx, or never sent, has done nothing.
                    if error.sent and not 400 <= refusal.status < 500:
                        in_doubt = True
                        only_throttled &= error.throttled
                elif self._id is not None:
                    # S3 will not complete this upload after a conflict.
                    conflicted = True
                    raise OSError(errno.EBUSY, "Another write got in the way", self._path) from None
                raise

        try:
            with self._client.overlaps.guarding(self._path):
                self._record(self._client.retry.call(attempt), size)
        except OSError as error:
            refusal = RefusalError.behind(error)
            beaten = self._expect is not None and (conflicted or is_source_gone(error))
            gone = refusal.code == NO_UPLOAD
            if in_doubt and (beaten or gone) and (found := self._landed()) is not None:
                self._record(found, size)
                with suppress(OSError):
                    self.cancel()
                return
            if not beaten:
                raise
            if not (only_throttled or self._may_repeat):
                message = "A reply was lost, and another write hides whether it worked"
                raise OSError(errno.EIO, message, self._path) from None
            # A conflict can also be with a delete, and then nothing exists.
            if self._expect == ABSENT and (
                not conflicted or head(self._client, self._path, self._params)
            ):
                raise os_error(errno.EEXIST, self._path) from None
            raise changed(self._path) from None

    def _record(self, reply: Params, size: int) -> None:
        # Ceph 16 leaves the ETag of a completed upload empty.
        if "ETag" in reply and (etag := reply["ETag"] or self._etag):
            self.result = from_write(self._path, size, etag, reply.get("VersionId"))

    def _landed(self) -> Params | None:
        """The object's description, if an attempt whose reply was lost has taken effect.

        It is empty if another writer has appended since.
        """
        if self._expect is None:
            # Without a condition, it is enough that the object holds what we sent.
            asked = {"ChecksumMode": "ENABLED"} if self._sent_crc else {}
            found = head(self._client, self._path, self._params, **asked) or {}
            same_crc = self._sent_crc is not None and found.get(self._crc_name) == self._sent_crc
            same_etag = self._etag is not None and found.get("ETag") == self._etag
            return found if same_crc or same_etag else None
        latest = head(self._client, self._path, self._params)
        marks = history(latest)
        if self._mark in marks:
            return latest if marks[-1] == self._mark else {}
        if len(marks) >= _HISTORY and not set(marks) & set(self._earlier):
            raise OSError(
                errno.EIO, "A reply was lost, and later appends hide whether it worked", self._path
            )
        return None


class S3Writer(PartWriter):
    def __init__(self, upload: S3Upload) -> None:
        super().__init__(upload, upload.checksum)
        self._s3_upload = upload

    @property
    def result(self) -> FileStat | None:
        """After `commit`, the version that it made, with `VersionId` in its details.

        None before, and if the reply was lost and another write has followed.
        """
        return self._s3_upload.result
