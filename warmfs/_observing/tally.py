"""The counts of a set of processes, which can be added up and compared. No I/O, no threads."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from operator import attrgetter

from warmfs._observing.diagnosis import Evidence, diagnose
from warmfs._observing.sample import DownloadSample
from warmfs._stats import COUNTER_NAMES, Counters, Stats

values_of = attrgetter(*COUNTER_NAMES)
_TYPES = [type(zero) for zero in values_of(Counters())]


def counters_from(values: Iterable[float]) -> Counters:
    """The reverse of `values_of`."""
    return Counters(
        **{
            name: kind(value)
            for name, kind, value in zip(COUNTER_NAMES, _TYPES, values, strict=True)
        }
    )


def total_of(counters: Iterable[Counters]) -> Counters:
    return counters_from(map(sum, zip(*map(values_of, [Counters(), *counters]), strict=True)))


@dataclass(frozen=True)
class Tally:
    """Times are by `time.monotonic`, which the processes of a machine share."""

    backends: Mapping[str, Counters] = field(default_factory=dict)
    sample: DownloadSample = field(default_factory=DownloadSample)
    processes: int = 0
    """Those that have counted anything."""
    began: float = math.inf
    at: float = 0.0
    """When it was last brought up to date."""
    reader_seconds: float = 0.0
    """The time since `began`, summed over the processes that have opened a file."""
    cached_bytes: int = 0
    max_bytes: int = 0
    shared: bool = False

    def __add__(self, other: "Tally") -> "Tally":
        both = (self, other)
        names = sorted({*self.backends, *other.backends})
        # A parent that reads nothing may well have other settings than its workers.
        readers = [each for each in both if each.reader_seconds] or both
        return Tally(
            {
                name: total_of(t.backends[name] for t in both if name in t.backends)
                for name in names
            },
            self.sample + other.sample,
            self.processes + other.processes,
            min(self.began, other.began),
            max(self.at, other.at),
            self.reader_seconds + other.reader_seconds,
            max(self.cached_bytes, other.cached_bytes),
            max(each.max_bytes for each in readers),
            any(each.shared for each in readers),
        )

    def stats(self, earlier: "Tally | None" = None) -> Stats:
        """What has been counted, or with an older tally of the same processes, counted since."""
        earlier = earlier or Tally(at=min(self.began, self.at))
        backends = {
            name: _difference(counters, earlier.backends.get(name, Counters()))
            for name, counters in sorted(self.backends.items())
        }
        total = total_of(backends.values())
        evidence = Evidence(
            total,
            self.sample.since(earlier.sample),
            seconds=max(self.at - earlier.at, self.reader_seconds - earlier.reader_seconds),
            processes=self.processes,
            max_bytes=self.max_bytes,
            shared=self.shared,
        )
        return Stats(
            **dict(zip(COUNTER_NAMES, values_of(total), strict=True)),
            cached_bytes=self.cached_bytes,
            max_bytes=self.max_bytes,
            backends=backends,
            processes=max(self.processes, 1),
            diagnosis=diagnose(evidence),
        )


def _difference(later: Counters, earlier: Counters) -> Counters:
    """Never negative, even if someone has deleted a record in between."""
    pairs = zip(values_of(later), values_of(earlier), strict=True)
    return counters_from(max(now - then, 0) for now, then in pairs)
