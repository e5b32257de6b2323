"""What all filesystems of one store have in common, whatever their credentials."""

import weakref
from collections import deque
from functools import partial

from warmfs._core.requests.scheduler import Scheduler

_RECENT_IDENTITIES = 8


class Endpoint:
    """It lives for as long as a filesystem or an open file uses it."""

    def __init__(self) -> None:
        self.scheduler = Scheduler()
        self.identities: deque[str] = deque(maxlen=_RECENT_IDENTITIES)
        """The latest identities to connect. A write removes their records in the shared tier."""


endpoints: dict[str, weakref.ref[Endpoint]] = {}


def endpoint_for(name: str) -> Endpoint:
    """The `Endpoint` of this name. Threads that race may get two, which only adds thread pools."""
    ref = endpoints.get(name)
    endpoint = ref() if ref else None
    if endpoint is None:
        endpoint = Endpoint()
        # A callback written in Python would swallow a Ctrl-C that arrived while it ran.
        endpoints[name] = weakref.ref(endpoint, partial(endpoints.pop, name))
    return endpoint
