"""Time warmfs beside its peers and its released revision, against servers on loopback.

By default, every row but the scale group runs under each setting for which it has targets.
--tls, --plain, --store and --link choose one setting of the simulated store instead. The exit
status is 1 if a run of warmfs failed or returned wrong bytes; a missed target is only reported.
"""

import argparse
import importlib.util
import os
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

from benchmarks import chart, isolation, profiler, report, results, rows
from benchmarks.clients import CLIENTS
from benchmarks.job import Missing
from benchmarks.model import Result, Row, Setting
from benchmarks.rows.shaped import LINKS, READS
from benchmarks.runner import RESULTS_FOLDER, Bench, Options
from benchmarks.tools import RELEASED, Tools
from tests import loopback
from warmfs.testing import Link


def _names(text: str, known: list[str]) -> list[str]:
    for name in text.split(","):
        if name not in known:
            raise argparse.ArgumentTypeError(f"no {name!r}; choose from {', '.join(known)}")
    return text.split(",")


def _rows(text: str) -> list[Row]:
    choices = rows.GROUPS | {name: [row] for name, row in rows.BY_NAME.items()}
    return list({row.name: row for n in _names(text, list(choices)) for row in choices[n]}.values())


def _link(text: str) -> Link:
    if text in LINKS:
        return LINKS[text]
    try:
        milliseconds, *rates = map(float, text.split(","))
        return Link(milliseconds / 1e3, *(rate * 1e6 for rate in rates))
    except (TypeError, ValueError):
        raise argparse.ArgumentTypeError(f"{text!r} is not a link; see --help") from None


def _count(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 up")
    return int(text)


def _python(text: str) -> str:
    if not (found := shutil.which(text)):
        raise argparse.ArgumentTypeError(f"cannot run {text!r}")
    return os.path.abspath(found)


def _variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name.startswith("WARMFS_") and equals):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form WARMFS_NAME=VALUE")
    return name, value


