"""Rows over TLS from nginx with no shaping. They show what a client costs in CPU."""

from collections.abc import Sequence

from benchmarks import datasets
from benchmarks import targets as t
from benchmarks.job import Workload
from benchmarks.model import Case, Entrant, Row, Setting, Target
from benchmarks.workloads import checkpoints, files, floor, loading

QUIET = Setting("s3", tls=True, link=None, server="nginx")
BUSY = QUIET._replace(busy=True)
SETTINGS = [QUIET, BUSY]

_WARMFS = Entrant("warmfs")


def _both(entrants: Sequence[Entrant], targets: Sequence[Target]) -> dict[Setting, Case]:
    return dict.fromkeys(SETTINGS, Case([_WARMFS, *entrants], targets))


def _bulk(floor_workload: Workload, *peers: Entrant) -> dict[Setting, Case]:
    return _both(
        [Entrant("floor", workload=floor_workload), *peers],
        [t.within(1.25, "floor"), *t.ahead_of(*t.peers_of(peers))],
    )


_RANGE_READERS = [Entrant("obstore"), Entrant("awscrt")]
_FILES = "4,000 files of 100 kB"
_WRITERS = [_WARMFS, Entrant("obstore")]

_THREADS = [
    _WARMFS,
    Entrant("obstore"),
    Entrant("obstore", "64 in flight", loading.check_each),
]
_NEAR_OBSTORE = [t.within(1.6, label) for label in t.peers_of(_THREADS)]

ROWS = [
    Row(
        "tls-load",
        "load of 1 GiB of safetensors",
        datasets.gibibyte_model,
        checkpoints.load,
        _bulk(
            floor.safetensors_file,
            *(peer._replace(workload=checkpoints.safetensors_in_place) for peer in _RANGE_READERS),
            Entrant("runai", workload=checkpoints.model_streamer),
        ),
        needs=["safetensors"],
        unit="GiB",
    ),
    Row(
        "tls-stream",
        "1 GiB in 1 MiB reads",
        datasets.gibibyte,
        files.stream,
        _bulk(floor.one_object, *_RANGE_READERS),
        unit="GiB",
    ),
    Row(
        "tls-whole",
        "cat_file of 1 GiB",
        datasets.gibibyte,
        files.whole,
        _bulk(floor.one_object, *_RANGE_READERS),
        unit="GiB",
    ),
    Row(
        "tls-write",
        "1 GiB in 1 MiB writes",
        datasets.gibibyte_to_write,
        files.write,
        {QUIET: Case(_WRITERS), BUSY: Case(_WRITERS, t.ahead_of("obstore"))},
        uploads=True,
        unit="GiB",
    ),
    Row(
        "tls-cat",
        f"{_FILES} through fs.cat; the peers have 64 in flight",
        datasets.many_small_files,
        files.cat_many,
        _both(
            [
                Entrant("floor", workload=floor.many_files),
                *(peer._replace(workload=files.keep_each) for peer in _RANGE_READERS),
            ],
            t.ahead_of("obstore"),
        ),
        unit="file",
    ),
    Row(
        "tls-iter",
        f"{_FILES} through iter_files; obstore has 64 in flight",
        datasets.many_small_files,
        loading.iterator,
        _both([Entrant("obstore", workload=loading.check_each)], t.ahead_of("obstore")),
        unit="file",
    ),
    Row(
        "tls-open",
        f"{_FILES} by open().read() on 32 threads",
        datasets.many_small_files,
        files.small,
        {
            QUIET: Case(_THREADS, [*_NEAR_OBSTORE, t.cpu_per_file(300)]),
            BUSY: Case(_THREADS, _NEAR_OBSTORE),
        },
        unit="file",
    ),
]
