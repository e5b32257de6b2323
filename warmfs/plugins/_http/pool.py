"""The process's connections: kept for reuse, and bounded by its limit on file descriptors.

The pool takes no lock, so a signal handler can use it and an interrupt cannot wedge it. Each change
is one operation on a dict, a deque or a `SimpleQueue`, which the GIL makes atomic. A slot counts
towards the bound only for as long as something refers to it, so one that an interrupt has made its
owner lose frees its place by itself.
"""

import math
import resource
import sys
import time
import weakref
from collections import deque
from collections.abc import Callable
from queue import Empty, SimpleQueue
from threading import get_ident
from typing import TypeVar

from warmfs._util.exit import after_exit_handlers
from warmfs._util.fork import reset_after_fork
from warmfs._util.reentry import is_reentered
from warmfs.plugins._http.connection import (
    KEEP_SECONDS,
    Connection,
    Route,
    open_connection,
    stop_other_threads,
)

T = TypeVar("T")

# Besides its socket, a connection has two wake-up channels of libcurl's. Each is an eventfd on
# Linux, and a pipe elsewhere.
_WAKE_DESCRIPTORS = 2 if sys.platform == "linux" else 4
# A connection that has carried a large body keeps about 0.2 MiB of buffers.
_MAX_CONNECTIONS = 1024
# How long the bound stays lowered after the process has run out of descriptors.
_SHORTAGE_SECONDS = 5.0
# A waiter is handed a released slot directly. It also checks this often whether there is room for
# another reason, such as a slot that was garbage collected.
_RECHECK_SECONDS = 0.1


class Slot:
    """The right to hold one connection, and that connection once it is open."""

    __slots__ = ("__weakref__", "connection", "idle_since", "route", "user")

    def __init__(self) -> None:
        self.connection: Connection | None = None
        self.route: Route | None = None
        self.user: int | None = None
        self.idle_since = 0.0

    def connect(self, route: Route, fresh: bool) -> Connection:
        """The kept connection if it will do, and otherwise a new one."""
        if self.connection is None or fresh or self.route != route:
            self.disconnect()
            self.route = route
            self.connection = open_connection(route)
        return self.connection

    def disconnect(self) -> None:
        connection, self.connection = self.connection, None
        if connection is not None:
            connection.close()