def _parser() -> argparse.ArgumentParser:
    groups = [f"  {name}: {' '.join(r.name for r in group)}" for name, group in rows.GROUPS.items()]
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog="\n".join(["groups and their rows:", *groups]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--only", type=_rows, metavar="ROW,...", help="rows or groups")
    add("--skip", type=_rows, default=[], metavar="ROW,...", help="rows or groups to leave out")
    add("--clients", type=lambda text: _names(text, list(CLIENTS)), help=",".join(CLIENTS))
    add("--baseline", default=RELEASED, metavar="REVISION", help=f"to run as released ({RELEASED})")
    add("--quick", action="store_true", help="only the best peer, and --patience for everyone")
    add("--busy", action="store_true", default=None, help="only the cases beside a busy thread")
    add("--quiet", action="store_false", dest="busy", help="only the other cases")
    add("--tls", action="store_true", default=None)
    add("--plain", action="store_false", dest="tls")
    add("--store", choices=["gcs", "s3", "http", "hf", "azure"])
    add("--link", type=_link, help="default, near, far, or MS[,MB/S A CONNECTION[,MB/S IN ALL]]")
    add("--repeat", type=_count, default=3, metavar="N", help="runs to a median (default 3)")
    add(
        "--patience",
        type=float,
        default=2,
        metavar="S",
        help="stop repeating a client that is far behind after S seconds (default 2)",
    )
    add("--shrink", type=_count, default=1, metavar="N", help="1/N of the data, as a smoke test")
    add("--tensorflow", type=_python, metavar="PYTHON", help="a Python that has TensorFlow")
    add("--env", type=_variable, action="append", default=[], help="WARMFS_NAME=VALUE, for tuning")
    add("--json", type=Path, metavar="FILE", help="where to save (default benchmarks/results/)")
    add("--profile", choices=profiler.COMMANDS, help="profile one run; gil is py-spy --gil")
    add("--chart", type=Path, metavar="FILE", help="draw the headline rows as SVG")
    return parser


def _plan(arguments: argparse.Namespace) -> dict[Setting, list[Row]]:
    usual = [row for row in rows.BY_NAME.values() if row not in rows.GROUPS["scale"]]
    wanted = arguments.only or usual
    if arguments.tls is arguments.store is arguments.link is None:
        plan = {setting: [r for r in wanted if setting in r.cases] for setting in rows.SETTINGS}
    else:
        setting = Setting(arguments.store or "gcs", bool(arguments.tls), arguments.link or Link())
        plan = {setting: arguments.only or [r for r in wanted if setting in r.cases] or READS}
    return {
        setting: kept
        for setting, planned in plan.items()
        if arguments.busy in (None, setting.busy)
        and (kept := [row for row in planned if row not in arguments.skip])
    }


def _measure(
    setting: Setting, planned: list[Row], options: Options, tools: Tools
) -> Iterator[Result]:
    try:
        bench = Bench(setting, options, tools)
    except Missing as missing:
        yield from (Result(row, setting, skipped=str(missing)) for row in planned)
        return
    with closing(bench):
        for row in planned:
            case = rows.case_for(row, setting)
            unfit = Result(row, setting, skipped="it does not run on this server")
            yield bench.run(row, case) if case else unfit


def main() -> int:
    parser = _parser()
    arguments = parser.parse_args()
    if arguments.chart and not importlib.util.find_spec("matplotlib"):
        parser.error("--chart needs matplotlib: pip install matplotlib")
    if arguments.profile and not shutil.which(program := profiler.COMMANDS[arguments.profile][0]):
        parser.error(f"--profile {arguments.profile} needs {program} on the PATH")
    if not (plan := _plan(arguments)):
        parser.error("these options leave no row to run")
    isolation.enter()
    loopback.enforce()
    if os.environ.pop("PYTHONDONTWRITEBYTECODE", None):
        # Every client's process would compile its libraries again, some of them on the clock.
        os.environ["PYTHONPYCACHEPREFIX"] = sys.pycache_prefix = str(RESULTS_FOLDER / "bytecode")
    own_tensorflow = sys.executable if importlib.util.find_spec("tensorflow") else None
    options = Options(
        repeat=1 if arguments.profile else arguments.repeat,
        patience=arguments.patience,
        quick=arguments.quick,
        shrink=arguments.shrink,
        clients=arguments.clients or (["warmfs"] if arguments.profile else None),
        tensorflow=arguments.tensorflow or own_tensorflow,
        profiler=arguments.profile,
        environment=dict(arguments.env),
    )
    facts = report.machine() | {"released": arguments.baseline} | options.environment
    run = results.Run(f"{datetime.now(UTC):%Y%m%dT%H%M%SZ}", facts, options.shrink)
    # Unless asked, keep only what could be published.
    is_true = options.shrink == 1 and not options.profiler and not options.environment
    saved = arguments.json or (RESULTS_FOLDER / f"{run.started}.json" if is_true else None)
    print(", ".join(f"{name} {value}" for name, value in facts.items()))
    print("Figures are medians. Peak memory is growth on the clock, summed over a row's processes.")
    if options.shrink > 1:
        print(f"The data is 1/{options.shrink} of its stated size, so the targets do not apply.")

    start = time.monotonic()
    with closing(Tools(arguments.baseline)) as tools:
        for setting, planned in plan.items():
            print(f"\n== {setting}")
            for result in _measure(setting, planned, options, tools):
                run.results.append(result)
                print(f"\n{report.table(result)}", flush=True)
                if saved:  # After each row, so that an interrupted run loses little.
                    results.save(run, saved)
    print(f"\n{report.summary(results.merge([run]))}")
    print(f"Took {(time.monotonic() - start) / 60:.1f} minutes.", f"Saved {saved}" if saved else "")
    if arguments.chart:
        try:
            arguments.chart.parent.mkdir(parents=True, exist_ok=True)
            chart.draw(run.results, arguments.chart)
        except ValueError as error:
            parser.error(str(error))
    ours = (o for r in run.results for label, o in r.outcomes.items() if label.startswith("warmfs"))
    return int(any(outcome.failed for outcome in ours))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
