"""Which certificate authorities a connection trusts."""

import os
import re
from functools import lru_cache
from typing import NamedTuple

from warmfs._util.fork import late_import

_BUNDLE_VARIABLES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE", "SSL_CERT_DIR")
_SYSTEM_DIRECTORY = "/etc/ssl/certs"
_SYSTEM_BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt",  # Debian, Ubuntu, Alpine, Arch
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",  # RHEL, Fedora, Amazon Linux
    "/etc/pki/tls/certs/ca-bundle.crt",  # Their older releases
    "/etc/ssl/ca-bundle.pem",  # SUSE
    "/etc/ssl/cert.pem",  # macOS, the BSDs
)


class Trust(NamedTuple):
    """A bundle file, or a directory of certificates under OpenSSL's hashed names."""

    path: str
    is_directory: bool


def find_trust(explicit: str | None) -> list[Trust]:
    """The authorities to try in order: a later one is used if an earlier rejects the server.

    OpenSSL parses all of a bundle, but reads only the certificate that it needs from a hashed
    directory. So the system's directory is tried before the system's bundle, which is still needed
    since people append to it by hand.
    """
    chosen = explicit or next(filter(None, map(os.environ.get, _BUNDLE_VARIABLES)), None)
    system = next(filter(os.path.isfile, _SYSTEM_BUNDLES), None)
    if chosen is None:
        with late_import():
            import certifi

        bundles = [Trust(path, False) for path in (system, certifi.where()) if path]
        return _system_directory() + bundles
    if system and os.path.realpath(chosen) == os.path.realpath(system):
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
