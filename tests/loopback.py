"""Confines this process, and the clients that its children build, to loopback."""

import ipaddress
import json
import os
import sys

# Nothing listens on the discard port. libcurl does not go through Python's sockets, so a proxy
# that refuses every connection is what keeps it, and child processes, away from other hosts.
DEAD_PROXY = "http://127.0.0.1:9"

ENVIRONMENT = {
    "NO_GCE_CHECK": "true",
    "AWS_EC2_METADATA_DISABLED": "true",
    "DO_NOT_TRACK": "1",
    "DISABLE_GCS_PYTHON_CLIENT_OTEL_BUCKET_METADATA": "true",
    "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
    "AWS_ACCESS_KEY_ID": "testing",
    "AWS_SECRET_ACCESS_KEY": "testing",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "CLOUDSDK_CONFIG": os.devnull,
    "http_proxy": DEAD_PROXY,
    "https_proxy": DEAD_PROXY,
    "no_proxy": "127.0.0.1,localhost,::1",
}

# xdist's workers are born confined, so the user's own proxies are handed down under this name.
_SAVED = "TESTS_ORIGINAL_PROXIES"
_PROXIES = ("http_proxy", "https_proxy", "no_proxy")
_proxies = json.loads(os.environ.get(_SAVED, "null"))
if _proxies is None:
    _proxies = {name: os.environ[name] for name in _PROXIES if name in os.environ}

ORIGINAL_ENVIRONMENT = {n: v for n, v in os.environ.items() if n not in _PROXIES} | _proxies
"""For the few children that install packages."""


def is_loopback(host):
    if isinstance(host, bytes):
        host = host.decode()
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def refuse_other_hosts(event, args):
    if event in ("socket.connect", "socket.sendto") and isinstance(args[1], tuple):
        host = args[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname") and args[0]:
        host = args[0]
    else:
        return
    if not is_loopback(host):
        raise ConnectionRefusedError(f"tests reach loopback only, not {host!r}")


def enforce():
    for name in list(os.environ):
        settings = ("WARMFS_", "GCS_", "STORAGE_EMULATOR", "GOOGLE_", "AWS_", "AZURE_")
        if name.startswith(settings) and name != "WARMFS_PURE_PYTHON":
            del os.environ[name]
    os.environ.update(ENVIRONMENT)
    os.environ[_SAVED] = json.dumps(_proxies)
    sys.addaudithook(refuse_other_hosts)
