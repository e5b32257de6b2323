"""fsspec's coroutines. Each runs the synchronous method of its name on warmfs's own threads.

asyncio's default pool has a few threads per core, which would cap zarr at a handful of requests.
There is no event loop of our own, so there is none to hang after a fork.
"""

import operator
import threading
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import suppress
from errno import ECANCELED
from functools import partial
from typing import Any, Self

from warmfs._core.read.slices import resolve
from warmfs._core.read.version import Version
from warmfs._core.requests.scheduler import run_quietly
from warmfs._util.pool import Pool
from warmfs.front._fsspec.base import BaseFileSystem

_pool = Pool("warmfs-async", 128)


async def run_on_pool(call: Callable[[], Any]) -> Any:
    import asyncio

    # `asyncio.wrap_future` does the same through a second future, which slows small reads down.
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


def awaitable(name: str) -> Callable[..., Coroutine[Any, Any, Any]]:
    """A coroutine method that runs the method `name` on the pool."""

    async def coroutine(self: BaseFileSystem, *args: Any, **kwargs: Any) -> Any:
        return await run_on_pool(partial(getattr(self, name), *args, **kwargs))

    coroutine.__name__ = coroutine.__qualname__ = f"_{name}"
    coroutine.__doc__ = f"Await `{name}`."
    return coroutine


class AsyncFile:
    """What `open_async` returns. One task at a time may use it.

    A call that is cancelled cannot be stopped on its thread. So this object keeps the position,
    and moves it only when a read has reached its caller.
    """

    def __init__(self, file: Any) -> None:
        self._file = file
        self._position = file.tell() if file.readable() else None
        self._cancelled_write = False
        self._in_use = threading.Lock()  # A cancelled call may still be using the file.

    def __getattr__(self, name: str) -> Any:
        if name not in ("closed", "mode", "path", "size"):
            raise AttributeError(f"an asynchronous file has no attribute {name!r}")
        return getattr(self._file, name)

    def tell(self) -> Any:
        return self._file.tell() if self._position is None or self.closed else self._position

    def seek(self, loc: int, whence: int = 0) -> Any:
        if self._position is None or self.closed or whence not in (0, 1, 2):
            return self._file.seek(loc, whence)
        position = operator.index(loc) + (self._size() if whence == 2 else whence * self._position)
        if position < 0:
            raise ValueError(f"negative seek position {position}")
        self._position = position
        return position

    async def read(self, length: int = -1) -> Any:
        position = self._position

        def read() -> Any:
            with self._in_use:
                if position is not None:
                    self._file.seek(position)
                return self._file.read(length)

        data = await run_on_pool(read)
        self._position = (position or 0) + len(data)
        return data

    async def write(self, data: Any) -> Any:
        """If this is cancelled, nobody can tell how much was written, so the file is discarded."""
        import asyncio

        self._check_no_write_was_cancelled()
        try:
            return await run_on_pool(partial(self._file.write, data))
        except asyncio.CancelledError as error:
            self._cancelled_write = True
            _pool.start(partial(run_quietly, partial(self._file.__exit__, type(error), None, None)))
            raise

    def _check_no_write_was_cancelled(self) -> None:
        if self._cancelled_write:
            raise OSError(ECANCELED, "a write was cancelled, so the file has been discarded")

    def _size(self) -> Any:
        if hasattr(self._file, "size"):
            return self._file.size
        with self._in_use:  # A decompressor has to read to the end.
            return self._file.seek(0, 2)

    async def close(self) -> None:
        self._check_no_write_was_cancelled()
        await run_on_pool(self._file.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: Any) -> None:
        if exception[0] is None:
            self._check_no_write_was_cancelled()
        await run_on_pool(partial(self._file.__exit__, *exception))


class AsyncMethods(BaseFileSystem):
    async_impl = True

    _cat, _cat_ranges = awaitable("cat"), awaitable("cat_ranges")
    _info, _exists, _size, _sizes = (
        awaitable("info"),
        awaitable("exists"),
        awaitable("size"),
        awaitable("sizes"),
    )
    _isfile, _isdir, _du = awaitable("isfile"), awaitable("isdir"), awaitable("du")
    _find, _glob, _expand_path = awaitable("find"), awaitable("glob"), awaitable("expand_path")
    _pipe, _pipe_file, _touch = awaitable("pipe"), awaitable("pipe_file"), awaitable("touch")
    _get, _get_file = awaitable("get"), awaitable("get_file")
    _put, _put_file = awaitable("put"), awaitable("put_file")
    _copy, _cp_file = awaitable("copy"), awaitable("cp_file")
    _mv, _mv_file = awaitable("mv"), awaitable("mv_file")
    _rm, _rm_file, _rmdir = awaitable("rm"), awaitable("rm_file"), awaitable("rmdir")
    _mkdir, _makedirs = awaitable("mkdir"), awaitable("makedirs")
    _ls = awaitable("ls")

    async def _walk(self, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        steps = self.walk(*args, **kwargs)
        while step := await run_on_pool(partial(next, steps, None)):
            yield step

    async def _cat_file(
        self, path: Any, start: Any = None, end: int | None = None, *more: Any, **kwargs: Any
    ) -> Any:
        """Await `cat_file`."""
        plain = not (kwargs or more or type(start) is str)
        data = self._in_memory(path, start, end) if plain else None
        if data is None:
            return await run_on_pool(partial(self.cat_file, path, start, end, *more, **kwargs))
        return data

    async def open_async(self, path: Any, mode: str = "rb", **kwargs: Any) -> AsyncFile:
        """Open a binary file whose `read`, `write` and `close` are coroutines."""
        if "b" not in mode:
            raise ValueError(f"an asynchronous file is binary, so the mode cannot be {mode!r}")
        return AsyncFile(await run_on_pool(partial(self.open, path, mode, **kwargs)))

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
        if known is None or known.stat.is_dir or store.local or store.has_seen_change(name):
            return None
        version = Version(store, known.stat, revision)
        start, end = resolve((start, end), version.size)
        # A whole read of anything larger is verified as it is read, which may take a request.
        if start == end or (end - start == version.size and not version.arrives_whole):
            return None
        if (data := store.blocks.peek(version, start, end - start)) is None:
            return None
        store.counters.stat_hits += 1
        return data
