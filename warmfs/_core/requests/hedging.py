"""When a request has stalled, and a second one is worth sending. No I/O, no threads."""

from warmfs._core.requests.limiter import MIN_SAMPLE_BYTES

_MIN_IDLE_SECONDS = 1.0
_IDLE_PER_LATENCY = 4
_VERY_SLOW_FACTOR = 8
# Hedges add at most one request in eight, after a few to start with.
_HEDGE_SHARE = 1 / 8
_FIRST_HEDGES, _MAX_SAVED_HEDGES = 4, 16
_SMOOTHING = 0.2


class HedgePolicy:
    """Its fields are estimates, so threads update them without a lock."""

    def __init__(self) -> None:
        self._latency = 0.0
        self._rate = 0.0
        self._hedges = float(_FIRST_HEDGES)

    def started(self) -> None:
        if self._hedges < _MAX_SAVED_HEDGES:
            self._hedges += _HEDGE_SHARE

    def succeeded(self, latency: float, seconds: float, size: int) -> None:
        """A request got its first byte after `latency`, and all `size` after `seconds`."""
        self._latency += _SMOOTHING * (latency - self._latency)
        if size >= MIN_SAMPLE_BYTES and seconds > 0:
            rate = size / seconds
            self._rate += _SMOOTHING * (rate - self._rate) if self._rate else rate

    def is_stalled(self, elapsed: float, idle: float, received: int) -> bool:
        """Whether a request has gone quiet, or lags far behind the usual rate."""
        allowed = max(_MIN_IDLE_SECONDS, _IDLE_PER_LATENCY * self._latency)
        lagging = self._rate and elapsed - _VERY_SLOW_FACTOR * received / self._rate > allowed
        return idle > allowed or bool(lagging)

    def take_hedge(self) -> bool:
        if self._hedges < 1:
            return False
        self._hedges -= 1
        return True
