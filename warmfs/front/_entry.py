"""The one way from a URL or a filesystem to the engine, for warmfs's own packages.

    fs, path = resolve(url, storage_options)
    storage = storage_of(fs)
    storage.names.expand(storage.locate(url), recursive=True)

The way leads through an fsspec filesystem, since those parse the storage options and cache the
instances. Hold on to the filesystem where something has to be pickled: a `Storage` cannot be. The
packages above `front` import none of its other private modules.
"""

from warmfs._core.read.version import Version
from warmfs._core.storage import Storage
from warmfs.front._reader import ReadFile
from warmfs.front._resolver import Resolver
from warmfs.front._schemes import (
    URL_SCHEME,
    WarmFileSystem,
    class_for,
    filesystem,
    options_from_url,
    resolve,
)
from warmfs.plugins._registry import registry

__all__ = [
    "URL_SCHEME",
    "ReadFile",
    "Resolver",
    "WarmFileSystem",
    "canonical_scheme",
    "filesystem",
    "open_reader",
    "options_from_url",
    "resolve",
    "storage_of",
    "version_of",
]


def storage_of(fs: WarmFileSystem) -> Storage:
    return fs._storage


def canonical_scheme(scheme: str) -> str:
    """The one name for all of a store's schemes, such as "gs" for "gcs" and "warmgs"."""
    return registry.lookup(class_for(scheme)._scheme).schemes[0]


def open_reader(fs: WarmFileSystem, path: str, revision: str | None = None) -> ReadFile:
    """A handle that can be pickled. `path` is normalised, and is taken literally."""
    return fs._open_reader(path, revision)


def version_of(file: ReadFile) -> Version:
    """The version that a handle reads."""
    return file._version
