"""warmfs and its peers behind the few operations that workloads use.

warmfs is reached only by its public names, because the same code runs on the baseline revision.
"""

import importlib
from typing import Any, NamedTuple

from benchmarks.job import OURS, WARM_UP, Job


class Kind(NamedTuple):
    adapter: str | None
    """The module of this package whose `connect(job)` makes the client."""
    modules: tuple[str, ...] = ()
    """What must be installed."""
    native: bool = False
    """It opens sockets that Python cannot see, so it runs only where loopback is all there is."""


CLIENTS = {
    "warmfs": Kind("files"),
    "released": Kind("files"),
    "floor": Kind("floor", ("pycurl",)),
    "local": Kind("files"),
    "gcsfs": Kind("files", ("gcsfs",)),
    "gcsfs-16": Kind("files", ("gcsfs",)),
    "simplecache": Kind("files", ("gcsfs",)),
    "s3fs": Kind("files", ("s3fs",)),
    "fsspec-http": Kind("backends", ("aiohttp",)),
    "fsspec-http-tuned": Kind("backends", ("aiohttp",)),
    "fsspec-hf": Kind("backends", ("huggingface_hub",)),
    "fsspec-hf-tuned": Kind("backends", ("huggingface_hub",)),
    "adlfs": Kind("backends", ("adlfs",)),
    "adlfs-tuned": Kind("backends", ("adlfs",)),
    "obstore": Kind("obstore", ("obstore",), native=True),
    "awscrt": Kind("awscrt", ("awscrt",), native=True),
    "runai": Kind("runai", ("runai_model_streamer", "runai_model_streamer_s3", "torch"), True),
    "runai-32": Kind("runai", ("runai_model_streamer", "runai_model_streamer_s3", "torch"), True),
    "s3torchconnector": Kind(None, ("s3torchconnector",), native=True),
    "litdata": Kind(None, ("litdata", "obstore", "pyarrow"), native=True),
    "s5cmd": Kind(None, native=True),
}


def connect(job: Job) -> Any:
    """The job's client, with its libraries loaded, or None if its workload makes it."""
    if not (adapter := CLIENTS[job.client].adapter):
        return None
    if job.client in OURS and job.store not in ("gcs", "s3"):
        adapter = "backends"
    client = importlib.import_module(f"{__name__}.{adapter}").connect(job)
    if job.warm_up:
        client.read(WARM_UP)
    return client
