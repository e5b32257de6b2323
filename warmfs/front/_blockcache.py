"""A handle for fsspec's `blockcache::`, which sets the `cache` of each file that it opens."""

from collections.abc import Mapping
from typing import Any

from fsspec.spec import AbstractBufferedFile

from warmfs.front._reader import ReadFile


def is_blockcache(options: Mapping[str, Any]) -> bool:
    """Whether `CachingFileSystem` is calling `_open`. `open` never passes `cache_options` on."""
    return options.get("cache_type") == "none" and "cache_options" in options


class BlockcacheFile(AbstractBufferedFile):
    """Reads through its `cache` attribute. `ReadFile` does not, and would leave the disk empty."""

    def __init__(self, reader: ReadFile, block_size: int | None) -> None:
        self._reader = reader
        super().__init__(
            reader.fs, reader.path, "rb", block_size, cache_type="none", size=reader.size
        )

    def _fetch_range(self, start: int, end: int) -> bytes:
        return self._reader._fetch_range(start, end)

    def close(self) -> None:
        self._reader.close()
        super().close()
