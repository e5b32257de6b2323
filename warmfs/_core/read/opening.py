"""The request that opens a cold file: it asks for bytes, and learns the version from the reply."""

import threading
from contextlib import ExitStack
from errno import EISDIR
from functools import partial
from queue import SimpleQueue

from warmfs._core.read.version import Version, split_key
from warmfs._core.records import StatEntry
from warmfs._core.requests.download import Download
from warmfs._core.requests.limiter import MAX_LEVEL
from warmfs._core.store import Store
from warmfs._settings import MIB
from warmfs._util.checksums import Bytes
from warmfs.cache._source import Receiver, Urgency
from warmfs.errors import os_error
from warmfs.plugins import Backend, FileStat, ReadRequest

MAX_FIRST_READ = 2 * MIB
"""The rest of a larger read goes in parallel, once the size is known."""


_BEYOND_ANY_END = 1 << 62


class _Probe:
    stat: FileStat
    wanted = True

    def begin(self, stat: FileStat) -> None:
        self.stat = stat

    def write(self, data: Bytes) -> None:
        raise AssertionError("bytes from beyond the end of a file")


def probe(backend: Backend, path: str, revision: str | None) -> FileStat:
    """Read nothing. Unlike a stat, that takes the right to read, and makes NFS ask its server."""
    sink = _Probe()
    backend.read(ReadRequest(path, _BEYOND_ANY_END, _BEYOND_ANY_END + 1, None, revision), sink)
    return sink.stat


def open_version(
    store: Store, path: str, revision: str | None, start: int = 0, stop: int = 1
) -> Version:
    """The current version of a file of which that range is likely to be read first.

    Where the store must be asked and nothing is cached, the request brings those bytes too,
    unless `start` is negative.
    """
    if store.local:
        stat = store.call(probe, store.backend, path, revision)
        store.note_current(stat, revision)
    else:
        stat = store.lookup(
            path,
            revision,
            partial(_can_open, store, stop - start),
            partial(_ask_to_open, store, path, revision, start, stop),
            opening=True,
        )
    if stat.is_dir:
        raise os_error(EISDIR, path)
    return Version(store, stat, revision)


def _can_open(store: Store, first_read: int, known: StatEntry) -> bool:
    """A file that one request brings whole is better read afresh than by an old stat."""
    blocks = store.blocks
    if known.opened or not blocks.enabled:
        return True
    small = known.stat.size <= max(min(first_read, MAX_FIRST_READ), blocks.block_size)
    return not small or blocks.has(Version(store, known.stat))


def _ask_to_open(
    store: Store, path: str, revision: str | None, start: int, stop: int, earlier: StatEntry | None
) -> FileStat:
    blocks = store.blocks
    keys = blocks.table.keys_of(store.file_key(path))
    cached = any(split_key(key)[0] == store.identity for key in keys)
    if blocks.enabled and start >= 0 and not cached:
        if not blocks.shared:
            return store.waiting(read_first, store, path, revision, start, stop)
        stop = min(stop, start + MAX_FIRST_READ)
        likely = Version(store, earlier.stat) if earlier else None
        with blocks.shared.reserve(store.file_key(path), start, stop, likely) as free:
            if free:
                return store.waiting(read_first, store, path, revision, start, stop)
    # What is cached is probably still good, and must not be downloaded again.
    return store.call(store.backend.stat, path, revision)


def read_first(store: Store, path: str, revision: str | None, start: int, stop: int) -> FileStat:
    """Say which version is current, as soon as its bytes from `start` are on their way."""
    size, stop = store.blocks.block_size, min(stop, start + MAX_FIRST_READ)
    request = ReadRequest(path, start - start % size, -(-stop // size) * size, None, revision)
    read = _FirstRead(store, request)
    if _suits_this_thread(store, stop - start):
        read.run()
    else:
        store.link.start(read.run, Urgency.NEEDED)
    return read.answer()


def _suits_this_thread(store: Store, size: int) -> bool:
    """Handing a request to another thread and back costs CPU that a small file notices.

    That is paid where the caller must be free to leave: at Ctrl-C, when a hedge wins, or to ask
    for the rest of a large file. And where the pool's size is what spares a throttling store.
    """
    return (
        store.backend._leaves_unwanted_reads
        and store.link.pacer.level == MAX_LEVEL
        # A data set's files are alike, so the last says whether one request will bring it all.
        and (size <= store.blocks.block_size or 0 < store.last_opened_size <= size)
        and threading.get_ident() != threading.main_thread().ident
    )


class _FirstRead:
    __slots__ = ("_answered", "_error", "_request", "_stat", "_store")

    def __init__(self, store: Store, request: ReadRequest) -> None:
        self._store, self._request = store, request
        self._stat: FileStat | None = None
        self._error: BaseException | None = None
        self._answered: SimpleQueue[None] = SimpleQueue()

    def run(self) -> None:
        store = self._store
        try:
            with ExitStack() as scope:
                adopt = partial(self._adopt, scope)
                Download(
                    store.backend, store.link, store.counters, self._request, None, adopt
                ).run()
        except BaseException as error:
            # Later errors are the blocks', and a reader may try again, unless its time is up.
            if self._stat is None or isinstance(error, TimeoutError):
                self._error = error
        self._answered.put(None)

    def answer(self) -> FileStat:
        self._answered.get()
        if self._error is None:
            assert self._stat
            return self._stat
        try:
            raise self._error
        finally:
            self._error = None  # Its traceback holds this object.

    def _adopt(self, scope: ExitStack, stat: FileStat) -> Receiver:
        blocks, request = self._store.blocks, self._request
        version, stop = Version(self._store, stat, request.revision), min(request.stop, stat.size)
        receiver = scope.enter_context(blocks.adopt(version, request.start, stop))
        self._stat, self._store.last_opened_size = stat, stat.size
        # Other processes are held back until the answer, and should then find the blocks.
        if not blocks.shared:
            self._answered.put(None)
        return receiver
