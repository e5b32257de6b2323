"""Which proxy a request goes through, as botocore and requests choose it."""

import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from ipaddress import ip_address, ip_network
from urllib.parse import urlsplit

from warmfs._util.fork import late_import


def find_proxy(origin: str, explicit: Mapping[str, str], all_proxy: bool) -> str | None:
    """The proxy's URL, with a scheme, for an origin such as "https://host:port".

    `explicit` maps a scheme to a proxy, and overrides the environment, NO_PROXY included.
    `all_proxy` says whether ALL_PROXY counts: it does for requests, and not for botocore.
    """
    scheme = origin.partition(":")[0]
    proxy = explicit[scheme] if scheme in explicit else _from_environment(origin, all_proxy)
    if not proxy:
        return None
    return proxy if "://" in proxy else f"http://{proxy.removeprefix('//')}"


def _from_environment(origin: str, all_proxy: bool) -> str | None:
    # The import takes 15 ms. Only macOS has proxy settings outside the environment.
    if sys.platform != "darwin" and not any(name.lower().endswith("_proxy") for name in os.environ):
        return None
    with late_import():
        from urllib.request import getproxies, proxy_bypass

    url, proxies = urlsplit(origin), getproxies()
    host = url.hostname or ""
    if (
        proxy_bypass(url.netloc.rpartition("@")[2])
        or proxy_bypass(host)
        or _in_networks(host, proxies.get("no", ""))
    ):
        return None
    return proxies.get(url.scheme) or (proxies.get("all") if all_proxy else None)


def _in_networks(host: str, no_proxy: str) -> bool:
    """Whether the host is an address within an entry such as 10.0.0.0/8."""
    for entry in no_proxy.split(","):
        with suppress(ValueError):
            if ip_address(host) in ip_network(entry.strip(), strict=False):
                return True
    return False
