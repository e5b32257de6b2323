"""Finds a stat that this process has not cached, with as few requests as possible."""

import time
from collections.abc import Callable
from dataclasses import replace

from warmfs._core.bound_backend import BoundBackend
from warmfs._core.caches import Caches
from warmfs._core.lookup import records
from warmfs._core.lookup.entry import StatEntry
from warmfs._core.runtime import runtime
from warmfs._util.reentry import is_reentered
from warmfs.cache._expiring import Entry
from warmfs.plugins import FileStat

Suffices = Callable[[StatEntry], bool]
"""Whether a cached stat tells all that the caller needs."""
Ask = Callable[[StatEntry | None], FileStat]
"""Asks the store for a stat. It is given the shared tier's record, if one was passed over."""


def load_stat(
    flight: Entry[StatEntry],
    store: BoundBackend,
    caches: Caches,
    path: str,
    revision: str | None,
    suffices: Suffices,
    ask: Ask,
    opening: bool,
    must_ask: bool,
) -> StatEntry:
    """Try the shared tier's record, then a listing that checks cached files, and then `ask`.

    A listing is tried only when `opening`. With `must_ask`, only the store's own answer will do.
    """
    shared, max_age = caches.blocks.shared, flight.lifetime
    usable = (shared or opening) and store.is_caching and not store.local and not is_reentered()
    shared = shared if usable else None
    earlier: StatEntry | None = None

    def accept(entry: StatEntry | None) -> StatEntry | None:
        stamp = runtime.invalidations.of_file(store.endpoint, path, store.watches_siblings)
        if must_ask or not (entry and entry.is_fresh(max_age, stamp[1]) and suffices(entry)):
            return None
        store.counters.stat_hits += 1
        flight.began -= time.time() - entry.asked
        flight.generation = stamp[0]  # The entry is known to be newer than this invalidation.
        return entry

    def from_record() -> StatEntry | None:
        nonlocal earlier
        earlier = records.get(store, shared, path, revision) if shared else None
        return accept(earlier)

    def from_store() -> StatEntry:
        store.counters.stat_misses += 1
        now = time.time()
        entry = StatEntry(ask(earlier), now, opening)
        if shared:
            records.publish(store, shared, path, revision, entry)
        store.drop_replaced_blocks(entry.stat, revision)
        return entry

    entry = from_record() if shared else None
    if not entry and opening and usable and max_age and not (revision or must_ask):
        entry = accept(_check_by_listing(store, caches, path, max_age, earlier))
    if not entry and shared and max_age and not must_ask:
        # One process asks the store, and the others then find its record.
        entry = shared.exclusive(
            store.file_key(path), lambda: from_record() or from_store(), store.counters
        )
    entry = entry or from_store()
    if not revision:
        store.note_version(entry.stat)
    return entry


def _check_by_listing(
    store: BoundBackend, caches: Caches, path: str, max_age: float, earlier: StatEntry | None
) -> StatEntry | None:
    """The cached version of a file, if a listing shows that it is still current."""
    if not (store.has_blocks_of(earlier.stat) if earlier else store.has_blocks(path)):
        return None
    if store.listing_max_age == 0 or not store.backend._lists_in_order(path):
        return None
    since = runtime.invalidations.of_file(store.endpoint, path, store.watches_siblings)[1]
    found = caches.versions.check(store, path, max_age, since)
    if found is None or not store.has_blocks_of(found.stat):
        return None
    if earlier and store.block_keys(earlier.stat) == store.block_keys(found.stat):
        # The record may have a checksum that the listing lacks. Only that is taken from it, since
        # the rest of its metadata can change while the version stays the same.
        found.stat = replace(found.stat, checksum=found.stat.checksum or earlier.stat.checksum)
    return found
