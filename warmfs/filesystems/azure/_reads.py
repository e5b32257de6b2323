"""Stats, listings and ranged reads."""

import base64
import errno
import hashlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

from warmfs.errors import TransientError
from warmfs.filesystems.azure._blobs import describe, listed
from warmfs.filesystems.azure._client import Client, changed, os_error
from warmfs.plugins import FileStat, ListRequest, Page, ReadRequest, Sink
from warmfs.plugins.toolkit import Response

# The service computes the MD5 of a range of up to this size.
_MAX_HASHED = 4 * 1024 * 1024
# A blob up to this size is always verified, as on the other stores.
_SMALL = 256 * 1024


def md5(*pieces: bytes | memoryview) -> str:
    digest = hashlib.md5(usedforsecurity=False)
    for piece in pieces:
        digest.update(piece)
    return base64.b64encode(digest.digest()).decode()


def look_up(client: Client, path: str, revision: str | None = None) -> tuple[FileStat, Response]:
    """The blob or marker, and the reply that describes it."""
    reply = client.check(client.send("HEAD", path, {"versionid": revision}), path, 200)
    size = reply.headers.get("content-length", "")
    if not (size.isdecimal() and "etag" in reply.headers and "x-ms-request-id" in reply.headers):
        raise client.error(reply, path)
    _require_revision(reply, path, revision)
    return describe(path, reply, int(size)), reply


def find(client: Client, path: str) -> FileStat | None:
    with suppress(FileNotFoundError):
        return look_up(client, path)[0]
    return None


def list_page(client: Client, request: ListRequest) -> Page:
    container, _, key = request.path.partition("/")
    top = f"{key}/" if "/" in request.path else ""
    query = {
        "comp": "list",
        "prefix": top + request.prefix or None,
        "marker": request.token,
        "maxresults": request.limit and min(request.limit, 5000),
    }
    if container:
        delimiter = None if request.recursive else "/"
        query |= {"restype": "container", "include": "metadata", "delimiter": delimiter}
    reply = client.send("GET", container, query)
    page = client.document(reply, request.path, "EnumerationResults")
    names = (entry.findtext("Name", "") for entry in page.iterfind("Containers/Container"))
    try:
        entries = [*(FileStat(name, is_dir=True) for name in names), *listed(container, page)]
    except (KeyError, ValueError):
        raise client.error(reply, request.path) from None
    if key and request.recursive and not (request.token or request.prefix):
        # The directory's own marker does not start with the prefix, but a recursive delete must
        # find it.
        with suppress(PermissionError):
            if (own := find(client, request.path)) and own.is_dir:
                entries.append(own)
    return Page(entries, page.findtext("NextMarker") or None)


def read(client: Client, request: ReadRequest, sink: Sink, verify: bool = False) -> None:
    """With `verify`, every range is held back until it has matched the service's MD5 of it."""
    if not verify:
        return _get(client, request, sink, _SMALL if request.start == 0 else -1)
    steps = _Steps(sink)
    while request.start < request.stop:
        step = replace(request, stop=min(request.stop, request.start + _MAX_HASHED))
        _get(client, step, steps, None)
        if steps.stat is None or not sink.wanted:
            return None
        stop = min(request.stop, steps.stat.size)
        request = replace(request, start=step.stop, stop=stop, version=steps.stat.version)
    return None


class _Steps:
    """A sink that joins consecutive reads into one, by passing on only the first `begin`."""

    def __init__(self, sink: Sink) -> None:
        self._sink, self.write = sink, sink.write
        self.stat: FileStat | None = None

    def begin(self, stat: FileStat) -> None:
        if self.stat is None:
            self._sink.begin(stat)
        self.stat = stat

    @property
    def wanted(self) -> bool:
        return self._sink.wanted


def _get(client: Client, request: ReadRequest, sink: Sink, verify_up_to: int | None) -> None:
    """Read one range, and check its MD5 if the blob has at most `verify_up_to` bytes.

    None means to check a blob of any size, and -1 means never to check.
    """
    path, headers = request.path, {}
    if request.version:
        headers["if-match"] = request.version
    hashed = verify_up_to != -1 and request.stop - request.start <= _MAX_HASHED
    if hashed:
        headers["x-ms-range-get-content-md5"] = "true"

    def from_reply(reply: Response, size: int) -> FileStat:
        if reply.status == 416:
            return FileStat(path, size)  # Without a version, so the transport asks for a stat.
        if "etag" not in reply.headers or "x-ms-request-id" not in reply.headers:
            raise client.error(reply, path)
        _require_revision(reply, path, request.revision)
        return _as_file(describe(path, reply, size), request)

    def ask() -> FileStat:
        try:
            return _as_file(look_up(client, path, request.revision)[0], request)
        except FileNotFoundError:
            if request.version is None:
                raise
            raise changed(path) from None

    def verified(reply: Response, body: Iterator[bytes]) -> bool:
        byte_range, _, total = reply.headers.get("content-range", "").partition("/")
        size = int(total) if total.isdecimal() else 0
        stop = min(request.stop, size)
        asked = f"bytes {request.start}-{stop - 1}", str(stop - request.start)
        sent = byte_range, reply.headers.get("content-length")
        if sent != asked or "content-md5" not in reply.headers:
            if verify_up_to is None and reply.headers.get("content-length") != "0":
                raise OSError(errno.EPROTO, "validate_content: no MD5 of the range came", path)
            return False
        if verify_up_to is not None and size > verify_up_to:
            return False
        stat = from_reply(reply, size)
        if request.version not in (None, stat.version):
            raise changed(path)
        data = b"".join(body)
        if md5(data) != reply.headers["content-md5"]:
            raise TransientError(f"{path!r} arrived damaged: its MD5 is not the service's")
        sink.begin(stat)
        sink.write(data)
        return True

    get = partial(
        client.transport.read,
        request=request,
        sink=sink,
        describe=from_reply,
        stat=ask,
        deadline=client.idle_timeout,
        intercept=verified if hashed else None,
    )
    query = {"versionid": request.revision}
    if error_response := client.authorized(
        lambda grant, common: get(client.url(path, query, grant), common | headers)
    ):
        raise client.error(error_response, path)


def _as_file(stat: FileStat, request: ReadRequest) -> FileStat:
    if stat.is_dir:
        raise changed(stat.path) if request.version else os_error(errno.ENOENT, stat.path)
    return stat


def _require_revision(reply: Response, path: str, revision: str | None) -> None:
    """An emulator without versioning answers with the current blob."""
    if revision is not None and reply.headers.get("x-ms-version-id") != revision:
        raise OSError(errno.ENOENT, f"No version {revision!r}", path)
