"""A sampler that fetches the files of its indices before the dataset reads them.

A sampler runs in the main process. Fetching there serves a dataset that is read there too, or
whose workers share the cache. Other workers have a cache each, so their indices carry the files'
names, and a batch's files are all requested as it arrives in its worker.
"""

import math
import multiprocessing
import operator
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple, Self, SupportsIndex

from torch.utils.data import Sampler

from warmfs._core.read.slices import Bounds
from warmfs._core.runtime import runtime
from warmfs.front._entry import Resolver
from warmfs.torch._ahead import WHOLE, Lookahead
from warmfs.torch._epochs import State
from warmfs.torch._files import File, Options, as_text, file_at

# At 30 ms a round trip, this is enough for 4,000 files a second. Many more would wait for so long
# that their versions had to be checked again.
_MOST_AHEAD = 128
# A `DataLoader` sends its first indices to its workers at once, if it has any.
_SENDING_SECONDS = 0.5

_Slice = tuple[File, Bounds]


def prefetching(
    sampler: Iterable[Any], url_of: Callable[[Any], Any], *, storage_options: Options = None
) -> "Sampler[Any]":
    """Wrap a sampler, so that the file of each index is fetched shortly before it is read.

    `url_of(index)` gives a URL, `(url, start, end)` for a slice, a list of those, or None. The
    dataset must read through warmfs, with the same credentials. `sampler` may be a batch sampler.

    The result yields the same indices. It has the sampler's `len` and `set_epoch`, and a
    `state_dict` and `load_state_dict` for resuming.
    """
    if not isinstance(sampler, Iterable):
        raise TypeError(f"sampler must be iterable, not {type(sampler).__name__}")
    if not callable(url_of):
        raise TypeError(f"url_of must be callable, not {type(url_of).__name__}")
    return _Prefetching(sampler, url_of, storage_options)


class _Drawn(NamedTuple):
    item: Any
    """An index, or a batch of them."""
    state: State
    """What the sampler's state was just after it gave this."""
    files: int
    """How many are being fetched for it here."""


class _Prefetching(Sampler[Any]):
    def __init__(self, sampler: Iterable[Any], url_of: Callable[[Any], Any], options: Options):
        self.sampler = sampler
        self._url_of, self._resolver = url_of, Resolver(options)
        self._route = _Route()
        self._state: State | None = None
        self._loaded: State | None = None

    def __len__(self) -> int:
        return len(self.sampler)  # type: ignore[arg-type]

    def set_epoch(self, epoch: int) -> None:
        # A batch sampler has none of its own.
        for sampler in (self.sampler, getattr(self.sampler, "sampler", None)):
            if (method := getattr(sampler, "set_epoch", None)) is not None:
                return method(epoch)  # type: ignore[no-any-return]

    def state_dict(self) -> State:
        """As of the last index that was handed out, though the sampler itself is further on."""
        return dict(self._loaded or self._state or self._snapshot(None, 0))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if not isinstance(state, Mapping) or state.keys() != {"sampler", "iterator", "yielded"}:
            raise ValueError("this is not the state of a prefetching sampler")
        _load(self.sampler, state["sampler"])
        self._loaded = dict(state)

    def __iter__(self) -> Iterator[Any]:
        loaded, self._loaded = self._loaded, None
        items, count = iter(self.sampler), 0
        if loaded:
            count = loaded["yielded"]
            _load(items, loaded["iterator"])
            if loaded["sampler"] is None and loaded["iterator"] is None:
                deque(islice(items, count), maxlen=0)
        self._state = loaded or self._snapshot(items, 0)
        return self._hand_out(items, count)

    def _hand_out(self, items: Iterator[Any], count: int) -> Iterator[Any]:
        lookahead, route = Lookahead(_MOST_AHEAD), self._route
        waiting: deque[_Drawn] = deque()
        files = 0
        route.begin()
        for number, item in enumerate(items, count + 1):
            state, slices = self._snapshot(items, number), []
            if here := route.is_here():
                indices = item if isinstance(item, list) else [item]
                slices = [each for index in indices for each in self._slices(index)]
                for file, bounds in slices:
                    lookahead.fetch(file, bounds)
            elif isinstance(item, list):
                item = [self._with_slices(index) for index in item]
            else:
                item = self._with_slices(item)
            waiting.append(_Drawn(item, state, max(len(slices), 1)))
            files += waiting[-1].files
            while waiting and (not here or files - waiting[0].files >= lookahead.files):
                item, self._state, handed = waiting.popleft()
                files -= handed
                yield item
        for item, self._state, _ in waiting:
            yield item

    def _snapshot(self, items: object, count: int) -> State:
        return {"sampler": _save(self.sampler), "iterator": _save(items), "yielded": count}

    def _slices(self, index: Any) -> list[_Slice]:
        found, slices = self._url_of(index), list[_Slice]()
        for target in [] if found is None else found if isinstance(found, list) else [found]:
            if not isinstance(target, tuple):
                slices.append((file_at(self._resolver, as_text(target)), WHOLE))
            elif len(target) == 3:
                start, end = (None if at is None else operator.index(at) for at in target[1:])
                slices.append((file_at(self._resolver, as_text(target[0])), (start, end)))
            else:
                raise TypeError(f"url_of gave a tuple of {len(target)}, not (url, start, end)")
        return slices

    def _with_slices(self, index: Any) -> Any:
        try:
            return _Index(index, self._slices(index), self._route)
        except _NotAnInteger:
            warnings.warn(
                f"an index of type {type(index).__name__} cannot tell a DataLoader's worker what "
                "to prefetch: set WARMFS_SHARED=1",
                stacklevel=2,
            )
            return index


class _Route:
    """Finds out whether fetching in this process serves the dataset's readers."""

    def __init__(self) -> None:
        self.sent = False
        """An index has gone to another process."""
        self._here_from = math.inf

    def begin(self) -> None:
        """A `DataLoader` starts its workers before it draws its first index."""
        has_children = bool(multiprocessing.active_children())
        # The children may belong to another loader. That shows only when some time has passed and
        # no index has been sent to them.
        self._here_from = time.monotonic() + _SENDING_SECONDS if has_children else -math.inf
        self.sent &= has_children

    def is_here(self) -> bool:
        if runtime.caches.blocks.shared:
            return True
        return not self.sent and time.monotonic() >= self._here_from


class _NotAnInteger(Exception):
    pass


class _Index(int):
    """An index that turns back into the original when it is unpickled, and starts its fetches."""

    _original: Any
    _slices: list[_Slice]
    _route: _Route

    def __new__(cls, original: Any, slices: list[_Slice], route: _Route) -> Self:
        try:
            self = super().__new__(cls, operator.index(original))
        except TypeError:
            raise _NotAnInteger from None
        self._original, self._slices, self._route = original, slices, route
        return self

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        self._route.sent = True
        return _arrive, (self._original, self._slices)


def _arrive(index: Any, slices: list[_Slice]) -> Any:
    lookahead = Lookahead(1)
    for file, bounds in slices:
        lookahead.fetch(file, bounds)
    return index


def _save(thing: Any) -> Any:
    has_state = hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")
    return thing.state_dict() if has_state else None


def _load(thing: Any, state: Any) -> None:
    if state is not None:
        thing.load_state_dict(state)
