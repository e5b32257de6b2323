"""The backend interface: its operations, and the requests and results that they exchange.

A backend is small and synchronous. Retries, caching, globbing and recursion are written once, above
it.

Paths carry no scheme and are data: no character in one is special except "/". Errors are `OSError`
subclasses. `FileNotFoundError` means that the store said so, `PermissionError` that it refused, and
`TransientError` that another attempt may succeed. No error holds a secret.
"""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple, Protocol

from warmfs.errors import UnsupportedError
from warmfs.plugins._retry import Retry


class Capability(enum.Flag):
    """What a backend offers beyond `stat`, `list` and `read`.

    The members before `LOCAL` declare optional operations. The others describe how the store
    behaves.
    """

    NONE = 0
    """Only `stat`, `list` and `read`."""
    WRITE = enum.auto()
    """The backend has `writer_class`, `delete`, and `open_writer` for "overwrite" and "create"."""
    APPEND = enum.auto()
    """`open_writer` honours the mode "append"."""
    CONDITIONAL_WRITE = enum.auto()
    """`open_writer` honours `if_version`."""
    DIRECTORIES = enum.auto()
    """Directories are real: `stat` finds them, and a file needs its parent. Without this, a
    directory is any prefix of a name, or a marker. Needs `make_directory` and
    `remove_directory` when combined with WRITE."""
    MARKERS = enum.auto()
    """`make_directory` and `remove_directory` work, though directories are not real.

    An empty directory is then stored as a marker: an object that stands for it.
    """
    RECURSIVE_LIST = enum.auto()
    """`list` honours `recursive`."""
    REVISIONS = enum.auto()
    """`stat`, `read` and `delete` honour `revision`, and `split_revision` parses one."""
    COPY = enum.auto()
    """`copy` copies a file inside the store."""
    RENAME = enum.auto()
    """`rename` moves a file or a directory atomically."""
    DELETE_MANY = enum.auto()
    """`delete_many` removes files in batches."""
    MEMORY_REGION = enum.auto()
    """`map_region` maps a file into memory."""
    SIGN = enum.auto()
    """`sign` makes signed URLs."""
    METADATA = enum.auto()
    """`set_metadata` changes a file's user metadata."""
    LOCAL = enum.auto()
    """Calls are as cheap as system calls, so every open checks the file's version."""
    BUCKETS = enum.auto()
    """Top-level names are buckets, which `gfile` and the command line never create or delete. If
    `details` has "md5Hash" or "ETag", they mean what they do on GCS and S3."""
    NO_LISTING = enum.auto()
    """The store cannot list, so `list` is not needed, and there are no directories."""
    URLS = enum.auto()
    """A path is a web address without its scheme. It has no wildcards in its query, and a final "/"
    is part of it. Its password and its query are kept out of messages and of local names."""
    CANCELLABLE = enum.auto()
    """A stuck `read` keeps to `retry.deadline`, and returns soon after its sink stops being
    `wanted`, as `Transport.read` does. So it may run on the caller's thread, which saves CPU."""
    SNAPSHOT = enum.auto()
    """The backend shows one state of the store until `refresh`, and remembers its own stats and
    listings. warmfs caches only bytes, since another process may see another state."""


class Checksum(NamedTuple):
    """The store's checksum of a whole file, over the bytes that `read` returns."""

    algorithm: Literal["crc32c", "crc32", "crc64nvme"]
    """The kind of CRC."""
    value: int
    """The CRC, as an unsigned integer."""


@dataclass(frozen=True, slots=True)
class FileStat:
    """One version of a file, or a directory."""

    path: str
    """The path, without a scheme. A directory's path has no "/" added to it."""
    size: int = 0
    """The length in bytes."""
    version: str = ""
    """Names this content, as an ETag or a generation does.

    It is compared only for equality. Two contents of one path must never share a version.
    """
    mtime_ns: int | None = None
    """The time of the last change, in nanoseconds since the epoch, if it is known."""
    is_dir: bool = False
    """True for a directory or a bucket."""
    is_link: bool = False
    """True for a symbolic link.

    The other fields describe its target, and recursion does not enter it.
    """
    checksum: Checksum | None = None
    """The store's checksum of the file, if it has one."""
    details: Mapping[str, Any] = field(default_factory=dict)
    """More keys for fsspec's `info`. They stay the same while the file does. Values are JSON
    types or datetimes."""
    partial: bool = False
    """True if `stat` would tell more: `details`, `mtime_ns` or `checksum` may be incomplete."""


