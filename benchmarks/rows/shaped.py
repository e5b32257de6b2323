"""The rows that run against the simulated store, with their entrants and targets."""

from collections.abc import Sequence
from functools import partial

from benchmarks import datasets
from benchmarks import targets as t
from benchmarks.model import Case, Entrant, Row, Setting, Target
from benchmarks.workloads import checkpoints, files, floor, loading, scale
from warmfs.testing import Link

LINKS = {"default": Link(), "near": Link(0.005), "far": Link(0.100, 20e6)}

PLAIN = Setting()
TLS = Setting(tls=True)
S3 = Setting("s3")
NEAR = Setting(link=LINKS["near"])
FAR = Setting(link=LINKS["far"])
SETTINGS = [PLAIN, TLS, S3, NEAR, FAR]


def _entrants(*clients: str) -> list[Entrant]:
    return [Entrant(client) for client in clients]


_ALONE = _entrants("warmfs")
_PAIR = _entrants("warmfs", "gcsfs")
_EVERYONE = _entrants("warmfs", "gcsfs", "gcsfs-16", "simplecache", "obstore")
_OTHER_LINKS = _entrants("warmfs", "gcsfs", "simplecache", "obstore")
ON_S3 = _entrants("warmfs", "s3fs", "obstore")


def _bulk_tls(entrants: Sequence[Entrant]) -> list[Target]:
    peers = t.peers_of(entrants)
    return [t.speed(peers[0], 2), *t.ahead_of(*peers[1:]), *t.less_cpu_than(*peers)]


def _everywhere(*plain: Target, bulk: bool = False, best: str = "obstore") -> dict[Setting, Case]:
    """The cases of a read on which warmfs must be ahead under every setting."""
    over_tls = _bulk_tls(_EVERYONE) if bulk else t.ahead_of(*t.peers_of(_EVERYONE))
    on_s3 = [*ON_S3, Entrant("awscrt")] if bulk else ON_S3
    return {
        PLAIN: Case(_EVERYONE, [*plain, t.link_share(0.8)] if bulk else plain, best),
        TLS: Case(_EVERYONE, over_tls, best),
        S3: Case(on_s3, t.ahead_of(*t.peers_of(on_s3)), "obstore"),
        NEAR: Case(_OTHER_LINKS, t.ahead_of("gcsfs"), best),
        FAR: Case(_OTHER_LINKS, t.ahead_of("gcsfs"), best),
    }


_LEVEL = t.speed("gcsfs", 0.95)

READS = [
    Row(
        "stream",
        "512 MiB in 1 MiB reads",
        datasets.large,
        files.stream,
        _everywhere(t.speed("gcsfs", 3.5), t.WIRE_ONCE, bulk=True),
    ),
    Row(
        "whole",
        "cat_file of 512 MiB",
        datasets.large,
        files.whole,
        _everywhere(t.speed("gcsfs", 7), *t.ahead_of("gcsfs-16"), t.WIRE_ONCE, bulk=True),
    ),
    Row(
        "sparse",
        "60 random 16 KiB reads in 512 MiB",
        datasets.large,
        files.sparse,
        {
            PLAIN: Case(_EVERYONE, [_LEVEL, t.wire_mib(20)], "obstore"),
            TLS: Case(_EVERYONE, best="obstore"),
            NEAR: Case(_OTHER_LINKS, [_LEVEL], "obstore"),
            FAR: Case(_OTHER_LINKS, [_LEVEL], "obstore"),
        },
    ),
    Row(
        "checkpoint",
        "168 tensors by seek and read, in name order",
        datasets.raw_tensors,
        files.checkpoint,
        _everywhere(t.speed("gcsfs", 3.5), t.WIRE_ONCE),
    ),
    Row(
        "small",
        "1,000 files of 100 kB, 32 threads",
        datasets.small_files,
        files.small,
        _everywhere(t.speed("gcsfs", 3.5), t.REQUEST_A_FILE),
    ),
    Row(
        "epochs",
        "3 shuffled passes over 64 KiB records, 16 threads",
        datasets.shards,
        files.epochs,
        _everywhere(t.speed("gcsfs", 10), t.WIRE_ONCE, best="simplecache"),
    ),
]

