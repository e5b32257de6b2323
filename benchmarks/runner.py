"""Runs rows, with the server in one process and each run in fresh ones, and checks the bytes."""

import base64
import importlib.util
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.clients import MODULES
from benchmarks.datasets import Shelf
from benchmarks.meter import Usage
from benchmarks.model import BUCKET, Data, Entrant, Job, Outcome, Result, Row, Sample, Setting
from benchmarks.source import GIB, MIB, Claim, expected_crc
from warmfs.testing import Fault, GCSServer
from warmfs.testing._server import ServerProcess

STALL_EVERY = 15
STALL_SECONDS = 20

_ROOT = Path(__file__).parent.parent
_CA_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "AWS_CA_BUNDLE")
_MEMORY_FOLDER = "/dev/shm" if os.path.isdir("/dev/shm") else None


@dataclass
class Options:
    repeat: int
    patience: float
    """A peer is not run again once its runs have taken this many seconds."""
    shrink: float
    clients: Sequence[str] | None
    tensorflow: str | None
    environment: dict[str, str] = field(default_factory=dict)


class RunFailed(Exception):
    pass


class Bench:
    """A server with one data set on it at a time."""

    def __init__(self, setting: Setting, options: Options) -> None:
        self._setting, self._options = setting, options
        self._server = ServerProcess(setting.link, setting.tls)
        self._server.create_bucket(BUCKET)
        self._stocked: object = None
        self._data = Data(0)

    def close(self) -> None:
        self._server.close()

    def run(self, row: Row, entrants: Sequence[Entrant]) -> Result:
        options = self._options
        result = Result(row, self._setting)
        if missing := [name for name in row.needs if not self._has(name)]:
            result.skipped = f"needs {' and '.join(missing)}"
            return result
        for entrant in entrants:
            if options.clients and entrant.client not in options.clients:
                continue
            outcome = result.outcomes[entrant.label] = Outcome()
            if not self._has(MODULES[entrant.client]):
                outcome.error = f"skipped: needs {MODULES[entrant.client]}"
                continue
            result.data = self._stock(row, entrant.scale / options.shrink)
            try:
                self._repeat(row, entrant, outcome)
            except RunFailed as failure:
                outcome.error = f"FAILED: {failure}"
        return result

    def _has(self, module: str) -> bool:
        if module == "tensorflow":
            return self._options.tensorflow is not None
        return importlib.util.find_spec(module) is not None

    def _stock(self, row: Row, scale: float) -> Data:
        if self._stocked != (row.dataset, scale):
            self._server.run(_empty_bucket)
            self._data = row.dataset(Shelf(self._server, self._options.tensorflow), scale)
            self._stocked = row.dataset, scale
        return self._data

    def _repeat(self, row: Row, entrant: Entrant, outcome: Outcome) -> None:
        with tempfile.TemporaryDirectory(prefix="warmfs-bench-") as local_copy:
            if entrant.client == "local":
                for name in self._server.names(BUCKET):
                    Path(local_copy, name).parent.mkdir(exist_ok=True, parents=True)
                    Path(local_copy, name).write_bytes(self._server.get(BUCKET, name))
            for _ in range(self._options.repeat):
                with self._job(row, entrant, local_copy) as job:
                    if row.primed:
                        self._run(job, 1)
                    outcome.runs.append(self._run(job, row.processes))
                spent = sum(sample.seconds for run in outcome.runs for sample in run.values())
                if entrant.client != "warmfs" and spent >= self._options.patience:
                    break
        for phase in outcome.runs[0]:
            columns = zip(*(run[phase] for run in outcome.runs), strict=True)
            outcome.medians[phase] = Sample(*map(statistics.median, columns))

    @contextmanager
    def _job(self, row: Row, entrant: Entrant, local_copy: str) -> Iterator[Job]:
        server, options = self._server, self._options
        environment = dict(options.environment)
        if server.ca_file:
            environment.update(dict.fromkeys(_CA_VARIABLES, server.ca_file))
        with ExitStack() as stack:
            scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="warmfs-bench-"))
            if row.shared:
                shared = tempfile.TemporaryDirectory(prefix="warmfs-bench-", dir=_MEMORY_FOLDER)
                environment.update(WARMFS_SHARED="1", WARMFS_SHARED_DIR=stack.enter_context(shared))
            if entrant.stalls:
                server.inject(Fault(every=STALL_EVERY, hang=STALL_SECONDS))
                stack.callback(server.clear_faults)
            yield Job(
                workload=entrant.workload or row.workload,
                client=entrant.client,
                store=self._setting.store,
                url=server.url,
                ca_file=server.ca_file,
                data=self._data,
                scale=entrant.scale / options.shrink,
                scratch=scratch,
                local_copy=local_copy,
                tensorflow=options.tensorflow,
                environment=environment,
                # A peer may hold the data twice, and the server or the page cache once more.
                touch=min(3 * self._data.size + 64 * MIB, 3 * GIB // 2),
            )

    def _run(self, job: Job, processes: int) -> dict[str, Sample]:
        samples = {}
        with ExitStack() as stack:
            children = [stack.enter_context(_Child.start(job)) for _ in range(processes)]
            messages = [child.hear() for child in children]
            while messages[0][0] == "ready":
                phase = messages[0][1]
                self._server.clear_log()
                for child in children:
                    child.say(b"\n")
                usages = [usage for child in children for usage in child.hear()[1]]
                # Counted only now, so that read-ahead that outlived the phase is included.
                messages = [child.hear() for child in children]
                samples[phase] = self._sample(usages)
        for _, claims in messages:
            self._check(claims)
        return samples

    def _sample(self, usages: list[Usage]) -> Sample:
        counters = self._server.counters()
        return Sample(
            seconds=max(usage.end for usage in usages) - min(usage.start for usage in usages),
            cpu=sum(usage.cpu for usage in usages),
            memory=sum(usage.memory for usage in usages),
            wire=counters.bytes_sent + counters.bytes_received,
            requests=counters.requests,
        )

    def _check(self, claims: list[Claim]) -> None:
        for start, size, crc, stored_as in set(claims):
            if stored_as:
                with suppress(FileNotFoundError):
                    stored = self._server.stat(BUCKET, stored_as)["crc32c"]
                    crc = int.from_bytes(base64.b64decode(stored))
                    self._server.delete(BUCKET, stored_as)
            if crc != expected_crc(start, size):
                raise RunFailed(f"wrong bytes among the {size} from offset {start}")


def _empty_bucket(server: GCSServer) -> None:
    for name in reversed(server.names(BUCKET)):
        server.delete(BUCKET, name)


class _Child:
    def __init__(self, process: "subprocess.Popen[bytes]", errors: Any) -> None:
        assert process.stdin and process.stdout
        self._process, self._errors = process, errors
        self._input, self._output = process.stdin, process.stdout

    @classmethod
    @contextmanager
    def start(cls, job: Job) -> Iterator["_Child"]:
        command = [sys.executable, "-m", "benchmarks.child"]
        pipe = subprocess.PIPE
        with (
            tempfile.TemporaryFile("w+", errors="replace") as errors,
            subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=errors, cwd=_ROOT) as process,
        ):
            try:
                child = cls(process, errors)
                child.say(pickle.dumps(job))
                yield child
            except BaseException:
                process.kill()
                raise

    def say(self, message: bytes) -> None:
        with suppress(BrokenPipeError):  # `hear` says why.
            self._input.write(message)
            self._input.flush()

    def hear(self) -> Any:
        try:
            return pickle.load(self._output)
        except EOFError:
            status = self._process.wait()
        self._errors.seek(0)
        text = self._errors.read().strip()
        print(text, file=sys.stderr)
        raise RunFailed(text.splitlines()[-1] if text else f"exit status {status}")
