"""The three stores as they really are, seen without warmfs, and the faults that they inject.

Each runs in a process of its own. Names are relative to the store's `root`.
"""

import math
import random
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from tests.soak.files import LARGE, MIB

BUCKET = "soak"

# The share of requests that each fault strikes, among those that it can.
_RATE = 0.006
# moto is slow and gets few requests, so more of them must fail.
_S3_RATE = 0.015
_EMPTY_PAGE_RATE = 0.25
# Longer than warmfs waits before it hedges.
_STALL_SECONDS, _STALL_RATE = 1.5, 0.0003
# Large requests are few, so more of them are cut or stalled far into their bodies.
_LARGE_RATE = 0.05
# Keeps a request in flight for long enough that other readers come to want its blocks.
_LATENCY_SECONDS = 0.02


class Address(NamedTuple):
    scheme: str
    root: str
    options: dict


class Store:
    def __init__(self):
        self._injected = Counter()

    def snapshot(self):
        """Every file's content."""
        return {name: self.get(name) for name in self.names()}

    def take_uploads(self):
        """The names of the unfinished uploads that no earlier call has given."""
        return []

    def misbehave(self, seed):
        """Start injecting faults."""

    def behave(self):
        """Stop injecting faults, answer downloads after a pause, and count bytes from zero."""

    def expire_tokens(self):
        pass

    def sent(self, name):
        """The bytes of a file that went out since `behave`. None where there is no server."""

    def injected(self):
        return self._injected

    def _counting(self, label):
        return lambda *_: self._injected.update([label])


class Posix(Store):
    def __init__(self, folder):
        super().__init__()
        self._root = Path(folder, "posix")

    def address(self):
        return Address("file", str(self._root), {})

    def names(self):
        return [str(p.relative_to(self._root)) for p in self._root.rglob("*") if p.is_file()]

    def get(self, name):
        return (self._root / name).read_bytes()

    def put(self, name, data):
        (self._root / name).parent.mkdir(parents=True, exist_ok=True)
        (self._root / name).write_bytes(data)

    def delete(self, name):
        (self._root / name).unlink()


