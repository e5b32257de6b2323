"""Appends: upload a temporary object, then compose the file with it."""

import logging
import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from warmfs._util.checksums import CRCS, crc32c
from warmfs.errors import FileChangedError, TransientError, changed
from warmfs.filesystems.gcs._changes import ABSENT, delete, inherited
from warmfs.filesystems.gcs._client import is_missing_bucket
from warmfs.filesystems.gcs._download import Downloader
from warmfs.filesystems.gcs._options import Attributes
from warmfs.filesystems.gcs._replies import found_object
from warmfs.filesystems.gcs._resources import (
    APPEND_LOG,
    Resource,
    decode_crc,
    encode_crc,
    object_route,
    object_stat,
    split,
)
from warmfs.filesystems.gcs._target import Target
from warmfs.filesystems.gcs._upload import ObjectUpload
from warmfs.plugins import FileStat, ReadRequest
from warmfs.plugins._parts import Part
from warmfs.plugins._retry import may_have_landed

_log = logging.getLogger("warmfs.gcs")

# How many appends an object's metadata records. They take under 2 KiB of the 8 KiB allowed.
_LOG_LENGTH = 48
_METADATA_BYTES = 8 * 1024


class _Digest:
    """A sink that keeps only the size and the CRC32C of what it is given."""

    wanted = True
    crc = size = 0

    def begin(self, stat: FileStat) -> None:
        pass

    def write(self, data: bytes | bytearray | memoryview) -> None:
        self.crc = crc32c(data, self.crc)
        self.size += len(data)