@dataclass(frozen=True, slots=True)
class ListRequest:
    """Asks for one page of the entries under a directory."""

    path: str
    """The directory to list."""
    prefix: str = ""
    """Only entries whose name below `path` starts with this are wanted. Others may be returned."""
    recursive: bool = False
    """List every file and marker at any depth, instead of the children alone."""
    token: str | None = None
    """The `next_token` of the previous page, or None for the first page."""
    limit: int | None = None
    """A hint that this many entries are enough."""
    _after: str = field(default="", repr=False)
    """Start after this path. This and the next two are set only if `_lists_in_order` is true."""
    _until: str = field(default="", repr=False)
    """A hint that no path after this one is wanted."""
    _needs: Literal["all", "versions", "names"] = field(default="all", repr=False)
    """Which fields the caller will use.

    "names" means paths and `is_dir`. "versions" adds versions, sizes and checksums.
    """


class Page(NamedTuple):
    """One page of a listing."""

    entries: Sequence[FileStat]
    """The entries, in any order. Any page may be short or empty."""
    next_token: str | None = None
    """What to pass as `ListRequest.token` for the next page. None on the last page."""


@dataclass(frozen=True, slots=True)
class ReadRequest:
    """Asks for a range of a file, where `0 <= start < stop`."""

    path: str
    """The file to read."""
    start: int
    """The offset of the first byte."""
    stop: int
    """The offset after the last byte. It may lie beyond the file's end."""
    version: str | None = None
    """The version to read. None means the current one, so that a first read doubles as a stat."""
    revision: str | None = None
    """The store's own name for a stored version, if the user has asked for one."""
    fresh_connection: bool = False
    """Use a new connection, because another request for these bytes has stalled."""


class Sink(Protocol):
    """Receives the bytes of a read. Let any exception from it pass through `read` unchanged."""

    def begin(self, stat: FileStat) -> None:
        """Say which version follows. Call this once, before any `write`."""

    def write(self, data: bytes | bytearray | memoryview) -> None:
        """Deliver the next bytes, which are copied before this returns.

        Readers may see them at once, so they must already be known to be the right range of the
        right version.
        """

    @property
    def wanted(self) -> bool:
        """False once nobody waits for this read. A backend that is stuck may then just return."""


