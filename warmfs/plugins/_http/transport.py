"""Requests and ranged reads, and the errors that they end in."""

import errno
import logging
import os
import re
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from typing import NamedTuple, cast

from warmfs._observing.counting import RequestCounter
from warmfs._util.checksums import Bytes
from warmfs._util.extension import transport_problem
from warmfs._util.memo import Memo
from warmfs._util.urls import public_url
from warmfs.errors import TransientError, changed
from warmfs.plugins._backend import FileStat, ReadRequest, Sink
from warmfs.plugins._direct import DirectSink
from warmfs.plugins._http.connection import Route
from warmfs.plugins._http.exchange import Consumer, Exchange, TransferError, UnwantedError
from warmfs.plugins._http.liveness import LivenessProbe
from warmfs.plugins._http.pool import Slot, connections
from warmfs.plugins._http.proxies import find_proxy
from warmfs.plugins._http.reply import Layout, Response, check_range
from warmfs.plugins._http.trust import Trust, find_trust
from warmfs.plugins._retry import excuse

Body = bytes | Sequence[Bytes]
Reader = Callable[[Response, Iterator[bytes]], bool | None]
"""Is given a reply's headers and its body. It lets exceptions from the body pass through."""

_log = logging.getLogger("warmfs.requests")

_LONGEST_IDLE_SECONDS = 30.0
# The explanation in an error's body comes first. The rest is not downloaded.
_MAX_ERROR_BODY = 64 * 1024
# The longest replies are pages of listings: 1,000 objects with 8 KiB of metadata each.
_MAX_BODY = 64 * 1024 * 1024
# Reading this much of a file this large is slow enough on the fallback to deserve a warning.
_LARGE_RANGE, _LARGE_FILE = 1024 * 1024, 32 * 1024 * 1024

_ORIGIN = re.compile(r"https?://[^/?#]+")
_HEADER_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")

_CURL_OUT_OF_MEMORY = 27
_CURL_UNTRUSTED = 60
# Failures that lie in the configuration, by libcurl's code: protocol, URL, missing feature,
# memory, argument, client certificate, cipher, server certificate, CA file, issuer, and a demand
# for a client certificate.
_CURL_PERMANENT = {1, 3, 4, _CURL_OUT_OF_MEMORY, 43, 58, 59, _CURL_UNTRUSTED, 77, 83, 98}

_fallback_warnings = ["warmfs reads large files more slowly without its C extension: {}"]


class _Request(NamedTuple):
    method: str
    url: str
    headers: Mapping[str, str]
    body: tuple[Bytes, ...] | None
    deadline: float
    work: int | None = None
    sink: Sink | None = None
    fresh: bool = False


