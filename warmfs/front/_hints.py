"""Reading files that are known in advance: `prefetch`, and an iterator over many files."""

import math
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import CancelledError
from contextlib import closing, suppress
from typing import Any, TypeVar

from warmfs._core.read.batch import Batcher
from warmfs._core.read.opening import Opening
from warmfs._core.read.slices import first_read, read_slice, resolve, restarting, try_slice
from warmfs._core.read.version import Version
from warmfs._core.runtime import runtime
from warmfs._core.store import Store
from warmfs._settings import MIB
from warmfs._util.latch import Latch
from warmfs._util.pool import Pool, Task
from warmfs._util.reentry import calls
from warmfs.cache._arena import weight
from warmfs.cache._policies.admission import FIRST_USE_SHARE
from warmfs.cache._shared import PREFETCH_SHARE, footprint, most_within
from warmfs.cache._source import Range, Retention
from warmfs.cache._stream import Stream
from warmfs.front._resolver import Resolver

Url = str | os.PathLike[str]
U = TypeVar("U", bound=Url)
Target = Url | tuple[Url, int | None, int | None]
_File = tuple[Store, str, str | None]
"""A path and a revision in a store."""

_FILES_IN_FLIGHT = 32
# The iterator holds finished files outside the cache, so only small ones are read ahead whole.
_MAX_HELD = 8 * MIB
_WHOLE = (None, None)

_coordinators = Pool("warmfs-prefetch", 8)
_openers = Pool("warmfs-prefetch-open", _FILES_IN_FLIGHT)
# Each of these keeps a window of requests going, so a few fill the network. With more, the first
# files would finish no sooner than the last.
_warmers = Pool("warmfs-prefetch-read", 8)
_readers = Pool("warmfs-iterate", 128)


def _file_at(resolver: Resolver, url: Url) -> _File:
    text = os.fspath(url)
    fs = resolver.filesystem(text)
    return fs._store, *fs._location(text)[:2]


class Prefetch:
    """What `prefetch` returns. `await` it, `wait` for it, `cancel` it, or just drop it."""

    def __init__(self, targets: Iterable[Target], options: Mapping[str, Any] | None) -> None:
        self._resolver = Resolver(options)
        self._endings: list[bool] = []
        """True for each cancellation, and False for its completion. The first entry counts."""
        self._ended = Latch()
        self._awaiting: list[Callable[[], object]] = []
        self._depth = calls.depth
        self._pid = os.getpid()
        self._streams: set[Stream] = set()
        self._errors: list[Exception] = []
        self._cached = 0
        _coordinators.start(lambda: self._run(targets))

    @property
    def bytes_cached(self) -> int:
        """The size of the files and ranges that are complete so far."""
        return self._cached

    def wait(self, timeout: float | None = None) -> int:
        """Wait until the prefetch has ended, and return `bytes_cached`.

        Raises `TimeoutError` after `timeout` seconds, `concurrent.futures.CancelledError` if it was
        cancelled, or the error of the first file that failed. One file's failure does not stop the
        others.
        """
        if not self._endings:
            if self._pid != os.getpid():
                raise CancelledError("the prefetch stayed with the parent process")
            if timeout is None and calls.depth > self._depth:
                raise RuntimeError(
                    "a signal handler or a finaliser needs a timeout to wait for this prefetch, "
                    "which may itself be waiting for the warmfs call that was interrupted"
                )
            if not self._ended.wait(math.inf if timeout is None else timeout):
                raise TimeoutError
        if self._endings[0]:
            raise CancelledError
        if self._errors:
            raise self._errors[0]
        return self._cached

    def done(self) -> bool:
        """Whether it has finished or was cancelled. It does not go on in a forked child."""
        return bool(self._endings) or self._pid != os.getpid()

    def cancel(self) -> bool:
        """Stop, keeping what has arrived. Returns False if it had already finished."""
        return self._pid == os.getpid() and self._end(cancelled=True)

    def __await__(self) -> Generator[Any, None, int]:
        import asyncio

        if self.done():
            return self.wait()
        loop, ended = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with suppress(RuntimeError):  # The loop has been closed.
                loop.call_soon_threadsafe(ended.set)

        self._awaiting.append(wake)
        try:
            if not self._endings:
                yield from ended.wait().__await__()
        except asyncio.CancelledError:
            self.cancel()
            raise
        if self._endings[0]:
            raise asyncio.CancelledError
        return self.wait()

    def _end(self, cancelled: bool) -> bool:
        """Returns whether it counts as cancelled."""
        self._endings.append(cancelled)
        for stream in list(self._streams):
            stream.close()
        self._ended.set()
        for wake in list(self._awaiting):
            wake()
        return self._endings[0]

    def _run(self, targets: Iterable[Target]) -> None:
        try:
            for size in _warmers.map(self._warm, self._within_budget(targets), _FILES_IN_FLIGHT):
                self._cached += size
        except Exception as error:
            self._errors.append(error)
        self._end(cancelled=False)

    def _within_budget(self, targets: Iterable[Target]) -> Iterator[Range]:
        # It stops at a budget, since more would evict the first files, which are needed first.
        settings, shared = runtime.caches.settings, runtime.caches.blocks.shared
        block = settings.block_size
        room = int(settings.max_bytes * (PREFETCH_SHARE if shared else FIRST_USE_SHARE))
        # Opening a file fetches its first block. Those of the files that are opened ahead must fit
        # in the rest of the cache.
        ahead = (settings.max_bytes - room) // max(block, 1)
        with closing(_openers.map(self._open, targets, min(ahead, _FILES_IN_FLIGHT))) as opened:
            for version, start, stop, *_ in filter(None, opened):
                if room <= 0 or self._endings:
                    return
                cost = footprint(stop - start, block) if shared else weight(stop - start)
                if cost > room:
                    stop = start + (most_within(room, block) if shared else room - room % block)
                yield Range(version, start, stop, None)
                room -= cost

    def _open(self, target: Target) -> Range | None:
        url, start, end = target if isinstance(target, tuple) else (target, None, None)
        try:
            store, path, revision = _file_at(self._resolver, url)
            # A re-entered call bypasses the cache, so it cannot prefetch.
            if self._endings or self._depth or not store.blocks.enabled:
                return None
            first = None if (start or 0) < 0 else (start or 0) + 1
            bounds = first_read((start, first))
            version = Opening(store, path, revision, Stream(), *bounds, Retention.KEEP).run()
        except Exception as error:  # One bad name must not keep the others cold.
            self._errors.append(error)
            return None
        return Range(version, *resolve((start, end), version.size), None)

    def _warm(self, target: Range) -> int:
        version, start, stop, *_ = target
        assert isinstance(version, Version)
        stream = Stream()
        self._streams.add(stream)
        try:
            if not self._endings:
                version.store.blocks.read_ranges([target], stream)
                return stop - start
        except Exception as error:
            self._errors.append(error)
        finally:
            stream.close()
            self._streams.discard(stream)
        return 0


