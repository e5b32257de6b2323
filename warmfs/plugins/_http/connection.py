"""What a connection does, in C or on pycurl's callbacks, and how one is opened."""

import os
from functools import lru_cache
from typing import NamedTuple, Protocol

import pycurl

from warmfs._util.checksums import Bytes
from warmfs._util.extension import transport_problem
from warmfs._util.target import Target
from warmfs.plugins._http.fallback import Option, PycurlConnection, gate
from warmfs.plugins._http.trust import Trust

# Servers and NAT tables forget a quiet connection, sometimes without saying so.
KEEP_SECONDS = 50

# Bytes for each system call. Every connection keeps a buffer of this size, outside the budget.
_BUFFER_SIZE = 64 * 1024


class Route(NamedTuple):
    """Everything that decides whether a connection can be reused."""

    origin: str
    trust: Trust | None
    """None turns verification off."""
    proxy: str | None
    client_certificate: tuple[str, str | None] | None


class Connection(Protocol):
    """Runs one request at a time, in steps, on the calling thread. It moves bytes and no more.

    Only `wake` may be called from another thread. A request is given up by closing the connection.
    In a forked child, an inherited connection fails without a word to the server.
    """

    done: bool
    """No request is under way. The last one's body may still be `held`."""
    code: int
    """libcurl's result, once `done`: 0 for success."""
    error: str
    """What a `code` other than 0 means."""
    proxy_status: int
    """After a failure, the status of a proxy's reply to CONNECT, or 0."""
    sent: bool
    """Some of the request may have left this process."""
    travelled: int
    """Grows whenever bytes are received, or handed to the kernel."""
    head: bytes
    """All header lines so far, also those of a proxy's or an interim reply."""
    held: int
    """How many bytes of the body wait for `take` or `receive`."""
    socket: int
    """The descriptor, or -1. Valid until the next step."""

    def start(
        self,
        method: str,
        url: bytes,
        headers: bytes,
        body: tuple[Bytes, ...] | None,
        connect_timeout: float,
        /,
    ) -> None:
        """Prepare a request. Each header line ends with a NUL. `body` is not copied."""

    def advance(self, enough: int, seconds: float, /) -> None:
        """Run until the request is done, a `wake`, or for `seconds`, and hold the body.

        Also return once more than `enough` bytes are held, or a longer body has just begun.
        """

    def take(self) -> bytes:
        """Remove and return what is held."""

    def receive(self, target: Target, offset: int, seconds: float, /) -> int:
        """As `advance`, but put the body into `target`, beginning with what is held.

        `offset` is the file offset of the first of those bytes. Returns how many bytes went to the
        target.
        """

    def wake(self) -> None:
        """End the current step, or else the next, at once. Safe at any time, from any thread."""

        """Close the socket, and give up any request that is under way."""

    def close(self) -> None: ...


def open_connection(route: Route) -> Connection:
    """Create a connection, which connects at its first request.

    A `MemoryError` may mean that the process has run out of file descriptors.
    """
    options = _options(route)
    if transport_problem():
        return PycurlConnection(options)
    from warmfs._util import _native

    return _native.Connection(options, _shared_authorities(route.trust))


def stop_other_threads() -> None:
    """Get every other thread out of libcurl for good: OpenSSL frees its state at exit."""
    gate.close()
    if not transport_problem():
        from warmfs._util import _native

        _native.stop_other_threads()


def _options(route: Route) -> tuple[Option, ...]:
    proxy = route.proxy or ""
    options: list[Option] = [
        (pycurl.NOSIGNAL, 1),
        (pycurl.HTTP_VERSION, pycurl.CURL_HTTP_VERSION_1_1),
        (pycurl.PATH_AS_IS, 1),
        (pycurl.HTTP_CONTENT_DECODING, 0),
        (pycurl.TCP_KEEPALIVE, 1),
        (pycurl.MAXAGE_CONN, KEEP_SECONDS),
        (pycurl.BUFFERSIZE, _BUFFER_SIZE),
        (pycurl.USERAGENT, b"warmfs"),
        # The route has chosen the proxy. Empty values keep libcurl from reading the environment.
        (pycurl.PROXY, proxy.encode()),
        (pycurl.NOPROXY, b""),
    ]
    if proxy.lower().startswith("http://"):
        options.append((pycurl.PROXYPORT, 80))  # For a URL without a port. libcurl assumes 1080.
    if route.trust is not None:
        path = os.fsencode(route.trust.path)
        bundle, directory = (None, path) if route.trust.is_directory else (path, None)
        options += [
            (pycurl.CAINFO, bundle),
            (pycurl.CAPATH, directory),
            (pycurl.PROXY_CAINFO, bundle),
            (pycurl.PROXY_CAPATH, directory),
        ]
    elif route.origin.startswith("https"):
        options += [
            (pycurl.CAINFO, None),
            (pycurl.CAPATH, None),
            (pycurl.SSL_VERIFYPEER, 0),
            (pycurl.SSL_VERIFYHOST, 0),
            (pycurl.PROXY_SSL_VERIFYPEER, 0),
            (pycurl.PROXY_SSL_VERIFYHOST, 0),
        ]
    if route.client_certificate and route.origin.startswith("https"):
        certificate, key = route.client_certificate
        options += [
            (pycurl.SSLCERT, os.fsencode(certificate)),
            (pycurl.SSLKEY, os.fsencode(key or certificate)),
        ]
    return tuple(options)


def _shared_authorities(trust: Trust | None) -> object | None:
    """The parsed CA bundle, which connections share.

    libcurl would parse it again for each connection, which takes about 20 ms.
    """
    if trust is None or trust.is_directory:
        return None
    try:
        status = os.stat(trust.path)
    except OSError:
        return None  # libcurl will report it.
    return _load_authorities(os.fsencode(trust.path), (status.st_ino, status.st_ctime_ns))


@lru_cache(maxsize=8)
def _load_authorities(path: bytes, version: object) -> object | None:
    """`version` makes a bundle that has changed miss the cache."""
    from warmfs._util import _native

    return _native.load_authorities(path)
