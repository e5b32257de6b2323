"""Makes fork safe: waits for imports and ending threads before it, and resets the child."""

import os
import sys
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
# How long a fork waits for threads to end. That normally takes microseconds.
_END_TIMEOUT_SECONDS = 1.0
# How long a thread waits for a fork, in which another library's hook may be waiting for the thread.
_FORK_TIMEOUT_SECONDS = 1.0
_POLL_SECONDS = 0.002

# The threads that are about to fork, and those inside a `late_import`.
_forking: set[int] = set()
_importing: set[int] = set()
# The native ids of watched threads that have run their last Python code, and may still exist.
_ending: set[int] = set()
_this_thread = threading.local()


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


def _join_between_forks(members: set[int], member: int) -> None:
    """Add `member` to a set that a fork waits for, at a time when no other thread is forking."""
    give_up, me = time.monotonic() + _FORK_TIMEOUT_SECONDS, threading.get_ident()
    members.add(member)
    while _forking - {me} and time.monotonic() < give_up:
        members.discard(member)
        time.sleep(_POLL_SECONDS)
        members.add(member)


@contextmanager
def late_import() -> Iterator[None]:
    """Put this around an import inside a function. It delays the import while a thread forks."""
    me = threading.get_ident()
    try:
        _join_between_forks(_importing, me)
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
    while time.monotonic() < give_up and any(
        thread in _importing or _is_importing_for_us(frame)
        for thread, frame in current_frames().items()
        if thread != me
    ):
        time.sleep(_POLL_SECONDS)


class _ThreadEnd:
    """Kept in thread-local storage, which Python frees as the last thing that a thread does."""

    def __init__(self) -> None:
        self._thread = threading.get_native_id()

    def __del__(self) -> None:
        # After a fork and at exit, the thread that is left frees the storage of the others.
        if self._thread == threading.get_native_id():
            _forget_ended()
            _join_between_forks(_ending, self._thread)


def watch_thread_end() -> None:
    """Keep forks away from the end of this thread, which Python must have started.

    When a thread that has used OpenSSL ends, OpenSSL cleans up after it under a global lock. That
    happens without the GIL and, before Python 3.13, after `join` has returned. A child that
    inherits the taken lock hangs as soon as a new thread uses OpenSSL.
    """
    if not hasattr(_this_thread, "end"):
        _this_thread.end = _ThreadEnd()


def watch_callers_thread_end() -> None:
    """`watch_thread_end`, if `threading` has started this thread.

    A thread of a C library, such as pyarrow's, lives on after Python has freed its storage.
    """
    frame = sys._getframe()
    while frame.f_back:
        frame = frame.f_back
    if frame.f_globals is vars(threading):
        watch_thread_end()


def _forget_ended() -> None:
    """Only Linux shows which threads exist. Elsewhere, each counts as ended at once."""
    for thread in _ending.copy():
        if not os.access(f"/proc/self/task/{thread}", os.F_OK):
            _ending.discard(thread)


def _wait_for_thread_ends() -> None:
    give_up = time.monotonic() + _END_TIMEOUT_SECONDS
    _forget_ended()
    while _ending and time.monotonic() < give_up:
        time.sleep(_POLL_SECONDS)
        _forget_ended()
    _ending.clear()  # An id that is left has gone to a new thread, and would delay every fork.


def _before_fork() -> None:
    _forking.add(threading.get_ident())
    _wait_for_imports()
    _wait_for_thread_ends()


def _after_fork_in_child() -> None:
    _forking.clear()
    _importing.clear()
    _ending.clear()
    for member in _live_members():
        member._after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=lambda: _forking.discard(threading.get_ident()),
        after_in_child=_after_fork_in_child,
    )
