"""Whatever warmfs would only have printed fails the run."""

import logging
import os
import sys
import threading
import traceback
import warnings

from tests.soak.actor import GivingUp
from tests.soak.history import Violation


def report_complaints(journal, signals):
    def report(text):
        journal.add(Violation("unexpected error", f"in process {os.getpid()}: {text}"))

    def report_exception(event):
        report("".join(traceback.format_exception(event.exc_value)))

    def report_unraisable(event):
        if not signals.excuse(event.exc_value):
            report_exception(event)

    def report_log(record):
        # The warning that a write was given up is due, if it really was.
        given_up = isinstance(sys.exception(), GivingUp | KeyboardInterrupt | SystemExit)
        if not (given_up and "closed by an exception" in record.msg):
            report(record.getMessage())

    handler = logging.Handler(logging.WARNING)
    handler.emit = report_log
    logging.getLogger("warmfs").addHandler(handler)
    sys.unraisablehook, threading.excepthook = report_unraisable, report_exception
    warnings.showwarning = lambda message, *rest: report(message)
    warnings.filterwarnings("ignore", ".* was never (closed|committed)")
    warnings.filterwarnings("ignore", ".* use of fork", DeprecationWarning)
    warnings.filterwarnings("ignore", "the shared cache is too small")  # It is so on purpose.
