"""Keeps native code to loopback, by a network namespace that has nothing else.

Python's audit hooks cannot see the sockets of a Rust, C++ or Go client, and such a client may look
for credentials or updates on its own.
"""

import fcntl
import os
import shutil
import socket
import struct
import subprocess
import sys

from benchmarks.job import Missing

_UNSHARE = ["unshare", "--map-root-user", "--net"]
_ENTERED = "BENCHMARKS_IN_NAMESPACE"

# From netdevice(7).
_SIOCGIFFLAGS, _SIOCSIFFLAGS, _IFF_UP, _IFREQ = 0x8913, 0x8914, 1, "16sH22x"


def enter() -> None:
    """Start this program again in a namespace of its own. Return if it is in one or cannot be."""
    if os.environ.pop(_ENTERED, None):
        _ioctl(_SIOCSIFFLAGS, "lo", _ioctl(_SIOCGIFFLAGS, "lo") | _IFF_UP)
    elif _can_unshare():
        command = [*_UNSHARE, sys.executable, *sys.orig_argv[1:]]
        os.execvpe(command[0], command, os.environ | {_ENTERED: "1"})


def _can_unshare() -> bool:
    if not shutil.which("unshare"):
        return False
    return subprocess.run([*_UNSHARE, "true"], capture_output=True).returncode == 0


def is_isolated() -> bool:
    if sys.platform != "linux":
        return False
    names = (name for _, name in socket.if_nameindex() if name != "lo")
    return not any(_ioctl(_SIOCGIFFLAGS, name) & _IFF_UP for name in names)


def require() -> None:
    if not is_isolated():
        raise Missing("refused, as native code needs a network namespace and `unshare -rn` failed")


def _ioctl(request: int, interface: str, flags: int = 0) -> int:
    with socket.socket() as sock:
        reply = fcntl.ioctl(sock, request, struct.pack(_IFREQ, interface.encode(), flags))
    return int(struct.unpack(_IFREQ, reply)[1])
