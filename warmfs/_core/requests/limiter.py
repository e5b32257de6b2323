"""How many requests to send one store at once, judged from its answers. No I/O, no threads."""

import math
from typing import NamedTuple

INITIAL_LIMIT = 32
"""13 connections fill a 10 Gbit/s link at 100 MB/s each, and as many again are waiting for their
first byte."""
MAX_LIMIT = 256
"""Enough for 100 Gbit/s."""
SLOW_SECONDS = 3.0
"""A request that moves bytes for all this time is sharing a slow network with too many others."""
MIN_SAMPLE_BYTES = 512 * 1024
"""A smaller request says little about throughput."""

# The limit is cut at most this often, since errors come in bursts and a cut takes time to work.
_CUT_INTERVAL_SECONDS = 0.5
_RECOVERY_PER_SUCCESS = 0.25
_SLOW_FLOOR = 4

# Requests count as filling the limit from this share of it.
_SATURATED = 0.75
# More requests cannot help a process that would then use more than this share of its cores.
_MAX_CPU_SHARE = 0.7
_MAX_STEP = 4
# A step is kept if it raises throughput by the first factor. Another follows if the gain was at
# least the second share of the step.
_MIN_GAIN, _FULL_GAIN = 1.2, 0.8
_HEADROOM = 1.25
_PROBE_INTERVAL_SECONDS = 30.0


class Sample(NamedTuple):
    """A large request that has succeeded."""

    size: int
    began: float
    ended: float
    in_flight: int
    """The requests that were running when it ended."""
    cpu_share: float
    """How much of its cores the process used meanwhile, from 0 to 1."""


class Limiter:
    """Its fields are estimates, so threads update them without a lock.

    `ceiling` is the concurrency that has proved useful. While requests fill it, it is raised on
    trial, and stays raised as far as throughput has followed. `limit` falls below it when the
    store throttles or the network is slow, and recovers with each success.
    """

    def __init__(self) -> None:
        self.limit = float(INITIAL_LIMIT)
        self.ceiling = INITIAL_LIMIT
        self._last_cut = -math.inf
        self._samples: list[Sample] = []
        self._sample_from = -math.inf
        self._before_trial: tuple[int, float] | None = None
        """The ceiling and the throughput from before the step that is on trial."""

    def succeeded(self, seconds: float) -> None:
        if seconds < SLOW_SECONDS / 2:
            self.limit = min(self.limit + _RECOVERY_PER_SUCCESS, self.ceiling)

    def throttled(self, now: float) -> None:
        self._cut(now, floor=1)

    def slow(self, now: float) -> None:
        self._cut(now, floor=_SLOW_FLOOR)

    def measured(self, sample: Sample) -> None:
        if sample.began < self._sample_from or sample.in_flight < self.ceiling * _SATURATED:
            return
        samples = self._samples
        samples.append(sample)
        if len(samples) >= self.ceiling // 4 and samples is self._samples:
            self._samples = []
            self._judge(samples, sample.ended)

    def _judge(self, samples: list[Sample], now: float) -> None:
        count = len(samples)
        seconds = sum(sample.ended - sample.began for sample in samples) / count
        # Little's law gives the throughput without waiting for all running requests to end.
        throughput = sum(sample.size * sample.in_flight for sample in samples) / count / seconds
        if self._before_trial:
            ceiling, before = self._before_trial
            gain = throughput / before
            if gain < _FULL_GAIN * self.ceiling / ceiling:
                useful = int(ceiling * gain * _HEADROOM) if gain >= _MIN_GAIN else ceiling
                return self._settle(min(useful, self.ceiling), now)
        cpu_share = sum(sample.cpu_share for sample in samples) / count
        # If the network is full already, a step makes each request that many times slower. So it is
        # kept small enough that they do not come to count as slow.
        step = min(_MAX_STEP, SLOW_SECONDS / 2 / seconds, _MAX_CPU_SHARE / max(cpu_share, 0.01))
        if step < 2 or self.ceiling == MAX_LIMIT:
            self._before_trial = None
            return None
        self._before_trial, self._sample_from = (self.ceiling, throughput), now
        self.limit = self.ceiling = min(int(self.ceiling * step), MAX_LIMIT)
        return None

    def _settle(self, ceiling: int, now: float) -> None:
        self.ceiling, self.limit = ceiling, min(self.limit, ceiling)
        self._before_trial, self._sample_from = None, now + _PROBE_INTERVAL_SECONDS

    def _cut(self, now: float, floor: int) -> None:
        if now - self._last_cut >= _CUT_INTERVAL_SECONDS and self.limit > floor:
            self._last_cut = now
            self.limit = max(self.limit / 2, floor)
            self._settle(max(int(self.limit), INITIAL_LIMIT), now)
