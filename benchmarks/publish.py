"""Merge saved runs, and write their tables and chart into the documentation."""

import argparse
import itertools
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from benchmarks import chart, report, results, rows
from benchmarks.model import Result, Sample
from benchmarks.results import Judged, Run
from benchmarks.source import MIB
from benchmarks.tools import ROOT

_BEGIN = "<!-- `python -m benchmarks.publish` writes from here... -->"
_END = "<!-- ...to here. -->"
_HEADINGS = ["Row", "warmfs", "Released", "Others", "Runs", "Requests", "Wire MiB", "Peak MiB"]


def _table(headings: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    def line(cells: Sequence[str]) -> str:
        return f"| {' | '.join(cells)} |"

    return "\n".join([line(headings), "|---" * len(headings) + "|", *map(line, lines)])


def _time(result: Result, sample: Sample) -> str:
    seconds = f"{sample.seconds:.{3 if sample.seconds < 0.1 else 2}f}"
    if unit := result.row.unit:
        return f"{seconds} ({report.cpu(result, sample)}{' µs' if unit == 'file' else ''})"
    return seconds


def _lines(result: Result) -> Iterable[list[str]]:
    """A line for each phase, with a cell for each of `_HEADINGS`."""
    phases = dict.fromkeys(p for outcome in result.outcomes.values() for p in outcome.medians)
    runs = [len(o.runs) for label, o in result.outcomes.items() if label.startswith("warmfs")]
    for phase in phases:
        samples: dict[str, dict[str, Sample]] = {"warmfs": {}, "released": {}, "": {}}
        for label, outcome in result.outcomes.items():
            client, _, variant = label.partition(" ")
            if sample := outcome.medians.get(phase):
                column, name = (client, variant) if client in samples else ("", label)
                samples[column][name] = sample
        samples[""] = dict(sorted(samples[""].items(), key=lambda item: item[1].seconds))
        counted = [sample for sample in samples["warmfs"].values() if sample.wire is not None]
        yield [
            f"`{result.row.name}`: {result.row.title}" + f" ({phase})" * bool(phase),
            *(
                "; ".join(f"{name} {_time(result, each)}".strip() for name, each in cell.items())
                for cell in samples.values()
            ),
            str(min(runs, default="")),
            "; ".join(f"{sample.requests:,.0f}" for sample in counted),
            "; ".join(f"{sample.wire / MIB:,.0f}" for sample in counted),
            "; ".join(f"{sample.memory / MIB:,.0f}" for sample in counted),
        ]


def _figures(group: Iterable[Result]) -> str:
    lines = [line for result in group for line in _lines(result)]
    used = [index for index in range(len(_HEADINGS)) if any(line[index] for line in lines)]
    return _table([_HEADINGS[i] for i in used], ([line[i] for i in used] for line in lines))


def markdown(runs: Sequence[Run], judged: Sequence[Judged]) -> str:
    facts = dict.fromkeys(", ".join(f"{k} {v}" for k, v in run.facts.items()) for run in runs)
    parts = [
        "## Figures",
        "Times are seconds, and the others are in order from the fastest. In brackets is a\n"
        "client's CPU time: seconds a GiB, or µs a file. The last four columns are warmfs's.",
    ]
    measured = [result for result, _ in judged if any(o.medians for o in result.outcomes.values())]
    for topic, groups in rows.TOPICS.items():
        names = {row.name for group in groups for row in rows.GROUPS[group]}
        if on_topic := [result for result in measured if result.row.name in names]:
            parts.append(f"### {topic}")
        for setting, group in itertools.groupby(on_topic, lambda result: result.setting):
            parts += [f"**{setting}**", _figures(group)]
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
