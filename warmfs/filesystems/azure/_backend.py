"""The backend: its options and its paths, which are "container/name"."""

import errno
import math
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from warmfs.errors import UnsupportedError
from warmfs.filesystems.azure import _changes, _reads
from warmfs.filesystems.azure._append import AppendWriter
from warmfs.filesystems.azure._client import Client, os_error
from warmfs.filesystems.azure._upload import BlockUpload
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
from warmfs.plugins.toolkit import PartWriter, Transport, shielded

# As in "container@account.dfs.core.windows.net/name", or with the container after the host.
# Credentials go to that host, so it must be in one of Azure's own clouds.
_AUTHORITY = re.compile(
    r"(?:(?P<container>[^/@]+)@)?"
    r"(?P<account>[a-z0-9]+)\.(?:dfs|blob)\."
    r"(?P<cloud>core\.(?:windows\.net|chinacloudapi\.cn|usgovcloudapi\.net))(?=/|\Z)"
)
_PUBLIC_CLOUD = "core.windows.net"

_ACCOUNT_OPTIONS = (
    "account_host", "account_key", "account_name", "anon", "client_id", "client_secret",
    "connection_string", "credential", "sas_token", "tenant_id",
)  # fmt: skip
# adlfs passes these on to azure-identity's default credential.
_CHAIN_OPTION = re.compile(
    r"exclude_\w+_credential|\w+_(client|tenant)_id|additionally_allowed_tenants|authority"
    r"|process_timeout"
)
# adlfs takes these to tune what warmfs manages itself.
_IGNORED = ("assume_container_exists", "blocksize", "max_concurrency", "socket_timeout")


class AzureBackend(Backend):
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

    def __init__(
        self,
        *,
        validate_content: bool = False,
        connection_timeout: float | None = None,
        read_timeout: float | None = None,
        location_mode: str = "primary",
        ca_bundle: str | os.PathLike[str] | None = None,
        proxy: str | None = None,
        **options: Any,
    ) -> None:
        given = {k: v for k, v in options.items() if v is not None and k not in _IGNORED}
        chain = {name: given.pop(name) for name in list(given) if _CHAIN_OPTION.fullmatch(name)}
        if unknown := given.keys() - _ACCOUNT_OPTIONS:
            raise ValueError(f"Azure has no option {min(unknown)!r}")
        if location_mode != "primary":
            raise ValueError("location_mode must be 'primary': a secondary lags behind writes")
        for name, value in {
            "validate_content": validate_content,
            "anon": given.get("anon"),
        }.items():
            if value not in (None, True, False):
                raise ValueError(f"{name}={value!r}: expected True or False")
        self._verify = validate_content
        proxies = dict.fromkeys(("http", "https"), proxy) if proxy else None
        transport = Transport(os.fspath(ca_bundle) if ca_bundle else True, proxies)
        idle_timeout = max(filter(None, (connection_timeout, read_timeout)), default=math.inf)
        shielded(lambda: self._set_up(given, chain, transport, idle_timeout))

    def _set_up(
        self,
        given: dict[str, Any],
        chain: dict[str, Any],
        transport: Transport,
        idle_timeout: float,
    ) -> None:
        try:
            from warmfs.filesystems.azure import _account, _signing

            account = _account.Account(given, chain)
        except ModuleNotFoundError as error:
            if not (error.name or "").startswith("azure"):
                raise
            message = "Azure needs its SDK: pip install 'warmfs[azure]'"
            raise ModuleNotFoundError(message, name=error.name) from None
        self._client = Client(account, transport, lambda: self.retry, idle_timeout)
        self._signed_url = _signing.signed_url

    def endpoint(self) -> str:
        return self._client.account.url

    def identity(self) -> str | None:
        identity = self._client.account.identity
        # Verified reads must not be answered with blocks that were not verified.
        return identity and f"{identity}{self._verify:d}"

    @classmethod
    def options_from_url(cls, path: str) -> Mapping[str, Any]:
        if not (found := _AUTHORITY.match(path)):
            return {}
        account, cloud = found["account"], found["cloud"]
        host = {} if cloud == _PUBLIC_CLOUD else {"account_host": f"{account}.blob.{cloud}"}
        return {"account_name": account, **host}

    @classmethod
    def normalize(cls, path: str) -> str:
        if found := _AUTHORITY.match(path):
            path = (found["container"] or "") + path[found.end() :]
        return path.strip("/")

    @classmethod
    def split_revision(cls, path: str) -> tuple[str, str | None]:
        name, mark, revision = path.rpartition("?versionid=")
        return (name, revision or None) if mark else (path, None)

    def stat(self, path: str, revision: str | None = None) -> FileStat:
        client = self._client
        if "/" in path:
            return _reads.look_up(client, path, revision)[0]
        if path:
            reply = client.send("HEAD", path, {"restype": "container"})
            if reply.status in (401, 403):  # A container's own signature allows only a listing.
                self.list(ListRequest(path, limit=1))
            else:
                client.check(reply, path, 200)
        return FileStat(path, is_dir=True)

    def list(self, request: ListRequest) -> Page:
        return _reads.list_page(self._client, request)

    def read(self, request: ReadRequest, sink: Sink) -> None:
        _require_blob(request.path)
        _reads.read(self._client, request, sink, self._verify)

    def open_writer(self, request: WriteRequest) -> Writer:
        self._client.url(_require_blob(request.path), {})  # An impossible name fails now.
        if request.mode == "append":
            return AppendWriter(self._client, request)
        return PartWriter(BlockUpload(self._client, request))

    def delete(self, path: str, revision: str | None = None) -> None:
        _changes.delete(self._client, _require_blob(path), revision)

    def delete_many(self, paths: Sequence[str]) -> Mapping[str, OSError]:
        containers = {path: os_error(errno.EISDIR, path) for path in paths if "/" not in path}
        return _changes.delete_many(self._client, [p for p in paths if "/" in p]) | containers

    def make_directory(self, path: str, options: Mapping[str, Any]) -> None:
        _changes.make_directory(self._client, path)

    def remove_directory(self, path: str) -> None:
        _changes.remove_directory(self._client, path)

    def copy(self, source: FileStat, target: WriteRequest, revision: str | None = None) -> bool:
        _require_blob(target.path)
        return _changes.copy(self._client, source, target, revision)

    def sign(self, path: str, seconds: int, options: Mapping[str, Any]) -> str:
        return self._signed_url(self._client, _require_blob(path), seconds, options)

    def set_metadata(
        self, path: str, changes: Mapping[str, str | None], options: Mapping[str, Any]
    ) -> None:
        if options:
            raise UnsupportedError(f"{min(options)} can be set on Azure only by a write")
        _changes.set_metadata(self._client, _require_blob(path), changes)


def _require_blob(path: str) -> str:
    """The service would take a name without a container for one in the container "$root"."""
    if "/" not in path:
        raise os_error(errno.EISDIR, path)
    return path
