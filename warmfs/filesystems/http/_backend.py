"""The backend: its options, its paths and its errors. A path is a URL without its scheme."""

import errno
import os
from collections.abc import Mapping
from typing import Any, ClassVar

from warmfs.filesystems.http._download import Downloader
from warmfs.filesystems.http._urls import parse_path
from warmfs.plugins import Backend, Capability, FileStat, ReadRequest, Sink
from warmfs.plugins.toolkit import Response, Transport


class HTTPBackend(Backend):
    # Not CANCELLABLE: a read from a server that ignores ranges goes on to the end of the file, so
    # it must run on one of warmfs's threads and not on the caller's.
    capabilities = Capability.NO_LISTING | Capability.URLS
    scheme: ClassVar[str] = "http"

    def __init__(
        self,
        headers: Mapping[str, str] | None = None,
        client_kwargs: Mapping[str, Any] | None = None,
        ca_bundle: str | os.PathLike[str] | None = None,
        proxy: str | None = None,
        **unknown: Any,
    ) -> None:
        """fsspec's HTTP filesystem takes headers in either of the first two."""
        client = dict(client_kwargs or {})
        self._headers = _checked(client.pop("headers", None)) | _checked(headers)
        if names := [*unknown, *client]:
            raise ValueError(
                f"{self.scheme}:// has no option {min(names)!r}; "
                "it takes headers, ca_bundle and proxy"
            )
        proxies = dict.fromkeys(("http", "https"), proxy) if proxy else None
        verify = os.fspath(ca_bundle) if ca_bundle else True
        self._downloader = Downloader(Transport(verify, proxies, obey_retry_after=True))

    @classmethod
    def normalize(cls, path: str) -> str:
        """A fragment never reaches the server. Anything else may matter to it, a final "/" too."""
        return path.partition("#")[0]

    def stat(self, path: str, revision: str | None = None) -> FileStat:
        url, login = parse_path(self.scheme, path)
        found = self._downloader.stat(url, login | self._headers, path, self.retry.deadline)
        if isinstance(found, Response):
            raise _error(found, path)
        return found

    def read(self, request: ReadRequest, sink: Sink) -> None:
        url, login = parse_path(self.scheme, request.path)
        headers = login | self._headers
        if response := self._downloader.read(url, headers, request, sink, self.retry.deadline):
            raise _error(response, request.path)


class HTTPSBackend(HTTPBackend):
    scheme = "https"


def _checked(headers: Mapping[str, str] | None) -> dict[str, str]:
    """The headers, with their names in lower case."""
    if not isinstance(headers, Mapping | None):
        raise ValueError("headers must be a dict of names and values")
    found = {str(name).lower(): str(value) for name, value in (headers or {}).items()}
    for name, value in found.items():
        if name in ("range", "if-range") or (name == "accept-encoding" and value != "identity"):
            raise ValueError(f"the header {name!r} cannot be set: it would change the file's bytes")
    return found


def _error(response: Response, path: str) -> OSError:
    """The body is left out, since servers quote the request in it."""
    if response.status == 410:
        response = response._replace(status=404)
    if response.status < 400:
        return OSError(errno.EPROTO, f"HTTP {response.status}: the server sent no file", path)
    is_signed = response.status in (400, 401, 403) and "?" in path
    return response.error(path, "if the URL is signed, it may have expired" if is_signed else "")
