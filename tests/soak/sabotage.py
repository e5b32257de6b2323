"""Ways to break warmfs from outside. The soak must fail under each."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple


class Sabotage(NamedTuple):
    apply: Callable[[], None]
    rule: str
    """The violation that it must cause."""


def pinning():
    """Every range comes from whichever version is current."""
    from warmfs._core.requests.download import Download
    from warmfs.filesystems.gcs._backend import GCSBackend
    from warmfs.filesystems.posix._backend import PosixBackend
    from warmfs.filesystems.s3._backend import S3Backend

    def unpinned(read):
        return lambda self, request, sink: read(self, replace(request, version=None), sink)

    begin = Download.begin
    Download.begin = lambda self, stat, pinned: begin(
        self, replace(stat, version="") if pinned else stat, pinned
    )
    for backend in (PosixBackend, GCSBackend, S3Backend):
        backend.read = unpinned(backend.read)


def single_flight():
    """A reader fetches a block for itself rather than wait for another's request."""
    from warmfs.cache._cached_read import CachedRead

    demand = CachedRead._demand

    def impatient(self, requests):
        block = self._loader.table.get(self._source.key, self._position // self._block_size)
        if block and block.stream is not self._stream:
            return None
        return demand(self, requests)

    CachedRead._demand = impatient


def abort():
    """A file that is discarded is published all the same."""
    from warmfs._core.write.file import WriteFile

    discard = WriteFile.discard

    def publish(self):
        if not self._upload.inherited:
            self.commit()
        discard(self)

    WriteFile.discard = publish


SABOTAGES = {
    "pinning": Sabotage(pinning, "wrong bytes"),
    "single-flight": Sabotage(single_flight, "single-flight"),
    "abort": Sabotage(abort, "aborted write shows"),
}
