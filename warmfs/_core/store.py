"""Joins one backend to the process's caches: which version is current, and when to ask again."""

import hashlib
import math
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

from warmfs._core import records
from warmfs._core.endpoint import endpoint_for
from warmfs._core.records import Known
from warmfs._core.runtime import runtime
from warmfs.cache._blocks import BlockCache
from warmfs.cache._stat import Ticket
from warmfs.errors import TransientError, UnsupportedError
from warmfs.plugins import Backend, Capability, FileStat, Retry

T = TypeVar("T")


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


def _is_outdated(record: Known, known: Known) -> bool:
    return record.asked < known.asked and record.stat.version != known.stat.version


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
    ) -> None:
        """`options` are the backend's, which stand for its identity if it names none."""
        self.name = name
        self.backend = backend
        self.capabilities = capabilities
        self.local = Capability.LOCAL in capabilities
        self.counters = runtime.counters(name)
        self._cache = cache
        # The kernel already caches a local file's attributes, and knows when they change.
        default = 0 if self.local or not cache else None
        self.max_age = default if max_age is None else max_age
        self.listing_max_age = self.max_age if listing_max_age is None else listing_max_age
        kind = type(backend)
        self.endpoint = _digest(f"{name}\0{kind.__module__}.{kind.__name__}\0{backend.endpoint()}")
        identity = backend.identity()
        self.identity = _digest(_spell(options) if identity is None else identity)
        self._common = endpoint_for(self.endpoint)
        self._common.identities.add(self.identity)
        self._common.caches_metadata |= self.max_age != 0 or self.listing_max_age != 0
        self.link = self._common.link
        self.last_opened_size = 0
        backend.retry = Retry(deadline, self._on_retry)

    @property
    def blocks(self) -> BlockCache:
        return runtime.caches.blocks if self._cache else runtime.caches.no_blocks

    def require(self, capability: Capability, what: str) -> None:
        if capability not in self.capabilities:
            raise UnsupportedError(f"{what} is unsupported by the {self.name!r} backend")

    def call(self, operation: Callable[..., T], *arguments: Any) -> T:
        """Run a backend operation, with retries."""

        def attempt() -> T:
            self.counters.requests += 1
            return operation(*arguments)

        return self.waiting(lambda: self.backend.retry.call(attempt))

    def file_key(self, path: str) -> str:
        return f"{self.endpoint}:{path}"

    def key(self, path: str, kind: str = "", identity: str = "") -> str:
        """Names something known about a path. `kind` is a revision, or a word after a "/"."""
        return f"{self.endpoint}:{identity or self.identity}:{kind}\0{path}"

    def stat(self, path: str, revision: str | None = None, complete: bool = False) -> FileStat:
        """The backend's `stat`, no older than the staleness bound."""

        def suffices(known: Known) -> bool:
            # A read of an empty file may be answered without its version.
            return not (known.stat.partial and (complete or (known.opened and not known.stat.size)))

        return self.lookup(
            path, revision, suffices, lambda _: self.call(self.backend.stat, path, revision)
        )

    def recall(self, path: str, revision: str | None) -> Known | None:
        """What this process knows of a path and may still believe. It never waits for I/O."""
        key = self.key(path, revision or "")
        known: Known | None = runtime.caches.stats.lookup(key, self.max_age)
        return known if known and self._is_current(known) else None

    def is_known_file(self, path: str) -> bool:
        """Whether `path` is a file of which forgetting leaves nothing stale below it."""
        known: Known | None = runtime.caches.stats.lookup(self.key(path), math.inf)
        return known is not None and not known.stat.is_dir

    def remember(self, stats: list[FileStat], ticket: Ticket) -> None:
        """Feed the stat cache from a listing."""
        cache, asked = runtime.caches.stats, time.time() - (time.monotonic() - ticket.time)
        for stat in stats if self.max_age != 0 else ():
            if not stat.is_dir:
                known = Known(stat, asked, private=True)
                cache._insert(self.key(stat.path), known, ticket, self.max_age)

    def forget(self, path: str, revision: str | None = None) -> None:
        """Drop what is known of a path and the directories above it, for every identity."""
        caches = runtime.caches
        self._common.forgotten.mark(path)
        for identity in list(self._common.identities):
            for kind in {"", revision or ""}:
                if caches.blocks.shared and not self.local:
                    caches.blocks.shared.set_record(self.key(path, kind, identity), None)
                caches.stats.delete(self.key(path, kind, identity))
            above, root = path, self.backend.root
            while True:
                caches.stats.delete(self.key(above, "/directory", identity))
                caches.listings.delete(self.key(above, "/children", identity))
                caches.listings.delete(self.key(above, "/tree", identity))
                if above == root:
                    break
                above = above.rpartition("/")[0] or root

    def forget_all(self) -> None:
        self._common.forgotten.mark_all()
        runtime.caches.stats.clear()
        runtime.caches.listings.clear()

    @contextmanager
    def changing(self, *paths: str, revision: str | None = None) -> Iterator[None]:
        """Around a change to these paths. Even one that fails may have happened."""
        try:
            yield
        finally:
            for path in paths:
                self._common.written_in.mark(path.rpartition("/")[0])
                self.forget(path, revision)
                runtime.caches.blocks.remove_file(self.file_key(path))
            if self.local and self._common.caches_metadata:
                self.forget_all()  # Links and renamed parents give a file any number of names.

    def lookup(
        self,
        path: str,
        revision: str | None,
        suffices: Callable[[Known], bool],
        ask: Callable[[Known | None], FileStat],
        opening: bool = False,
    ) -> FileStat:
        """Try this process's cache, then the shared tier, then `ask`, with what the tier had."""

        def accept(known: Known) -> bool:
            return suffices(known) and self._is_current(known)

        caches, key = runtime.caches, self.key(path, revision or "")
        known = self.recall(path, revision)
        if known and suffices(known):
            self.counters.stat_hits += 1
            if opening and known.private:
                self._announce(key, known)
            return known.stat
        shared = None if self.local else self.blocks.shared
        max_age = caches.settings.stat_max_age if self.max_age is None else self.max_age
        forgotten = self._common.forgotten

        def learn() -> tuple[Known, float]:
            """The answer and its age."""
            with shared.exclusive(self.file_key(path)) if shared and max_age else nullcontext():
                record = shared.get_record(key) if shared else None
                earlier = records.decode(path, record) if record else None
                now = time.time()
                if (
                    earlier
                    and 0 <= now - earlier.asked < max_age
                    and forgotten.is_before(path, earlier.asked)
                    and accept(earlier)
                ):
                    self.counters.stat_hits += 1
                    return earlier, now - earlier.asked
                self.counters.stat_misses += 1
                known = Known(ask(earlier), now, opening)
                if shared and not known.stat.is_dir and forgotten.is_before(path, now):
                    shared.set_record(key, records.encode(known))
            self.note_current(known.stat, revision)
            return known, 0.0

        learned: Known = caches.stats._lookup_or_fetch(key, learn, max_age, accept)
        return learned.stat

    def _announce(self, key: str, known: Known) -> None:
        """Without a record, other processes would open the file with a download of their own."""
        known.private = False
        shared, path = self.blocks.shared, known.stat.path
        if shared and self._common.forgotten.is_before(path, known.asked):
            record = shared.get_record(key)
            if not record or _is_outdated(records.decode(path, record), known):
                shared.set_record(key, records.encode(known))

    def _is_current(self, known: Known) -> bool:
        """False once this process has written beside the file.

        Ranks that save a checkpoint together, wait for each other and load it would otherwise each
        pair their own new file with the others' old ones. An explicit `cache_timeout` stands.
        """
        directory = known.stat.path.rpartition("/")[0]
        return self.max_age is not None or self._common.written_in.is_before(directory, known.asked)

    def note_current(self, stat: FileStat, revision: str | None) -> None:
        """Free the blocks of versions that have been replaced."""
        blocks, file = self.blocks, self.file_key(stat.path)
        if revision is None and blocks.table.keys_of(file):
            current = f":{stat.size}:{stat.version}\0{file}"  # Whichever identity fetched it.
            blocks.remove_file(file, unless=lambda key: key.endswith(current))

    def _on_retry(self, error: TransientError) -> None:
        self.counters.retries += 1
        if error.throttled:
            self.link.pacer.throttled(time.monotonic())
            self.link.adjust()

    def waiting(self, operation: Callable[..., T], *arguments: Any) -> T:
        began = time.perf_counter()
        try:
            return operation(*arguments)
        finally:
            self.counters.waits += 1
            self.counters.wait_seconds += time.perf_counter() - began
