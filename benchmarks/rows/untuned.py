"""The rows that hold default settings to account, on layouts that do not favour a block cache."""

from functools import partial

from benchmarks import datasets
from benchmarks import targets as t
from benchmarks.model import Case, Entrant, Result, Row, Target
from benchmarks.rows.shaped import PLAIN
from benchmarks.source import MIB
from benchmarks.workloads import untuned

_PAIR = [Entrant("warmfs"), Entrant("gcsfs")]
_LIBRARIES = ("pyarrow", "DuckDB", "Dask")


def _wire_per_byte(bound: float, phase: str = "") -> Target:
    def measure(result: Result) -> float:
        return result.sample(phase=phase).wire / result.size

    return Target(
        f"wire bytes per byte of data ({phase})".removesuffix(" ()"), measure, "<=", bound
    )


def _requests_per_hundred(phase: str) -> Target:
    def measure(result: Result) -> float:
        return result.sample(phase=phase).requests / result.count * 100

    return Target(f"requests for 100 files ({phase})", measure, "<=", 1)


def _one_column(group: int) -> Row:
    targets = [_wire_per_byte(1.3, library) for library in _LIBRARIES]
    targets += [each for library in _LIBRARIES for each in t.ahead_of("gcsfs", phase=library)]
    return Row(
        f"column-{group}",
        f"1 Parquet column of 12, in row groups of {group:,}",
        partial(untuned.narrow_table, group=group),
        untuned.one_column,
        {PLAIN: Case(_PAIR, targets)},
        needs=["pyarrow", "duckdb", "dask"],
    )


_EPOCHS = ("all stale", "next epoch")

ROWS = [
    Row(
        "later-epochs",
        "4 non-persistent workers open 4,000 cached files of 100 kB, shuffled, shared tier",
        datasets.many_small_files,
        untuned.later_epochs,
        {
            PLAIN: Case(
                [Entrant("warmfs"), Entrant("local")],
                [
                    *(t.speed("local", 0.8, p) for p in _EPOCHS),
                    *map(_requests_per_hundred, _EPOCHS),
                ],
            )
        },
        needs=["torch"],
        shared=True,
    ),
    *map(_one_column, (1000, 8192, 122_880)),
    Row(
        "strides",
        "every second 512 KiB of 128 MiB",
        datasets.medium,
        untuned.strides,
        {PLAIN: Case(_PAIR, [_wire_per_byte(0.55), *t.ahead_of("gcsfs")])},
    ),
]

MILLION_NAMES = Row(
    "scale-listing",
    "find a million names in one folder",
    untuned.many_names,
    untuned.find_names,
    {
        PLAIN: Case(
            _PAIR,
            [t.speed("gcsfs", 3), Target("peak MiB", lambda r: r.sample().memory / MIB, "<", 500)],
        )
    },
)
