"""The engine's read handle, with what fsspec's files add to it."""

from typing import Any, Protocol

from warmfs._core.read.file import Reader
from warmfs._core.read.version import Version
from warmfs._core.store import Store
from warmfs._util.urls import SecretPath, public_url
from warmfs.plugins import FileStat


class _FileSystem(Protocol):
    @property
    def _store(self) -> Store: ...

    @property
    def _reader_class(self) -> "type[ReadFile]": ...

    def unstrip_protocol(self, name: str) -> str: ...

    def _describe_version(self, version: Version) -> dict[str, Any]: ...


class ReadFile(Reader):
    """One version of a file. Every read returns its bytes or raises `FileChangedError`.

    `pread` is safe from any number of threads; the methods that use the position are for one
    thread at a time. A handle survives fork and pickling.
    """

    __slots__ = ()

    def __init__(
        self, fs: _FileSystem, path: str, revision: str | None, stat: FileStat | None = None
    ) -> None:
        super().__init__(fs._store, path, revision, stat)
        self.fs = fs

    @property
    def details(self) -> dict[str, Any]:
        self._seen = True
        return dict(self.fs._describe_version(self._version))

    def info(self) -> dict[str, Any]:
        return self.details

    @property
    def full_name(self) -> str:
        return str(self.fs.unstrip_protocol(self.path))

    @property
    def loc(self) -> int:
        return self._position

    @loc.setter
    def loc(self, position: int) -> None:
        self.seek(position)

    def readuntil(self, char: bytes = b"\n", blocks: int | None = None) -> bytes:
        """Read up to and including the next `char`, which may be several bytes, or to the end."""
        data = bytearray()
        while ahead := self.peek():
            tail = data[max(len(data) - len(char) + 1, 0) :]  # A match may begin in it.
            found = (tail + ahead).find(char)
            data += self.read(len(ahead) if found < 0 else found + len(char) - len(tail))
            if found >= 0:
                break
        return bytes(data)

    def __repr__(self) -> str:
        name = public_url(self.full_name) if isinstance(self.path, SecretPath) else self.full_name
        return f"<warmfs file {name!r} for reading>"

    def __reduce__(self) -> tuple[Any, ...]:
        self._check_open()
        self._seen = True
        version = self._version
        return _reopen, (self.fs, version.stat, version.revision, self._position)

    def _fetch_range(self, start: int, end: int) -> bytes:
        """fsspec's caching filesystems call this."""
        return self.pread(start, max(end - start, 0))


def _reopen(fs: _FileSystem, stat: FileStat, revision: str | None, position: int) -> ReadFile:
    """Pickles name this function."""
    file = fs._reader_class(fs, stat.path, revision, stat)
    file.seek(position)
    return file
