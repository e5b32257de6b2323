"""Turns Ctrl-C, SIGTERM and SIGHUP into an exception, so that a command can clean up."""

import os
import signal
import threading
from typing import NoReturn

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Stopped(BaseException):
    """A signal ends the command. Not `KeyboardInterrupt`, which click would answer itself."""

    def __init__(self, number: int) -> None:
        self.number = number


def catch_signals() -> None:
    """From now on, the first signal raises `Stopped` in this thread, which must be the main one.

    Any thread may receive a signal, but only the main one runs the handler, and it may be blocked.
    So another thread wakes it, by sending it SIGURG, which does nothing else.
    """
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    main_thread = threading.get_ident()

    def wake() -> None:
        while os.read(reading, 1)[0] not in _SIGNALS:
            pass
        signal.pthread_kill(main_thread, signal.SIGURG)

    signal.signal(signal.SIGURG, lambda *_: None)
    signal.set_wakeup_fd(writing, warn_on_full_buffer=False)
    threading.Thread(target=wake, name="warmfs-signals", daemon=True).start()
    for number in _SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
            signal.signal(number, _stop)


def _stop(number: int, frame: object) -> None:
    restore_signals()  # So a second one does not wait for the cleaning up.
    raise Stopped(number)


def restore_signals() -> None:
    for number in _SIGNALS:
        if signal.getsignal(number) is _stop:
            signal.signal(number, signal.SIG_DFL)


def die_by(number: int) -> NoReturn:
    """End the process by that signal. An exit status would not stop a loop in a shell."""
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    os._exit(128 + number)
