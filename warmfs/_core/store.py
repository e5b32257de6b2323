"""Joins one backend to the process's caches: which version is current, and when to ask again."""

import hashlib
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain, repeat
from typing import Any, TypeVar

from warmfs._core import records
from warmfs._core.appends import delayed_appends
from warmfs._core.endpoint import endpoint_for
from warmfs._core.listings import Listing, bare, compact, distinct
from warmfs._core.parallel_listing import in_parallel, one_by_one
from warmfs._core.records import StatEntry
from warmfs._core.requests.retry import CountingRetry
from warmfs._core.runtime import Caches, runtime
from warmfs._core.tree.paths import join
from warmfs._observing.counting import Wait, waiting
from warmfs._util.reentry import entry_point, is_reentered, outside_entry_point
from warmfs.cache._blocks import BlockCache
from warmfs.cache._expiring import Entry, generations
from warmfs.cache._shared import SharedTier
from warmfs.cache._source import Source
from warmfs.errors import TransientError, UnsupportedError
from warmfs.plugins import Backend, Capability, FileStat, ListRequest, Page, Retry

T = TypeVar("T")

# A listing's later entries are packed as they arrive. That takes time, and saves much memory.
_UNPACKED_ENTRIES = 10_000

Suffices = Callable[[StatEntry], bool]
"""Whether a cached stat tells all that the caller needs."""
Ask = Callable[[StatEntry | None], FileStat]
"""Asks the store for a stat. It is given the shared tier's record, if one was passed over."""


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]


def _spell(value: object) -> str:
    """Equal only for equal options. An object's repr may hide what tells it from another."""
    if isinstance(value, Mapping):
        return repr(sorted((str(name), _spell(item)) for name, item in value.items()))
    if isinstance(value, list | tuple):
        return repr([_spell(item) for item in value])
    if isinstance(value, str | bytes | int | float | os.PathLike | None):
        return repr(value)
    return os.urandom(16).hex()


def _is_complete(entry: StatEntry) -> bool:
    return not entry.stat.partial


def _is_fresh(entry: StatEntry, max_age: float, invalidated: float) -> bool:
    """For an answer that has come from another process, and so has only the wall clock's time."""
    return invalidated < entry.asked and 0 <= time.time() - entry.asked < max_age


def _has_version(entry: StatEntry) -> bool:
    """A read of an empty file may be answered without its version."""
    return not (entry.stat.partial and entry.opened and not entry.stat.size)


