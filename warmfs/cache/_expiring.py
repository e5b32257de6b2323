"""An expiring LRU cache that loads each missing value once, and takes no lock.

Each step is one operation on a dictionary or a list, and the steps are ordered so that another
thread, a signal handler or a `KeyboardInterrupt` may come between any two. The worst result of such
a race is a miss.

As in "single flight", a load that is under way is called a flight. It lands when it ends, with a
value or with an error.
"""

import _thread
import itertools
import math
import threading
import time
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterable, MutableSequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, Generic, TypeVar

from warmfs._observing.counting import Wait, waiting
from warmfs._stats import Counters
from warmfs._util.fork import reset_after_fork
from warmfs._util.reentry import is_reentered
from warmfs.errors import own_copy

V = TypeVar("V")

generations = itertools.count(1)
"""Puts this process's loads and invalidations in order. Unlike a clock, it has no ties."""

_SWEEP_INTERVAL_SECONDS = 1.0
# A caller waits for another's stalled flight for this share of its own timeout, and then loads the
# value itself. So it fails only if its own request does, and at most this much later than it would
# have alone.
_WAITING_SHARE = 0.25
# Adding up the weights takes a pass over the cache, so an eviction makes room for many entries.
_WEIGHT_AFTER_EVICTION = 7 / 8
# Stands in for a landed flight's list, which would lengthen every pass of the garbage collector.
_NO_WAITERS: deque[SimpleQueue[None]] = deque(maxlen=0)


class Entry(Generic[V]):
    """One value, from the moment it is asked for. Until it has arrived, the entry is a flight."""

    __slots__ = (
        "began", "epoch", "error", "generation", "key", "landed", "lifetime", "loaded", "progress",
        "thread", "value", "waiters", "weight",
    )  # fmt: skip
    value: V

    def __init__(self, key: Hashable, lifetime: float, began: float, epoch: object) -> None:
        self.key = key
        self.lifetime = lifetime
        """The age at which the entry is freed: the longest `max_age` of those who used it."""
        self.began = began
        """When the value was asked for. Its age counts from then."""
        self.generation = next(generations)
        """The value reflects every change up to this generation."""
        self.epoch = epoch
        self.weight = 0
        self.progress = 0
        """A long load increments this now and then, so that its waiters go on waiting."""
        self.thread = threading.get_ident()
        self.waiters: MutableSequence[SimpleQueue[None]] = []
        self.error: Exception | None = None
        self.loaded = self.landed = False


