"""Tells a store that is silently working on a long request from one that is dead."""

from collections.abc import Callable

# A copy between regions or storage classes can be this slow.
_SLOWEST_BYTES_PER_SECOND = 10e6
# The stores say "several minutes". Beyond this, it is more likely the request that is lost.
_LONGEST_WORK_SECONDS = 900.0


class LivenessProbe:
    """Keeps alive one request that makes the store copy or assemble `size` bytes.

    S3 sends whitespace while it works, but other stores send nothing. So for as long as the work
    may take, an answer to another request counts as a sign of life. `probe` sends that request,
    and is called with a timeout in seconds.
    """

    def __init__(self, size: int, idle_timeout: float, probe: Callable[[float], bool]) -> None:
        self._work = min(size / _SLOWEST_BYTES_PER_SECOND, _LONGEST_WORK_SECONDS)
        self._interval = idle_timeout / 4
        self._probe = probe
        self._asked_at = 0.0

    def confirms_alive(self, heard_at: float, now: float) -> bool:
        """Probe, if that is due. `heard_at` is when a byte of the request itself last travelled."""
        if now - heard_at > self._work or now - max(heard_at, self._asked_at) < self._interval:
            return False
        self._asked_at = now
        return self._probe(self._interval)