class AppendUpload:
    """The `Upload` that adds to an object.

    Each compose requires the generation that it extends, so only one append wins each, and the
    losers try again. The winner notes that generation and a random name of its own in the object's
    metadata. After a lost reply this tells who won, even among appends of the same bytes.
    """

    def __init__(self, target: Target) -> None:
        self._target = target
        self._client = target.client
        self._name = secrets.token_hex(8)
        self._temporary = f"{target.path.rpartition('/')[0]}/.warmfs-append-{self._name}"
        self._upload: ObjectUpload | None = None
        self.result: FileStat | None = None

    def put(self, part: Part) -> None:
        base = self._client.retry.call(self._base)
        if base is None:
            with suppress(FileExistsError):
                attributes = self._target.attributes.typed(self._target.path)
                target = replace(self._target, attributes=attributes, generation=ABSENT)
                creation = ObjectUpload(target)
                creation.put(part)
                self.result = creation.result
                return
            base = self._client.retry.call(self._base)
        if base is not None and not part.size:
            self.result = object_stat(self._target.path, base)
            return
        upload = self._stage(base)
        self._append(lambda: upload.put(part), part.size, part.crc)

    def begin(self) -> bool:
        self._upload = self._stage(self._client.retry.call(self._base))
        return self._upload.begin()

    def put_part(self, part: Part) -> str:
        assert self._upload is not None
        return self._upload.put_part(part)

    def complete(self, receipts: Sequence[str], size: int, crc: int) -> None:
        upload = self._upload
        assert upload is not None
        self._append(lambda: upload.complete(receipts, size, crc), size, crc)

    def cancel(self) -> None:
        if self._upload is not None:
            self._upload.cancel()

    def _current(self) -> Resource | None:
        response = self._client.look_up(self._target.path)
        if response.status == 404 and not is_missing_bucket(response):
            return None
        return found_object(self._client, response, self._target.path)

    def _base(self) -> Resource | None:
        return self._required(self._current())

    def _required(self, base: Resource | None) -> Resource | None:
        if self._target.generation not in (None, _generation(base)):
            raise changed(self._target.path)
        return base

    def _key(self, base: Resource | None) -> str | None:
        """The KMS key for the new object: the user's choice, or else the one that it has now."""
        current = str((base or {}).get("kmsKeyName") or "").partition("/cryptoKeyVersions/")[0]
        return self._target.attributes.kms_key_name or current or None

    def _stage(self, base: Resource | None) -> ObjectUpload:
        fields = {"contentType": "application/octet-stream"}
        if base is not None and "storageClass" in base:
            # The sources of a compose must all have the same storage class.
            fields["storageClass"] = base["storageClass"]
        attributes = Attributes(fields, kms_key_name=self._key(base))
        return ObjectUpload(Target(self._client, self._temporary, attributes))

    def _append(self, publish_temporary: Callable[[], None], size: int, crc: int) -> None:
        unanswered: list[Resource | None] = []

        def attempt() -> None:
            base = self._current()
            if any(self._has_landed(earlier, base, size, crc) for earlier in unanswered):
                if base and "".join(_entries(base)[-1:]).endswith(f":{self._name}"):
                    self.result = object_stat(self._target.path, base)
                return
            unanswered[:] = [old for old in unanswered if _generation(old) == _generation(base)]
            unanswered.append(self._required(base))
            try:
                self.result = self._compose(base, size, crc)
            except TransientError as error:
                if not may_have_landed(error):
                    unanswered.pop()
                raise
            unanswered.pop()
            if self.result is None:
                raise TransientError(f"another writer got to {self._target.path!r} first")

        try:
            publish_temporary()
            self._client.retry.call(attempt)
            self._remove_temporary()  # Inside the `try`, so that an interrupt here repeats it.
        except BaseException:
            self._remove_temporary()
            raise

    def _remove_temporary(self) -> None:
        try:
            delete(self._client, self._temporary)
        except FileNotFoundError:
            pass
        except OSError as error:
            _log.warning("could not remove %r: %s", self._temporary, error)

    def _compose(self, base: Resource | None, size: int, crc: int) -> FileStat | None:
        """The new object, or None if the current one is no longer `base`."""
        path, attributes = self._target.path, self._target.attributes
        sources = [{"name": split(self._temporary)[1]}]
        if base is None:
            fields = inherited({}, attributes.typed(path))
        else:
            fields = inherited(base, attributes)
            sources.insert(0, {"name": split(path)[1], "generation": base["generation"]})
            if base.get("crc32c"):
                whole = CRCS["crc32c"].combine(decode_crc(base["crc32c"]), crc, size)
                fields["crc32c"] = encode_crc(whole)
        entries = [*_entries(base), f"{_generation(base)}:{self._name}"]
        _add_log(fields["metadata"], entries[-_LOG_LENGTH:])
        query = {
            "ifGenerationMatch": _generation(base),
            "ifMetagenerationMatch": None if base is None else base.get("metageneration"),
            "destinationPredefinedAcl": attributes.acl,
            "kmsKeyName": self._key(base),
        }
        body = {"sourceObjects": sources, "destination": fields}
        response = self._client.send("POST", f"{object_route(path)}/compose", query, body)
        if response.status in (404, 409, 412):
            return None
        return self._target.published(response)

    def _has_landed(self, base: Resource | None, now: Resource | None, size: int, crc: int) -> bool:
        """Whether the unanswered attempt to extend `base` is part of what is there `now`."""
        if now is None or _generation(now) == _generation(base):
            return False
        entries = _entries(now)
        if f"{_generation(base)}:{self._name}" in entries:
            return True
        if any(entry.startswith(f"{_generation(base)}:") for entry in entries):
            return False
        # Another tool has removed the log, or later appends have pushed the entry out. So compare
        # the bytes instead.
        start, digest = base["size"] if base else 0, _Digest()
        version = object_stat(self._target.path, now).version
        try:
            request = ReadRequest(self._target.path, start, start + size, version)
            Downloader(self._client).read(request, digest)
        except FileChangedError as error:
            raise TransientError(str(error)) from None
        return (digest.size, digest.crc) == (size, crc)


def _add_log(metadata: dict[str, str], entries: list[str]) -> None:
    """Add as many of the latest entries as the user's own metadata leaves room for."""
    taken = sum(len(f"{key}{value}".encode(errors="replace")) for key, value in metadata.items())
    while entries and taken + len(APPEND_LOG + " ".join(entries)) > _METADATA_BYTES:
        entries = entries[1:]
    if entries:
        metadata[APPEND_LOG] = " ".join(entries)


def _generation(resource: Resource | None) -> str:
    return ABSENT if resource is None else str(resource["generation"])


def _entries(resource: Resource | None) -> list[str]:
    return str(((resource or {}).get("metadata") or {}).get(APPEND_LOG, "")).split()
