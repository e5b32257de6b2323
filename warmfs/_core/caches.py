"""The caches that one set of settings builds."""

import errno
import math
from dataclasses import replace
from typing import Any

from warmfs._core.listing.cache import ListingCache
from warmfs._core.revalidation.pages import VersionPages
from warmfs._settings import MIB, Settings
from warmfs._util.reentry import is_reentered
from warmfs.cache._blocks import BlockCache
from warmfs.cache._expiring import ExpiringCache
from warmfs.cache._shared import SharedTier, default_folder, warn_of_shortage
from warmfs.cache._table import BlockTable

# With the shared tier on, a process keeps only the bytes that are on their way to its readers.
_STAGING_BYTES = 64 * MIB

_PARQUET_FILES, _FOOTER_BYTES = 256, 16 * MIB

_BLOCK_SETTINGS = ("max_bytes", "block_size", "max_staleness", "eviction", "shared", "shared_dir")


def open_shared(settings: Settings) -> SharedTier:
    return SharedTier(
        settings.shared_dir or default_folder(),
        settings.max_bytes,
        settings.block_size,
        settings.eviction == "admission",
        settings.max_staleness,
    )


def _block_cache(settings: Settings) -> BlockCache:
    shared = None
    if settings.shared and 0 < settings.block_size <= settings.max_bytes:
        try:
            shared = open_shared(settings)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            warn_of_shortage(settings.shared_dir or default_folder(), str(error))
    if shared:
        size = min(settings.max_bytes, max(_STAGING_BYTES, 2 * settings.block_size))
        table = BlockTable(size, False, ahead_share=0.9)
    else:
        table = BlockTable(settings.max_bytes, settings.eviction == "admission")
    return BlockCache(table, settings.block_size, settings.max_staleness, shared=shared)


class Caches:
    """`configure` replaces this object whole, so that no read mixes old and new settings."""

    def __init__(self, settings: Settings, previous: "Caches | None") -> None:
        self.settings = settings
        self.provisional = False
        """The shared tier is still to be opened, which a re-entered call cannot do."""
        self.blocks: BlockCache
        if previous and previous.can_keep_blocks(settings):
            self.blocks = previous.blocks
        elif settings.shared and is_reentered():
            self.blocks, self.provisional = _block_cache(replace(settings, shared=False)), True
        else:
            self.blocks = _block_cache(settings)
        self.no_blocks = BlockCache(BlockTable(0, False), settings.block_size)
        """For filesystems with `cache=False`."""
        limit = settings.stat_max_entries or math.inf
        self.stats: ExpiringCache[Any] = ExpiringCache(limit)
        self.listings = ListingCache(limit)
        self.versions = VersionPages(limit, self.blocks.shared)
        self.parquet_files: ExpiringCache[Any] = ExpiringCache(_PARQUET_FILES, _FOOTER_BYTES)
        """The footers in use, by version."""

    def max_age(self, chosen: float | None) -> float:
        """A filesystem's staleness bound: the one that it has `chosen`, or else the setting."""
        return self.settings.stat_max_age if chosen is None else chosen

    def can_keep_blocks(self, settings: Settings) -> bool:
        return not self.provisional and all(
            getattr(settings, name) == getattr(self.settings, name) for name in _BLOCK_SETTINGS
        )
