"""The files of one checkpoint, each held at the version in which it was first opened."""

import io
import os
import posixpath
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from types import MappingProxyType
from typing import IO, Any, TypeVar

from warmfs._core.read.version import Version
from warmfs._util.urls import split_secrets
from warmfs.checkpoint._errors import CheckpointError, bad, describe
from warmfs.checkpoint._threads import in_background, in_parallel
from warmfs.errors import ChecksumError, FileChangedError, UnsupportedError, changed
from warmfs.front._entry import ReadFile, resolve, storage_of, version_of

T = TypeVar("T")


class Files:
    """Names files by URL, with the scheme as the user spelled it. Threads may share it.

    Opening a file always asks the store, since another rank may have saved it a moment ago.
    """

    _ahead: str | None = None
    """The file that `open_ahead` has just asked about."""
    _listed: Mapping[str, str] = MappingProxyType({})
    """The versions that `children` has listed. A handle at one of those needs no revalidation."""
    _login = _query = ""
    """The secret parts of a web address. They go into every request, and into no file's name."""

    def __init__(
        self, url: str | os.PathLike[str], storage_options: Mapping[str, Any] | None
    ) -> None:
        url = os.fspath(url)
        self._fs, path = resolve(url, storage_options)
        scheme, separator, _ = url.partition("://")
        self._scheme = scheme + separator if separator else ""
        self._handles: dict[str, ReadFile] = {}
        self.is_folder = url.endswith("/")
        if storage_of(self._fs).store.has_urls:
            self._login, address, self._query = split_secrets(path)
            path, self.is_folder = address.rstrip("/"), address.endswith("/")
        self.url: str = self._scheme + path
        """What the user named, with no "/" at the end."""

    def open(self, url: str) -> ReadFile:
        return self._handles.get(url) or self._open(url, None)

    def _open(self, url: str, first_read: tuple[int, int] | None) -> ReadFile:
        if url not in self._handles:
            if url != self._ahead and url not in self._listed:
                self._revalidate(url)
            if first_read:
                self._fs.cat_file(self._path(url), *first_read)
            handle = self._fs.open(self._path(url), "rb")
            if url in self._listed and handle.version != self._listed[url]:
                self._revalidate(url)  # It may have come from another process's older record.
                handle = self._fs.open(self._path(url), "rb")
            _ = handle.size  # Settles its version.
            self._handles.setdefault(url, handle)
        return self._handles[url]

    def version(self, url: str) -> Version:
        return version_of(self.open(url))

    def opened(self) -> list[str]:
        return list(self._handles)

    def forget(self, url: str) -> None:
        self._handles.pop(url, None)

    def open_ahead(self, url: str) -> None:
        """Start opening a file that may not exist, so that a later `open` need not wait."""

        def attempt() -> None:
            with suppress(Exception):  # If the file matters, `open` meets the same error.
                self._fs.open(self._path(url), "rb")

        if self._scheme:
            self._revalidate(url)
            self._ahead = url
            in_background(attempt)

    def open_shards(
        self,
        shards: Mapping[str, str],
        then: Callable[[str], T],
        *,
        first_read: tuple[int, int] | None = None,
    ) -> dict[str, T]:
        """Open files in parallel, and return `then(url)` for each.

        `shards` maps each to a tensor that needs it, for the error. The request that opens a
        file brings the range `first_read` into the cache, in place of the file's start.
        """

        def one(url: str) -> T:
            try:
                self._open(url, first_read)
            except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
                problem = describe(url, "this shard is missing", shards[url])
                raise FileNotFoundError(problem) from None
            return then(url)

        cold = any(url not in self._handles for url in shards)
        return dict(
            zip(shards, in_parallel(one, shards) if cold else map(one, shards), strict=True)
        )

    def read_all(self, url: str, limit: int) -> bytes:
        file = self.open(url)
        if file.size > limit:
            raise bad(url, f"it has {file.size:,} bytes, and the limit is {limit:,}")
        return file.pread(0, file.size)

    def stream(self, url: str, start: int = 0, size: int | None = None) -> IO[bytes]:
        """A file object that fetches only what is read. It may show just a part of the file."""
        file = self.open(url)
        return io.BufferedReader(_ExactReader(file, start, file.size if size is None else size), 1)

    def children(self, folder: str) -> tuple[set[str], set[str]]:
        """The names of the files, and of the folders, in a folder."""
        if not storage_of(self._fs).store.can_list:
            raise UnsupportedError(describe(folder, "its store cannot list"))
        path = self._path(folder)
        found: dict[bool, set[str]] = {False: set(), True: set()}
        for info in self._fs.ls(path, detail=True, refresh=True):
            if info["name"].rstrip("/") != path:
                name = posixpath.basename(info["name"].rstrip("/"))
                found[info["type"] == "directory"].add(name)
            elif info["type"] != "directory":
                raise NotADirectoryError(describe(folder, "it is not a folder"))
        urls, store = (posixpath.join(folder, n) for n in found[False]), storage_of(self._fs).store
        known = ((url, store.recall(self._path(url), None)) for url in urls)
        self._listed = {url: entry.stat.version for url, entry in known if entry}
        return found[False], found[True]

    def verifier(self, url: str) -> Callable[[int, memoryview], None] | None:
        """Takes a whole file's bytes in order, and checks them against the store's checksum."""
        verifier = self.version(url).verifier()
        return verifier.feed if verifier else None

    def has_checksum(self, url: str) -> bool:
        """Whether reading the whole file checks it against a checksum of the store's."""
        storage = storage_of(self._fs)
        path, revision, _, _ = storage.locate(self._path(url))
        return bool(self.verifier(url) and storage.store.stat(path, revision, True).checksum)

    def check_unchanged(self, urls: Collection[str] | None = None) -> None:
        """Ask the store whether these open files, or all, are still the current versions."""

        def is_current(url: str) -> bool:
            file, path = self.open(url), self._path(url)
            try:
                return self._fs.version(path) == file.version
            except (FileNotFoundError, NotADirectoryError):
                return False

        urls = self.opened() if urls is None else urls
        for url, current in zip(urls, list(in_parallel(is_current, urls)), strict=True):
            if not current:
                raise changed(url)

    @contextmanager
    def reporting_changes(self) -> Iterator[None]:
        """Files from two saves look like damage. If one has changed, raise `FileChangedError`."""
        try:
            yield
        except (CheckpointError, ChecksumError, FileNotFoundError) as damage:
            if not isinstance(damage, FileNotFoundError):
                self._drop_cached_bytes()
            try:
                self.check_unchanged()
            except FileChangedError as error:
                raise error from damage
            except OSError:
                pass
            raise
        except FileChangedError:
            for url in self.opened():  # So that the next attempt meets no other stale file.
                storage_of(self._fs).store.forget(self._path(url))
            raise

    def _revalidate(self, url: str) -> None:
        storage = storage_of(self._fs)
        storage.store.revalidate(storage.locate(self._path(url)).path)

    def _drop_cached_bytes(self) -> None:
        """Bytes that were damaged on the way must not spoil the next attempt too."""
        for url in self.opened():
            self.version(url).discard()

    def _path(self, url: str) -> str:
        return self._login + url.partition("://")[2] + self._query if self._scheme else url


class _ExactReader(io.RawIOBase):
    """Reads a handle without its read-ahead, which would run on into the tensors."""

    def __init__(self, file: ReadFile, start: int, size: int) -> None:
        self._file, self._start, self._size = file, start, size
        self._at = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = max(0, offset + (0, self._at, self._size)[whence])
        return self._at

    def readinto(self, out: Any) -> int:
        data = self._file.pread(
            self._start + self._at, max(min(len(out), self._size - self._at), 0)
        )
        out[: len(data)] = data
        self._at += len(data)
        return len(data)
