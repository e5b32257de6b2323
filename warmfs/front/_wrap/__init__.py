"""Any fsspec filesystem, behind the cache."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

from fsspec import AbstractFileSystem
from fsspec.utils import stringify_path, tokenize

from warmfs._settings import parse, parse_switch
from warmfs._util.freeing import random_name
from warmfs.front._schemes import WarmFileSystem
from warmfs.front._wrap.backend import FsspecBackend, protocols
from warmfs.plugins import Backend, Capability


class WrappedFileSystem(WarmFileSystem):
    """Takes the paths that the wrapped filesystem takes."""

    _scheme = "wrapped"
    protocol: tuple[str, ...] = ("warmwrapped",)
    cachable = False  # fsspec would tell wrapped filesystems apart by their repr.

    def __init__(self, wrapped: AbstractFileSystem, **options: Any) -> None:
        self._wrapped = wrapped
        self.protocol = protocols(wrapped)
        self.root_marker = wrapped.root_marker
        super().__init__(**options)

    def _make_backend(self, options: Mapping[str, Any]) -> tuple[str, Backend, Capability]:
        rest = dict(options)
        key = rest.pop("cache_key")
        switches = {
            name: parse(name, parse_switch, rest.pop(name))
            for name in ("thread_safe", "partial_writes")
            if name in rest
        }
        if rest:
            raise ValueError(
                f"wrap() has no option {min(rest)!r}: give the wrapped filesystem its own options"
            )
        backend = self._backend = FsspecBackend(self._wrapped, key, **switches)
        return f"wrapped-{self.protocol[0]}", backend, backend.offered

    @property
    def _fs_token(self) -> str:
        return str(tokenize(self.fsid, sorted(self.storage_options.items())))

    def _strip_protocol(self, path: Any) -> Any:  # type: ignore[override]
        if isinstance(path, list):
            return [self._strip_protocol(each) for each in path]
        return self._backend.spell(stringify_path(path))

    @classmethod
    def _serves(cls, scheme: str) -> bool:
        return scheme == cls._scheme

    @classmethod
    def _options_from_url(cls, url: str) -> dict[str, Any]:
        return {}

    def _parent(self, path: Any) -> str:
        return str(self._wrapped._parent(self._strip_protocol(path)))

    def unstrip_protocol(self, name: str) -> str:
        return str(self._wrapped.unstrip_protocol(name))

    def to_dict(self, *, include_password: bool = True) -> dict[str, Any]:
        if not include_password:
            raise ValueError("which options of a wrapped filesystem are secret is not known")
        return super().to_dict()

    def _normalizer(self, backend: Backend, options: Mapping[str, Any]) -> Callable[[str], str]:
        return self._backend.spell


def wrap(fs: AbstractFileSystem, *, cache_key: str | None = None, **options: Any) -> WarmFileSystem:
    """Put any fsspec filesystem behind the cache, and return the filesystem to use in its place.

    Cached bytes are shared by the wrappers of one `fs` object, and their forked and unpickled
    copies. Wrappers given the same `cache_key` share too, so it must stand for one store and one
    set of credentials.

    `thread_safe` says whether `fs` may be called from several threads at once. `partial_writes`
    allows writing to a filesystem on which a failed upload may leave part of a file. `cache`,
    `cache_timeout`, `listings_expiry_time` and `timeout` are as for any warmfs filesystem.

    A warmfs filesystem is behind the cache already. It comes back with the options applied, and
    needs no `cache_key`.
    """
    if not isinstance(fs, AbstractFileSystem):
        raise TypeError(f"wrap() takes an fsspec filesystem, not {type(fs).__name__}")
    if issubclass(type(fs), WarmFileSystem):
        if cache_key is not None:
            warnings.warn("cache_key is ignored for a warmfs filesystem", stacklevel=2)
        same: WarmFileSystem = type(fs)(*fs.storage_args, **fs.storage_options | options)
        return same
    if fs.async_impl and fs.asynchronous:
        raise ValueError("wrap() needs a filesystem that was made without asynchronous=True")
    if cache_key is None:
        # The key cannot be made from the options, since the store and the credentials may come
        # from the environment or the working directory.
        cache_key = random_name(fs)
    elif not isinstance(cache_key, str) or not cache_key:
        raise ValueError(f"cache_key={cache_key!r}: expected some text")
    return WrappedFileSystem(fs, cache_key=cache_key, **options)
