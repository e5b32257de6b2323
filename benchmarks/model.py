"""The vocabulary of the benchmark: rows, their entrants and targets, and what a run measures."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from benchmarks.job import OURS, Data, Workload
from warmfs.testing import Link


class Setting(NamedTuple):
    """The server that a row runs against, and what else the client's process is doing."""

    store: Literal["gcs", "s3", "http", "hf", "azure"] = "gcs"
    tls: bool = False
    link: Link | None = Link()
    """Only the simulated store shapes its link."""
    server: Literal["simulated", "nginx", "minio"] = "simulated"
    busy: bool = False

    def __str__(self) -> str:
        words = [self.store.upper(), "TLS" if self.tls else "plain"]
        if link := self.link:
            words += [
                f"{link.latency * 1e3:g} ms",
                f"{link.connection_rate / 1e6:g} MB/s a connection",
                f"{link.total_rate / 1e6:g} in all",
            ]
        else:
            words.append("nginx" if self.server == "nginx" else "MinIO")
        return ", ".join([*words, "beside a busy thread"] if self.busy else words)


class Entrant(NamedTuple):
    """One line of a row's table."""

    client: str
    variant: str = ""
    workload: Workload | None = None
    """In place of the row's."""
    scale: float = 1
    stalls: bool = False
    alone: bool = False
    """One process with no shared tier, whatever the row says."""

    @property
    def label(self) -> str:
        return f"{self.client} {self.variant}".strip()

    @property
    def is_peer(self) -> bool:
        """Whether it competes with warmfs. The others are yardsticks."""
        return self.client not in (*OURS, "floor", "local")


class Sample(NamedTuple):
    """One phase of one run, or the medians of several. None is what the server cannot tell."""

    seconds: float
    cpu: float
    memory: float
    wire: float | None
    """Object data sent by the server, and request bodies received."""
    requests: float | None
    server_cpu: float | None = None


@dataclass
class Outcome:
    """What became of one entrant: its runs, each a sample by phase, or why they do not count."""

    runs: list[dict[str, Sample]] = field(default_factory=list)
    error: str | None = None

    @property
    def failed(self) -> bool:
        return bool(self.error and self.error.startswith("FAILED"))

    @property
    def medians(self) -> dict[str, Sample]:
        def median(column: Sequence[Any]) -> Any:
            return None if None in column else statistics.median(column)

        if self.error or not self.runs:
            return {}
        return {
            phase: Sample(*map(median, zip(*(run[phase] for run in self.runs), strict=True)))
            for phase in self.runs[0]
        }


@dataclass
class Result:
    row: "Row"
    setting: Setting
    outcomes: dict[str, Outcome] = field(default_factory=dict)
    size: int = 0
    """Bytes of payload."""
    count: int = 0
    """Files, tensors or columns."""
    overhead: int = 0
    """Stored bytes that are not payload."""
    skipped: str | None = None

    def sample(self, label: str = "warmfs", phase: str = "") -> Sample:
        """Raises KeyError if it was not measured."""
        return self.outcomes[label].medians[phase]


class Target(NamedTuple):
    what: str
    measure: Callable[[Result], float]
    relation: Literal[">=", ">", "<=", "<"]
    bound: float


class Case(NamedTuple):
    """A row under one setting."""

    entrants: Sequence[Entrant]
    targets: Sequence[Target] = ()
    best: str | None = None
    """The label of the one peer that a quick run keeps. With None it keeps them all."""


@dataclass
class Row:
    name: str
    title: str
    dataset: Callable[[Any, float], Data]
    workload: Workload
    cases: Mapping[Setting, Case]
    needs: Sequence[str] = ()
    """Modules without which it is skipped."""
    processes: int = 1
    shared: bool = False
    """Turn on warmfs's shared tier, in an empty folder."""
    primed: bool = False
    """Have another process run the workload first, off the clock."""
    uploads: bool = False
    """It writes `data.name`, which a server may discard."""
    unit: Literal["GiB", "file"] | None = None
    """What to divide CPU time by."""
