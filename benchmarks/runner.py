"""Runs rows, with the server in one process and each run in fresh ones, and checks the bytes."""

import importlib.util
import itertools
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace

from benchmarks import datasets, profiler, stores
from benchmarks.datasets import Uploader
from benchmarks.job import Data, Job, Missing
from benchmarks.model import Case, Entrant, Outcome, Result, Row, Sample, Setting
from benchmarks.process import Child, RunFailed
from benchmarks.source import GIB, MIB, Claim
from benchmarks.stores.base import MEMORY_FOLDER
from benchmarks.stores.simulated import Simulated
from benchmarks.tools import ROOT, Tools
from warmfs.testing import Fault

STALL_EVERY = 15
STALL_SECONDS = 20
RESULTS_FOLDER = ROOT / "benchmarks" / "results"

_CA_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "AWS_CA_BUNDLE")
# An entrant this many times slower than warmfs would not change places with more runs.
_FAR_BEHIND = 1.5
_UNSHAPED_CONNECTIONS = 8


@dataclass
class Options:
    repeat: int = 3
    patience: float = 2
    """After this many seconds on the clock, an entrant that is far behind is not run again."""
    quick: bool = False
    """Keep only each case's best peer, and run nobody again after `patience` seconds."""
    shrink: float = 1
    clients: Sequence[str] | None = None
    tensorflow: str | None = None
    profiler: str | None = None
    environment: dict[str, str] = field(default_factory=dict)


