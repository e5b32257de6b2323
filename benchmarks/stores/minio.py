"""MinIO over TLS, with its data in memory: a real S3 for the rows that copy."""

import json
import shutil
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from benchmarks import isolation
from benchmarks.job import ACCESS_KEY, BUCKET, REGION, SECRET_KEY, Missing
from benchmarks.source import MIB, Checker, Claim
from benchmarks.stores.base import NativeStore

_THREADS = 4
_DELETES = 1000  # The most that S3 takes in a request.

# Stocking and checking thousands of objects is several times quicker without boto3's signing.
_OPEN_POLICY = {
    "Version": "2012-10-17",
    "Statement": [
        {
            "Effect": "Allow",
            "Principal": "*",
            "Action": ["s3:GetObject", "s3:PutObject"],
            "Resource": f"arn:aws:s3:::{BUCKET}/*",
        }
    ],
}


class Minio(NativeStore):
    def _start(self) -> None:
        import boto3
        import botocore.config
        import urllib3

        if not (program := shutil.which("minio")):
            raise Missing("minio is not on the PATH")
        isolation.require()
        environment = {
            "MINIO_ROOT_USER": ACCESS_KEY,
            "MINIO_ROOT_PASSWORD": SECRET_KEY,
            "MINIO_BROWSER": "off",
            "MINIO_UPDATE": "off",
        }
        options = ["--address", f"127.0.0.1:{self._port}", "--certs-dir", self._folder]
        self._launch([program, "server", *options, self._folder / "data"], environment)
        self._s3 = boto3.client(
            "s3",
            endpoint_url=self.url,
            verify=self.ca_file,
            region_name=REGION,
            aws_access_key_id=ACCESS_KEY,
            aws_secret_access_key=SECRET_KEY,
            # MinIO listens before it is ready, and says 503 until then.
            config=botocore.config.Config(retries={"max_attempts": 10}),
        )
        self._s3.create_bucket(Bucket=BUCKET)
        self._s3.put_bucket_policy(Bucket=BUCKET, Policy=json.dumps(_OPEN_POLICY))
        self._http = urllib3.PoolManager(maxsize=_THREADS, ca_certs=self.ca_file)

    def empty(self) -> None:
        pages = self._s3.get_paginator("list_objects_v2").paginate(Bucket=BUCKET)
        self._delete(entry["Key"] for page in pages for entry in page.get("Contents", ()))

    def put(self, name: str, data: Any) -> None:
        reply = self._http.request("PUT", f"{self.url}/{BUCKET}/{name}", body=data)
        if reply.status != 200:
            raise RuntimeError(f"MinIO refused {name}: {reply.data.decode()}")

    def check_uploads(self, claims: Sequence[Claim]) -> list[Claim]:
        with ThreadPoolExecutor(_THREADS) as pool:
            settled = list(pool.map(self._read_back, claims))
        self._delete(claim.stored_as for claim in claims if claim.stored_as)
        return settled

    def _read_back(self, claim: Claim) -> Claim:
        checker = Checker(claim.start)
        url = f"{self.url}/{BUCKET}/{claim.stored_as}"
        for chunk in self._http.request("GET", url, preload_content=False).stream(MIB):
            checker.feed(chunk)
        return checker.claim(claim.size)

    def _delete(self, names: Iterable[str]) -> None:
        objects = [{"Key": name} for name in names]
        for start in range(0, len(objects), _DELETES):
            batch = {"Objects": objects[start : start + _DELETES], "Quiet": True}
            self._s3.delete_objects(Bucket=BUCKET, Delete=batch)

    def reset_counters(self) -> None:
        """MinIO's traffic is not counted."""

    def counters(self) -> tuple[None, None]:
        return None, None
