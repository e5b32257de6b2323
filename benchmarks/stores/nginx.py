"""nginx as an S3 that costs little: TLS with no shaping, on a core of its own."""

import http.client
import os
import shutil
import ssl
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.job import BUCKET, Missing
from benchmarks.source import GIB, Checker, Claim, pieces
from benchmarks.stores.base import NativeStore
from benchmarks.stores.listing import ListingServer

# glibc then reuses the memory of one upload's body for the next, in place of faulting it in again.
_MALLOC = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2 * GIB - 1)}


class _Request(NamedTuple):
    """A line of the access log, in which "-" stands for nothing."""

    method: str
    path: str
    status: str
    sent: str
    received: str
    part: str
    upload: str
    body_file: str


def _number(field: str) -> int:
    return 0 if field == "-" else int(field)


class Nginx(NativeStore):
    keep_prefix = "kept/"

    def _start(self) -> None:
        program = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")
        if not program:
            raise Missing("nginx is not installed")
        if not hasattr(os, "sched_getaffinity") or len(os.sched_getaffinity(0)) < 2:
            raise Missing("these rows need Linux and two cores")
        self.cores = sorted(os.sched_getaffinity(0))[:2]
        self._objects = self._folder / "objects" / BUCKET
        self._log = self._folder / "requests"
        self._objects.mkdir(parents=True)
        listing = self._cleanup.enter_context(ListingServer(self._objects))
        values = {
            "PORT": self._port,
            "LISTING_PORT": listing.port,
            "BUCKET": BUCKET,
            "KEEP_PREFIX": self.keep_prefix,
            "FOLDER": self._folder,
        }
        text = Path(__file__).with_suffix(".conf").read_text()
        for name, value in values.items():
            text = text.replace(f"@{name}@", str(value))
        (self._folder / "nginx.conf").write_text(text)
        self._launch([program, "-p", self._folder, "-c", "nginx.conf", "-e", "stderr"], _MALLOC)
        os.sched_setaffinity(self.pid, self.cores[:1])

    def empty(self) -> None:
        shutil.rmtree(self._objects)
        self._objects.mkdir()

    def put(self, name: str, data: Any) -> None:
        (self._objects / name).parent.mkdir(exist_ok=True, parents=True)
        (self._objects / name).write_bytes(data)

    def put_stream(self, name: str, size: int) -> None:
        with (self._objects / name).open("wb") as file:
            file.writelines(pieces(0, size))

    def check_uploads(self, claims: Sequence[Claim]) -> list[Claim]:
        requests = self._requests()
        settled = [claim._replace(intact=self._received(claim, requests)) for claim in claims]
        for body in (self._folder / "bodies").iterdir():
            body.unlink()
        return settled

    def _received(self, claim: Claim, requests: list[_Request]) -> bool:
        """Every upload must be complete and of the right size. A kept one is compared too."""
        assert claim.stored_as
        own = [r for r in requests if (r.path, r.status) == (f"/{BUCKET}/{claim.stored_as}", "200")]
        parts = {_number(r.part): r for r in own if r.method == "PUT"}
        is_complete = 0 in parts or any(r.method == "POST" and r.upload != "-" for r in own)
        if not is_complete or sum(_number(r.received) for r in parts.values()) != claim.size:
            return False
        if not claim.stored_as.startswith(self.keep_prefix):
            return True
        checker = Checker(claim.start)
        for _, part in sorted(parts.items()):
            checker.feed(Path(part.body_file).read_bytes())
        return bool(checker.claim(claim.size).intact)

    def reset_counters(self) -> None:
        self._requests()
        os.truncate(self._log, 0)

    def counters(self) -> tuple[int, int]:
        requests = self._requests()
        return sum(_number(r.sent) + _number(r.received) for r in requests), len(requests)

    def _requests(self) -> list[_Request]:
        # nginx logs a request after its reply, but has one thread: once it has answered a
        # request of ours, it has logged all those that it answered before.
        context = ssl.create_default_context(cafile=self.ca_file)
        connection = http.client.HTTPSConnection("127.0.0.1", self._port, context=context)
        connection.request("HEAD", "/barrier")
        connection.getresponse()
        connection.close()
        requests = (_Request(*line.split(" ")) for line in self._log.read_text().split("\n")[:-1])
        return [request for request in requests if request.path != "/barrier"]
