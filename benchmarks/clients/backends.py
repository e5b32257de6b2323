"""warmfs and its fsspec peers, on the backends other than GCS and S3."""

import base64
import os
from typing import Any

from benchmarks.clients.files import FsspecClient
from benchmarks.job import BUCKET, OURS, SECRET_KEY, Job, Missing
from benchmarks.source import MIB


class Client(FsspecClient):
    """`opening` goes with each `open`."""

    def __init__(self, fs: Any, root: str, **opening: Any) -> None:
        super().__init__(fs, "", {})
        self._root, self._opening = root, opening

    def open(self, name: str, mode: str = "rb") -> Any:
        return self.fs.open(self.path(name), mode, **self._opening)


def _http(job: Job) -> tuple[str, str, dict[str, Any]]:
    return "http", f"{job.url}/{BUCKET}", {}


def _hub(job: Job) -> tuple[str, str, dict[str, Any]]:
    for name in [name for name in os.environ if name.startswith("HF_")]:
        del os.environ[name]
    os.environ.update(HF_ENDPOINT=job.url, HF_HOME=job.scratch, HF_HUB_DISABLE_XET="1")
    import huggingface_hub

    huggingface_hub.get_session()  # It would otherwise load its certificates on the clock.
    return "hf", f"me/{BUCKET}", {"token": False}


def _azure(job: Job) -> tuple[str, str, dict[str, Any]]:
    key = base64.b64encode(SECRET_KEY.encode()).decode()
    text = f"AccountName=bench;AccountKey={key};BlobEndpoint={job.url}"
    tuning = {"max_concurrency": job.connections} if job.client == "adlfs-tuned" else {}
    return "az", BUCKET, {"connection_string": text, **tuning}


_ADDRESSES = {"http": _http, "hf": _hub, "azure": _azure}


def connect(job: Job) -> Client:
    import fsspec

    scheme, root, options = _ADDRESSES[job.store](job)
    if job.client in OURS:
        import warmfs

        if scheme not in warmfs.plugins.schemes():
            raise Missing(f"it has no {scheme}://")
        return Client(warmfs.filesystem(scheme, **options), root)
    # Fewer round trips, and the next block is fetched while this one is read.
    tuning = {"block_size": 64 * MIB, "cache_type": "background"}
    fs = fsspec.filesystem(scheme, **options)
    return Client(fs, root, **tuning) if job.client.endswith("-tuned") else Client(fs, root)
