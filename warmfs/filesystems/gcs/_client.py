"""Authorised requests to one endpoint, and the errors that they end in."""

import errno
import json
import os
import re
from collections.abc import Callable, Mapping
from typing import TypeVar, cast
from urllib.parse import quote

from warmfs.errors import ChecksumError
from warmfs.filesystems.gcs._auth import Authorizer
from warmfs.filesystems.gcs._options import Options
from warmfs.filesystems.gcs._principal import LOG_IN
from warmfs.filesystems.gcs._resources import Resource, malformed, object_route, split
from warmfs.plugins import Retry
from warmfs.plugins._http import Body, Response, Transport

R = TypeVar("R", bound=Response | None)

Query = Mapping[str, str | int | None]
"""Parameters that are None are left out."""

_NO_BUCKET = re.compile(rb"specified bucket does not exist|<Code>NoSuchBucket<")
_XML_MESSAGE = re.compile(r"<(?:Code|Message|Details)>([^<]*)")
_BAD_CHECKSUM = re.compile(r"BadDigest|crc32c.*(n.t|not) match", re.IGNORECASE | re.DOTALL)
# The signs of an organisation policy in a 412. Only "orgPolicy" is a reason code. The other two are
# messages that come under the reason "conditionNotMet".
_POLICY = re.compile(rb"orgPolicy|violates constraint|public access prevention is enforced")


def uncached() -> dict[str, str]:
    """A parameter that makes a GET's URL unique.

    Google caches a public object's bytes and metadata, for an hour by default, and ignores a
    request's Cache-Control.
    """
    return {"warmfs": os.urandom(8).hex()}


def is_missing_bucket(response: Response) -> bool:
    return response.status == 404 and _NO_BUCKET.search(response.body) is not None


class Client:
    """Sends requests. Each is made once, or twice if the store has rejected its token."""

    def __init__(self, options: Options, retry: Callable[[], Retry]) -> None:
        self.options = options
        self.authorizer = Authorizer(options)
        proxies = dict.fromkeys(("http", "https"), options.proxy) if options.proxy else None
        self.transport = Transport(options.ca_bundle or True, proxies)
        self._retry = retry

    @property
    def retry(self) -> Retry:
        return self._retry()

    @property
    def idle_timeout(self) -> float:
        """The seconds for which a request may be idle."""
        return min(self._retry().deadline, self.options.requests_timeout, 30.0)

    def project(self, purpose: str) -> str:
        if project := self.authorizer.project(self.idle_timeout):
            return project
        if not self.authorizer.headers(self.idle_timeout):
            return "<none>"  # What Google's client tells an emulator. The store itself says 401.
        raise OSError(errno.EINVAL, f"{purpose} needs a project: pass project=")

    def payer(self) -> str | None:
        payer = self.options.requester_pays
        if payer is True and not (payer := self.authorizer.project(self.idle_timeout)):
            raise OSError(errno.EINVAL, "requester_pays needs a project to bill: pass project=")
        return payer or None

    def target(self, route: str, query: Query) -> str:
        """The URL without the endpoint."""
        pairs = [
            f"{name}={quote(str(value), safe='')}" if value != "" else name
            for name, value in {"userProject": self.payer(), **query}.items()
            if value is not None
        ]
        return f"{route}?{'&'.join(pairs)}" if pairs else route

    def authorized(self, send: Callable[[Mapping[str, str]], R]) -> R:
        """Call `send` with the credentials' headers, and once more if they were out of date."""
        headers = self.authorizer.headers(self.idle_timeout)
        response = _plain(send(headers))
        # To a request without credentials, the XML API says 403 where the JSON API says 401.
        if response is not None and response.status in ((401,) if headers else (401, 403)):
            fresh = self.authorizer.replace(headers, self.idle_timeout)
            if fresh is not None:
                return _plain(send(fresh))
        return response

    def send(
        self,
        method: str,
        route: str,
        query: Query | None = None,
        body: Body | Resource | None = None,
        headers: Mapping[str, str] | None = None,
        work: int | None = None,
    ) -> Response:
        """As `Transport.request`. A dict is sent as JSON."""
        url = self.options.endpoint + self.target(route, query or {})
        extra = dict(headers or {})
        if isinstance(body, dict):
            extra["Content-Type"] = "application/json; charset=UTF-8"
        data = json.dumps(body).encode() if isinstance(body, dict) else body

        def attempt(auth: Mapping[str, str]) -> Response:
            sent = {**auth, **extra}
            return self.transport.request(
                method, url, sent, data, deadline=self.idle_timeout, work=work
            )

        return self.authorized(attempt)

    def resource(self, response: Response, path: str) -> Resource:
        """The JSON of a successful reply, or else its error."""
        self.check(response, path)
        try:
            resource = json.loads(response.body)
        except ValueError:
            resource = None
        except RecursionError:
            raise malformed(path, "its JSON is nested too deeply") from None
        if not isinstance(resource, dict):
            endpoint = self.options.endpoint
            raise OSError(errno.EPROTO, f"{endpoint} did not answer in Cloud Storage's JSON", path)
        return resource

    def look_up(self, path: str, revision: str | None = None) -> Response:
        return self.send("GET", object_route(path), {"generation": revision, **uncached()})

    def check(self, response: Response, path: str) -> None:
        if not response.ok:
            raise self.error(response, path)

    def error(self, response: Response, path: str) -> OSError:
        """The error for a failed reply. It says so if the bucket or the endpoint is at fault."""
        endpoint = self.options.endpoint
        if is_missing_bucket(response):
            message = f"There is no bucket {split(path)[0]!r} at {endpoint}"
            return OSError(errno.ENOENT, message, path)
        if 300 <= response.status < 400:
            message = (
                f"HTTP {response.status}: {endpoint} answers with a redirect, which is not "
                "followed; check endpoint_url and the proxy"
            )
            return OSError(errno.EIO, message, path)
        try:
            detail = _explanation(response.body)
        except RecursionError:  # The body is JSON that is nested too deeply.
            return response.error(path)
        if response.status == 400 and _BAD_CHECKSUM.search(detail):
            return ChecksumError(f"the store received other bytes than were sent for {path!r}")
        if response.status == 400 and "requester pays" in detail.lower():
            detail = "the bucket bills its readers; pass requester_pays=True and project="
            response = response._replace(status=403)
        elif response.status in (401, 403) and self.authorizer.fell_back_to_anonymous:
            detail = f"no Google credentials were found, and the bucket is not public. {LOG_IN}"
        return response.error(path, detail)


def _plain(response: R) -> R:
    """The reply, with a misleading status replaced by the one that fits its error."""
    if response is None:
        return response
    if response.status == 400 and b"<Code>ExpiredToken<" in response.body:
        return cast(R, response._replace(status=401))
    if response.status == 412 and _POLICY.search(response.body):
        return cast(R, response._replace(status=403))  # No precondition of ours has failed.
    return response


def _explanation(body: bytes) -> str:
    text = body[:8192].decode(errors="replace")
    try:
        text = str(json.loads(text)["error"]["message"])
    except (ValueError, KeyError, TypeError):
        text = " ".join(_XML_MESSAGE.findall(text)) or text
    return re.sub(r"(upload_?id\W{1,3})[\w-]+", r"\1...", text, flags=re.IGNORECASE)
