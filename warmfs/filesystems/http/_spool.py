"""Temporary copies of files that cannot be read by ranges.

One request fills a copy, and any number of reads take their ranges from it meanwhile. Nothing here
takes a lock, so a signal handler, an interrupt or a fork cannot find one held.
"""

import errno
import hashlib
import io
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from copy import copy

from warmfs.errors import FileChangedError, TransientError
from warmfs.plugins import FileStat, ReadRequest, Sink

_CHUNK = 1024 * 1024
_POLL_SECONDS = 0.005
# A body without a length may never end, and must not fill the disk for other programs.
_RESERVED_BYTES = 64 * 1024 * 1024
# A copy is kept for reads that the block cache cannot answer. Each holds a descriptor.
_MAX_SPOOLS = 64
_IDLE_SECONDS = 60.0


class _SelfClosing(io.FileIO):
    # Closes without a warning, and without Python code, in which a Ctrl-C would be lost.
    __del__ = io.FileIO.close


class Spool:
    """One version of a file. If the headers do not describe it, `stat` is known only at the end."""

    def __init__(self, stat: FileStat | None) -> None:
        self.stat = stat
        self.used_at = time.monotonic()
        self.is_complete = False
        self._size = 0
        self._failure: OSError | None = None
        self._pid = os.getpid()

    @property
    def is_broken(self) -> bool:
        """Whether the download has failed, or belongs to the parent of this forked process."""
        return not self.is_complete and (self._failure is not None or self._pid != os.getpid())

    def fill(
        self,
        body: Iterator[bytes],
        describe: Callable[[int, str], FileStat],
        progressed: Callable[[], object],
    ) -> None:
        """Store the body. `describe` makes the stat from its size and hash, if there is none."""
        digest = None if self.stat else hashlib.sha256()
        try:
            with tempfile.TemporaryFile(prefix="warmfs-") as file:
                self._file = _SelfClosing(os.dup(file.fileno()))
                for chunk in body:
                    if shutil.disk_usage(tempfile.gettempdir()).free < _RESERVED_BYTES:
                        problem = "no room to copy a file that has no ranges; set TMPDIR"
                        raise OSError(errno.ENOSPC, problem, tempfile.gettempdir())
                    file.write(chunk)
                    file.flush()
                    if digest:
                        digest.update(chunk)
                    self._size += len(chunk)
                    progressed()
            if digest:
                self.stat = describe(self._size, f"sha256:{digest.hexdigest()}")
            if self.stat and self.stat.size != self._size:
                raise TransientError(f"the server sent only part of {self.stat.path!r}")
            self.used_at, self.is_complete = time.monotonic(), True
        except BaseException as error:
            broke = TransientError("the download of the whole file broke off")
            self._failure = copy(error) if isinstance(error, OSError) else broke
            raise

    def has(self, request: ReadRequest) -> bool:
        return self.stat is not None and self._size >= min(request.stop, self.stat.size)

    def deliver(self, request: ReadRequest, sink: Sink) -> None:
        """Do `Backend.read`. The wait is bounded by the timeout of the request that fills it."""
        while not self.has(request):
            if self.is_broken and not self.has(request):
                raise copy(self._failure) or TransientError("the download was the parent's")
            time.sleep(_POLL_SECONDS)
        assert self.stat
        require_version(request, self.stat)
        sink.begin(self.stat)
        stop = min(request.stop, self.stat.size)
        for start in range(request.start, stop, _CHUNK):
            sink.write(os.pread(self._file.fileno(), min(_CHUNK, stop - start), start))


def require_version(request: ReadRequest, stat: FileStat) -> None:
    if request.version not in (None, stat.version):
        raise FileChangedError(f"{request.path!r} changed while it was in use; open it again")


class Spools:
    """By path and version. While a copy has no version yet, it is filed under None."""

    def __init__(self) -> None:
        self._spools: dict[tuple[str, str | None], Spool] = {}

    def find(self, path: str, version: str | None) -> Spool | None:
        """The copy of that version, or else one that is arriving and may turn out to be."""
        if not self._spools:
            return None
        found = self._spools.get((path, version)) or self._spools.get((path, None))
        if found:
            found.used_at = time.monotonic()
        self._sweep()
        return None if found is None or found.is_broken else found

    def add(self, path: str, spool: Spool) -> Spool:
        """Returns `spool`, or else the copy that another request has started."""
        self._sweep()
        return self._spools.setdefault((path, spool.stat.version if spool.stat else None), spool)

    def completed(self, spool: Spool) -> None:
        assert spool.stat
        self._spools[spool.stat.path, spool.stat.version] = spool
        if self._spools.get((spool.stat.path, None)) is spool:
            self._spools.pop((spool.stat.path, None), None)

    def _sweep(self) -> None:
        """A copy's space is freed when its last reader has let go of it too."""
        entries = sorted(self._spools.copy().items(), key=lambda entry: -entry[1].used_at)
        oldest = time.monotonic() - _IDLE_SECONDS
        for rank, (key, spool) in enumerate(entries):
            is_spare = spool.is_complete and (rank >= _MAX_SPOOLS or spool.used_at < oldest)
            if is_spare or spool.is_broken:
                self._spools.pop(key, None)
