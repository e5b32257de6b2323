"""The one block cache, stat cache and set of counters that all filesystems of a process share."""

import errno
import os
import threading
from typing import Any

from warmfs import _settings
from warmfs._settings import MIB, Settings
from warmfs._stats import COUNTER_NAMES, Counters, Stats
from warmfs._util.fork import reset_after_fork
from warmfs.cache._blocks import BlockCache
from warmfs.cache._shared import SharedTier, default_folder, warn_of_shortage
from warmfs.cache._stat import StatCache
from warmfs.cache._table import BlockTable

# The Python objects behind a block weigh about this much, however small its file.
_MIN_BLOCK_WEIGHT = 1024
# With the shared tier on, a process keeps only the bytes that are on their way to its readers.
_STAGING_BYTES = 64 * MIB
_MAX_LISTINGS = 1024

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
        table = BlockTable(size, False, _MIN_BLOCK_WEIGHT, ahead_share=0.9)
    else:
        table = BlockTable(settings.max_bytes, settings.eviction == "admission", _MIN_BLOCK_WEIGHT)
    return BlockCache(table, settings.block_size, settings.max_staleness, shared=shared)


class Caches:
    """What one set of settings builds. Replaced whole, so that a read sees one or the other."""

    def __init__(self, settings: Settings, previous: "Caches | None") -> None:
        self.settings = settings
        keep = previous and all(
            getattr(settings, name) == getattr(previous.settings, name) for name in _BLOCK_SETTINGS
        )
        self.blocks: BlockCache = previous.blocks if previous and keep else _block_cache(settings)
        self.no_blocks = BlockCache(BlockTable(0, False), settings.block_size)
        """For filesystems with `cache=False`."""
        self.stats: StatCache[Any] = StatCache(settings.stat_max_age, settings.stat_max_entries)
        self.listings: StatCache[Any] = StatCache(settings.stat_max_age, _MAX_LISTINGS)


class Runtime:
    def __init__(self) -> None:
        self._caches: Caches | None = None
        self._counters: dict[str, Counters] = {}
        self._displaced: dict[str, str | None] = {}
        """What the environment said before `configure` wrote to it."""
        self._lock = threading.Lock()
        reset_after_fork(self)

    def _after_fork(self) -> None:
        self._lock = threading.Lock()
        self._zero_counters()  # So that the counters of a job's processes add up.

    @property
    def caches(self) -> Caches:
        """Built from the environment at first use."""
        return self._caches or self.configure({})

    def configure(self, chosen: dict[str, object]) -> Caches:
        with self._lock:
            if self._caches and not chosen:
                return self._caches
            variables = {_settings.variable(name): name for name in chosen}
            displaced = {name: os.environ.get(name) for name in variables} | self._displaced
            restored = {name: displaced[name] or "" for name in variables}
            settings = _settings.load(chosen, {**os.environ, **restored})
            previous, self._caches = self._caches, Caches(settings, self._caches)
            self._displaced = displaced
            for variable, name in variables.items():
                value = displaced[variable] if chosen[name] is None else getattr(settings, name)
                if value is None:
                    os.environ.pop(variable, None)
                else:
                    os.environ[variable] = str(value)
            if previous and previous.blocks is not self._caches.blocks:
                previous.blocks.flush()
            return self._caches

    def reset(self) -> None:
        """Forget the caches, the counters and what `configure` has set."""
        with self._lock:
            if self._caches:
                self._caches.blocks.flush()
            for variable, value in self._displaced.items():
                if value is None:
                    os.environ.pop(variable, None)
                else:
                    os.environ[variable] = value
            self._caches, self._displaced = None, {}
            self._zero_counters()

    def counters(self, backend: str) -> Counters:
        return self._counters.setdefault(backend, Counters())

    def stats(self, reset: bool) -> Stats:
        backends = {
            name: Counters(*(getattr(counters, field) for field in COUNTER_NAMES))
            for name, counters in sorted(self._counters.items())
        }
        if reset:
            self._zero_counters()
        totals = {
            name: sum(getattr(counters, name) for counters in backends.values())
            for name in COUNTER_NAMES
        }
        caches = self.caches
        return Stats(
            **totals,
            cached_bytes=caches.blocks.table.size,
            max_bytes=caches.settings.max_bytes,
            backends=backends,
        )

    def _zero_counters(self) -> None:
        for counters in list(self._counters.values()):
            for name in COUNTER_NAMES:
                setattr(counters, name, 0)


runtime = Runtime()


def configure(**settings: object) -> Settings:
    """Change settings for this process and the children it starts, and return all of them.

    The settings are `max_bytes`, `block_size`, `max_staleness`, `stat_max_age`,
    `stat_max_entries`, `eviction`, `shared` and `shared_dir`. None puts one back to what the
    environment or the default says. Changing any but the two `stat_` settings empties this
    process's cache; open files keep working. After an error, nothing has changed.
    """
    return runtime.configure(settings).settings


def stats(*, reset: bool = False) -> Stats:
    """This process's counters. Print the result for a summary. `reset` starts them from zero."""
    return runtime.stats(reset)


def clear_cache(*, shared: bool = False) -> None:
    """Empty this process's caches, and with `shared` the machine's shared folder too."""
    caches = runtime.caches
    if shared:
        _shared_tier(caches).clear()
    caches.blocks.flush()
    caches.stats.clear()
    caches.listings.clear()


def shared_usage() -> tuple[str, int]:
    """The shared folder and the bytes in it, whether or not this process uses it."""
    tier = _shared_tier(runtime.caches)
    return tier.path, tier.size()


def _shared_tier(caches: Caches) -> SharedTier:
    return caches.blocks.shared or open_shared(caches.settings)
