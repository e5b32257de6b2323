"""The public stat cache: an expiring LRU cache that computes each missing value once."""

import math
import time
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from warmfs.cache._expiring import Entry, ExpiringCache

V = TypeVar("V")


class StatCache(Generic[V]):
    """An LRU cache of values by key, each valid while its age is at most `max_age` seconds.

    A `max_age` of 0 turns the cache off, and a `max_entries` of 0 sets no limit. Ages are measured
    by `clock`. A hit protects an entry from eviction, but does not reset its age. Any method may be
    called from any thread or signal handler.
    """

    def __init__(
        self, max_age: float, max_entries: int = 0, clock: Callable[[], float] = time.monotonic
    ) -> None:
        if max_age < 0 or max_entries < 0:
            raise ValueError(
                f"max_age and max_entries must not be negative, got {max_age} and {max_entries}"
            )
        self._max_age = max_age
        # Expired entries stay until they are evicted, since `lookup` may be given a longer age.
        self._cache = ExpiringCache[V](max_entries or math.inf, clock=clock, background=False)

    def __len__(self) -> int:
        return len(self._cache)

    def lookup(self, key: Hashable, max_age: float | None = None) -> V | None:
        """The value, or None if it is missing or too old. `max_age` overrides the cache's."""
        entry = self._cache.get(key, self._max_age if max_age is None else max_age)
        return None if entry is None else entry.value

    def insert(self, key: Hashable, value: V) -> None:
        """Store a value that is current now, in place of any older one."""
        self._cache.insert(key, value, self._max_age)

    def lookup_or_compute(self, key: Hashable, compute: Callable[[], V]) -> V:
        """The cached value, or else the result of `compute()`, which is then cached.

        Threads that ask for one key share one call, and its error. Errors are never cached. A
        thread shares `FileNotFoundError` only with a call that began after it asked, since the file
        may have been created in between.
        """
        entry = self._cache.get(key, self._max_age)
        if entry is not None:
            return entry.value
        return self._cache.fetch(key, self._max_age, 0, None, _accept_any, _compute, compute)

    def delete(self, key: Hashable) -> bool:
        """Forget a key, and any answer for it that is on its way. Returns whether it was there."""
        return self._cache.delete(key)

    def clear(self) -> None:
        """Forget every key, and every answer that is on its way."""
        self._cache.clear()


def _accept_any(value: object) -> bool:
    return True


def _compute(entry: Entry[V], compute: Callable[[], V]) -> V:
    return compute()
