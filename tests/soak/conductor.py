"""Runs the soak in rounds. Between two, all is at rest, and the stores say what they hold."""

import itertools
import math
import os
import random
import signal
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import ExitStack
from dataclasses import dataclass, field

from tests.soak import files, limits, model, transfers
from tests.soak.child import HANG_SECONDS, Broken, Child, context
from tests.soak.content import STAMP_BITS, content
from tests.soak.files import KIB, MIB
from tests.soak.history import Journal, Read, Tally, Violation, Write
from tests.soak.sabotage import SABOTAGES
from tests.soak.stores import STORES
from tests.soak.worker import Worker

STAT_MAX_AGE = 0.25
_DEADLINE_SECONDS = 30
_STOP_SECONDS = 0.4

_SMALL_BLOCKS = {"max_bytes": 512 * KIB, "block_size": 4 * KIB}
_WORKERS = {
    "private worker": _SMALL_BLOCKS,
    "shared worker": _SMALL_BLOCKS | {"shared": True},
    "shared victim": _SMALL_BLOCKS | {"shared": True},
    # From this size, blocks live in memory that is reused.
    "private victim": {"max_bytes": MIB // 2, "block_size": 64 * KIB, "eviction": "lru"},
}
_SURVIVORS = ("private worker", "shared worker")
_VICTIMS = ("shared victim", "private victim")
_CACHES = [["private worker"], ["private victim"], ["shared worker", "shared victim"]]

# The relative size of a round that this backend leads. moto is ten times as slow as the others.
_ROUND_SHARES = {"posix": 1, "gcs": 1, "s3": 0.1}
# The chance that a worker is sent each signal, every time the conductor looks at its progress.
_SIGNAL_CHANCES = {signal.SIGINT: 0.06, signal.SIGTERM: 0.01}
_STAMPEDE_SIZE = 100_000
# After this long without a byte, a process gives up waiting for another's request, by design.
_STAMPEDE_SECONDS = 2.0


@dataclass
class Result:
    calls: dict = field(default_factory=lambda: defaultdict(Counter))
    """By backend. So are the next two."""
    faults: dict = field(default_factory=dict)
    outcomes: dict = field(default_factory=lambda: defaultdict(Counter))
    events: Counter = field(default_factory=Counter)
    gauges: dict = field(default_factory=lambda: defaultdict(list))
    """By worker, after each round."""
    violations: list = field(default_factory=list)

    @property
    def operations(self):
        return sum(calls.total() for calls in self.calls.values())


def soak(options, on_round):
    """Ends after the first round with a violation; under sabotage, with the one that is due.

    `options` are those of the command line.
    """
    result, began, sabotage = Result(), time.monotonic(), options.sabotage

    def caught():
        rules = {violation.rule for violation in result.violations}
        return SABOTAGES[sabotage].rule in rules if sabotage else bool(rules)

    with ExitStack() as stack:
        try:
            conductor = Conductor(stack, result, options.seed, options.backends, sabotage)
            for number, lead in enumerate(itertools.cycle(options.backends)):
                left, seconds = options.operations - result.operations, time.monotonic() - began
                finished = left <= 0 or seconds > options.duration
                if finished or (caught() and not options.keep_going):
                    break
                if seconds > options.seconds:
                    raise Broken(
                        "out of time", f"{left} operations were left after {seconds:.0f} s"
                    )
                quota = math.ceil(options.round_size * _ROUND_SHARES[lead])
                conductor.round(number, lead, min(quota, left), options.transfers)
                on_round(result)
        except Broken as broken:
            result.violations.append(Violation(*broken.args))
    for name, samples in result.gauges.items():
        result.violations += limits.check_flat(name, samples)
    return result


class Conductor:
    def __init__(self, stack, result, seed, backends, sabotage):
        self._result, self._seed, self._sabotage = result, seed, sabotage
        self._draw = random.Random(seed)
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="warmfs-soak-"))
        self._shared_dir = stack.enter_context(
            tempfile.TemporaryDirectory(prefix="warmfs-soak-", dir="/dev/shm")
        )
        self._stores, self._workers = {}, {}
        stack.callback(self._kill_all)
        for backend in backends:
            self._stores[backend] = Child(f"the {backend} store", STORES[backend], folder)
        self._addresses, self._contents = {}, {}
        for backend, store in self._stores.items():
            address = store.call("address")
            options = {**address.options, "timeout": _DEADLINE_SECONDS}
            self._addresses[backend] = address._replace(options=options)
            sizes = {name: self._draw.choice(files.SIZES) for name in files.CHANGING}
            sizes |= files.STILL | files.CHECKPOINTS
            self._contents[backend] = {
                name: self._put(backend, name, sizes[name]) for name in sizes
            }
        self._progress = context.RawArray("q", len(_WORKERS))
        self._journals = {name: Journal(os.path.join(folder, name)) for name in _WORKERS}
        for name in _WORKERS:
            self._start(name)
        self._ask_all("stats")  # No signal may come before the workers have their handlers.
        self._tidied = -math.inf

    def round(self, number, lead, quota, transfer_count):
        """Most operations go to `lead`, so that they race. The rest compete for the same cache."""
        weights = {backend: 1 for backend in self._stores if backend != "s3"} | {lead: 15}
        seed, plans = f"{self._seed} {number}", defaultdict(list)
        for index in range(number * transfer_count, (number + 1) * transfer_count):
            plan = transfers.plan(index, lead, self._draw)
            # A process that is to exit by itself must not be killed with its parent.
            names = _SURVIVORS if plan.disruption == "exit" else list(_WORKERS)
            plans[self._draw.choice(names)].append(plan)
        for backend in weights:
            self._stores[backend].call("misbehave", seed)
        # So that no cache may hold anything older than the contents that the model starts from.
        time.sleep(max(self._tidied + STAT_MAX_AGE - time.monotonic(), 0))
        self._progress[:] = [0] * len(_WORKERS)
        for name, worker in self._workers.items():
            worker.send("run", seed, weights, quota, plans[name])
        self._disturb(lead, quota)
        for backend in weights:
            self._stores[backend].call("behave")
        for name, gauges in self._ask_all("rest").items():
            if name in _SURVIVORS:
                self._result.gauges[name].append(gauges)
        self._copy(lead)
        self._stampede(lead, number)
        self._judge(weights)
        self._result.events["rounds"] += 1

    def _disturb(self, lead, quota):
        """Stop one worker for a while, kill one, expire tokens, send signals, watch for a hang."""
        stopped, victim = self._draw.choice(list(_WORKERS)), self._draw.choice(_VICTIMS)
        running, dice = dict(self._workers), random.Random(self._draw.random())

        def stop():
            worker = self._workers[stopped]
            worker.signal(signal.SIGSTOP)
            time.sleep(_STOP_SECONDS)
            worker.signal(signal.SIGCONT)
            self._result.events["stops"] += 1

        def kill():
            if worker := running.pop(victim, None):
                if worker.ready():
                    worker.receive()  # It may have failed by itself.
                worker.kill()
                self._start(victim)
                self._result.events["kills"] += 1

        events = [stop, kill, lambda: self._stores[lead].call("expire_tokens")]
        due = sorted(((self._draw.uniform(0.1, 0.7) * quota, n) for n in range(3)), reverse=True)
        done, moved = 0, time.monotonic()
        while running:
            time.sleep(0.01)
            if sum(self._progress) != done:
                done, moved = sum(self._progress), time.monotonic()
            elif time.monotonic() - moved > HANG_SECONDS:
                raise [worker.hung() for worker in running.values()][0]  # noqa: RUF015 (all print)
            while due and due[-1][0] <= done:
                events[due.pop()[1]]()
            for worker, number in itertools.product(running.values(), _SIGNAL_CHANCES):
                if dice.random() < _SIGNAL_CHANCES[number]:
                    worker.signal(number)
            for name in [name for name, worker in running.items() if worker.ready()]:
                running.pop(name).receive()

    def _copy(self, backend):
        """With empty caches, so that whatever a copy adds to them shows."""
        self._ask_all("empty_cache")
        for name, cached in self._ask_all("copy", backend).items():
            self._result.violations += limits.check_copy_uncached(f"the {name}", cached)

    def _stampede(self, backend, number):
        """With no faults and an empty cache that the file fits, each byte is fetched once."""
        store, result = self._stores[backend], self._result
        self._take_stats()
        names = [f"stampede/{number}-{index}" for index in range(len(_CACHES))]
        contents = [self._put(backend, name, _STAMPEDE_SIZE) for name in names]
        began = time.monotonic()
        for name, data, sharers in zip(names, contents, _CACHES, strict=True):
            for worker in sharers:
                self._workers[worker].send("stampede", backend, name, data)
        for worker in self._workers.values():
            worker.receive()
        slow = time.monotonic() - began > _STAMPEDE_SECONDS
        stats = self._take_stats()
        for name, sharers in zip(names, _CACHES, strict=True):
            fetched = store.call("sent", name)
            if fetched is None:
                fetched = sum(stats[worker].bytes_fetched for worker in sharers)
            store.call("delete", name)
            if (slow and len(sharers) > 1) or any(stats[worker].hedges for worker in sharers):
                result.events["stampedes too slow to judge"] += 1
            else:
                result.events["stampedes"] += 1
                readers = [
                    f"{worker} ({stats[worker].requests} requests, {stats[worker].retries} "
                    f"retries, {stats[worker].bytes_fetched} bytes)"
                    for worker in sharers
                ]
                file = f"{name} on {backend} by the {' and '.join(readers)}"
                result.violations += limits.check_fetched_once(file, _STAMPEDE_SIZE, fetched)

    def _judge(self, backends):
        result = self._result
        endings = {backend: self._tidy(backend) for backend in backends}
        self._tidied = time.monotonic()
        reads, writes = self._read_journals()
        for backend, (last, uploads) in endings.items():
            first = self._contents[backend]
            # Local files are looked at on every open, so they are never stale.
            max_age = 0 if backend == "posix" else STAT_MAX_AGE
            changes = []
            for name in files.ALL:
                file = backend, name
                history = list(writes[file].values()), reads[file]
                result.violations += model.check(first.get(name), last.get(name), *history, max_age)
                changes += history[0]
            strays = sorted(last.keys() - files.ALL)
            result.violations += limits.check_litter(backend, uploads, strays, changes)
            result.events["uploads and files left by kills"] += len(uploads) + len(strays)
            result.outcomes[backend].update(f"write {write.outcome}" for write in changes)
            self._contents[backend] = {name: last[name] for name in last if _stays(name)}

    def _tidy(self, backend):
        """What the store holds, and its new open uploads. Then remove what must not stay."""
        store = self._stores[backend]
        last, uploads = store.call("snapshot"), store.call("take_uploads")
        for name in itertools.filterfalse(_stays, last):
            store.call("delete", name)
        self._result.faults[backend] = store.call("injected")
        return last, uploads

    def _read_journals(self):
        result, reads, writes = self._result, defaultdict(list), defaultdict(dict)
        for journal in self._journals.values():
            for record in journal.take():
                match record:
                    case Read():
                        reads[record.file].append(record)
                        outcomes = result.outcomes[record.file[0]]
                        outcomes["read met a change"] += record.changed_at is not None
                        outcomes["read met absence"] += record.found is False
                    case Write():
                        begun = writes[record.file].get(record.stamp, record)
                        assert begun.began == record.began, f"one stamp for {begun} and {record}"
                        writes[record.file][record.stamp] = record
                    case Tally():
                        result.calls[record.backend].update(record.calls)
                    case Violation():
                        result.violations.append(record)
        return reads, writes

    def _take_stats(self):
        stats = self._ask_all("stats")
        for counter in ("hits", "misses", "evictions", "retries", "hedges"):
            self._result.events[counter] += sum(getattr(each, counter) for each in stats.values())
        return stats

    def _ask_all(self, method, *arguments):
        for worker in self._workers.values():
            worker.send(method, *arguments)
        return {name: worker.receive() for name, worker in self._workers.items()}

    def _put(self, backend, name, size):
        data = content(self._draw.getrandbits(STAMP_BITS), size)
        self._stores[backend].call("put", name, data)
        return data

    def _start(self, name):
        common = {"stat_max_age": STAT_MAX_AGE, "stat_max_entries": 64}
        self._workers[name] = Child(
            f"the {name}",
            Worker,
            list(_WORKERS).index(name),
            _WORKERS[name] | common | {"shared_dir": self._shared_dir},
            self._addresses,
            self._journals[name].path,
            self._progress,
            self._sabotage,
        )

    def _kill_all(self):
        for child in (*self._workers.values(), *self._stores.values()):
            child.kill()


def _stays(name):
    return name in files.ALL and name not in files.LOGS
