"""What all of fsspec's methods build on: the storage options, paths, and the engine's objects."""

import threading
from collections.abc import Callable, Mapping
from inspect import getattr_static
from typing import Any, ClassVar, NamedTuple

from fsspec import AbstractFileSystem
from fsspec.utils import stringify_path

from warmfs._core.storage import Storage
from warmfs._core.store import Store
from warmfs._core.tree.namespace import Namespace
from warmfs._core.tree.paths import Location
from warmfs._core.tree.visible import VisibleNamespace
from warmfs._settings import parse, parse_seconds, parse_switch
from warmfs._util.fork import reset_after_fork
from warmfs._util.urls import SecretPath, public_url
from warmfs.front._fsspec.attributes import Computed
from warmfs.front._fsspec.dircache import ListingControls
from warmfs.front._fsspec.instances import BoundedCaching
from warmfs.front._fsspec.keywords import CONDITIONS, REVISION_OPTIONS, name_arguments
from warmfs.front._fsspec.transaction import Started, Transaction
from warmfs.plugins import Backend, Capability, Retry
from warmfs.plugins._registry import registry

# gcsfs and s3fs take these to tune buffers and event loops that warmfs does not have.
_NOT_FOR_BACKENDS = frozenset(
    {
        "asynchronous", "batch_size", "block_size", "cache_type", "default_block_size",
        "default_cache_type", "default_fill_cache", "loop", "max_paths",
    }
)  # fmt: skip

_SECRET_WORDS = ("token", "secret", "key", "password", "credential", "connection_string", "headers")


class _PerThread(threading.local):
    transaction: Any = None


def _optional_seconds(name: str, value: object) -> float | None:
    return None if value is None else float(parse(name, parse_seconds, value))


class _Applied(NamedTuple):
    """The engine's objects, and the options that they were built from."""

    options: dict[str, Any]
    backend_options: dict[str, Any]
    storage: Storage


