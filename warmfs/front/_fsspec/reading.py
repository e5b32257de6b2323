"""fsspec's ways to read without a handle."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from warmfs._core.read.batch import Batcher
from warmfs._core.read.slices import Bounds, read_slice, read_slices
from warmfs._core.tree.namespace import bulk
from warmfs._core.tree.paths import has_wildcard
from warmfs.front._fsspec.base import BaseFileSystem
from warmfs.front._fsspec.keywords import check_call_options, name_arguments
from warmfs.front._reader import ReadFile
from warmfs.plugins import Capability

_IN_FLIGHT = 64
_S3FS_ORDER = ("version_id", "start", "end", "chunksize", "max_concurrency")


class Reading(BaseFileSystem):
    _reader_class = ReadFile

    def cat_file(
        self, path: Any, start: Any = None, end: int | None = None, *more: Any, **kwargs: Any
    ) -> bytes:
        """A file's content, or the slice `content[start:end]`, all from one version of it."""
        if more or type(start) is str:  # In s3fs's order, a version comes before the range.
            given = (start, end, *more) if more or end is not None else (start,)
            return self.cat_file(path, **name_arguments("cat_file", _S3FS_ORDER, given, kwargs))
        if kwargs:
            check_call_options(kwargs)
        return read_slice(self._store, *self._locate(path, kwargs), (start, end))

    def cat(
        self,
        path: Any,
        recursive: bool = False,
        on_error: str = "raise",
        batch_size: int | None = None,
        **kwargs: Any,
    ) -> Any:
        """As fsspec's, with the files read in parallel. Directories are left out."""
        _check_on_error(on_error, "raise", "omit", "return")
        if type(path) is str and not (recursive or has_wildcard(path)):
            return self.cat_file(path, **kwargs)
        many = isinstance(path, list | tuple | set)
        paths: list[str] = []
        for given in path if many else [path]:
            location = self._location(given)
            name, revision = location.path, location.revision
            if revision or not (recursive or self._names.is_pattern(name)):
                paths.append(location.literal)
                continue
            try:
                entries = self._names.expand(location, recursive, kwargs.get("maxdepth")).entries
            except FileNotFoundError:
                paths.append(name)  # Reading it reports the absence, as `on_error` wants it.
            else:
                paths += [stat.path for stat in entries if not stat.is_dir]
        if not many and paths == [self._strip_protocol(path)]:
            return self.cat_file(paths[0], **kwargs)

        batcher: Batcher[bytes | Exception] = Batcher(bulk, _IN_FLIGHT)

        def read(name: str) -> bytes | Exception:
            try:
                return batcher.note(self.cat_file(name, **kwargs))
            except Exception as error:
                if on_error == "raise":
                    raise
                return error

        paths = list(dict.fromkeys(paths))
        # A name might hold a revision, and a subclass might read in a way of its own.
        plain = not (kwargs or self.version_aware) and type(self).cat_file is Reading.cat_file
        offer = partial(batcher.offer, self._store) if plain else None
        results = zip(paths, bulk.map(read, paths, 2 * _IN_FLIGHT, offer), strict=True)
        return {name: data for name, data in results if on_error != "omit" or type(data) is bytes}

    def cat_ranges(
        self,
        paths: Sequence[Any],
        starts: Any,
        ends: Any,
        max_gap: int | None = None,
        on_error: str = "return",
        **kwargs: Any,
    ) -> list[Any]:
        """`content[start:end]` for each path, start and end.

        The ranges of one file all come from one version of it. Neighbouring ranges share a request,
        whatever `max_gap` says.
        """
        _check_on_error(on_error, "raise", "return")
        check_call_options(kwargs)
        if isinstance(paths, str):
            raise TypeError("paths must be a list")
        starts, ends = (
            list(bound) if hasattr(bound, "__len__") else [bound] * len(paths)
            for bound in (starts, ends)
        )
        if not len(paths) == len(starts) == len(ends):
            raise ValueError(f"got {len(paths)} paths, {len(starts)} starts and {len(ends)} ends")
        by_file: dict[tuple[str, str | None], list[int]] = {}
        for index, path in enumerate(paths):
            by_file.setdefault(self._locate(path, kwargs), []).append(index)
        results: list[Any] = [None] * len(paths)

        def read(file: tuple[str, str | None]) -> None:
            slices: list[Bounds] = [(starts[index], ends[index]) for index in by_file[file]]
            found: Sequence[object]
            try:
                found = read_slices(self._store, *file, slices)
            except Exception as error:
                if on_error == "raise":
                    raise
                found = [error] * len(slices)
            for index, data in zip(by_file[file], found, strict=True):
                results[index] = data

        for _ in map(read, by_file) if len(by_file) == 1 else bulk.map(read, by_file, _IN_FLIGHT):
            pass
        return results

    def map_region(self, path: Any) -> memoryview:
        """A read-only view of a whole file: mapped if the backend can, and otherwise read."""
        store = self._store
        if Capability.MEMORY_REGION in store.capabilities:
            return store.call(store.backend.map_region, self._strip_protocol(path))
        return memoryview(self.cat_file(path))

    def _open_reader(self, path: str, revision: str | None) -> ReadFile:
        return self._reader_class(self, path, revision)


def _check_on_error(value: str, *allowed: str) -> None:
    if value not in allowed:
        raise ValueError(f"on_error must be one of {', '.join(allowed)}, not {value!r}")
