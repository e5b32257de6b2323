"""A mock of the Hugging Face Hub, with the link's latency, and the simulated store as its CDN."""

import time

from benchmarks.job import BUCKET
from benchmarks.stores.simulated import Simulated
from warmfs.testing import Link


class SimulatedHub(Simulated):
    def __init__(self, link: Link | None, tls: bool) -> None:
        from tests.hub import Hub

        super().__init__(link, tls)
        self._hub, cdn = Hub(), self.url
        self._hub.hook = lambda seen: time.sleep(link.latency if link else 0)
        self._hub.link = lambda blob: f"{cdn}/{BUCKET}/{blob.sha256}"
        self.url = self._hub.url

    def close(self) -> None:
        self._hub.__exit__()
        super().close()

    def put_stream(self, name: str, size: int) -> None:
        from tests.hub import Blob

        digest = f"{size:064x}"  # The content follows from the size.
        commit = self._hub.commit(f"me/{BUCKET}", {})
        self._hub.repositories[f"me/{BUCKET}"].commits[commit][name] = Blob(
            size, digest[24:], digest
        )
        super().put_stream(digest, size)

    def reset_counters(self) -> None:
        self._hub.log.clear()
        super().reset_counters()

    def counters(self) -> tuple[int, int]:
        wire, requests = super().counters()
        return wire, requests + len(self._hub.log)
