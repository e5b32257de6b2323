"""The attributes of gcsfs's and s3fs's files, on a file that is open for writing.

Both libraries begin an upload late, so programs set `file.metadata` and the like after `open`, and
even after writing. warmfs opens the backend's writer at once, so that a bad option fails early. The
wrapper here replaces that writer if an attribute has changed by the time that it is first needed.
"""

from collections.abc import Mapping
from typing import Any

from warmfs._core.storage import Storage
from warmfs._core.tree.changes import set_metadata
from warmfs._core.write.file import WriteFile
from warmfs.front._fsspec.keywords import write_options
from warmfs.plugins import Writer, WriteRequest


class UploadAttributes(Writer):
    """Gives a file attributes that stand for keywords of `open`, and honours changes to them."""

    late: frozenset[str] = frozenset()
    """The attributes that the store can still change once the upload has begun."""
    version_attribute: str
    version_detail: str
    """The file's attribute that names the version written, and the key in `details` for it."""

    def __init__(
        self,
        file: WriteFile,
        storage: Storage,
        request: WriteRequest,
        keywords: Mapping[str, Any],
        initial: dict[str, Any],
    ) -> None:
        """`keywords` are those given to `open`, and `initial` the attributes' first values."""
        assert file._upload.writer
        self._writer: Writer = file._upload.writer
        self._storage, self._request, self._keywords = storage, request, keywords
        self._applied = _copied(initial)
        self._started = False
        # Hold the file's attributes and not the file, which must be collected as soon as its owner
        # drops it.
        self._attributes = vars(file)
        self._attributes.update(_copied(initial), **{self.version_attribute: None})
        file._upload.writer = self

    @property
    def direct(self) -> bool:
        """Whether a commit changes the store at once. An append with an option is never delayed."""
        return bool(getattr(self._writer, "direct", True) or self._changed())

    def write(self, data: memoryview) -> None:
        self._apply_changes()
        self._writer.write(data)

    def commit(self) -> None:
        late = self._apply_changes()
        self._writer.commit()
        if result := getattr(self._writer, "result", None):
            self._attributes[self.version_attribute] = result.details.get(self.version_detail)
        if late:
            self._apply_after_commit(late)

    def abort(self) -> None:
        self._writer.abort()

    def _as_keywords(self, changed: dict[str, Any]) -> dict[str, Any]:
        return changed

    def _changed(self) -> dict[str, Any]:
        now = self._attributes
        return {name: now.get(name) for name, old in self._applied.items() if now.get(name) != old}

    def _apply_changes(self) -> dict[str, Any]:
        """Returns the changes that have to wait for the commit."""
        changed = self._changed()
        if changed and not self._started:
            self._reopen({**self._keywords, **self._as_keywords(changed)})
            self._applied |= _copied(changed)
            changed = {}
        self._started = True
        if too_late := changed.keys() - self.late:
            raise ValueError(
                f"{min(too_late)} was changed after the upload of {self._request.path!r} began, "
                "so nothing was written: give it to open"
            )
        return changed

    def _reopen(self, keywords: Mapping[str, Any]) -> None:
        options = write_options(self._request.mode, keywords)
        request = self._storage.write_request(self._request.path, options)
        backend, unused = self._storage.store.backend, self._writer
        self._writer = backend.retry.call(lambda: backend.open_writer(request))
        unused.abort()

    def _apply_after_commit(self, changed: dict[str, Any]) -> None:
        def with_removals(name: str) -> dict[str, Any]:
            if name not in changed:
                return {}
            return dict.fromkeys(self._applied[name] or ()) | dict(changed[name] or {})

        metadata = {k: v if v is None else str(v) for k, v in with_removals("metadata").items()}
        options = {
            "content_type": changed.get("content_type"),
            "fixed_key_metadata": with_removals("fixed_key_metadata"),
        }
        try:
            set_metadata(self._storage.store, self._request.path, metadata, options)
        except Exception as error:
            error.add_note("The file was written, but without the metadata that was set late.")
            raise


class GCSUploadAttributes(UploadAttributes):
    late = frozenset({"content_type", "fixed_key_metadata", "metadata"})
    version_attribute = version_detail = "generation"


class S3UploadAttributes(UploadAttributes):
    version_attribute, version_detail = "version_id", "VersionId"

    def _as_keywords(self, changed: dict[str, Any]) -> dict[str, Any]:
        keywords = dict(changed)
        if "acl" in keywords and not keywords["acl"]:
            raise ValueError("acl cannot be removed from an open file: set it to 'private'")
        for name in ("s3_additional_kwargs", "kwargs"):
            if name in keywords:
                params = keywords.pop(name) or {}
                if removed := self._applied[name].keys() - params.keys():
                    raise ValueError(f"{min(removed)} cannot be removed from an open file")
                keywords |= {k: v for k, v in params.items() if v != self._applied[name].get(k)}
        return keywords


def _copied(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Changes in place to the original do not reach the copy."""
    return {k: _copied(v) if isinstance(v, Mapping) else v for k, v in attributes.items()}
