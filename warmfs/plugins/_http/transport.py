"""The client that backends call. It finds a connection for each request, and runs it there."""

import errno
import logging
import re
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple, cast

from warmfs._observing.counting import RequestCounter
from warmfs._util.checksums import Bytes
from warmfs._util.memo import Memo
from warmfs._util.urls import public_url
from warmfs.errors import TransientError, changed
from warmfs.plugins._backend import FileStat, ReadRequest, Sink
from warmfs.plugins._http.bodies import deliver_range, read_reply
from warmfs.plugins._http.connection import Route
from warmfs.plugins._http.exchange import Consumer, Exchange, TransferError, UnwantedError
from warmfs.plugins._http.failures import (
    CURL_OUT_OF_MEMORY,
    CURL_UNTRUSTED,
    descriptor_shortage,
    out_of_memory,
    refused_by_proxy,
    transfer_failure,
)
from warmfs.plugins._http.headers import header_lines
from warmfs.plugins._http.liveness import LivenessProbe
from warmfs.plugins._http.pool import Slot, connections
from warmfs.plugins._http.proxies import find_proxy
from warmfs.plugins._http.reply import Response, check_range
from warmfs.plugins._http.trust import Trust, find_trust
from warmfs.plugins._retry import extend_deadline

Body = bytes | Sequence[Bytes]
Reader = Callable[[Response, Iterator[bytes]], bool | None]
"""Is given a reply's headers and its body. It lets exceptions from the body pass through."""

_log = logging.getLogger("warmfs.requests")

_LONGEST_IDLE_SECONDS = 30.0

_ORIGIN = re.compile(r"https?://[^/?#]+")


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

        `body` is not copied. `deadline` is an idle timeout in seconds, so it does not limit the
        length of a transfer. `work` is how many bytes a PUT or POST makes the store copy or
        assemble, which allows a longer idle time. An error's body is cut at 64 KiB, and any other
        beyond 64 MiB is an `OSError`.
        """
        pieces: tuple[Bytes, ...] | None
        if body is None:
            pieces = () if method in ("POST", "PUT", "PATCH") else None
        else:
            pieces = (body,) if isinstance(body, bytes) else tuple(body)
        request = _Request(method, url, headers, pieces, deadline, work)
        return cast(Response, self._run(request, partial(read_reply, url)))

    def stream(
        self, url: str, headers: Mapping[str, str], reader: Reader, *, deadline: float
    ) -> Response | None:
        """GET a body of any length.

        For a 200, call `reader` with the reply and an iterator over its body, and return None. Any
        other reply is returned.
        """

        def consume(exchange: Exchange, head: Response) -> Response | None:
            if head.status != 200:
                return read_reply(url, exchange, head)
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

        The reply's range is checked, and its body goes straight into warmfs's buffer, without the
        GIL. For that, pass on the `sink` that `Backend.read` was given, and not a wrapper around
        it.

        `describe` builds the stat from a reply's headers and the file's size; its version is held
        to `request.version`. `stat` asks the store, and is called only if a reply does not give the
        size, or if it is a 416 and `describe` finds no version. `intercept` sees a 200 or a 206
        first. It returns True if it has dealt with it, and otherwise leaves the body alone.
        """

        def consume(exchange: Exchange, head: Response) -> Response | None:
            if head.status in (200, 206) and intercept:
                exchange.watch(None)  # `intercept` may read on past this range, for other readers.
                if intercept(head, iter(exchange.next_chunk, b"")):
                    return None
                exchange.watch(sink)
            if head.status in (200, 206, 416):
                deliver_range(exchange, request, check_range(request, head, describe, stat), sink)
                return None
            if head.status in (404, 412) and request.version is not None:
                raise changed(request.path)
            return read_reply(url, exchange, head)

        headers = {"Range": f"bytes={request.start}-{request.stop - 1}", **headers}
        fresh = request.fresh_connection
        try:
            return self._run(
                _Request("GET", url, headers, None, deadline, None, sink, fresh), consume
            )
        except UnwantedError:
            return None

    def _run(self, request: _Request, consume: Consumer) -> Response | None:
        """Run the request.

        It is repeated only if nothing was sent, and either waiting for a free descriptor or trying
        the next set of certificate authorities may help.
        """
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
                    _lower_bound_or_raise(slot, descriptor_shortage() or out_of_memory())
                    continue
                if on_cancel:
                    on_cancel(connection.wake)
                return self._exchange(request, route, slot, consume)
            except TransferError as error:
                if error.code and not error.sent:
                    # libcurl has many ways to report a lack of descriptors, and none names it.
                    shortage = descriptor_shortage()
                    if slot and (shortage or error.code == CURL_OUT_OF_MEMORY):
                        _lower_bound_or_raise(slot, shortage or out_of_memory())
                        continue
                    if error.code == CURL_UNTRUSTED and self._trust_next(route):
                        continue
                raise transfer_failure(error, request.method, request.url) from None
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
                raise refused_by_proxy(407, method, url)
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
                exchange.extend_deadline_by_progress()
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
        """Switch the origin to the next set of certificate authorities. False if none is left."""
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
    extend_deadline(time.monotonic() - started)
    return slot


def _lower_bound_or_raise(slot: Slot, shortage: OSError) -> None:
    if not connections.lower_bound(slot):
        raise shortage from None
