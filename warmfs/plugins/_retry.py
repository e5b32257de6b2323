"""Jittered exponential backoff under a deadline."""

import logging
import random
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from warmfs.errors import TransientError

T = TypeVar("T")

_log = logging.getLogger("warmfs.retry")

_FIRST_PAUSE_SECONDS = 0.05
_LONGEST_PAUSE_SECONDS = 8.0
# A pause that overruns by more than this means that the process was suspended.
_LONGEST_OVERRUN_SECONDS = 1.0


class _Extension(threading.local):
    """The total by which this thread's deadlines have been extended. `Retry` watches it grow."""

    seconds = 0.0


_extension = _Extension()


def extend_deadline(seconds: float) -> None:
    """Extend this thread's retry deadline by time that was lost through no fault of the store.

    That is time spent sending a body, waiting for a free connection, or suspended.
    """
    _extension.seconds += seconds


@dataclass(frozen=True)
class Retry:
    """Repeats an operation while it raises `TransientError`, for up to `deadline` seconds.

    The time that a `Transport` spent sending bytes or waiting for a connection does not count,
    and neither does time for which the process was suspended.
    """

    deadline: float = 60.0
    """The seconds after which `call` gives up."""
    on_retry: Callable[[TransientError], None] = lambda error: None
    """Is called with the error before each pause."""
    clock: Callable[[], float] = time.monotonic
    """Returns the time in seconds. Tests can replace it."""
    sleep: Callable[[float], None] = time.sleep
    """Pauses for some seconds. Tests can replace it."""

    def _pause(self, failures: int) -> float:
        """Seconds to wait after the given number of failures in a row."""
        ceiling = min(_FIRST_PAUSE_SECONDS * 2.0 ** min(failures - 1, 16), _LONGEST_PAUSE_SECONDS)
        # Not the global generator: drawing from it would disturb the caller's seeded run, and
        # ranks that share a seed would retry in step.
        return ceiling * random.SystemRandom().uniform(0.5, 1.0)

    def _expired(self, cause: object) -> TimeoutError:
        """The error for an operation that reached the deadline."""
        return TimeoutError(f"gave up after {self.deadline:g} s: {cause}")

    def call(self, operation: Callable[[], T]) -> T:
        """Return `operation()`, which must be safe to repeat, or raise `TimeoutError`."""
        give_up = self.clock() - _extension.seconds + self.deadline
        failures = 0
        while True:
            try:
                return operation()
            except TransientError as error:
                failures += 1
                pause = max(self._pause(failures), error.retry_after)
                if self.clock() - _extension.seconds + pause >= give_up:
                    raise self._expired(error) from error
                _log.info("retrying in %.2f s: %s", pause, error)
                self.on_retry(error)
            wake_at = time.monotonic() + pause
            self.sleep(pause)
            if (overrun := time.monotonic() - wake_at) > _LONGEST_OVERRUN_SECONDS:
                extend_deadline(overrun)


def may_have_landed(error: TransientError) -> bool:
    """Whether the failed request may have taken effect.

    It has not if it was never sent, or if the store turned it away with a 429.
    """
    return error.sent and error.status != 429


def repeat(retry: Retry, send: Callable[[], T]) -> tuple[T, bool]:
    """Return `retry.call(send)`, and whether an attempt that failed may have taken effect.

    If a reply was lost, the answer to the next attempt may be caused by the first: a create finds
    that its file exists, and a delete that it is gone.
    """
    in_doubt = False

    def attempt() -> T:
        nonlocal in_doubt
        try:
            return send()
        except TransientError as error:
            in_doubt |= may_have_landed(error)
            raise

    return retry.call(attempt), in_doubt
