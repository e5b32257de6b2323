"""What SIGINT and SIGTERM do to a worker's main thread. The conductor sends them at random."""

import os
import signal
import traceback

import warmfs
from tests.soak.actor import Actor
from tests.soak.history import Violation

_PACKAGE = os.path.dirname(warmfs.__file__) + os.sep


def is_inside_warmfs(frame):
    while frame and not frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    return frame is not None


def may_raise_in(frame):
    """Python drops what is raised in a finaliser. warmfs has one, which aborts a dropped write."""
    callers = (each.f_code.co_qualname for each, _ in traceback.walk_stack(frame))
    return is_inside_warmfs(frame) and "WriteFile.__del__" not in callers


class Signals:
    """A signal counts only inside warmfs, since the soak's own records could not bear one."""

    def __init__(self, journal):
        self._journal = journal
        self._handler = None
        """The actor that SIGTERM runs. None between steps, and while it runs."""
        self._interruptible = False
        self._raised = []
        """Where each `KeyboardInterrupt` of this step was raised."""
        self.exit = None
        """The `SystemExit` that a handler has raised."""
        self.exit_is_excused = False
        signal.signal(signal.SIGINT, self._on_sigint)
        signal.signal(signal.SIGTERM, self._on_sigterm)

    def step(self, actor, handler, action, *arguments, interruptible=True):
        """`actor.step`, during which each interrupt must reach the actor."""
        before, self._raised = actor.interrupts, []
        self._handler, self._interruptible = handler, interruptible
        try:
            done = actor.step(action, *arguments)
        finally:
            self._handler = None
        if actor.interrupts - before < len(self._raised):
            places = "\nor at\n".join("".join(stack.format()) for stack in self._raised)
            self._journal.add(Violation("interrupt lost", f"it was raised at\n{places}"))
        return done

    def excuse(self, error):
        """Whether `error` is an interrupt or an exit that Python dropped through no fault of ours.

        That happens in any other library's finaliser.
        """
        frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
        if any(frame.f_code.co_filename.startswith(_PACKAGE) for frame in frames):
            return False
        if isinstance(error, KeyboardInterrupt) and self._raised:
            self._raised.pop()
            return True
        self.exit_is_excused |= error is self.exit
        return error is self.exit

    def _on_sigint(self, number, frame):
        # One at a time: a second Ctrl-C is meant to cut the cleaning up after the first short.
        if self._handler and self._interruptible and may_raise_in(frame):
            self._interruptible = False
            stack = traceback.walk_stack(frame)
            self._raised.append(traceback.StackSummary.extract(stack, lookup_lines=False))
            self._raised[-1].reverse()
            raise KeyboardInterrupt

    def _on_sigterm(self, number, frame):
        handler, self._handler = self._handler, None
        try:
            if handler and is_inside_warmfs(frame):
                handler.step(Actor.handle_sigterm)
        finally:
            self._handler = handler
