"""The S3 backend. Paths are "bucket/key".

The modules that need botocore are imported when a backend is built, not before.
"""

import errno
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from warmfs._util.fork import late_import
from warmfs.errors import TransientError, not_found, os_error
from warmfs.filesystems.s3 import _deletes, _listing, _tags
from warmfs.filesystems.s3._errors import RefusalError
from warmfs.filesystems.s3._objects import DIRECTORY, require_key, split
from warmfs.filesystems.s3._options import Options, Params, parse_options, parse_params
from warmfs.plugins import (
    Backend,
    Capability,
    FileStat,
    ListRequest,
    Page,
    ReadRequest,
    Sink,
    Writer,
    WriteRequest,
)
from warmfs.plugins._backend import _ReadBatch
from warmfs.plugins._http import PlainGet, open_batch
from warmfs.plugins._parts import PartWriter
from warmfs.plugins._shield import shielded

_LONGEST_SIGNATURE_SECONDS = 7 * 24 * 3600
_SIGNED_METHODS = {
    "GET": "get_object",
    "HEAD": "head_object",
    "PUT": "put_object",
    "DELETE": "delete_object",
}

_LIKE_MD5 = re.compile(r'"[0-9a-f]{32}"')


class S3Backend(Backend):
    """Amazon S3 and compatible stores. It takes s3fs's options."""

    capabilities = (
        Capability.WRITE
        | Capability.APPEND
        | Capability.CONDITIONAL_WRITE
        | Capability.MARKERS
        | Capability.RECURSIVE_LIST
        | Capability.REVISIONS
        | Capability.COPY
        | Capability.DELETE_MANY
        | Capability.SIGN
        | Capability.METADATA
        | Capability.BUCKETS
        | Capability.CANCELLABLE
    )
    writer_class = PartWriter
    _files_hide_directories = True

    def __init__(self, **options: Any) -> None:
        parsed = parse_options(options)
        shielded(lambda: self._set_up(parsed))

    def _set_up(self, options: Options) -> None:
        try:
            with late_import():
                from warmfs.filesystems.s3 import _changes, _client, _reader
        except ModuleNotFoundError as error:
            if not (error.name or "").startswith("botocore"):
                raise
            raise ModuleNotFoundError(
                "S3 needs boto3: pip install boto3", name=error.name
            ) from None
        self._changes = _changes
        self._client = _client.Client(options, lambda: self.retry)
        self._reader = _reader.Reader(self._client)
        # AWS sends its checksum with any reply that is the whole object. Most other stores do not.
        self._stat_may_add_checksum = self._client.asks_crc and not self._client.is_aws

    def _probable_md5(self, stat: FileStat) -> str | None:
        like_md5 = self._stat_may_add_checksum and _LIKE_MD5.fullmatch(stat.version)
        return stat.version[1:-1] if like_md5 else None

    def endpoint(self) -> str:
        return self._client.session.endpoint

    def identity(self) -> str:
        # Each of these can decide whether the store lets a read through.
        options = self._client.options
        names = ("SSECustomerKey", "SSECustomerKeyMD5", "RequestPayer", "ExpectedBucketOwner")
        values = [*map(options.params.get, names), options.config_kwargs.get("client_cert")]
        return json.dumps([self._client.session.principal.name, *values], default=repr)

    @classmethod
    def split_bucket(cls, path: str) -> tuple[str, str]:
        """The bucket and the key. The ARN of an access point, slashes and all, is a bucket."""
        return split(path)

    @classmethod
    def split_revision(cls, path: str) -> tuple[str, str | None]:
        name, mark, revision = path.rpartition("?versionId=")
        return (name, revision or None) if mark else (path, None)

    def stat(self, path: str, revision: str | None = None) -> FileStat:
        bucket, key = split(path)
        if key:
            return self._reader.stat(path, revision)
        if bucket:
            try:
                self._client.call("HeadBucket", path)
            except PermissionError:
                # HeadBucket cannot say who pays, so a requester-pays bucket refuses it.
                if "RequestPayer" not in self._client.options.params:
                    raise
                self.list(ListRequest(path, limit=1))
        return FileStat(path, is_dir=True, details=self._directory_details(path))

    def _has_directory(self, path: str) -> bool | None:
        return _listing.has_directory(self._client, path)

    def _lists_in_order(self, path: str) -> bool:
        return _listing.is_ordered(path)

    def _directory_details(self, path: str) -> Mapping[str, Any]:
        return DIRECTORY if path else {}

    def list(self, request: ListRequest) -> Page:
        lister = _listing.list_objects if request.path else _listing.list_buckets
        return lister(self._client, request)

    def list_versions(self, path: str, recursive: bool = False) -> Iterator[FileStat]:
        """Every kept version of the file `path`, and then of the files in the directory `path`.

        Without `recursive`, each subdirectory is one entry. A file's versions come newest first,
        with `VersionId`, which is its revision, and `IsLatest` in `details`. Delete markers are
        left out, so a deleted file has no latest version. Each request is retried here.
        """
        return _listing.list_versions(self._client, path, recursive)

    def read(self, request: ReadRequest, sink: Sink) -> None:
        self._refuse_bucket(request.path)
        self._reader.read(request, sink)

    def _open_batch(self) -> _ReadBatch | None:
        def prepare(request: ReadRequest) -> PlainGet:
            require_key(request.path)
            return self._reader.plain_get(request)

        return open_batch(self._client.transport, prepare)

    def open_writer(self, request: WriteRequest) -> Writer:
        require_key(request.path)
        return self._changes.open_writer(self._client, request)

    def copy(self, source: FileStat, target: WriteRequest, revision: str | None = None) -> None:
        require_key(source.path)
        require_key(target.path)
        self._changes.copy(self._client, source, target, revision)

    def set_metadata(
        self, path: str, changes: Mapping[str, str | None], options: Mapping[str, Any]
    ) -> None:
        require_key(path)
        self._changes.set_metadata(self._client, path, dict(changes), dict(options))

    def delete(self, path: str, revision: str | None = None) -> None:
        self._refuse_bucket(path)
        version: Params = {"VersionId": revision} if revision else {}
        # S3 reports success for a missing key. A caller may have the right to delete but not to
        # look, and a delete marker answers 405, so only a plain "not found" stops here.
        try:
            self._client.call("HeadObject", path, **version)
        except OSError as error:
            if isinstance(error, FileNotFoundError | TransientError):
                raise
        _deletes.delete_object(self._client, path, **version)

    def delete_many(self, paths: Sequence[str]) -> Mapping[str, OSError]:
        return _deletes.delete_many(self._client, paths)

    def make_directory(self, path: str, options: Mapping[str, Any]) -> None:
        params = parse_params(options)
        if split(path)[1]:
            self._changes.put_marker(self._client, path, params)
            return
        # In us-east-1, creating one's own bucket again succeeds, and resets its ACL.
        with suppress(FileNotFoundError, PermissionError):
            self.stat(path)
            raise os_error(errno.EEXIST, path)
        region = options.get("region_name") or self._client.session.region
        place: Params = {}
        if region not in ("us-east-1", "aws-global"):
            place["CreateBucketConfiguration"] = {"LocationConstraint": region}
        # The retries happen here, so "already yours" means that an attempt whose reply was lost has
        # created the bucket.
        try:
            self.retry.call(lambda: self._client.call("CreateBucket", path, params, **place))
        except FileExistsError as error:
            if RefusalError.behind(error).code != "BucketAlreadyOwnedByYou":
                raise

    def remove_directory(self, path: str) -> None:
        bucket, key = split(path)
        if not bucket:
            raise os_error(errno.EBUSY, path)
        if not key:
            self._client.call("DeleteBucket", path)
            return
        has_marker = False
        for entry in _listing.first_entries(self._client, path):
            if entry.path != path:
                raise os_error(errno.ENOTEMPTY, path)
            has_marker = True
        if not has_marker:
            raise not_found(path)
        _deletes.delete_object(self._client, path + "/")

    def sign(self, path: str, seconds: int, options: Mapping[str, Any]) -> str:
        """`options` are `method` or s3fs's `client_method`, and parameters of that operation."""
        require_key(path)
        if not 0 < seconds <= _LONGEST_SIGNATURE_SECONDS:
            raise ValueError(f"an S3 URL can last from 1 to {_LONGEST_SIGNATURE_SECONDS} seconds")
        params = dict(options)
        verb = params.pop("method", "GET").upper()
        method = params.pop("client_method", _SIGNED_METHODS.get(verb))
        if method is None:
            raise ValueError(f"an S3 URL's method must be one of {', '.join(_SIGNED_METHODS)}")
        return self._client.presign(method, path, int(seconds), self._reader.region(path), params)

    def official_client(self) -> Any:
        """A boto3 S3 client with this backend's credentials, endpoint and configuration.

        It has boto3's own connections, retries and errors. The caches do not see its writes, and
        it sends no `s3_additional_kwargs`. A forked child that calls this gets a new client.
        """
        return self._client.session.official()

    def get_tags(self, path: str, revision: str | None = None) -> dict[str, str]:
        """The tags of a file, or of one of its kept versions."""
        require_key(path)
        return _tags.get_tags(self._client, path, revision)

    def set_tags(self, path: str, tags: Mapping[str, str], revision: str | None = None) -> None:
        """Replace all the tags of a file, or of one of its kept versions. It keeps its version."""
        require_key(path)
        _tags.set_tags(self._client, path, tags, revision)

    def _refuse_bucket(self, path: str) -> None:
        """As `require_key`, but a bucket that does not exist is not called a directory."""
        if not split(path)[1]:
            with suppress(PermissionError):
                self.stat(path)
            raise os_error(errno.EISDIR, path)
