"""The errors for requests that fail in the connection or the proxy, and not in the store."""

import errno
import os

from warmfs._util.urls import public_url
from warmfs.errors import TransientError
from warmfs.plugins._http.exchange import TransferError

CURL_OUT_OF_MEMORY = 27
CURL_UNTRUSTED = 60
# Failures that lie in the configuration, by libcurl's code: protocol, URL, missing feature,
# memory, argument, client certificate, cipher, server certificate, CA file, issuer, and a demand
# for a client certificate.
_CURL_PERMANENT = {1, 3, 4, CURL_OUT_OF_MEMORY, 43, 58, 59, CURL_UNTRUSTED, 77, 83, 98}


def descriptor_shortage() -> OSError | None:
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


def out_of_memory() -> OSError:
    return OSError(errno.ENOMEM, "there is no memory or no descriptor left for a connection")


def transfer_failure(error: TransferError, method: str, url: str) -> OSError:
    """The error to raise for a failed transfer. It is transient unless a retry cannot help."""
    if 400 <= error.proxy_status < 500 and error.proxy_status not in (408, 429):
        return refused_by_proxy(error.proxy_status, method, url)
    # libcurl's message would quote the proxy's password.
    if str(error).startswith("Unsupported proxy"):
        return OSError(errno.EINVAL, "the proxy's URL is malformed, or of an unknown kind")
    message = f"{method} {public_url(url)}: {error}"
    if error.code == CURL_UNTRUSTED:
        message += (
            "; to trust a private authority, set REQUESTS_CA_BUNDLE to its certificate, "
            "or for S3 AWS_CA_BUNDLE"
        )
    if error.code in _CURL_PERMANENT:
        return OSError(errno.EIO, message)
    failure = TransientError(message)
    failure.sent = error.sent
    return failure


def refused_by_proxy(status: int, method: str, url: str) -> OSError:
    """Not a `PermissionError`, which would mean that the store has refused."""
    advice = "; put a user name and password in its URL" if status == 407 else ""
    message = f"{method} {public_url(url)}: the proxy refused with HTTP {status}"
    return OSError(errno.EIO, f"{message}{advice}, or name the host in NO_PROXY")
