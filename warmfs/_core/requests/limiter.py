"""How hard to press one store, judged from its answers. No I/O, no threads."""

MAX_LEVEL = 32
"""Connections for read-ahead: 13 fill a 10 Gbit/s link at 100 MB/s each, and as many again are
waiting for their first byte."""

# One burst of refusals is one signal, and a cut needs a moment to show.
_CUT_INTERVAL_SECONDS = 0.5
_GROWTH_PER_SUCCESS = 0.25
# A request that moves all this time is sharing a thin link with too many others.
SLOW_SECONDS = 3.0
_SLOW_FLOOR = 4

_MIN_PATIENCE_SECONDS = 1.0
_PATIENCE_PER_LATENCY = 4
_VERY_SLOW_FACTOR = 8
# Hedges add at most one request in eight, after a few to start with.
_HEDGE_SHARE = 1 / 8
_FIRST_HEDGES, _MAX_SAVED_HEDGES = 4, 16
_SMOOTHING = 0.2
_MIN_RATE_SAMPLE = 512 * 1024


class Pacer:
    """Its fields are estimates, so threads update them without a lock."""

    def __init__(self) -> None:
        self.level = float(MAX_LEVEL)
        self._last_cut = -_CUT_INTERVAL_SECONDS
        self._latency = 0.0
        self._rate = 0.0
        self._hedges = float(_FIRST_HEDGES)

    def started(self) -> None:
        self._hedges = min(self._hedges + _HEDGE_SHARE, _MAX_SAVED_HEDGES)

    def succeeded(self, latency: float, seconds: float, size: int) -> None:
        """A request got its first byte after `latency`, and all `size` after `seconds`."""
        self._latency += _SMOOTHING * (latency - self._latency)
        if size >= _MIN_RATE_SAMPLE and seconds > 0:
            rate = size / seconds
            self._rate += _SMOOTHING * (rate - self._rate) if self._rate else rate
        if seconds < SLOW_SECONDS / 2:
            self.level = min(self.level + _GROWTH_PER_SUCCESS, MAX_LEVEL)

    def throttled(self, now: float) -> None:
        self._cut(now, floor=1)

    def slow(self, now: float) -> None:
        self._cut(now, floor=_SLOW_FLOOR)

    def is_stalled(self, elapsed: float, silent: float, received: int) -> bool:
        """Whether a request has gone quiet, or lags far behind the usual rate."""
        patience = max(_MIN_PATIENCE_SECONDS, _PATIENCE_PER_LATENCY * self._latency)
        lagging = self._rate and elapsed - _VERY_SLOW_FACTOR * received / self._rate > patience
        return silent > patience or bool(lagging)

    def take_hedge(self) -> bool:
        if self._hedges < 1:
            return False
        self._hedges -= 1
        return True

    def _cut(self, now: float, floor: int) -> None:
        if now - self._last_cut >= _CUT_INTERVAL_SECONDS and self.level > floor:
            self._last_cut = now
            self.level = max(self.level / 2, floor)
