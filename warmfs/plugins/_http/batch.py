"""Many small GETs on one thread.

A thread for each request spends more CPU on being switched in, with cold processor caches, than on
a small reply. Here one step of C serves all the connections, and Python then handles the replies
one after another. Anything unusual is left to the caller, who asks again in the ordinary way.
"""

import logging
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

from warmfs._util.extension import transport_problem
from warmfs._util.urls import public_url
from warmfs.plugins._backend import FileStat, ReadRequest
from warmfs.plugins._http.connection import Connection
from warmfs.plugins._http.headers import header_lines
from warmfs.plugins._http.pool import Slot, connections
from warmfs.plugins._http.reply import Response, check_range, parse_head
from warmfs.plugins._http.transport import Transport

Describe = Callable[[Response, int], FileStat]
PlainGet = tuple[str, Mapping[str, str], Describe]
"""A URL, its headers but for the range, and `describe` as in `Transport.read`."""
Outcome = tuple[ReadRequest, FileStat | None, bytes]

_log = logging.getLogger("warmfs.requests")

_STEP_SECONDS = 0.1
# A request that has been idle for this many steps is given up. The caller then repeats it as an
# ordinary read, which can be hedged.
_IDLE_STEPS = 10
_CONNECT_SECONDS = 30.0


class _Get(NamedTuple):
    slot: Slot
    request: ReadRequest
    url: str
    describe: Describe


class Batch:
    """Implements `_ReadBatch`. `prepare` returns None for a request that cannot be batched."""

    def __init__(
        self, transport: Transport, prepare: Callable[[ReadRequest], PlainGet | None]
    ) -> None:
        from warmfs._util import _native

        self._transport, self._prepare, self._advance_any = transport, prepare, _native.advance_any
        self._running: dict[Connection, _Get] = {}
        self._stepping: tuple[Connection, ...] = ()
        self._woken = False
        self._longest = 0
        self._idle: dict[Connection, tuple[_Get, int, int]] = {}
        """As of the last check: each request, its byte count, and its count of idle steps."""
        self._next_look = 0.0

    def add(self, request: ReadRequest) -> bool:
        slot = None
        try:
            if (get := self._prepare(request)) is None:
                return False
            url, headers, describe = get
            lines = header_lines({"Range": f"bytes=0-{request.stop - 1}", **headers})
            route = self._transport._route(url)
            if (slot := connections.try_acquire_spare(route)) is None:
                return False
            connection = slot.connect(route, False)
            connection.start("GET", url.encode("ascii"), lines, None, _CONNECT_SECONDS)
        except Exception:  # An ordinary read will meet the same error, and report it.
            if slot:
                connections.release(slot)
            return False
        self._running[connection] = _Get(slot, request, url, describe)
        self._longest = max(self._longest, request.stop)
        return True

    def collect(self) -> list[Outcome]:
        self._stepping = stepping = tuple(self._running)
        woken, self._woken = self._woken, False
        self._advance_any(stepping, self._longest, 0 if woken else _STEP_SECONDS)
        self._stepping = ()
        ended = [each for each in stepping if each.done]
        if time.monotonic() > self._next_look:
            ended += [each for each in self._stalled() if each not in ended]
        return [self._finish(connection) for connection in ended]

    def wake(self) -> None:
        if not self._woken:
            self._woken = True
            for connection in self._stepping[:1]:
                connection.wake()

    def close(self) -> None:
        while self._running:
            connections.release(self._running.popitem()[1].slot)

    def _stalled(self) -> list[Connection]:
        self._next_look, before = time.monotonic() + _STEP_SECONDS, self._idle
        self._idle = {}
        for connection, get in self._running.items():
            earlier, travelled, steps = before.get(connection, (None, 0, 0))
            same = earlier is get and travelled == connection.travelled
            self._idle[connection] = get, connection.travelled, steps + 1 if same else 0
        return [each for each, (_, _, steps) in self._idle.items() if steps >= _IDLE_STEPS]

    def _finish(self, connection: Connection) -> Outcome:
        slot, request, url, describe = self._running.pop(connection)
        succeeded = connection.done and not connection.code
        head, data = parse_head(connection.head), connection.take()
        connections.release(slot)
        if _log.isEnabledFor(logging.DEBUG):
            _log.debug("GET %s in a batch: %s", public_url(url), head.status or "no reply")
        if succeeded and head.status in (200, 206):
            try:
                stat, _, size, missing, exact = check_range(request, head, describe, _no_stat)
            except Exception:
                return request, None, data
            if exact and not missing and size == len(data):
                return request, stat, data
        return request, None, data


def _no_stat() -> FileStat:
    raise OSError("the reply does not give the file's size")


def open_batch(
    transport: Transport, prepare: Callable[[ReadRequest], PlainGet | None]
) -> Batch | None:
    """None without the C extension."""
    return None if transport_problem() else Batch(transport, prepare)
