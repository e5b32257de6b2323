"""What all credentials for one store have in common, within a process."""

import time
import zlib

from warmfs._core.requests.scheduler import Link

_SLOTS = 4096


class Moments:
    """When something last happened to each path, in fixed space. It may answer too late a time."""

    def __init__(self) -> None:
        self._times = [0.0] * _SLOTS

    def mark(self, path: str) -> None:
        self._times[_slot(path)] = time.time()

    def mark_all(self) -> None:
        self._times = [time.time()] * _SLOTS

    def is_before(self, path: str, moment: float) -> bool:
        return self._times[_slot(path)] < moment


def _slot(path: str) -> int:
    return zlib.crc32(path.encode(errors="surrogatepass")) % _SLOTS


class Endpoint:
    def __init__(self) -> None:
        self.link = Link()
        self.identities: set[str] = set()
        self.caches_metadata = False
        self.forgotten = Moments()
        """Other processes' records from before then are not believed."""
        self.written_in = Moments()
        """By directory."""


endpoints: dict[str, Endpoint] = {}


def endpoint_for(name: str) -> Endpoint:
    return endpoints.get(name) or endpoints.setdefault(name, Endpoint())
