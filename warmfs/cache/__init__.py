"""A block cache and a stat cache that work on their own, over any function that fetches.

They know no backend and no fsspec.
"""

from warmfs.cache._ram import FetchState, RamFileBlockCache
from warmfs.cache._stat import StatCache

__all__ = ["FetchState", "RamFileBlockCache", "StatCache"]
