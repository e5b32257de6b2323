"""The benchmark's harness: that it reports what happened, and that its checks can fail."""

import json
import subprocess
import sys
from contextlib import closing

import pytest

from benchmarks import isolation, publish, report, results, rows, targets
from benchmarks.clients import CLIENTS, Kind
from benchmarks.model import Case, Entrant, Outcome, Result, Sample
from benchmarks.rows.shaped import NEAR, PLAIN
from benchmarks.runner import Bench, Options
from benchmarks.source import MIB, Checker, claim, cut
from benchmarks.tools import ROOT, Tools
from warmfs.testing import Fault

STREAM = rows.BY_NAME["stream"]


@pytest.fixture
def bench():
    options = Options(repeat=1, shrink=512)
    with closing(Tools("no-such-revision")) as tools, closing(Bench(NEAR, options, tools)) as made:
        yield made


def result(**seconds):
    runs = {label: [{"": Sample(time, 0, 0, 1.1e9, 1)}] for label, time in seconds.items()}
    return Result(STREAM, PLAIN, {label: Outcome(run) for label, run in runs.items()}, size=10**9)


def values(verdicts):
    return {v.target.what: (v.value, v.met) for v in verdicts}


@pytest.mark.slow
def test_a_shrunk_run_counts_bytes_and_requests(tmp_path):
    arguments = ["--only=small", "--clients=warmfs", "--tls", "--shrink=100", "--repeat=1"]
    command = [sys.executable, "-m", "benchmarks", *arguments, "--json", tmp_path / "results.json"]
    subprocess.run(command, cwd=ROOT, check=True, capture_output=True)
    (row,) = json.loads((tmp_path / "results.json").read_text())["rows"]
    sample = row["clients"]["warmfs"]["medians"][""]
    assert (sample["wire"], sample["requests"]) == (1_000_000, 10)
    assert {target["met"] for target in row["targets"]} == {None}


@pytest.mark.slow
def test_wrong_bytes_fail_a_run(bench):
    bench.store.server.inject(Fault(kind="download", flip_bit=True))
    outcome = bench.run(STREAM, Case([Entrant("gcsfs")])).outcomes["gcsfs"]
    assert (outcome.medians, outcome.error[:19]) == ({}, "FAILED: wrong bytes")


def test_damaged_shifted_short_and_long_data_are_told_from_the_source():
    start, size = 5, 3 * MIB
    damaged = cut(start, size)
    damaged[-1] ^= 1
    candidates = [cut(start, size), damaged, cut(6, size), cut(5, size - 1), cut(5, size + 1)]
    for data, is_right in zip(candidates, [True, False, False, False, False], strict=True):
        checker = Checker(start)
        checker.feed(data[:MIB])
        checker.feed(data[MIB:])
        assert claim(start, size, data).intact is checker.claim(size).intact is is_right


def test_clients_that_cannot_run_are_reported(bench, monkeypatch):
    monkeypatch.setitem(CLIENTS, "absent", Kind("files", ("no_such_module",)))
    monkeypatch.setitem(CLIENTS, "native", Kind("files", native=True))
    monkeypatch.setattr(isolation, "is_isolated", lambda: False)
    measured = bench.run(STREAM, Case([Entrant("released"), Entrant("absent"), Entrant("native")]))
    released, absent, native = report.absences([results.Judged(measured, [])])
    assert released.startswith("released missing: git ")
    assert absent == "absent missing: no_such_module not installed (stream)"
    assert native.startswith("native missing: refused")


def test_targets_are_judged_from_the_medians():
    assert values(targets.verdicts(result(warmfs=1, gcsfs=4, released=0.8))) == {
        "speed against gcsfs": (4, True),
        "wire bytes per byte of data": (1.1, False),
        "share of the link": (0.8, True),
        "time against released": (1.25, False),
    }


def test_merged_runs_take_each_ratio_from_one_run(tmp_path):
    results.save(results.Run("1", {}, 1, [result(warmfs=2, gcsfs=8)]), tmp_path / "first")
    results.save(results.Run("2", {}, 1, [result(warmfs=1, released=2)]), tmp_path / "second")
    runs = [results.load(tmp_path / name) for name in ("second", "first")]
    (merged,) = results.merge(runs)
    assert values(merged.verdicts)["speed against gcsfs"] == (4, True)
    assert values(merged.verdicts)["time against released"] == (0.5, True)
    assert "| 1.00 | 2.00 | gcsfs 8.00 |" in publish.markdown(runs, [merged])

    failed = Result(STREAM, PLAIN, {"warmfs": Outcome(error="FAILED: wrong bytes")})
    (merged,) = results.merge([*runs, results.Run("3", {}, 1, [failed])])
    assert {verdict.met for verdict in merged.verdicts} == {None}


def test_every_row_has_a_place_on_the_published_page():
    assert sorted(group for groups in rows.TOPICS.values() for group in groups) == sorted(
        rows.GROUPS
    )
    for name, setting in rows.HEADLINES:
        assert setting in rows.BY_NAME[name].cases
