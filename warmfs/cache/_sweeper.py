"""Drops stale blocks in the background, so that an idle process frees their memory."""

import os
import time
import weakref
from collections.abc import Callable
from functools import partial

from warmfs._util.pool import start_thread

_INTERVAL_SECONDS = 1.0


class Sweeper:
    """Calls a method every second, for as long as its object lives."""

    def __init__(self, prune: Callable[[], None]) -> None:
        self._prune = weakref.WeakMethod(prune)
        self._pid = 0

    def start(self) -> None:
        """Does nothing if it is running already. A forked child has to start its own."""
        if self._pid != os.getpid():
            start_thread("warmfs-sweep", partial(_sweep, self._prune))
            self._pid = os.getpid()


def _sweep(reference: "weakref.WeakMethod[Callable[[], None]]") -> None:
    while prune := reference():
        prune()
        del prune
        time.sleep(_INTERVAL_SECONDS)
