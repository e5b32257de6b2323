"""The caches. They know no backend and no fsspec: they are given something that fetches."""

from warmfs.cache._ram import FetchState, RamFileBlockCache
from warmfs.cache._stat import StatCache

__all__ = ["FetchState", "RamFileBlockCache", "StatCache"]