class ExpiringCache(Generic[V]):
    """Callers give their own `max_age`, and `since`, the oldest generation that they accept.

    With `background`, a thread frees expired entries. It runs only while some are due to expire.
    """

    def __init__(
        self,
        max_entries: float = math.inf,
        max_weight: float = math.inf,
        clock: Callable[[], float] = time.monotonic,
        background: bool = True,
    ) -> None:
        self.max_weight = max_weight
        self._max_entries = max_entries
        self._clock = clock
        self._background = background
        self._entries: dict[Hashable, Entry[V]] = {}
        # The weight of each entry, least recently used first. An entry counts only while it is in
        # both dictionaries. This one is keyed by entry because a key's `__hash__` may be Python
        # code, during which an OrderedDict must not be changed.
        self._recency: OrderedDict[Entry[V], int] = OrderedDict()
        self._epoch = object()  # Replaced by every deletion.
        self._weight_bound = 0  # Removals are not subtracted, so the true sum may be less.
        self._next_expiry = math.inf
        self._after_fork()
        reset_after_fork(self)

    def _after_fork(self) -> None:
        self._flights: dict[Hashable, Entry[V]] = {}
        self._sweeping = [False]  # Whether the latest sweeping thread runs. Each has its own list.

    def __len__(self) -> int:
        return len(self._recency)

    def get(self, key: Hashable, max_age: float, since: int = 0) -> Entry[V] | None:
        """The entry, unless it is too old. A hit makes it recent, but no younger."""
        entry = self._entries.get(key)
        if entry is None or entry.generation < since or not max_age:
            return None
        if self._clock() - entry.began > max_age:
            return None
        try:
            self._recency.move_to_end(entry)
        except KeyError:
            return None
        if max_age > entry.lifetime:
            entry.lifetime = max_age
        return entry

    def begin(self, key: Hashable, lifetime: float) -> Entry[V]:
        """Call this before asking for a value, and give the result to `put` with the answer."""
        return Entry(key, lifetime, self._clock(), self._epoch)

    def insert(self, key: Hashable, value: V, lifetime: float) -> None:
        """Store a value that is current now."""
        self.put(Entry(key, lifetime, self._clock(), None), value)

    def put(self, entry: Entry[V], value: V) -> None:
        """Store an answer, unless a later one is here or the key may have been deleted since."""
        entry.value = value
        entry.loaded = True
        if not entry.lifetime or entry.weight > self.max_weight:
            return
        key, entries, recency = entry.key, self._entries, self._recency
        while (other := entries.setdefault(key, entry)) is not entry:
            if other.began > entry.began or self._pop(key, other).began > entry.began:
                return
        # `get` cannot return the entry until it is in `recency`. A concurrent `delete` has either
        # changed the epoch by now, or will find the entry and remove it.
        if entry.epoch not in (self._epoch, None) and self._flights.get(key) is not entry:
            self._remove(entry)
            return
        recency[entry] = entry.weight
        if entries.get(key) is not entry:
            recency.pop(entry, None)
        while len(recency) > self._max_entries:
            self._evict()
        if entry.weight:
            self._add_weight(entry.weight)
        expiry = entry.began + entry.lifetime
        if expiry < self._next_expiry:
            self._next_expiry = expiry
        if self._background and not self._sweeping[0] and expiry < math.inf:
            self._start_sweeping()

    def fetch(
        self,
        key: Hashable,
        max_age: float,
        since: int,
        timeout: float | None,
        accept: Callable[[V], bool],
        load: Callable[..., V],
        *arguments: Any,
        counters: Counters | None = None,
    ) -> V:
        """A value that `accept` takes, from the cache or a flight, or `load(entry, *arguments)`.

        `load` may lower the entry's `began` and `generation`, and set its `weight` and `lifetime`.

        Waiters share a flight's error, with two exceptions, after which they load the value
        themselves. `FileNotFoundError` is shared only if the flight began after they asked. And a
        waiter with a `timeout` shares only the store's answers, which are the `OSError`s other than
        `TimeoutError`.

        A re-entered call waits for nobody. The time spent waiting is added to `counters`.
        """
        mine: Entry[V] = Entry(key, max_age, self._clock(), self._epoch)
        try:
            try:
                if max_age and (
                    self._flights.setdefault(key, mine) is not mine or key in self._entries
                ):
                    found = self._join(mine, since, timeout, accept, counters or Counters())
                    if found is not None:
                        return found.value
                self.put(mine, load(mine, *arguments))
                return mine.value
            except Exception as error:
                if mine.waiters:  # Keeping it makes a reference cycle, through the traceback.
                    mine.error = error
                raise
            finally:
                self.land(mine)
        except BaseException:
            self.land(mine)  # The exception may be an interrupt that cut the first call short.
            raise

    def begin_flight(self, key: Hashable, lifetime: float) -> Entry[V] | None:
        """As `fetch`, for a caller that loads the value later, and never waits for another.

        Returns None if there is a flight already. Otherwise `put` any answer, and then `land`.
        """
        mine: Entry[V] = Entry(key, lifetime, self._clock(), self._epoch)
        return mine if self._flights.setdefault(key, mine) is mine else None

    def delete(self, key: Hashable) -> bool:
        """Forget a key, and any answer for it that is on its way. Returns whether it was there."""
        self._epoch = object()
        self._flights.pop(key, None)
        entry = self._entries.pop(key, None)
        return entry is not None and self._recency.pop(entry, None) is not None

    def delete_older(self, keys: Iterable[Hashable], generation: int) -> None:
        """Drop those of these keys' entries that are from before `generation`."""
        for entry in filter(None, map(self._entries.get, keys)) if self._entries else ():
            if entry.generation < generation:
                self._remove(entry)

    def clear(self) -> None:
        self._epoch = object()
        self._flights.clear()
        self._entries.clear()
        self._recency.clear()

    def sweep(self) -> None:
        """Free the entries that have expired."""
        self._next_expiry = earliest = math.inf
        now, entries = self._clock(), list(self._entries.values())
        if len(entries) != len(self._recency):  # An interrupt can leave an entry in only one.
            entries += list(self._recency)
        for entry in entries:
            expiry = entry.began + entry.lifetime
            if expiry < now:
                self._remove(entry)
            elif expiry < earliest:
                earliest = expiry
        if earliest < self._next_expiry:
            self._next_expiry = earliest

    def _join(
        self,
        mine: Entry[V],
        since: int,
        timeout: float | None,
        accept: Callable[[V], bool],
        counters: Counters,
    ) -> Entry[V] | None:
        """Another caller's answer, or None if this caller has to load the value itself."""
        key, max_age, asked, generation = mine.key, mine.lifetime, mine.began, mine.generation
        idle_timeout = _IdleTimeout(math.inf if timeout is None else timeout * _WAITING_SHARE)
        while True:
            # In this order, a flight that lands in between is found in the cache.
            flight = self._flights.setdefault(key, mine)
            entry = self.get(key, max_age, since)
            if entry is not None and accept(entry.value):
                return entry
            if flight is mine:
                return None
            if flight.landed or flight.generation < since or asked - flight.began > max_age:
                self._flights[key] = mine
                return None
            if flight.thread == mine.thread or is_reentered():
                return None
            landed = waiting(counters, Wait.OTHER, idle_timeout.wait_for, flight)
            mine.began, mine.generation, mine.epoch = self._clock(), next(generations), self._epoch
            if not landed:
                return None
            if flight.loaded:
                current = flight.generation >= since and asked - flight.began <= max_age
                if current and accept(flight.value):
                    return flight
            elif isinstance(error := flight.error, FileNotFoundError):
                if flight.generation > generation:
                    raise own_copy(error)
            elif error is not None and (timeout is None or _is_answer(error)):
                raise own_copy(error)

    def land(self, flight: Entry[V]) -> None:
        """End a flight and wake its waiters. It is safe to repeat."""
        flight.landed = True
        for waiter in list(flight.waiters):
            waiter.put(None)
        flight.waiters = _NO_WAITERS
        if self._flights.get(flight.key) is flight:
            self._flights.pop(flight.key, None)

    def _pop(self, key: Hashable, expected: Entry[V]) -> Entry[V]:
        """Remove and return the key's entry, which may have just replaced `expected`."""
        entry = self._entries.pop(key, expected)
        self._recency.pop(entry, None)
        return entry

    def _remove(self, entry: Entry[V]) -> None:
        self._recency.pop(entry, None)
        if self._entries.get(entry.key) is entry:
            self._pop(entry.key, entry)

    def _evict(self) -> int:
        """Remove the least recently used entry, and return its weight."""
        try:
            entry, weight = self._recency.popitem(last=False)
        except KeyError:  # Another thread has emptied the cache.
            return 0
        self._remove(entry)
        return weight

    def _add_weight(self, weight: int) -> None:
        self._weight_bound += weight
        if self._weight_bound > self.max_weight:
            total = sum(self._recency.values())
            while total > self.max_weight * _WEIGHT_AFTER_EVICTION and len(self._recency) > 1:
                total -= self._evict()
            self._weight_bound = total

    def _start_sweeping(self) -> None:
        # Unlike `Thread.start`, this takes no lock. Such a thread does not hold up the exit.
        running = [True]
        with suppress(RuntimeError):  # The interpreter is exiting.
            _thread.start_new_thread(self._sweep_until_done, (weakref.ref(self), running))
            self._sweeping = running

    @staticmethod
    def _sweep_until_done(ref: "weakref.ref[ExpiringCache[V]]", running: list[bool]) -> None:
        while running[0]:
            time.sleep(_SWEEP_INTERVAL_SECONDS)
            cache = ref()
            if cache is None:
                return
            if cache._next_expiry < cache._clock():
                cache.sweep()
            if not cache._entries:  # A dictionary keeps its largest table until it is cleared.
                cache._entries.clear()
                cache._recency.clear()
            if cache._next_expiry == math.inf:
                # A concurrent `put` either sees False and starts another thread, or has already
                # lowered `_next_expiry`, which is therefore read again.
                running[0] = False
                running[0] = cache._next_expiry < math.inf
            del cache


class _IdleTimeout:
    """How much longer one caller will wait for flights that make no progress."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._deadline = time.monotonic() + seconds

    def wait_for(self, flight: Entry[Any]) -> bool:
        """Whether the flight landed in time."""
        woken: SimpleQueue[None] = SimpleQueue()
        flight.waiters.append(woken)
        while not flight.landed:
            progress, left = flight.progress, self._deadline - time.monotonic()
            if left <= 0:
                return False
            with suppress(Empty):
                woken.get(timeout=left if left < threading.TIMEOUT_MAX else None)
            if flight.progress != progress:
                self._deadline = time.monotonic() + self._seconds
        return True


def _is_answer(error: Exception) -> bool:
    """False for what belongs to one caller: its timeout, or what its signal handler raised."""
    return isinstance(error, OSError) and not isinstance(error, TimeoutError)
