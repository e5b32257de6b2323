"""Runs a handler between two bytecodes, as a signal or a finaliser would."""

import itertools
import sys


def run_with_handler(step, handler, work, files):
    """Call `handler` before the `step`th bytecode that `work` runs in files with these endings.

    Returns whether `work` got that far.
    """
    steps, reached = itertools.count(), []

    def trace(frame, event, argument):
        if not frame.f_code.co_filename.endswith(files):
            return None
        frame.f_trace_opcodes = True
        if event == "opcode" and next(steps) == step:
            reached.append(True)
            handler()
        return trace

    previous = sys.gettrace()
    sys._getframe().f_trace_opcodes = True  # Python 3.12 needs this before `settrace`.
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(previous)
    return bool(reached)


def interrupt():
    raise KeyboardInterrupt
