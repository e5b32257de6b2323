"""What gcsfs's and s3fs's files add to one that is open for reading."""

from typing import Any

from warmfs.front._fsspec.attributes import Computed
from warmfs.front._reader import ReadFile

_FIXED_KEYS = {
    "cache_control": "cacheControl",
    "content_disposition": "contentDisposition",
    "content_encoding": "contentEncoding",
    "content_language": "contentLanguage",
    "custom_time": "customTime",
}


class _ObjectFile(ReadFile):
    __slots__ = ()

    fs: Any

    bucket: Computed[str] = Computed(lambda self: self.fs._split_bucket(self.path)[0])
    key: Computed[str] = Computed(lambda self: self.fs._split_bucket(self.path)[1])

    def url(self, **kwargs: Any) -> str:
        """As the filesystem's `url`. It names a kept version only if one was opened."""
        return str(self.fs.url(self.path, **self._as_opened(kwargs)))

    def _as_opened(self, keywords: dict[str, Any]) -> dict[str, Any]:
        return {"version_id": self._version.revision, **keywords}

    def _detail(self, name: str) -> Any:
        """One value of `details`, with no request if the reply that opened the file included it."""
        self._seen = True
        return self._version.stat.details.get(name) or self.details.get(name)


class GCSReadFile(_ObjectFile):
    __slots__ = ()

    gcsfs: Computed[Any] = Computed(lambda self: self.fs)
    content_type: Computed[str | None] = Computed(lambda self: self._detail("contentType"))
    metadata: Computed[dict[str, str]] = Computed(lambda self: self.details.get("metadata", {}))

    @Computed
    def fixed_key_metadata(self) -> dict[str, str]:
        details = self.details
        return {name: details[key] for name, key in _FIXED_KEYS.items() if key in details}

    @property
    def generation(self) -> str | None:
        generation: str | None = self._detail("generation")
        return generation


class S3ReadFile(_ObjectFile):
    __slots__ = ()

    s3: Computed[Any] = Computed(lambda self: self.fs)

    @property
    def version_id(self) -> str | None:
        """None in a bucket that keeps no versions."""
        return self._version.revision or self._detail("VersionId")

    def metadata(self, refresh: bool = False, **kwargs: Any) -> dict[str, str]:
        return dict(self.fs.metadata(self.path, refresh, **self._as_opened(kwargs)))

    def getxattr(self, xattr_name: str, **kwargs: Any) -> Any:
        return self.fs.getxattr(self.path, xattr_name, **self._as_opened(kwargs))

    def setxattr(self, copy_kwargs: Any = None, **changes: Any) -> Any:
        if self._version.revision:
            raise ValueError(f"a kept version of {self.path!r} cannot be written to")
        return self.fs.setxattr(self.path, copy_kwargs, **changes)
