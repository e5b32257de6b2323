"""Reads a file for a copy, which leaves the cache as it was."""

from collections.abc import Generator

from warmfs._core.read.opening import Opening
from warmfs._core.store import Store
from warmfs.cache._policies.readahead import ReadAhead
from warmfs.cache._source import Retention
from warmfs.cache._stream import Stream
from warmfs.plugins import FileStat

_CHUNK = 4 * 1024 * 1024

Chunks = Generator[bytes, None, None]


def read_for_copy(store: Store, path: str, revision: str | None) -> tuple[FileStat, Chunks]:
    """One version of a file, and its bytes in order. Every copy reads its source through this.

    A missing file raises at once. If the file changes or arrives damaged, the generator raises
    `FileChangedError` or `ChecksumError` before it ends. Close it to stop early.
    """

    def read() -> Chunks:
        try:
            if opening.content is not None:
                store.counters.bytes_served += version.size
                yield opening.content
                return
            verifier = version.verifier()
            for start in range(0, version.size, _CHUNK):
                yield version.read(start, _CHUNK, stream, verifier)
        finally:
            stream.close()

    # Read-ahead takes its memory from the cache's budget, and gives each block back once read.
    chunks = read()
    stream = Stream(ReadAhead(store.blocks.block_size), chunks)
    opening = Opening(store, path, revision, stream, 0, _CHUNK, Retention.DROP, take_small=True)
    version = opening.run()
    return version.stat, chunks
