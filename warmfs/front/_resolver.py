"""From many URLs to their filesystems, with one filesystem for each store."""

from collections.abc import Mapping
from typing import Any

from warmfs.front._schemes import WarmFileSystem, options_from_url, resolve


class Resolver:
    """fsspec's instance cache would make another filesystem for each thread and each process.

    These are shared by threads, and forked workers inherit them with their credentials.
    """

    def __init__(self, storage_options: Mapping[str, Any] | None) -> None:
        self._options = dict(storage_options or {})
        self._known: dict[str, WarmFileSystem] = {}

    def filesystem(self, url: str) -> WarmFileSystem:
        scheme, separator, _ = url.partition("://")
        key = f"{scheme}{options_from_url(url) or ''}" if separator else ""
        if (fs := self._known.get(key)) is None:
            fs = self._known.setdefault(key, resolve(url, self._options)[0])
        return fs
