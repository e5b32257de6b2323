"""Opening a file: finding out which version is current.

Where the store must be asked, the request is a read, whose reply names the version. That saves a
round trip, and for a small file it is the whole job.
"""

from errno import EISDIR
from functools import partial

from warmfs._core.lookup.entry import StatEntry
from warmfs._core.read.verify import SmallFile
from warmfs._core.read.version import Version
from warmfs._core.requests.download import Download
from warmfs._core.requests.limiter import INITIAL_LIMIT
from warmfs._core.store import Store
from warmfs._observing.counting import Wait
from warmfs._settings import MIB
from warmfs._util.checksums import Bytes
from warmfs._util.latch import Latch
from warmfs._util.reentry import is_reentered
from warmfs.cache._policies.readahead import largest_window
from warmfs.cache._request import Request
from warmfs.cache._shared import Publisher
from warmfs.cache._source import Priority, Receiver, Retention
from warmfs.cache._stream import Stream
from warmfs.errors import not_found, os_error
from warmfs.plugins import Backend, Capability, FileStat, ReadRequest

MAX_FIRST_READ = 2 * MIB
"""The rest of a larger read goes in parallel, once the size is known."""

_BEYOND_ANY_END = 1 << 62


def open_version(store: Store, path: str, revision: str | None) -> Version:
    """The current version of a file, without any of its bytes."""
    return Opening(store, path, revision, Stream(), -1, 0).run()


