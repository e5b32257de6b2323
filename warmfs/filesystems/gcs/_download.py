"""Ranged reads of one generation."""

import errno
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from urllib.parse import quote

from warmfs.errors import FileChangedError, TransientError, changed
from warmfs.filesystems.gcs._client import Client, Query, uncached
from warmfs.filesystems.gcs._resources import (
    EMPTY,
    download_stat,
    generation_of,
    object_route,
    object_stat,
)
from warmfs.plugins import FileStat, ReadRequest, Sink
from warmfs.plugins._http import PlainGet, Response

# The most that is held back at once from a server that does not name generations.
_STEP = 8 * 1024 * 1024
_GOOGLE = "https://storage.googleapis.com"
# Paths that begin with these are the JSON API's.
_JSON_ROOTS = ("storage", "download", "upload", "batch")


class _NoGenerationError(Exception):
    """A download did not say which generation it is of, as happens with emulators."""


class _Buffer:
    """A sink that holds bytes back from `sink` until their version has been confirmed."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self.data = bytearray()

    def begin(self, stat: FileStat) -> None:
        pass

    def write(self, data: bytes | bytearray | memoryview) -> None:
        self.data += data

    @property
    def wanted(self) -> bool:
        return self._sink.wanted


class Downloader:
    """Asks the XML API which generation is current, and the JSON API for a pinned one.

    Only the XML API sends the object's checksum with a range, which saves the first read of a file
    a second request. Many emulators lack that API, so an endpoint has to show that it has it.
    """

    def __init__(self, client: Client) -> None:
        self._client = client
        self._names_generations = True
        self._has_xml = True if client.options.endpoint == _GOOGLE else None

    def read(self, request: ReadRequest, sink: Sink) -> None:
        wants_xml = request.version is None and self._has_xml is not False
        route = _xml_route(request.path) if wants_xml else None
        if route and self._get_xml(route, request, sink):
            return
        if self._names_generations:
            try:
                return self._get_json(request, sink, assume=None)
            except _NoGenerationError:
                self._names_generations = False
        self._read_between_stats(request, sink)

    def plain_get(self, request: ReadRequest) -> PlainGet | None:
        """The request for an object's first bytes, for a batch. Only the XML API serves for it."""
        client, route = self._client, _xml_route(request.path)
        if not (route and self._has_xml):
            return None
        headers = {**client.authorizer.headers(client.idle_timeout), "Accept-Encoding": "gzip"}
        url = client.options.endpoint + client.target(route, uncached())
        return url, headers, partial(_describe_xml, request.path)

    def _get_xml(self, route: str, request: ReadRequest, sink: Sink) -> bool:
        """Returns False, with `sink` untouched, if the endpoint does not speak the XML API."""

        def describe(response: Response, size: int) -> FileStat:
            stat = _describe_xml(request.path, response, size)
            if response.status != 416:
                self._has_xml = True
            return stat

        query = {"generation": request.revision, **uncached()}
        try:
            error = self._get(route, query, request, sink, describe)
        except _NoGenerationError:
            pass
        except TransientError as failure:
            # Some emulators answer 500 to a URL of the XML API.
            if failure.status == 500 and not self._has_xml:
                self._has_xml = False
            raise
        else:
            if error is None:
                return True
            if self._has_xml or 300 <= error.status < 400 or b"<Code>" in error.body:
                raise self._error(error, request.path)
        self._has_xml = self._has_xml or False
        return False

    def _get_json(self, request: ReadRequest, sink: Sink, assume: str | None) -> None:
        path = request.path

        def describe(response: Response, size: int) -> FileStat:
            stat = download_stat(path, response, size, request.version)
            if response.status != 416:
                _require_stored_bytes(response, path)
                if not stat.version and assume is None:
                    raise _NoGenerationError
                self._names_generations = "x-goog-generation" in response.headers
            return stat if stat.version or assume is None else replace(stat, version=assume)

        generation = generation_of(request.version)
        query = {"alt": "media", "generation": request.revision, "ifGenerationMatch": generation}
        if generation is None:  # A cached reply for a pinned generation has the right bytes.
            query |= uncached()
        if error := self._get(f"/download{object_route(path)}", query, request, sink, describe):
            raise self._error(error, path)

    def _get(
        self,
        route: str,
        query: Query,
        request: ReadRequest,
        sink: Sink,
        describe: Callable[[Response, int], FileStat],
    ) -> Response | None:
        client = self._client
        url = client.options.endpoint + client.target(route, query)
        return client.authorized(
            lambda auth: client.transport.read(
                url,
                # Otherwise the store inflates a gzip-encoded object, and ignores the range.
                {**auth, "Accept-Encoding": "gzip"},
                request,
                sink,
                describe=describe,
                stat=lambda: self._stat(request),
                deadline=client.idle_timeout,
            )
        )

    def _error(self, response: Response, path: str) -> OSError:
        if response.ok:
            return OSError(errno.EPROTO, f"HTTP {response.status} to a download", path)
        return self._client.error(response, path)

    def _stat(self, request: ReadRequest) -> FileStat:
        response = self._client.look_up(request.path, request.revision)
        if response.status == 404 and request.version is not None:
            raise changed(request.path)
        stat = object_stat(request.path, self._client.resource(response, request.path))
        if request.version == EMPTY and not stat.size:
            return replace(stat, version=EMPTY, partial=True)
        return stat

    def _read_between_stats(self, request: ReadRequest, sink: Sink) -> None:
        """For emulators that ignore preconditions and do not say what they are sending.

        Bytes are held back until a later stat shows that the version is still the same.
        """
        stat = self._stat(request)
        if request.version not in (None, stat.version):
            raise changed(request.path)
        stop = min(request.stop, stat.size)
        for start in range(request.start, stop, _STEP):
            step = replace(request, start=start, stop=min(stop, start + _STEP))
            pinned, buffer = replace(step, version=stat.version), _Buffer(sink)
            try:
                self._get_json(pinned, buffer, assume=stat.version)
                if self._stat(pinned).version != stat.version:
                    raise changed(request.path)
            except FileChangedError:
                if request.version is None and start == request.start:
                    raise TransientError(f"{request.path!r} was replaced during a read") from None
                raise
            if len(buffer.data) < step.stop - step.start:
                if not sink.wanted:
                    return
                raise TransientError(f"the store sent only part of a range of {request.path!r}")
            if start == request.start:
                sink.begin(stat)
            sink.write(buffer.data)
        if stop <= request.start:
            sink.begin(stat)


def _describe_xml(path: str, response: Response, size: int) -> FileStat:
    if response.status != 416:
        if "x-goog-generation" not in response.headers:
            raise _NoGenerationError
        _require_stored_bytes(response, path)
    return download_stat(path, response, size, None)


def _xml_route(path: str) -> str | None:
    """None for a name that a proxy or the server might take for another in a URL's path."""
    segments = path.split("/")
    if len(segments) < 2 or segments[0] in _JSON_ROOTS or {"", ".", ".."}.intersection(segments):
        return None
    return f"/{quote(path)}"


def _require_stored_bytes(response: Response, path: str) -> None:
    stored = response.headers.get("x-goog-stored-content-encoding")
    sent = response.headers.get("content-encoding", "")
    if stored is not None and (stored.lower() == "gzip") != (sent.lower() == "gzip"):
        message = "the download was re-encoded on its way; a proxy may be changing Accept-Encoding"
        raise OSError(errno.EPROTO, message, path)
