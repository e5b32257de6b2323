"""The engine's interface to one store: parse a path, ask about names, and write files.

The fsspec adapter, `gfile`, `checkpoint` and the command line all work through a `Storage`. The
operations on whole trees take one too: see `tree/changes.py`, `tree/delete.py` and
`tree/transfer.py`.
"""

import threading
from collections.abc import Callable, Mapping, MutableSequence
from contextlib import suppress
from errno import EEXIST, EISDIR
from typing import Any, Literal, NamedTuple

from warmfs._core.runtime import runtime
from warmfs._core.store import Store
from warmfs._core.tree.namespace import Namespace
from warmfs._core.tree.paths import Location, basename
from warmfs._core.tree.visible import VisibleNamespace
from warmfs._core.write.file import Compressor, WriteFile
from warmfs._core.write.unwinding import Caller, unclean_caller
from warmfs._util.fork import reset_after_fork
from warmfs._util.urls import split_secrets
from warmfs.errors import UnsupportedError, os_error
from warmfs.plugins import Capability, WriteRequest

Mode = Literal["overwrite", "create", "append"]


class WriteOptions(NamedTuple):
    """How to write a file. The fields mean what those of a `WriteRequest` do."""

    mode: Mode = "overwrite"
    if_version: str | None = None
    backend_options: Mapping[str, Any] = {}


OVERWRITE = WriteOptions("overwrite")
CREATE = WriteOptions("create")
APPEND = WriteOptions("append")


class _PerThread(threading.local):
    deferred: MutableSequence[WriteFile] | None = None


class Storage:
    """One store, seen with one set of options. Threads may share it."""

    def __init__(
        self, scheme: str, store: Store, normalize: Callable[[str], str], version_aware: bool
    ) -> None:
        """`normalize` turns a URL or a path, as a user spells it, into the backend's path.

        With `version_aware`, a path may name a revision.
        """
        if version_aware:
            store.require(Capability.REVISIONS, "version_aware")
        self.scheme = scheme
        self.store = store
        self.names = Namespace(store)
        self.visible = VisibleNamespace(store)
        """As `names`, with the directories that this process has made. It is what programs see."""
        self.normalize = normalize
        self._version_aware = version_aware
        # The backend's traits, which `Backend` explains.
        self.root = store.backend.root
        self.has_buckets = store.has_buckets
        self.has_os_paths = store.backend._has_os_paths
        self.files_hide_directories = store.backend._files_hide_directories
        self._after_fork()
        reset_after_fork(self)

    def _after_fork(self) -> None:
        self._thread = _PerThread()  # A child's writes must not join its parent's transaction.

    def locate(self, given: str, revision: str | None = None) -> Location:
        """Parse a URL or a path. `revision` is one that the user asked for in another way."""
        path = literal = self.normalize(given)
        in_path, slash = None, given.endswith("/") and not self.store.has_urls
        if self._version_aware:
            path, in_path = self.store.backend.split_revision(literal)
        if revision is None:
            return Location(path, in_path, slash, literal)
        self.store.require(Capability.REVISIONS, "reading a kept version")
        if in_path not in (None, revision):
            raise ValueError(f"two revisions of {path!r} were given: {in_path} and {revision}")
        return Location(path, revision, slash, literal)

    def url(self, path: str) -> str:
        """How a user would name `path` to `warmfs.open`."""
        return path if self.has_os_paths else f"{self.scheme}://{path}"

    def name(self, path: str) -> str:
        """What a copy of `path` is called inside a directory."""
        return basename(split_secrets(path)[1] if self.store.has_urls else path)

    def is_bucket(self, path: str) -> bool:
        return self.has_buckets and "/" not in path

    def defer_writes(self, files: MutableSequence[WriteFile] | None) -> None:
        """Add the files that this thread opens to `files`, for `commit_together` to publish.

        None ends that. Other threads' writes are not affected.
        """
        self._thread.deferred = files

    @property
    def is_deferring(self) -> bool:
        """Whether this thread is in a transaction, and so must do its writes itself."""
        return self._thread.deferred is not None

    def write_request(self, path: str, options: WriteOptions = OVERWRITE) -> WriteRequest:
        """Raises `UnsupportedError` or `ValueError` if the backend cannot write that way."""
        store = self.store
        if reason := store.backend._read_only_reason:
            raise UnsupportedError(reason)
        if options.if_version is not None:
            store.require(Capability.CONDITIONAL_WRITE, "if_version")
            if options.mode == "create":
                raise ValueError("a file that must be new cannot also have a version")
        store.require(Capability.WRITE, "writing")
        if options.mode == "append":
            store.require(Capability.APPEND, "appending")
        return WriteRequest(path, options.mode, options.if_version, dict(options.backend_options))

    def open_writer(
        self,
        request: WriteRequest,
        autocommit: bool | None = None,
        compressor: Compressor | None = None,
        opened_under: Callable[[], Caller | None] = unclean_caller,
    ) -> WriteFile:
        """Start a write. If `autocommit` is None, the thread's transaction decides.

        The other arguments are those of `WriteFile`.
        """

        def offset() -> int:
            stat = self.names.find_file(request.path) if request.mode == "append" else None
            return stat.size if stat else 0

        deferred = None if autocommit else self._thread.deferred
        at_close = deferred is None and autocommit is not False
        # Only a plain append may wait. A condition or an option could be refused too late.
        is_plain = request == WriteRequest(request.path, "append") and autocommit is None
        may_wait = is_plain and at_close and not self.store.local
        delay = runtime.caches.settings.append_delay if may_wait else 0.0
        file = WriteFile(self.store, request, at_close, compressor, offset, opened_under, delay)
        if deferred is not None:
            deferred.append(file)
        return file

    def refuse_existing(self, path: str) -> None:
        """Raise `FileExistsError` if there is a file at `path` now.

        Only the commit can be sure that the file is new. But programs expect `open` to fail,
        before they do the work.
        """
        self.store.forget(path)
        with suppress(PermissionError):
            if self.names.find_file(path):
                raise os_error(EEXIST, path)


def writable_path(location: Location) -> str:
    """The path of a file to write. Refuses the spelling of a directory, and a kept version."""
    if location.slash:
        raise os_error(EISDIR, location.literal.removesuffix("/") + "/")
    if location.revision is not None:
        raise ValueError(f"a kept version of {location.path!r} cannot be written to")
    return location.path
