"""Google Cloud Storage, through its JSON API. Paths are "bucket/key"."""

import errno
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from warmfs._util.checksums import CRCS
from warmfs.errors import not_found, os_error
from warmfs.filesystems._http import Response
from warmfs.filesystems._parts import EMPTY_PART, PartWriter
from warmfs.filesystems.gcs import _changes
from warmfs.filesystems.gcs._append import AppendUpload
from warmfs.filesystems.gcs._batch import delete_batch
from warmfs.filesystems.gcs._client import Client, Query
from warmfs.filesystems.gcs._copy import Copy
from warmfs.filesystems.gcs._download import Downloader
from warmfs.filesystems.gcs._options import Attributes, parse_options
from warmfs.filesystems.gcs._resources import (
    bucket_route,
    bucket_stat,
    escape,
    object_route,
    object_stat,
    split,
)
from warmfs.filesystems.gcs._target import Target, check_name
from warmfs.filesystems.gcs._upload import ObjectUpload, put_object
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

_LARGEST_PAGE = 1000
_REVISION = re.compile(r"([^/]+/.+)(?:#|\?generation=)([0-9]+)", re.DOTALL)


class GCSBackend(Backend):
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
    )
    writer_class = PartWriter
    _has_buckets = True
    _leaves_unwanted_reads = True

    def __init__(self, **options: Any) -> None:
        self._options = parse_options(options)
        self._client = Client(self._options, lambda: self.retry)
        self._downloader = Downloader(self._client)
        self._hierarchical: dict[str, bool] = {}
        self._identity: str | None = None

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
            anonymous = not client.authorizer.headers(client.patience)
            if response.status != 403 and not (response.status == 401 and anonymous):
                return bucket_stat(client.resource(response, path))
        return FileStat(path, is_dir=True)

    def list(self, request: ListRequest) -> Page:
        query: dict[str, str | int | None] = {
            "pageToken": request.token,
            "maxResults": request.limit and min(request.limit, _LARGEST_PAGE),
            "prettyPrint": "false",
        }
        if not request.path:
            return self._list_buckets(request, query)
        bucket, slash, key = request.path.partition("/")
        query["prefix"] = key + slash + request.prefix or None
        if not request.recursive:
            # Empty folders of a hierarchical bucket show only on request.
            query |= {"delimiter": "/", "includeFoldersAsPrefixes": "true"}
        response = self._client.send("GET", f"{bucket_route(bucket)}/o", query)
        if response.status == 404 and request.token is None:
            return Page([])
        page = self._client.resource(response, request.path)
        entries = []
        folders = list(page.get("prefixes") or ())
        for item in page.get("items") or ():
            if item["name"].endswith("/"):
                folders.append(item["name"])
            else:
                entries.append(object_stat(f"{bucket}/{item['name']}", item))
        entries += [
            FileStat(f"{bucket}/{name[:-1]}", is_dir=True) for name in dict.fromkeys(folders)
        ]
        return Page(entries, page.get("nextPageToken") or None)

    def _list_buckets(self, request: ListRequest, query: Query) -> Page:
        if request.recursive:
            raise OSError(errno.EINVAL, "name a bucket to list recursively")
        project = self._client.project("listing buckets")
        query = {**query, "project": project, "prefix": request.prefix or None}
        page = self._client.resource(self._client.send("GET", "/storage/v1/b", query), "")
        return Page([*map(bucket_stat, page.get("items") or ())], page.get("nextPageToken") or None)

    def read(self, request: ReadRequest, sink: Sink) -> None:
        if "/" not in request.path:
            self.stat(request.path)
            raise os_error(errno.EISDIR, request.path)
        self._downloader.read(request, sink)

    def open_writer(self, request: WriteRequest) -> Writer:
        attributes, generation = self._terms(request)
        if request.mode == "append":
            target = Target(self._client, request.path, attributes, generation)
            return PartWriter(AppendUpload(target), CRCS["crc32c"])
        target = Target(self._client, request.path, attributes.typed(request.path), generation)
        return PartWriter(ObjectUpload(target), CRCS["crc32c"])

    def copy(self, source: FileStat, target: WriteRequest, revision: str | None = None) -> None:
        Copy(source, revision, Target(self._client, target.path, *self._terms(target))).run()

    def _terms(self, request: WriteRequest) -> tuple[Attributes, str | None]:
        """What a write sets, and the generation that it requires."""
        check_name(request.path)
        attributes = Attributes.parse(request.options, self._options.kms_key_name)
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
            return self._make_bucket(path, options)
        check_name(f"{path}/")
        attributes = Attributes({}, kms_key_name=self._options.kms_key_name).typed("")
        try:
            put_object(Target(self._client, f"{path}/", attributes, _changes.ABSENT), EMPTY_PART)
        except FileExistsError:
            raise os_error(errno.EEXIST, path) from None

    def _make_bucket(self, name: str, options: Mapping[str, Any]) -> None:
        if not name:
            raise os_error(errno.EEXIST, name)
        client = self._client
        rest = {key: value for key, value in options.items() if value is not None}
        query = {
            "project": client.project("creating a bucket"),
            "predefinedAcl": rest.pop("acl", None),
            "predefinedDefaultObjectAcl": rest.pop("default_acl", None),
            "enableObjectRetention": "true" if rest.pop("enable_object_retention", 0) else None,
        }
        fields = {
            "name": name,
            "location": rest.pop("location", self._options.default_location),
            "versioning": {"enabled": True} if rest.pop("enable_versioning", 0) else None,
            "iamConfiguration": rest.pop("iam_configuration", None),
        }
        if fields["iamConfiguration"]:  # As in gcsfs: uniform access would refuse an ACL.
            query |= {"predefinedAcl": None, "predefinedDefaultObjectAcl": None}
        # As in gcsfs, the remaining keywords are fields of the bucket resource.
        body = {**rest, **{key: value for key, value in fields.items() if value is not None}}

        def send() -> Response:
            response = client.send("POST", "/storage/v1/b", query, body)
            if response.status == 409 and b"not available" in response.body:
                raise OSError(errno.EEXIST, "someone else has a bucket of this name", name)
            return response

        response = _changes.repeat(client, send, own_work=409)
        if response is not None:
            if response.status == 409:
                raise os_error(errno.EEXIST, name)
            client.check(response, name)

    def remove_directory(self, path: str) -> None:
        if "/" not in path:
            return self._remove_container(bucket_route(path), path)
        found = False
        with suppress(FileNotFoundError):
            _changes.delete(self._client, f"{path}/")
            found = True
        if self._is_hierarchical(split(path)[0]):
            with suppress(FileNotFoundError):
                folder = escape(f"{split(path)[1]}/", path)
                self._remove_container(f"{bucket_route(path)}/folders/{folder}", path)
                found = True
        if not found:
            raise not_found(path)

    def _remove_container(self, route: str, path: str) -> None:
        client = self._client
        response = _changes.repeat(client, lambda: client.send("DELETE", route), own_work=404)
        if response is not None:
            if response.status == 409:
                raise os_error(errno.ENOTEMPTY, path)
            client.check(response, path)

    def _is_hierarchical(self, bucket: str) -> bool:
        if bucket not in self._hierarchical:
            client, route = self._client, f"{bucket_route(bucket)}/storageLayout"
            response = self.retry.call(lambda: client.send("GET", route))
            layout = client.resource(response, bucket) if response.ok else {}
            self._hierarchical[bucket] = bool(
                layout.get("hierarchicalNamespace", {}).get("enabled")
            )
        return self._hierarchical[bucket]

    def sign(self, path: str, seconds: int, options: Mapping[str, Any]) -> str:
        from warmfs.filesystems.gcs._google_auth import signed_url

        check_name(path)
        client = self._client
        authorizer = client.authorizer
        credentials = authorizer.credentials if authorizer.headers(client.patience) else None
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
        self._client.check(_changes.unconflicted(response, path), path)
