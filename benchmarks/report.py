"""Results as text for the terminal."""

import importlib.metadata
import os
import platform
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress

from benchmarks.model import Result, Sample
from benchmarks.results import Judged
from benchmarks.source import GIB, MIB
from benchmarks.targets import Verdict, verdicts
from benchmarks.tools import ROOT

_PACKAGES = [
    "fsspec",
    "pycurl",
    "gcsfs",
    "s3fs",
    "obstore",
    "awscrt",
    "runai-model-streamer",
    "s3torchconnector",
    "litdata",
    "adlfs",
    "huggingface_hub",
    "transformers",
    "pyarrow",
    "safetensors",
    "torch",
    "zarr",
]
WORDS = {True: "met", False: "MISSED", None: "not measured"}
CPU_HEADINGS = {None: "CPU s", "GiB": "CPU s/GiB", "file": "CPU µs/file"}
_LINE = "  {:<28}{:>8}{:>13}{:>10}{:>10}{:>10}{:>10}{:>6}"


def machine() -> dict[str, str]:
    def output(*command: str) -> str:
        with suppress(OSError, subprocess.CalledProcessError):
            text = subprocess.check_output(command, cwd=ROOT, text=True, stderr=subprocess.DEVNULL)
            return " ".join(text.split())
        return "unknown"

    facts = {
        # The version says which transport is in use.
        "version": output(sys.executable, "-m", "warmfs", "--version"),
        "commit": output("git", "describe", "--always", "--dirty"),
        "cores": str(os.cpu_count()),
        "python": platform.python_version(),
    }
    for package in _PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            facts[package] = importlib.metadata.version(package)
    return facts


def cpu(result: Result, sample: Sample) -> str:
    """In the row's unit."""
    if result.row.unit == "file":
        return f"{sample.cpu / result.count * 1e6:,.0f}"
    return f"{sample.cpu * GIB / result.size if result.row.unit else sample.cpu:.2f}"


def _optional(value: float | None, form: str, unit: int = 1) -> str:
    return "-" if value is None else format(value / unit, form)


def table(result: Result) -> str:
    heading = f"{result.row.name}: {result.row.title}"
    if result.skipped:
        return f"{heading}\n  skipped: {result.skipped}"
    columns = ("server s", "peak MiB", "wire MiB", "requests", "runs")
    lines = [heading, _LINE.format("", "time s", CPU_HEADINGS[result.row.unit], *columns)]
    for label, outcome in result.outcomes.items():
        if outcome.error:
            lines.append(f"  {label:<28}{outcome.error}")
        for phase, sample in outcome.medians.items():
            figures = (
                f"{sample.seconds:.3f}",
                cpu(result, sample),
                _optional(sample.server_cpu, ".2f"),
                f"{sample.memory / MIB:.0f}",
                _optional(sample.wire, ".1f", MIB),
                _optional(sample.requests, ".0f"),
            )
            name = f"{label}: {phase}" if phase else label
            lines.append(_LINE.format(name, *figures, len(outcome.runs)))
    lines += [f"    {WORDS[v.met]:<13}{_describe(v)}" for v in verdicts(result)]
    return "\n".join(lines)


def _describe(verdict: Verdict) -> str:
    target = verdict.target
    value = "" if verdict.value is None else f": {verdict.value:.3f}"
    return f"{target.what}{value}, needs {target.relation} {target.bound:g}"


def tally(judged: Sequence[Judged]) -> str:
    verdicts = [verdict.met for row in judged for verdict in row.verdicts]
    counts = (f"{verdicts.count(met)} {word.lower()}" for met, word in WORDS.items())
    return f"Targets: {', '.join(counts)}."


def absences(judged: Sequence[Judged]) -> list[str]:
    """Every row and entrant that has no figure, with the reason."""
    names: dict[str, dict[str, None]] = {}
    for result, _ in judged:
        reasons = [f"{label} {o.error}" for label, o in result.outcomes.items() if o.error]
        for reason in [f"Skipped: {result.skipped}"] if result.skipped else reasons:
            names.setdefault(reason, {})[result.row.name] = None
    return [f"{reason} ({', '.join(rows)})" for reason, rows in names.items()]


def summary(judged: Sequence[Judged]) -> str:
    missed = [
        f"  {result.row.name} ({result.setting}): {_describe(verdict)}"
        for result, verdicts in judged
        for verdict in verdicts
        if verdict.met is False
    ]
    return "\n".join([tally(judged), *missed, *absences(judged)])
