"""The vocabulary of the benchmark: rows, their entrants and targets, and what a run measures."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from benchmarks.source import Claim
from warmfs.testing import Link

BUCKET = "bench"

Workload = Callable[[Any, "Job", Any], list[Claim]]


class Setting(NamedTuple):
    """The server that a row runs against."""

    store: Literal["gcs", "s3"] = "gcs"
    tls: bool = False
    link: Link = Link()

    def __str__(self) -> str:
        link = self.link
        return (
            f"{self.store.upper()}, {'TLS' if self.tls else 'plain'}, {link.latency * 1e3:g} ms, "
            f"{link.connection_rate / 1e6:g} MB/s a connection, {link.total_rate / 1e6:g} in all"
        )


class Entrant(NamedTuple):
    """One line of a row's table."""

    client: str
    variant: str = ""
    workload: Workload | None = None
    """In place of the row's."""
    scale: float = 1
    stalls: bool = False

    @property
    def label(self) -> str:
        return f"{self.client} {self.variant}".strip()


@dataclass
class Data:
    """What a data set's builder tells workloads and targets about it."""

    size: int
    """Bytes of payload."""
    spans: dict[str, tuple[int, int]] = field(default_factory=dict)
    """The start in the source stream and the size of each file, tensor or column, by name."""
    name: str = ""
    """The object to open, where the spans are not objects."""
    overhead: int = 0
    """Stored bytes that are not payload, such as an index."""


@dataclass
class Job:
    """Everything that a client's process is told."""

    workload: Workload
    client: str
    store: str
    url: str
    ca_file: str | None
    data: Data
    scale: float
    scratch: str
    """An empty folder."""
    local_copy: str
    """A folder with the objects as files, if the row has an entrant that reads them."""
    tensorflow: str | None
    environment: dict[str, str]
    touch: int
    """Bytes of memory to touch before the clock starts."""


class Sample(NamedTuple):
    """One phase of one run, or the medians of several."""

    seconds: float
    cpu: float
    memory: float
    wire: float
    """Object data sent by the server, and request bodies received."""
    requests: float


@dataclass
class Outcome:
    """What became of one entrant: its runs, each a sample by phase, or why there are none."""

    runs: list[dict[str, Sample]] = field(default_factory=list)
    medians: dict[str, Sample] = field(default_factory=dict)
    error: str | None = None


@dataclass
class Result:
    row: "Row"
    setting: Setting
    outcomes: dict[str, Outcome] = field(default_factory=dict)
    data: Data | None = None
    skipped: str | None = None

    def sample(self, label: str = "warmfs", phase: str = "") -> Sample:
        """Raises KeyError if it was not measured."""
        return self.outcomes[label].medians[phase]

    @property
    def size(self) -> int:
        return self.data.size if self.data else 0


class Target(NamedTuple):
    what: str
    measure: Callable[[Result], float]
    relation: Literal[">=", ">", "<=", "<"]
    bound: float


class Case(NamedTuple):
    """A row under one setting."""

    entrants: Sequence[Entrant]
    targets: Sequence[Target] = ()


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