class ConnectionPool:
    """Hands out slots: the most recently used of the same route first, and to waiters in turn."""

    def __init__(self) -> None:
        self._slots: set[weakref.ref[Slot]] = set()
        self._inherited_descriptors = 0
        self._exiting = False
        self._after_fork()
        reset_after_fork(self)

    def _after_fork(self) -> None:
        for slot in self._live():
            if slot.connection is not None:
                # A child closes its copy of the socket, but libcurl does not reveal the others.
                self._inherited_descriptors += _WAKE_DESCRIPTORS
                slot.disconnect()
        self._slots = set()
        self._idle: dict[Route | None, deque[Slot]] = {}
        self._waiters: deque[SimpleQueue[Slot | None]] = deque()
        self._bound = _MAX_CONNECTIONS
        self._shortage = (0, -math.inf)
        """How many connections the process could afford, and until when that is believed."""
        self._sweep_at = 0.0

    def try_acquire(self, route: Route) -> Slot | None:
        """A slot for the calling thread, or None if it has to `wait`."""
        slot = self.try_acquire_spare(route)
        if slot is None and self._must_not_wait():
            slot = self._add_slot()
            slot.user = get_ident()
        return slot

    def try_acquire_spare(self, route: Route) -> Slot | None:
        """As `try_acquire`, for a caller that can do without: it never goes over the bound."""
        slot = self._pop_idle(route) or (None if self._waiters else self._make_room())
        if slot is not None:
            slot.user = get_ident()
        return slot

    def wait(self, route: Route, keep_waiting: Callable[[Callable[[], None]], None]) -> Slot:
        """Wait for a slot. `keep_waiting` raises to give up.

        It is called at the start and then now and again, with a function that any thread can use
        to have it called at once.
        """
        inbox: SimpleQueue[Slot | None] = SimpleQueue()
        waiters, slot = self._waiters, None

        def wake() -> None:
            inbox.put(None)

        try:
            waiters.append(inbox)
            while slot is None:
                keep_waiting(wake)
                slot = self._pop_idle(route) or self._make_room() or _next_in(inbox)
        finally:
            _remove(waiters, inbox)
            while not inbox.empty():
                if spare := inbox.get():
                    self.release(spare)
        slot.user = get_ident()
        return slot

    def release(self, slot: Slot) -> None:
        """Give a slot back. Its connection is kept only if its last request succeeded."""
        slot.user, connection = None, slot.connection
        if connection is not None and (connection.code or not connection.done):
            slot.disconnect()
        if len(self._slots) > self._bound or weakref.ref(slot) not in self._slots:
            return self._drop(slot)
        if self._waiters:
            try:
                return self._waiters.popleft().put(slot)
            except IndexError:
                pass
        if slot.connection is None:
            return self._drop(slot)
        slot.idle_since = now = time.monotonic()
        if (idle := self._idle.get(slot.route)) is None:
            idle = self._idle.setdefault(slot.route, deque())
        idle.append(slot)
        if now > self._sweep_at:
            self._sweep(now)

    def lower_bound(self, slot: Slot) -> bool:
        """Lower the bound, since there were no descriptors for this slot, and drop the slot.

        Returns whether the caller can try again, with a slot that another request gives up.
        """
        self._drop(slot)
        others = len(self._slots)
        self._bound = max(1, min(others, self._bound))
        self._shortage = self._bound, time.monotonic() + _SHORTAGE_SECONDS
        return others > 0 and not self._must_not_wait()

    def close(self) -> None:
        self._exiting = True
        stop_other_threads()

    def _must_not_wait(self) -> bool:
        """Whether the slots in use may never come back while this thread waits."""
        me = get_ident()
        return self._exiting or is_reentered() or any(slot.user == me for slot in self._live())

    def _live(self) -> list[Slot]:
        return [slot for key in list(self._slots) if (slot := key()) is not None]

    def _pop_idle(self, route: Route | None) -> Slot | None:
        idle = self._idle.get(route)
        try:
            return idle.pop() if idle else None
        except IndexError:
            return None

    def _make_room(self) -> Slot | None:
        """A new slot if the bound allows, and otherwise the one that has been idle the longest."""
        self._bound = self._find_bound()
        if len(self._slots) < self._bound:
            slot = self._add_slot()
            if len(self._slots) <= self._bound:
                return slot
            self._drop(slot)  # Another thread was quicker.
        for slot in sorted(self._idle_slots(), key=lambda slot: slot.idle_since):
            if self._claim(slot):
                return slot
        return None

    def _find_bound(self) -> int:
        """The most connections allowed.

        Half of the descriptors are left to the program, and to DNS lookups and handshakes.
        """
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        bound = _MAX_CONNECTIONS
        if limit != resource.RLIM_INFINITY:
            bound = min(
                bound, (limit - self._inherited_descriptors) // 2 // (1 + _WAKE_DESCRIPTORS)
            )
        affordable, until = self._shortage
        return max(1, min(bound, affordable) if time.monotonic() < until else bound)

    def _add_slot(self) -> Slot:
        slot = Slot()
        self._slots.add(weakref.ref(slot, self._slots.discard))
        return slot

    def _drop(self, slot: Slot) -> None:
        slot.user = None
        slot.disconnect()
        self._slots.discard(weakref.ref(slot))

    def _idle_slots(self) -> list[Slot]:
        return [slot for idle in list(self._idle.values()) for slot in idle.copy()]

    def _claim(self, slot: Slot) -> bool:
        idle = self._idle.get(slot.route)
        return idle is not None and _remove(idle, slot)

    def _sweep(self, now: float) -> None:
        """Close connections that are too old to be reused, and forget routes that have none."""
        self._sweep_at = now + KEEP_SECONDS / 10
        for slot in self._idle_slots():
            if now - slot.idle_since > KEEP_SECONDS and self._claim(slot):
                self._drop(slot)
        for route, idle in list(self._idle.items()):
            # If another thread adds a slot just now, that slot is dropped and garbage collected.
            if not idle:
                self._idle.pop(route, None)


def _next_in(inbox: "SimpleQueue[Slot | None]") -> Slot | None:
    try:
        return inbox.get(timeout=_RECHECK_SECONDS)
    except Empty:
        return None


def _remove(items: deque[T], item: T) -> bool:
    try:
        items.remove(item)
    except ValueError:
        return False
    return True


connections = ConnectionPool()
after_exit_handlers(connections.close, last=True)  # So that every handler can still do I/O.