class Transport:
    """An HTTP/1.1 client. Threads share one, and all share the process's connections.

    URLs are sent as they are, so callers percent-encode them. Redirects are not followed, and
    bodies are not decoded. Nothing is repeated: a failure that may pass is a `TransientError`.

    `verify` is a CA bundle or hashed directory, True for the environment's or the system's, or
    False. `proxies` maps "http" or "https" to a URL, and overrides the environment. `all_proxy`
    says whether the variable ALL_PROXY counts. `client_certificate` is the paths of a certificate
    and its key. With `obey_retry_after`, a retry waits for as long as the server has asked.
    """

    def __init__(
        self,
        verify: bool | str = True,
        proxies: Mapping[str, str] | None = None,
        client_certificate: tuple[str, str | None] | None = None,
        *,
        all_proxy: bool = True,
        obey_retry_after: bool = False,
    ) -> None:
        self._verify = verify
        self._proxies = dict(proxies or {})
        self._all_proxy = all_proxy
        self._obey_retry_after = obey_retry_after
        self._client_certificate = client_certificate
        self._routes: Memo[str, Route] = Memo()
        self._requests = RequestCounter()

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
        """Return the reply, whatever its status, unless that is `Response.transient`.

        `body` is not copied. `deadline` bounds silence, not the length of the transfer. `work` is
        how many bytes a PUT or POST makes the store copy or assemble, which excuses a longer
        silence. An error's body is cut at 64 KiB, and any other beyond 64 MiB is an `OSError`.
        """
        pieces: tuple[Bytes, ...] | None
        if body is None:
            pieces = () if method in ("POST", "PUT", "PATCH") else None
        else:
            pieces = (body,) if isinstance(body, bytes) else tuple(body)
        request = _Request(method, url, headers, pieces, deadline, work)
        return cast(Response, self._run(request, partial(_read_reply, url)))

    def stream(
        self, url: str, headers: Mapping[str, str], reader: Reader, *, deadline: float
    ) -> Response | None:
        """GET a body of any length. `reader` is given a 200, and any other reply is returned."""

        def consume(exchange: Exchange, head: Response) -> Response | None:
            if head.status != 200:
                return _read_reply(url, exchange, head)
            reader(head, iter(exchange.next_chunk, b""))
            return None

        return self._run(_Request("GET", url, headers, None, deadline), consume)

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
        intercept: Reader | None = None,
    ) -> Response | None:
        """Do `Backend.read` with a GET, or return an error response with `sink` untouched.

        The reply's range is checked, and its body goes straight to where warmfs wants it, without
        the GIL. That takes the very `sink` that `Backend.read` was given, and not a wrapper.

        `describe` builds the stat from a reply's headers and the file's size; its version is held
        to `request.version`. `stat` asks the store, and is called only if a reply does not give the
        size, or if it is a 416 and `describe` finds no version. `intercept` sees a 200 or a 206
        first. It returns True if it has dealt with it, and otherwise leaves the body alone.
        """

        def consume(exchange: Exchange, head: Response) -> Response | None:
            if head.status in (200, 206) and intercept:
                exchange.watch(None)  # It may go on after this range, for other readers.
                if intercept(head, iter(exchange.next_chunk, b"")):
                    return None
                exchange.watch(sink)
            if head.status in (200, 206, 416):
                _deliver(exchange, request, check_range(request, head, describe, stat), sink)
                return None
            if head.status in (404, 412) and request.version is not None:
                raise changed(request.path)
            return _read_reply(url, exchange, head)

        headers = {"Range": f"bytes={request.start}-{request.stop - 1}", **headers}
        fresh = request.fresh_connection
        try:
            return self._run(
                _Request("GET", url, headers, None, deadline, None, sink, fresh), consume
            )
        except UnwantedError:
            return None

    def _run(self, request: _Request, consume: Consumer) -> Response | None:
        """Make an attempt, and another only if the request was not sent and that can be mended."""
        if sys.is_finalizing():
            raise OSError(errno.ECANCELED, "the interpreter is shutting down; use atexit instead")
        on_cancel = getattr(request.sink, "on_cancel", None)
        while True:
            route, slot = self._route(request.url), None
            try:
                slot = connections.try_acquire(route) or _wait_for_slot(route, request.sink)
                try:
                    connection = slot.connect(route, request.fresh)
                except MemoryError:
                    _make_do_without(slot, _shortage() or _out_of_memory())
                    continue
                if on_cancel:
                    on_cancel(connection.wake)
                return self._exchange(request, route, slot, consume)
            except TransferError as error:
                if error.code and not error.sent:
                    # libcurl has many ways to report a lack of descriptors, and none names it.
                    shortage = _shortage()
                    if slot and (shortage or error.code == _CURL_OUT_OF_MEMORY):
                        _make_do_without(slot, shortage or _out_of_memory())
                        continue
                    if error.code == _CURL_UNTRUSTED and self._trust_next(route):
                        continue
                raise _failure(error, request) from None
            finally:
                try:
                    if on_cancel:
                        on_cancel(None)
                finally:
                    if slot is not None:
                        connections.release(slot)

    def _exchange(
        self, request: _Request, route: Route, slot: Slot, consume: Consumer
    ) -> Response | None:
        method, url, headers, body, deadline, work, sink, _ = request
        idle_timeout, probe = min(deadline, _LONGEST_IDLE_SECONDS), None
        if work is not None:
            probe = LivenessProbe(work, idle_timeout, partial(self._answers, route.origin))
        assert slot.connection is not None
        exchange, started = Exchange(slot.connection, idle_timeout, sink, probe), time.monotonic()
        self._requests.count()
        try:
            head = exchange.begin(method, url.encode("ascii"), header_lines(headers), body)
            if head.status == 407:
                raise _refused_by_proxy(407, request)
            if self._obey_retry_after and head.transient and (pause := head.retry_after):
                raise TransientError(
                    f"HTTP {head.status}: the server asks for a pause of {pause} s: "
                    f"{public_url(url)!r}",
                    throttled=True,
                    status=head.status,
                    retry_after=pause,
                )
            return consume(exchange, head)
        finally:
            if body is not None:
                exchange.excuse_progress()
            if _log.isEnabledFor(logging.DEBUG):
                _log.debug(
                    "%s %s %s: %s in %.1f ms",
                    method,
                    public_url(url),
                    headers.get("Range") or headers.get("Content-Range") or "-",
                    exchange.status or "no reply",
                    (time.monotonic() - started) * 1000,
                )

    def _answers(self, origin: str, deadline: float) -> bool:
        """Whether the store is up. An error response shows that too, so it needs no credentials."""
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
            raise ValueError(f"not an http or https URL: {public_url(url)!r}")
        origin = match[0]
        if (route := self._routes.get(origin)) is None:
            proxy = find_proxy(origin, self._proxies, self._all_proxy)
            secure = origin.startswith("https") or (proxy or "").lower().startswith("https")
            trust = self._trusts()[0] if secure and self._verify else None
            route = self._routes[origin] = Route(origin, trust, proxy, self._client_certificate)
        return route

    def _trusts(self) -> list[Trust]:
        return find_trust(self._verify if isinstance(self._verify, str) else None)

    def _trust_next(self, route: Route) -> bool:
        trusts = self._trusts()
        if route.trust is None or route.trust not in trusts[:-1]:
            return False
        self._routes[route.origin] = route._replace(trust=trusts[trusts.index(route.trust) + 1])
        return True


