"""Acts when an object is freed, without running any Python code.

Python runs signal handlers inside a finaliser that is written in Python, as `weakref.finalize` is,
and drops what they raise there. A Ctrl-C, or a handler's `sys.exit`, would be lost.
"""

import os
import weakref
from collections.abc import Callable
from functools import partial
from itertools import starmap

# A weak reference calls back only if it is itself still alive.
_references: dict[object, weakref.ref[object]] = {}
_names: dict[int, str] = {}


def when_freed(owner: object, function: Callable[..., object], *arguments: object) -> None:
    """Call `function(*arguments)` when `owner` is freed. It must be C code, and must not raise."""
    key = object()
    calls = zip(map(_references.pop, [key]), starmap(function, [arguments]), strict=True)
    # `next` makes both calls. It takes the callback's argument for its default, and ignores it.
    _references[key] = weakref.ref(owner, partial(next, calls))


def random_name(owner: object) -> str:
    """A name that this very object keeps for life, and that no other ever gets.

    Raises `TypeError` if the object allows no weak reference.
    """
    if id(owner) not in _names:
        when_freed(owner, _names.pop, id(owner), None)
    return _names.setdefault(id(owner), os.urandom(16).hex())
