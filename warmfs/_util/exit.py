"""Work for the very end of the interpreter's exit."""

import atexit
import threading
from collections.abc import Callable


class _Last:
    """`atexit` lets go of its arguments only when every handler has run."""

    def __init__(self, work: Callable[[], object]) -> None:
        self._work = work

    def __del__(self) -> None:
        if not threading.main_thread().is_alive():  # Otherwise someone has cleared the handlers.
            self._work()


def after_exit_handlers(work: Callable[[], object]) -> None:
    """Run `work` after all `atexit` handlers, also those registered earlier, which run later."""
    atexit.register(id, _Last(work))
