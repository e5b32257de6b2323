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
            # A request on one of warmfs's threads is not a wait. The program's thread counts its
            # own wait for the result.
            if current.is_waiting or this_thread.is_ours:
                return Retry.call(self, operation)
            return waiting(self.counters, Wait.OTHER, lambda: Retry.call(self, operation))
        finally:
            current.counters = before
