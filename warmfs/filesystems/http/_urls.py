"""From what a user types, or a redirect says, to a URL that can be sent. No I/O."""

import base64
import errno
import re
from typing import NamedTuple
from urllib.parse import quote, unquote_to_bytes, urljoin, urlsplit

_PATH = re.compile(r"(?:(?P<login>[^/?]*)@)?(?P<host>[^/?]*)(?P<rest>.*)", re.DOTALL)
_HOST = re.compile(r"(?:[\w.-]+|\[[0-9A-Fa-f:.]+\])(?::(?P<port>[0-9]{1,5}))?")
_STRAY_PERCENT = re.compile(r"%(?![0-9A-Fa-f]{2})")
_DEFAULT_PORTS = {"http": 80, "https": 443}


class Destination(NamedTuple):
    """Where a request goes."""

    url: str
    trusted: bool = True
    """No redirect on the way here has left the origin that the user named."""


def parse_path(scheme: str, path: str, encoding: str = "utf-8") -> tuple[str, dict[str, str]]:
    """The URL, and the header that its user name and password become.

    What is percent-encoded already stays as it is, since a signature may cover it.
    """
    parts = _PATH.fullmatch(path)
    assert parts
    host = _HOST.fullmatch(parts["host"])
    if not host or int(host["port"] or 0) > 65535:
        raise ValueError(f"a URL needs a host, as in {scheme}://example.org:8000/file")
    name, colon, port = host[0].rpartition(":") if host["port"] else (host[0], "", "")
    rest = _STRAY_PERCENT.sub("%25", parts["rest"])
    rest = quote(rest, safe="%/?:@!$&'()*+,;=[]", encoding=encoding)
    url = f"{scheme}://{name.encode('idna').decode()}{colon}{port}/{rest.removeprefix('/')}"
    if not parts["login"]:
        return url, {}
    login = unquote_to_bytes(parts["login"] + ("" if ":" in parts["login"] else ":"))
    return url, {"authorization": f"Basic {base64.b64encode(login).decode()}"}


def redirected(destination: Destination, location: str, path: str) -> Destination:
    """The destination that a `Location` header leads to. `path` is for errors."""
    try:
        scheme, _, rest = urljoin(destination.url, location).partition("#")[0].partition("://")
        scheme = scheme.lower()
        if scheme not in _DEFAULT_PORTS:
            raise ValueError
        url = parse_path(scheme, rest, "latin-1")[0]  # A header's characters are its bytes.
    except ValueError:
        raise OSError(errno.EPROTO, "it redirects to what is not an HTTP URL", path) from None
    if scheme == "http" and destination.url.startswith("https"):
        raise OSError(errno.EPROTO, "it redirects from HTTPS to HTTP, which is not followed", path)
    return Destination(url, destination.trusted and _origin(url) == _origin(destination.url))


def _origin(url: str) -> tuple[str, str | None, int]:
    parts = urlsplit(url)
    return parts.scheme, parts.hostname, parts.port or _DEFAULT_PORTS[parts.scheme]
