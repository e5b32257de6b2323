"""Run:ai Model Streamer, which reads safetensors files into torch tensors."""

import os
from typing import Any

from benchmarks.job import BUCKET, Job


class StreamerClient:
    def __init__(self, job: Job) -> None:
        os.environ.update(AWS_ENDPOINT_URL=job.url, RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING="0")
        if job.client == "runai-32":
            os.environ["RUNAI_STREAMER_CONCURRENCY"] = "32"
        from runai_model_streamer import SafetensorsStreamer

        self._streamer = SafetensorsStreamer().__enter__()

    def close(self) -> None:
        self._streamer.__exit__(None, None, None)

    def read(self, name: str) -> dict[str, Any]:
        """The tensors belong to the caller, so none is copied to keep it."""
        self._streamer.stream_file(f"s3://{BUCKET}/{name}", owned=True)
        return dict(self._streamer.get_tensors())


connect = StreamerClient
