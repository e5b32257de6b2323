"""Tells when a call has interrupted another warmfs call on the same thread.

A signal handler or a finaliser runs between any two bytecodes, so the call that it interrupted may
hold a lock, or own a request that others wait for. That call cannot go on until the handler
returns. A re-entrant lock is no help, since the state that it guards may be half changed.

So each thread counts the entry points that it is inside. Shared locks and shared requests are used
only inside an entry point, and entry points do not call one another. A count above one then means
re-entry, and such a call uses nothing shared: it takes no lock, joins no request and bypasses the
caches. Counting too much is safe, and only makes a call slower.
"""

import threading
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

from warmfs._util.fork import watch_callers_thread_end

P = ParamSpec("P")
R = TypeVar("R")


class _Calls(threading.local):
    depth = 0

    def __init__(self) -> None:
        watch_callers_thread_end()  # This runs once on each thread that enters warmfs.


calls = _Calls()
"""`calls.depth` is the number of entry points that this thread is inside."""


def entry_point(function: Callable[P, R]) -> Callable[P, R]:
    """Count the thread as inside warmfs while `function` runs. It must not be a generator."""

    @wraps(function)
    def counted(*arguments: P.args, **keywords: P.kwargs) -> R:
        depth = calls.depth
        try:
            calls.depth = depth + 1
            return function(*arguments, **keywords)
        finally:
            calls.depth = depth

    return counted


def outside_entry_point(function: Callable[P, R], *arguments: P.args, **keywords: P.kwargs) -> R:
    """Call something that has entry points of its own. The caller must hold nothing shared."""
    depth = calls.depth
    try:
        calls.depth = max(depth - 1, 0)
        return function(*arguments, **keywords)
    finally:
        calls.depth = depth


def is_reentered() -> bool:
    """Whether the entry point that this thread is inside has interrupted another."""
    return calls.depth > 1