class GCS(Store):
    def __init__(self, folder):
        from warmfs.testing import GCSServer

        super().__init__()
        self._server = GCSServer(page_size=8)
        self._server.create_bucket(BUCKET)
        self._server.grant("soaker", BUCKET, "get", "list", "create", "delete")
        self._known_uploads = Counter()

    def address(self):
        login = {"refresh_token": "soaker", "client_id": "id", "client_secret": "secret"}
        token = {"type": "authorized_user", "token_uri": self._server.token_url, **login}
        return Address("gs", BUCKET, {"endpoint_url": self._server.url, "token": token})

    def names(self):
        return self._server.names(BUCKET)

    def get(self, name):
        return self._server.get(BUCKET, name)

    def put(self, name, data):
        self._server.put(BUCKET, name, data)

    def delete(self, name):
        self._server.delete(BUCKET, name)

    def take_uploads(self):
        known = self._known_uploads
        self._known_uploads = Counter(name for _, name in self._server.open_uploads)
        return list((self._known_uploads - known).elements())

    def misbehave(self, seed):
        from warmfs.testing import Fault

        draw = random.Random(seed)

        def inject(label, probability=_RATE, **fault):
            chance = {"probability": probability, "seed": draw.getrandbits(32)}
            self._server.inject(Fault(before=self._counting(label), **chance, **fault))

        def findable(request):
            # Nobody can cancel an upload whose id was lost with the reply.
            return request.kind not in ("upload_start", "multipart_start")

        def changes(request):
            return request.method != "GET" and request.kind != "token" and findable(request)

        self._server.clear_faults()
        for status in (429, 500, 503):
            inject("error", _RATE / 3, status=status)
        inject("reset", reset=True)
        inject("lost reply", lose_reply=True, when=findable)
        inject("lost reply", 3 * _RATE, lose_reply=True, when=changes)
        inject("lost reply", 3 * _RATE, lose_reply=True, status=503, when=changes)
        inject("cut body", cut_after=draw.randrange(100), when=findable)
        inject("cut body", 2 * _RATE, kind="download", cut_after=draw.randrange(20_000))
        inject("ignored range", kind="download", ignore_range=True)
        inject("empty page", _EMPTY_PAGE_RATE, kind="list", page_size=0)
        inject("stall", _STALL_RATE, kind="download", hang=_STALL_SECONDS)
        large = {"kind": "download", "name": LARGE}
        inject("cut body", _LARGE_RATE, **large, cut_after=draw.randrange(MIB))
        inject("stall", _LARGE_RATE / 5, **large, hang=_STALL_SECONDS, hang_after=MIB // 3)

    def behave(self):
        from warmfs.testing import Fault

        self._server.clear_faults()
        self._injected["expired token"] += sum(r.status == 401 for r in self._server.requests)
        self._server.clear_log()
        self._server.inject(Fault(kind="download", hang=_LATENCY_SECONDS))

    def expire_tokens(self):
        self._server.expire_tokens()

    def sent(self, name):
        spans = [r.span for r in self._server.requests if r.name == name and r.span]
        return sum(stop - start for start, stop in spans)


class S3(Store):
    def __init__(self, folder):
        from tests.s3_server import S3Server

        super().__init__()
        self._server = S3Server().__enter__()  # It ends with the process.
        self._client = self._server.client
        self._client.create_bucket(Bucket=BUCKET)

    def address(self):
        return Address("s3", BUCKET, self._server.options)

    def names(self):
        listing = self._client.list_objects_v2(Bucket=BUCKET)
        return [entry["Key"] for entry in listing.get("Contents", ())]

    def get(self, name):
        return self._server.get(f"{BUCKET}/{name}")

    def put(self, name, data):
        self._server.put(f"{BUCKET}/{name}", data)

    def delete(self, name):
        self._client.delete_object(Bucket=BUCKET, Key=name)

    def take_uploads(self):
        uploads = self._server.uploads(BUCKET)
        for upload in uploads:
            self._client.abort_multipart_upload(
                Bucket=BUCKET, Key=upload["Key"], UploadId=upload["UploadId"]
            )
        return [upload["Key"] for upload in uploads]

    def misbehave(self, seed):
        draw = random.Random(seed)

        def inject(label, method=None, rate=_S3_RATE, only=lambda seen: True, **fault):
            def when(seen):
                return only(seen) and draw.random() < rate

            before = self._counting(label)
            self._server.fail(method, when=when, times=math.inf, before=before, **fault)

        def findable(seen):
            return "uploads" not in seen.query

        def lists_from_the_start(seen):
            return "list-type" in seen.query and "continuation-token" not in seen.query

        self._server.faults.clear()
        inject("error", rate=_S3_RATE / 2, status=500)
        inject("error", rate=_S3_RATE / 2, status=503, code="SlowDown")
        inject("reset", status=500, lose_reply=True)
        inject("lost reply", lose_reply=True, only=findable)
        inject("lost reply", "PUT", 3 * _S3_RATE, lose_reply=True)
        inject("cut body", "GET", 2 * _S3_RATE, cut_after=draw.randrange(5000))
        inject("ignored range", "GET", only=lambda seen: "range" in seen.headers, ignore_range=True)
        inject("empty page", "GET", _EMPTY_PAGE_RATE, lists_from_the_start, edit=_empty_page)

    def behave(self):
        self._server.faults.clear()  # moto's own pace is pause enough.
        self._server.log.clear()

    def sent(self, name):
        path = f"{BUCKET}/{name}"
        return sum(seen.sent for seen in self._server.log if seen.path == path)


def _empty_page(response):
    from moto.s3.models import s3_backends

    # A token of moto's stands for the name to go on after, and "!" comes before all of ours.
    s3_backends["123456789012"]["aws"]._pagination_tokens["start"] = "!"
    response.set_data(
        "<ListBucketResult><IsTruncated>true</IsTruncated><KeyCount>0</KeyCount>"
        "<NextContinuationToken>start</NextContinuationToken></ListBucketResult>"
    )


STORES = {"posix": Posix, "gcs": GCS, "s3": S3}
