"""The report of a run. Every text that is not the command's own passes through the redactor."""

import platform
import textwrap
from collections import Counter
from importlib.metadata import version
from typing import Any

from warmfs.cli._check._redaction import Redactor
from warmfs.cli._check._run import CHECKS, Run
from warmfs.cli._errors import explain
from warmfs.cli._output import counted, say, say_json

BROKEN_PROMISE = 3
"""The exit status. 1 and 2 mean an error and wrong usage, as for every command."""

_WIDTH = 100
_VERDICT_WIDTH = len("warning  ")
_NAME_WIDTH = max(len(f"{check.group}: {check.name}  ") for check in CHECKS)


class Report:
    def __init__(self, run: Run, redactor: Redactor, as_json: bool) -> None:
        self._run, self._redactor, self._as_json = run, redactor, as_json
        self._scratch = run.scratch
        self._facts = {
            "warmfs": version("warmfs"),
            "python": platform.python_version(),
            "system": platform.system(),
            "endpoint": redactor.redact(self._scratch.backend.endpoint()),
            "scratch": self._scratch.url,
        }

    @property
    def status(self) -> int:
        verdicts = {finding.verdict for finding in self._run.findings.values()}
        if "failed" in verdicts:
            return BROKEN_PROMISE
        return int("error" in verdicts or bool(self._run.refusal or self._run.cleanup.left))

    def begin(self) -> None:
        """Name the scratch directory before it exists, in case the process is killed."""
        if not self._as_json:
            at = " at {endpoint}" if self._facts["endpoint"] else ""
            lines = ("warmfs {warmfs}, Python {python}, {system}", "Checking {scratch}" + at)
            say(*(line.format_map(self._facts) for line in lines))

    def finish(self) -> None:
        run = self._run
        checks = [
            {"group": check.group, "name": check.name, "verdict": verdict}
            | {"detail": self._redact(detail)}
            for check, (verdict, detail) in run.findings.items()
        ]
        reasons = {each.kind: each.reason for each in reversed(run.cleanup.left)}
        left: list[dict[str, Any]] = [
            {"kind": kind, "count": count, "reason": self._redact(reasons[kind])}
            for kind, count in Counter(each.kind for each in run.cleanup.left).items()
        ]
        notes = [self._redact(note) for note in (*run.cleanup.notes, *run.warnings)]
        if self._as_json:
            say_json(self._facts | {"checks": checks, "left": left, "notes": notes})
            return
        if checks:
            say("", *(line for check in checks for line in _lines(**check)), "", self._summary())
        for each in left:
            things = counted(each["count"], each["kind"])
            say(f"Could not remove {things} of {self._scratch.url}: {each['reason']}")
        if self._scratch.files and not left:
            say("The scratch files have been removed.")
        say(*(f"Note: {note}" for note in notes))

    def refusal(self) -> str | None:
        if (error := self._run.refusal) is None:
            return None
        return f"cannot write to {self._scratch.url}: {self._redact(explain(error))}"

    def _summary(self) -> str:
        counts: Counter[str] = Counter(finding.verdict for finding in self._run.findings.values())
        counts["not run"] = len(CHECKS) - counts.total()
        nouns = ("warning", "error")
        parts = [counted(n, k) if k in nouns else f"{n} {k}" for k, n in counts.items() if n]
        return f"{', '.join(parts)}."

    def _redact(self, text: str) -> str:
        # The directory's random name would be taken for a secret.
        return self._redactor.redact(text.replace(self._scratch.top, "SCRATCH"))


def _lines(group: str, name: str, verdict: str, detail: str) -> list[str]:
    label = verdict.upper() if verdict in ("failed", "error") else verdict
    start = f"{label:<{_VERDICT_WIDTH}}{f'{group}: {name}':<{_NAME_WIDTH}}"
    return textwrap.wrap(
        detail or "-",
        _WIDTH,
        initial_indent=start,
        subsequent_indent=" " * len(start),
        break_long_words=False,
        break_on_hyphens=False,
    )
