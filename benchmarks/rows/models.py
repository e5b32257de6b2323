"""The rows that load and save whole models."""

from benchmarks import datasets, model_datasets
from benchmarks import targets as t
from benchmarks.model import Case, Entrant, Result, Row, Setting, Target
from benchmarks.rows.shaped import PLAIN, S3
from benchmarks.rows.unshaped import QUIET
from benchmarks.source import MIB
from benchmarks.workloads import checkpoints, models
from warmfs.testing import Link

NARROW = Setting(link=Link(total_rate=250e6))

_WARMFS = Entrant("warmfs")
_WAYS = [
    Entrant("warmfs", "load"),
    Entrant("warmfs", "iter_tensors", models.iterate),
    Entrant("warmfs", "load_into", models.fill),
]
_RUNAI = [
    Entrant("runai", workload=checkpoints.model_streamer),
    Entrant("runai-32", workload=checkpoints.model_streamer),
]


def _against_runai(way: Entrant) -> Target:
    def measure(result: Result) -> float:
        best = min(result.sample(peer.label).seconds for peer in _RUNAI)
        return best / result.sample(way.label).seconds

    return Target(f"speed of {way.variant} against runai", measure, ">", 1)


def _link_share(way: Entrant) -> Target:
    def measure(result: Result) -> float:
        return result.size / result.sample(way.label).seconds / result.setting.link.total_rate

    return Target(f"share of the link for {way.variant}", measure, ">=", 0.8)


_AHEAD = list(map(_against_runai, _WAYS))
_STREAMING = {
    S3: Case([*_WAYS, *_RUNAI], [*map(_link_share, _WAYS), *_AHEAD]),
    QUIET: Case([*_WAYS, *_RUNAI], _AHEAD),
}
_GETTERS = [Entrant(name, "get", models.get_then_from_pretrained) for name in ("gcsfs", "gcsfs-16")]

ROWS = [
    Row(
        "model",
        "1 GiB in 169 tensors",
        datasets.gibibyte_model,
        checkpoints.load,
        _STREAMING,
        needs=["safetensors"],
    ),
    Row(
        "model-many",
        "1 GiB in 1,681 tensors",
        model_datasets.gibibyte_in_many_tensors,
        checkpoints.load,
        _STREAMING,
        needs=["safetensors"],
    ),
    Row(
        "from-pretrained",
        "gpt2, up to its first answer",
        model_datasets.gpt2,
        models.from_pretrained,
        {
            PLAIN: Case(
                [_WARMFS, *_GETTERS],
                [
                    t.speed("gcsfs get", 3),
                    Target(
                        "peak memory against gcsfs get",
                        lambda r: r.sample().memory / r.sample("gcsfs get").memory,
                        "<=",
                        0.5,
                    ),
                    t.LEAN_LOAD._replace(bound=1.2),
                ],
            )
        },
        needs=["transformers"],
    ),
    Row(
        "group",
        "4 ranks load 512 MiB with a gloo group",
        datasets.safetensors_model,
        models.load_with_group,
        {
            NARROW: Case(
                [_WARMFS, Entrant("warmfs", "without", checkpoints.load)],
                [t.WIRE_ONCE._replace(bound=1.02), t.speed("warmfs without", 3)],
            )
        },
        needs=["safetensors", "torch"],
        processes=4,
    ),
    Row(
        "distributed-checkpoint",
        "2 ranks load their halves of 2,000 tensors of 256 KiB",
        model_datasets.distributed_checkpoint,
        models.distributed_load,
        {
            S3: Case(
                [_WARMFS, Entrant("s3fs"), Entrant("s3torchconnector")],
                [t.speed("s3fs", 3), *t.ahead_of("s3torchconnector")],
            )
        },
        needs=["torch"],
        processes=2,
    ),
    Row(
        "save",
        "1 GiB in 169 tensors",
        model_datasets.model_to_save,
        models.save,
        {
            PLAIN: Case(
                [_WARMFS],
                [
                    t.link_share(0.75),
                    Target("extra MiB", lambda r: r.sample().memory / MIB, "<=", 256),
                ],
            )
        },
        needs=["safetensors"],
    ),
]