class BaseFileSystem(AbstractFileSystem, metaclass=BoundedCaching):
    """As in gcsfs and s3fs, options are attributes, which a program may change at any time.

    `_storage`, `_store` and `_names` are plain instance attributes, so that a read pays nothing for
    this. Whatever may change an option removes them, and their next use builds them again if need
    be. Every write checks too, since a program can keep a dict of options and change it later.
    """

    _scheme: ClassVar[str]
    """The plugin's scheme that this class serves."""
    _has_buckets: ClassVar[bool] = False
    """As the backend's trait, for schemes that have buckets whichever plugin serves them."""
    _positional_options: ClassVar[tuple[str, ...]] = ()
    """The names of the constructor's positional arguments."""
    transaction_type = Transaction

    _storage: Computed[Storage] = Computed(lambda self: self._apply_options())
    _store: Computed[Store] = Computed(lambda self: self._apply_options().store)
    _names: Computed[VisibleNamespace] = Computed(lambda self: self._apply_options().visible)

    def __init__(self, *args: Any, **options: Any) -> None:
        """Storage options that are particular to one store go to its backend."""
        given = name_arguments(type(self).__name__, self._positional_options, args, options)
        self._options = _copy(given)
        # `_get_kwargs_from_urls` sets this for a URL that seems to name a version. Only the store
        # can tell whether it does, or whether a file has that very name.
        self._version_in_url = given.get("version_in_url") and "version_aware" not in given
        self._applied = _Applied(_snapshot(given), *self._build(None, **_copy(given)))
        self._apply_options()
        self._after_fork()
        reset_after_fork(self)
        super().__init__()
        self.asynchronous = given.get("asynchronous", False)

    def _build(
        self,
        previous: _Applied | None,
        /,
        *,
        cache: bool = True,
        cache_timeout: float | None = None,
        listings_expiry_time: float | None = None,
        use_listings_cache: bool = True,
        version_aware: bool = False,
        version_in_url: bool = False,
        timeout: float | None = None,
        **options: Any,
    ) -> tuple[dict[str, Any], Storage]:
        """The backend's options, and the engine. The backend of `previous` is kept if it suits."""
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
        options = {name: value for name, value in options.items() if name not in _NOT_FOR_BACKENDS}
        if previous and previous.backend_options == _snapshot(options):
            old = previous.storage.store
            name, backend, capabilities = old.name, old.backend, old.capabilities
        else:
            name, backend, capabilities = self._make_backend(options)
        store = Store(
            name,
            backend,
            capabilities,
            options,
            cache=parse("cache", parse_switch, cache),
            max_age=_optional_seconds("cache_timeout", cache_timeout),
            listing_max_age=listing_age,
            deadline=deadline or Retry().deadline,
            has_buckets=self._has_buckets,
        )
        aware = bool(parse("version_aware", parse_switch, version_aware))
        normalize = self._normalizer(backend, options)
        return _snapshot(options), Storage(self._scheme, store, normalize, aware)

    def _apply_options(self, reconnect: bool = False) -> Storage:
        """The engine for the options as they are now. Raises while one of them is invalid.

        `reconnect` builds a new backend in any case. Open files keep the one that they have.
        """
        while True:
            applied = self._applied
            if reconnect or applied.options != _snapshot(self._options):
                options, old = _copy(self._options), applied.storage
                built = self._build(None if reconnect else applied, **_copy(options))
                applied = _Applied(_snapshot(options), *built)
                applied.storage._thread = old._thread  # Transactions under way go on.
                self._applied = applied
                self._publish_options()
            storage, reconnect = applied.storage, False
            self.__dict__.update(_storage=storage, _store=storage.store, _names=storage.visible)
            # Unless another thread has changed one.
            if applied.options == _snapshot(self._options):
                return storage

    def _change_options(self, changes: Mapping[str, Any]) -> None:
        """Checks nothing yet, since the next assignment may complete this one."""
        self._options.update(changes)
        self._publish_options()
        self._recheck_options()

    def _recheck_options(self) -> None:
        """Make the next call compare the options with those that the engine was built from."""
        for name in ("_storage", "_store", "_names"):
            self.__dict__.pop(name, None)

    def _publish_options(self) -> None:
        """Make pickles and copies of this filesystem carry the options that it has now."""
        self.storage_options: dict[str, Any] = self.storage_options | _copy(self._options)
        if self._positional_options:
            self.storage_args: tuple[Any, ...] = ()

    def __reduce__(self) -> Any:
        self._apply_options()
        return super().__reduce__()

    @property
    def version_aware(self) -> bool:
        """Whether a path may name a kept version of a file. It can be set."""
        return bool(parse("version_aware", parse_switch, self._options.get("version_aware", False)))

    @version_aware.setter
    def version_aware(self, value: bool) -> None:
        self._change_options({"version_aware": value})

    @property
    def dircache(self) -> ListingControls:
        """Always looks empty. Removing a path from it, or clearing it, calls `invalidate_cache`."""
        return ListingControls(self)

    @dircache.setter
    def dircache(self, value: object) -> None:
        if "storage_options" in vars(self):  # Otherwise this is fsspec's constructor calling.
            self.invalidate_cache()

    def _make_backend(self, options: Mapping[str, Any]) -> tuple[str, Backend, Capability]:
        """The name that all the backend's schemes share, the backend, and its capabilities."""
        registration = registry.lookup(self._scheme)
        backend = registration.backend(**options)
        return registration.schemes[0], backend, registration.capabilities

    def _normalizer(self, backend: Backend, options: Mapping[str, Any]) -> Callable[[str], str]:
        """What the engine parses paths with. It must not keep this filesystem alive."""
        cls, method = type(self), "options_from_url"
        if getattr_static(backend, method) is getattr_static(Backend, method):
            return self._strip_protocol
        accepted: list[Mapping[str, Any]] = [{}]

        def normalize(text: str) -> str:
            """Normalising drops what a URL says of its store, so that is checked first."""
            if (implied := cls._options_from_url(text)) not in accepted:
                if type(backend)(**{**options, **implied}).endpoint() != backend.endpoint():
                    raise ValueError(f"{text!r} is in another store than this filesystem's")
                accepted.append(implied)
            path: str = cls._strip_protocol(text)
            return path

        return normalize

    # fsspec keeps a transaction in `_intrans` and `_transaction`. Here they are per thread, so
    # that a transaction does not capture the writes of other threads, or of a forked child.

    def _after_fork(self) -> None:
        self._thread = _PerThread()

    def start_transaction(self) -> Started:
        """Defer this thread's writes until `end_transaction`. The result also works in `with`."""
        return Started(self.transaction)

    def end_transaction(self) -> None:
        """Publish the files that this thread has written since `start_transaction`."""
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
        if found and cls._serves(scheme):
            text = rest
        elif found and scheme.isalnum():
            shown = public_url(text) if "http" in scheme else text
            raise ValueError(f"{shown!r} is not a path of the {cls._scheme!r} filesystem")
        registration = registry.lookup(cls._scheme)
        path = registration.backend.normalize(text)
        if ("?" in path or "@" in path) and Capability.URLS in registration.capabilities:
            return SecretPath(path)
        return path

    @classmethod
    def _serves(cls, scheme: str) -> bool:
        """Whether a URL's scheme is this class's, or another name for the same backend."""
        if scheme in cls.protocol or scheme == cls._scheme:
            return True
        return scheme.removeprefix("warm") in registry.lookup(cls._scheme).schemes

    @classmethod
    def _options_from_url(cls, url: str) -> dict[str, Any]:
        scheme, found, rest = url.partition("://")
        if not (found and cls._serves(scheme)):
            rest = url
        return dict(registry.lookup(cls._scheme).options_from_url(rest))

    @classmethod
    def _get_kwargs_from_urls(cls, path: str) -> dict[str, Any]:
        return cls._options_from_url(path)

    @property
    def fsid(self) -> str:
        """Identifies the store, whatever the credentials."""
        return self._store.endpoint

    def to_dict(self, *, include_password: bool = True) -> dict[str, Any]:
        """The filesystem as plain values, for `from_dict`.

        Without `include_password`, every option that may hold a secret is left out.
        """
        self._apply_options()
        if include_password:
            return dict(super().to_dict())
        named = dict(zip(self._positional_options, self.storage_args, strict=False))
        redacted = object.__new__(type(self))
        redacted.storage_args, redacted.storage_options = (
            (),
            _without_secrets(named | self.storage_options),
        )
        return dict(AbstractFileSystem.to_dict(redacted))

    def _location(self, path: Any, keywords: Mapping[str, Any] = {}) -> Location:
        """Parse a path, together with any keyword that asks for a revision."""
        revision = keywords.get("generation") or keywords.get("version_id")
        text = path if type(path) is str else stringify_path(path)
        location = self._storage.locate(text, None if revision is None else str(revision))
        return _with_revision_if_kept(self._names, location) if self._version_in_url else location

    def _locate(self, path: Any, keywords: Mapping[str, Any] = {}) -> tuple[str, str | None]:
        """The path and the revision of `_location`."""
        return self._location(path, keywords)[:2]