# Filling this link takes 63 connections, and more while some wait for a reply. The floor shows
# what the simulated store can serve on the machine at hand.
_WIDE = {
    FAR: Case(
        [*_ALONE, Entrant("floor", workload=floor.one_object), Entrant("obstore")],
        [t.link_share(0.7), t.WIRE_ONCE],
    )
}

WIDE = [
    Row("wide-stream", "2 GiB in 1 MiB reads", datasets.two_gibibytes, files.stream, _WIDE),
    Row("wide-whole", "cat_file of 2 GiB", datasets.two_gibibytes, files.whole, _WIDE),
]

WARM = [
    Row(
        "warm-seek",
        "200,000 cached 4 KiB seeks and reads, beside an unbuffered local file",
        datasets.medium,
        files.warm_seeks,
        {PLAIN: Case(_entrants("warmfs", "local"), [t.speed("local", 0.5)])},
    ),
    Row(
        "warm-readinto",
        "2 GiB from the cache in 16 MiB readinto calls",
        datasets.medium,
        files.warm_readinto,
        {
            PLAIN: Case(
                [*_ALONE, Entrant("local", "memcpy", files.memcpy)], [t.speed("local memcpy", 0.7)]
            )
        },
    ),
]

WRITES = [
    Row(
        "write",
        "512 MiB in 1 MiB writes",
        datasets.nothing,
        files.write,
        {PLAIN: Case(_entrants("warmfs", "gcsfs", "obstore"), [t.speed("gcsfs", 4)], "obstore")},
    ),
]

TAILS = [
    Row(
        "stalls",
        "stream, with 1 request in 15 hanging for 20 s",
        datasets.large,
        files.stream,
        {PLAIN: Case([*_ALONE, Entrant("warmfs", "stalled", stalls=True)], [t.LOSS_PER_STALL])},
    ),
]

_LATER = "epochs 2-3"

LOADING = [
    Row(
        "together",
        "4 processes stream one 512 MiB object, shared tier",
        datasets.large,
        files.stream,
        {PLAIN: Case([*_PAIR, Entrant("obstore")], [t.WIRE_ONCE, t.speed("gcsfs", 2)], "obstore")},
        processes=4,
        shared=True,
    ),
    Row(
        "handover",
        "a new process reads 512 MiB that another cached, shared tier",
        datasets.large,
        files.stream_unchecked,
        {
            PLAIN: Case(
                [
                    *_ALONE,
                    *(Entrant(peer, workload=files.stream) for peer in ("gcsfs", "obstore")),
                    Entrant("local"),
                ],
                [t.wire_mib(0), t.speed("local", 0.5)],
                "obstore",
            )
        },
        shared=True,
        primed=True,
    ),
    Row(
        "dataloader",
        "4 non-persistent workers, 3 shuffled epochs over 64 KiB records, shared tier",
        datasets.shards,
        loading.dataloader,
        {
            PLAIN: Case(
                _entrants("warmfs", "gcsfs", "local"),
                [t.WIRE_ONCE, t.speed("gcsfs", 10, _LATER), t.speed("local", 0.5, _LATER)],
                "local",  # gcsfs takes a minute.
            )
        },
        needs=["torch"],
        shared=True,
    ),
    Row(
        "iterator",
        "1,000 files of 100 kB, one thread",
        datasets.small_files,
        loading.iterator,
        {
            PLAIN: Case(
                [
                    *_ALONE,
                    Entrant("gcsfs", "loop", loading.plain_loop),
                    Entrant("obstore", workload=loading.check_each),
                ],
                [t.speed("gcsfs loop", 20)],
                "obstore",
            )
        },
    ),
]

FORMATS = [
    Row(
        "parquet",
        "3 pyarrow queries of 2 columns in 20",
        datasets.parquet_table,
        loading.parquet,
        {
            PLAIN: Case(
                _entrants("warmfs", "gcsfs", "simplecache"),
                [t.speed("gcsfs", 4), t.wire_against("gcsfs")],
                "simplecache",
            )
        },
        needs=["pyarrow"],
    ),
    Row(
        "zarr",
        "an array of 1,000 chunks of 16 KiB, twice",
        datasets.zarr_array,
        loading.zarr_twice,
        {PLAIN: Case(_PAIR, [*t.ahead_of("gcsfs", phase="cold"), t.speed("gcsfs", 5, "again")])},
        needs=["zarr"],
    ),
]


