"""The read-ahead state of one open file, or of one call that needs no handle."""

import math
import weakref
from collections.abc import Callable

from warmfs.cache._policies.readahead import ReadAhead


class Stream:
    """Closing it cancels the requests that were made for it alone. That takes no lock."""

    __slots__ = (
        "_handle", "closed", "frontier", "on_close", "read_ahead", "resumed", "uncached_until",
    )  # fmt: skip

    def __init__(self, read_ahead: ReadAhead | None = None, handle: object = None) -> None:
        """The stream also ends when `handle` is garbage, so that a handle needs no finaliser."""
        self.read_ahead = read_ahead
        self.frontier = 0
        """Up to here, the bytes ahead of the reader have been requested."""
        self.resumed = -math.inf
        """When its reader last stopped waiting."""
        self.uncached_until = -1
        """Where its last read ended, if that found no room in the cache."""
        self.closed = False
        self.on_close: set[Callable[[], object]] = set()
        self._handle = None if handle is None else weakref.ref(handle)

    @property
    def ended(self) -> bool:
        return self.closed or (self._handle is not None and self._handle() is None)

    @property
    def window(self) -> int:
        return self.read_ahead.window if self.read_ahead else 0

    @property
    def skips(self) -> bool:
        """Whether its reader skips forward regularly."""
        return self.read_ahead is not None and self.read_ahead.strides.skips

    def observe(self, start: int, stop: int) -> None:
        """Record a read that is about to begin."""
        if self._handle is not None and self._handle() is None:
            self._handle = None  # A finaliser is reading, after weak references were cleared.
        before = self.window
        if self.read_ahead:
            self.read_ahead.observe(start, stop)
        if not (before and self.window):
            self.frontier = 0

    def close(self) -> None:
        self.closed = True
        for callback in list(self.on_close):
            callback()
