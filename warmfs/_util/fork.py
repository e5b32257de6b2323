"""Lets objects that hold locks or threads start afresh in a forked child."""

import _imp
import os
import sys
import threading
import time
import weakref
from contextlib import suppress
from functools import partial
from types import FrameType
from typing import Protocol

# The import may itself be waiting for the thread that forks.
_IMPORT_PATIENCE_SECONDS = 10.0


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


def _reset_members() -> None:
    for member in _live_members():
        member._after_fork()


def _is_importing_for_us(frame: FrameType | None) -> bool:
    importing = False
    while frame:
        if importing and str(frame.f_globals.get("__name__")).partition(".")[0] == "warmfs":
            return True
        importing |= frame.f_code.co_filename == "<frozen importlib._bootstrap>"
        frame = frame.f_back
    return False


def _outwait_imports() -> None:
    """A child inherits a half-imported module with its lock taken, and hangs when it needs it.

    warmfs imports late, also on its own threads, and so do the libraries that find credentials.
    Hence the look at the stacks, where a lock would cover our own import statements only.
    The interpreter's import lock, which the fork takes next anyway, is kept from the last look on:
    other hooks run in between, and a thread could start an import meanwhile.
    """
    give_up, me = time.monotonic() + _IMPORT_PATIENCE_SECONDS, threading.get_ident()
    _imp.acquire_lock()
    while time.monotonic() < give_up and any(
        _is_importing_for_us(frame)
        for thread, frame in sys._current_frames().items()
        if thread != me
    ):
        _imp.release_lock()
        time.sleep(0.002)
        _imp.acquire_lock()


def _allow_imports() -> None:
    with suppress(RuntimeError):  # An interrupt has cut `_outwait_imports` short.
        _imp.release_lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_outwait_imports, after_in_parent=_allow_imports, after_in_child=_allow_imports
    )
    os.register_at_fork(after_in_child=_reset_members)
