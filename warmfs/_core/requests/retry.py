"""The `Retry` that a backend is given. Every request passes through it, so it does the counting."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from warmfs._observing.counting import Wait, current, waiting
from warmfs._stats import Counters
from warmfs._util.pool import this_thread
from warmfs.plugins import Retry

T = TypeVar("T")


@dataclass(frozen=True)
class CountingRetry(Retry):
    counters: Counters = field(default_factory=Counters, kw_only=True, compare=False, repr=False)

    def call(self, operation: Callable[[], T]) -> T:
        before = current.counters
        try:
            current.counters = self.counters
            # What runs on our own threads holds up the program only if that waits for it.
            if current.is_waiting or this_thread.is_ours:
                return Retry.call(self, operation)
            return waiting(self.counters, Wait.OTHER, lambda: Retry.call(self, operation))
        finally:
            current.counters = before
