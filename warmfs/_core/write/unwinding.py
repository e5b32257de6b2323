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
    reason: Literal["finaliser", "exception"]
    frame: int


def unclean_caller() -> Caller | None:
    """The nearest finaliser, or `with` statement that is passing an exception to `__exit__`."""
    handling = sys.exception() is not None
    frame = sys._getframe(1).f_back
    while frame:
        if _is_finaliser(frame):
            return Caller("finaliser", id(frame))
        if handling and _is_unwinding(frame):
            return Caller("exception", id(frame))
        frame = frame.f_back
    return None


def unwinding_through(package: str) -> bool:
    """Whether only `package` and `ExitStack` stand between the caller and a failing `with`."""
    frame = sys._getframe(1).f_back if sys.exception() else None
    packages = set()
    while frame and not _is_unwinding(frame):
        packages.add(frame.f_globals.get("__name__", "").partition(".")[0])
        frame = frame.f_back
    return frame is not None and packages - {"contextlib"} == {package}


def _is_unwinding(frame: FrameType) -> bool:
    return frame.f_code.co_code[frame.f_lasti] == _WITH_EXCEPT_START


def _is_finaliser(frame: FrameType) -> bool:
    name = frame.f_code.co_name
    if name != "close":
        return name == "__del__"
    # The finaliser of `io.IOBase` has no frame, but marks the object before it calls `close`.
    return getattr(frame.f_locals.get("self"), "__dict__", {}).get("_finalizing") is True