def _model_rows(form: str, finer: int) -> list[Row]:
    """Loading a model and looking into it. The first peer is gcsfs with the usual reader."""
    if form == "safetensors":
        build, download = datasets.safetensors_model, checkpoints.safetensors_download
        usual = [Entrant("gcsfs", workload=checkpoints.safetensors_from_handle)]
    else:
        build, download, usual = datasets.tensorflow_model, checkpoints.tensorflow_download, []
    downloaders = [Entrant(name, "download", download) for name in ("gcsfs", "gcsfs-16", "obstore")]
    entrants = [*_ALONE, *usual, *downloaders]
    if form == "safetensors":
        entrants.append(Entrant("obstore", workload=checkpoints.safetensors_in_place))
    best = entrants[-1].label
    first, *others = t.peers_of(entrants)
    plain = [
        t.link_share(0.7),
        t.link_share(0.8),
        t.speed(first, 4),
        *t.ahead_of(*others),
        t.LEAN_LOAD,
    ]
    cases = {PLAIN: Case(entrants, plain, best)}
    if finer == 1:
        cases[TLS] = Case(entrants, _bulk_tls(entrants), best)
    peek = Case(_ALONE, [t.requests(4, "list"), t.INDEX_ONLY, t.requests(1, "one tensor")])

    name = form if finer == 1 else f"{form}-many"
    what = f"512 MiB in {1 + 168 * finer:,} tensors"
    row = partial(Row, dataset=partial(build, finer=finer), needs=[form])
    return [
        row(f"load-{name}", f"load of {what}", workload=checkpoints.load, cases=cases),
        row(
            f"peek-{name}", f"list {what}; read one", workload=checkpoints.peek, cases={PLAIN: peek}
        ),
    ]


CHECKPOINTS = [
    *(
        row
        for form in ("safetensors", "tensorflow")
        for n in (1, 10)
        for row in _model_rows(form, n)
    ),
    Row(
        "ranks",
        "4 ranks load the same safetensors file, shared tier; beside one rank without it",
        datasets.safetensors_model,
        checkpoints.load,
        {
            PLAIN: Case(
                [*_ALONE, Entrant("warmfs", "one rank", alone=True)],
                [t.WIRE_ONCE, t.within(1.5, "warmfs one rank")],
            )
        },
        needs=["safetensors"],
        processes=4,
        shared=True,
    ),
    Row(
        "torch-load",
        "torch.load of 512 MiB on a handle",
        datasets.torch_model,
        checkpoints.torch_load,
        {PLAIN: Case(_PAIR, [t.speed("gcsfs", 3)])},
        needs=["torch"],
    ),
]


def _grows(*targets: Target, base: float = 1) -> dict[Setting, Case]:
    sizes = [Entrant("warmfs", f"{times}x", scale=base * times) for times in (1, 10)]
    return {PLAIN: Case(sizes, targets)}


SCALE = [
    Row(
        "scale-object",
        "stream 512 MiB, then 5 GiB",
        datasets.large,
        files.stream,
        _grows(t.growth(10), t.within_budget()),
    ),
    Row(
        "scale-names",
        "list 10,000 names in one folder, then 100,000",
        datasets.tiny_files,
        scale.list_folder,
        _grows(t.growth(10), t.within_budget()),
    ),
    Row(
        "scale-files",
        "cache 10,000 files of 1 kB, then 100,000; overwrite 1,000 of them",
        datasets.tiny_files,
        scale.cache_files,
        # A scan of the cache would take 10 times as long; 2 leaves room for a larger heap.
        _grows(t.growth(10, "fill"), t.growth(2, "invalidate"), t.within_budget("fill")),
    ),
    Row(
        "scale-threads",
        "26 threads read 2 MiB each, then 256",
        datasets.large,
        scale.many_threads,
        _grows(t.growth(10), t.within_budget(), base=0.1),
    ),
]