@dataclass(frozen=True, slots=True)
class WriteRequest:
    """Asks for a new version of a file. Its conditions are checked atomically, at `commit`."""

    path: str
    """The file to write."""
    mode: Literal["overwrite", "create", "append"] = "overwrite"
    """If the file exists, "create" fails with `FileExistsError`. "append" creates a missing
    file, and loses nothing when writers race."""
    if_version: str | None = None
    """Fail with `FileChangedError` unless this is still the current version."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """The other keywords that the user gave to `open`, such as `content_type`. Refuse an
    identity or encryption option that you cannot honour; ignore those you do not know."""
    _typed_like: str = field(default="", repr=False, compare=False)
    """A local name from which the built-in backends guess the content type, instead of `path`."""


class Writer:
    """Builds a new version of a file, which nobody sees until `commit`.

    One thread uses it at a time, and never across a fork.

    A writer repeats its own requests, through the backend's `retry`, since only it knows which are
    safe to repeat. It has no finaliser: warmfs calls `abort` on one that was dropped.
    """

    def write(self, data: memoryview) -> None:
        """Take all of `data`, using a bounded amount of memory.

        The caller may change `data` once this returns.
        """
        raise NotImplementedError

    def commit(self) -> None:
        """Publish everything at once, durably. After an error, `abort` is called."""
        raise NotImplementedError

    def abort(self) -> None:
        """Keep the old content, and remove any unfinished data. Safe to call at any point."""
        raise NotImplementedError


class _ReadBatch(Protocol):
    """Reads the first bytes of many files on one thread, with no retries or redirects."""

    def add(self, request: ReadRequest) -> bool:
        """Start a read of the current version from offset 0.

        Returns False if it cannot start at once.
        """

    def collect(self) -> list[tuple[ReadRequest, FileStat | None, bytes]]:
        """Wait up to 0.1 s, and return the reads that have ended. A failed one has no stat."""

    def wake(self) -> None:
        """Make `collect` return soon. Any thread may call this."""

    def close(self) -> None:
        """Give up the reads that have not ended."""


class Backend:
    """One store, seen with one set of credentials.

    It is built from the user's storage options, without any network traffic, and refuses options
    that it cannot honour with `ValueError`. Threads share an instance, and it must keep working
    in a forked child.
    """

    capabilities: ClassVar[Capability] = Capability.NONE
    """The optional operations that the backend has, and how its store behaves."""
    writer_class: ClassVar[type[Writer] | None] = None
    """The class that `open_writer` returns, so that it can be checked at registration."""
    root: ClassVar[str] = ""
    """The path of the top directory: "" or "/"."""
    _has_folders: ClassVar[bool] = False
    """Some buckets keep empty directories that only `_has_directory` and `_list_folders` find."""
    _has_moves: ClassVar[bool] = False
    """The backend implements `_move`."""
    _has_os_paths: ClassVar[bool] = False
    """Paths are the operating system's own, so `os` functions understand them."""
    _files_hide_directories: ClassVar[bool] = False
    """Listings may leave out "p/q" while there is a file "p", as MinIO's do."""
    _stat_may_add_checksum: bool = True
    """A reply that brings a whole file may lack the checksum that `stat` has."""
    _read_only_reason: str = ""
    """If set, a write is refused with this message."""

    retry: Retry = Retry()
    """The retry policy, which warmfs sets after construction.

    No request should stay idle for longer than its `deadline`.

    warmfs itself repeats every operation that raises `TransientError`, except those of a `Writer`.
    """

    def _open_batch(self) -> _ReadBatch | None:
        """None if the backend has no cheaper way to read many small files than `read`."""
        return None

    def _probable_md5(self, stat: FileStat) -> str | None:
        """The file's MD5 in hex, if its version is usually that. A mismatch proves nothing."""
        return None

    def endpoint(self) -> str:
        """A name for the store.

        A write through one instance invalidates the caches of all instances that give the same
        name.
        """
        return ""

    def identity(self) -> str | None:
        """A name for the credentials, which must be the same in every process.

        Only backends with equal identities share cached bytes.

        It may hold secrets, since warmfs keeps only a hash. If it is None, warmfs derives one from
        all the storage options.
        """
        return None

    @classmethod
    def normalize(cls, path: str) -> str:
        """Return the canonical form of `path`, without a trailing "/". Does no I/O."""
        return path.strip("/")

    @classmethod
    def options_from_url(cls, path: str) -> Mapping[str, Any]:
        """The storage options that a path implies before it is normalised, such as an account.

        Needs filesystem API 2. A filesystem refuses a path that implies another `endpoint`.
        """
        return {}

    @classmethod
    def split_revision(cls, path: str) -> tuple[str, str | None]:
        """Split a revision off a path. Called only where the user set `version_aware`."""
        return path, None

    def stat(self, path: str, revision: str | None = None) -> FileStat:
        """Describe the file, real directory or bucket at `path`.

        This should work without the permission to list.
        """
        raise NotImplementedError

    def list(self, request: ListRequest) -> Page:
        """Return one page of a listing.

        With real directories, a missing path is `FileNotFoundError` and a file is
        `NotADirectoryError`. Without them both give no entries, and the marker "a/b/" is the
        directory entry "a/b", also in the listing of "a/b" itself.
        """
        raise self._unsupported("listing")

    def read(self, request: ReadRequest, sink: Sink) -> None:
        """Call `sink.begin`, then deliver the range in order, cut short only by the file's end.

        A range that starts at or past the end delivers nothing. If `request.version` can no longer
        be had, raise `FileChangedError`. After a `TransientError`, warmfs asks for the rest.
        """
        raise NotImplementedError

    def open_writer(self, request: WriteRequest) -> Writer:
        """Start a write. Nothing is visible until the writer commits."""
        raise self._unsupported("writing")

    def delete(self, path: str, revision: str | None = None) -> None:
        """Remove one file. A missing one is `FileNotFoundError`."""
        raise self._unsupported("deleting")

    def delete_many(self, paths: Sequence[str]) -> Mapping[str, OSError]:
        """Remove up to 100 files, and return the error for each that remains, by path.

        A missing file is not an error.
        """
        raise self._unsupported("deleting in batches")

    def make_directory(self, path: str, options: Mapping[str, Any]) -> None:
        """Create one directory, marker or bucket. `FileExistsError` if it is there."""
        raise self._unsupported("creating directories")

    def remove_directory(self, path: str) -> None:
        """Remove one empty directory, marker or bucket. `FileNotFoundError` if it is not there."""
        raise self._unsupported("removing directories")

    def copy(
        self, source: FileStat, target: WriteRequest, revision: str | None = None
    ) -> bool | None:
        """Copy that version of a file inside the store, whole or not at all.

        The mode is "overwrite" or "create". `FileChangedError` if the version is gone. Return False
        to have warmfs stream the bytes instead, with the source's `details` "metadata" and
        "content_settings" as further options of the write.
        """
        raise self._unsupported("copying inside the store")

    def rename(self, source: str, target: str) -> None:
        """Move a file or directory atomically, replacing a file at `target`.

        Raise `UnsupportedError` for a pair that cannot be; warmfs then copies and deletes.
        """
        raise self._unsupported("renaming")

    def map_region(self, path: str) -> memoryview:
        """A read-only view of the whole file, valid until it is released."""
        raise self._unsupported("memory regions")

    def sign(self, path: str, seconds: int, options: Mapping[str, Any]) -> str:
        """Return a URL that gives access to the file for `seconds`, without credentials."""
        raise self._unsupported("signed URLs")

    def set_metadata(
        self, path: str, changes: Mapping[str, str | None], options: Mapping[str, Any]
    ) -> None:
        """Change the user metadata that `stat` shows as `details["metadata"]`. None removes a key.

        `options` are as for a write.
        """
        raise self._unsupported("metadata")

    def refresh(self, path: str) -> None:
        """Move on to the store's present state, at least for `path` and below. Does no I/O."""
        raise self._unsupported("refreshing")

    # Private traits of the built-in backends. The defaults suit a store that lacks the feature.

    def _has_directory(self, path: str) -> bool | None:
        """Whether a directory that is not real exists. None leaves that to a listing of it.

        Only a backend with `BUCKETS` is asked. It raises `FileNotFoundError` for a missing bucket.
        """
        return None

    def _lists_in_order(self, path: str) -> bool:
        """Whether the pages of this bucket's listings follow the order of their paths.

        A directory sorts as its path and a "/". Such a backend honours `ListRequest._after`, and
        its listings name the same versions as its reads.
        """
        return False

    def _directory_details(self, path: str) -> Mapping[str, Any]:
        """The `details` of a directory that exists only through the names below it."""
        return {}

    def _list_folders(self, path: str) -> Sequence[FileStat]:
        """The directories at and below `path` that are stored, but that a recursive `list` omits.

        They outlive their files, until `remove_directory` is called. This repeats its own requests.
        """
        return ()

    def _move(self, source: FileStat, target: WriteRequest) -> bool:
        """Move that version of a file, or a whole directory to a new name, atomically.

        This is for stores that can do so only sometimes, and so lack RENAME. False means that
        nothing has moved, and warmfs then copies and deletes.
        """
        return False

    def _unsupported(self, what: str) -> UnsupportedError:
        return UnsupportedError(f"{what} is unsupported by {type(self).__name__}")
