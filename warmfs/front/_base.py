"""What every part of the fsspec filesystem stands on: its options, its paths and its store."""

import threading
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

from fsspec import AbstractFileSystem
from fsspec.utils import stringify_path

from warmfs._core.store import Store
from warmfs._core.tree.namespace import Namespace
from warmfs._core.tree.paths import has_wildcard
from warmfs._settings import parse, parse_seconds, parse_switch
from warmfs._util.fork import reset_after_fork
from warmfs.errors import UnsupportedError, not_found
from warmfs.front._transaction import Started, Transaction
from warmfs.plugins import Backend, Capability, FileStat, Retry
from warmfs.plugins._registry import registry

# gcsfs and s3fs take these to tune buffers and event loops that warmfs does not have.
_IGNORED_OPTIONS = frozenset(
    {
        "batch_size", "block_size", "cache_type", "default_block_size", "default_cache_type",
        "default_fill_cache", "loop", "max_paths",
    }
)  # fmt: skip

_SECRET_WORDS = ("token", "secret", "key", "password", "credential")

# Options that decide whose bytes these are. They belong to the filesystem, which is cached by them.
_IDENTITY_WORDS = ("encryption_key", "ssecustomer", "token", "credential", "user_project")
_CONDITIONS = ("if_version", "if_generation_match")
REVISION_OPTIONS = ("generation", "version_id")


class Expansion(NamedTuple):
    entries: list[FileStat]
    """Sorted. Unless `globbed`, the first is what the path itself names."""
    globbed: bool
    revision: str | None = None


class _PerThread(threading.local):
    intrans = False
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
        self._after_fork()
        reset_after_fork(self)
        super().__init__()
        self.asynchronous = asynchronous
        self.version_aware = bool(parse("version_aware", parse_switch, version_aware))
        if isinstance(cache_timeout, int | float) and cache_timeout < 0:
            cache_timeout = 0  # As gcsfs spells "do not cache".
        listing_age = _optional_seconds("listings_expiry_time", listings_expiry_time)
        if not parse("use_listings_cache", parse_switch, use_listings_cache):
            listing_age = 0
        deadline = _optional_seconds("timeout", timeout)
        if deadline == 0:
            raise ValueError("timeout=0: expected a time above zero")
        for name in (*_CONDITIONS, *REVISION_OPTIONS):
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
        self._names = Namespace(self._store)
        if self.version_aware:
            self._store.require(Capability.REVISIONS, "version_aware")

    def _connect(self, options: Mapping[str, Any]) -> tuple[str, Backend, Capability]:
        """The backend, its capabilities, and the name that all its schemes share."""
        registration = registry.lookup(self._scheme)
        schemes = registration.plugin.schemes
        name = next(scheme for scheme in schemes if schemes[scheme] is registration.backend)
        return name, registration.backend(**options), registration.capabilities

    # One instance serves all threads, and a transaction must not capture the others' writes.

    def _after_fork(self) -> None:
        self._thread = _PerThread()  # Nor a child's, which would never be committed.

    def start_transaction(self) -> Started:
        return Started(self.transaction)

    def end_transaction(self) -> None:
        self.transaction.__exit__(None)

    @property
    def _intrans(self) -> bool:
        return self._thread.intrans

    @_intrans.setter
    def _intrans(self, value: bool) -> None:
        self._thread.intrans = value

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

    def _locate(self, path: Any, options: Mapping[str, Any] = {}) -> tuple[str, str | None]:
        """The backend's path, and the revision that the path or the options ask for."""
        path, revision = self._strip_protocol(path), None
        if self.version_aware:
            path, revision = self._store.backend.split_revision(path)
        given = options.get("generation") or options.get("version_id")
        if given is None:
            return path, revision
        self._store.require(Capability.REVISIONS, "reading a kept version")
        if revision not in (None, str(given)):
            raise ValueError(f"two revisions of {path!r} were given: {revision} and {given}")
        return path, str(given)

    def _is_pattern(self, path: str) -> bool:
        """A name that exists is that name, whatever characters it holds."""
        return has_wildcard(path) and self._names.find_info(path) is None

    def _expand(
        self,
        given: Any,
        recursive: bool,
        maxdepth: int | None,
        fresh: bool = False,
        options: Mapping[str, Any] = {},
        **walk: Any,
    ) -> Expansion:
        """What a path or pattern stands for. Raises `FileNotFoundError` if that is nothing."""
        check_depth(maxdepth)
        names = self._names
        path, revision = self._locate(given, options)
        slash = has_slash(given)
        if fresh:
            self._store.forget(path, revision)
        if revision is None and self._is_pattern(path):
            entries = names.glob(path, maxdepth, slash, fresh)
            if recursive and maxdepth != 1:
                entries = names.with_contents(entries, maxdepth and maxdepth - 1, fresh, **walk)
            expansion = Expansion(entries, globbed=True)
        elif recursive and revision is None:
            entries = names.find(path, maxdepth, slash=slash, fresh=fresh, **walk)
            expansion = Expansion(entries, globbed=False)
        else:
            expansion = Expansion([names.info(path, revision, slash=slash)], False, revision)
        if not expansion.entries:
            if names.real_directories and not expansion.globbed:
                names.info(path, slash=slash)  # Tells a path beneath a file from a missing one.
            raise not_found(path)
        return expansion


def has_slash(path: Any) -> bool:
    return bool(stringify_path(path).endswith("/"))


def check_depth(maxdepth: int | None) -> None:
    if maxdepth is not None and maxdepth < 1:
        raise ValueError(f"maxdepth must be at least 1, got {maxdepth}")


def check_call_options(options: Mapping[str, Any]) -> None:
    """For calls that write nothing, which ignore unknown keywords. These are not safe to ignore."""
    for name, value in options.items():
        if value is None:
            continue
        if any(word in name.lower() for word in _IDENTITY_WORDS):
            raise ValueError(f"{name} is not supported for one call: give it to the filesystem")
        if name in _CONDITIONS:
            raise UnsupportedError(f"{name} is supported only by open and by writes")
        if name == "s3_additional_kwargs":
            check_call_options(value)


def _without_secrets(options: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: _without_secrets(value) if isinstance(value, Mapping) else value
        for name, value in options.items()
        if value == "anon" or not any(word in name.lower() for word in _SECRET_WORDS)
    }
