"""The caches. They know no backend and no fsspec: they are given something that fetches."""

from warmfs.cache._ram import RamFileBlockCache
from warmfs.cache._stat import StatCache
from warmfs.cache._table import FetchState

__all__ = ["FetchState", "RamFileBlockCache", "StatCache"]
