"""The soak's judges, on histories that are small enough to read."""

import pytest

from tests.soak import limits, model
from tests.soak.content import content
from tests.soak.history import Piece, Read, Write

FILE = ("gcs", "file")
SIZE, MAX_AGE = 90, 5
WRITER, OTHER = 1, 2
OLD, NEW, NEWER = (content(stamp, SIZE) for stamp in range(3))


def write(stamp=1, call="overwrite", outcome="acknowledged", at=10, **fields):
    return Write(FILE, WRITER, call, stamp, SIZE, at, at + 1, outcome, **fields)


def read(data, at, process=OTHER):
    pieces = () if data is None else (Piece.of(data),)
    return Read(FILE, process, "cat_file", at, at + 0.5, data is not None, None, pieces)


def rules(last, writes, reads=()):
    return [violation.rule for violation in model.check(OLD, last, writes, reads, MAX_AGE)]


@pytest.mark.parametrize(
    ("seen", "expected"),
    [
        (read(OLD, 10.2), []),
        (read(NEW, 10.2), []),
        (read(OLD, 15.9), []),
        (read(OLD, 16.1), ["stale read"]),
        (read(OLD, 11.1, WRITER), ["stale read"]),
        (read(NEW, 9), ["wrong bytes"]),
        (read(OLD[:45] + NEW[45:], 10.2), ["wrong bytes"]),
        (read(NEW[:-1], 12), ["wrong bytes"]),
        (read(None, 12), ["false absence"]),
        (read(NEW, 20)._replace(changed_at=21), ["false change"]),
    ],
)
def test_reads_around_one_overwrite(seen, expected):
    assert rules(NEW, [write()], [seen]) == expected


@pytest.mark.parametrize(
    ("outcome", "last", "expected"),
    [
        ("acknowledged", OLD, ["lost write"]),
        ("aborted", NEW, ["aborted write shows"]),
        ("unknown", OLD, []),
        ("unknown", NEW, []),
        ("unknown", NEW[:45], ["wrong bytes"]),
    ],
)
def test_what_a_write_may_leave(outcome, last, expected):
    assert rules(last, [write(outcome=outcome)]) == expected


@pytest.mark.parametrize(
    ("last", "expected"),
    [
        (OLD + NEW + NEWER, []),
        (OLD + NEWER, ["lost write"]),
        (OLD + NEWER + NEW, ["out of order"]),
        (OLD + NEW + NEW + NEWER, ["applied twice"]),
        (OLD + NEW + NEWER[:45], ["wrong bytes"]),
    ],
)
def test_what_two_appends_may_leave(last, expected):
    assert rules(last, [write(1, "append"), write(2, "append", at=20)]) == expected


def test_only_one_conditional_write_may_replace_a_version():
    rivals = [write(stamp, "replace", base=read(OLD, 9)) for stamp in (1, 2)]
    assert rules(NEW, rivals) == ["condition ignored"]


def test_an_upload_may_be_left_only_by_a_kill():
    assert not limits.check_litter("gcs", ["file"], [], [write(outcome="unknown")])
    assert limits.check_litter("gcs", ["file"], [], [write(outcome="aborted")])


@pytest.mark.parametrize("gauge", limits.ALLOWANCES)
def test_a_leak_is_growth_and_a_spike_is_not(gauge):
    def judge(values):
        level = dict.fromkeys(limits.ALLOWANCES, 0)
        return limits.check_flat("worker", [level | {gauge: value} for value in values])

    allowance = limits.ALLOWANCES[gauge]
    assert [each.rule for each in judge([n * allowance / 30 for n in range(90)])] == ["growth"]
    assert not judge([0] * 88 + [10 * allowance, 0])
