"""An expiring LRU cache that computes each missing value once."""

import math
import threading
import time
from collections.abc import Callable, Hashable
from typing import Generic, NamedTuple, TypeVar

from cachetools import LRUCache

from warmfs._util.fork import reset_after_fork
from warmfs.cache._loader import own_copy

V = TypeVar("V")


class Ticket(NamedTuple):
    """The moment before a value was asked for."""

    time: float
    deletions: int


class _Flight(Generic[V]):
    __slots__ = ("began", "error", "result", "waiters")

    def __init__(self, began: float) -> None:
        self.began = began
        self.waiters: threading.Event | None = None
        """Made by the first to join, since most flights have none."""
        self.result: tuple[V, float] | None = None
        self.error: Exception | None = None


class StatCache(Generic[V]):
    """Values by key, each valid while its age is at most `max_age` seconds.

    A `max_age` of 0 turns the cache off, and a `max_entries` of 0 sets no limit. A hit makes an
    entry recent, but no younger. Methods that take a `max_age` use it in place of the cache's.
    """

    def __init__(
        self, max_age: float, max_entries: int = 0, clock: Callable[[], float] = time.monotonic
    ) -> None:
        if max_age < 0 or max_entries < 0:
            raise ValueError(
                f"max_age and max_entries must not be negative, got {max_age} and {max_entries}"
            )
        self._max_age = max_age
        self._max_entries = max_entries or math.inf
        self._clock = clock
        self._lock = threading.Lock()  # Guards the three fields below.
        self._entries: LRUCache[Hashable, tuple[float, V]] = LRUCache(self._max_entries)
        self._flights: dict[Hashable, _Flight[V]] = {}
        self._deletions = 0
        reset_after_fork(self)

    def _after_fork(self) -> None:
        if self._lock.locked():
            self._entries = LRUCache(self._max_entries)
        self._lock = threading.Lock()
        self._flights = {}

    def __len__(self) -> int:
        return len(self._entries)

    def lookup(self, key: Hashable, max_age: float | None = None) -> V | None:
        """The value, or None if it is missing or too old."""
        with self._lock:
            entry = self._fresh(key, self._limit(max_age))
        return entry[1] if entry else None

    def insert(self, key: Hashable, value: V) -> None:
        self._insert(key, value, None)

    def _ticket(self) -> Ticket:
        """Take this before asking the store, and give it to `_insert` with the answer."""
        return Ticket(self._clock(), self._deletions)

    def _insert(
        self, key: Hashable, value: V, ticket: Ticket | None, max_age: float | None = None
    ) -> None:
        """Store a value, which is as old as `ticket`.

        It is left out if anything was deleted since, because it may predate that change.
        """
        with self._lock:
            if self._limit(max_age) and (ticket is None or ticket.deletions == self._deletions):
                self._store(key, value, ticket.time if ticket else self._clock())

    def lookup_or_compute(self, key: Hashable, compute: Callable[[], V]) -> V:
        """The cached value, or else `compute()`.

        Threads that ask for one key share one call, and its error. Errors are never stored, and
        a thread takes `FileNotFoundError` only from a call that began after it asked.
        """
        return self._lookup_or_fetch(key, lambda: (compute(), 0.0))

    def _lookup_or_fetch(
        self,
        key: Hashable,
        fetch: Callable[[], tuple[V, float]],
        max_age: float | None = None,
        accept: Callable[[V], bool] = lambda value: True,
    ) -> V:
        """As `lookup_or_compute`, passing over values that `accept` refuses.

        `fetch` returns a value and how old it already is, as when it comes from another cache.
        """
        limit = self._limit(max_age)
        if not limit:
            return fetch()[0]
        joined_late = True  # Only the first flight that we join can be older than our question.
        while True:
            mine: _Flight[V] = _Flight(self._clock())
            try:
                with self._lock:
                    entry = self._fresh(key, limit)
                    if entry and accept(entry[1]):
                        return entry[1]
                    flight = self._flights.get(key)
                    if flight is None or mine.began - flight.began > limit:
                        flight = self._flights[key] = mine
                    else:
                        landed = flight.waiters = flight.waiters or threading.Event()
                if flight is mine:
                    mine.result = fetch()
                    return mine.result[0]
            except Exception as error:
                mine.error = error
                raise
            finally:
                self._land(key, mine)
            landed.wait()
            if flight.error and not (joined_late and isinstance(flight.error, FileNotFoundError)):
                raise own_copy(flight.error)
            joined_late = False
            if flight.result and accept(flight.result[0]):
                return flight.result[0]

    def delete(self, key: Hashable) -> bool:
        """Forget a key, and any answer for it that is on its way. Returns whether it was there."""
        with self._lock:
            self._deletions += 1
            self._flights.pop(key, None)
            return self._entries.pop(key, None) is not None

    def clear(self) -> None:
        with self._lock:
            self._deletions += 1
            self._flights.clear()
            self._entries = LRUCache(self._max_entries)

    def _limit(self, max_age: float | None) -> float:
        return self._max_age if max_age is None else max_age

    def _fresh(self, key: Hashable, limit: float) -> tuple[float, V] | None:
        entry = self._entries.get(key)
        return entry if entry and limit and self._clock() - entry[0] <= limit else None

    def _store(self, key: Hashable, value: V, asked: float) -> None:
        entry = self._entries.get(key)
        if entry is None or entry[0] <= asked:  # A slow answer must not replace a later one.
            self._entries[key] = (asked, value)

    def _land(self, key: Hashable, flight: _Flight[V]) -> None:
        with self._lock:
            if self._flights.get(key) is flight:
                del self._flights[key]
                if flight.result:
                    value, age = flight.result
                    self._store(key, value, flight.began - age)
        if flight.waiters:
            flight.waiters.set()
