"""Appends, which replace an object with its old bytes followed by the new ones."""

import io
import tempfile
from collections.abc import Iterator
from typing import IO

from warmfs._util.checksums import CRCS
from warmfs.errors import (
    FileChangedError,
    TransientError,
    changed,
)
from warmfs.filesystems.s3._client import Client
from warmfs.filesystems.s3._conditions import ABSENT, head
from warmfs.filesystems.s3._objects import from_headers, quoted, version_of
from warmfs.filesystems.s3._options import (
    Params,
)
from warmfs.filesystems.s3._source import CopySource, inherited_params
from warmfs.filesystems.s3._tags import has_tags, tags_to_keep
from warmfs.filesystems.s3._upload import S3Upload, S3Writer
from warmfs.plugins import FileStat, Writer, WriteRequest
from warmfs.plugins._parts import BUFFER_SIZE

# Every part but the last must have this size, so a smaller object is appended to by download.
_MIN_PART_BYTES = 5 * 1024 * 1024
# Competing appends succeed one after another, so the pause between attempts stops growing early.
_MAX_APPEND_BACKOFF = 4


class Appender(Writer):
    """S3 cannot extend an object, so this replaces it, on condition that nobody else has.

    What is written is kept until the commit, since losing that race means sending it again.
    """

    def __init__(self, client: Client, request: WriteRequest, params: Params) -> None:
        self.result: FileStat | None = None
        """As `S3Writer.result`. After an append of nothing, the version that was there."""
        self._client = client
        self._request = request
        self._params = params
        # Not a SpooledTemporaryFile, whose finaliser can swallow a KeyboardInterrupt.
        self._added: IO[bytes] = io.BytesIO()
        self._size = 0

    def write(self, data: memoryview) -> None:
        if isinstance(self._added, io.BytesIO) and self._size + len(data) > BUFFER_SIZE:
            held = self._added.getbuffer()
            # Unbuffered, so that a forked child has nothing to flush into it.
            self._added = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            self._keep(held)
        self._keep(data)
        self._size += len(data)

    def _keep(self, data: memoryview) -> None:
        while data:
            data = data[self._added.write(data) :]

    def commit(self) -> None:
        retry, path = self._client.retry, self._request.path
        give_up, losses = retry.clock() + retry.deadline, 0
        while True:
            try:
                self._try()
                break
            except (FileChangedError, FileExistsError):
                if self._request.if_version is not None:
                    raise
                losses += 1
                if losses > 1 and retry.clock() >= give_up:
                    raise retry._expired(f"other writers kept changing {path!r}") from None
                retry.sleep(retry._pause(min(losses, _MAX_APPEND_BACKOFF)))
        self._added.close()

    def abort(self) -> None:
        self._added.close()

    def _try(self) -> None:
        client, path, wanted = self._client, self._request.path, self._request.if_version
        found = head(client, path, self._params)
        old = CopySource(path, found["ETag"], found["ContentLength"]) if found else None
        if wanted is not None and (
            old is None or quoted(wanted) not in (old.etag, version_of(old.etag, old.size))
        ):
            raise changed(path)
        first: Params = {}
        if found is None or old is None:
            upload = S3Upload(client, path, self._params, ABSENT, may_repeat=True)
        elif not self._size:
            self.result = _describe(path, found)
            return
        else:
            by_copy = old.size >= _MIN_PART_BYTES and not client.equal_parts
            if old.size and not by_copy:
                first = self._download(old, 0)
            is_tagged, tags = has_tags(found, first or found), None
            # A HEAD may not show that there are tags, so without a GET, ask for them.
            if is_tagged or not first:
                tags = tags_to_keep(client, path, None, self._params, is_tagged)
            upload = S3Upload(
                client,
                path,
                inherited_params(client, found, self._params, in_place=True),
                old.etag,
                base=old if by_copy else None,
                may_repeat=wanted is None,
                old_tags=tags,
            )
        writer = S3Writer(upload)
        try:
            for piece in self._content(old, first):
                writer.write(memoryview(piece))
            writer.commit()
            self.result = writer.result
        finally:
            writer.abort()

    def _content(self, old: CopySource | None, first: Params) -> Iterator[bytes]:
        """The old bytes, if `first` has begun their download, and then the new."""
        if old and first:
            yield first["Body"]
            for start in range(BUFFER_SIZE, old.size, BUFFER_SIZE):
                yield self._download(old, start)["Body"]
        self._added.seek(0)
        while piece := self._added.read(min(self._size, BUFFER_SIZE)):
            yield piece

    def _download(self, old: CopySource, start: int) -> Params:
        client, stop = self._client, min(start + BUFFER_SIZE, old.size)
        params: Params = {} if client.options.local_expiry_check else {"IfMatch": old.etag}
        if stop - start < old.size:
            params["Range"] = f"bytes={start}-{stop - 1}"
        elif client.asks_crc:
            params["ChecksumMode"] = "ENABLED"  # Damage here would become part of the object.

        def get() -> Params:
            try:
                reply: Params = client.call("GetObject", old.path, self._params, **params)
            except FileNotFoundError:
                raise changed(old.path) from None
            if reply["ETag"] != old.etag:
                raise changed(old.path)
            if len(reply["Body"]) != stop - start:
                raise TransientError(f"the store sent the wrong range of {old.path!r}")
            # botocore checks CRC32C and CRC64NVME only where awscrt is installed.
            expected = _describe(old.path, reply, old.size).checksum
            if expected and CRCS[expected.algorithm].extend(reply["Body"], 0) != expected.value:
                raise TransientError(f"{old.path!r} does not match its checksum")
            return reply

        return client.retry.call(get)


def _describe(path: str, reply: Params, size: int | None = None) -> FileStat:
    size = reply["ContentLength"] if size is None else size
    return from_headers(path, reply["ResponseMetadata"]["HTTPHeaders"], size, partial=True)