class Opening:
    """Finds the current version of a file, of which `stream` is about to read `start` to `stop`.

    A negative `start` asks for no bytes. With `take_small`, a small file that the opening request
    brings is left in `content`, and counts as read.
    """

    __slots__ = (
        "_answered", "_download", "_error", "_path", "_publisher", "_request", "_retention",
        "_revision", "_small", "_start", "_stop", "_store", "_stream", "_take_small", "_version",
        "content",
    )  # fmt: skip

    _download: Download

    def __init__(
        self,
        store: Store,
        path: str,
        revision: str | None,
        stream: Stream,
        start: int,
        stop: int,
        retention: Retention = Retention.NORMAL,
        take_small: bool = False,
    ) -> None:
        self._store, self._path, self._revision, self._stream = store, path, revision, stream
        self._start, self._stop = start, stop
        self._retention, self._take_small = retention, take_small
        self.content: bytes | None = None
        self._version: Version | None = None
        # What the opening request fills, once its reply has told the size.
        self._small: SmallFile | None = None
        self._request: Request | None = None
        self._publisher: Publisher | None = None
        # These two are used only if the request runs on another thread.
        self._answered: Latch | None = None
        self._error: BaseException | None = None

    def run(self) -> Version:
        store, revision = self._store, self._revision
        store.counters.opens += 1
        if store.local:
            stat = store.call(_probe, store.backend, self._path, revision)
            store.drop_replaced_blocks(stat, revision)
        elif Capability.SNAPSHOT in store.capabilities:
            stat = store.stat(self._path, revision)  # A read would save it no round trip.
            if stat.is_dir and Capability.DIRECTORIES not in store.capabilities:
                raise not_found(self._path)  # As that read would.
        else:
            stat = store.lookup(self._path, revision, self._suffices, self._ask, opening=True)
        if stat.is_dir:
            raise os_error(EISDIR, self._path)
        return self._version or Version(store, stat, revision, self._retention)

    def _suffices(self, entry: StatEntry) -> bool:
        """Whether to use a cached stat, rather than find the version with a read.

        An uncached file that fits in the first read costs one request either way, so it is read
        afresh.
        """
        blocks = self._store.blocks
        if entry.opened or not blocks.enabled:
            return True
        first_read = max(min(self._stop - self._start, MAX_FIRST_READ), blocks.block_size)
        return entry.stat.size > first_read or blocks.has(Version(self._store, entry.stat))

    def _ask(self, earlier: StatEntry | None) -> FileStat:
        store, start = self._store, self._start
        blocks, file = store.blocks, store.file_key(self._path)
        # Send a stat instead of a read if bytes are cached, since they are probably still current.
        # Do the same for a file that has changed before. Every open of it asks the store, and each
        # would otherwise download the first bytes again.
        stat_only = store.has_blocks(self._path) or store.has_seen_change(self._path)
        if blocks.enabled and start >= 0 and not stat_only and not is_reentered():
            stop = min(self._stop, start + MAX_FIRST_READ)
            if not blocks.shared:
                return store.waiting(self._read_first, stop, kind=Wait.READ)
            likely = Version(store, earlier.stat) if earlier else None
            read = partial(store.waiting, self._read_first, stop, kind=Wait.READ)
            if stat := blocks.shared.reserve(file, start, stop, likely, read):
                return stat
        check = partial(store.request, store.backend.stat, self._path, self._revision)
        return store.waiting(check, kind=Wait.READ)

    def _read_first(self, stop: int) -> FileStat:
        store, size = self._store, self._store.blocks.block_size
        start, stop = self._start - self._start % size, -(-stop // size) * size
        request = ReadRequest(self._path, start, stop, None, self._revision)
        self._download = Download(store, request, None, self._on_stat)
        # Handing a request to another thread costs CPU, which slows small files down. It is needed
        # in two cases. A backend that cannot be cancelled may stay stuck after a hedge has won. And
        # while the store is throttling, the size of the thread pool is what limits the requests.
        if store.cancellable and store.scheduler.limiter.limit >= INITIAL_LIMIT:
            self._fetch()
        else:
            self._answered = Latch()
            store.scheduler.start(self._fetch_for_caller, Priority.WAITING)
            self._answered.wait()
            try:
                if self._error:
                    raise self._error
            finally:
                self._error = None  # Its traceback holds this object.
        assert self._version
        return self._version.stat

    def _fetch_for_caller(self) -> None:
        assert self._answered
        try:
            self._fetch()
        except BaseException as error:
            self._error = error
        self._answered.set()

    def _fetch(self) -> None:
        failure = None
        try:
            try:
                self._download.run()
                if self._small:
                    self._small.finish()
            except OSError as error:
                # Once the reply has named the version, the file is open. A later error goes to
                # the blocks that were being filled, and their reader may try again.
                failure = error
                if self._version is None or self._small or isinstance(error, TimeoutError):
                    raise
            finally:
                if self._publisher:
                    self._publisher.close()
                if self._request:
                    self._request.end(failure)
                del failure, self._download
                self._small = None
        except BaseException:
            if self._request:
                self._request.stopped = True
            self._store.blocks.recover()
            raise

    def _on_stat(self, stat: FileStat) -> Receiver | None:
        store, asked = self._store, self._download.request
        version = self._version = Version(store, stat, self._revision, self._retention)
        start, stop = asked.start, min(asked.stop, stat.size)
        if start >= stop:
            return None
        version.count_download(start, stop)
        if stop - start == stat.size and version.arrives_whole:
            self._small = SmallFile(store, stat, self._revision, self._on_small_file)
            self._small.download = self._download
            return self._small
        blocks = store.blocks
        receiver: Receiver | None = blocks.adopt(version, start, stop, self._stream)
        if not isinstance(receiver, Request):
            return None
        self._request, receiver.started = receiver, True
        end = min(self._stop, stat.size)
        if stop < end <= self._start + blocks.largest_read and receiver.target.stop == stop:
            end = min(end, stop + largest_window(version.concurrency))
            blocks.request(version, [(stop, end)], Priority.UPCOMING, self._stream)
        if blocks.shared and self._retention is not Retention.DROP:
            # Other processes are held back until the answer, and should then find the blocks.
            self._publisher = blocks.shared.publisher(version, start, stop, receiver)
            return self._publisher
        if self._answered:
            self._answered.set()
        return receiver

    def _on_small_file(self, data: bytearray) -> None:
        assert self._version
        if self._retention is not Retention.DROP:
            reader = None if self._take_small else self._stream
            self._store.blocks.insert(self._version, data, reader)
        if self._take_small:
            self.content = bytes(data)
        if self._answered:
            self._answered.set()


class _Probe:
    stat: FileStat
    wanted = True

    def begin(self, stat: FileStat) -> None:
        self.stat = stat

    def write(self, data: Bytes) -> None:
        raise AssertionError("bytes from beyond the end of a file")


def _probe(backend: Backend, path: str, revision: str | None) -> FileStat:
    """Stat by a read of no bytes, which checks the right to read, and makes NFS ask its server."""
    sink = _Probe()
    backend.read(ReadRequest(path, _BEYOND_ANY_END, _BEYOND_ANY_END + 1, None, revision), sink)
    return sink.stat
