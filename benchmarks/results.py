"""A run's results as JSON, and the merging of several runs."""

import dataclasses
import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import rows
from benchmarks.model import Outcome, Result, Sample, Setting
from benchmarks.targets import Verdict, verdicts
from warmfs.testing import Link


@dataclass
class Run:
    started: str
    """In ISO 8601 and UTC, so that it sorts."""
    facts: dict[str, str]
    """The machine, the versions, and any settings."""
    shrink: float = 1
    results: list[Result] = field(default_factory=list)


class Judged(NamedTuple):
    result: Result
    verdicts: list[Verdict]


def save(run: Run, path: Path) -> None:
    """Replace the file in one step, so that an interrupted run leaves a whole one."""
    document = {
        "started": run.started,
        "machine": run.facts,
        "shrink": run.shrink,
        "rows": [_encode(result) for result in run.results],
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.partial")
    partial.write_text(json.dumps(document, indent=1) + "\n")
    partial.replace(path)


def load(path: Path) -> Run:
    """Only the runs are read back. Medians and verdicts are worked out again."""
    document = json.loads(path.read_text())
    results = [_decode(row) for row in document["rows"]]
    return Run(document["started"], document["machine"], document["shrink"], results)


def merge(runs: Sequence[Run]) -> list[Judged]:
    """The newest figures of each entrant, in the order of the benchmark's settings and rows.

    A ratio never spans two runs: each target is judged by the newest run that measured it.
    """
    if len({run.shrink for run in runs}) > 1:
        raise ValueError("the runs used different sizes of data (--shrink)")
    histories: dict[tuple[Setting, str], list[Result]] = {}
    for run in sorted(runs, key=lambda run: run.started):
        for result in run.results:
            histories.setdefault((result.setting, result.row.name), []).append(result)
    settings = list(dict.fromkeys([*rows.SETTINGS, *(setting for setting, _ in histories)]))
    names = list(rows.BY_NAME)
    order = sorted(histories, key=lambda key: (settings.index(key[0]), names.index(key[1])))
    return [_merge_row(histories[key]) for key in order]


def _merge_row(history: list[Result]) -> Judged:
    history = [result for result in history if not result.skipped] or history
    outcomes: dict[str, Outcome] = {}
    newest: dict[str, Verdict] = {}
    for result in history:
        outcomes |= result.outcomes
        if any(o.failed for label, o in result.outcomes.items() if label.startswith("warmfs")):
            newest.clear()  # What warmfs met before it failed no longer counts.
        for verdict in verdicts(result):
            if verdict.met is not None or verdict.target.what not in newest:
                newest[verdict.target.what] = verdict
    return Judged(replace(history[-1], outcomes=outcomes), list(newest.values()))


def _encode(result: Result) -> dict[str, Any]:
    def phases(samples: dict[str, Sample]) -> dict[str, Any]:
        return {phase: sample._asdict() for phase, sample in samples.items()}

    link = result.setting.link
    return {
        "row": result.row.name,
        "title": result.row.title,
        "setting": result.setting._asdict() | {"link": link and dataclasses.asdict(link)},
        "data": {"size": result.size, "count": result.count, "overhead": result.overhead},
        "skipped": result.skipped,
        "clients": {
            label: {
                "error": outcome.error,
                "medians": phases(outcome.medians),
                "runs": [phases(run) for run in outcome.runs],
            }
            for label, outcome in result.outcomes.items()
        },
        "targets": [
            {
                "what": target.what,
                "needs": f"{target.relation} {target.bound:g}",
                "value": value,
                "met": met,
            }
            for target, value, met in verdicts(result)
        ],
    }


def _decode(row: dict[str, Any]) -> Result:
    link = row["setting"]["link"]
    outcomes = {
        label: Outcome(
            [{phase: Sample(**sample) for phase, sample in run.items()} for run in client["runs"]],
            client["error"],
        )
        for label, client in row["clients"].items()
    }
    setting = Setting(**row["setting"] | {"link": link and Link(**link)})
    return Result(
        rows.BY_NAME[row["row"]], setting, outcomes, **row["data"], skipped=row["skipped"]
    )