def _wait_for_slot(route: Route, sink: Sink | None) -> Slot:
    on_cancel = getattr(sink, "on_cancel", None)

    def keep_waiting(wake: Callable[[], None]) -> None:
        if on_cancel:
            on_cancel(wake)
        if sink is not None and not sink.wanted:
            raise UnwantedError

    started = time.monotonic()
    slot = connections.wait(route, keep_waiting)
    excuse(time.monotonic() - started)
    return slot


def _deliver(exchange: Exchange, request: ReadRequest, layout: Layout, sink: Sink) -> None:
    stat, skip, size, missing, exact = layout
    if size >= _LARGE_RANGE and stat.size >= _LARGE_FILE and _fallback_warnings:
        _warn_of_fallback()
    sink.begin(stat)
    target = getattr(sink, "target", None)
    if target is not None and exact and request.start + size <= target.stop:
        exchange.fill(cast(DirectSink, sink), target, request.start)
        size = 0
    offset = request.start
    while size and (chunk := exchange.next_chunk()):
        wanted = chunk if exact else memoryview(chunk)[skip : skip + size]
        skip = max(0, skip - len(chunk))
        if not wanted:
            continue
        if target is None:
            sink.write(wanted)
        elif target.closed:
            return
        else:
            target.write(offset, wanted)
            cast(DirectSink, sink).received(len(wanted))
        offset, size = offset + len(wanted), size - len(wanted)
    if size or missing:
        raise TransientError(f"the store sent only part of a range of {request.path!r}")


