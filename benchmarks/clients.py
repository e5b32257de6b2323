"""warmfs and its peers behind the few operations that workloads use. All keep their defaults."""

import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks.model import BUCKET, Job
from benchmarks.source import MIB

MODULES = {
    "warmfs": "warmfs",
    "gcsfs": "gcsfs",
    "gcsfs-16": "gcsfs",
    "simplecache": "gcsfs",
    "s3fs": "s3fs",
    "obstore": "obstore",
    "local": "io",
}
"""What each client imports."""

_KEYS = {"key": "testing", "secret": "testing"}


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

    def stream(self, name: str) -> Iterator[Any]:
        with self.open(name) as file:
            while chunk := file.read(MIB):
                yield chunk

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


class SimplecacheClient(FsspecClient):
    """simplecache hands a second thread the half-written copy, so opens of a file take turns."""

    def __init__(self, fs: Any, scheme: str, options: dict[str, Any]) -> None:
        super().__init__(fs, scheme, options)
        self._locks: dict[str, threading.Lock] = {}

    def open(self, name: str, mode: str = "rb") -> Any:
        with self._locks.setdefault(name, threading.Lock()):
            return super().open(name, mode)


class ObstoreClient:
    """obstore's native calls, which its documentation recommends over its file object."""

    def __init__(self, job: Job) -> None:
        import obstore.store

        # The default timeout of 30 s covers a whole body, which a slow link outlasts.
        options: Any = {"allow_http": True, "timeout": "10m"}
        if job.ca_file:
            options["root_certificate"] = Path(job.ca_file).read_text()
        self._store: Any
        if job.store == "s3":
            self._store = obstore.store.S3Store(
                BUCKET,
                endpoint=job.url,
                access_key_id=_KEYS["key"],
                secret_access_key=_KEYS["secret"],
                client_options=options,
            )
        else:
            self._store = obstore.store.GCSStore(
                BUCKET, base_url=job.url, bearer_token="testing", client_options=options
            )
        self._open_writer = obstore.open_writer

    def open(self, name: str, mode: str) -> Any:
        assert mode == "wb"
        return self._open_writer(self._store, name)

    def look_into(self, folder: str) -> None:
        """Its reads need no listing."""

    def stream(self, name: str) -> Any:
        return self._store.get(name).stream(min_chunk_size=MIB)

    def read(self, name: str) -> Any:
        return self._store.get(name).bytes()

    cat = read

    def read_range(self, name: str, start: int, size: int) -> Any:
        return self._store.get_range(name, start=start, length=size)

    def read_ranges(self, name: str, spans: Sequence[tuple[int, int]]) -> Any:
        starts, lengths = zip(*spans, strict=True)
        return self._store.get_ranges(name, starts=starts, lengths=lengths)

    def download(self, name: str, target: str) -> None:
        with open(target, "wb") as file:
            file.writelines(self._store.get(name))


def connect(job: Job) -> Any:
    """The job's client, with its libraries loaded."""
    if job.client == "local":
        return FileClient(job.local_copy)
    if job.client == "obstore":
        return ObstoreClient(job)

    import fsspec

    scheme = "s3" if job.store == "s3" else "gs"
    options = {"endpoint_url": job.url, **(_KEYS if scheme == "s3" else {"token": "anon"})}
    if job.client == "warmfs":
        import warmfs

        return FsspecClient(warmfs.filesystem(scheme, **options), f"warm{scheme}", options)
    fs = fsspec.filesystem(scheme, **options)
    if job.client == "s3fs":
        fs.connect()  # It would otherwise load botocore's models on the clock.
    if job.client == "simplecache":
        cached = fsspec.filesystem("simplecache", fs=fs, cache_storage=job.scratch)
        return SimplecacheClient(cached, scheme, options)
    tuning = {"concurrency": 16} if job.client == "gcsfs-16" else {}
    return FsspecClient(fs, scheme, options, **tuning)
