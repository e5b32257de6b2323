"""What the engine calls to count a wait, a request or a download."""

import threading
import time
from collections.abc import Callable
from typing import TypeVar

from warmfs._observing.recorder import recorder
from warmfs._observing.waits import Timer, under_way
from warmfs._observing.waits import Wait as Wait
from warmfs._stats import Counters
from warmfs._util.pool import this_thread

T = TypeVar("T")

_READ = Wait.READ  # Looking up an enum's member is as slow as a call.
# A shorter wait is for a local disk or a buffer, and is left to the publisher's next round.
_SHORTEST_PUBLISHED_SECONDS = 0.0002


class _Thread(threading.local):
    counters: Counters | None = None
    """Those of the backend that this thread is working for."""
    is_waiting = False


current = _Thread()
_last_read_wait_ended = 0.0


def waiting(counters: Counters, kind: Wait, operation: Callable[..., T], *arguments: object) -> T:
    """Return `operation(*arguments)`, and count it as a wait unless it is part of another."""
    if current.is_waiting:
        return operation(*arguments)
    timer = Timer(counters, kind, time.perf_counter())
    try:
        current.is_waiting = True
        under_way.add(timer)
        return operation(*arguments)
    finally:
        current.is_waiting = False
        under_way.discard(timer)
        _end(timer)


def count_wait(counters: Counters, kind: Wait, seconds: float) -> None:
    """For a wait that has just ended, and was not one call."""
    _end(Timer(counters, kind, time.perf_counter() - seconds))


def _end(timer: Timer) -> None:
    global _last_read_wait_ended
    now, counters = time.perf_counter(), timer.counters
    timer.count_until(now)
    counters.waits += 1
    # Our own threads read ahead of the program, which is not held up by their waits.
    if timer.kind is _READ and not this_thread.is_ours:
        if timer.began >= _last_read_wait_ended:
            counters.serial_waits += 1
            counters.serial_wait_seconds += now - timer.began
        _last_read_wait_ended = now
    if now - timer.began >= _SHORTEST_PUBLISHED_SECONDS:
        recorder.publish(counters)


def count_download(key: str, start: int, stop: int) -> None:
    """These bytes of the version that `key` names were downloaded for the cache."""
    recorder.sample.add(key, start, stop)


class RequestCounter:
    """Counts the requests of one HTTP transport, for the backend that it serves.

    A transport is not told its backend. Inside the backend's `retry`, `current.counters` are that
    backend's. They are remembered for requests that are sent outside `retry`, such as hedges.
    """

    def __init__(self) -> None:
        self._counters = Counters()

    def count(self) -> None:
        counters = self._counters = current.counters or self._counters
        counters.http_requests += 1
