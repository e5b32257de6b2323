"""Which certificate authorities a connection trusts."""

import os
import re
from functools import lru_cache
from typing import NamedTuple

_BUNDLE_VARIABLES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE", "SSL_CERT_DIR")
_SYSTEM_DIRECTORY = "/etc/ssl/certs"
_SYSTEM_BUNDLE = "/etc/ssl/certs/ca-certificates.crt"


class Trust(NamedTuple):
    """A bundle file, or a directory of certificates under OpenSSL's hashed names."""

    path: str
    is_directory: bool


def find_trust(explicit: str | None) -> list[Trust]:
    """The authorities to try in order: a later one is used if an earlier rejects the server.

    OpenSSL parses a whole bundle for every connection, but reads only the certificate it needs
    from a hashed directory. So the system's directory stands in for the system's bundle, which
    remains as the fallback since people append to it by hand.
    """
    chosen = explicit or next(filter(None, map(os.environ.get, _BUNDLE_VARIABLES)), None)
    if chosen is None:
        import certifi

        bundles = [_SYSTEM_BUNDLE] if os.path.isfile(_SYSTEM_BUNDLE) else []
        return _system_directory() + [Trust(path, False) for path in [*bundles, certifi.where()]]
    if os.path.realpath(chosen) == os.path.realpath(_SYSTEM_BUNDLE):
        return [*_system_directory(), Trust(chosen, False)]
    # SSL_CERT_DIR may be a list of directories, which OpenSSL splits itself.
    return [Trust(chosen, any(map(os.path.isdir, chosen.split(os.pathsep))))]


def _system_directory() -> list[Trust]:
    return [Trust(_SYSTEM_DIRECTORY, True)] if _is_hashed(_SYSTEM_DIRECTORY) else []


@lru_cache(maxsize=1)
def _is_hashed(directory: str) -> bool:
    try:
        return any(re.fullmatch(r"[0-9a-f]{8}\.0", name) for name in os.listdir(directory))
    except OSError:
        return False
