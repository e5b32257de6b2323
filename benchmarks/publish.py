"""Merge saved runs, and write their tables and chart into the documentation."""

import argparse
import itertools
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from benchmarks import chart, report, results
from benchmarks.model import Result
from benchmarks.results import Judged, Run
from benchmarks.source import MIB
from benchmarks.tools import ROOT

_BEGIN = "<!-- `python -m benchmarks.publish` writes from here... -->"
_END = "<!-- ...to here. -->"


def _table(headings: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    def line(cells: Sequence[str]) -> str:
        return f"| {' | '.join(cells)} |"

    return "\n".join([line(headings), "|---" * len(headings) + "|", *map(line, lines)])


def _cell(result: Result, label: str, phase: str) -> str:
    if not (outcome := result.outcomes.get(label)):
        return ""
    if not (sample := outcome.medians.get(phase)):
        return (outcome.error or "").partition(":")[0]
    seconds = f"{sample.seconds:.{3 if sample.seconds < 0.1 else 2}f}"
    if unit := result.row.unit:
        return f"{seconds} ({report.cpu(result, sample)}{' µs' if unit == 'file' else ''})"
    return seconds


def _lines(result: Result, clients: Sequence[str]) -> Iterable[list[str]]:
    """A line for each phase. A client with several entrants has them all in its cell."""
    phases = dict.fromkeys(p for outcome in result.outcomes.values() for p in outcome.medians)
    for phase in phases:
        cells: dict[str, list[str]] = {client: [] for client in clients}
        for label in result.outcomes:
            client, _, variant = label.partition(" ")
            cells[client].append(f"{variant}: " * bool(variant) + _cell(result, label, phase))
        ours = [o.medians.get(phase) for k, o in result.outcomes.items() if k.startswith("warmfs")]
        samples = [sample for sample in ours if sample]
        yield [
            f"`{result.row.name}`: {result.row.title}" + f" ({phase})" * bool(phase),
            *("; ".join(cell) for cell in cells.values()),
            "; ".join(f"{s.wire / MIB:,.0f}" for s in samples if s.wire is not None),
            "; ".join(f"{s.memory / MIB:,.0f}" for s in samples if s.wire is not None),
        ]


def _figures(group: list[Result]) -> str:
    labels = (label for result in group for label in result.outcomes)
    clients = list(dict.fromkeys(label.partition(" ")[0] for label in labels))
    headings = ["Row", *clients, "MiB on the wire", "Peak MiB"]
    lines = [line for result in group for line in _lines(result, clients)]
    used = [index for index in range(len(headings)) if any(line[index] for line in lines)]
    return _table([headings[i] for i in used], ([line[i] for i in used] for line in lines))


def markdown(runs: Sequence[Run], judged: Sequence[Judged]) -> str:
    facts = dict.fromkeys(", ".join(f"{k} {v}" for k, v in run.facts.items()) for run in runs)
    parts = [
        "## Figures",
        "Seconds. In brackets is the client's CPU time: seconds a GiB, or µs a file. The bytes on\n"
        "the wire and the peak memory are warmfs's.",
    ]
    measured = (result for result, _ in judged if any(o.medians for o in result.outcomes.values()))
    for setting, group in itertools.groupby(measured, lambda result: result.setting):
        parts += [f"### {setting}", _figures(list(group))]
    parts += ["\n".join(f"- {line}" for line in report.absences(judged))]
    parts += [f"Measured with: {line}." for line in facts]
    missed = [
        [
            f"`{result.row.name}`",
            str(result.setting),
            f"{target.what} {target.relation} {target.bound:g}",
            f"{value:.3f}",
        ]
        for result, verdicts in judged
        for target, value, met in verdicts
        if met is False
    ]
    parts += ["## Missed targets", report.tally(judged)]
    if missed:
        parts.append(_table(["Row", "Setting", "Target", "Measured"], missed))
    return "\n\n".join(filter(None, parts))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.publish", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="JSON")
    parser.add_argument(
        "--page",
        type=Path,
        default=ROOT / "docs/benchmarks.md",
        help="the page to update; the chart goes beside it (default docs/benchmarks.md)",
    )
    parser.add_argument("--print", action="store_true", help="print the tables; change no file")
    arguments = parser.parse_args()
    try:
        runs = [results.load(path) for path in arguments.files]
        judged = results.merge(runs)
        text = markdown(runs, judged)
        if arguments.print:
            print(text)
            return
        if runs[0].shrink != 1:
            raise ValueError("these runs used shrunk data; --print shows their tables")
        page = arguments.page.read_text()
        if not (found := re.search(f"{re.escape(_BEGIN)}.*{re.escape(_END)}", page, re.DOTALL)):
            raise ValueError(f"{arguments.page} lacks the lines {_BEGIN} and {_END}")
        chart.draw([result for result, _ in judged], arguments.page.with_suffix(".svg"))
        arguments.page.write_text(page.replace(found[0], f"{_BEGIN}\n\n{text}\n\n{_END}"))
    except (OSError, ValueError) as error:
        parser.error(str(error))
    print(report.summary(judged))


if __name__ == "__main__":
    main()
