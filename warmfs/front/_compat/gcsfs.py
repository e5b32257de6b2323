"""What gcsfs adds to fsspec's filesystem."""

import errno
import mimetypes
from collections.abc import Mapping, MutableMapping
from dataclasses import replace
from typing import Any
from urllib.parse import quote, urlsplit

from warmfs._core.write.file import WriteFile
from warmfs.errors import os_error
from warmfs.front._async import awaitable
from warmfs.front._compat.cloud import CloudMethods
from warmfs.front._compat.read_files import GCSReadFile
from warmfs.front._compat.signatures import also_called_as
from warmfs.front._compat.write_files import GCSUploadAttributes
from warmfs.front._fsspec.attributes import Missing, Option, forwarded_option
from warmfs.front._fsspec.versions import KeptVersions
from warmfs.plugins import FileStat, WriteRequest

_USE_CLIENT = "use fs.client, which is google-cloud-storage's"
_UPLOAD = "metadata consistency content_type"
_CONDITIONS = "mode if_generation_match kms_key_name"


def _name_generation(stat: FileStat) -> FileStat:
    return replace(stat, path=f"{stat.path}#{stat.details['generation']}")


class Credentials:
    """`fs.credentials`. As in gcsfs, google-auth's object is one level further down."""

    __slots__ = ("_fs",)

    token = forwarded_option("token")
    access = forwarded_option("access", "full_control")

    def __init__(self, fs: "GcsfsMethods") -> None:
        self._fs = fs

    @property
    def credentials(self) -> Any:
        """The google-auth `Credentials`, with a current token. None when anonymous."""
        from google.auth.credentials import AnonymousCredentials

        found = self._fs._backend_extra("credentials")()
        return None if isinstance(found, AnonymousCredentials) else found

    @credentials.setter
    def credentials(self, value: Any) -> None:
        self.token = "anon" if value is None else value

    @property
    def project(self) -> str:
        return self._fs.project

    @project.setter
    def project(self, value: str) -> None:
        self._fs.project = value

    @property
    def scope(self) -> str:
        return f"https://www.googleapis.com/auth/devstorage.{self.access}"

    def maybe_refresh(self, refresh_buffer: float = 0) -> None:
        """Fetch a token, unless the one in hand is good for a few more minutes."""
        self._fs._backend_extra("credentials")()

    def apply(self, out: MutableMapping[str, str]) -> None:
        """Add the headers that authorise a request to `out`."""
        if (credentials := self.credentials) is not None:
            credentials.apply(out)

    def connect(self, method: Any = None) -> None:
        """Use other credentials. `method` is what `token=` takes."""
        self.token = method
        self._fs.connect(refresh=True)


