"""The shape of the network between the server and its clients."""

import threading
from dataclasses import dataclass

# A transfer that fell behind may catch up by this many seconds. That absorbs oversleeping and a
# busy CPU, yet a client that stopped reading cannot bank its idle time.
_CATCH_UP = 0.02

# Data moves in chunks of this many seconds of one connection: each chunk costs a wake-up.
_CHUNK_SECONDS = 0.01
MAX_CHUNK = 1 << 20


@dataclass(frozen=True)
class Link:
    """A simulated network, for `GCSServer`. The defaults resemble a cloud's.

    Downloads and uploads each have the whole rate. Opening a connection costs nothing extra.
    """

    latency: float = 0.030
    """Seconds from a request to the first byte of its reply."""
    connection_rate: float = 100e6
    """Bytes a second on one connection. `math.inf` is no limit."""
    total_rate: float = 1250e6
    """Bytes a second on all connections together."""

    def __post_init__(self) -> None:
        if not (self.latency >= 0 and self.connection_rate > 0 and self.total_rate > 0):
            raise ValueError(f"a link needs a latency of 0 or more and positive rates: {self}")


class RateLimiter:
    """One direction of a link. It hands out deadlines, and neither sleeps nor reads a clock."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._lock = threading.Lock()  # Guards _free_at.
        self._free_at = 0.0
        self.chunk_size = int(min(max(link.connection_rate * _CHUNK_SECONDS, 1024), MAX_CHUNK))

    def reserve(self, size: int, previous: float, now: float) -> float:
        """When `size` bytes have crossed, on a connection whose last chunk was due `previous`."""
        start = max(previous, now - _CATCH_UP)
        with self._lock:
            # A reservation made ahead of time must not keep the link from others until then.
            free_at = self._free_at = (
                max(self._free_at, min(start, now)) + size / self._link.total_rate
            )
        return max(free_at, start + size / min(self._link.connection_rate, self._link.total_rate))
