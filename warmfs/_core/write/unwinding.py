"""Tells a deliberate `close()` from one that an exception or the garbage collector caused.

Wrappers such as `TextIOWrapper` and fsspec's `OpenFile` answer both with a plain `close()`, so only
the call stack shows the difference.
"""

import dis
import sys
from types import FrameType
from typing import Literal, NamedTuple

_WITH_EXCEPT_START = dis.opmap["WITH_EXCEPT_START"]


class Caller(NamedTuple):
    """One call of a finaliser, or of an `__exit__` that was given an exception."""

    reason: Literal["finaliser", "exception"]
    frame: FrameType
    """That call's own frame. Its `id` would not do, since the next call is likely to reuse it."""


def unclean_caller() -> Caller | None:
    """The nearest finaliser, or `__exit__` to which a `with` statement is passing an exception."""
    handling = sys.exception() is not None
    callee = sys._getframe(1)
    while frame := callee.f_back:
        if _is_finaliser(frame):
            return Caller("finaliser", frame)
        if handling and _is_unwinding(frame):
            return Caller("exception", callee)
        callee = frame
    return None


def dropped_by_exception(opened_under: Caller | None) -> bool:
    """From a file's finaliser: whether an exception is why nobody holds the file any more.

    A traceback keeps the variables of the functions that failed, so their files are dropped when
    the exception's handler ends.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame and not (opened_under and frame is opened_under.frame):
        if _is_unwinding(frame) or _is_ending_handler(frame):
            return True
        frame = frame.f_back
    return False


def exiting_by_exception() -> bool:
    """Whether an uncaught exception is ending the program. At a prompt, none does."""
    return hasattr(sys, "last_value") and not hasattr(sys, "ps1")


def unwinding_through(package: str) -> bool:
    """Whether only `package` and `ExitStack` stand between warmfs and a failing `with`."""
    frame: FrameType | None = sys._getframe(1) if sys.exception() else None
    packages = set()
    while frame and not _is_unwinding(frame):
        packages.add(frame.f_globals.get("__name__", "").partition(".")[0])
        frame = frame.f_back
    return frame is not None and packages - {"contextlib", "warmfs"} == {package}


def _is_unwinding(frame: FrameType) -> bool:
    return frame.f_code.co_code[frame.f_lasti] == _WITH_EXCEPT_START


def _is_ending_handler(frame: FrameType) -> bool:
    """A handler ends with POP_EXCEPT. With `as error`, `error = None; del error` follows.

    The instruction that loads the None has different names in different versions of Python.
    """
    operations, index = frame.f_code.co_code[::2], frame.f_lasti // 2
    before = _names(operations[max(index - 4, 0) : index])
    current, *after = _names(operations[index : index + 4]) or [""]
    return current == "POP_EXCEPT" or (
        before[-2:-1] == ["POP_EXCEPT"] and "".join(after).startswith("DELETE_")
    )


def _names(operations: bytes) -> list[str]:
    return [dis.opname[each] for each in operations if each != dis.EXTENDED_ARG]


def _is_finaliser(frame: FrameType) -> bool:
    name = frame.f_code.co_name
    if name != "close":
        return name == "__del__"
    # The finaliser of `io.IOBase` has no frame, but marks the object before it calls `close`.
    return getattr(frame.f_locals.get("self"), "__dict__", {}).get("_finalizing") is True
