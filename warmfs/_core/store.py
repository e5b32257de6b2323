"""Which version of a file is current, and when the store has to be asked again."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

from warmfs._core.appends import delayed_appends
from warmfs._core.bound_backend import BoundBackend
from warmfs._core.caches import Caches
from warmfs._core.listing.cache import Listing
from warmfs._core.lookup import records
from warmfs._core.lookup.entry import StatEntry
from warmfs._core.lookup.loader import Ask, Suffices, load_stat
from warmfs._core.runtime import runtime
from warmfs._util.reentry import entry_point, is_reentered
from warmfs.cache._expiring import Entry, generations
from warmfs.plugins import FileStat

T = TypeVar("T")

_Key = tuple[str, str, str]
"""Of a file in the stat cache: a scope, a path, and a revision or ""."""


def _is_complete(entry: StatEntry) -> bool:
    return not entry.stat.partial


def _has_version(entry: StatEntry) -> bool:
    """The reply to a read of an empty file may not have named its version."""
    return not (entry.stat.partial and entry.opened and not entry.stat.size)


class Store(BoundBackend):
    """A backend as one filesystem sees it. Paths are normalised, and split from any revision."""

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

        `opening` says that the file is about to be read. If its bytes are cached, it may then be
        checked by a listing, together with its neighbours.
        """
        if delayed_appends.files or delayed_appends.failures:
            delayed_appends.flush(self.endpoint, path)
            delayed_appends.raise_failure((self.endpoint, path))
        caches = runtime.caches
        max_age = caches.settings.stat_max_age if self.max_age is None else self.max_age
        since = runtime.invalidations.of_file(self.endpoint, path, self.watches_siblings)[0]
        key = (self.scope, path, revision or "")
        must_ask = False
        if opening and not revision and runtime.changed_paths.changed:
            must_ask = self.has_seen_change(path)
        if must_ask:
            since = next(generations)
        entry, listing = self._find_cached(caches, key, max_age, since)
        if entry and suffices(entry):
            self.counters.stat_hits += 1
            if listing and opening:
                self._promote(caches, caches.stats.begin(key, max_age), listing, entry)
                self.note_version(entry.stat)
            return entry.stat
        loaded: StatEntry = caches.stats.fetch(
            key, max_age, since, self.timeout, suffices,
            load_stat, self, caches, path, revision, suffices, ask, opening, must_ask,
            counters=self.counters,
        )  # fmt: skip
        return loaded.stat

    # Answers from the caches alone. None of these waits for the store.

    @entry_point
    def read_if_current(self, path: str, read: Callable[[FileStat], T | None]) -> T | None:
        """Call `read` with the version that an open would get, if that is known without a request.

        This is a shortcut past `lookup`, for a `read` that only looks into the block cache. After
        a result of None, the caller opens the file in the ordinary way.
        """
        caches = runtime.caches
        max_age = caches.settings.stat_max_age if self.max_age is None else self.max_age
        if not max_age or delayed_appends.files or delayed_appends.failures or is_reentered():
            return None
        if self.local or (runtime.changed_paths.changed and self.has_seen_change(path)):
            return None
        since, moment = runtime.invalidations.of_file(self.endpoint, path, self.watches_siblings)
        found = self._find_cached(caches, (self.scope, path, ""), max_age, since)[0]
        if found is None and self.listing_max_age != 0:
            found = caches.versions.recall(self, path, max_age, moment)
        if found is None and (shared := caches.blocks.shared):
            found = records.get(self, shared, path, None)
            if found and not found.is_fresh(max_age, moment):
                return None
        if found is None or (result := read(found.stat)) is None:
            return None
        self.counters.stat_hits += 1
        self.counters.opens += 1
        self.note_version(found.stat)
        return result

    def recall(self, path: str, revision: str | None) -> StatEntry | None:
        """This process's cached entry for a path, if it is within the staleness bound."""
        return self._recall(path, revision, self.watches_siblings)

    def is_known_file(self, path: str) -> bool:
        """Whether `path` is known to be a file, so that `forget` misses nothing below it."""
        entry = self._recall(path, None, siblings=False)
        return entry is not None and not entry.stat.is_dir

    def is_known_directory(self, path: str) -> bool:
        """Whether a fresh check has found names below `path`, and no file is known to be there."""
        caches = runtime.caches
        since = runtime.invalidations.of_directory(self.endpoint, path)[0]
        if caches.stats.get((self.scope, path), caches.max_age(self.max_age), since) is None:
            return False
        return self._recall(path, None, siblings=False) is None

    def may_be_cached(self, path: str) -> bool:
        """Whether this process, or by its record the shared tier, holds bytes of any version."""
        if self.blocks.table.keys_of(self.file_key(path)):
            return True
        shared = self.blocks.shared
        earlier = records.get(self, shared, path, None) if shared else None
        return earlier is not None and self.has_blocks_of(earlier.stat)

    def _recall(self, path: str, revision: str | None, siblings: bool) -> StatEntry | None:
        if delayed_appends.files and (self.endpoint, path) in delayed_appends.files:
            return None
        caches, key = runtime.caches, (self.scope, path, revision or "")
        since = runtime.invalidations.of_file(self.endpoint, path, siblings)[0]
        return self._find_cached(caches, key, caches.max_age(self.max_age), since)[0]

    def _find_cached(
        self, caches: Caches, key: _Key, max_age: float, since: int
    ) -> tuple[StatEntry | None, Entry[Listing] | None]:
        """The stat cache's entry, or else one from a cached listing, together with that listing."""
        if cached := caches.stats.get(key, max_age, since):
            return cached.value, None
        scope, path, revision = key
        if not revision and (
            found := caches.listings.find_file(scope, path, self.backend.root, max_age, since)
        ):
            listing, stat = found
            return StatEntry(stat, listing.value.asked), listing
        return None, None

    # Caching answers that did not come through `lookup`.

    def begin_opening(self, path: str) -> Entry[StatEntry] | None:
        """Make this process's other threads wait for a request that opens `path`.

        Returns None if such a request is under way already. Otherwise `end_opening` must follow.
        """
        caches = runtime.caches
        return caches.stats.begin_flight((self.scope, path, ""), caches.max_age(self.max_age))

    def end_opening(self, flight: Entry[StatEntry], stat: FileStat | None, asked: float) -> None:
        """Cache the answer, if any. `asked` is the wall clock's time from before the request."""
        stats = runtime.caches.stats
        if stat is not None:
            self.counters.stat_misses += 1
            entry = StatEntry(stat, asked, opened=True)
            stats.put(flight, entry)
            self.note_version(stat)
            if shared := self.blocks.shared:
                records.publish(self, shared, stat.path, None, entry)
        stats.land(flight)

    def begin_directory_check(self, path: str) -> Callable[[], None]:
        """Call this before asking the store, and call the result if `path` is only a directory."""
        caches = runtime.caches
        slot = caches.stats.begin((self.scope, path), caches.max_age(self.max_age))
        return partial(caches.stats.put, slot, True)

    def _promote(
        self, caches: Caches, slot: Entry[StatEntry], listing: Entry[Listing], entry: StatEntry
    ) -> None:
        """Copy the stat of a file that is being opened from its listing to the stat cache."""
        slot.began, slot.generation = listing.began, listing.generation
        caches.stats.put(slot, entry)
        # Without a record, other processes would open the file with a download of their own.
        shared, path = caches.blocks.shared, entry.stat.path
        if shared is not None and self.is_caching and not is_reentered():
            other = records.get(self, shared, path, None)
            if not other or (
                other.asked < entry.asked and other.stat.version != entry.stat.version
            ):
                records.publish(self, shared, path, None, entry)

    # Invalidation.

    def forget(self, path: str, revision: str | None = None) -> None:
        """Outdate what is known of a path and the directories above it, for every identity."""
        self._invalidate((path,), written=False)
        records.remove(self, path, revision)

    def revalidate(self, path: str) -> None:
        """As `forget`, for this process alone."""
        self._invalidate((path,), written=False)

    def forget_all(self) -> None:
        """Outdate all of this process's stats and listings, of every store."""
        runtime.invalidations.mark_all()
        runtime.caches.stats.clear()
        runtime.caches.listings.clear()
        runtime.caches.versions.pages.clear()

    @contextmanager
    def changing(self, *paths: str, revision: str | None = None) -> Iterator[None]:
        """Wrap a change to these paths. They are outdated even if it fails: it may have landed."""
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
            records.remove(self, path, revision)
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