def prefetch(
    urls: Target | Iterable[Target], *, storage_options: Mapping[str, Any] | None = None
) -> Prefetch:
    """Start bringing files into the cache, in order, and return at once.

    `urls` is one item or an iterable of them. An item is a URL, or `(url, start, end)` for a slice.
    Ordinary reads have priority over it. It stops when it has filled three quarters of `max_bytes`,
    since more would evict its first files. Errors are raised only by `Prefetch.wait` and `await`.
    """
    is_range = (
        isinstance(urls, tuple)
        and len(urls) == 3
        and not isinstance(urls[1], str | os.PathLike | tuple)
    )
    many: Any = [urls] if is_range or isinstance(urls, str | os.PathLike) else urls
    return Prefetch(list(many) if isinstance(many, list) else iter(many), storage_options)


def iter_files(
    urls: Iterable[U], *, in_flight: int = 64, storage_options: Mapping[str, Any] | None = None
) -> Generator[tuple[U, bytes], None, None]:
    """Yield `(url, content)` in order, while up to `in_flight` later files are being read.

    `urls` is consumed lazily and may be endless. A file's error is raised when its turn comes.
    Files above 8 MiB are only opened ahead, so memory stays bounded.
    """
    if isinstance(urls, str | os.PathLike):
        raise TypeError("urls must be a collection of URLs, not a single one")
    if in_flight < 1:
        raise ValueError(f"in_flight must be at least 1, got {in_flight}")

    resolver = Resolver(storage_options)
    batcher: Batcher[bytes | None] = Batcher(_readers, in_flight)
    # The files that are being read, for the results of `map` to be paired with.
    taken: deque[U] = deque()

    def locate(url: U) -> _File | Exception:
        taken.append(url)
        try:
            return _file_at(resolver, url)
        except Exception as error:
            return error

    def offer(file: _File | Exception, task: Task[bytes | None]) -> bool:
        if isinstance(file, Exception):
            return False
        store, path, revision = file
        return revision is None and batcher.offer(store, path, task)

    def read_if_small(file: _File | Exception) -> bytes | None:
        if isinstance(file, Exception):
            raise file
        return batcher.note(restarting(try_slice, *file, _WHOLE, _MAX_HELD))

    def iterate() -> Generator[tuple[U, bytes], None, None]:
        with closing(_readers.map(read_if_small, map(locate, urls), in_flight, offer)) as files:
            for content in files:
                url = taken.popleft()
                if content is None:
                    content = read_slice(*_file_at(resolver, url), _WHOLE)
                yield url, content

    return iterate()
