"""A backend with one set of options: how its requests are made, and its keys in the caches."""

import hashlib
import os
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, TypeVar

from warmfs._core.appends import delayed_appends
from warmfs._core.endpoint import endpoint_for
from warmfs._core.listing.parallel import one_by_one
from warmfs._core.requests.retry import CountingRetry
from warmfs._core.runtime import runtime
from warmfs._observing.counting import Wait, waiting
from warmfs._util.reentry import entry_point
from warmfs.cache._blocks import BlockCache
from warmfs.cache._source import Source
from warmfs.errors import TransientError, UnsupportedError
from warmfs.plugins import Backend, Capability, FileStat, ListRequest, Page, Retry

T = TypeVar("T")


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]


def _fingerprint(value: object) -> str:
    """Text that is equal only for equal options.

    Any object other than plain data gets random text, since its repr may hide a credential.
    """
    if isinstance(value, Mapping):
        return repr(sorted((str(name), _fingerprint(item)) for name, item in value.items()))
    if isinstance(value, list | tuple):
        return repr([_fingerprint(item) for item in value])
    if isinstance(value, str | bytes | int | float | os.PathLike | None):
        return repr(value)
    return os.urandom(16).hex()


class BoundBackend:
    """The base of `Store`, and all that the loaders of stats and listings need of it."""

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
        """`options` are the backend's. They serve as its identity if it does not give one.

        `max_age` and `listing_max_age` bound the staleness of stats and of listings, in seconds.
        `has_buckets` is for a scheme that has buckets whichever plugin serves it.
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
        self.is_caching = cache
        # The kernel already caches a local file's attributes, and knows when they change.
        default = 0 if self.local or not cache or Capability.SNAPSHOT in capabilities else None
        self.max_age = default if max_age is None else max_age
        """None follows the setting `stat_max_age`, here and in `listing_max_age`."""
        self.listing_max_age = self.max_age if listing_max_age is None else listing_max_age
        kind = type(backend)
        self.endpoint = _digest(f"{name}\0{kind.__module__}.{kind.__name__}\0{backend.endpoint()}")
        identity = backend.identity()
        self.identity = _digest(_fingerprint(options) if identity is None else identity)
        self.scope = f"{self.endpoint}:{self.identity}"
        """What stats and listings are cached under."""
        self._common = endpoint_for(self.endpoint)  # This reference keeps it alive.
        self.recent_identities = self._common.identities
        if self.identity not in list(self.recent_identities):
            self.recent_identities.append(self.identity)
        if self.local and (self.max_age != 0 or self.listing_max_age != 0):
            runtime.caches_local_stats = True
        # Ranks that save a checkpoint together, wait for each other and load it must not pair their
        # own new file with the others' old ones. So a write outdates the stats of the files beside
        # it too, unless the user has chosen a `cache_timeout`.
        self.watches_siblings = self.max_age is None
        self.timeout = deadline
        self.scheduler = self._common.scheduler
        # What `read/verify.py` has found out about this store's small files.
        self.buckets_without_md5: set[str] = set()
        self.buckets_without_checksums: set[str] = set()
        backend.retry = Retry(deadline, self._on_retry)
        if not self.local:  # A local disk has no requests to count, and counting would slow it.
            backend.retry = CountingRetry(deadline, self._on_retry, counters=self.counters)

    # Requests.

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

    def waiting(self, operation: Callable[..., T], *arguments: Any, kind: Wait = Wait.OTHER) -> T:
        """Run `operation`, and count its time as a wait for this store."""
        return waiting(self.counters, kind, operation, *arguments)

    def pages(self, request: ListRequest) -> Iterator[Page]:
        """The backend's own pages of a listing, uncached, and one after another."""
        # A listing with a limit only checks that a directory exists, so it waits for no appends.
        if request.limit is None:
            delayed_appends.flush(self.endpoint, request.path, tree=True)
        return one_by_one(partial(self.call, self.backend.list), request)

    def _on_retry(self, error: TransientError) -> None:
        self.counters.retries += 1
        if error.throttled:
            self.counters.throttles += 1
            self.scheduler.throttled()

    # Files and their versions in the process's caches.

    @property
    def blocks(self) -> BlockCache:
        return runtime.caches.blocks if self.is_caching else runtime.caches.no_blocks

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

    def has_blocks_of(self, stat: FileStat) -> bool:
        """Whether this process or the shared tier holds bytes of this very version."""
        return self.blocks.has(Source(*self.block_keys(stat), stat.size, self.counters))

    def drop_replaced_blocks(self, stat: FileStat, revision: str | None) -> None:
        """Free the blocks of a file's other versions, unless `stat` is of a kept `revision`."""
        blocks, file = self.blocks, f"{self.endpoint}:{stat.path}"
        current = f":{stat.size}:{stat.version}\0{file}"  # Whichever identity fetched it.
        for key in blocks.table.keys_of(file) if revision is None else ():
            if not key.endswith(current):
                return blocks.remove_file(file, unless=lambda key: key.endswith(current))

    def note_version(self, stat: FileStat) -> None:
        """Remember which version of a file was seen, for `has_seen_change`."""
        if not (self.local or stat.is_dir):
            runtime.changed_paths.see(f"{self.endpoint}:{stat.path}", stat)

    def has_seen_change(self, path: str) -> bool:
        """Whether someone else has replaced this file before, so that an open must ask again."""
        paths = runtime.changed_paths
        return bool(paths.changed) and paths.has(self.file_key(path))
