"""The waits that are under way, so that a job which is stuck in one shows it before it ends."""

import enum
import time

from warmfs._stats import Counters


class Wait(enum.Enum):
    """What a caller waits for."""

    READ = enum.auto()
    WRITE = enum.auto()
    LIST = enum.auto()
    OTHER = enum.auto()


# Looking up an enum's member is as slow as a call.
_READ, _WRITE, _LIST = Wait.READ, Wait.WRITE, Wait.LIST


class Timer:
    """Adds the time of one wait to its counters, in any number of steps."""

    __slots__ = ("_counted_until", "began", "counters", "kind")

    def __init__(self, counters: Counters, kind: Wait, began: float) -> None:
        self.counters, self.kind = counters, kind
        self.began = self._counted_until = began

    def count_until(self, now: float) -> None:
        """Any thread may call this. It calls nothing, so no other thread runs in its middle."""
        seconds, counters, kind = now - self._counted_until, self.counters, self.kind
        if seconds > 0:
            self._counted_until = now
            counters.wait_seconds += seconds
            if kind is _READ:
                counters.read_wait_seconds += seconds
            elif kind is _WRITE:
                counters.write_wait_seconds += seconds
            elif kind is _LIST:
                counters.list_wait_seconds += seconds


under_way: set[Timer] = set()


def count_waits_so_far() -> None:
    now = time.perf_counter()  # First, so that a wait which ends meanwhile gains no time.
    for timer in under_way.copy():
        timer.count_until(now)