@also_called_as(
    cp_file="path1 path2 acl",
    find="path withdirs detail prefix versions maxdepth update_cache",
    info="path generation",
    ls="path detail prefix versions refresh",
    merge="path paths acl",
    mkdir="path acl default_acl location create_parents enable_versioning"
    " enable_object_retention iam_configuration",
    mv="path1 path2 recursive maxdepth batch_size",
    pipe_file=f"path data=value {_UPLOAD} fixed_key_metadata chunksize {_CONDITIONS}",
    put_file=f"lpath rpath {_UPLOAD} chunksize callback fixed_key_metadata {_CONDITIONS}",
    rm="path recursive maxdepth batchsize concurrency",
    rmdir="bucket=path",
    setxattrs="path content_type content_encoding fixed_key_metadata",
    url="path generation",
)
class GcsfsMethods(CloudMethods):
    _positional_options = (
        "project", "access", "token", "block_size", "consistency", "cache_timeout",
        "secure_serialize", "check_connection", "requests_timeout", "requester_pays",
        "asynchronous", "session_kwargs", "loop", "timeout", "endpoint_url", "default_location",
        "version_aware", "cache_type",
    )  # fmt: skip
    _reader_class = GCSReadFile

    cache_timeout = Option()
    consistency = Option("none")
    default_location = Option()
    requests_timeout = Option()
    session_kwargs = Option({})
    timeout = Option()
    rcu_rapid_write = Option(False)
    # Programs may read and set these, and they have no effect.
    default_block_size = Option(5 * 2**20, alias="block_size")
    default_cache_type = Option(alias="cache_type")
    retries = 6
    scopes = frozenset({"read_only", "read_write", "full_control"})

    call, grpc_client, session = Missing(_USE_CLIENT), Missing(_USE_CLIENT), Missing(_USE_CLIENT)

    @property
    def project(self) -> str:
        """The project that was given, or else that of the credentials, or ""."""
        return str(self._options.get("project") or self._backend_extra("project")())

    @project.setter
    def project(self, value: str) -> None:
        self._change_options({"project": value})

    @property
    def credentials(self) -> Credentials:
        return Credentials(self)

    @credentials.setter
    def credentials(self, value: Any) -> None:
        """Takes google-auth's `Credentials`, or the `credentials` of another filesystem."""
        Credentials(self).credentials = getattr(value, "credentials", value)

    @property
    def base(self) -> str:
        return f"{self._store.backend.endpoint()}/storage/v1/"

    @property
    def batch_url_base(self) -> str:
        return f"{self._store.backend.endpoint()}/batch/storage/v1"

    @property
    def on_google(self) -> bool:
        return (urlsplit(self.base).hostname or "").endswith(".googleapis.com")

    def connect(self, refresh: Any = False, *args: Any, method: Any = None, **kwargs: Any) -> None:
        """With `refresh`, look for credentials again. `method` is what `token=` takes."""
        if method is None and isinstance(refresh, str | dict):
            method = refresh
        if method is not None:
            self._change_options({"token": method})
        super().connect(bool(refresh))

    def url(self, path: Any, expires: int = 3600, **kwargs: Any) -> str:
        """The download address, which needs credentials. `sign` gives one that does not."""
        name, revision = self._locate(path, kwargs)
        bucket, key = (quote(part, safe="") for part in self._split_bucket(name))
        query = f"alt=media&generation={quote(revision)}" if revision else "alt=media"
        return f"{self._store.backend.endpoint()}/download/storage/v1/b/{bucket}/o/{key}?{query}"

    def _add_attributes(
        self, file: WriteFile, request: WriteRequest, keywords: Mapping[str, Any]
    ) -> None:
        super()._add_attributes(file, request, keywords)
        file.__dict__["gcsfs"] = self
        guess = mimetypes.guess_type("/" + request.path)[0] or "application/octet-stream"
        defaults: dict[str, Any] = {
            "acl": None,
            "consistency": self.consistency,
            "content_type": guess,
            "fixed_key_metadata": {},
            "if_generation_match": None,
            "kms_key_name": None,
            "metadata": {},
        }
        initial = defaults | {k: v for k, v in keywords.items() if k in defaults and v is not None}
        GCSUploadAttributes(file, self._storage, request, keywords, initial)

    def _kept_versions(self) -> KeptVersions:
        return KeptVersions(self._names, self._backend_extra("list_versions"), _name_generation)

    def make_bucket_requester_pays(self, path: Any, state: bool = True) -> None:
        from google.api_core import exceptions

        name = self._strip_protocol(path)
        bucket = self.client.bucket(name)
        bucket.requester_pays = state
        try:
            with self._store.changing(name):
                bucket.patch()
        except exceptions.GoogleAPICallError as error:
            codes = {401: errno.EACCES, 403: errno.EACCES, 404: errno.ENOENT}
            raise os_error(codes.get(error.code or 0, errno.EIO), name) from error

    _make_bucket_requester_pays = awaitable("make_bucket_requester_pays")

    def invalidate_storage_layout_cache(self, bucket: str | None = None) -> None:
        """Ask again which buckets are hierarchical."""
        self._apply_options(reconnect=True)
