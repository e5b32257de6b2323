"""From the URLs and options of a command line to filesystems and their entries."""

import os
import re
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import click

import warmfs
from warmfs._core.tree.paths import Location, basename
from warmfs._util.urls import SecretPath
from warmfs.cli._options import Option, nested
from warmfs.plugins import Capability, FileStat, ListRequest

if TYPE_CHECKING:
    from warmfs._core.storage import Storage
    from warmfs.front import WarmFileSystem

LOOKUPS_IN_FLIGHT = 32
"""How many of a command's URLs are looked up at a time."""

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://")
# Twice the largest read-ahead window.
_STREAMING_BYTES = 256 << 20


@dataclass(frozen=True)
class Place:
    """A URL as the user gave it, and its filesystem."""

    given: str
    fs: "WarmFileSystem"
    options: dict[str, Any]

    @cached_property
    def storage(self) -> "Storage":
        from warmfs.front._entry import storage_of

        return storage_of(self.fs)

    @cached_property
    def location(self) -> Location:
        return self.storage.locate(self.given)

    @property
    def path(self) -> str:
        return self.location.path

    @property
    def revision(self) -> str | None:
        return self.location.revision

    @property
    def is_pattern(self) -> bool:
        return not self.revision and self.storage.names.is_pattern(self.path)

    def url(self, path: str) -> str:
        """A path of the same filesystem, as another command would take it."""
        return self.storage.url(path)

    def address(self, stat: FileStat) -> str:
        """What to open for one of this place's entries."""
        return self.given if self.revision else self.url(stat.path)

    def entries(self, recursive: bool = False, fresh: bool = False) -> list[FileStat]:
        """What the URL names or matches. `FileNotFoundError` if that is nothing."""
        with self.naming_errors():
            return self.storage.names.expand(self.location, recursive, fresh=fresh).entries

    def walk(self, top: str) -> Iterator[FileStat]:
        """What lies below the directory `top`, a page at a time, so that memory stays small."""
        store = self.storage.store
        recursive = Capability.RECURSIVE_LIST in store.capabilities and top != store.backend.root
        waiting = deque([top])
        while waiting:
            path = waiting.popleft()
            for entry in self.storage.names.iter_entries(ListRequest(path, recursive=recursive)):
                if entry.is_dir and not (recursive or entry.is_link or entry.path == path):
                    waiting.append(entry.path)
                yield entry

    def refuse_root_and_dots(self, verb: str) -> None:
        """Raise if the URL is the root, or a local "." or "..", which `mv` and `rm` refuse."""
        from warmfs._core.tree.delete import refuse_root

        refuse_root(self.storage, self.given)
        if self.storage.has_os_paths and basename(self.given.rstrip("/")) in (".", ".."):
            raise ValueError(f"refusing to {verb} {self.given!r}: name what is to go")

    @contextmanager
    def naming_errors(self) -> Iterator[None]:
        """Put the URL into an error, whose path has no scheme and would pass for a local one."""
        try:
            yield
        except OSError as error:
            if error.filename == self.path:
                is_url = self.storage.store.has_urls
                error.filename = SecretPath(self.given) if is_url else self.given
            raise


def places(
    urls: Sequence[str], options: Sequence[Option], cache_local: bool = False
) -> list[Place]:
    """An option without a scheme goes to the URLs that are not local, which must be of one kind.

    Local files bypass the cache unless `cache_local`: the kernel has its own.
    """
    from warmfs.front._entry import canonical_scheme, options_from_url

    if "" in urls:
        raise click.UsageError("a URL is empty")
    schemes = [match[1] if (match := _SCHEME.match(url)) else "file" for url in urls]
    kinds = [canonical_scheme(scheme) for scheme in schemes]
    owners = set(kinds) - {"file"} or {"file"}
    if len(owners) > 1 and (loose := [option for option in options if not option.scheme]):
        # One store's token must not reach another.
        key = ".".join(loose[0].keys)
        spellings = " or ".join(f"{kind}:{key}" for kind in sorted(owners))
        raise click.UsageError(f"say which store the option {key} is for: {spellings}")
    found = []
    for url, scheme, kind in zip(urls, schemes, kinds, strict=True):
        chosen = options_from_url(url) | nested(
            option
            for option in options
            if (canonical_scheme(option.scheme) == kind if option.scheme else kind in owners)
        )
        if kind == "file" and not cache_local:
            chosen.setdefault("cache", False)
        found.append(Place(url, warmfs.filesystem(scheme, **chosen), chosen))
    return found


def sources_and_target(
    sources: Sequence[str], target: str, options: Sequence[Option], target_options: Sequence[Option]
) -> tuple[list[Place], Place]:
    """A target that has options of its own takes none of the others."""
    if target_options:
        return places(sources, options), places([target], target_options)[0]
    *origins, goal = places([*sources, target], options)
    return origins, goal


def shrink_cache() -> None:
    """Shrink the cache to what read-ahead needs, for a command that reads each byte once."""
    settings = warmfs.configure()
    if not settings.shared and "WARMFS_MAX_BYTES" not in os.environ:
        warmfs.configure(max_bytes=min(settings.max_bytes, _STREAMING_BYTES), eviction="lru")
