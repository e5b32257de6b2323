"""`fs.dircache`, through which programs make a filesystem forget its listings."""

from typing import Any

from fsspec.dircache import DirCache

from warmfs.front._fsspec.attributes import forwarded_option


class ListingControls(DirCache):
    """Always looks empty, since the listings are in the process's cache. Removing from it works."""

    use_listings_cache = forwarded_option("use_listings_cache", True)
    listings_expiry_time = forwarded_option("listings_expiry_time", None)
    max_paths = None

    def __init__(self, fs: Any) -> None:
        self._fs = fs
        self._cache: dict[str, Any] = {}
        self._times: dict[str, float] = {}

    def __getitem__(self, path: str) -> Any:
        raise KeyError(path)

    def __setitem__(self, path: str, listing: Any) -> None:
        """Does nothing: only what the store has said is cached."""

    def __delitem__(self, path: str) -> None:
        self._fs.invalidate_cache(path)

    def pop(self, path: str, default: Any = None) -> Any:
        del self[path]
        return default

    def clear(self) -> None:
        self._fs.invalidate_cache()
