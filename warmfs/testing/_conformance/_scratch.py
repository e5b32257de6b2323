"""One test's directory, and the ways to fill it and look at it."""

import random
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any
from urllib.parse import quote

import pytest

from warmfs._core.tree.paths import below, join
from warmfs.front import WarmFileSystem
from warmfs.plugins import Capability, FileStat, ListRequest, ReadRequest
from warmfs.testing._limits import LIMITS

PutFile = Callable[[str, bytes], object]


def content(size: int, seed: int = 0) -> bytes:
    return random.Random(seed).randbytes(size)


class Recorder:
    """A sink that keeps what it is given, and checks the order of the calls."""

    wanted = True

    def __init__(self) -> None:
        self.stat: FileStat | None = None
        self.data = b""

    def begin(self, stat: FileStat) -> None:
        assert self.stat is None, "`begin` must be called once"
        self.stat = stat

    def write(self, data: bytes | bytearray | memoryview) -> None:
        assert self.stat is not None, "`begin` must come before `write`"
        self.data += bytes(data)


class Scratch:
    """Names are relative to the directory. `scratch / name` is the backend's path."""

    def __init__(
        self,
        fs: WarmFileSystem,
        top: str,
        name: str,
        put_file: PutFile | None,
        limits: Collection[str],
    ) -> None:
        if unknown := sorted(set(limits) - set(LIMITS)):
            pytest.fail(f"unknown limits {unknown}; there are {list(LIMITS)}", pytrace=False)
        self.limits = limits
        self.fs = fs
        self.path = join(top, name)
        self.backend = fs._store.backend
        self.capabilities = fs._store.capabilities
        self.real_directories = Capability.DIRECTORIES in self.capabilities
        self.writable = Capability.WRITE in self.capabilities
        self.can_list = Capability.NO_LISTING not in self.capabilities
        self._put_file = put_file
        self._put_names: set[str] = set()
        if not (self.writable or put_file):
            pytest.fail("a read-only backend needs the fixture `put_file`", pytrace=False)
        if self.writable and self.real_directories:
            fs.mkdir(self.path, create_parents=False)

    def __truediv__(self, name: str) -> str:
        return join(self.path, quote(name) if Capability.URLS in self.capabilities else name)

    def needs(self, capability: Capability) -> None:
        if capability not in self.capabilities:
            pytest.skip(f"{(capability & ~self.capabilities).name} is not declared")

    def needs_listing(self) -> None:
        if not self.can_list:
            pytest.skip("NO_LISTING is declared")

    def put(self, name: str, data: bytes) -> str:
        path = self / name
        self._put_names.add(name)
        if self._put_file:
            self._put_file(path, data)
        else:
            self.fs.makedirs(path.rpartition("/")[0], exist_ok=True)
            self.fs.pipe_file(path, data)
        return path

    def fill(self, files: dict[str, bytes]) -> dict[str, bytes]:
        for name, data in files.items():
            self.put(name, data)
        return files

    def names(self, paths: Any) -> list[str]:
        return [below(self.path, path) for path in paths]

    def files(self) -> dict[str, bytes]:
        """Every file, read from the backend itself. Without listings, those that were put."""
        if not self.can_list:
            sizes = {name: self.stat(self / name).size for name in self._put_names}
            return {name: self.read(self / name, 0, size + 1).data for name, size in sizes.items()}
        found = self.fs.find(self.path + "/", detail=True)
        return {
            below(self.path, path): self.read(path, 0, info["size"] + 1).data
            for path, info in found.items()
        }

    def stat(self, path: str, revision: str | None = None) -> FileStat:
        return self.backend.retry.call(lambda: self.backend.stat(path, revision))

    def read(self, path: str, start: int, stop: int, **pin: Any) -> Recorder:
        def attempt() -> Recorder:
            sink = Recorder()
            self.backend.read(ReadRequest(path, start, stop, **pin), sink)
            assert sink.stat is not None, "`begin` must be called, even for no bytes"
            return sink

        return self.backend.retry.call(attempt)

    def entries(self, request: ListRequest) -> list[FileStat]:
        """The entries of all pages."""
        found: list[FileStat] = []
        tokens = set()
        while True:
            page = self.fs._store.call(self.backend.list, request)
            found += page.entries
            if page.next_token is None:
                return found
            assert page.next_token not in tokens, "the listing goes round in a circle"
            tokens.add(page.next_token)
            request = replace(request, token=page.next_token)

    def remove(self) -> None:
        if not self.writable:
            return
        # Some stores list "p/q" only once the file "p" is gone.
        for _ in range(3):
            try:
                self.fs.rm(self.path + "/", recursive=True)
            except FileNotFoundError:
                return
        pytest.fail(f"could not remove {self.path!r}", pytrace=False)
