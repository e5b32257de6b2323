"""The object that an upload is to become."""

import errno
from dataclasses import dataclass

from warmfs.errors import ChecksumError
from warmfs.filesystems._http import Response
from warmfs.filesystems.gcs._changes import check_write
from warmfs.filesystems.gcs._client import Client, Query
from warmfs.filesystems.gcs._options import Attributes
from warmfs.filesystems.gcs._resources import Resource, bucket_route, encode_crc, split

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
    client: Client
    path: str
    attributes: Attributes
    generation: str | None = None
    """The one that must be current, if any."""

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

    def verify(self, response: Response, size: int, crc: int) -> None:
        """Check the reply that publishes, in case the server ignored the checksum."""
        self.check(response)
        stored = self.client.resource(response, self.path)
        expected = encode_crc(crc)
        if int(stored.get("size", size)) != size or stored.get("crc32c", expected) != expected:
            raise self.damaged()

    def damaged(self) -> ChecksumError:
        return ChecksumError(f"{self.path!r} was stored with other bytes than were written")
