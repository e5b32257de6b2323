"""An instance cache that lets go of filesystems that the program has dropped.

fsspec's own keeps every instance for ever, so a service that makes one for each user's token would
keep them all, with their credentials and clients.
"""

import weakref
from collections import deque
from collections.abc import Iterator, MutableMapping
from functools import partial
from typing import Any

from fsspec import AbstractFileSystem

KEPT_INSTANCES = 64
"""So many recent instances stay alive.

Nothing else holds the filesystem between two calls such as `open(url)`, and a new one would have to
log in again.
"""


class _Instances(MutableMapping[str, Any]):
    """The latest instances, and all that are still in use: a transaction relies on finding them."""

    def __init__(self) -> None:
        self._alive: dict[str, weakref.ref[Any]] = {}
        self._latest: deque[Any] = deque(maxlen=KEPT_INSTANCES)

    def __getitem__(self, token: str) -> Any:
        if (instance := self._alive[token]()) is None:
            raise KeyError(token)
        return instance

    def __setitem__(self, token: str, instance: Any) -> None:
        # `WeakValueDictionary`'s callback is written in Python, and could swallow a Ctrl-C.
        self._alive[token] = weakref.ref(instance, partial(self._alive.pop, token))
        self._latest.append(instance)

    def __delitem__(self, token: str) -> None:
        del self._alive[token]

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._alive))

    def __len__(self) -> int:
        return len(self._alive)

    def clear(self) -> None:
        self._alive.clear()
        self._latest.clear()


class BoundedCaching(type(AbstractFileSystem)):  # type: ignore[misc]
    """A metaclass, since fsspec's gives each subclass its `_cache` after all other hooks."""

    def __init__(cls, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        cls._cache = _Instances()
