"""Google Cloud Storage, through its JSON API. Paths are "bucket/key"."""

import errno
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from warmfs.errors import os_error
from warmfs.filesystems.gcs import _changes, _listing
from warmfs.filesystems.gcs._append import AppendUpload
from warmfs.filesystems.gcs._batch import delete_batch
from warmfs.filesystems.gcs._buckets import make_bucket
from warmfs.filesystems.gcs._client import Client
from warmfs.filesystems.gcs._copy import Copy
from warmfs.filesystems.gcs._download import Downloader
from warmfs.filesystems.gcs._folders import Folders
from warmfs.filesystems.gcs._move import move_object
from warmfs.filesystems.gcs._options import Attributes, parse_options
from warmfs.filesystems.gcs._replies import acknowledged
from warmfs.filesystems.gcs._resources import (
    bucket_route,
    bucket_stat,
    directory_details,
    object_route,
    object_stat,
    split,
)
from warmfs.filesystems.gcs._target import Target, check_name
from warmfs.filesystems.gcs._upload import ObjectUpload, ObjectWriter, put_object
from warmfs.plugins import (
    Backend,
    Capability,
    FileStat,
    ListRequest,
    Page,
    ReadRequest,
    Sink,
    WriteRequest,
)
from warmfs.plugins._backend import _ReadBatch
from warmfs.plugins._http import open_batch
from warmfs.plugins._parts import EMPTY_PART

_REVISION = re.compile(r"([^/]+/.+)(?:#|\?generation=)([0-9]+)", re.DOTALL)


