"""Lists a directory of a store, either whole and through the cache, or as its pages arrive."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain, repeat

from warmfs._core.appends import delayed_appends
from warmfs._core.bound_backend import BoundBackend
from warmfs._core.listing.cache import Listing, distinct, without_metadata
from warmfs._core.listing.packing import packed_if_possible
from warmfs._core.listing.parallel import in_parallel, one_by_one
from warmfs._core.runtime import runtime
from warmfs._core.tree.paths import join
from warmfs._util.reentry import entry_point, outside_entry_point
from warmfs.cache._expiring import Entry
from warmfs.plugins import FileStat, ListRequest

# After this many entries, a listing packs the rest as they arrive. That takes time, and saves much
# memory.
_UNPACKED_ENTRIES = 10_000


@entry_point
def list_all(
    store: BoundBackend, request: ListRequest, fresh: bool = False, names_only: bool = False
) -> list[FileStat]:
    """All entries, sorted. A listing that is `fresh` or has a prefix always comes from the store.

    With `names_only`, a listing that is too long to cache may give only `path` and `is_dir`.
    """
    delayed_appends.flush(store.endpoint, request.path, tree=True)
    caches = runtime.caches
    key = caches.listings.key_for(store.scope, request)
    max_age = 0 if fresh or request.prefix else caches.max_age(store.listing_max_age)
    since = runtime.invalidations.of_directory(store.endpoint, request.path)[0]
    loaded: list[FileStat] = []

    def suffices(listing: Listing) -> bool:
        # An empty listing may mean that the directory is missing, and absence is never cached.
        return bool(listing) and (names_only or not listing.names_only)

    listing = caches.listings.fetch(
        key, max_age, since, store.timeout, suffices,
        _load, store, request, loaded, names_only,
        counters=store.counters,
    )  # fmt: skip
    return loaded or listing.stats()


def stream_pages(
    store: BoundBackend, request: ListRequest, ordered: bool = False
) -> Iterator[list[FileStat]]:
    """The backend's own entries, uncached, a page at a time. Several pages may be fetched at once.

    With `ordered`, the pages of a backend that lists in order are yielded in that order. Those that
    arrive early then wait in memory.
    """
    delayed_appends.flush(store.endpoint, request.path, tree=True)
    keep = packed_if_possible if ordered else list
    return _pages(store, request, lambda page: page, keep, ordered)


def _pages(
    store: BoundBackend,
    request: ListRequest,
    adjust: Callable[[ListRequest], ListRequest],
    keep: Callable[[list[FileStat]], list[FileStat]],
    ordered: bool,
) -> Iterator[list[FileStat]]:
    """Yield `keep(entries)` for each page. `adjust` may change a page's request before it goes."""
    if store.backend._lists_in_order(request.path):
        return in_parallel(
            lambda page: store.request(store.backend.list, adjust(page)), request, keep, ordered
        )
    pages = one_by_one(lambda page: store.call(store.backend.list, adjust(page)), request)
    return (keep(list(page.entries)) for page in pages)


def _load(
    flight: Entry[Listing],
    store: BoundBackend,
    request: ListRequest,
    loaded: list[FileStat],
    names_only: bool,
) -> Listing:
    """Ask the store. The caller gets the stats in `loaded`, and so need not unpack them."""
    caches, asked, start = runtime.caches, time.time(), join(request.path, request.prefix)
    found: list[FileStat] = []

    def wants_names() -> bool:
        return names_only and len(found) > caches.listings.max_weight

    def adjust(page: ListRequest) -> ListRequest:
        return replace(page, _needs="names") if wants_names() else page

    def keep(entries: list[FileStat]) -> list[FileStat]:
        flight.progress += 1
        if request.prefix:
            entries = [stat for stat in entries if stat.path.startswith(start)]
        if wants_names():
            return without_metadata(entries)
        return packed_if_possible(entries) if len(found) >= _UNPACKED_ENTRIES else entries

    # The pages have entry points of their own. Leaving this one is safe, since the only shared
    # thing that this thread holds is the flight, and a thread never waits for its own flight.
    pages = _pages(store, request, adjust, keep, ordered=False)
    outside_entry_point(found.extend, chain.from_iterable(pages))
    has_names_only, weight, found[:] = wants_names(), len(found), distinct(found)
    listing = Listing(found, asked, has_names_only)
    # A listing also answers stats, so it is kept for as long as either kind of answer is used.
    stat_max_age = runtime.caches.max_age(store.max_age)
    flight.lifetime = max(stat_max_age, runtime.caches.max_age(store.listing_max_age))
    flight.weight = weight if has_names_only else listing.weight
    if flight.lifetime and flight.weight <= caches.listings.max_weight:
        listing.pack()
    if stat_max_age:  # A lookup tries the stat cache first, where older stats would hide these.
        keys = zip(repeat(store.scope), listing.paths, repeat(""))
        caches.stats.delete_older(keys, flight.generation)
    loaded += found
    return listing
