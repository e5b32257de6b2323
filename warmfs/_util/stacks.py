"""Looks at the stacks of other threads."""

import gc
import sys
from types import FrameType


def current_frames() -> dict[int, FrameType]:
    """`sys._current_frames()`, with the garbage collector off.

    Python 3.11 holds the lock on its list of threads during that call, and may collect garbage in
    it. If a finaliser then releases the GIL to a thread that needs that lock, both wait for ever.
    """
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        return sys._current_frames()
    finally:
        if was_enabled:
            gc.enable()
