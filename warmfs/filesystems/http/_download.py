"""Reads of a URL: through its redirects, by ranges if the server allows, or else in one pass."""

import errno
import os
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

from warmfs.errors import FileChangedError, TransientError
from warmfs.filesystems.http._spool import Spool, Spools, require_version
from warmfs.filesystems.http._urls import Destination, redirected
from warmfs.filesystems.http._versions import describe, file_size, is_range, is_whole, version_of
from warmfs.plugins import FileStat, ReadRequest, Sink
from warmfs.plugins.toolkit import Response, Transport, shielded

_REDIRECTS = (301, 302, 303, 307, 308)
_MAX_REDIRECTS = 10
_MAX_DESTINATIONS = 4096
# How long a read waits for another to follow the redirects, before it does so itself.
_REDIRECT_WAIT_SECONDS = 5.0
_POLL_SECONDS = 0.002


class Downloader:
    """Reads files by URL for a backend. Threads share one.

    URLs are percent-encoded, and the names of headers are in lower case. No header but the user
    agent follows a redirect to another origin. `deadline` is as for `Transport`.
    """

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._spools = Spools()
        self._destinations: dict[str, Destination] = {}
        """Where each URL last led to a server that answers ranges."""
        self._resolving: dict[tuple[str, int], _Read] = {}
        """By URL and process, the read that is following the redirects while others wait for it."""

    def stat(
        self, url: str, headers: Mapping[str, str], path: str, deadline: float
    ) -> FileStat | Response:
        """Describe the file, or return an error response.

        This sends a GET, since a signed URL does not allow a HEAD.
        """
        probe = _Probe()
        read = partial(self.read, url, headers, ReadRequest(path, 0, 1), probe, deadline)
        # Shielded, since it may download the whole file. A signal handler that interrupted the
        # download and then read the same file would wait for ever.
        return shielded(read) or probe.stat

    def read(
        self,
        url: str,
        headers: Mapping[str, str],
        request: ReadRequest,
        sink: Sink,
        deadline: float,
        known: FileStat | None = None,
    ) -> Response | None:
        """Do `Backend.read`, or return an error response with `sink` untouched.

        `known` is the stat of a URL whose content never changes, and stands in for its validators.
        """
        read = _Read(self, url, headers, request, sink, deadline, known)
        key, give_up = (url, os.getpid()), time.monotonic() + _REDIRECT_WAIT_SECONDS
        try:
            while True:
                if spool := self._spools.find(request.path, request.version):
                    spool.deliver(request, sink)
                    return None
                if request.version is None:  # Only the URL itself says which version is current.
                    return read.follow(Destination(url))
                destination, is_late = self._destinations.get(url), time.monotonic() > give_up
                if destination == Destination(url) or is_late:
                    return read.follow(Destination(url))
                if destination is None:
                    if self._resolving.setdefault(key, read) is read:
                        return read.follow(Destination(url))
                    time.sleep(_POLL_SECONDS)
                elif self._still_works(destination, read):
                    return None
        finally:
            if self._resolving.get(key) is read:
                del self._resolving[key]

    def _still_works(self, destination: Destination, read: "_Read") -> bool:
        """Read from where the URL led before. Returns False if that has expired or has changed."""
        try:
            if read.follow(destination) is None:
                return True
        except FileChangedError:
            if read.spool:
                raise
        except TransientError as error:
            if not error.throttled and not read.was_answered:
                self._forget(read.url, destination)
            raise
        self._forget(read.url, destination)
        return False

    def _remember(self, url: str, destination: Destination) -> None:
        if len(self._destinations) >= _MAX_DESTINATIONS:
            self._destinations.clear()
        self._destinations[url] = destination

    def _forget(self, url: str, destination: Destination) -> None:
        if self._destinations.get(url) == destination:
            self._destinations.pop(url, None)


class _Probe:
    """The sink of a read that is made for its stat."""

    stat: FileStat
    wanted = True

    def begin(self, stat: FileStat) -> None:
        self.stat = stat

    def write(self, data: bytes | bytearray | memoryview) -> None:
        pass


