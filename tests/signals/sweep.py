"""Interrupts an operation at each place in turn, and audits the process after each."""

import contextlib
import faulthandler
import gc
import os
import random
import signal
import sys
import threading
import time
import traceback
import warnings
import weakref
from concurrent.futures import _base

import warmfs
from tests.bytecodes import run_with_finalisers, run_with_signals
from tests.signals.operations import WRITES, save_and_look_around
from warmfs._core.runtime import runtime
from warmfs._util import fork
from warmfs._util.pool import Pool
from warmfs._util.reentry import calls
from warmfs.plugins._http.pool import connections

PACKAGE = os.path.dirname(warmfs.__file__)
SERVER = f"{PACKAGE}/testing"
# Each step in these counts. In other libraries, the first step under a call of warmfs's does.
DELICATE = {module.__file__ for module in (contextlib, threading, weakref, _base)}
PATIENCE_SECONDS = 20


class Places:
    """Chooses each place once, whichever operation comes to it: all, or one in `stride`.

    With `callers`, a place counts anew for each line that has called its function.
    """

    def __init__(self, stride, seed, callers):
        self._stride, self._seed, self._callers = stride, seed, callers
        self._seen = set()
        self.count = 0

    def choose(self, frame):
        """The frame's name, if it is at a place whose turn it is."""
        own = frame
        while own and not own.f_code.co_filename.startswith(PACKAGE):
            own = own.f_back
        if own is None or own.f_code.co_filename.startswith(SERVER):
            return None
        frames = [own, frame] if frame.f_code.co_filename in DELICATE else [own]
        if self._callers and own.f_back:
            frames.insert(0, own.f_back)
        key = (own is frame, *[(each.f_code.co_qualname, each.f_lasti) for each in frames])
        if (own.f_code.co_filename, key) in self._seen:
            return None
        self._seen.add((own.f_code.co_filename, key))
        if self._stride > 1 and random.Random(repr((self._seed, key))).randrange(self._stride):
            return None
        self.count += 1
        stack = [f"{f.f_code.co_qualname}:{line}" for f, line in traceback.walk_stack(frame)]
        return " < ".join(stack[:7])


def held(scene):
    """What others would wait for. It must be let go even while the traceback is kept."""
    caches = runtime.caches
    found = {f"depth {calls.depth}"} if calls.depth else set()
    for table in (caches.blocks.table, scene.ram._table):
        found |= {f"loading {block!r}" for block in list(table.loading.blocks)}
    for cache in (caches.stats, caches.listings):
        found |= {f"flight {key}" for key in list(cache._flights)}
    for member in fork._live_members():
        if isinstance(member, Pool) and member._busy:
            found.add(f"busy {member._name}")
        for name, value in list(getattr(member, "__dict__", {}).items()):
            if isinstance(value, type(threading.Lock())) and value.locked():
                found.add(f"lock {type(member).__name__}.{name}")
    if caches.blocks.shared:
        locks = caches.blocks.shared._quota.folder.locks
        found |= {f"claim {claim!r}" for claim in list(locks._own.values())}
    return found


def leaked(scene, writes):
    """What must be gone once the traceback is."""
    found = {f"slot {slot!r}" for slot in connections._live() if slot.user}
    found |= {f"watched {each!r}" for each in list(scene.fs._store.scheduler.watched)}
    tier = runtime.caches.blocks.shared
    kept = (tier._quota.folder.root, tier._quota.folder.usage_file) if tier else ()
    for number in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            path = os.readlink(f"/proc/self/fd/{number}")
            if path.startswith((str(scene.folder), scene.store.top)) and int(number) not in kept:
                found.add(f"descriptor {number} {path}")
    for top, _, names in os.walk(scene.folder):
        found |= {f"draft {top}/{name}" for name in names if "." in name}
    if writes:
        found |= {f"upload {each}" for each in scene.store.unfinished()}
        found |= {f"temporary {name}" for name in scene.store.names() if ".warmfs" in name}
    return found


