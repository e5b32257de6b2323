"""Appends that have been closed, and wait to be sent together: see the setting `append_delay`.

A background thread sends them in rounds. Any other operation on a file first calls `flush`, so
this process never sees the delay. Requests are always made on a worker thread, since a Ctrl-C in
the middle of one would leave it unknown whether the append was made. Adding takes no lock.
"""

import logging
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

from warmfs._core.tree.paths import join
from warmfs._settings import MIB
from warmfs._util.fork import reset_after_fork
from warmfs._util.latch import Latch
from warmfs._util.pool import Pool, start_thread
from warmfs.errors import WriteDeniedError

MAX_BACKLOG_BYTES = 64 * MIB
"""If more than this is added within one round, the append that exceeds it waits for the store."""

_ENTRY_BYTES = 200  # The memory that a queued append takes beside its data.
_IN_FLIGHT = 16
_POLL_SECONDS = 0.05
# A daemon thread, such as TensorBoard's, may still be emptying its queue as the program ends. One
# that never stops must not keep the process alive.
_ROUNDS_AT_EXIT = 3
_THREAD_NAME = "warmfs-append-timer"

_log = logging.getLogger("warmfs.write")
_pool = Pool("warmfs-append", _IN_FLIGHT)

Key = tuple[str, str]
"""An endpoint and a path."""
Send = Callable[[bytes], None]
"""Appends to the file, durably. Consecutive appends with an equal `Send` go in one request."""


class _File(NamedTuple):
    appends: deque[tuple[Send, bytes]]
    sending: threading.Lock
    """Held for the whole of a request, so that appends land in order."""
    timeout: float
    """How many seconds to wait for `sending`."""


class _Role(threading.local):
    is_sending = False


class DelayedAppends:
    def __init__(self) -> None:
        self._after_fork()
        reset_after_fork(self)

    def _after_fork(self) -> None:
        """The parent sends what it has queued, so a child must not."""
        self.files: dict[Key, _File] = {}
        """Empty unless something is waiting or on its way."""
        self.failures: dict[Key, OSError] = {}
        """The first error of each file that nobody has been told of."""
        self._adding: set[object] = set()
        """The calls of `add` that are under way. Meanwhile no entry is removed from `files`."""
        self._has_timer = False
        self._closed = False
        self._delay = 0.0
        self._backlog = 0
        self._role = _Role()

    def add(self, key: Key, send: Send, data: bytes, delay: float, timeout: float) -> None:
        """Send `data` within `delay` seconds. `timeout` is how long a request may go on failing."""
        new = _File(deque(), threading.Lock(), min(2 * timeout, threading.TIMEOUT_MAX))
        call, self._delay = object(), delay
        try:
            self._adding.add(call)
            self.files.setdefault(key, new).appends.append((send, data))
        finally:
            self._adding.discard(call)
        self._backlog += len(data) + _ENTRY_BYTES
        if self._backlog > MAX_BACKLOG_BYTES:
            self._send_round()
            self.raise_failure(key)
        elif self._closed or not (self._has_timer or self._start_timer()):
            self._send_files([key])
            self.raise_failure(key)

    def flush(self, endpoint: str, path: str, tree: bool = False) -> None:
        """Return once the appends to `path` have been sent. With `tree`, also those below it."""
        if self.files and not self._role.is_sending:
            self._send_files([(endpoint, path), *(self.below(endpoint, path) if tree else ())])

    def below(self, endpoint: str, path: str) -> list[Key]:
        """The files at any depth below a directory whose appends are waiting."""
        start = join(path, "")
        return [key for key in list(self.files) if key[0] == endpoint and key[1].startswith(start)]

    def raise_failure(self, key: Key) -> None:
        """Raise, once, if earlier appends to the file could not be sent."""
        if self.failures and (failure := self.failures.pop(key, None)):
            raise failure

    def close(self) -> None:
        """At exit: send everything, and report the failures that nobody has been told of."""
        self._drain()
        while self.failures:
            warnings.warn(str(self.failures.popitem()[1]), stacklevel=1)

    def _drain(self) -> None:
        for _ in range(_ROUNDS_AT_EXIT):
            self._send_round()
        self._closed = True
        self._send_round()

    def _start_timer(self) -> bool:
        """Start the thread that sends the rounds, and return whether it has started.

        It is not a daemon, so that a `multiprocessing` worker, which runs no exit handlers, waits
        for it. `Thread.start` is not safe against interrupts, so another thread calls it.
        """
        tried, started = Latch(), Latch()

        def launch() -> None:
            try:
                self._has_timer = True
                threading.Thread(target=self._run_timer, name=_THREAD_NAME, daemon=False).start()
                started.set()
            except RuntimeError:  # The interpreter is exiting.
                self._has_timer = False
            finally:
                tried.set()

        return start_thread(_THREAD_NAME, launch) and tried.wait(5) and started.is_set

    def _run_timer(self) -> None:
        # `add` queues and then reads `_has_timer`. This clears it and then looks at the queue, so
        # one of the two always notices the other.
        self._has_timer = False
        while self.files:
            try:
                self._has_timer, began = True, time.monotonic()
                while time.monotonic() < began + self._delay and self.files and not _is_exiting():
                    time.sleep(_POLL_SECONDS)
                if _is_exiting():
                    self._drain()
                    return
                self._send_round()
            finally:
                self._has_timer = False

    def _send_round(self) -> None:
        self._backlog = 0
        self._send_files(list(self.files))

    def _send_files(self, keys: list[Key]) -> None:
        files = [(key, file) for key in keys if (file := self.files.get(key))]
        for _ in _pool.map(lambda each: self._send_file(*each), files, _IN_FLIGHT):
            pass

    def _send_file(self, key: Key, file: _File) -> None:
        # A finaliser may be waiting here for the very request that it interrupted.
        if not file.sending.acquire(timeout=file.timeout):
            raise TimeoutError(f"earlier appends to {key[1]!r} are still being sent")
        try:
            self._role.is_sending = True
            waiting = [file.appends.popleft() for _ in range(len(file.appends))]
            for send, run in groupby(waiting, key=itemgetter(0)):
                self._send(key, send, b"".join(data for _, data in run))
            # No call comes between the last two checks and the removal, so no other thread runs.
            if self.files.get(key) is file and not self._adding and not file.appends:
                del self.files[key]
        finally:
            self._role.is_sending = False
            file.sending.release()

    def _send(self, key: Key, send: Send, data: bytes) -> None:
        """Data that failed is not tried again: it may have landed, and would then be doubled."""
        try:
            send(data)
        except Exception as error:
            kind = WriteDeniedError if isinstance(error, PermissionError) else OSError
            failure = kind(f"{len(data)} bytes of delayed appends to {key[1]!r} failed: {error}")
            failure.__cause__ = error.with_traceback(None)  # The traceback holds the data.
            self.failures.setdefault(key, failure)
            _log.error("%s", failure)


def _is_exiting() -> bool:
    """Whether the process is waiting for nothing but the timer."""
    return not any(
        not thread.daemon and thread.name != _THREAD_NAME and thread.is_alive()
        for thread in threading.enumerate()
    )


delayed_appends = DelayedAppends()