def _warn_of_fallback() -> None:
    try:
        message = _fallback_warnings.pop()  # Only one thread gets it.
    except IndexError:
        return
    if problem := transport_problem():
        warnings.warn(message.format(problem), RuntimeWarning, stacklevel=1)


def _read_reply(url: str, exchange: Exchange, head: Response) -> Response:
    is_error = head.status >= 300
    limit, chunks, size = _MAX_ERROR_BODY if is_error else _MAX_BODY, [], 0
    try:
        while size <= limit and (chunk := exchange.next_chunk()):
            chunks.append(chunk)
            size += len(chunk)
    except TransferError:
        if not head.transient:
            raise
    if head.transient:
        # Not the body: servers quote the request in it, upload ids included.
        raise head.error(public_url(url))
    if size > limit and not is_error:
        raise OSError(
            errno.EMSGSIZE, f"the reply is longer than {limit >> 20} MiB", public_url(url)
        )
    return Response(head.status, head.headers, b"".join(chunks)[:limit])


def header_lines(headers: Mapping[str, str]) -> bytes:
    """The lines for `Connection.start`."""
    values = "".join(headers.values())
    if "\n" in values or "\r" in values or "\0" in values:
        name = next(name for name, value in headers.items() if {"\n", "\r", "\0"} & set(value))
        raise ValueError(f"the value of the HTTP header {name!r} holds a line break")
    lines = [
        f"{name}: {value}\0" if (value := headers[name]).strip() else f"{name};\0"
        for name in _names_to_send(*headers)
    ]
    # A name without a value removes a header that libcurl would add.
    return f"Expect:\0{''.join(lines)}".encode()


@lru_cache(maxsize=256)
def _names_to_send(*names: str) -> list[str]:
    for name in names:
        if not _HEADER_NAME.fullmatch(name):
            raise ValueError(f"{name!r} cannot be the name of an HTTP header")
    return [name for name in names if name.lower() != "expect"]


def _shortage() -> OSError | None:
    """The error, if the process cannot open the few descriptors that a new connection needs."""
    opened: list[int] = []
    try:
        for _ in range(3):
            opened += os.pipe()
    except OSError as error:
        advice = "no descriptor is left for a connection; raise `ulimit -n`, or close some files"
        return OSError(error.errno, f"{error.strerror}: {advice}")
    finally:
        for descriptor in opened:
            os.close(descriptor)
    return None


def _out_of_memory() -> OSError:
    return OSError(errno.ENOMEM, "there is no memory or no descriptor left for a connection")


def _make_do_without(slot: Slot, shortage: OSError) -> None:
    if not connections.make_do_without(slot):
        raise shortage from None


def _failure(error: TransferError, request: _Request) -> OSError:
    if 400 <= error.proxy_status < 500 and error.proxy_status not in (408, 429):
        return _refused_by_proxy(error.proxy_status, request)
    if str(error).startswith("Unsupported proxy"):  # It goes on to quote the password.
        return OSError(errno.EINVAL, "the proxy's URL is malformed, or of an unknown kind")
    message = f"{request.method} {public_url(request.url)}: {error}"
    if error.code == _CURL_UNTRUSTED:
        message += (
            "; to trust a private authority, set REQUESTS_CA_BUNDLE to its certificate, "
            "or for S3 AWS_CA_BUNDLE"
        )
    if error.code in _CURL_PERMANENT:
        return OSError(errno.EIO, message)
    failure = TransientError(message)
    failure.sent = error.sent
    return failure


def _refused_by_proxy(status: int, request: _Request) -> OSError:
    """Not a `PermissionError`, which would mean that the store has refused."""
    advice = "; put a user name and password in its URL" if status == 407 else ""
    message = f"{request.method} {public_url(request.url)}: the proxy refused with HTTP {status}"
    return OSError(errno.EIO, f"{message}{advice}, or name the host in NO_PROXY")
