"""The methods that gcsfs and s3fs add to fsspec's.

Where the two disagree, gs:// follows gcsfs and s3:// follows s3fs.
"""

from typing import Any
from urllib.parse import quote

from warmfs._core.storage import writable_path
from warmfs._core.tree.changes import set_metadata
from warmfs._core.tree.transfer import copy_to_stream
from warmfs.front._fsspec.base import BaseFileSystem
from warmfs.front._fsspec.keywords import REVISION_OPTIONS
from warmfs.plugins import Capability

# Methods that administer a bucket or hand out a client, each with the library to use in its place.
_NOT_OFFERED = dict.fromkeys(
    (
        "abort_mpu", "call_s3", "chmod", "clear_multipart_uploads", "get_delegated_s3pars",
        "get_s3", "get_tags", "is_bucket_versioned", "list_multipart_uploads",
        "make_bucket_versioned", "object_version_info", "put_tags", "s3", "set_session",
    ),
    "boto3",
)  # fmt: skip
_NOT_OFFERED |= dict.fromkeys(("call", "make_bucket_requester_pays"), "google-cloud-storage")


class GcsfsAndS3fsMethods(BaseFileSystem):
    def __getattr__(self, name: str) -> Any:
        advice = f": use {_NOT_OFFERED[name]} for that" if name in _NOT_OFFERED else ""
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}{advice}")

    @property
    def buckets(self) -> list[str]:
        """The top-level directories, each with a trailing slash."""
        return [f"{name}/" for name in self.ls(self.root_marker)]

    def connect(self, *args: Any, **kwargs: Any) -> None:
        """Does nothing: connections are made, and credentials renewed, when they are needed."""

    def merge(self, path: Any, paths: Any = None, filelist: Any = None, **kwargs: Any) -> None:
        """Write the files end to end into `path`. The bytes pass through this process."""
        sources = list(filelist if paths is None else paths)
        with self.open(path, "wb", **kwargs) as writer:
            for source in sources:
                copy_to_stream(self._store, self._location(source), writer.write)

    def split_path(self, path: Any) -> tuple[str, str, str | None]:
        """The bucket, the key and the revision."""
        name, revision = self._locate(path)
        bucket, _, key = name.lstrip("/").partition("/")
        return bucket, key, revision

    def metadata(self, path: Any, refresh: bool = False, **kwargs: Any) -> dict[str, str]:
        """The file's user metadata."""
        self._store.require(Capability.METADATA, "metadata")
        return dict(self.info(path, refresh, **kwargs).get("metadata") or {})

    def sign(self, path: Any, expiration: int = 100, **kwargs: Any) -> str:
        """A URL that opens the file for that many seconds, without credentials."""
        store = self._store
        store.require(Capability.SIGN, "signing URLs")
        name, revision = self._locate(path, kwargs)
        options = {key: kwargs[key] for key in kwargs.keys() - REVISION_OPTIONS}
        if revision:
            options["VersionId" if self._follows_s3fs else "generation"] = revision
        return store.call(store.backend.sign, name, expiration, options)

    def url(self, path: Any, expires: int = 3600, **kwargs: Any) -> str:
        """On GCS the download address, which needs credentials. Elsewhere a signed URL."""
        if self._store.name != "gs":
            return self.sign(path, expires, **kwargs)
        name, revision = self._locate(path, kwargs)
        bucket, _, key = (quote(part, safe="") for part in name.partition("/"))
        query = f"alt=media&generation={quote(revision)}" if revision else "alt=media"
        return f"{self._store.backend.endpoint()}/download/storage/v1/b/{bucket}/o/{key}?{query}"

    def getxattr(self, path: Any, attr: str, **kwargs: Any) -> str | None:
        """One value of the user metadata. A missing one is None on S3, and else a `KeyError`."""
        metadata = self.metadata(path, **kwargs)
        if self._follows_s3fs:
            return metadata.get(attr.replace("_", "-"), metadata.get(attr))
        return metadata[attr]

    def setxattrs(self, path: Any, /, **changes: Any) -> dict[str, str]:
        """Change user metadata, and return all of it. None removes a key."""
        name = writable_path(self._location(path))
        special = ("content_type", "content_encoding", "fixed_key_metadata")
        options = {key: changes.pop(key) for key in special if key in changes}
        options |= changes.pop("copy_kwargs", None) or {}
        set_metadata(self._store, name, changes, options)
        return self.metadata(path)

    def setxattr(self, path: Any, /, copy_kwargs: Any = None, **changes: Any) -> dict[str, str]:
        """As `setxattrs`, in s3fs's spelling: "_" in a key stands for "-"."""
        dashed = {key.replace("_", "-"): value for key, value in changes.items()}
        return self.setxattrs(path, copy_kwargs=copy_kwargs, **dashed)

    @property
    def _follows_s3fs(self) -> bool:
        return self._store.name == "s3"
