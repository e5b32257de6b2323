"""HTTP/1.1 for the object stores, on libcurl.

URLs are sent as they are, so callers percent-encode them. Redirects are not followed, and bodies
are not decoded. Nothing is repeated here: a failure that may pass is a `TransientError`.
"""

import errno
import logging
import os
import re
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import pycurl

from warmfs._util.checksums import Bytes
from warmfs.errors import TransientError, changed
from warmfs.filesystems._http_connection import Exchange, Lender, Receiver, Route
from warmfs.filesystems._http_pool import UnwantedError, connections
from warmfs.filesystems._http_reply import RangeCompleteError, RangeReader, Response, parse_head
from warmfs.filesystems._http_trust import Trust, find_trust
from warmfs.filesystems._http_vigil import Vigil
from warmfs.plugins import FileStat, ReadRequest, Sink
from warmfs.plugins._retry import note_progress

__all__ = ["Body", "Response", "Transport"]

Body = bytes | Sequence[Bytes]

_log = logging.getLogger("warmfs.requests")

_LONGEST_SILENCE_SECONDS = 30.0

_ORIGIN = re.compile(r"https?://[^/?#]+")
_HEADER_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_LINE_BREAK = re.compile(r"[\r\n\0]")

_CURL_UNTRUSTED = 60
# Failures that lie in the configuration, by libcurl's code: protocol, URL, missing feature,
# memory, argument, client certificate, cipher, server certificate, CA file, issuer, and a demand
# for a client certificate.
_CURL_PERMANENT = frozenset({1, 3, 4, 27, 43, 58, 59, _CURL_UNTRUSTED, 77, 83, 98})


