"""The request that opens a cold file: it asks for bytes, and learns the version from the reply."""

from concurrent.futures import Future
from contextlib import ExitStack
from typing import TYPE_CHECKING

from warmfs._checksums import Bytes
from warmfs._settings import MIB
from warmfs.cache._source import Receiver, Urgency
from warmfs.front._download import Download
from warmfs.front._version import Version
from warmfs.plugins import Backend, FileStat, ReadRequest

if TYPE_CHECKING:
    from warmfs.front._store import Store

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


def read_first(store: "Store", path: str, revision: str | None, start: int, stop: int) -> FileStat:
    """Say which version is current, as soon as its bytes from `start` are on their way."""
    blocks = store.blocks
    size, stop = blocks.block_size, min(stop, start + MAX_FIRST_READ)
    request = ReadRequest(path, start - start % size, -(-stop // size) * size, None, revision)
    answer: Future[FileStat] = Future()
    stats: list[FileStat] = []
    scope = ExitStack()

    def adopt(stat: FileStat) -> Receiver:
        version, end = Version(store, stat, revision), min(request.stop, stat.size)
        receiver = scope.enter_context(blocks.adopt(version, request.start, end))
        stats.append(stat)
        # Other processes are held back until the answer, and should then find the blocks.
        if not blocks.shared:
            answer.set_result(stat)
        return receiver

    def download() -> None:
        try:
            with scope:
                Download(store.backend, store.link, store.counters, request, on_stat=adopt).run()
        except BaseException as error:
            if not stats:  # Otherwise it is the blocks' error, for their readers to meet.
                answer.set_exception(error)
        if not answer.done():
            answer.set_result(stats[0])

    store.link.start(download, Urgency.NEEDED)
    return answer.result()
