"""Deletes, copies, directories and metadata."""

import errno
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from warmfs.errors import TransientError
from warmfs.filesystems.azure._blobs import META
from warmfs.filesystems.azure._client import Client, changed, error_code, os_error
from warmfs.filesystems.azure._reads import find, list_page, look_up
from warmfs.filesystems.azure._upload import attribute_headers, condition_headers, metadata_headers
from warmfs.plugins import FileStat, ListRequest, WriteRequest
from warmfs.plugins.toolkit import Response, repeat

if TYPE_CHECKING:
    from warmfs.filesystems.azure._account import Grant

# The most that the service copies synchronously. An asynchronous copy would show the target half
# written.
_MAX_COPY = 256 * 1024 * 1024
_CONTAINER = {"restype": "container"}
_SNAPSHOTS = {"x-ms-delete-snapshots": "include"}
_PART = re.compile(rb"(?i)content-id: *([0-9]+)\s+HTTP/1\.1 ([0-9]{3})")


def delete(client: Client, path: str, revision: str | None) -> None:
    """Delete one blob.

    It is looked up first, to tell a directory's marker from a file, and so that a retry cannot
    delete a later write.
    """
    headers = {} if revision else dict(_SNAPSHOTS)
    with suppress(PermissionError):  # Deleting needs no right to read.
        if (stat := look_up(client, path, revision)[0]).is_dir:
            raise os_error(errno.ENOENT, path)
        headers["if-match"] = stat.version
    query = {"versionid": revision}
    reply, in_doubt = repeat(client.retry, lambda: client.send("DELETE", path, query, headers))
    if in_doubt and reply.status in (404, 412):
        return
    if error_code(reply) == "ConditionNotMet":
        raise TransientError(f"another write to {path!r} came in between")
    client.check(reply, path, 202)


def delete_many(client: Client, paths: Sequence[str]) -> dict[str, OSError]:
    """Delete in batches, and the rest one by one. Some accounts and signatures allow no batches."""
    containers: dict[str, list[str]] = {}
    failures: dict[str, OSError] = {}
    for path in paths:
        containers.setdefault(path.partition("/")[0], []).append(path)
    for container, names in containers.items():
        left = names
        try:
            left = _delete_batch(client, container, names)
        except OSError as error:
            # An invalid name is reported by its own delete below. Azurite refuses a batch with a
            # 500.
            if error.errno != errno.EINVAL and getattr(error, "status", None) != 500:
                raise
        for path in left:
            try:
                client.check(client.send("DELETE", path, {}, _SNAPSHOTS), path, 202, 404)
            except OSError as error:
                failures[path] = error
    return failures


def _delete_batch(client: Client, container: str, paths: list[str]) -> list[str]:
    boundary = f"batch_{os.urandom(16).hex()}"
    # Only an account key is sure to allow a batch at the account's level.
    scope, query = ("", {}) if client.account.key else (container, _CONTAINER)

    def send(grant: "Grant", common: dict[str, str]) -> Response:
        # The calls inside must not name a version of the API.
        inner = {k: v for k, v in common.items() if k != "x-ms-version"} | _SNAPSHOTS
        lines = "".join(f"{name}: {value}\r\n" for name, value in inner.items())
        body = "".join(
            f"--{boundary}\r\nContent-Type: application/http\r\n"
            f"Content-Transfer-Encoding: binary\r\nContent-ID: {number}\r\n\r\n"
            f"DELETE /{client.url(path, {}, grant).split('/', 3)[3]} HTTP/1.1\r\n"
            f"{lines}Content-Length: 0\r\n\r\n"
            for number, path in enumerate(paths)
        )
        return client.transport.request(
            "POST",
            client.url(scope, query | {"comp": "batch"}, grant),
            common | {"content-type": f"multipart/mixed; boundary={boundary}"},
            f"{body}--{boundary}--\r\n".encode(),
            deadline=client.idle_timeout,
        )

    reply = client.authorized(send)
    parts = _PART.findall(reply.body) if reply.status == 202 else []
    gone = {int(number) for number, status in parts if status in (b"202", b"404")}
    return [path for number, path in enumerate(paths) if number not in gone]