class Store:
    """A backend as one filesystem sees it. Paths are normalised, and split from any revision."""

    def __init__(
        self,
        name: str,
        backend: Backend,
        capabilities: Capability,
        options: Mapping[str, Any],
        *,
        cache: bool,
        max_age: float | None,
        listing_max_age: float | None,
        deadline: float,
        has_buckets: bool = False,
    ) -> None:
        """`options` are the backend's, which stand for its identity if it names none.

        `has_buckets` is for a scheme that has them whichever plugin serves it.
        """
        self.name = name
        self.backend = backend
        self.capabilities = capabilities
        self.local = Capability.LOCAL in capabilities
        self.has_buckets = has_buckets or Capability.BUCKETS in capabilities
        self.can_list = Capability.NO_LISTING not in capabilities
        self.has_urls = Capability.URLS in capabilities
        self.cancellable = Capability.CANCELLABLE in capabilities
        self.counters = runtime.counters(name)
        self._cache = cache
        # The kernel already caches a local file's attributes, and knows when they change.
        default = 0 if self.local or not cache or Capability.SNAPSHOT in capabilities else None
        self.max_age = default if max_age is None else max_age
        self.listing_max_age = self.max_age if listing_max_age is None else listing_max_age
        kind = type(backend)
        self.endpoint = _digest(f"{name}\0{kind.__module__}.{kind.__name__}\0{backend.endpoint()}")
        identity = backend.identity()
        self.identity = _digest(_spell(options) if identity is None else identity)
        self.scope = f"{self.endpoint}:{self.identity}"
        """What stats and listings are cached under."""
        self._common = endpoint_for(self.endpoint)
        if self.identity not in list(self._common.identities):
            self._common.identities.append(self.identity)
        if self.local and (self.max_age != 0 or self.listing_max_age != 0):
            runtime.caches_local_stats = True
        # Ranks that save a checkpoint together, wait for each other and load it must not pair their
        # own new file with the others' old ones. So a write outdates the stats of the files beside
        # it too, unless the user has chosen a `cache_timeout`.
        self._watches_siblings = self.max_age is None
        self._timeout = deadline
        self.scheduler = self._common.scheduler
        # What `read/verify.py` has found out about this store's small files.
        self.buckets_without_md5: set[str] = set()
        self.buckets_without_checksums: set[str] = set()
        backend.retry = Retry(deadline, self._on_retry)
        if not self.local:  # It sends no requests, and its calls are short enough to feel the cost.
            backend.retry = CountingRetry(deadline, self._on_retry, counters=self.counters)

    @property
    def blocks(self) -> BlockCache:
        return runtime.caches.blocks if self._cache else runtime.caches.no_blocks

    def require(self, capability: Capability, what: str) -> None:
        if capability not in self.capabilities:
            raise UnsupportedError(f"{what} is unsupported by the {self.name!r} backend")

    @entry_point
    def call(self, operation: Callable[..., T], *arguments: Any) -> T:
        """Run a backend operation, with retries."""
        return self.request(operation, *arguments)

    def request(self, operation: Callable[..., T], *arguments: Any) -> T:
        """As `call`, from inside an entry point."""

        def attempt() -> T:
            self.counters.requests += 1
            return operation(*arguments)

        kind = Wait.LIST if operation == self.backend.list else Wait.OTHER
        return waiting(self.counters, kind, lambda: self.backend.retry.call(attempt))

    def file_key(self, path: str) -> str:
        return f"{self.endpoint}:{path}"

    def block_keys(self, stat: FileStat) -> tuple[str, str]:
        """The block cache's names for a file and for this version of it."""
        file = f"{self.endpoint}:{stat.path}"
        # The identity is part of the key: bytes go only to the credentials that fetched them.
        return file, f"{self.identity}:{stat.size}:{stat.version}\0{file}"

    def has_blocks(self, path: str) -> bool:
        """Whether this process holds bytes of any version that these credentials have fetched."""
        keys = self.blocks.table.keys_of(self.file_key(path))
        return bool(keys) and any(self.identity in key.partition("\0")[0] for key in keys)

    def has_seen_change(self, path: str) -> bool:
        """Whether someone else has replaced this file before, so that an open must ask again."""
        paths = runtime.changed_paths
        return bool(paths.changed) and paths.has(self.file_key(path))

    def stat(self, path: str, revision: str | None = None, complete: bool = False) -> FileStat:
        """The backend's `stat`, no older than the staleness bound."""
        suffices = _is_complete if complete else _has_version
        return self.lookup(
            path, revision, suffices, lambda _: self.request(self.backend.stat, path, revision)
        )

    @entry_point
    def lookup(
        self, path: str, revision: str | None, suffices: Suffices, ask: Ask, opening: bool = False
    ) -> FileStat:
        """Try the stat cache, the cached listings, the shared tier and then `ask`.

        `opening` says that the file is about to be read. One that is cached may then be checked by
        a listing, together with its neighbours.
        """
        if delayed_appends.files or delayed_appends.failures:
            delayed_appends.flush(self.endpoint, path)
            delayed_appends.raise_failure((self.endpoint, path))
        caches = runtime.caches
        max_age = caches.settings.stat_max_age if self.max_age is None else self.max_age
        since = runtime.invalidations.of_file(self.endpoint, path, self._watches_siblings)[0]
        key = (self.scope, path, revision or "")
        if must_ask := opening and not revision and self.has_seen_change(path):
            since = next(generations)
        if cached := caches.stats.get(key, max_age, since):
            if suffices(cached.value):
                self.counters.stat_hits += 1
                stat: FileStat = cached.value.stat
                return stat
        elif not revision and (
            found := caches.listings.find_file(self.scope, path, self.backend.root, max_age, since)
        ):
            listing, stat = found
            entry = StatEntry(stat, listing.value.asked)
            if suffices(entry):
                self.counters.stat_hits += 1
                if opening:
                    self._promote(caches, caches.stats.begin(key, max_age), listing, entry)
                    self._see(stat)
                return stat
        loaded: StatEntry = caches.stats.fetch(
            key, max_age, since, self._timeout, suffices,
            self._load_stat, caches, path, revision, suffices, ask, opening, must_ask,
            counters=self.counters,
        )  # fmt: skip
        return loaded.stat

    def begin_opening(self, path: str) -> Entry[StatEntry] | None:
        """Make others wait for a request that opens `path`. None if one is under way already.

        `end_opening` must follow. Only the threads of this process wait.
        """
        key = (self.scope, path, "")
        return runtime.caches.stats.begin_flight(key, self._or_default(self.max_age))

    def end_opening(self, flight: Entry[StatEntry], stat: FileStat | None, asked: float) -> None:
        """`asked` is the wall clock's time from before the request."""
        stats = runtime.caches.stats
        if stat is not None:
            self.counters.stat_misses += 1
            stats.put(flight, StatEntry(stat, asked, True))
            self._see(stat)
            if shared := self.blocks.shared:
                key = self._record_key(stat.path, None, self.identity)
                self._publish(shared, key, stat.path, StatEntry(stat, asked, True))
        stats.land(flight)

    def may_be_cached(self, path: str) -> bool:
        """Whether this machine holds bytes of any version of a file, as far as it has a record."""
        if self.blocks.table.keys_of(self.file_key(path)):
            return True
        shared = self.blocks.shared
        earlier = self._get_record(shared, path, None) if shared else None
        return earlier is not None and self._is_cached(earlier.stat)

    def recall(self, path: str, revision: str | None) -> StatEntry | None:
        """What this process knows of a path and may still believe. It never waits for I/O."""
        return self._recall(path, revision, self._or_default(self.max_age), self._watches_siblings)

    @entry_point
    def read_at_hand(self, path: str, read: Callable[[FileStat], T | None]) -> T | None:
        """What `read` makes of the version that an open would get, if that needs no request.

        A shortcut past `lookup`, for a `read` that only looks into the cache. None proves nothing.
        """
        caches = runtime.caches
        max_age = caches.settings.stat_max_age if self.max_age is None else self.max_age
        if not max_age or delayed_appends.files or delayed_appends.failures or is_reentered():
            return None
        if self.local or self.has_seen_change(path):
            return None
        since, moment = runtime.invalidations.of_file(self.endpoint, path, self._watches_siblings)
        found: StatEntry | None = None
        if cached := caches.stats.get((self.scope, path, ""), max_age, since):
            found = cached.value
        elif listed := caches.listings.find_file(
            self.scope, path, self.backend.root, max_age, since
        ):
            found = StatEntry(listed[1], listed[0].value.asked)
        elif self.listing_max_age != 0:
            found = caches.versions.recall(self, path, max_age, moment)
        if found is None and (shared := caches.blocks.shared):
            found = self._get_record(shared, path, None)
            if found and not _is_fresh(found, max_age, moment):
                return None
        if found is None or (result := read(found.stat)) is None:
            return None
        self.counters.stat_hits += 1
        self.counters.opens += 1
        self._see(found.stat)
        return result

    def is_known_file(self, path: str) -> bool:
        """Whether `path` is a file of which forgetting leaves nothing stale below it."""
        entry = self._recall(path, None, self._or_default(self.max_age), siblings=False)
        return entry is not None and not entry.stat.is_dir

    def is_known_directory(self, path: str) -> bool:
        """Whether a fresh check has found names below `path`, and no file is known to be there."""
        max_age = self._or_default(self.max_age)
        since = runtime.invalidations.of_directory(self.endpoint, path)[0]
        if runtime.caches.stats.get((self.scope, path), max_age, since) is None:
            return False
        return self._recall(path, None, max_age, siblings=False) is None

    def begin_directory_check(self, path: str) -> Callable[[], None]:
        """Call this before asking the store, and call the result if `path` is only a directory."""
        stats = runtime.caches.stats
        return partial(
            stats.put, stats.begin((self.scope, path), self._or_default(self.max_age)), True
        )

    @entry_point
    def listing(
        self, request: ListRequest, fresh: bool = False, names_only: bool = False
    ) -> list[FileStat]:
        """All pages, sorted. One that is `fresh` or has a prefix always comes from the store.

        With `names_only`, the entries of one that is too long to cache may tell nothing else.
        """
        delayed_appends.flush(self.endpoint, request.path, tree=True)
        listings = runtime.caches.listings
        key = listings.key_for(self.scope, request)
        max_age = 0 if fresh or request.prefix else self._or_default(self.listing_max_age)
        since = runtime.invalidations.of_directory(self.endpoint, request.path)[0]
        loaded: list[FileStat] = []

        def suffices(listing: Listing) -> bool:
            # An empty one may mean absence, which is never cached.
            return bool(listing) and (names_only or not listing.names_only)

        listing = listings.fetch(
            key,
            max_age,
            since,
            self._timeout,
            suffices,
            self._load_listing,
            request,
            loaded,
            names_only,
            counters=self.counters,
        )
        return loaded or listing.stats()

    def pages(self, request: ListRequest) -> Iterator[Page]:
        """The backend's own pages, uncached, and one after another."""
        if request.limit is None:  # A check that a directory exists must not wait for its logs.
            delayed_appends.flush(self.endpoint, request.path, tree=True)
        return one_by_one(partial(self.call, self.backend.list), request)

    def stream(self, request: ListRequest, ordered: bool = False) -> Iterator[list[FileStat]]:
        """The backend's own entries, uncached, as their pages arrive. Many may be on their way.

        With `ordered`, a backend that lists in order keeps it from one page to the next. That takes
        the memory of those that arrive early.
        """
        delayed_appends.flush(self.endpoint, request.path, tree=True)
        return self._stream(lambda page: page, request, compact if ordered else list, ordered)

    def _stream(
        self,
        adjust: Callable[[ListRequest], ListRequest],
        request: ListRequest,
        keep: Callable[[list[FileStat]], list[FileStat]],
        ordered: bool,
    ) -> Iterator[list[FileStat]]:
        if self.backend._lists_in_order(request.path):
            return in_parallel(
                lambda page: self.request(self.backend.list, adjust(page)), request, keep, ordered
            )
        pages = one_by_one(lambda page: self.call(self.backend.list, adjust(page)), request)
        return (keep(list(page.entries)) for page in pages)

    def forget(self, path: str, revision: str | None = None) -> None:
        """Outdate what is known of a path and the directories above it, for every identity."""
        self._invalidate((path,), written=False)
        self._remove_records(path, revision)

    def revalidate(self, path: str) -> None:
        """As `forget`, for this process alone."""
        self._invalidate((path,), written=False)

    def forget_all(self) -> None:
        runtime.invalidations.mark_all()
        runtime.caches.stats.clear()
        runtime.caches.listings.clear()
        runtime.caches.versions.pages.clear()

    @contextmanager
    def changing(self, *paths: str, revision: str | None = None) -> Iterator[None]:
        """Around a change to these paths. Even one that fails may have happened."""
        for path in paths if delayed_appends.files else ():
            delayed_appends.flush(self.endpoint, path, tree=True)
        # After an interrupt in `__exit__`, the code below runs only when the generator is freed.
        # Until then, this keeps what was cached before the change from being used.
        self._invalidate(paths, written=False)
        try:
            try:
                yield
            finally:
                self._note_change(paths, revision)
        except BaseException:
            self._invalidate(paths, written=True)  # An interrupt may have cut that call short.
            raise

    def _note_change(self, paths: Sequence[str], revision: str | None) -> None:
        self._invalidate(paths, written=True)
        for path in paths:
            self._remove_records(path, revision)
            runtime.caches.blocks.remove_file(self.file_key(path))
            runtime.changed_paths.note_own_change(self.file_key(path))

    def _invalidate(self, paths: Sequence[str], written: bool) -> None:
        if self.local and not runtime.caches_local_stats:
            return
        if self.local and written:
            self.forget_all()  # Links and renamed parents give a file any number of names.
            return
        for path in paths:
            runtime.invalidations.mark(self.endpoint, path, self.backend.root, written)

    def _or_default(self, max_age: float | None) -> float:
        return runtime.caches.settings.stat_max_age if max_age is None else max_age

    def _recall(
        self, path: str, revision: str | None, max_age: float, siblings: bool
    ) -> StatEntry | None:
        if delayed_appends.files and (self.endpoint, path) in delayed_appends.files:
            return None
        caches = runtime.caches
        since = runtime.invalidations.of_file(self.endpoint, path, siblings)[0]
        if cached := caches.stats.get((self.scope, path, revision or ""), max_age, since):
            entry: StatEntry = cached.value
            return entry
        if revision:
            return None
        found = caches.listings.find_file(self.scope, path, self.backend.root, max_age, since)
        return StatEntry(found[1], found[0].value.asked) if found else None

    def _load_listing(
        self, flight: Entry[Listing], request: ListRequest, loaded: list[FileStat], names_only: bool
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
                return bare(entries)
            return compact(entries) if len(found) >= _UNPACKED_ENTRIES else entries

        # It holds only the flight, which a re-entered call would find, and not wait for.
        pages = self._stream(adjust, request, keep, ordered=False)
        outside_entry_point(found.extend, chain.from_iterable(pages))
        is_bare, weight, found[:] = wants_names(), len(found), distinct(found)
        listing = Listing(found, asked, is_bare)
        # Even a listing that will not be served again answers stats.
        max_age = self._or_default(self.max_age)
        flight.lifetime = max(max_age, self._or_default(self.listing_max_age))
        flight.weight = weight if is_bare else listing.weight
        if flight.lifetime and flight.weight <= caches.listings.max_weight:
            listing.pack()
        if max_age:  # Older stats are looked at first, and would hide what the listing says.
            keys = zip(repeat(self.scope), listing.paths, repeat(""))
            caches.stats.delete_older(keys, flight.generation)
        loaded += found
        return listing

    def _load_stat(
        self,
        flight: Entry[StatEntry],
        caches: Caches,
        path: str,
        revision: str | None,
        suffices: Suffices,
        ask: Ask,
        opening: bool,
        must_ask: bool,
    ) -> StatEntry:
        """The shared tier's record if it will do, else a listing's word, else the store's."""
        shared, max_age = caches.blocks.shared, flight.lifetime
        usable = (shared or opening) and self._cache and not self.local and not is_reentered()
        shared = shared if usable else None
        earlier: StatEntry | None = None

        def accept(entry: StatEntry | None) -> StatEntry | None:
            stamp = runtime.invalidations.of_file(self.endpoint, path, self._watches_siblings)
            if must_ask or not (entry and _is_fresh(entry, max_age, stamp[1]) and suffices(entry)):
                return None
            self.counters.stat_hits += 1
            flight.began -= time.time() - entry.asked
            flight.generation = stamp[0]  # The last change that it is known to follow.
            return entry

        def recorded() -> StatEntry | None:
            nonlocal earlier
            earlier = self._get_record(shared, path, revision) if shared else None
            return accept(earlier)

        def asked() -> StatEntry:
            self.counters.stat_misses += 1
            now = time.time()
            entry = StatEntry(ask(earlier), now, opening)
            if shared:
                self._publish(shared, self._record_key(path, revision, self.identity), path, entry)
            self.note_current(entry.stat, revision)
            return entry

        entry = recorded() if shared else None
        if not entry and opening and usable and max_age and not (revision or must_ask):
            entry = accept(self._check_by_listing(caches, path, max_age, earlier))
        if not entry and shared and max_age and not must_ask:
            # One process asks the store, and the others then find its record.
            entry = shared.exclusive(
                self.file_key(path), lambda: recorded() or asked(), self.counters
            )
        entry = entry or asked()
        if not revision:
            self._see(entry.stat)
        return entry

    def _check_by_listing(
        self, caches: Caches, path: str, max_age: float, earlier: StatEntry | None
    ) -> StatEntry | None:
        """The cached version of a file, if a listing shows that it is still current."""
        if not (self._is_cached(earlier.stat) if earlier else self.has_blocks(path)):
            return None
        if self.listing_max_age == 0 or not self.backend._lists_in_order(path):
            return None
        since = runtime.invalidations.of_file(self.endpoint, path, self._watches_siblings)[1]
        found = caches.versions.check(self, path, max_age, since)
        if found is None or not self._is_cached(found.stat):
            return None
        if earlier and self.block_keys(earlier.stat) == self.block_keys(found.stat):
            # The record may have a checksum that the listing lacks. Its metadata may be outdated.
            found.stat = replace(found.stat, checksum=found.stat.checksum or earlier.stat.checksum)
        return found

    def _is_cached(self, stat: FileStat) -> bool:
        return self.blocks.has(Source(*self.block_keys(stat), stat.size, self.counters))

    def _see(self, stat: FileStat) -> None:
        if not (self.local or stat.is_dir):
            runtime.changed_paths.see(f"{self.endpoint}:{stat.path}", stat)

    def _get_record(self, shared: SharedTier, path: str, revision: str | None) -> StatEntry | None:
        record = shared.get_record(self._record_key(path, revision, self.identity))
        return records.decode(path, record) if record else None

    def _promote(
        self, caches: Caches, slot: Entry[StatEntry], listing: Entry[Listing], entry: StatEntry
    ) -> None:
        """Copy the stat of a file that is being opened from its listing to the stat cache."""
        slot.began, slot.generation = listing.began, listing.generation
        caches.stats.put(slot, entry)
        # Without a record, other processes would open the file with a download of their own.
        shared, path = caches.blocks.shared, entry.stat.path
        if shared is not None and self._cache and not is_reentered():
            other = self._get_record(shared, path, None)
            if not other or (
                other.asked < entry.asked and other.stat.version != entry.stat.version
            ):
                self._publish(shared, self._record_key(path, None, self.identity), path, entry)

    def _record_key(self, path: str, revision: str | None, identity: str) -> str:
        return f"{self.endpoint}:{identity}:{revision or ''}\0{path}"

    def _publish(self, shared: SharedTier, key: str, path: str, entry: StatEntry) -> None:
        invalidated = runtime.invalidations.of_file(self.endpoint, path, siblings=False)[1]
        if not entry.stat.is_dir and invalidated < entry.asked:
            shared.set_record(key, records.encode(entry))

    @entry_point
    def _remove_records(self, path: str, revision: str | None) -> None:
        """Let other processes see a change early. This one goes by its own invalidations."""
        shared = runtime.caches.blocks.shared
        if shared is not None and not self.local and not is_reentered():
            for identity in {self.identity, *self._common.identities}:
                for each in {None, revision}:
                    shared.set_record(self._record_key(path, each, identity), None)

    def note_current(self, stat: FileStat, revision: str | None) -> None:
        """Free the blocks of versions that have been replaced."""
        blocks, file = self.blocks, self.file_key(stat.path)
        current = f":{stat.size}:{stat.version}\0{file}"  # Whichever identity fetched it.
        for key in blocks.table.keys_of(file) if revision is None else ():
            if not key.endswith(current):
                return blocks.remove_file(file, unless=lambda key: key.endswith(current))

    def _on_retry(self, error: TransientError) -> None:
        self.counters.retries += 1
        if error.throttled:
            self.counters.throttles += 1
            self.scheduler.throttled()

    def waiting(self, operation: Callable[..., T], *arguments: Any, kind: Wait = Wait.OTHER) -> T:
        return waiting(self.counters, kind, operation, *arguments)
