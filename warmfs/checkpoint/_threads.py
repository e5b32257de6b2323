"""The threads on which a checkpoint's small requests run side by side."""

import importlib
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from typing import TypeVar

from warmfs._util.pool import Pool, Task

T = TypeVar("T")
Item = TypeVar("Item")

_THREADS = 32
_POOL = Pool("warmfs-checkpoint", _THREADS)


def while_importing(module: str, request: Callable[[], T]) -> T:
    """Return `request()`, and use the wait to import a module that is likely to be needed."""
    if module in sys.modules:
        return request()
    answer = _POOL.submit(request)
    with suppress(ImportError):  # Whoever needs it will say so.
        importlib.import_module(module)
    return answer.result()


def in_background(job: Callable[[], T]) -> Task[T]:
    return _POOL.submit(job)


def in_parallel(function: Callable[[Item], T], items: Collection[Item]) -> Iterator[T]:
    return _POOL.map(function, items, 4 * _THREADS) if len(items) > 1 else map(function, items)
