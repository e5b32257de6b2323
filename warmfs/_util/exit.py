"""Work for the very end of the interpreter's exit."""

import atexit
import threading
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack


class _AfterHandlers:
    """Runs the work in its finaliser, since `atexit` frees its arguments after all handlers."""

    def __init__(self, works: deque[Callable[[], object]]) -> None:
        self._works = works

    def __del__(self) -> None:
        if not threading.main_thread().is_alive():  # Otherwise someone has cleared the handlers.
            with ExitStack() as stack:
                for work in self._works:
                    stack.callback(work)


_works: deque[Callable[[], object]] = deque()  # They run from right to left.
atexit.register(id, _AfterHandlers(_works))


def after_exit_handlers(work: Callable[[], object], *, last: bool = False) -> None:
    """Run `work` after all `atexit` handlers, even those that were registered before this call.

    `last` puts it after the other work too, which may depend on what this shuts down.
    """
    (_works.appendleft if last else _works.append)(work)
