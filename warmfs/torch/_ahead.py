"""Brings files into the cache shortly before their reader wants them.

`warmfs.prefetch` protects what it fetches, which would turn an epoch that is larger than the cache
into plain LRU, with few hits. What is fetched here counts as read-ahead, and is admitted or not
when it is read.
"""

import logging
from functools import partial

from warmfs._core.read.opening import Opening
from warmfs._core.read.slices import Bounds, first_read, resolve
from warmfs._core.runtime import runtime
from warmfs._settings import MIB
from warmfs._util.pool import Pool
from warmfs.cache._policies.admission import PROTECTED_SHARE
from warmfs.cache._source import Priority, Range
from warmfs.cache._stream import Stream
from warmfs.torch._files import File

WHOLE: Bounds = (None, None)

# This covers a round trip of 50 ms at over a gigabyte a second.
_MAX_BYTES = 64 * MIB
# How many files are fetched ahead until the size of one is known.
_FIRST_FILES = 8

_log = logging.getLogger("warmfs.requests")
_fetchers = Pool("warmfs-ahead", 64)


class Lookahead:
    """Fetches for one reader, and tells it how many files to stay ahead by."""

    def __init__(self, most_files: int, readers: int = 1) -> None:
        """`readers` is how many such readers may share the room in the shared tier."""
        caches = runtime.caches
        # A full cache has only its unprotected part left for files that pass through.
        room = int(caches.settings.max_bytes * (1 - PROTECTED_SHARE))
        self._budget = min(room // (readers if caches.blocks.shared else 1), _MAX_BYTES)
        self._most_files = most_files
        self._typical_size: float | None = None

    @property
    def files(self) -> int:
        size = self._typical_size
        fitting = _FIRST_FILES if size is None else int(self._budget / max(size, 1))
        return max(min(fitting, self._most_files), 1)

    def expect(self, size: int) -> None:
        """Tell it of a file's size, which the next ones are likely to have too."""
        typical = self._typical_size
        self._typical_size = size if typical is None else typical + (size - typical) / 8

    def fetch(self, file: File, bounds: Bounds = WHOLE) -> Stream:
        """Start on a slice, or on as much as fits of its beginning. Closing the result cancels it.

        Errors are left for the reader to meet.
        """
        stream = Stream()
        if file.store.blocks.enabled:
            _fetchers.start(partial(self._fetch, file, bounds, stream))
        return stream

    def _fetch(self, file: File, bounds: Bounds, stream: Stream) -> None:
        if stream.closed:
            return
        try:
            store, (start, stop) = file.store, first_read(bounds)
            stop = min(stop, start + max(self._budget, 1))
            version = Opening(store, file.path, file.revision, stream, start, stop).run()
            start, stop = resolve(bounds, version.size)
            self.expect(stop - start)
            stop = min(stop, start + self._budget)
            if store.blocks.shared:
                # These go on to the shared folder, and so must not wait in this process's memory.
                store.blocks.read_ranges([Range(version, start, stop, None)], stream)
            else:
                store.blocks.prefetch(version, [(start, stop)], Priority.READ_AHEAD, stream)
        except Exception as error:
            _log.debug("fetching ahead failed: %s", error)
