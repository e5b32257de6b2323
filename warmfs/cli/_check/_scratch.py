"""The directory in which the checks work, and its files as the backend itself sees them."""

import errno
import random
import secrets
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Literal, NamedTuple
from urllib.parse import quote

from warmfs._core.tree.paths import ancestors, below, join
from warmfs.cli._check._redaction import without_secrets
from warmfs.cli._places import Place
from warmfs.plugins import (
    Capability,
    FileStat,
    ListRequest,
    Page,
    ReadRequest,
    Writer,
    WriteRequest,
)
from warmfs.plugins._parts import BUFFER_SIZE

# The sizes of the files that the checks write.
TINY = 1000
ONE_REQUEST = 512 * 1024  # More than 256 KiB, since smaller files are verified in other ways.
IN_PARTS = BUFFER_SIZE + TINY

# No listing here has a hundred entries, so one with more pages than this will never end.
_MAX_PAGES = 1000


class Cancelled(BaseException):
    """The user has stopped the command."""


class Remnant(NamedTuple):
    """An unfinished upload or an old version, which no listing of files shows."""

    path: str
    remove: Callable[[], object]


class Received:
    """A sink that keeps what a read delivers."""

    wanted = True

    def __init__(self) -> None:
        self.version: str | None = None
        self.data = bytearray()

    def begin(self, stat: FileStat) -> None:
        self.version = stat.version

    def write(self, data: bytes | bytearray | memoryview) -> None:
        self.data += data


def content(size: int) -> bytes:
    """Other bytes at each call."""
    return random.Random().randbytes(size)


class Scratch:
    """A new directory below `place`. Names are relative to it, and no call consults a cache."""

    backend_looks_first = False
    """Whether, as on S3, the backend checks a condition itself before it sends it to the store."""

    def __init__(self, place: Place) -> None:
        self.place = place
        self.store = place.storage.store
        self.backend = self.store.backend
        self.capabilities = self.store.capabilities
        self.has_real_directories = Capability.DIRECTORIES in self.capabilities
        name = f"warmfs-check-{secrets.token_hex(8)}"
        self.top = join(place.path, name)
        self.url = f"{without_secrets(place.url(place.path)).removesuffix('/')}/{name}/"
        """Fit to be shown."""
        self.cancelled = threading.Event()
        """Once this is set, the next write raises `Cancelled`."""
        self.files: set[str] = set()
        """The paths that have been written, or may have been."""
        self.directories: list[str] = []
        """The paths of those that did not exist before, parents first."""

    def __truediv__(self, name: str) -> str:
        return join(self.top, quote(name) if Capability.URLS in self.capabilities else name)

    def holds(self, path: str) -> bool:
        """Whether `path` lies inside, whatever a faulty listing may claim."""
        return path.startswith(f"{self.top}/") and ".." not in below(self.top, path).split("/")

    def create(self) -> None:
        """Raises, and has made nothing, if the store cannot be reached or the name is taken."""
        if self.has_real_directories:
            self.make_directory(self.top)
            return
        with suppress(PermissionError):  # The right to write is enough for most checks.
            if self.store.can_list and any(self.holds(e.path) for e in self.first_page().entries):
                raise FileExistsError(errno.EEXIST, "the scratch prefix is in use")
        # A bucket with a hierarchical namespace creates the folders above a file, and keeps them.
        above = ancestors(self.top)[self.store.has_buckets :]
        self.directories += [*filter(self._is_absent, above), self.top]

    def _is_absent(self, directory: str) -> bool:
        with suppress(PermissionError):
            return bool(directory) and not self.place.fs.exists(directory)
        return False

    def make_directory(self, path: str) -> None:
        if self.has_real_directories:
            self.store.call(self.backend.make_directory, path, {})
        self.directories.append(path)

    @contextmanager
    def writer(
        self,
        name: str,
        mode: Literal["overwrite", "create"] = "overwrite",
        if_version: str | None = None,
    ) -> Iterator[Writer]:
        """It is aborted at the end, unless it has been committed."""
        if self.cancelled.is_set():
            raise Cancelled
        path = self / name
        is_new = path not in self.files
        self.files.add(path)
        try:
            writer = self.backend.open_writer(WriteRequest(path, mode, if_version))
            try:
                yield writer
            finally:
                writer.abort()
        except (PermissionError, FileNotFoundError):
            if is_new:  # The store has refused it, so there is nothing to remove.
                self.files.discard(path)
            raise

    def put(self, name: str, data: bytes) -> None:
        with self.writer(name) as writer:
            writer.write(memoryview(data))
            writer.commit()

    def commit_after(self, rival: Callable[[], object], writer: Writer) -> None:
        """Commit, with `rival` called at the last moment, so that only the store can notice it."""
        rival()
        writer.commit()

    def stat(self, name: str) -> FileStat:
        return self.store.call(self.backend.stat, self / name)

    def exists(self, path: str) -> bool:
        with suppress(FileNotFoundError):
            self.store.call(self.backend.stat, path)
            return True
        return False

    def read(self, name: str, start: int, stop: int, version: str | None = None) -> Received:
        def attempt() -> Received:
            self.backend.read(ReadRequest(self / name, start, stop, version), sink := Received())
            return sink

        return self.store.call(attempt)

    def has_content(self, name: str, data: bytes) -> bool:
        with suppress(FileNotFoundError):
            return self.read(name, 0, len(data) + 1).data == data
        return False

    def delete(self, name: str) -> None:
        self.store.call(self.backend.delete, self / name)

    def first_page(self) -> Page:
        return next(self.pages(ListRequest(self.top)))

    def pages(self, request: ListRequest) -> Iterator[Page]:
        for _ in range(_MAX_PAGES):
            page = self.store.call(self.backend.list, request)
            yield page
            if page.next_token is None:
                return
            request = replace(request, token=page.next_token)
        raise OSError(errno.EPROTO, "the listing does not end")

    def listing(self, directory: str) -> dict[str, FileStat]:
        """The entries of a directory, given by its path, by their paths."""
        pages = self.pages(ListRequest(directory))
        return {e.path: e for page in pages for e in page.entries if e.path != directory}

    def unfinished_uploads(self) -> list[Remnant] | None:
        """None if the backend cannot list them."""
        return None

    def kept_versions(self) -> list[Remnant]:
        """The replaced and deleted versions that a bucket with versioning still has."""
        return []
