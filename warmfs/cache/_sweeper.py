"""Drops stale blocks in the background, so that an idle process frees their memory."""

import os
import time
import weakref
from functools import partial
from typing import Protocol

from warmfs._util.pool import start_thread

_INTERVAL_SECONDS = 1.0


class _Cache(Protocol):
    def prune(self) -> None: ...


class Sweeper:
    """Prunes a cache every second, for as long as it lives."""

    def __init__(self, cache: _Cache) -> None:
        # A `WeakMethod` would run Python code when the cache is freed, and could lose a Ctrl-C.
        self._cache = weakref.ref(cache)
        self._pid = 0

    def start(self) -> None:
        """Does nothing if it is running already. A forked child has to start its own."""
        if self._pid != os.getpid():
            start_thread("warmfs-sweep", partial(_sweep, self._cache))
            self._pid = os.getpid()


def _sweep(reference: weakref.ref[_Cache]) -> None:
    while (cache := reference()) is not None:
        cache.prune()
        del cache
        time.sleep(_INTERVAL_SECONDS)
