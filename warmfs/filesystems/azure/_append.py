"""Appends: whole or nothing, and at the blob's end as it is when the file is closed."""

import base64
import errno
import os
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain

from warmfs.errors import FileChangedError, TransientError, UnsupportedError
from warmfs.filesystems.azure._blobs import quoted
from warmfs.filesystems.azure._client import Client, changed, os_error
from warmfs.filesystems.azure._reads import look_up, md5, read
from warmfs.filesystems.azure._upload import (
    SHORTEST_ID,
    BlockUpload,
    attribute_headers,
    committed_blocks,
)
from warmfs.plugins import FileStat, ReadRequest, Writer, WriteRequest
from warmfs.plugins.toolkit import PartWriter, repeat

_STEP = 8 * 1024 * 1024
# A blob has at most 50,000 blocks, and one write adds up to 10,000.
_MAX_KEPT_BLOCKS = 40_000
_MAX_APPEND_BLOCK = 100 * 1024 * 1024


class AppendWriter(Writer):
    """Appends to a blob.

    The bytes wait on the local disk, since another writer's commit discards the blocks that were
    sent before it, and they then have to be sent again.
    """

    def __init__(self, client: Client, request: WriteRequest) -> None:
        attribute_headers(request.options)  # A bad option fails now, and not at the close.
        self._client, self._request = client, request
        # Unbuffered, so that a forked child's copy writes nothing when it goes.
        self._spool = tempfile.TemporaryFile(prefix="warmfs-", buffering=0)  # noqa: SIM115
        self._size = 0

    def write(self, data: memoryview) -> None:
        while data:
            count = self._spool.write(data)
            self._size, data = self._size + count, data[count:]

    def commit(self) -> None:
        self._client.retry.call(self._attempt)
        self.abort()

    def abort(self) -> None:
        self._spool.close()

    def _attempt(self) -> None:
        request = self._request
        old, reply = None, None
        with suppress(FileNotFoundError):
            old, reply = look_up(self._client, request.path)
        if request.if_version is not None and quoted(request.if_version) != (old and old.version):
            raise changed(request.path)
        if old and old.is_dir:
            raise os_error(errno.EISDIR, request.path)
        try:
            if old is None:
                self._publish(replace(request, mode="create"), [], iter(()))
            elif self._size and reply and reply.headers.get("x-ms-blob-type") == "AppendBlob":
                self._to_append_blob(old)
            elif self._size:
                self._to_block_blob(old)
        except (FileChangedError, FileExistsError):
            raise TransientError(f"another write to {request.path!r} came in between") from None

    def _to_block_blob(self, old: FileStat) -> None:
        """Commit the old blocks and the new ones.

        If the old blocks cannot be reused, the blob's bytes are downloaded and sent again.
        """
        try:
            version, sizes, ids = committed_blocks(self._client, old.path)
        except FileNotFoundError:
            raise changed(old.path) from None
        if version != old.version:
            raise changed(old.path)
        usable = 0 < len(ids) <= _MAX_KEPT_BLOCKS and len(base64.b64decode(ids[0])) >= SHORTEST_ID
        usable = usable and sum(sizes[each] for each in ids) == old.size
        options = {**old.details, **self._request.options}
        request = WriteRequest(old.path, "overwrite", old.version, options)
        self._publish(
            request, ids if usable else [], self._stored(old, 0, 0 if usable else old.size)
        )

    def _publish(self, request: WriteRequest, kept: list[str], before: Iterator[bytes]) -> None:
        writer = PartWriter(BlockUpload(self._client, request, kept))
        try:
            for data in chain(before, self._spooled()):
                writer.write(memoryview(data))
            writer.commit()
        finally:
            writer.abort()

    def _to_append_blob(self, old: FileStat) -> None:
        """Add to an append blob, as adlfs makes them. Only a single block is added atomically."""
        if self._size > _MAX_APPEND_BLOCK:
            raise UnsupportedError(f"{old.path!r} is an append blob: add at most 100 MiB at a time")
        client, data = self._client, b"".join(self._spooled())
        headers = {"if-match": old.version, "content-md5": md5(data)}
        send = partial(client.send, "PUT", old.path, {"comp": "appendblock"}, headers, data)
        reply, in_doubt = repeat(client.retry, send)
        if in_doubt and reply.status == 412:

            def has_landed() -> bool:
                try:
                    now = look_up(client, old.path)[0]
                    return b"".join(self._stored(now, old.size, old.size + len(data))) == data
                except FileChangedError as error:
                    raise TransientError(str(error)) from None

            if client.retry.call(has_landed):
                return
        client.check(reply, old.path, 201)

    def _spooled(self) -> Iterator[bytes]:
        return (os.pread(self._spool.fileno(), _STEP, at) for at in range(0, self._size, _STEP))

    def _stored(self, stat: FileStat, start: int, stop: int) -> Iterator[bytes]:
        """Download a range of the blob. It is verified, since any damage would be written back."""
        for at in range(start, min(stop, stat.size), _STEP):
            sink = _Collector()
            request = ReadRequest(stat.path, at, min(at + _STEP, stop), stat.version)
            read(self._client, request, sink, verify=True)
            yield bytes(sink.data)


class _Collector:
    wanted = True

    def __init__(self) -> None:
        self.data = bytearray()

    def begin(self, stat: FileStat) -> None:
        pass

    def write(self, data: bytes | bytearray | memoryview) -> None:
        self.data += data
