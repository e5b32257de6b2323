"""fsspec's coroutines, each awaiting its synchronous twin on warmfs's own threads.

asyncio's default pool has a few threads per core, which would cap zarr at a handful of requests.
There is no event loop of our own, so there is none to hang after a fork.
"""

from collections.abc import AsyncIterator, Callable, Coroutine
from functools import partial
from typing import Any

from warmfs._pool import Pool
from warmfs.front._filesystem import SyncFileSystem

_pool = Pool("warmfs-async", 128)


async def _run(call: Callable[[], Any]) -> Any:
    import asyncio

    return await asyncio.wrap_future(_pool.submit(call))


def _twin(name: str) -> Callable[..., Coroutine[Any, Any, Any]]:
    async def coroutine(self: SyncFileSystem, *args: Any, **kwargs: Any) -> Any:
        return await _run(partial(getattr(self, name), *args, **kwargs))

    coroutine.__name__ = coroutine.__qualname__ = f"_{name}"
    coroutine.__doc__ = f"Await `{name}`."
    return coroutine


class AsyncFace(SyncFileSystem):
    async_impl = True

    _cat, _cat_file, _cat_ranges = _twin("cat"), _twin("cat_file"), _twin("cat_ranges")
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
