"""Runs a handler between two bytecodes, as a signal or a finaliser would."""

import _thread
import gc
import itertools
import signal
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


class _Signals:
    """Indexing raises a signal. Unlike a call, it gives Python no occasion to run the handler."""

    __getitem__ = _thread.interrupt_main


def run_with_signals(handler, work):
    """Return `work()`, and call `handler(frame)` wherever Python can run a signal handler in it.

    The signal is real, and is raised again as each handler ends, until one raises an exception.
    """
    signals, running = _Signals(), True

    def handle(number, frame):
        if running:
            handler(frame)
            signals[number]

    previous = signal.signal(signal.SIGUSR1, handle)
    try:
        signals[signal.SIGUSR1]
        return work()
    finally:
        running = False
        signal.signal(signal.SIGUSR1, previous)


def run_with_finalisers(handler, work):
    """Return `work()`, and call `handler(frame)` wherever the collector can run, on any thread."""

    def collecting(phase, info):
        if phase == "start":
            handler(sys._getframe().f_back)
        else:
            ballast.append([[], []])  # So that the very next allocation is over the threshold.

    thresholds, ballast = gc.get_threshold(), []
    gc.callbacks.append(collecting)
    gc.set_threshold(1, 1 << 30, 1 << 30)
    try:
        return work()
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(collecting)
