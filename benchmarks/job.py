"""What the runner tells a client's process. This module imports nothing of warmfs."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from benchmarks.source import Claim

BUCKET = "bench"
ACCESS_KEY, SECRET_KEY, REGION = "testing", "testing-secret", "us-east-1"

WARM_UP = "warm-up.safetensors"
"""A tiny object, which has nothing to do with any row's data."""

OURS = ("warmfs", "released")
"""The clients that are warmfs: the working tree, and the baseline revision."""

Workload = Callable[[Any, "Job", Any], list[Claim]]


class Missing(Exception):
    """A client, a server or a command is not there. The report says so in place of a time."""


@dataclass
class Data:
    """What a data set's builder tells workloads about it."""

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
    tool: str | None
    """The path of what the client runs or loads: a program, a library or a copy of warmfs."""
    tensorflow: str | None
    environment: dict[str, str]
    touch: int
    """Bytes of memory to touch before the clock starts."""
    connections: int
    """How many ranges a client that does not tune itself should keep in flight on this link."""
    cores: list[int] | None
    busy: bool
    """Run a Python thread that never pauses beside each phase."""
    warm_up: bool
    """Do the row's operation on `WARM_UP` first, so that libraries load off the clock."""