class Audit:
    """Collects problems, so that one run reports them all."""

    def __init__(self, scene, operation):
        self.scene, self.operation, self.place = scene, operation, "the start"
        self.problems = []
        self._reported = leaked(scene, True)  # What earlier operations have left is theirs.

    def report(self, problem):
        self.problems.append(f"{self.operation.__name__} at {self.place}:\n    {problem}")

    def expect_none(self, find, *arguments):
        began = time.monotonic()
        while found := find(self.scene, *arguments) - self._reported:
            waited = time.monotonic() - began
            if waited > PATIENCE_SECONDS:
                self._reported |= found
                return self.report(sorted(found))
            if waited > 0.2 and find is leaked:
                gc.collect()
            time.sleep(max(waited / 4, 0.0005))
        return None

    def check_all(self):
        self.expect_none(held)
        self.expect_none(leaked, self.operation in WRITES)
        runtime.caches.blocks.loader.guard.run(runtime.caches.blocks.table.audit)
        self.scene.ram._guard.run(self.scene.ram._table.audit)

    @contextlib.contextmanager
    def watching(self):
        """Turns a hang into an error, and reports the errors that Python can only print."""

        def hung(number, frame):
            faulthandler.dump_traceback()
            raise SystemExit(f"{self.operation.__name__} hangs after {self.place}")

        def unraisable(event):
            self.report(f"{event.exc_value!r} was lost in {event.object!r}")

        hook, sys.unraisablehook = sys.unraisablehook, unraisable
        previous = signal.signal(signal.SIGALRM, hung)
        try:
            with warnings.catch_warnings():
                # Rightly said of a handle that the interrupt has kept from its `with` block.
                warnings.filterwarnings("ignore", ".* was never closed, so nothing was written")
                warnings.simplefilter("ignore", ResourceWarning)
                yield
        finally:
            signal.alarm(0)
            signal.signal(signal.SIGALRM, previous)
            sys.unraisablehook = hook

    def begin_round(self):
        signal.alarm(60)
        self.place = None
        self.scene.chill()


def sweep_interrupts(scene, operation, places):
    """Raise `KeyboardInterrupt` at one new place in each round. Returns the problems."""
    audit = Audit(scene, operation)

    def interrupt(frame):
        audit.place = places.choose(frame)
        if audit.place:
            raise KeyboardInterrupt

    operation(scene)  # Python's own import system is not safe against either kind of handler.
    with audit.watching():
        while True:
            audit.begin_round()
            try:
                run_with_signals(interrupt, lambda: operation(scene))
            except KeyboardInterrupt:
                scene.buffer[:] = bytes(len(scene.buffer))
                audit.expect_none(held)
            except Exception:
                audit.report(traceback.format_exc())
            else:
                if audit.place:
                    audit.report("the interrupt was swallowed")
            if not audit.place:
                return audit.problems
            audit.check_all()
            if scene.buffer.count(0) != len(scene.buffer) and operation.__name__ == "read_into":
                audit.report("the buffer was written to afterwards")
            try:
                operation(scene)
            except Exception:
                audit.report(f"the next call failed: {traceback.format_exc()}")
            audit.expect_none(held)


def sweep_reentry(scene, operation, places, finalisers=False):
    """Do other work at one new place in each round, from a signal handler or from a finaliser."""
    audit, turn = Audit(scene, operation), threading.Lock()

    def handle(frame):
        if not audit.place and frame and turn.acquire(blocking=False):
            try:
                audit.place = places.choose(frame)
                if audit.place:
                    save_and_look_around(scene)
            except Exception:
                audit.report(f"the handler failed: {traceback.format_exc()}")
            finally:
                turn.release()

    operation(scene)
    with audit.watching():
        while True:
            audit.begin_round()
            try:
                run = run_with_finalisers if finalisers else run_with_signals
                run(handle, lambda: operation(scene))
            except Exception:
                audit.report(traceback.format_exc())
            with turn:  # A worker's finaliser may outlast the operation.
                pass
            if not audit.place:
                return audit.problems
            audit.check_all()
