"""One process that uses warmfs, with the same settings for all its life."""

import gc
import math
import mmap
import os
import random
import sys
import tempfile
import threading

import warmfs
from tests.soak import files, transfers
from tests.soak.actor import Actor, audit
from tests.soak.complaints import report_complaints
from tests.soak.history import Journal, Violation
from tests.soak.sabotage import SABOTAGES
from tests.soak.signals import Signals
from tests.support import eventually, in_threads
from warmfs._core.runtime import runtime
from warmfs.cache._shared import store as shared_store

THREADS = 4


class Worker:
    """`progress[slot]` counts its operations. All workers stop when the sum reaches the quota."""

    def __init__(self, slot, settings, addresses, journal, progress, sabotage):
        self._slot, self._addresses, self._progress = slot, addresses, progress
        self._journal = Journal(journal)
        self._settings = settings
        self._signals = Signals(self._journal)
        report_complaints(self._journal, self._signals)
        shared_store.MIN_RUNS = 8  # Or a cache this small would hold single blocks only.
        warmfs.configure(**settings)
        if sabotage:
            SABOTAGES[sabotage].apply()
        gc.freeze()  # Collections pass over the imported modules.

    def run(self, seed, weights, quota, plans):
        """`weights` are the backends' shares. The main thread takes the signals and the `plans`."""

        def actors_of(role):
            draw = random.Random(f"{seed} {self._slot} {role}")
            return draw, {
                backend: Actor(backend, self._addresses[backend], self._journal, draw)
                for backend in weights
            }

        def work(draw, actors, step):
            while sum(self._progress) < quota:
                done = step(draw.choices(list(actors.values()), weights.values())[0])
                self._progress[self._slot] += done
                if draw.random() < 0.01:
                    audit()

        def step_under_signals(actor):
            return self._signals.step(actor, handlers[actor.backend], actor.choose(forks=False))

        others = [
            threading.Thread(target=work, args=(*actors_of(number), Actor.step))
            for number in range(1, THREADS)
        ]
        (draw, actors), (_, handlers), (_, forkers) = map(actors_of, ("main", "handler", "forker"))
        for thread in others:
            thread.start()
        for plan in plans:
            cast = (each[plan.backend] for each in (actors, handlers, forkers))
            if plan.disruption == "exit":
                address = self._addresses[plan.backend]
                transfers.run_and_exit(plan, address, self._settings, self._journal)
            else:
                transfers.run(plan, self._signals, *cast)
            self._progress[self._slot] += 1
        work(draw, actors, step_under_signals)
        for thread in others:
            thread.join()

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

    def copy(self, backend):
        """The bytes that copies add to the process's cache and to the shared tier."""
        scheme, root, options = self._addresses[backend]
        blocks = runtime.caches.blocks

        def held():
            return blocks.table.size, blocks.shared.size() if blocks.shared else 0

        before = held()
        with tempfile.TemporaryDirectory() as folder:
            paths = [f"{root}/{name}" for name in list(files.STILL)[2::2]]
            warmfs.filesystem(scheme, **options).get(paths, f"{folder}/")
        # The shared tier may keep the files' stats, in a page each from each of its two processes.
        private, shared = (now - then for then, now in zip(before, held(), strict=True))
        return max(private, 0), max(shared - 2 * len(paths) * mmap.PAGESIZE, 0)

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
