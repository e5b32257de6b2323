"""Authorised requests to one account, and the errors that they end in."""

import errno
import os
import re
from collections.abc import Callable, Mapping, Sequence
from email.utils import formatdate
from typing import TYPE_CHECKING, TypeVar
from urllib.parse import quote, urlencode
from xml.etree import ElementTree

from warmfs.errors import FileChangedError, TransientError
from warmfs.plugins import Retry
from warmfs.plugins.toolkit import Response, Transport

if TYPE_CHECKING:
    from warmfs.filesystems.azure._account import Account, Grant

R = TypeVar("R", bound=Response | None)

Query = Mapping[str, str | int | None]
"""Parameters that are None are left out."""

_API_VERSION = "2023-11-03"
_MESSAGE = re.compile(rb"<Message>([^<\n]*)")
_ERRNOS = {
    "BlobAlreadyExists": errno.EEXIST,
    "ContainerAlreadyExists": errno.EEXIST,
    "DirectoryIsNotEmpty": errno.ENOTEMPTY,
    "PublicAccessNotPermitted": errno.EACCES,
}


# This backend uses public names alone, so it has its own copies of two of warmfs's helpers.
def os_error(code: int, path: str) -> OSError:
    return OSError(code, os.strerror(code), path)


def changed(path: str) -> FileChangedError:
    return FileChangedError(f"{path!r} changed while it was in use; open it again")


def error_code(response: Response) -> str:
    return response.headers.get("x-ms-error-code", "")


class Client:
    """Sends requests. Each is made once, or twice if the service has rejected its grant."""

    def __init__(
        self,
        account: "Account",
        transport: Transport,
        retry: Callable[[], Retry],
        idle_timeout: float,
    ) -> None:
        self.account, self.transport = account, transport
        self._retry, self._idle_timeout = retry, idle_timeout

    @property
    def retry(self) -> Retry:
        return self._retry()

    @property
    def idle_timeout(self) -> float:
        """The seconds for which a request may be idle."""
        return min(self.retry.deadline, self._idle_timeout)

    def url(self, path: str, query: Query, grant: "Grant | None" = None) -> str:
        """Refuses a name that the service would take for another."""
        if "\\" in path or not {".", ".."}.isdisjoint(path.split("/")):
            raise OSError(
                errno.EINVAL, "Azure has no name with a backslash, or a . or .. part", path
            )
        pairs = {name: value for name, value in query.items() if value is not None}
        text = "&".join(filter(None, [urlencode(pairs, quote_via=quote), grant and grant.query]))
        return f"{self.account.url}/{quote(path)}" + (f"?{text}" if text else "")

    def authorized(self, send: Callable[["Grant", dict[str, str]], R]) -> R:
        """Call `send` with a grant and its headers, and once more if that was out of date."""
        grant = self.account.grant(self.idle_timeout)
        response = send(grant, _headers(grant))
        if _rejects_grant(response):
            fresh = self.account.replace(grant, self.idle_timeout)
            return send(fresh, _headers(fresh)) if fresh else response
        return response

    def send(
        self,
        method: str,
        path: str,
        query: Query | None = None,
        headers: Mapping[str, str] | None = None,
        body: bytes | Sequence[memoryview] | None = None,
    ) -> Response:
        def attempt(grant: "Grant", common: dict[str, str]) -> Response:
            url = self.url(path, query or {}, grant)
            sent = {**common, **(headers or {})}
            return self.transport.request(method, url, sent, body, deadline=self.idle_timeout)

        response = self.authorized(attempt)
        if body and response.status == 400 and re.search(rb"(?i)md5.*match", response.body):
            raise TransientError(f"the service received other bytes than were sent for {path!r}")
        return response

    def check(self, response: Response, path: str, *expected: int) -> Response:
        """Return the reply if it has exactly an expected status.

        A proxy may answer 200 to anything.
        """
        if response.status not in expected:
            raise self.error(response, path)
        return response

    def document(self, response: Response, path: str, root: str) -> ElementTree.Element:
        try:
            found = ElementTree.fromstring(self.check(response, path, 200).body)
        except ElementTree.ParseError:
            found = None
        if found is None or found.tag != root:
            raise self.error(response, path)
        return found

    def error(self, response: Response, path: str) -> OSError:
        code, url = error_code(response), self.account.url
        if response.status < 400:
            problem = f"HTTP {response.status}: {url} did not answer as Azure Storage does"
            return OSError(errno.EPROTO, problem, path)
        if code == "ContainerNotFound":
            container = path.partition("/")[0]
            return OSError(errno.ENOENT, f"There is no container {container!r} at {url}", path)
        # Only the first line: the details quote the request, with its signature.
        message = (
            found[1].decode(errors="replace") if (found := _MESSAGE.search(response.body)) else ""
        )
        detail = f"{code}: {message}".strip(": ")
        if code in _ERRNOS:
            return OSError(_ERRNOS[code], detail, path)
        return response.error(path, detail)


def _rejects_grant(response: Response | None) -> bool:
    if response is None:
        return False
    return response.status == 401 or error_code(response) == "AuthenticationFailed"


def _headers(grant: "Grant") -> dict[str, str]:
    headers = {"x-ms-version": _API_VERSION, "x-ms-date": formatdate(usegmt=True)}
    return headers | {"authorization": f"Bearer {grant.bearer}"} if grant.bearer else headers