def _with_revision_if_kept(names: Namespace, location: Location) -> Location:
    """Read "file#123" as a kept version if there is one, and no file has that very name."""
    path, revision = names.store.backend.split_revision(location.literal)
    if location.revision or not revision:
        return location
    refused = False
    try:
        if names.find_file(location.literal):
            return location
    except PermissionError:  # S3 also denies a missing name, to a caller who may not list.
        refused = True
    try:
        kept = names.find_file(path, revision)
    except PermissionError:
        if not refused:
            raise
        return location  # The caller may only write.
    return location._replace(path=path, revision=revision) if kept else location


def _copy(options: dict[str, Any]) -> dict[str, Any]:
    """Nested dicts are copied too. Other values, such as credentials, are shared."""
    return {k: _copy(v) if type(v) is dict else v for k, v in list(options.items())}


def _snapshot(options: Mapping[str, Any]) -> dict[str, Any]:
    """A copy to compare with. It omits None and {}: they mean unset, and `Option` may add them."""
    copied = {k: _snapshot(v) if isinstance(v, dict) else v for k, v in list(options.items())}
    return {k: v for k, v in copied.items() if v is not None and (type(v) is not dict or v)}


def _without_secrets(options: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: _without_secrets(value) if isinstance(value, Mapping) else value
        for name, value in options.items()
        if value == "anon" or not any(word in name.lower() for word in _SECRET_WORDS)
    }
