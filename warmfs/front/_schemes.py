"""A filesystem class for each scheme, and the way from a URL to one."""

import os
import re
from collections.abc import Mapping
from typing import Any

from warmfs.front._blockcache import BlockcacheFile, is_blockcache
from warmfs.front._compat.common import CommonMethods
from warmfs.front._compat.gcsfs import GcsfsMethods
from warmfs.front._compat.s3fs import S3fsMethods
from warmfs.plugins import Backend, Capability
from warmfs.plugins._registry import registry

URL_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://")
# Hugging Face datasets gives these options of aiohttp to whatever holds a compressed file.
_AIOHTTP_OPTIONS = ("requote_redirect_url", "trust_env")


class WarmFileSystem(CommonMethods):
    """An fsspec filesystem that reads through the process's caches. Threads may share it.

    Get one from `warmfs.filesystem`, or from fsspec with a scheme such as `warmgs`. It holds no
    cache of its own, so making or unpickling one is cheap.

    These storage options work for every store:

    - `cache=False` bypasses the caches.
    - `cache_timeout` is this filesystem's `stat_max_age`: its staleness in seconds. `math.inf`
      declares its files immutable.
    - `listings_expiry_time` is the same for listings, and `use_listings_cache=False` makes it 0.
    - `timeout` is how many seconds an operation may go on failing or stay silent.
    - `version_aware=True` lets a path name a kept version of a file.
    """

    def _make_backend(self, options: Mapping[str, Any]) -> tuple[str, Backend, Capability]:
        rest = dict(options)
        given = rest.pop("client_kwargs", None) or {}
        if client := {name: given[name] for name in given if name not in _AIOHTTP_OPTIONS}:
            rest["client_kwargs"] = client
        return super()._make_backend(rest)

    def _open(self, path: Any, mode: str = "rb", *args: Any, **kwargs: Any) -> Any:
        file = super()._open(path, mode, *args, **kwargs)
        if kwargs and "r" in mode and is_blockcache(kwargs):
            return BlockcacheFile(file, kwargs.get("block_size"))
        return file

    def _local_filesystem(self) -> "WarmFileSystem":
        # The kernel has these bytes already, and a copy reads them once.
        return filesystem("file", cache=False)

    def _target_filesystem(
        self, target: Any, options: Mapping[str, Any] | None
    ) -> "WarmFileSystem":
        first = target[0] if isinstance(target, list | tuple) and target else target
        match = URL_SCHEME.match(first) if isinstance(first, str) else None
        if match is None or match[1] in self.protocol or self._serves(match[1]):
            return self if options is None else type(self)(**options)
        return resolve(match.string, options)[0]


class WarmGCSFileSystem(GcsfsMethods, WarmFileSystem):
    _scheme = "gs"
    # fsspec's configuration, and Ray, look for the plain names here too.
    protocol: tuple[str, ...] = ("warmgs", "warmgcs", "gs", "gcs")


class WarmS3FileSystem(S3fsMethods, WarmFileSystem):
    _scheme = "s3"
    protocol: tuple[str, ...] = ("warms3", "warms3a", "s3", "s3a")


class WarmLocalFileSystem(WarmFileSystem):
    _scheme = "file"
    protocol = ("warmfile",)
    root_marker = "/"


class GCSTakeover(WarmGCSFileSystem):
    """Serves gs:// itself, and hands out URLs that other libraries know."""

    protocol = ("gs", "gcs", "warmgs", "warmgcs")


class S3Takeover(WarmS3FileSystem):
    """Serves s3:// itself, and hands out URLs that other libraries know."""

    protocol = ("s3", "s3a", "warms3", "warms3a")


_classes: dict[str, type[WarmFileSystem]] = {
    "gs": WarmGCSFileSystem,
    "gcs": WarmGCSFileSystem,
    "s3": WarmS3FileSystem,
    "s3a": WarmS3FileSystem,
    "file": WarmLocalFileSystem,
}


def class_for(scheme: str) -> type[WarmFileSystem]:
    """Raises `PluginError`, listing the known schemes, if no plugin serves this one."""
    if scheme.startswith("warm") and scheme not in _classes:
        known = registry.known_schemes()
        scheme = scheme[4:] if scheme not in known and scheme[4:] in known else scheme
    root = registry.lookup(scheme).backend.root
    if scheme not in _classes:
        # Named so that pickle finds it again, through the package's `__getattr__`.
        fields = {"_scheme": scheme, "protocol": (f"warm{scheme}",), "__module__": "warmfs.front"}
        _classes.setdefault(scheme, type(f"warm{scheme}", (WarmFileSystem,), fields))
    _classes[scheme].root_marker = root
    return _classes[scheme]


def filesystem(protocol: str, **storage_options: Any) -> WarmFileSystem:
    """The fsspec filesystem for a scheme such as "gs", "s3" or "file".

    The keywords are its storage options: those that `WarmFileSystem` lists, and the store's own,
    such as credentials. Raises `PluginError` if no plugin serves the scheme.
    """
    made: WarmFileSystem = class_for(protocol)(**storage_options)
    return made


def resolve(
    url: str | os.PathLike[str], storage_options: Mapping[str, Any] | None = None
) -> tuple[WarmFileSystem, str]:
    """The filesystem and the path for a URL or a local path."""
    text = os.fspath(url)
    match = URL_SCHEME.match(text)
    cls = class_for(match[1] if match else "file")
    fs = cls(**{**cls._options_from_url(text), **(storage_options or {})})
    return fs, fs._storage.normalize(text)


def options_from_url(url: str) -> dict[str, Any]:
    """The storage options that a URL implies, such as the account in its host name."""
    match = URL_SCHEME.match(url)
    return class_for(match[1])._options_from_url(url) if match else {}


def open(url: str | os.PathLike[str], mode: str = "rb", **options: Any) -> Any:
    """Open a URL or a local path, and return the file itself.

    `mode` is "r" to read, "w" to write, "x" to create or "a" to append, with "b" for bytes. A
    reader sees one version of the file. What is written appears when the file is closed, whole or
    not at all.

    The keywords `encoding`, `errors`, `newline`, `compression`, `autocommit`, `if_version`,
    `content_type` and `metadata` are for the file. The others are storage options, which may also
    come in a mapping named `storage_options`.
    """
    options = {**(options.pop("storage_options", None) or {}), **options}
    names = ("encoding", "errors", "newline", "compression", "autocommit", "if_version")
    for_file = {
        name: options.pop(name) for name in (*names, "content_type", "metadata") if name in options
    }
    return resolve(url, options)[0].open(os.fspath(url), mode, **for_file)


def _drop_instances(scheme: str, served: bool) -> None:
    """A scheme has a new plugin, or none, so the cached filesystems have the wrong backend."""
    if cls := _classes.get(scheme):
        for each in (cls, *cls.__subclasses__()):
            each.clear_instance_cache()


registry.watch(_drop_instances)
