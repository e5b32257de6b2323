"""The cache in front of the service, which answers for public objects until they expire."""

import re
import threading
import time

from warmfs.testing._server._messages import Request
from warmfs.testing._server._store import Object

_DEFAULT_POLICY = "public, max-age=3600"
_MAX_ENTRIES = 256


class EdgeCache:
    """Objects by URL. As in the service, a request's Cache-Control has no say."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entries: dict[str, tuple[float, Object]] = {}

    def get(self, request: Request) -> Object | None:
        expires, item = self._entries.get(_url(request), (0.0, None))
        return item if time.monotonic() < expires else None

    def put(self, request: Request, item: Object) -> None:
        policy = item.fields.get("cacheControl", _DEFAULT_POLICY)
        age = re.search(r"max-age=(\d{1,10})", policy)
        if not age or re.search("private|no-cache|no-store", policy) or "kmsKeyName" in item.fields:
            return
        with self._lock:
            self._entries[_url(request)] = time.monotonic() + int(age[1]), item
            if len(self._entries) > _MAX_ENTRIES:
                del self._entries[next(iter(self._entries))]


def _url(request: Request) -> str:
    return f"{request.path}?{request.query}"
