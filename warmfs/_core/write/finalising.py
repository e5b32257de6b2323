"""Helps to end a write that its owner never closed, from a finaliser or at exit."""

import _thread
import gc
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from typing import Any

from warmfs._util.fork import watch_thread_end
from warmfs._util.latch import Latch

_WAIT_SECONDS = 5.0


def run_on_own_thread(work: Callable[[], object]) -> None:
    """Run `work`, and wait a few seconds for it.

    The garbage collector can interrupt code that holds a lock which `work` needs. On a thread of
    its own, `work` then merely waits until that code goes on.
    """
    done = Latch()

    def run() -> None:
        try:
            work()
        finally:
            done.set()

    def on_thread() -> None:
        watch_thread_end()
        run()

    try:
        if sys.is_finalizing():
            raise RuntimeError
        _thread.start_new_thread(on_thread, ())
    except RuntimeError:
        run()
    done.wait(_WAIT_SECONDS)


_after_collection: deque[Callable[[], object]] = deque()


def after_collection(work: Callable[[], object]) -> None:
    """From a finaliser that the cycle collector called: run `work` when the others have run."""
    _after_collection.append(work)
    if _on_collection not in gc.callbacks:
        gc.callbacks.append(_on_collection)


def _on_collection(phase: str, info: object) -> None:
    if phase == "stop":
        gc.callbacks.remove(_on_collection)  # It would slow every collection down.
        while _after_collection:
            run_on_own_thread(_after_collection.popleft())


class Wrappers:
    """The live objects that wrap files, such as text wrappers, compressors and archives.

    They hold bytes back until they are closed. Python would see to that by finalising them, but
    only late in its exit, when nothing can be sent any more.
    """

    def __init__(self) -> None:
        self._holders: defaultdict[int, list[Any]] = defaultdict(list)
        objects = gc.get_objects()
        kinds = {id(type(each)): type(each) for each in objects}  # A class may have no hash.
        wrapping = {key for key, kind in kinds.items() if _may_wrap(kind)}
        for each in objects:
            if id(type(each)) in wrapping:
                for held in _attributes(each):
                    self._holders[id(held)].append(each)

    def close(self, file: object) -> None:
        """Close those around `file` that would close themselves, from the outside in."""
        for wrapper in self._around(file, {id(file)}):
            if hasattr(type(wrapper), "__del__"):
                wrapper.close()

    def _around(self, inner: object, seen: set[int]) -> Iterator[Any]:
        for holder in self._holders.get(id(inner), ()):
            # An object's own buffer may refer back to it, as a `GzipFile`'s does.
            if id(holder) not in seen and not self._holds(inner, holder, set()):
                seen.add(id(holder))
                yield from self._around(holder, seen)
                yield holder

    def _holds(self, outer: object, inner: object, seen: set[int]) -> bool:
        seen.add(id(inner))
        return any(
            holder is outer or (id(holder) not in seen and self._holds(outer, holder, seen))
            for holder in self._holders.get(id(inner), ())
        )


def _may_wrap(kind: type) -> bool:
    """Whether objects of this class may wrap a file.

    Generators count too. Closing one that is inside a file's `with` block discards the file.
    """
    names = {name for base in kind.__mro__ for name in vars(base)}
    return "close" in names and not names.isdisjoint(("__del__", "write"))


def _attributes(holder: object) -> Iterator[object]:
    for held in gc.get_referents(holder):
        yield from list(held.values()) if type(held) is dict else (held,)
