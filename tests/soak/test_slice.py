"""A short soak must pass, and must fail once a promise is broken."""

import re
import subprocess
import sys

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the soak reads /proc")


def soak(arguments):
    """Its exit status and its report."""
    command = [sys.executable, "-m", "tests.soak", "--transport", "current", *arguments.split()]
    with subprocess.Popen(
        command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        try:
            report, _ = process.communicate()
        finally:
            process.terminate()  # Unlike a kill, this lets it end its workers.
    return process.returncode, report


def row(report, title):
    found = re.search(rf"^  {title}((?: +[\d,]+)+)$", report, re.MULTILINE)
    assert found, f"no {title!r} in\n{report}"
    return [int(cell.replace(",", "")) for cell in found[1].split()]


@pytest.mark.slow
def test_a_slice_passes_and_is_not_idle():
    status, report = soak("--operations 12000 --round 2000 --seed 1 --seconds 150")

    assert status == 0, report
    gcs, posix, s3, total = row(report, "total")
    assert min(gcs, posix, s3) > 0 and total >= 12_000
    faults = ["error", "reset", "cut body", "ignored range", "lost reply", "empty page"]
    calls = ["overwrite", "append", "delete", "abort", "fork in a transfer", "exit in a transfer"]
    for title in [*faults, "expired token", *calls]:
        assert row(report, title)[-1] > 0
    for event in ("kills", "stops", "evictions", "stampedes"):
        assert re.search(rf"\b{event} [1-9]", report), report


@pytest.mark.slow
@pytest.mark.parametrize(
    ("broken", "rule"),
    [
        ("pinning", "wrong bytes"),
        ("single-flight", "single-flight"),
        ("abort", "aborted write shows"),
    ],
)
def test_a_broken_promise_is_caught(broken, rule):
    status, report = soak(f"--break {broken} --backends gcs --round 2000 --seconds 150")

    verdict = report.splitlines()[-1]
    assert status == 1, report
    assert f" {rule} (" in verdict.partition("FAILED:")[2], report
