"""The process's connections: reuse, a watch on silent ones, and safety at fork and exit."""

import errno
import os
import sys
import threading
import time
from contextlib import suppress

from warmfs._util.exit import after_exit_handlers
from warmfs._util.fork import reset_after_fork
from warmfs._util.pool import Pool
from warmfs.errors import TransientError
from warmfs.filesystems._http_connection import Connection, Exchange, Route

_TICK_SECONDS = 0.25
# Servers and NAT tables forget a quiet connection, sometimes without saying so.
_KEEP_SECONDS = 50.0
# Longest wait for other threads to leave libcurl, at a fork, at exit and after Ctrl-C.
_SETTLE_SECONDS = 1.0
# Buffers lie outside the cache's budget, so only enough connections to fill a link get large ones.
_LARGE_PER_ROUTE = 34


class UnwantedError(Exception):
    """Ends an exchange whose reader has gone."""


class Connections:
    """Runs exchanges on kept connections, large and recently used ones first."""

    def __init__(self) -> None:
        self._all: set[Connection] = set()
        self._stand_ins = Pool("warmfs-request", 64, inner=True)
        self._flushers = Pool("warmfs-flush", 2, inner=True)
        self._after_fork()
        reset_after_fork(self)

    def _after_fork(self) -> None:
        for connection in self._all:
            connection.disown()
        # Guards the fields below. Reentrant, since a finaliser or a fork can come at any point.
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._all = set()
        self._idle: dict[Route, list[Connection]] = {}
        self._running: set[Exchange] = set()
        # Threads that may hold a lock of OpenSSL's or the resolver's, which a child would inherit.
        self._unsafe: set[int] = set()
        self._forks = 0
        self._closed = False
        self._watching = False

    def run(self, route: Route, exchange: Exchange) -> None:
        """Run the exchange. Raises `exchange.error` if there is one, else any `pycurl.error`."""
        if sys.is_finalizing():  # pycurl no longer calls back into Python.
            raise OSError(errno.ECANCELED, "the interpreter is shutting down; use atexit instead")
        on_main = threading.current_thread() is threading.main_thread()
        if not on_main or self._closed:
            return self._run(route, exchange)
        # Signal handlers would run inside libcurl's callbacks, or not at all while it waits.
        future = self._stand_ins.submit(lambda: self._run(route, exchange))
        try:
            future.result()
        except BaseException:
            if not future.done():
                with self._lock:
                    exchange.stop(UnwantedError())
                if exchange.sent:
                    future.wait(_SETTLE_SECONDS)
            raise
        finally:
            del future  # It holds the error, whose traceback holds this frame.

    def _run(self, route: Route, exchange: Exchange) -> None:
        with self._lock:
            self._enter_unsafe()
            idle = self._idle.setdefault(route, [])
            connection = _take(idle)
            self._running.add(exchange)
            watched, self._watching = self._watching, True
        try:
            if not watched:
                self._start_watching()
            if connection is None:
                connection = self._connect(route)
            exchange.connection = connection
            connection.perform(exchange, self._leave_unsafe)
        except Exception:
            if exchange.error is None:
                raise
        finally:
            with self._lock:
                exchange.connection = None
                self._running.discard(exchange)
                self._leave_unsafe()
                if connection is not None:
                    connection.idle_since = time.monotonic()
                    idle.append(connection)
        if exchange.error is not None:
            raise exchange.error

    def _connect(self, route: Route) -> Connection:
        large = sum(other.large and other.route == route for other in list(self._all))
        connection = Connection(route, large < _LARGE_PER_ROUTE)
        self._all.add(connection)
        return connection

    def _enter_unsafe(self) -> None:
        while self._forks or (
            self._closed and threading.current_thread() is not threading.main_thread()
        ):
            self._changed.wait()
        self._unsafe.add(threading.get_ident())

    def _leave_unsafe(self) -> None:
        with self._lock:
            self._unsafe.discard(threading.get_ident())
            if self._forks or self._closed:
                self._changed.notify_all()

    def _start_watching(self) -> None:
        # No thread can start once the interpreter is exiting; libcurl's own timeout remains.
        with suppress(RuntimeError):
            threading.Thread(target=self._watch, name="warmfs-watch", daemon=True).start()

    def _watch(self) -> None:
        while True:
            time.sleep(_TICK_SECONDS)
            with self._lock:
                running = list(self._running)
                if not running and not self._all:
                    self._watching = False
                    return
            while running:
                self._check(running.pop())
            self._close_unused()

    def _check(self, exchange: Exchange) -> None:
        now = time.monotonic()
        if exchange.moved:
            exchange.moved = False
            exchange.quiet_since = now
            return
        quiet, wanted = now - exchange.quiet_since, exchange.wanted
        if connection := exchange.connection:
            self._flushers.start(connection.flush)  # Not here, since a sink may take its time.
        reason: BaseException
        try:
            if exchange.error is not None:
                reason = exchange.error
            elif quiet >= exchange.patience:
                reason = TransientError(f"the store was silent for {exchange.patience:g} s")
            elif quiet >= 1.5 * _TICK_SECONDS and wanted is not None and not wanted():
                reason = UnwantedError()
            else:
                return
        except Exception as error:
            reason = error
        with self._lock:  # Or the connection could already be serving another exchange.
            exchange.stop(reason)

    def _close_unused(self) -> None:
        oldest = time.monotonic() - _KEEP_SECONDS
        with self._lock:
            for idle in list(self._idle.values()):
                while idle and idle[0].idle_since < oldest and not self._closed:
                    connection = idle.pop(0)
                    connection.close()
                    self._all.discard(connection)

    def before_fork(self) -> None:
        """Hold back new exchanges, and let those that are connecting get through it."""
        self._lock.acquire()
        self._forks += 1
        self._changed.wait_for(lambda: not self._unsafe, _SETTLE_SECONDS)

    def after_fork_in_parent(self) -> None:
        self._forks -= 1
        self._changed.notify_all()
        self._lock.release()

    def close(self) -> None:
        """Get every other thread out of libcurl for good: OpenSSL frees its state at exit."""
        with self._lock:
            self._closed = True
            for exchange in list(self._running):
                exchange.stop(TransientError("the process is exiting"))
            self._changed.wait_for(lambda: not self._running, _SETTLE_SECONDS)


def _take(idle: list[Connection]) -> Connection | None:
    for index in reversed(range(len(idle))):
        if idle[index].large:
            return idle.pop(index)
    return idle.pop() if idle else None


connections = Connections()
after_exit_handlers(connections.close)  # So that every handler can still do I/O.
os.register_at_fork(
    before=connections.before_fork, after_in_parent=connections.after_fork_in_parent
)
