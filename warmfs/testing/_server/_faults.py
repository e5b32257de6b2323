"""Scripted faults: which requests they match, and what they do."""

import random
import threading
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import get_args

from warmfs.testing._server._messages import Kind, Request


@dataclass(kw_only=True, eq=False)
class Fault:
    """Something that goes wrong, for `GCSServer.inject`.

    By default it fires on every request. Faults are tried in the order in which they were injected,
    and only the first that fires applies, so several with `times=1` happen one after another. One
    fault may combine several effects.
    """

    # Which requests match. By default, all.
    kind: str | Collection[str] | None = None
    """Match only these kinds of request, such as "download", "stat", "list" or "upload". The error
    for an unknown kind lists them all."""
    name: str | None = None
    """Match only requests for this object, named without its bucket."""
    when: Callable[[Request], object] | None = None
    """Match only if this returns true. It gets the request, as in `GCSServer.requests`."""

    # Which of those it fires on. By default, all.
    skip: int = 0
    """Let this many matching requests pass first."""
    every: int = 1
    """Then fire on every nth one."""
    probability: float = 1.0
    """Fire with this probability, where it otherwise would."""
    seed: int = 0
    """The seed of the random numbers for `probability`."""
    times: int | None = None
    """Stop after firing this often."""

    # What happens.
    before: Callable[[Request], object] | None = None
    """Called first, on the server's thread; it may overwrite the object, say."""
    hang: float | threading.Event | None = None
    """Wait this many seconds, or until the event is set, before serving the request."""
    hang_after: int | None = None
    """Hang after this many bytes of the reply's body instead."""
    status: int | None = None
    """Answer with this error, without serving the request."""
    code: str | None = None
    """The XML API's name for that error, such as "NotImplemented"."""
    reset: bool = False
    """Reset the connection, without serving the request."""
    lose_reply: bool = False
    """Serve the request, then reset the connection. With `status`, answer that instead."""
    cut_after: int | None = None
    """Close the connection after this many bytes of the reply's body."""
    ignore_range: bool = False
    """Answer a ranged download with 200 and the whole object."""
    wrong_range: bool = False
    """Answer a ranged download with a range one byte off, which Content-Range admits."""
    flip_bit: bool = False
    """Flip a bit in the middle of the data of a download or an upload."""
    short_308: int | None = None
    """Keep at most this many bytes of a resumable chunk, rounded down to 256 KiB."""
    page_size: int | None = None
    """List at most this many entries; 0 gives an empty page with a token."""
    rewrite_step: int | None = None
    """Rewrite at most this many bytes, and hand out a token for the rest."""

    fired: int = field(default=0, init=False)
    """How often it has fired."""

    def __post_init__(self) -> None:
        self._kinds = {self.kind} if isinstance(self.kind, str) else set(self.kind or ())
        if unknown := self._kinds.difference(get_args(Kind)):
            known = ", ".join(get_args(Kind))
            raise ValueError(f"unknown kind of request {min(unknown)!r}; the kinds are {known}")
        if self.every < 1:
            raise ValueError(f"every must be at least 1, not {self.every}")
        if self.hang_after is not None and self.hang is None:
            raise ValueError("hang_after says where to hang; hang must say for how long")
        self._matched = 0
        self._random = random.Random(self.seed)

    def _fires(self, request: Request) -> bool:
        if (
            self.fired == self.times
            or (self._kinds and request.kind not in self._kinds)
            or (self.name is not None and request.name != self.name)
            or (self.when is not None and not self.when(request))
        ):
            return False
        self._matched += 1
        turn = self._matched - self.skip
        if turn <= 0 or turn % self.every or self._random.random() >= self.probability:
            return False
        self.fired += 1
        return True


NO_FAULT = Fault()


class Faults:
    """The injected faults."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # Guards the list and the faults' counters.
        self._faults: list[Fault] = []

    def add(self, fault: Fault) -> None:
        with self._lock:
            self._faults.append(fault)

    def clear(self) -> None:
        with self._lock:
            self._faults = []

    def match(self, request: Request) -> Fault:
        """The first fault that fires on the request, or `NO_FAULT`."""
        if not self._faults:
            return NO_FAULT
        with self._lock:
            return next((fault for fault in self._faults if fault._fires(request)), NO_FAULT)


def with_flipped_bit(views: list[memoryview]) -> list[memoryview]:
    """The same bytes but for one bit in the middle, without touching or copying the rest."""
    offset = sum(map(len, views)) // 2
    for index, view in enumerate(views):
        if offset < len(view):
            damaged = [view[:offset], memoryview(bytes([view[offset] ^ 1])), view[offset + 1 :]]
            return [*views[:index], *damaged, *views[index + 1 :]]
        offset -= len(view)
    return views
