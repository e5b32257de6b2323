"""Clients that have file objects: warmfs, the fsspec peers and local files, with their defaults."""

import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks.job import ACCESS_KEY, BUCKET, OURS, SECRET_KEY, Job
from benchmarks.source import MIB


class FileClient:
    """Local files, and the base of every client that has file objects."""

    def __init__(self, root: str) -> None:
        self._root = root

    def path(self, name: str) -> str:
        return f"{self._root}/{name}"

    def open(self, name: str, mode: str = "rb") -> Any:
        return open(self.path(name), mode, buffering=0)

    def look_into(self, folder: str) -> None:
        """List a folder as a loader would, where that spares each later `open` a request."""

    def stream(self, name: str, consume: Callable[[Any], None]) -> None:
        """Hand the object to `consume` in order, a chunk at a time."""
        with self.open(name) as file:
            while chunk := file.read(MIB):
                consume(chunk)

    def read(self, name: str) -> Any:
        with self.open(name) as file:
            return file.read()

    def read_range(self, name: str, start: int, size: int) -> Any:
        with self.open(name) as file:
            file.seek(start)
            return file.read(size)

    def read_ranges(self, name: str, spans: Sequence[tuple[int, int]]) -> Iterator[Any]:
        with self.open(name) as file:
            for start, size in spans:
                file.seek(start)
                yield file.read(size)


class FsspecClient(FileClient):
    """`scheme` and `options` reach the same filesystem by URL. `tuning` goes with each read."""

    def __init__(self, fs: Any, scheme: str, options: dict[str, Any], **tuning: Any) -> None:
        super().__init__(BUCKET)
        self.fs, self.options, self._scheme, self._tuning = fs, options, scheme, tuning

    def url(self, name: str) -> str:
        return f"{self._scheme}://{self.path(name)}"

    def open(self, name: str, mode: str = "rb") -> Any:
        return self.fs.open(self.path(name), mode, **self._tuning)

    def look_into(self, folder: str) -> None:
        self.fs.ls(self.path(folder))

    def cat(self, name: str) -> Any:
        return self.fs.cat_file(self.path(name), **self._tuning)

    def download(self, name: str, target: str) -> None:
        self.fs.get_file(self.path(name), target, **self._tuning)

    def download_folder(self, name: str, target: str) -> None:
        self.fs.get(f"{self.path(name)}/", f"{target}/", recursive=True, **self._tuning)


class SimplecacheClient(FsspecClient):
    """simplecache hands a second thread the half-written copy, so opens of a file take turns."""

    def __init__(self, fs: Any, scheme: str, options: dict[str, Any]) -> None:
        super().__init__(fs, scheme, options)
        self._locks: dict[str, threading.Lock] = {}

    def open(self, name: str, mode: str = "rb") -> Any:
        with self._locks.setdefault(name, threading.Lock()):
            return super().open(name, mode)


def connect(job: Job) -> FileClient:
    if job.client == "local":
        return FileClient(job.local_copy)

    import fsspec

    scheme = "s3" if job.store == "s3" else "gs"
    credentials = {"key": ACCESS_KEY, "secret": SECRET_KEY} if scheme == "s3" else {"token": "anon"}
    options = {"endpoint_url": job.url, **credentials}
    if job.client in OURS:
        import warmfs

        if Path(warmfs.__file__).parents[1] != Path(job.tool or ""):
            raise ImportError(f"{job.client} should be in {job.tool}, not at {warmfs.__file__}")
        return FsspecClient(warmfs.filesystem(scheme, **options), f"warm{scheme}", options)
    fs = fsspec.filesystem(scheme, **options)
    if job.client == "s3fs":
        fs.connect()  # It would otherwise load botocore's models on the clock.
    if job.client == "simplecache":
        cached = fsspec.filesystem("simplecache", fs=fs, cache_storage=job.scratch)
        return SimplecacheClient(cached, scheme, options)
    tuning = {"concurrency": 16} if job.client == "gcsfs-16" else {}
    return FsspecClient(fs, scheme, options, **tuning)
