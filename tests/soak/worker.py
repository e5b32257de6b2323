"""One process that uses warmfs, with the same settings for all its life."""

import gc
import logging
import math
import mmap
import os
import random
import sys
import threading
import traceback
import warnings

import warmfs
from tests.soak import files
from tests.soak.actor import Actor, GivingUp, audit
from tests.soak.history import Journal, Violation
from tests.soak.sabotage import SABOTAGES
from tests.support import eventually, in_threads
from warmfs._core.runtime import runtime
from warmfs.cache._shared import store as shared_store

THREADS = 4


class Worker:
    """`progress[slot]` counts its operations. All workers stop when the sum reaches the quota."""

    def __init__(self, slot, settings, addresses, journal, progress, sabotage):
        self._slot, self._addresses, self._progress = slot, addresses, progress
        self._journal = Journal(journal)
        self._report_complaints()
        shared_store.MIN_RUNS = 8  # Or a cache this small would hold single blocks only.
        warmfs.configure(**settings)
        if sabotage:
            SABOTAGES[sabotage].apply()
        gc.freeze()  # Collections pass over the imported modules.

    def run(self, seed, weights, quota, large):
        """`weights` are the backends' shares. `large` is None or (backend, whether to abort)."""

        def work(thread):
            draw = random.Random(f"{seed} {self._slot} {thread}")
            actors = {
                backend: Actor(backend, self._addresses[backend], self._journal, draw)
                for backend in weights
            }
            if large and not thread:
                actors[large[0]].step(Actor.large, large[1])
            while sum(self._progress) < quota:
                done = draw.choices(list(actors.values()), weights.values())[0].step()
                self._progress[self._slot] += done
                if draw.random() < 0.01:
                    audit()

        in_threads(THREADS, work)

    def rest(self):
        """Wait for the last read-ahead, audit the cache, and read the gauges."""
        table = runtime.caches.blocks.table
        eventually(lambda: not table.loading.blocks)
        audit()
        gc.collect()
        with open("/proc/self/statm") as statm:
            resident = int(statm.read().split()[1]) * mmap.PAGESIZE
        return {
            "MiB resident": resident // files.MIB,
            "Python allocations": sys.getallocatedblocks(),
            "threads": len(os.listdir("/proc/self/task")),
            "descriptors": len(os.listdir("/proc/self/fd")),
        }

    def stats(self):
        return warmfs.stats(reset=True)

    def empty_cache(self):
        warmfs.clear_cache(shared=runtime.caches.blocks.shared is not None)

    def stampede(self, backend, name, expected):
        """Read all of one file on many threads at once, in different ways."""
        scheme, root, options = self._addresses[backend]
        fs, path = warmfs.filesystem(scheme, **options, cache_timeout=math.inf), f"{root}/{name}"
        starts = range(0, len(expected), 9000)

        def read(thread):
            if thread % 4 == 0:
                return fs.cat_file(path)
            if thread % 4 == 1:
                ends = [start + starts.step for start in starts]
                return b"".join(fs.cat_ranges([path] * len(starts), starts, ends, on_error="raise"))
            with fs.open(path) as file:
                if thread % 4 == 2:
                    return b"".join(file)
                return b"".join([file.pread(start, starts.step) for start in starts[::-1]][::-1])

        if any(data != expected for data in in_threads(2 * THREADS, read)):
            self._journal.add(Violation("wrong bytes", f"in a stampede for {name} on {backend}"))

    def _report_complaints(self):
        """Whatever would only have been printed fails the run."""

        def report(text):
            self._journal.add(Violation("unexpected error", f"in process {os.getpid()}: {text}"))

        def report_exception(event):
            report("".join(traceback.format_exception(event.exc_value)))

        def report_log(record):
            # The warning that a write was given up is due, if it really was.
            due = isinstance(sys.exception(), GivingUp) and "closed by an exception" in record.msg
            if not due:
                report(record.getMessage())

        handler = logging.Handler(logging.WARNING)
        handler.emit = report_log
        logging.getLogger("warmfs").addHandler(handler)
        sys.unraisablehook = threading.excepthook = report_exception
        warnings.showwarning = lambda message, *rest: report(message)
        warnings.filterwarnings("ignore", ".* was never (closed|committed)")
        warnings.filterwarnings("ignore", ".* use of fork", DeprecationWarning)
