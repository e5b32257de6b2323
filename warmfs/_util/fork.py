"""Makes fork safe: waits for imports before it, and resets locks and threads in the child."""

import os
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import FrameType
from typing import Protocol

from warmfs._util.stacks import current_frames

# How long a fork waits for an import, which may itself be waiting for the thread that forks.
_IMPORT_TIMEOUT_SECONDS = 10.0
# How long an import waits for a fork, in which another library's hook may be waiting for a lock
# that the importing thread holds.
_FORK_TIMEOUT_SECONDS = 1.0

# The threads that are about to fork, and those inside a `late_import`.
_forking: set[int] = set()
_importing: set[int] = set()


class _Resettable(Protocol):
    def _after_fork(self) -> None:
        """Replace locks and forget work in flight: its threads do not exist in the child."""


# Keyed by id, since some members are unhashable or compare by value. A `WeakValueDictionary` would
# run Python code when a member is freed, and a `KeyboardInterrupt` that lands there is lost.
_members: dict[int, weakref.ref[_Resettable]] = {}


def reset_after_fork(member: _Resettable) -> None:
    """Call `member._after_fork()` in every forked child, for as long as `member` lives."""
    _members[id(member)] = weakref.ref(member, partial(_members.pop, id(member)))


def _live_members() -> list[_Resettable]:
    return [member for ref in _members.copy().values() if (member := ref()) is not None]


@contextmanager
def late_import() -> Iterator[None]:
    """Put this around an import inside a function. It delays the import while a thread forks."""
    give_up, me = time.monotonic() + _FORK_TIMEOUT_SECONDS, threading.get_ident()
    try:
        _importing.add(me)
        while _forking - {me} and time.monotonic() < give_up:
            _importing.discard(me)
            time.sleep(0.002)
            _importing.add(me)
        yield
    finally:
        _importing.discard(me)


def _is_importing_for_us(frame: FrameType | None) -> bool:
    importing = False
    while frame:
        if importing and str(frame.f_globals.get("__name__")).partition(".")[0] == "warmfs":
            return True
        importing |= frame.f_code.co_filename == "<frozen importlib._bootstrap>"
        frame = frame.f_back
    return False


def _wait_for_imports() -> None:
    """Before a fork, wait until no other thread is importing a module for warmfs.

    A child would inherit the half-imported module with its lock taken, and hang when it needs it.

    warmfs imports modules at their first use, also on its own threads, and so do the libraries that
    find credentials. A lock would cover only our own import statements, so this looks at the
    threads' stacks. Other hooks run between that look and the fork, and `late_import` keeps our
    imports from starting then.
    """
    give_up, me = time.monotonic() + _IMPORT_TIMEOUT_SECONDS, threading.get_ident()
    _forking.add(me)
    while time.monotonic() < give_up and any(
        thread in _importing or _is_importing_for_us(frame)
        for thread, frame in current_frames().items()
        if thread != me
    ):
        time.sleep(0.002)


def _after_fork_in_child() -> None:
    _forking.clear()
    _importing.clear()
    for member in _live_members():
        member._after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_wait_for_imports,
        after_in_parent=lambda: _forking.discard(threading.get_ident()),
        after_in_child=_after_fork_in_child,
    )
