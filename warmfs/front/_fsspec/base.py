"""What all of fsspec's methods build on: the storage options, paths, and the engine's objects."""

import threading
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from fsspec import AbstractFileSystem
from fsspec.utils import stringify_path

from warmfs._core.storage import Storage
from warmfs._core.store import Store
from warmfs._core.tree.paths import Location
from warmfs._settings import parse, parse_seconds, parse_switch
from warmfs._util.fork import reset_after_fork
from warmfs.front._fsspec.keywords import CONDITIONS, REVISION_OPTIONS
from warmfs.front._fsspec.transaction import Started, Transaction
from warmfs.plugins import Backend, Capability, Retry
from warmfs.plugins._registry import registry

# gcsfs and s3fs take these to tune buffers and event loops that warmfs does not have.
_IGNORED_OPTIONS = frozenset(
    {
        "batch_size", "block_size", "cache_type", "default_block_size", "default_cache_type",
        "default_fill_cache", "loop", "max_paths",
    }
)  # fmt: skip

_SECRET_WORDS = ("token", "secret", "key", "password", "credential")


class _PerThread(threading.local):
    transaction: Any = None


def _optional_seconds(name: str, value: object) -> float | None:
    return None if value is None else float(parse(name, parse_seconds, value))


class BaseFileSystem(AbstractFileSystem):
    _scheme: ClassVar[str]
    """The plugin's scheme that this class serves."""
    transaction_type = Transaction

    def __init__(
        self,
        *,
        cache: bool = True,
        cache_timeout: float | None = None,
        listings_expiry_time: float | None = None,
        use_listings_cache: bool = True,
        version_aware: bool = False,
        timeout: float | None = None,
        asynchronous: bool = False,
        **options: Any,
    ) -> None:
        """All other options go to the backend.

        `cache=False` bypasses the caches. `cache_timeout` is this filesystem's `stat_max_age`;
        `math.inf` declares its files immutable. `timeout` is how many seconds an operation may go
        on failing or stay silent.
        """
        self.version_aware = bool(parse("version_aware", parse_switch, version_aware))
        if isinstance(cache_timeout, int | float) and cache_timeout < 0:
            cache_timeout = 0  # As gcsfs spells "do not cache".
        listing_age = _optional_seconds("listings_expiry_time", listings_expiry_time)
        if not parse("use_listings_cache", parse_switch, use_listings_cache):
            listing_age = 0
        deadline = _optional_seconds("timeout", timeout)
        if deadline == 0:
            raise ValueError("timeout=0: expected a time above zero")
        for name in (*CONDITIONS, *REVISION_OPTIONS):
            if options.get(name) is not None:
                raise ValueError(f"{name} is not a storage option: give it to fs.open")
        options = {name: value for name, value in options.items() if name not in _IGNORED_OPTIONS}
        name, backend, capabilities = self._connect(options)
        self._store = Store(
            name,
            backend,
            capabilities,
            options,
            cache=parse("cache", parse_switch, cache),
            max_age=_optional_seconds("cache_timeout", cache_timeout),
            listing_max_age=listing_age,
            deadline=deadline or Retry().deadline,
        )
        self._storage = Storage(self._scheme, self._store, self._normalizer(), self.version_aware)
        self._names = self._storage.visible
        self._after_fork()
        reset_after_fork(self)
        super().__init__()
        self.asynchronous = asynchronous

    def _connect(self, options: Mapping[str, Any]) -> tuple[str, Backend, Capability]:
        """The backend, its capabilities, and the name that all its schemes share."""
        registration = registry.lookup(self._scheme)
        schemes = registration.plugin.schemes
        name = next(scheme for scheme in schemes if schemes[scheme] is registration.backend)
        return name, registration.backend(**options), registration.capabilities

    def _normalizer(self) -> Callable[[str], str]:
        """What the engine parses paths with. It must not keep this filesystem alive."""
        return self._strip_protocol

    # fsspec keeps a transaction in `_intrans` and `_transaction`. Here they are per thread, so
    # that a transaction does not capture the writes of other threads, or of a forked child.

    def _after_fork(self) -> None:
        self._thread = _PerThread()

    def start_transaction(self) -> Started:
        return Started(self.transaction)

    def end_transaction(self) -> None:
        self.transaction.__exit__(None)

    @property
    def _intrans(self) -> bool:
        return self._storage.is_deferring

    @_intrans.setter
    def _intrans(self, value: bool) -> None:
        self._storage.defer_writes(self.transaction.files if value else None)

    @property
    def _transaction(self) -> Any:
        return self._thread.transaction

    @_transaction.setter
    def _transaction(self, value: Any) -> None:
        self._thread.transaction = value

    @classmethod
    def _strip_protocol(cls, path: Any) -> Any:
        if isinstance(path, list):
            return [cls._strip_protocol(each) for each in path]
        text = path if type(path) is str else stringify_path(path)
        if not isinstance(text, str):
            raise TypeError(f"a path must be text, not {type(path).__name__}")
        scheme, found, rest = text.partition("://")
        if found and (scheme in cls.protocol or scheme == cls._scheme):
            text = rest
        elif found and scheme.isalnum():
            raise ValueError(f"{text!r} is not a path of the {cls._scheme!r} filesystem")
        return registry.lookup(cls._scheme).backend.normalize(text)

    @property
    def fsid(self) -> str:
        return self._store.endpoint

    def to_dict(self, *, include_password: bool = True) -> dict[str, Any]:
        """Without `include_password`, every option that may hold a secret is left out."""
        if include_password:
            return dict(super().to_dict())
        twin = object.__new__(type(self))
        twin.storage_args, twin.storage_options = (), _without_secrets(self.storage_options)
        return twin.to_dict()

    def _location(self, path: Any, keywords: Mapping[str, Any] = {}) -> Location:
        """Parse a path, together with any keyword that asks for a revision."""
        revision = keywords.get("generation") or keywords.get("version_id")
        text = path if type(path) is str else stringify_path(path)
        return self._storage.locate(text, None if revision is None else str(revision))

    def _locate(self, path: Any, keywords: Mapping[str, Any] = {}) -> tuple[str, str | None]:
        """The path and the revision of `_location`."""
        return self._location(path, keywords)[:2]


def _without_secrets(options: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: _without_secrets(value) if isinstance(value, Mapping) else value
        for name, value in options.items()
        if value == "anon" or not any(word in name.lower() for word in _SECRET_WORDS)
    }
