"""Large reads and writes, with a fork, an interrupt or the process's exit in the middle.

A transfer is repeated until its disruption has come, so that it comes in the middle of one.
"""

import faulthandler
import pickle
import random
import signal
import subprocess
import sys
import threading
import time
from typing import NamedTuple

import warmfs
from tests import loopback
from tests.soak.actor import Actor
from tests.soak.child import HANG_SECONDS
from tests.soak.complaints import report_complaints
from tests.soak.files import LARGE, LARGE_SIZE
from tests.soak.history import Journal, Tally, Violation, Write
from tests.soak.signals import Signals, is_inside_warmfs, may_raise_in
from tests.support import ROOT

# The two lengths and the number of backends have no common factor, so every combination comes up.
_TRANSFERS = [
    (Actor.save, LARGE),
    (Actor.load, LARGE),
    (Actor.read_large,),
    (Actor.abort, LARGE, LARGE_SIZE),
    (Actor.get, LARGE),
]
_DISRUPTIONS = ["fork", "interrupt", "exit", None]
# About as long as a transfer takes.
_LONGEST_DELAYS = {"posix": 0.02, "gcs": 0.1, "s3": 0.3}


class Plan(NamedTuple):
    backend: str
    transfer: tuple
    """An actor's method, and its arguments."""
    disruption: str | None
    delay: float
    seed: int


def plan(index, backend, draw):
    transfer = _TRANSFERS[index % len(_TRANSFERS)]
    disruption = _DISRUPTIONS[index % len(_DISRUPTIONS)]
    delay = draw.uniform(0, _LONGEST_DELAYS[backend])
    return Plan(backend, transfer, disruption, delay, draw.getrandbits(64))


def run(plan, signals, actor, handler, forker):
    """On the main thread, where SIGTERM's `handler` may come in between."""
    main, disrupted, before = threading.get_ident(), threading.Event(), actor.interrupts

    def disrupt():
        _wait_for_the_middle(main, plan.delay, disrupted)
        if plan.disruption == "fork":
            disrupted.set()
            forker.step(Actor.fork_and_read_large)
        while not disrupted.is_set():
            signal.pthread_kill(main, signal.SIGINT)
            disrupted.wait(0.01)

    if plan.disruption is None:
        disrupted.set()
    disruptor = threading.Thread(target=disrupt)
    disruptor.start()
    while True:
        signals.step(actor, handler, *plan.transfer, interruptible=plan.disruption == "interrupt")
        if actor.interrupts > before:
            disrupted.set()
            actor.step(Actor.count, "interrupted transfer")
        if disrupted.is_set():
            break
    disruptor.join()


def _wait_for_the_middle(thread, delay, cancelled):
    cancelled.wait(delay)
    while not cancelled.is_set() and not is_inside_warmfs(sys._current_frames().get(thread)):
        time.sleep(0.001)


def run_and_exit(plan, address, settings, journal):
    """In a new interpreter, whose exit must be prompt, quiet and tidy."""
    source = "from tests.soak import transfers; transfers._exit_in_the_middle()"
    message = pickle.dumps((plan, address, settings, journal.path))
    command = [sys.executable, "-c", source]
    ended = subprocess.run(command, cwd=ROOT, input=message, capture_output=True, check=False)
    if ended.returncode or ended.stderr:
        detail = f"{plan} ended with {ended.returncode}:\n{ended.stderr.decode()}"
        journal.add(Violation("unclean exit", detail))
    journal.add(Tally(plan.backend, {"exit in a transfer": 1}))


class _JournalOfAnExit(Journal):
    def add(self, record):
        # Unlike a kill, an exit has no excuse for leaving an upload behind.
        if isinstance(record, Write) and record.outcome == "unknown":
            record = record._replace(outcome="interrupted")
        # A daemon thread's calls may fail once the program has ended.
        orphaned = threading.current_thread().daemon and not threading.main_thread().is_alive()
        if not (isinstance(record, Violation) and orphaned):
            super().add(record)


def _exit_in_the_middle():
    """The program ends beside a daemon thread, or from a handler that first saves a checkpoint."""
    loopback.enforce()
    faulthandler.enable()
    faulthandler.dump_traceback_later(HANG_SECONDS - 10, exit=True)
    plan, address, settings, path = pickle.load(sys.stdin.buffer)
    journal, draw = _JournalOfAnExit(path), random.Random(plan.seed)
    report_complaints(journal, signals := Signals(journal))
    warmfs.configure(**settings)
    actor, handler = (
        Actor(plan.backend, address, journal, random.Random(draw.random())) for _ in range(2)
    )
    actor.step(Actor.info)  # Loads the backend's libraries, which would use up the delay.

    def transfer():
        while not signals.exit:
            actor.step(*plan.transfer)
        if not signals.exit_is_excused:
            journal.add(Violation("interrupt lost", f"the handler's exit, in {plan}"))

    def save_and_exit(number, frame):
        if may_raise_in(frame):
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, lambda *_: None)
            handler.step(Actor.handle_sigterm)
            signals.exit = SystemExit()
            raise signals.exit

    if draw.random() < 0.5:
        thread = threading.Thread(target=transfer, daemon=True)
        thread.start()
        _wait_for_the_middle(thread.ident, plan.delay, threading.Event())
    else:
        signal.signal(signal.SIGALRM, save_and_exit)
        signal.setitimer(signal.ITIMER_REAL, plan.delay + 0.001, 0.01)
        transfer()