class Bench:
    """A server with one data set on it at a time. Raises `Missing` if the server cannot run."""

    def __init__(self, setting: Setting, options: Options, tools: Tools) -> None:
        self._setting, self._options, self._tools = setting, options, tools
        self.store = stores.start(setting)
        self._stocked: object = None
        self._data = Data(0)

    def close(self) -> None:
        self.store.close()

    def run(self, row: Row, case: Case) -> Result:
        result = Result(row, self._setting)
        if missing := [name for name in row.needs if not self._has(name)]:
            result.skipped = f"needs {' and '.join(missing)}"
            return result
        entrants = self._chosen(case)
        result.outcomes = {entrant.label: Outcome() for entrant in entrants}
        for scale, group in itertools.groupby(entrants, lambda entrant: entrant.scale):
            data = self._stock(row, scale / self._options.shrink)
            result.size, result.count, result.overhead = data.size, len(data.spans), data.overhead
            self._take_turns(row, list(group), result.outcomes)
        return result

    def _has(self, module: str) -> bool:
        if module == "tensorflow":
            return self._options.tensorflow is not None
        return importlib.util.find_spec(module) is not None

    def _chosen(self, case: Case) -> list[Entrant]:
        """The case's entrants, with the baseline after each of warmfs's."""
        options, entrants = self._options, []
        for entrant in case.entrants:
            if not (options.quick and entrant.is_peer and case.best not in (None, entrant.label)):
                entrants.append(entrant)
            if entrant.client == "warmfs":
                entrants.append(entrant._replace(client="released"))
        return [e for e in entrants if not options.clients or e.client in options.clients]

    def _stock(self, row: Row, scale: float) -> Data:
        if self._stocked != (row.dataset, scale):
            uploader = Uploader(self.store, self._options.tensorflow)
            self.store.empty()
            if self._setting.server == "nginx":
                datasets.warm_up(uploader)
            self._data = row.dataset(uploader, scale)
            self._stocked = row.dataset, scale
        return self._data

    def _take_turns(self, row: Row, entrants: list[Entrant], outcomes: dict[str, Outcome]) -> None:
        """Each runs once before any runs twice, so that a slow minute falls on all of them."""
        with tempfile.TemporaryDirectory(prefix="warmfs-bench-") as local_copy:
            if any(entrant.client == "local" for entrant in entrants):
                self._simulated().copy_to(local_copy)
            leader = outcomes[entrants[0].label]
            for _, entrant in itertools.product(range(self._options.repeat), entrants):
                outcome = outcomes[entrant.label]
                if outcome.error or self._has_run_enough(outcome, leader):
                    continue
                try:
                    outcome.runs.append(self._run_once(row, entrant, local_copy, not outcome.runs))
                except Missing as missing:
                    outcome.error = f"missing: {missing}"
                except RunFailed as failure:
                    outcome.error = f"FAILED: {failure}"

    def _has_run_enough(self, outcome: Outcome, leader: Outcome) -> bool:
        def seconds(of: Outcome) -> float:
            return sum(sample.seconds for sample in of.medians.values())

        if not outcome.runs or seconds(outcome) * len(outcome.runs) < self._options.patience:
            return False
        return self._options.quick or seconds(outcome) > _FAR_BEHIND * seconds(leader)

    def _run_once(
        self, row: Row, entrant: Entrant, local_copy: str, is_first: bool
    ) -> dict[str, Sample]:
        with self._job(row, entrant, local_copy) as job:
            if row.primed:
                self._run(job, 1)
            if is_first and row.uploads and self.store.keep_prefix:
                # The server discards the timed uploads, so this one has its bytes compared.
                kept = replace(job.data, name=self.store.keep_prefix + job.data.name)
                self._run(replace(job, data=kept, touch=0), 1)
            title = f"{row.name}-{entrant.label}".replace(" ", "-")
            return self._run(job, 1 if entrant.alone else row.processes, title)

    def _simulated(self) -> Simulated:
        assert isinstance(self.store, Simulated)
        return self.store

    @contextmanager
    def _job(self, row: Row, entrant: Entrant, local_copy: str) -> Iterator[Job]:
        store, options, setting = self.store, self._options, self._setting
        environment = dict(options.environment)
        if store.ca_file:
            environment.update(dict.fromkeys(_CA_VARIABLES, store.ca_file))
        with ExitStack() as stack:

            def folder(parent: str | None) -> str:
                made = tempfile.TemporaryDirectory(prefix="warmfs-bench-", dir=parent)
                return stack.enter_context(made)

            if row.shared and not entrant.alone:
                environment.update(WARMFS_SHARED="1", WARMFS_SHARED_DIR=folder(MEMORY_FOLDER))
            if entrant.stalls:
                server = self._simulated().server
                server.inject(Fault(every=STALL_EVERY, hang=STALL_SECONDS))
                stack.callback(server.clear_faults)
            yield Job(
                workload=entrant.workload or row.workload,
                client=entrant.client,
                store=setting.store,
                url=store.url,
                ca_file=store.ca_file,
                data=self._data,
                scale=entrant.scale / options.shrink,
                # A copy to a disk would time the disk.
                scratch=folder(MEMORY_FOLDER if setting.server == "minio" else None),
                local_copy=local_copy,
                tool=self._tools.find(entrant.client),
                tensorflow=options.tensorflow,
                environment=environment,
                # A peer may hold the data twice, and the server or the page cache once more.
                touch=min(3 * self._data.size + 64 * MIB, self._data.size + GIB, 3 * GIB),
                connections=self._connections(),
                cores=list(store.cores if setting.busy else store.cores[1:]),
                busy=setting.busy,
                warm_up=setting.server == "nginx",
            )

    def _connections(self) -> int:
        """Twice what fills the link, as a power of two: each waits a round trip between ranges."""
        if not (link := self._setting.link):
            return _UNSHAPED_CONNECTIONS
        return 1 << int(2 * link.total_rate / link.connection_rate).bit_length()

    def _run(self, job: Job, processes: int, title: str | None = None) -> dict[str, Sample]:
        """`title` names the profile, if one is asked for."""
        samples = {}
        with ExitStack() as stack:
            children = [stack.enter_context(Child.start(job)) for _ in range(processes)]
            messages = [child.hear() for child in children]
            while messages[0][0] == "ready":
                phase = messages[0][1]
                self.store.reset_counters()
                with self._profiled(children[0], title, phase):
                    before = self.store.cpu()
                    for child in children:
                        child.say(b"\n")
                    usages = [usage for child in children for usage in child.hear()[1]]
                    after = self.store.cpu()
                for child in children:
                    child.say(b"\n")
                # Counted only now, so that read-ahead that outlived the phase is included.
                messages = [child.hear() for child in children]
                samples[phase] = Sample(
                    max(usage.end for usage in usages) - min(usage.start for usage in usages),
                    sum(usage.cpu for usage in usages),
                    sum(usage.memory for usage in usages),
                    *self.store.counters(),
                    server_cpu=None if before is None or after is None else after - before,
                )
        for _, claims in messages:
            self._check(claims)
        return samples

    def _profiled(
        self, child: Child, title: str | None, phase: str
    ) -> AbstractContextManager[None]:
        if not (title and (chosen := self._options.profiler)):
            return nullcontext()
        name = "-".join([title, *phase.split(), *(["busy"] if self._setting.busy else [])])
        return profiler.attached(chosen, child.pid, RESULTS_FOLDER / f"{name}.{chosen}")

    def _check(self, claims: list[Claim]) -> None:
        reads = [claim for claim in claims if not claim.stored_as]
        writes = [claim for claim in claims if claim.stored_as]
        for start, size, intact, _ in reads + (self.store.check_uploads(writes) if writes else []):
            if not intact:
                raise RunFailed(f"wrong bytes among the {size} from offset {start}")