class _NeedsWholeError(Exception):
    """The reply to a range does not tell the file's size and version."""


@dataclass(eq=False)
class _Read:
    downloader: Downloader
    url: str
    headers: Mapping[str, str]
    request: ReadRequest
    sink: Sink
    deadline: float
    known: FileStat | None
    was_answered: bool = False
    spool: Spool | None = None
    """The temporary copy that will serve this read. It is reset if the range is delivered early."""

    def follow(self, destination: Destination) -> Response | None:
        for _ in range(_MAX_REDIRECTS + 1):
            response = self._get(destination)
            if response is None and self.spool:
                self.spool.deliver(self.request, self.sink)
            if not (response and response.status in _REDIRECTS and "location" in response.headers):
                return response
            destination = redirected(destination, response.headers["location"], self.request.path)
        raise OSError(errno.ELOOP, f"more than {_MAX_REDIRECTS} redirects", self.request.path)

    def _get(self, destination: Destination) -> Response | None:
        headers = {
            k: v for k, v in self.headers.items() if destination.trusted or k == "user-agent"
        }
        # A range of a compressed reply is not a range of the file.
        headers = {"user-agent": "warmfs", **headers, "accept-encoding": "identity"}
        transport = self.downloader._transport
        try:
            return transport.read(
                destination.url,
                headers,
                self.request,
                self.sink,
                describe=partial(self._describe, destination),
                stat=_needs_whole,
                deadline=self.deadline,
                intercept=partial(self._intercept, destination),
            )
        except _NeedsWholeError:
            reader = partial(self._take_whole, destination)
            return transport.stream(destination.url, headers, reader, deadline=self.deadline)

    def _describe(self, destination: Destination, head: Response, size: int) -> FileStat:
        if self.known is None:
            # The validators of a 416 may be those of an error page.
            version = (
                "" if head.status == 416 else version_of(head, size, self.url, destination.url)
            )
            return describe(self.request.path, head, size, version)
        if size != self.known.size:
            problem = f"the download has {size} bytes, and the file {self.known.size}"
            raise OSError(errno.EPROTO, problem, self.request.path)
        return self.known

    def _stat(self, destination: Destination, head: Response) -> FileStat | None:
        """None unless the headers tell both the size and the version."""
        size = file_size(head)
        stat = None if size is None else self._describe(destination, head, size)
        return stat if stat and stat.version else None

    def _intercept(self, destination: Destination, head: Response, body: Iterator[bytes]) -> bool:
        """Returns False for a reply that the transport can put straight where it is wanted."""
        self.was_answered, stat = True, self._stat(destination, head)
        if stat and is_range(head):
            self.downloader._remember(self.url, destination)
            return False
        if stat and self.request.start == 0 and self.request.stop >= stat.size:
            return False
        if not is_whole(head):
            raise _NeedsWholeError
        self._take_whole(destination, head, body)
        return True

    def _take_whole(self, destination: Destination, head: Response, body: Iterator[bytes]) -> None:
        request, stat = self.request, self._stat(destination, head)
        if stat:
            require_version(request, stat)
            if request.start >= stat.size or isinstance(self.sink, _Probe):
                return self.sink.begin(stat)
        spools, new = self.downloader._spools, Spool(stat)
        # Without a length, an ETag can still show that the file has been copied already.
        etag = version_of(head, -1, self.url, destination.url)
        earlier = None if stat else spools.find(request.path, etag)
        self.spool = earlier or spools.add(request.path, new)
        if self.spool is not new:
            return None
        errors: list[Exception] = []

        def deliver_early() -> None:
            if self.spool and new.has(request):
                self.spool = None
                try:
                    new.deliver(request, self.sink)
                except Exception as error:  # Other reads still want the rest of the file.
                    errors.append(error)

        def by_content(size: int, digest: str) -> FileStat:
            stat = self._describe(destination, head, size)
            return stat if stat.version else replace(stat, version=digest)

        new.fill(body, by_content, deliver_early)
        spools.completed(new)
        if errors:
            raise errors.pop()


def _needs_whole() -> FileStat:
    raise _NeedsWholeError
