"""The benchmark's harness: that it reports what happened, and that its checks can fail."""

import json
import subprocess
import sys
from contextlib import closing
from pathlib import Path

from benchmarks import report, rows
from benchmarks.model import Data, Entrant, Outcome, Result, Sample
from benchmarks.runner import Bench, Options
from warmfs.testing import Fault

STREAM = rows.READS[0]


def test_a_shrunk_run_counts_bytes_and_requests(tmp_path):
    arguments = [
        "--only",
        "small",
        "--clients",
        "warmfs",
        "--tls",
        "--shrink",
        "100",
        "--repeat",
        "1",
        "--json",
    ]
    command = [sys.executable, "-m", "benchmarks", *arguments, tmp_path / "results.json"]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True, capture_output=True)
    (row,) = json.loads((tmp_path / "results.json").read_text())["rows"]
    sample = row["clients"]["warmfs"]["medians"][""]
    assert (sample["wire"], sample["requests"]) == (1_000_000, 10)
    assert {target["met"] for target in row["targets"]} == {None}


def test_wrong_bytes_fail_a_run():
    options = Options(repeat=1, patience=0, shrink=512, clients=None, tensorflow=None)
    with closing(Bench(rows.NEAR, options)) as bench:
        bench._server.inject(Fault(kind="download", flip_bit=True))
        outcome = bench.run(STREAM, [Entrant("gcsfs")]).outcomes["gcsfs"]
    assert (outcome.medians, outcome.error[:19]) == ({}, "FAILED: wrong bytes")


def test_targets_are_judged_from_the_medians():
    def outcome(seconds, wire):
        return Outcome(medians={"": Sample(seconds, 0, 0, wire, 1)})

    outcomes = {"warmfs": outcome(1, 1.1e9), "gcsfs": outcome(4, 1e9)}
    verdicts = report.verdicts(Result(STREAM, rows.PLAIN, outcomes, Data(10**9)))
    assert [(v.value, v.met) for v in verdicts] == [(4, True), (1.1, False), (0.8, True)]
