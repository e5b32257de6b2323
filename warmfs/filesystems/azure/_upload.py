"""Writes of block blobs: one request for a small one, and otherwise blocks and then their list."""

import base64
import errno
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from warmfs.errors import FileChangedError
from warmfs.filesystems.azure._blobs import META, SETTINGS, quoted
from warmfs.filesystems.azure._client import Client, changed, error_code, os_error
from warmfs.filesystems.azure._reads import find, md5
from warmfs.plugins import WriteRequest
from warmfs.plugins.toolkit import Part, Response, repeat

# A blob's block ids must all have one length. This is the length of a UUID as text.
_ID_BYTES = 36
SHORTEST_ID = 12
"""Random ids of fewer bytes could collide."""
_MAX_BLOCK_BYTES = 4000 * 1024 * 1024
_UNSUPPORTED = (
    "cpk",
    "encryption_scope",
    "lease",
    "credential",
    "immutability_policy",
    "legal_hold",
)


def metadata_headers(metadata: Mapping[str, Any]) -> dict[str, str]:
    for name, value in metadata.items():
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            raise ValueError(f"the name of Azure metadata is letters, digits and _, not {name!r}")
        if not (isinstance(value, str) and value.isascii() and value.isprintable()):
            raise ValueError(f"the value of the metadata {name!r} must be printable ASCII text")
    return {META + name: value for name, value in metadata.items()}


def attribute_headers(options: Mapping[str, Any]) -> dict[str, str]:
    """For `content_type`, and for adlfs's `content_settings` and `metadata`."""
    for name in _UNSUPPORTED:
        if options.get(name) is not None:
            raise ValueError(f"{name} is not supported on Azure")
    given = options.get("content_settings") or {}  # A dict, or the SDK's ContentSettings.
    settings = {name: options.get(name) or given.get(name) for name in SETTINGS}
    headers = {f"x-ms-blob-{k.replace('_', '-')}": v for k, v in settings.items() if v}
    return headers | metadata_headers(options.get("metadata") or {})


def condition_headers(request: WriteRequest) -> dict[str, str]:
    if request.mode == "create":
        return {"if-none-match": "*"}
    return {} if request.if_version is None else {"if-match": quoted(request.if_version) or '""'}


def committed_blocks(client: Client, path: str) -> tuple[str, dict[str, int], list[str]]:
    """The blob's version, its blocks' sizes by id, and the ids in order."""
    reply = client.send("GET", path, {"comp": "blocklist", "blocklisttype": "committed"})
    blocks = client.document(reply, path, "BlockList").findall("CommittedBlocks/Block")
    ids = [block.findtext("Name", "") for block in blocks]
    sizes = {
        name: int(block.findtext("Size", "0")) for name, block in zip(ids, blocks, strict=True)
    }
    return quoted(reply.headers.get("etag", "")), sizes, ids


class BlockUpload:
    """The `Upload` of one version. Each block has a random id, so no writer commits another's.

    With `kept`, the new blocks follow those, and even a small write is a block.
    """

    def __init__(
        self, client: Client, request: WriteRequest, kept: Sequence[str] | None = None
    ) -> None:
        self._client, self._request, self._kept = client, request, kept
        self._headers = attribute_headers(request.options) | condition_headers(request)
        self._id_bytes = len(base64.b64decode(kept[0])) if kept else _ID_BYTES

    def put(self, part: Part) -> None:
        if self._kept is not None and part.size:
            return self.complete([self.put_part(part)], part.size, part.crc)
        client, path, digest = self._client, self._request.path, md5(*part.pieces)
        headers = self._headers | {"x-ms-blob-type": "BlockBlob", "content-md5": digest}
        reply, in_doubt = repeat(
            client.retry, lambda: client.send("PUT", path, {}, headers, part.pieces)
        )
        if in_doubt and reply.status in (409, 412):
            found = client.retry.call(lambda: find(client, path))
            if found and found.details.get("content_settings", {}).get("content_md5") == digest:
                return None
        return self._check(reply)

    def begin(self) -> bool:
        return True

    def put_part(self, part: Part) -> str:
        client, path = self._client, self._request.path
        if part.size > _MAX_BLOCK_BYTES:
            raise OSError(errno.EFBIG, f"a blob cannot be written beyond {part.offset} bytes", path)
        headers = {"content-md5": md5(*part.pieces)}

        def send() -> tuple[str, Response]:
            block = base64.b64encode(os.urandom(self._id_bytes)).decode()
            query = {"comp": "block", "blockid": block}
            return block, client.retry.call(
                lambda: client.send("PUT", path, query, headers, part.pieces)
            )

        block, reply = send()
        if error_code(reply) == "InvalidBlobOrBlock":
            self._id_bytes = client.retry.call(self._others_id_bytes)
            block, reply = send()
        client.check(reply, path, 201)
        return block

    def _others_id_bytes(self) -> int:
        """The length of the ids that another program has given this blob's blocks."""
        client, path = self._client, self._request.path
        reply = client.send("GET", path, {"comp": "blocklist", "blocklisttype": "all"})
        blocks = client.document(reply, path, "BlockList")
        name = blocks.findtext("UncommittedBlocks/Block/Name") or blocks.findtext("*/Block/Name")
        length = len(base64.b64decode(name)) if name else _ID_BYTES
        if length < SHORTEST_ID:
            problem = "another program's blocks have ids too short to be unique; delete the blob"
            raise OSError(errno.EBUSY, problem, path)
        return length

    def complete(self, receipts: Sequence[str], size: int, crc: int) -> None:
        client, path = self._client, self._request.path
        blocks = "".join(f"<Latest>{block}</Latest>" for block in (*(self._kept or ()), *receipts))
        body = f'<?xml version="1.0" encoding="utf-8"?><BlockList>{blocks}</BlockList>'.encode()
        # Without a type of its own, the blob must not get that of this request.
        headers = {"x-ms-blob-content-type": "application/octet-stream"} | self._headers
        reply, in_doubt = repeat(
            client.retry, lambda: client.send("PUT", path, {"comp": "blocklist"}, headers, body)
        )
        if in_doubt and not reply.ok:
            with suppress(FileNotFoundError):
                if receipts[-1] in client.retry.call(lambda: committed_blocks(client, path))[1]:
                    return
        self._check(reply)

    def cancel(self) -> None:
        """Blocks cannot be removed. The service drops them at the next write, or after a week."""

    def _check(self, reply: Response) -> None:
        request, code = self._request, error_code(reply)
        # Whoever publishes a blob discards all blocks that are waiting to become part of it.
        was_overtaken = code == "InvalidBlockList"
        if request.mode == "create" and (was_overtaken or code == "ConditionNotMet"):
            raise os_error(errno.EEXIST, request.path)
        if request.if_version is not None and (was_overtaken or code == "BlobNotFound"):
            raise changed(request.path)
        if was_overtaken:
            raise FileChangedError(
                f"{request.path!r} was not written: another write to it ended during this one"
            )
        self._client.check(reply, request.path, 201)
