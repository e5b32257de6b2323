"""An event that an interrupt cannot break.

`threading.Event` guards its flag with a lock that is taken in Python code. A `KeyboardInterrupt`
there leaves the lock taken for ever, and a signal handler that uses the same event deadlocks.
"""

import math
import sys
import threading
import time

# A waiter looks at the flag this often, in case an interrupt kept `set` from waking it.
_RECHECK_SECONDS = 1.0


class Latch:
    """Is set once, and stays set."""

    __slots__ = ("_waiters", "is_set")

    def __init__(self) -> None:
        self.is_set = False
        self._waiters: list[threading.Lock] = []

    def set(self) -> None:
        self.is_set = True
        while self._waiters:
            try:
                self._waiters.pop().release()
            except IndexError:  # Another thread is setting it too.
                return

    def wait(self, timeout: float = math.inf) -> bool:
        """Return whether it was set within `timeout` seconds."""
        if self.is_set:
            return True
        waiter, give_up = threading.Lock(), time.monotonic() + timeout
        waiter.acquire()
        self._waiters.append(waiter)
        while not self.is_set:
            if timeout <= 0:
                self._forget(waiter)
                break
            seconds = min(timeout, _RECHECK_SECONDS)
            if sys.is_finalizing():  # Python 3.15 then raises rather than wait for a lock.
                time.sleep(seconds)
            else:
                waiter.acquire(timeout=seconds)
            timeout = give_up - time.monotonic()
        return self.is_set

    def _forget(self, waiter: threading.Lock) -> None:
        try:
            self._waiters.remove(waiter)
        except ValueError:  # It was set just now.
            return
