"""A token that expires: fetched on first use, and renewed once for all threads.

A renewal runs on a thread of its own, and callers only wait for it. So a signal handler never finds
its own thread in the middle of one, or of importing a vendor's libraries, and an interrupt leaves
nothing locked.
"""

import copy
import logging
import math
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Generic, NamedTuple, TypeVar, cast

from warmfs._util.fork import reset_after_fork
from warmfs._util.pool import Task, start_thread
from warmfs._util.reentry import entry_point, is_reentered
from warmfs.errors import TransientError

T = TypeVar("T")

_log = logging.getLogger("warmfs.credentials")

# Google's and Azure's libraries hand out the same token until 300 s before its end.
_EARLY_SECONDS = 225.0
_PAUSE_SECONDS = 10.0
# A renewal makes several requests, each with its own timeout, after an import that may be slow.
_TIMEOUTS_PER_RENEWAL = 4
_SHORTEST_WAIT_SECONDS = 30.0


class _Held(NamedTuple):
    token: object
    renew_at: float
    expires_at: float


class RenewingToken(Generic[T]):
    """A token that is fetched on first use, and renewed shortly before it expires.

    `fetch` returns a token of any type, and the time by `clock` at which it expires. Its argument
    says whether the store has rejected the last token. It raises `OSError` if it fails, which is
    only logged while the old token is still good. `name` is for messages. Threads, signal handlers
    and forked children can all use one instance.
    """

    def __init__(
        self,
        fetch: Callable[[bool], tuple[T, float]],
        name: str = "access token",
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._fetch, self._name, self._clock = fetch, name, clock
        self._held = _Held(None, -math.inf, -math.inf)
        self._after_fork()
        reset_after_fork(self)

    def _after_fork(self) -> None:
        # The renewals under way, by the `id` of what each replaces.
        self._renewals: dict[int, Task[_Held | OSError]] = {}

    def get(self, timeout: float) -> T:
        """A token that has not expired. `timeout` is the seconds that one request may take."""
        held, now = self._held, self._clock()
        if now < held.renew_at or (now < held.expires_at and id(held) in self._renewals):
            return cast(T, held.token)
        return self._renew(held, timeout, rejected=False)

    def replace(self, rejected: T, timeout: float) -> T:
        """The token to use in place of one that `get` returned and the store has rejected."""
        held = self._held
        if held.token is not rejected and held.token is not None:
            return cast(T, held.token)
        return self._renew(held, timeout, rejected=True)

    def _renew(self, old: _Held, timeout: float, rejected: bool) -> T:
        task = Task(partial(self._replace, old, rejected))
        # A re-entered call may be a finaliser on the renewing thread, so it cannot wait for that.
        if not is_reentered():
            task = self._renewals.setdefault(id(old), task)
        # Every waiter starts the task, in case an interrupt stopped the first from doing so. It
        # still runs only once.
        if sys.is_finalizing() or not start_thread("warmfs-token", task.run):
            task.run()
        if not task.wait(max(_TIMEOUTS_PER_RENEWAL * timeout, _SHORTEST_WAIT_SECONDS)):
            outcome: _Held | OSError = TransientError(f"no {self._name} came in time")
        else:
            outcome = task.result()
        if isinstance(outcome, _Held):
            return cast(T, outcome.token)
        error = copy.copy(outcome)  # Each waiter needs a traceback of its own.
        if isinstance(error, TransientError):
            error.sent = False  # The request that needed the token has not gone out.
        raise error

    @entry_point
    def _replace(self, old: _Held, rejected: bool) -> _Held | OSError:
        try:
            if self._held is old:
                token, end = self._fetch(rejected)
                early = min(_EARLY_SECONDS, (end - self._clock()) / 2)
                self._held = _Held(token, end - early, end)
        except OSError as error:
            now = self._clock()
            if rejected or now >= old.expires_at:
                return error
            _log.warning("going on with the old token: %s", error)
            self._held = old._replace(renew_at=min(now + _PAUSE_SECONDS, old.expires_at))
        finally:
            self._renewals.pop(id(old), None)
        return self._held
