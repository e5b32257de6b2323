"""The AWS Common Runtime's S3 client, which splits an object into parallel ranges by itself."""

import threading
from collections.abc import Callable, Iterable
from typing import Any
from urllib.parse import urlsplit

from awscrt import auth, http, io, s3

from benchmarks.job import ACCESS_KEY, BUCKET, REGION, SECRET_KEY, Job
from benchmarks.memory import huge_pages

_FILES_IN_FLIGHT = 64


class CrtClient:
    def __init__(self, job: Job) -> None:
        self._host = urlsplit(job.url).netloc
        tls = None
        if job.ca_file:
            context = io.TlsContextOptions()
            context.override_default_trust_store_from_path(ca_filepath=job.ca_file)
            tls = io.ClientTlsContext(context).new_connection_options()
        keys = auth.AwsCredentialsProvider.new_static(ACCESS_KEY, SECRET_KEY)
        self._client = s3.S3Client(
            region=REGION,
            signing_config=s3.create_default_s3_signing_config(
                region=REGION, credential_provider=keys
            ),
            tls_mode=s3.S3RequestTlsMode.ENABLED if tls else s3.S3RequestTlsMode.DISABLED,
            tls_connection_options=tls,
        )

    def stream(self, name: str, consume: Callable[[Any], None]) -> None:
        self._get(name, on_body=lambda chunk, **_: consume(chunk)).result()

    def cat(self, name: str) -> memoryview:
        whole = memoryview(b"")

        def allocate(headers: list[tuple[str, str]], **_: Any) -> None:
            nonlocal whole
            whole = huge_pages(int(http.HttpHeaders(headers).get("Content-Length")))

        def keep(chunk: bytes, offset: int, **_: Any) -> None:
            whole[offset : offset + len(chunk)] = chunk

        self._get(name, on_headers=allocate, on_body=keep).result()
        return whole

    read = cat

    def read_each(self, names: Iterable[str], consume: Callable[[str, Any], None]) -> None:
        """Hand each object, which must fit one part, to `consume`, with 64 in flight."""
        slots = threading.Semaphore(_FILES_IN_FLIGHT)

        def start(name: str) -> Any:
            slots.acquire()
            return self._get(
                name,
                on_body=lambda chunk, **_: consume(name, chunk),
                on_done=lambda **_: slots.release(),
            )

        for finished in [start(name) for name in names]:
            finished.result()

    def _get(self, name: str, **callbacks: Any) -> Any:
        headers = http.HttpHeaders([("Host", self._host)])
        request = http.HttpRequest("GET", f"/{BUCKET}/{name}", headers)
        made = self._client.make_request(
            type=s3.S3RequestType.GET_OBJECT, request=request, **callbacks
        )
        # A request that is collected is cancelled, so its future keeps it alive.
        made.finished_future.add_done_callback(lambda _, made=made: None)
        return made.finished_future


connect = CrtClient
