"""The existing object that a copy or an append builds a new one from."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from warmfs.errors import changed
from warmfs.filesystems.s3._client import Client
from warmfs.filesystems.s3._conditions import head
from warmfs.filesystems.s3._errors import RefusalError
from warmfs.filesystems.s3._objects import WRITES, quoted, split, version_of
from warmfs.filesystems.s3._options import (
    CONTENT_PARAMS,
    CUSTOMER_KEY_PARAMS,
    ENCRYPTION_PARAMS,
    Params,
)
from warmfs.plugins._parts import MAX_PART_BYTES

COPY_PART_BYTES = 256 * 1024 * 1024
# Leaves most of the 10,000 part numbers for what is appended.
_COPY_PARTS = 1000


class CopySource(NamedTuple):
    """One version of an object to copy from."""

    path: str
    etag: str
    size: int
    revision: str | None = None
    part_sizes: Sequence[int] = ()
    """The parts to copy it in, if they matter."""

    def params(self, shared: Mapping[str, Any]) -> Params:
        """Unless told otherwise, the source has the same customer key as the target."""
        bucket, key = split(self.path)
        name = {"Bucket": bucket, "Key": key}
        if self.revision:
            name["VersionId"] = self.revision
        keys = {f"CopySource{n}": shared[n] for n in CUSTOMER_KEY_PARAMS if n in shared}
        if "CopySourceSSECustomerKey" in shared:
            keys = {}
        # The caller's own conditions on the source have been checked against this version.
        shared = {n: v for n, v in shared.items() if not n.startswith("CopySourceIf")}
        return {**keys, **shared, "CopySource": name, "CopySourceIfMatch": self.etag}

    def head(self, client: Client, shared: Mapping[str, Any], **params: Any) -> Params:
        """botocore's description of this version. Raises `FileChangedError` if it is gone."""
        given = {**client.options.params, **shared}
        # The source may have a customer key and an owner of its own.
        names = {f"CopySource{name}": name for name in CUSTOMER_KEY_PARAMS}
        names["ExpectedSourceBucketOwner"] = "ExpectedBucketOwner"
        own = {name: given[of_source] for of_source, name in names.items() if of_source in given}
        if self.revision:
            params["VersionId"] = self.revision
        found = head(client, self.path, {**shared, **own}, **params)
        if not found or quoted(self.etag) not in (
            quoted(found["ETag"]),
            version_of(found["ETag"], found["ContentLength"]),
        ):
            raise changed(self.path)
        return found

    def part_bounds(self) -> list[int]:
        """The offset at which each copied part starts, followed by the end of the last one."""
        if self.part_sizes:
            return [0, *itertools.accumulate(self.part_sizes)]
        size = self.size
        count = max(min(-(-size // COPY_PART_BYTES), _COPY_PARTS), -(-size // MAX_PART_BYTES))
        # Some stores demand that all parts but the last have the same size.
        return [*range(0, size, -(-size // count)), size]


def is_source_gone(error: OSError) -> bool:
    """Whether a request failed because the version that it required no longer exists."""
    refusal = RefusalError.behind(error)
    return refusal.status == 412 or refusal.code in ("NoSuchKey", "NoSuchVersion")


def inherited_params(client: Client, found: Params, params: Params, *, in_place: bool) -> Params:
    """The parameters for a new object that is built from `found`: its attributes, then `params`."""
    given = {**client.options.params, **params}
    names = [*CONTENT_PARAMS]
    if in_place:
        names += ["StorageClass", "WebsiteRedirectLocation"]
        if not given.keys() & {"ServerSideEncryption", *CUSTOMER_KEY_PARAMS}:
            names += ENCRYPTION_PARAMS
    kept = {name: found[name] for name in names if found.get(name)}
    kept.update(given)
    metadata = {n: v for n, v in kept.get("Metadata", {}).items() if n != WRITES}
    if in_place and WRITES in found["Metadata"]:  # A writer may yet look for its own mark.
        metadata[WRITES] = found["Metadata"][WRITES]
    return {**kept, "Metadata": metadata}
