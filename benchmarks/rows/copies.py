"""The command line beside s5cmd, against MinIO."""

from functools import partial

from benchmarks import datasets
from benchmarks import targets as t
from benchmarks.model import Case, Entrant, Row, Setting
from benchmarks.workloads import commands

MINIO = Setting("s3", tls=True, link=None, server="minio")

_ENTRANTS = [Entrant("warmfs"), Entrant("s5cmd")]
_LEVEL = {MINIO: Case(_ENTRANTS, [t.speed("s5cmd", 0.95)])}
_WITHIN_TWICE = {MINIO: Case(_ENTRANTS, [t.within(2, "s5cmd")])}

ROWS = [
    Row("cp-up", "cp of 1 GiB, up", datasets.file_to_upload, commands.upload, _LEVEL, unit="GiB"),
    Row(
        "cp-down",
        "cp of 1 GiB, down",
        datasets.file_to_download,
        commands.download,
        _LEVEL,
        unit="GiB",
    ),
    *(
        Row(
            f"{verb}-tree-{direction}",
            f"{verb} of 5,000 files of 10 kB, {direction}",
            dataset,
            partial(workload, verb=verb),
            _WITHIN_TWICE,
            unit="file",
        )
        for direction, dataset, workload in (
            ("up", datasets.tree_to_upload, commands.upload),
            ("down", datasets.tree_to_download, commands.download),
        )
        for verb in ("cp", "sync")
    ),
]
