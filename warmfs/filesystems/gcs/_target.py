"""The object that an upload is to become."""

import errno
from dataclasses import dataclass

from warmfs.errors import ChecksumError
from warmfs.filesystems.gcs._changes import check_write
from warmfs.filesystems.gcs._client import Client, Query
from warmfs.filesystems.gcs._options import Attributes
from warmfs.filesystems.gcs._replies import acknowledged
from warmfs.filesystems.gcs._resources import Resource, bucket_route, object_stat, split
from warmfs.plugins import FileStat
from warmfs.plugins._http import Response

_LONGEST_NAME_BYTES = 1024


def check_name(path: str) -> None:
    """Refuse a name that the store would, before anything is buffered for it."""
    key = split(path)[1]
    if not key:
        raise OSError(errno.EISDIR, "a file needs a name inside the bucket", path)
    if len(key.encode()) > _LONGEST_NAME_BYTES:
        raise OSError(errno.ENAMETOOLONG, f"a name has at most {_LONGEST_NAME_BYTES} bytes", path)
    reserved = key in (".", "..") or key.startswith(".well-known/acme-challenge/")
    if reserved or "\r" in key or "\n" in key:
        raise OSError(errno.EINVAL, "Cloud Storage does not allow this name", path)


@dataclass(frozen=True)
class Target:
    """Where a write goes, what it sets, and its precondition."""

    client: Client
    path: str
    attributes: Attributes
    generation: str | None = None
    """The generation that the object must have, if any."""

    @property
    def route(self) -> str:
        return f"/upload{bucket_route(self.path)}/o"

    def query(self, generation: str | None) -> Query:
        return {
            "ifGenerationMatch": generation,
            "predefinedAcl": self.attributes.acl,
            "kmsKeyName": self.attributes.kms_key_name,
        }

    def resource(self) -> Resource:
        return {**self.attributes.fields, "name": split(self.path)[1]}

    def check(self, response: Response) -> None:
        check_write(self.client, response, self.path, self.generation)

    def published(self, response: Response) -> FileStat:
        """The object that the store says it has made, or else the reply's error."""
        self.check(response)
        resource = self.client.resource(response, self.path)
        return object_stat(self.path, acknowledged(self.client, resource, self.path))

    def verify(self, response: Response, size: int, crc: int) -> FileStat:
        """As `published`, and check the bytes in case the server ignored their checksum."""
        stat = self.published(response)
        if stat.size != size or (stat.checksum and stat.checksum.value != crc):
            raise self.damaged()
        return stat

    def damaged(self) -> ChecksumError:
        return ChecksumError(f"{self.path!r} was stored with other bytes than were written")