class Transport:
    """TLS and proxy settings. Threads share one, and all share the process's connections.

    `verify` is a CA bundle or hashed directory, True for the environment's or the system's, or
    False. `proxies` maps "http" or "https" to a URL, and overrides the environment.
    `client_certificate` is the paths of a certificate and its key.
    """

    def __init__(
        self,
        verify: bool | str = True,
        proxies: Mapping[str, str] | None = None,
        client_certificate: tuple[str, str | None] | None = None,
    ) -> None:
        self._verify = verify
        self._proxies = dict(proxies or {})
        self._client_certificate = client_certificate
        self._routes: dict[str, Route] = {}

    def request(
        self,
        method: str,
        url: str,
        headers: Mapping[str, str],
        body: Body | None = None,
        *,
        deadline: float,
        work: int | None = None,
    ) -> Response:
        """Return the whole reply, whatever its status, unless that is `Response.transient`.

        `body` is not copied. `deadline` bounds silence, not the length of the transfer.
        `work` is how many bytes a PUT or POST makes the store copy or assemble; see `Vigil`.
        """
        received = bytearray()
        pieces = [body] if isinstance(body, bytes) else body
        if pieces is None and method in ("POST", "PUT", "PATCH"):
            pieces = []
        lines = self._exchange(
            method, url, headers, pieces, lambda _: received.extend, deadline, work=work
        )
        return _complete(parse_head(lines), received, url)

    def read(
        self,
        url: str,
        headers: Mapping[str, str],
        request: ReadRequest,
        sink: Sink,
        *,
        describe: Callable[[Response, int], FileStat],
        stat: Callable[[], FileStat],
        deadline: float,
        ranged: bool = True,
    ) -> Response | None:
        """Do `Backend.read` with a GET, or return the store's refusal, with `sink` untouched.

        Without `ranged`, all of the file is asked for, and dropped after the range. `describe`
        builds the stat from a reply's headers and the file's size; its version is held to
        `request.version`.
        `stat` asks the store, and is called only if a reply does not give the size, or if it is a
        416 and `describe` finds no version ("").
        """
        reader = RangeReader(request, sink, describe, stat)
        received = bytearray()

        def open_body(lines: list[bytes]) -> Receiver:
            head = parse_head(lines)
            return reader.begin(head) if head.status in (200, 206) else received.extend

        if ranged:
            headers = {"Range": f"bytes={request.start}-{request.stop - 1}", **headers}
        try:
            lines = self._exchange(
                "GET",
                url,
                headers,
                None,
                open_body,
                deadline,
                lambda: sink.wanted,
                request.fresh_connection,
                reader.lend,
            )
        except UnwantedError:
            return None
        except RangeCompleteError:
            lines = []
        if not reader.begun:
            head = parse_head(lines)
            if head.status not in (200, 206, 416):
                if head.status in (404, 412) and request.version is not None:
                    raise changed(request.path)
                return _complete(head, received, url)
            reader.begin(head)
        reader.finish()
        return None

    def _exchange(
        self,
        method: str,
        url: str,
        headers: Mapping[str, str],
        body: Sequence[Bytes] | None,
        open_body: Callable[[list[bytes]], Receiver],
        deadline: float,
        wanted: Callable[[], bool] | None = None,
        fresh: bool = False,
        lend: Lender | None = None,
        work: int | None = None,
    ) -> list[bytes]:
        """Return the reply's header lines."""
        header_lines = _header_lines(headers)
        patience = min(deadline, _LONGEST_SILENCE_SECONDS)
        while True:
            route = self._route(url)
            exchange = Exchange(
                method, url, header_lines, body, open_body, patience, wanted, fresh, lend
            )
            if work is not None:
                exchange.vigil = Vigil(work, patience, partial(self._answers, route.origin))
            started = time.monotonic()
            try:
                connections.run(route, exchange)
                return exchange.lines
            except pycurl.error as error:
                if error is exchange.error:
                    raise
                code, message = int(error.args[0]), str(error.args[-1])
            finally:
                if body is not None:
                    note_progress(started, exchange.alive_at)
                # The error's traceback holds the exchange; a cycle would keep the sink alive.
                exchange.error = exchange.error and UnwantedError()
                if _log.isEnabledFor(logging.DEBUG):
                    _log.debug(
                        "%s %s %s: %s in %.1f ms",
                        method,
                        _public(url),
                        headers.get("Range") or headers.get("Content-Range") or "-",
                        parse_head(exchange.lines).status or "no reply",
                        (time.monotonic() - started) * 1000,
                    )
            if message.startswith("Unsupported proxy"):  # It goes on to quote the password.
                raise OSError(errno.EINVAL, "the proxy's URL is malformed, or of an unknown kind")
            if code != _CURL_UNTRUSTED or not self._trust_next(route):
                raise _failure(code, f"{method} {_public(url)}: {message}")

    def _answers(self, origin: str, deadline: float) -> bool:
        """Whether the store is up. A refusal shows that too, so this needs no credentials."""
        try:
            self.request("HEAD", f"{origin}/", {}, deadline=deadline)
        except TransientError as error:
            return error.throttled
        except OSError:
            return False
        return True

    def _route(self, url: str) -> Route:
        match = _ORIGIN.match(url)
        if match is None:
            raise ValueError(f"not an http or https URL: {_public(url)!r}")
        origin = match[0]
        if origin not in self._routes:
            secure = origin.startswith("https")
            proxy = self._proxies.get("https" if secure else "http")
            # libcurl reads the other proxy variables itself, and no_proxy in any case.
            if not (proxy or secure or {"http_proxy", "REQUEST_METHOD"} & os.environ.keys()):
                proxy = os.environ.get("HTTP_PROXY")
            trust = self._trusts()[0] if secure and self._verify else None
            self._routes[origin] = Route(origin, trust, proxy, self._client_certificate)
        return self._routes[origin]

    def _trusts(self) -> list[Trust]:
        return find_trust(self._verify if isinstance(self._verify, str) else None)

    def _trust_next(self, route: Route) -> bool:
        trusts = self._trusts()
        if route.trust is None or route.trust not in trusts[:-1]:
            return False
        self._routes[route.origin] = route._replace(trust=trusts[trusts.index(route.trust) + 1])
        return True


def _header_lines(headers: Mapping[str, str]) -> list[bytes]:
    lines = [b"Expect:"]  # A name without a value removes a header that libcurl would add.
    for name, value in headers.items():
        if not _HEADER_NAME.fullmatch(name) or _LINE_BREAK.search(value):
            raise ValueError(f"{name!r} cannot be sent as an HTTP header with this name and value")
        if name.lower() != "expect":
            lines.append((f"{name}: {value}" if value.strip() else f"{name};").encode())
    return lines


def _complete(head: Response, body: bytearray, url: str) -> Response:
    response = Response(head.status, head.headers, bytes(body))
    if response.transient:
        # Not the body: servers quote the request in it, upload ids included.
        raise response.error(_public(url))
    return response


def _failure(code: int, message: str) -> OSError:
    if code == _CURL_UNTRUSTED:
        message += "; to trust a private authority, set REQUESTS_CA_BUNDLE to its certificate"
    return OSError(errno.EIO, message) if code in _CURL_PERMANENT else TransientError(message)


def _public(url: str) -> str:
    """The URL without a password or the values in its query, which may grant access."""
    address, mark, query = url.partition("?")
    address = re.sub(r"(?<=://)[^/]*@", "", address)
    return address + mark + re.sub(r"=[^&]*", "=...", query)