class GCSBackend(Backend):
    """Google Cloud Storage. It takes gcsfs's options."""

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
    writer_class = ObjectWriter
    _has_folders = True
    _has_moves = True

    def __init__(self, **options: Any) -> None:
        self._options = parse_options(options)
        self._client = Client(self._options, lambda: self.retry)
        self._downloader = Downloader(self._client)
        self._folders = Folders(self._client)
        self._identity: str | None = None
        self._official_clients: dict[int, Any] = {}  # By process: connections cannot be shared.

    def endpoint(self) -> str:
        return self._options.endpoint

    def identity(self) -> str:
        # Not a cached_property: in Python 3.11 that holds a lock, which a fork could inherit.
        self._identity = self._identity or self._find_identity()
        return self._identity

    def _find_identity(self) -> str:
        options = self._options
        # A bucket that bills its readers opens to a caller only together with a project.
        payer = options.requester_pays
        project = options.project if payer is True or options.principal.kind == "saved" else None
        return json.dumps([options.principal.identity(), options.access, payer, project])

    def project(self) -> str:
        """The project that was given, or else the one that is found, or "".

        Finding it may fetch a token.
        """
        client = self._client
        return self.retry.call(lambda: client.authorizer.project(client.idle_timeout))

    def credentials(self) -> Any:
        """The google-auth `Credentials` that requests carry, with a current token."""
        client = self._client
        headers = self.retry.call(lambda: client.authorizer.headers(client.idle_timeout))
        if headers and client.authorizer.credentials is not None:
            return client.authorizer.credentials
        from warmfs.filesystems.gcs._google_auth import fixed_credentials

        return fixed_credentials(self._options)

    def refresh_credentials(self) -> None:
        """Fetch a new access token now. Does nothing where there is no way to get one."""
        client = self._client
        self.retry.call(lambda: client.authorizer.refresh(client.idle_timeout))

    def official_client(self) -> Any:
        """A google-cloud-storage `Client` with the same credentials, project and endpoint.

        It also has the same payer, proxy and certificate authorities. warmfs's caches do not see
        the changes that it makes. A forked child that calls this gets a new client.
        """
        if os.getpid() not in self._official_clients:
            credentials, project = self.credentials(), self.project()
            from warmfs.filesystems.gcs._google_auth import storage_client

            client = storage_client(self._options, credentials, project, self._client.payer())
            self._official_clients.setdefault(os.getpid(), client)
        return self._official_clients[os.getpid()]

    @classmethod
    def split_revision(cls, path: str) -> tuple[str, str | None]:
        match = _REVISION.fullmatch(path)
        return (match[1], match[2]) if match else (path, None)

    def stat(self, path: str, revision: str | None = None) -> FileStat:
        client = self._client
        if "/" in path:
            return object_stat(path, client.resource(client.look_up(path, revision), path))
        if path:
            response = client.send("GET", bucket_route(path))
            # Few who use a bucket may read its settings. A missing one is a 404 to everybody.
            anonymous = not client.authorizer.headers(client.idle_timeout)
            if response.status != 403 and not (response.status == 401 and anonymous):
                return bucket_stat(path, client.resource(response, path))
        return FileStat(path, is_dir=True, details=self._directory_details(path))

    def list(self, request: ListRequest) -> Page:
        return _listing.list_page(self._client, request)

    def list_versions(self, path: str, recursive: bool = False) -> Iterator[FileStat]:
        """Every kept generation of the file `path`, or of the files in the directory `path`.

        `details` holds the `generation`, and `IsLatest` for the live one. Without `recursive`,
        subdirectories are entries too. Failed requests are repeated here.
        """
        return _listing.list_versions(self._client, path, recursive)

    def _has_directory(self, path: str) -> bool | None:
        return _listing.has_directory(self._client, path) if "/" in path else None

    def _lists_in_order(self, path: str) -> bool:
        return bool(path)

    def _directory_details(self, path: str) -> Mapping[str, Any]:
        return directory_details(split(path)[0]) if path else {}

    def _list_folders(self, path: str) -> Sequence[FileStat]:
        return self._folders.find(path)

    def read(self, request: ReadRequest, sink: Sink) -> None:
        if "/" not in request.path:
            self.stat(request.path)
            raise os_error(errno.EISDIR, request.path)
        self._downloader.read(request, sink)

    def _open_batch(self) -> _ReadBatch | None:
        return open_batch(self._client.transport, self._downloader.plain_get)

    def open_writer(self, request: WriteRequest) -> ObjectWriter:
        attributes, generation = self._write_settings(request)
        if request.mode == "append":
            target = Target(self._client, request.path, attributes, generation)
            return ObjectWriter(AppendUpload(target))
        attributes = attributes.typed(request._typed_like or request.path)
        target = Target(self._client, request.path, attributes, generation)
        return ObjectWriter(ObjectUpload(target))

    def copy(self, source: FileStat, target: WriteRequest, revision: str | None = None) -> None:
        Copy(
            source, revision, Target(self._client, target.path, *self._write_settings(target))
        ).run()

    def _move(self, source: FileStat, target: WriteRequest) -> bool:
        if split(source.path)[0] != split(target.path)[0] or "/" not in target.path:
            return False
        attributes, generation = self._write_settings(target)
        if attributes.fields or attributes.acl or attributes.kms_key_name:
            return False  # Only a copy can give a file other attributes, or another key.
        if source.is_dir:
            return self._folders.rename(source.path, target.path)
        return move_object(source, Target(self._client, target.path, attributes, generation))

    def _write_settings(self, request: WriteRequest) -> tuple[Attributes, str | None]:
        """What a write sets, and the generation that it requires."""
        check_name(request.path)
        attributes = Attributes.parse(request.options, self._options)
        if request.mode == "create":
            return attributes, _changes.ABSENT
        if request.if_version is None:
            return attributes, None
        return attributes, _changes.find_generation(self._client, request.path, request.if_version)

    def delete(self, path: str, revision: str | None = None) -> None:
        _changes.delete(self._client, path, revision)

    def delete_many(self, paths: Sequence[str]) -> Mapping[str, OSError]:
        return delete_batch(self._client, paths) if paths else {}

    def make_directory(self, path: str, options: Mapping[str, Any]) -> None:
        if "/" not in path:
            self._folders.forget(path)
            return make_bucket(self._client, path, options)
        check_name(f"{path}/")
        attributes = Attributes({}, kms_key_name=self._options.kms_key_name).typed("")
        try:
            put_object(Target(self._client, f"{path}/", attributes, _changes.ABSENT), EMPTY_PART)
        except FileExistsError:
            raise os_error(errno.EEXIST, path) from None

    def remove_directory(self, path: str) -> None:
        if "/" not in path:
            self._folders.forget(path)
            _changes.delete_container(self._client, bucket_route(path), path)
        elif self._folders.exist_in(path):
            self._folders.remove(path)
        else:
            try:
                _changes.delete(self._client, f"{path}/")
            except FileNotFoundError as error:
                raise OSError(errno.ENOENT, error.strerror, path) from None

    def sign(self, path: str, seconds: int, options: Mapping[str, Any]) -> str:
        from warmfs.filesystems.gcs._google_auth import signed_url

        check_name(path)
        client = self._client
        authorizer = client.authorizer
        credentials = authorizer.credentials if authorizer.headers(client.idle_timeout) else None
        extra = {name: value for name, value in options.items() if value is not None}
        if payer := client.payer():
            extra["query_parameters"] = {"userProject": payer, **extra.get("query_parameters", {})}
        return signed_url(credentials, self.endpoint(), *split(path), seconds, extra)

    def set_metadata(
        self, path: str, changes: Mapping[str, str | None], options: Mapping[str, Any]
    ) -> None:
        attributes = Attributes.parse(options, None)
        if attributes.kms_key_name:
            raise ValueError("kms_key_name cannot be changed in place; copy the file instead")
        fields = dict(attributes.fields)
        if metadata := {**fields.get("metadata", {}), **changes}:
            fields["metadata"] = metadata
        query = {"predefinedAcl": attributes.acl}
        response = self._client.send("PATCH", object_route(path), query, fields)
        resource = self._client.resource(_changes.unconflicted(response, path), path)
        acknowledged(self._client, resource, path)
