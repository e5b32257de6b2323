"""Results as text and as JSON."""

import dataclasses
import importlib.metadata
import os
import platform
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from benchmarks.model import Result
from benchmarks.source import MIB
from benchmarks.targets import Verdict, judge

_PACKAGES = [
    "warmfs",
    "fsspec",
    "gcsfs",
    "s3fs",
    "obstore",
    "pyarrow",
    "safetensors",
    "torch",
    "zarr",
]
_WORDS = {True: "met", False: "MISSED", None: "not measured"}
_LINE = "  {:<24}{:>9}{:>8}{:>10}{:>10}{:>10}{:>6}"


def machine() -> dict[str, str]:
    facts = {"cores": str(os.cpu_count()), "python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            facts[package] = importlib.metadata.version(package)
    return facts


def verdicts(result: Result) -> list[Verdict]:
    case = result.row.cases.get(result.setting)
    return [judge(target, result) for target in case.targets] if case else []


def table(result: Result) -> str:
    heading = f"{result.row.name}: {result.row.title}"
    if result.skipped:
        return f"{heading}\n  skipped: {result.skipped}"
    lines = [
        heading,
        _LINE.format("", "time s", "CPU s", "peak MiB", "wire MiB", "requests", "runs"),
    ]
    for label, outcome in result.outcomes.items():
        if outcome.error:
            lines.append(f"  {label:<24}{outcome.error}")
        for phase, sample in outcome.medians.items():
            figures = (
                f"{sample.seconds:.3f}",
                f"{sample.cpu:.2f}",
                f"{sample.memory / MIB:.0f}",
                f"{sample.wire / MIB:.1f}",
                f"{sample.requests:.0f}",
            )
            name = f"{label}: {phase}" if phase else label
            lines.append(_LINE.format(name, *figures, len(outcome.runs)))
    lines += [f"    {_WORDS[v.met]:<13}{_describe(v)}" for v in verdicts(result)]
    return "\n".join(lines)


def _describe(verdict: Verdict) -> str:
    target = verdict.target
    value = "" if verdict.value is None else f": {verdict.value:.3f}"
    return f"{target.what}{value}, needs {target.relation} {target.bound:g}"


def summary(results: Sequence[Result]) -> str:
    judged = [(result, verdict) for result in results for verdict in verdicts(result)]
    counts = [
        f"{sum(v.met is met for _, v in judged)} {word.lower()}" for met, word in _WORDS.items()
    ]
    missed = [f"  {r.row.name} ({r.setting}): {_describe(v)}" for r, v in judged if v.met is False]
    return "\n".join([f"Targets: {', '.join(counts)}.", *missed])


def as_json(results: Sequence[Result], shrink: float) -> dict[str, Any]:
    return {"machine": machine(), "shrink": shrink, "rows": [_row(result) for result in results]}


def _row(result: Result) -> dict[str, Any]:
    setting = result.setting
    return {
        "row": result.row.name,
        "title": result.row.title,
        "setting": setting._asdict() | {"link": dataclasses.asdict(setting.link)},
        "skipped": result.skipped,
        "clients": {
            label: {
                "error": outcome.error,
                "medians": {phase: sample._asdict() for phase, sample in outcome.medians.items()},
                "runs": [{phase: s._asdict() for phase, s in run.items()} for run in outcome.runs],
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
