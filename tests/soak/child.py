"""An object in a process of its own, which can be stopped, killed and asked for its stacks."""

import faulthandler
import multiprocessing
import os
import signal
import time
import traceback
from contextlib import suppress

from tests import loopback

HANG_SECONDS = 45
"""Beyond the deadline that the workers give warmfs."""

context = multiprocessing.get_context("forkserver")
# A killed worker is replaced in each round, and these imports would take longer than the round.
context.set_forkserver_preload(
    ["tests.soak.worker", "botocore.session", "google.oauth2.service_account", "numpy", "requests"]
)


class Broken(Exception):
    """A process hangs, has died or has failed, so the run cannot go on. Holds a rule and a text."""


class Child:
    def __init__(self, name, factory, *arguments):
        self.name = name
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, factory, arguments))
        self._process.start()
        theirs.close()

    def send(self, method, *arguments):
        with suppress(BrokenPipeError):  # `receive` reports it.
            self._pipe.send((method, arguments))

    def ready(self, seconds=0):
        return self._pipe.poll(seconds)

    def receive(self):
        if not self.ready(HANG_SECONDS):
            raise self.hung()
        try:
            result, failure = self._pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join(5)
            raise Broken("crash", f"{self.name} ended with {self._process.exitcode}") from None
        if failure:
            raise Broken("unexpected error", f"{self.name}: {failure}")
        return result

    def call(self, method, *arguments):
        self.send(method, *arguments)
        return self.receive()

    def hung(self):
        """Make it and its forks print their stacks."""
        self._signal_group(signal.SIGUSR1)
        time.sleep(1)
        return Broken("hang", f"{self.name} is stuck; its stacks are on standard error")

    def signal(self, number):
        if self._process.is_alive():  # Or else its id may have become another's.
            with suppress(ProcessLookupError):
                os.kill(self._process.pid, number)

    def kill(self):
        """Its forks die with it."""
        self._signal_group(signal.SIGKILL)
        self.signal(signal.SIGKILL)  # It may not have made its group yet.
        self._process.join()
        self._pipe.close()

    def _signal_group(self, number):
        """The group has the process's id, so it is the one that `_serve` made, or none."""
        if self._process.is_alive():
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, number)


def _serve(pipe, factory, arguments):
    os.setpgrp()  # Not a session: Linux would give each its own share of CPU, despite `nice`.
    loopback.enforce()
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    target = factory(*arguments)
    with suppress(EOFError, ConnectionError):
        while True:
            method, arguments = pipe.recv()
            try:
                answer = getattr(target, method)(*arguments), None
            except Exception:
                answer = None, traceback.format_exc()
            pipe.send(answer)