def copy(client: Client, source: FileStat, target: WriteRequest, revision: str | None) -> bool:
    headers = attribute_headers(target.options)
    if source.size > _MAX_COPY or not all(name.startswith(META) for name in headers):
        return False
    headers |= condition_headers(target)
    headers |= {"x-ms-requires-sync": "true", "x-ms-source-if-match": source.version}

    def send(grant: "Grant", common: dict[str, str]) -> Response:
        origin = {"x-ms-copy-source": client.url(source.path, {"versionid": revision}, grant)}
        if grant.bearer:
            origin["x-ms-copy-source-authorization"] = common["authorization"]
        url, sent = client.url(target.path, {}, grant), common | headers | origin
        return client.transport.request(
            "PUT", url, sent, deadline=client.idle_timeout, work=source.size
        )

    reply, in_doubt = repeat(client.retry, lambda: client.authorized(send))
    code = error_code(reply)
    if code in ("SourceConditionNotMet", "CannotVerifyCopySource", "BlobNotFound") or (
        reply.status == 412
    ):
        now = None
        with suppress(FileNotFoundError):
            now = look_up(client, source.path, revision)[0]
        if now is None or now.version != source.version:
            raise changed(source.path)
    if target.mode == "create" and code in (
        "BlobAlreadyExists",
        "ConditionNotMet",
        "TargetConditionNotMet",
    ):
        if in_doubt:
            problem = "the reply to a copy was lost, and the blob may be that copy"
            raise OSError(errno.EIO, problem, target.path)
        raise os_error(errno.EEXIST, target.path)
    if code in ("CannotVerifyCopySource", "InvalidBlobType", "InvalidSourceBlobType"):
        return False  # A firewall can keep the service from reading its own account.
    if client.check(reply, target.path, 202).headers.get("x-ms-copy-status") != "success":
        raise client.error(reply, target.path)
    return True


def make_directory(client: Client, path: str) -> None:
    if "/" not in path:
        client.check(client.send("PUT", path, _CONTAINER), path, 201)
        return
    headers = {"x-ms-blob-type": "BlockBlob", META + "hdi_isfolder": "true", "if-none-match": "*"}
    if (reply := client.send("PUT", path, {}, headers)).status == 412:
        raise os_error(errno.EEXIST, path)
    client.check(reply, path, 201)


def remove_directory(client: Client, path: str) -> None:
    if "/" not in path:
        # The service would delete a container with all that it holds.
        page = list_page(client, ListRequest(path, recursive=True, limit=1))
        while not page.entries and page.next_token:
            page = list_page(client, ListRequest(path, "", True, page.next_token, 1))
        if page.entries:
            raise os_error(errno.ENOTEMPTY, path)
        client.check(client.send("DELETE", path, _CONTAINER), path, 202)
        return
    markers = [path] if (stat := find(client, path)) and stat.is_dir else []
    if (stat := find(client, f"{path}/")) and not stat.size:
        markers.append(f"{path}/")
    if not markers:
        raise os_error(errno.ENOENT, path)
    for marker in markers:  # On a hierarchical account, both spellings are one directory.
        client.check(client.send("DELETE", marker), path, 202, 404)


def set_metadata(client: Client, path: str, changes: Mapping[str, str | None]) -> None:
    if (stat := look_up(client, path)[0]).is_dir:
        raise os_error(errno.EISDIR, path)
    merged = {**stat.details["metadata"], **{name.lower(): v for name, v in changes.items()}}
    headers = metadata_headers({name: v for name, v in merged.items() if v is not None})
    reply = client.send("PUT", path, {"comp": "metadata"}, headers | {"if-match": stat.version})
    if error_code(reply) == "ConditionNotMet":
        raise TransientError(f"another write to {path!r} came in between")
    if "etag" not in client.check(reply, path, 200).headers:
        raise client.error(reply, path)
