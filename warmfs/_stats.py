"""Counters that say whether the cache helps, and where the time goes."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, asdict, dataclass, field, fields
from typing import Any

from warmfs._util.extension import describe_transport, transport_name


@dataclass(slots=True)
class Counters:
    """What one backend has done in this process. Updated without a lock, as reads are hot."""

    hits: int = 0
    """Visits to a block that an earlier read, a prefetch or another process had brought."""
    misses: int = 0
    """Visits to a block that had to be fetched, on demand or by read-ahead."""
    bytes_served: int = 0
    """Bytes that reads have returned to the program."""
    bytes_fetched: int = 0
    """Bytes that were downloaded from the store."""
    bytes_written: int = 0
    """Bytes that were given to the backend to write."""
    read_ahead_bytes: int = 0
    """Bytes that were fetched ahead of a reader."""
    read_ahead_wasted_bytes: int = 0
    """Bytes that were fetched ahead of a reader, and then dropped from the cache unread."""
    evictions: int = 0
    """Blocks that were dropped from this process's cache to make room."""
    requests: int = 0
    """Calls to the backend, other than those that upload."""
    retries: int = 0
    """Requests that were repeated after a transient error or a damaged reply."""
    hedges: int = 0
    """Second requests for a range whose first had stalled."""
    checksum_failures: int = 0
    """Reads whose bytes did not match the store's checksum."""
    stat_hits: int = 0
    """Lookups of a file's size and version that were answered without a request of their own."""
    stat_misses: int = 0
    """Lookups of a file's size and version that asked the store."""
    waits: int = 0
    """How many times a caller has waited for the store."""
    wait_seconds: float = 0.0
    """Time that callers spent waiting for the store, summed over threads."""
    _: KW_ONLY
    http_requests: int = 0
    """Every HTTP request that warmfs has sent to the store, those that upload included."""
    throttles: int = 0
    """Retries after the store had asked for less traffic."""
    opens: int = 0
    """Files opened for reading, or read in one call."""
    read_wait_seconds: float = 0.0
    """The part of `wait_seconds` that went on reads."""
    write_wait_seconds: float = 0.0
    """The part of `wait_seconds` that went on writes."""
    list_wait_seconds: float = 0.0
    """The part of `wait_seconds` that went on listings. The rest went on stats, copies and such."""
    serial_waits: int = 0
    """The program's waits for a read, during which none of its other threads finished one."""
    serial_wait_seconds: float = 0.0
    """The time that the `serial_waits` took."""

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        """A pickle from an earlier release lacks some fields."""
        defaults = type(self)()
        for each in fields(self):
            setattr(self, each.name, state[1].get(each.name, getattr(defaults, each.name)))

    @property
    def hit_rate(self) -> float:
        """The share of visits to a block that were hits, from 0 to 1."""
        return self.hits / max(self.hits + self.misses, 1)

    @property
    def fetched_per_served(self) -> float:
        """`bytes_fetched` divided by `bytes_served`.

        Below 1, the cache saves traffic. Above 1, blocks or read-ahead go unused.
        """
        return self.bytes_fetched / max(self.bytes_served, 1)


COUNTER_NAMES = tuple(counter.name for counter in fields(Counters))


@dataclass(slots=True)
class Stats(Counters):
    """What `warmfs.stats` returns: the counters' totals, the cache's size, and each backend's part.

    It is a snapshot, and does not change. Print it for a summary.
    """

    cached_bytes: int = 0
    """Bytes in this process's cache or on their way to it. For a job, its fullest process's."""
    max_bytes: int = 0
    """The setting `max_bytes`."""
    backends: Mapping[str, Counters] = field(default_factory=dict)
    """The same counters for each backend, by its name."""
    _: KW_ONLY
    processes: int = 1
    """How many processes these counts come from, running or ended."""
    other_processes: int = 0
    """How many more processes `stats(job=True)` would include."""
    diagnosis: str | None = None
    """The likely reason why the job waits for the store, and the remedy. None if all is well."""

    @property
    def transport(self) -> str:
        """What sends the HTTP requests: `"native"` for the C extension, or else `"pycurl"`."""
        return transport_name()

    def as_dict(self) -> dict[str, Any]:
        """Every figure by its name, in a form that `json.dumps` takes."""
        rates = {"hit_rate": self.hit_rate, "fetched_per_served": self.fetched_per_served}
        return asdict(self) | rates | {"transport": self.transport}

    def __str__(self) -> str:
        lines = describe_counts(self)
        if count := self.other_processes:
            others = "1 other process" if count == 1 else f"{count} other processes"
            lines.append(f"left out: {others} of this job; see warmfs.stats(job=True)")
        if self.diagnosis:
            lines.append(f"likely cause: {self.diagnosis}")
        return "\n".join([*lines, f"transport: {describe_transport()}"])


def describe_counts(stats: Stats) -> list[str]:
    lines = [f"cache: {format_size(stats.cached_bytes)} of {format_size(stats.max_bytes)}"]
    if stats.processes > 1:
        lines = [f"job: {stats.processes} processes", f"{lines[0]} in the fullest"]
    for name, c in stats.backends.items():
        if c == Counters():
            continue
        lines += [
            f"{name}:",
            f"  hit rate    {c.hit_rate:.0%} ({c.hits} hits, {c.misses} misses, "
            f"{c.evictions} evictions)",
            f"  traffic     {format_size(c.bytes_fetched)} fetched for "
            f"{format_size(c.bytes_served)} served ({c.fetched_per_served:.2f}x), "
            f"{format_size(c.bytes_written)} written",
            f"  read-ahead  {format_size(c.read_ahead_bytes)}, of which "
            f"{format_size(c.read_ahead_wasted_bytes)} wasted",
            f"  waiting     {c.wait_seconds:.2f} s in {c.waits} waits{_describe_waits(c)}",
            f"  requests    {c.http_requests or c.requests} ({c.retries} retries, "
            f"{c.throttles} throttled, {c.hedges} hedges, "
            f"{c.checksum_failures} checksum failures)",
            f"  stat cache  {c.stat_hits} hits, {c.stat_misses} misses",
        ]
    return lines


def _describe_waits(c: Counters) -> str:
    parts = {
        "reading": c.read_wait_seconds,
        "writing": c.write_wait_seconds,
        "listing": c.list_wait_seconds,
    }
    parts["other"] = c.wait_seconds - sum(parts.values())
    shown = [f"{seconds:.2f} s {name}" for name, seconds in parts.items() if seconds >= 0.005]
    return f" ({', '.join(shown)})" if shown else ""


def format_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"
