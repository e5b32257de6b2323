"""warmfs's own test server, on a shaped link. It is the working tree's, whatever the client."""

import base64
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import google_crc32c

from benchmarks.job import BUCKET
from benchmarks.source import Claim, pieces
from benchmarks.stores.base import Store
from warmfs.testing import GCSServer, Link
from warmfs.testing._server import ServerProcess


class Simulated(Store):
    def __init__(self, link: Link | None, tls: bool) -> None:
        self.server = ServerProcess(link, tls)
        self.server.create_bucket(BUCKET)
        self.url, self.ca_file = self.server.url, self.server.ca_file
        self.pid = self.server.run(_pid)

    def close(self) -> None:
        self.server.close()

    def empty(self) -> None:
        self.server.run(_empty)

    def put(self, name: str, data: Any) -> None:
        self.server.put(BUCKET, name, bytes(data))

    def put_stream(self, name: str, size: int) -> None:
        self.server.put_seeded(BUCKET, name, size)

    def copy_to(self, folder: str) -> None:
        self.server.run(_copy_to, folder)

    def check_uploads(self, claims: Sequence[Claim]) -> list[Claim]:
        return [claim._replace(intact=self._holds(claim)) for claim in claims]

    def _holds(self, claim: Claim) -> bool:
        assert claim.stored_as
        try:
            stored = self.server.stat(BUCKET, claim.stored_as)["crc32c"]
        except FileNotFoundError:
            return False
        self.server.delete(BUCKET, claim.stored_as)
        expected = google_crc32c.Checksum()
        for piece in pieces(claim.start, claim.size):
            expected.update(bytes(piece))
        return bool(base64.b64decode(stored) == expected.digest())

    def reset_counters(self) -> None:
        self.server.clear_log()

    def counters(self) -> tuple[int, int]:
        counters = self.server.counters()
        return counters.bytes_sent + counters.bytes_received, counters.requests


# These run in the server's process.


def _pid(server: GCSServer) -> int:
    return os.getpid()


def _empty(server: GCSServer) -> None:
    for name in reversed(server.names(BUCKET)):
        server.delete(BUCKET, name)


def _copy_to(server: GCSServer, folder: str) -> None:
    for name in server.names(BUCKET):
        Path(folder, name).parent.mkdir(exist_ok=True, parents=True)
        Path(folder, name).write_bytes(server.get(BUCKET, name))
