"""fsspec's coroutines, each awaiting its synchronous twin on warmfs's own threads.

asyncio's default pool has a few threads per core, which would cap zarr at a handful of requests.
There is no event loop of our own, so there is none to hang after a fork.
"""

from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any, Self

from warmfs._core.read.slices import resolve
from warmfs._core.read.version import Version
from warmfs._util.pool import Pool
from warmfs.errors import ChecksumError
from warmfs.front._fsspec.base import BaseFileSystem

_pool = Pool("warmfs-async", 128)


async def _run(call: Callable[[], Any]) -> Any:
    import asyncio

    # `asyncio.wrap_future` does the same through a second future, which a small chunk notices.
    loop = asyncio.get_running_loop()
    future = loop.create_future()

    def settle(setter: Callable[[Any], None], outcome: object) -> None:
        if not future.done():
            setter(outcome)

    def work() -> None:
        with suppress(RuntimeError):  # The loop has been closed.
            try:
                result = None if future.done() else call()
            except BaseException as error:
                loop.call_soon_threadsafe(settle, future.set_exception, error)
            else:
                loop.call_soon_threadsafe(settle, future.set_result, result)

    _pool.start(work)
    return await future


def _twin(name: str) -> Callable[..., Coroutine[Any, Any, Any]]:
    async def coroutine(self: BaseFileSystem, *args: Any, **kwargs: Any) -> Any:
        return await _run(partial(getattr(self, name), *args, **kwargs))

    coroutine.__name__ = coroutine.__qualname__ = f"_{name}"
    coroutine.__doc__ = f"Await `{name}`."
    return coroutine


class AsyncFile:
    """What `open_async` returns. One task at a time may use it."""

    def __init__(self, file: Any) -> None:
        self._file = file

    def __getattr__(self, name: str) -> Any:
        if name not in ("closed", "mode", "path", "seek", "size", "tell"):
            raise AttributeError(f"an asynchronous file has no attribute {name!r}")
        return getattr(self._file, name)

    async def read(self, length: int = -1) -> Any:
        return await _run(partial(self._file.read, length))

    async def write(self, data: Any) -> Any:
        return await _run(partial(self._file.write, data))

    async def close(self) -> None:
        await _run(self._file.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: Any) -> None:
        await _run(partial(self._file.__exit__, *exception))


class AsyncFace(BaseFileSystem):
    async_impl = True

    _cat, _cat_ranges = _twin("cat"), _twin("cat_ranges")
    _info, _exists, _size, _sizes = _twin("info"), _twin("exists"), _twin("size"), _twin("sizes")
    _isfile, _isdir, _du = _twin("isfile"), _twin("isdir"), _twin("du")
    _find, _glob, _expand_path = _twin("find"), _twin("glob"), _twin("expand_path")
    _pipe, _pipe_file, _touch = _twin("pipe"), _twin("pipe_file"), _twin("touch")
    _get, _get_file = _twin("get"), _twin("get_file")
    _put, _put_file = _twin("put"), _twin("put_file")
    _copy, _cp_file = _twin("copy"), _twin("cp_file")
    _mv, _mv_file = _twin("mv"), _twin("mv_file")
    _rm, _rm_file, _rmdir = _twin("rm"), _twin("rm_file"), _twin("rmdir")
    _mkdir, _makedirs = _twin("mkdir"), _twin("makedirs")
    _ls = _twin("ls")

    async def _walk(self, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        steps = self.walk(*args, **kwargs)
        while step := await _run(partial(next, steps, None)):
            yield step

    async def _cat_file(
        self, path: Any, start: int | None = None, end: int | None = None, **kwargs: Any
    ) -> Any:
        """Await `cat_file`."""
        data = None if kwargs else self._in_memory(path, start, end)
        if data is None:
            return await _run(partial(self.cat_file, path, start, end, **kwargs))
        return data

    async def open_async(self, path: Any, mode: str = "rb", **kwargs: Any) -> AsyncFile:
        if "b" not in mode:
            raise ValueError(f"an asynchronous file is binary, so the mode cannot be {mode!r}")
        return AsyncFile(await _run(partial(self.open, path, mode, **kwargs)))

    @property
    def loop(self) -> Any:
        """fsspec's own loop, for code that calls `fsspec.asyn.sync(fs.loop, ...)`."""
        from fsspec.asyn import get_loop

        return get_loop()

    def _in_memory(self, path: Any, start: int | None, end: int | None) -> bytes | None:
        """The slice, if a fresh stat and one resident block hold it. Never waits for I/O.

        Going to another thread and back takes several times as long as this does.
        """
        store = self._store
        name, revision = self._locate(path)
        known = store.recall(name, revision)
        if known is None or known.stat.is_dir or store.local:
            return None
        version = Version(store, known.stat, revision)
        start, end = resolve((start, end), version.size)
        data = store.blocks.peek(version, start, end - start) if start < end else None
        if data is None:
            return None
        # The block may have come in for a partial read, which no checksum covers.
        if len(data) == version.size and version.stat.checksum:
            try:
                version.verifier_for(version.stat.checksum).feed(0, data)
            except ChecksumError:
                return None
        store.counters.stat_hits += 1
        return data
