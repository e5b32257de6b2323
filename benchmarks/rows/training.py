"""The rows of `warmfs.torch`: a stock DataLoader on the shaped link, with the same workers."""

import importlib.util
import io
import tarfile
import tempfile
from pathlib import Path

from benchmarks import datasets
from benchmarks import targets as t
from benchmarks.datasets import Uploader
from benchmarks.job import Data
from benchmarks.model import Case, Entrant, Result, Row, Target
from benchmarks.rows.shaped import PLAIN, S3
from benchmarks.source import cut
from benchmarks.workloads import training
from benchmarks.workloads.training import LATER, SAMPLE

_SHARDS = 16
_SAMPLES_A_SHARD = 320


def tar_shards(uploader: Uploader, scale: float) -> Data:
    """The same samples twice: in tar files, and converted to LitData's format."""
    each = datasets.scaled(_SAMPLES_A_SHARD, scale)
    spans = {f"{number:06}": (number * SAMPLE, SAMPLE) for number in range(_SHARDS * each)}
    names = list(spans)
    for shard in range(_SHARDS):
        file = io.BytesIO()
        with tarfile.open(fileobj=file, mode="w") as archive:
            for name in names[shard * each : (shard + 1) * each]:
                member = tarfile.TarInfo(name)
                member.size = SAMPLE
                archive.addfile(member, io.BytesIO(cut(*spans[name])))
        uploader.put(f"tar/{shard:02}.tar", file.getvalue())
    if importlib.util.find_spec("litdata"):
        _convert_for_litdata(uploader, spans, each)
    return Data(len(spans) * SAMPLE, spans)


def _convert_for_litdata(uploader: Uploader, spans: dict[str, tuple[int, int]], each: int) -> None:
    from litdata.streaming.cache import Cache

    with tempfile.TemporaryDirectory() as folder:
        cache = Cache(folder, chunk_size=each)
        for number, span in enumerate(spans.values()):
            cache[number] = {"number": number, "data": bytes(cut(*span))}
        cache.done()
        cache.merge()
        for file in Path(folder).iterdir():
            uploader.put(f"litdata/{file.name}", file.read_bytes())


def _later_requests(result: Result) -> float:
    return 100 * result.sample(phase=LATER).requests / (training.LATER_EPOCHS * result.count)


_OURS = Entrant("warmfs")

ROWS = [
    Row(
        "train-files",
        "epoch 1 over 4,000 files of 100 kB, FileDataset",
        datasets.many_small_files,
        training.first_epoch,
        {
            PLAIN: Case([_OURS, Entrant("gcsfs")], [t.speed("gcsfs", 10), t.WIRE_ONCE]),
            S3: Case([_OURS, Entrant("s3torchconnector")], [t.speed("s3torchconnector", 3)]),
        },
        needs=["torch"],
    ),
    Row(
        "train-again",
        "3 epochs over those files, shared tier",
        datasets.many_small_files,
        training.later_epochs,
        {
            PLAIN: Case(
                [_OURS, Entrant("local")],
                [
                    t.speed("local", 0.8, LATER),
                    Target(f"requests for 100 files ({LATER})", _later_requests, "<=", 1),
                    t.WIRE_ONCE,
                ],
            )
        },
        needs=["torch"],
        shared=True,
    ),
    Row(
        "train-shards",
        "epoch 1 over 16 tar shards of 32 MB, ShardDataset",
        tar_shards,
        training.shards,
        {
            S3: Case(
                [_OURS, Entrant("s3torchconnector"), Entrant("litdata")],
                [*t.ahead_of("s3torchconnector"), t.speed("litdata", 0.95), t.WIRE_ONCE],
            )
        },
        needs=["torch"],
    ),
]
