"""Time warmfs beside its peers, against a local server on a shaped link.

By default, every row but the scale group runs under each setting for which it has targets.
--tls, --plain, --store and --link choose one setting instead. The exit status is 1 if a run of
warmfs failed or returned wrong bytes; a missed target is only reported.
"""

import argparse
import atexit
import importlib.util
import json
import os
import shutil
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from benchmarks import chart, report, rows
from benchmarks.clients import MODULES
from benchmarks.model import Result, Row, Setting
from benchmarks.runner import Bench, Options
from tests import loopback
from warmfs.testing import Link

_ROWS = {row.name: [row] for group in rows.GROUPS.values() for row in group}


def _names(text: str, known: list[str]) -> list[str]:
    for name in text.split(","):
        if name not in known:
            raise argparse.ArgumentTypeError(f"no {name!r}; choose from {', '.join(known)}")
    return text.split(",")


def _rows(text: str) -> list[Row]:
    choices = rows.GROUPS | _ROWS
    return list({row.name: row for n in _names(text, list(choices)) for row in choices[n]}.values())


def _link(text: str) -> Link:
    if text in rows.LINKS:
        return rows.LINKS[text]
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
    add("--clients", type=lambda text: _names(text, list(MODULES)), help=",".join(MODULES))
    add("--tls", action="store_true", default=None)
    add("--plain", action="store_false", dest="tls")
    add("--store", choices=["gcs", "s3"])
    add("--link", type=_link, help="default, near, far, or MS[,MB/S A CONNECTION[,MB/S IN ALL]]")
    add("--repeat", type=_count, default=3, metavar="N", help="runs to a median (default 3)")
    add(
        "--patience",
        type=float,
        default=2,
        metavar="S",
        help="stop repeating a peer after S seconds (default 2)",
    )
    add("--shrink", type=_count, default=1, metavar="N", help="1/N of the data, as a smoke test")
    add("--tensorflow", type=_python, metavar="PYTHON", help="a Python that has TensorFlow")
    add("--env", type=_variable, action="append", default=[], help="WARMFS_NAME=VALUE, for tuning")
    add("--json", type=Path, metavar="FILE", help="write every figure")
    add("--chart", type=Path, metavar="FILE", help="draw the headline rows as SVG")
    return parser


def _plan(arguments: argparse.Namespace) -> dict[Setting, list[Row]]:
    wanted = arguments.only or [row for group in rows.DEFAULT_GROUPS.values() for row in group]
    if arguments.tls is arguments.store is arguments.link is None:
        return {setting: [r for r in wanted if setting in r.cases] for setting in rows.SETTINGS}
    setting = Setting(arguments.store or "gcs", bool(arguments.tls), arguments.link or Link())
    return {setting: arguments.only or [r for r in wanted if setting in r.cases] or rows.READS}


def main() -> int:
    parser = _parser()
    arguments = parser.parse_args()
    if arguments.chart and not importlib.util.find_spec("matplotlib"):
        parser.error("--chart needs matplotlib: pip install matplotlib")
    for path in filter(None, (arguments.json, arguments.chart)):
        path.parent.mkdir(parents=True, exist_ok=True)
    loopback.enforce()
    if os.environ.pop("PYTHONDONTWRITEBYTECODE", None):
        # Every client's process would compile its libraries again, some of them on the clock.
        os.environ["PYTHONPYCACHEPREFIX"] = bytecode = tempfile.mkdtemp(prefix="warmfs-bench-")
        atexit.register(shutil.rmtree, bytecode, ignore_errors=True)
    own_tensorflow = sys.executable if importlib.util.find_spec("tensorflow") else None
    options = Options(
        repeat=arguments.repeat,
        patience=arguments.patience,
        shrink=arguments.shrink,
        clients=arguments.clients,
        tensorflow=arguments.tensorflow or own_tensorflow,
        environment=dict(arguments.env),
    )
    print(", ".join(f"{k} {v}" for k, v in (report.machine() | options.environment).items()))
    print("Figures are medians. Peak memory is growth on the clock, summed over a row's processes.")
    if options.shrink > 1:
        print(f"The data is 1/{options.shrink} of its stated size, so the targets do not apply.")

    start = time.monotonic()
    results = []
    for setting, planned in _plan(arguments).items():
        if not planned:
            continue
        print(f"\n== {setting}")
        with closing(Bench(setting, options)) as bench:
            for row in planned:
                case = rows.case_for(row, setting)
                unfit = Result(row, setting, skipped="it does not run on S3")
                results.append(bench.run(row, case.entrants) if case else unfit)
                print(f"\n{report.table(results[-1])}", flush=True)
                if arguments.json:  # After each row, so that an interrupted run loses little.
                    document = report.as_json(results, options.shrink)
                    arguments.json.write_text(json.dumps(document, indent=1) + "\n")
    print(f"\n{report.summary(results)}\nTook {(time.monotonic() - start) / 60:.1f} minutes.")
    if arguments.chart:
        try:
            chart.draw(results, arguments.chart)
        except ValueError as error:
            parser.error(str(error))
    ours = (o for r in results for label, o in r.outcomes.items() if label.startswith("warmfs"))
    return int(any(outcome.error for outcome in ours))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
