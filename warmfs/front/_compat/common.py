"""The methods of gcsfs and s3fs that every warmfs filesystem has.

Where the two disagree, s3:// follows s3fs and every other scheme follows gcsfs.
"""

from typing import Any

from warmfs._core.storage import writable_path
from warmfs._core.tree.changes import set_metadata
from warmfs._core.tree.transfer import copy_to_stream
from warmfs.front._async import AsyncMethods, awaitable
from warmfs.front._fsspec.copying import Copying
from warmfs.front._fsspec.keywords import REVISION_OPTIONS
from warmfs.front._fsspec.listing import Listing
from warmfs.front._fsspec.reading import Reading
from warmfs.front._fsspec.trees import Trees
from warmfs.front._fsspec.writing import Writing
from warmfs.plugins import Capability


class CommonMethods(Listing, Reading, Writing, Trees, Copying, AsyncMethods):
    _revision_parameter = "generation"
    """What the backend's `sign` calls a revision."""

    @property
    def buckets(self) -> list[str]:
        """The top-level directories, each with a trailing slash."""
        return [f"{name}/" for name in self.ls(self.root_marker)]

    def connect(self, *args: Any, **kwargs: Any) -> None:
        """Does nothing: connections are made when they are needed."""

    def merge(self, path: Any, paths: Any = None, filelist: Any = None, **kwargs: Any) -> None:
        """Write the files end to end into `path`. The bytes pass through this process."""
        sources = list(filelist if paths is None else paths)
        with self.open(path, "wb", **kwargs) as writer:
            for source in sources:
                copy_to_stream(self._store, self._location(source), writer.write)

    def split_path(self, path: Any) -> tuple[str, str, str | None]:
        """The bucket, the key and the revision."""
        name, revision = self._locate(path)
        return *self._split_bucket(name), revision

    def _split_bucket(self, path: str) -> tuple[str, str]:
        bucket, _, key = path.lstrip("/").partition("/")
        return bucket, key

    def metadata(self, path: Any, refresh: bool = False, **kwargs: Any) -> dict[str, str]:
        """The file's user metadata."""
        self._store.require(Capability.METADATA, "metadata")
        return dict(self.info(path, refresh=refresh, **kwargs).get("metadata") or {})

    def sign(self, path: Any, expiration: int = 100, **kwargs: Any) -> str:
        """A URL that opens the file for that many seconds, without credentials."""
        store = self._store
        store.require(Capability.SIGN, "signing URLs")
        name, revision = self._locate(path, kwargs)
        options = {key: kwargs[key] for key in kwargs.keys() - REVISION_OPTIONS}
        if revision:
            options[self._revision_parameter] = revision
        return store.call(store.backend.sign, name, expiration, options)

    def url(self, path: Any, expires: int = 3600, **kwargs: Any) -> str:
        """A signed URL."""
        return self.sign(path, expires, **kwargs)

    def getxattr(self, path: Any, attr: str, **kwargs: Any) -> str | None:
        """One value of the user metadata. A missing one is a `KeyError`."""
        return self.metadata(path, **kwargs)[attr]

    def setxattrs(self, path: Any = None, /, **changes: Any) -> dict[str, str]:
        """Change user metadata, and return all of it. None removes a key."""
        store = self._apply_options().store
        path = changes.pop("path", None) if path is None else path
        name = writable_path(self._location(path))
        special = ("content_type", "content_encoding", "fixed_key_metadata")
        options = {key: changes.pop(key) for key in special if key in changes}
        options |= changes.pop("copy_kwargs", None) or {}
        set_metadata(store, name, changes, options)
        return self.metadata(path)

    def setxattr(
        self, path: Any = None, /, copy_kwargs: Any = None, **changes: Any
    ) -> dict[str, str]:
        """As `setxattrs`, in s3fs's spelling: "_" in a key stands for "-"."""
        dashed = {key.replace("_", "-"): value for key, value in changes.items()}
        return self.setxattrs(path, copy_kwargs=copy_kwargs, **dashed)

    _checksum, _merge, _url = awaitable("checksum"), awaitable("merge"), awaitable("url")
    _metadata, _getxattr = awaitable("metadata"), awaitable("getxattr")
    _setxattr, _setxattrs = awaitable("setxattr"), awaitable("setxattrs")
