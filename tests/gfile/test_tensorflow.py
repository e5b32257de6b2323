"""Replays the calls whose outcomes `calls.py` recorded from TensorFlow."""

import json

import pytest

from tests.gfile import calls
from tests.support import ROOT
from warmfs import gfile

RECORDED = json.loads(calls.FIXTURE.read_text())

INVALID, PRECONDITION = "raises InvalidArgumentError 3", "raises FailedPreconditionError 9"
OK = "None"

# Each row of the table in docs/gfile.md, with the scenarios that show it and what we do in them.
DIFFERENCES = {
    "A writer is dropped without `close`": {
        "f = g.GFile('file', 'w'); f.write('dropped'); del f": [OK] * 3,
    },
    "`flush`": {
        "f = g.GFile('new', 'w'); f.write('data'); f.flush(); g.exists('new'); f.close()": (
            [OK, OK, OK, "False", OK, "new: b'data'"]
        ),
    },
    "An exception leaves a `with` block": {
        "f = g.GFile('file', 'w'); f.write('half'); f.__exit__(KeyError, KeyError(), None); "
        "f.closed": [OK, OK, OK, "True"],
    },
    "`write` or `tell` on a closed writer": {
        f"f = g.GFile('new', 'w'); f.write('first'); f.close(); f.{call}; f.close()": (
            [OK, OK, OK, PRECONDITION, OK, "new: b'first'"]
        )
        for call in ("write('second')", "tell()")
    },
    "A file changes while it is read": {
        "f = g.GFile('file'); f.read(); append('file', b'more'); f.read(); f.size()": (
            [OK, r"'one\ntwo\nthree'", OK, "''", "13", r"file: b'one\ntwo\nthreemore'"]
        ),
    },
    "`readline` meets a carriage return": {
        "f = g.GFile('crlf', 'rb'); f.readlines(); f.seek(0); f.read()": (
            [OK, r"[b'a\r\n', b'b\r\n']", OK, r"b'a\r\nb\r\n'"]
        ),
        "f = g.GFile('cr'); f.readline()": [OK, r"'a\rb\n'"],
    },
    "A text `read(n)` ends inside a character": {
        "f = g.GFile('utf8'); f.read(3); f.read(1)": [OK, "'é€'", "'x'"],
    },
    "`copy` of a file onto itself": {
        f"g.copy({ends}, overwrite=True)": [OK]
        for ends in ("'file', 'file'", "'file', './file'", "'other', 'to_file'")
    },
    "`copy` of a directory": {"g.copy('dir', 'other', overwrite=True)": [INVALID]}
    | {
        f"g.copy({ends}{overwrite})": [INVALID]
        for ends in ("'dir', 'new'", "'dir', 'dir/sub/new'", "'to_dir', 'new'", "'dir/', 'new/'")
        for overwrite in ("", ", overwrite=True")
    },
    "`rmtree` of a link to a directory": {"g.rmtree('to_dir')": [OK, "to_dir: gone"]},
    "`isdir` meets an error": {"g.isdir('nothing://x')": ["raises UnimplementedError 12"]},
    "`walk`'s `onerror` returns": {
        "seen = []; list(g.walk('missing', onerror=seen.append)); "
        "[name_of(error) for error in seen]": [OK, "[]", "['NotFoundError 5']"],
    },
    "`glob` with `//` before the first wildcard": {
        "sorted(g.glob('dir//*.txt'))": ["['dir//a.txt']"],
        "sorted(g.glob(top + '/dir//*.txt'))": ["['TOP/dir//a.txt']"],
    },
    "`ram://`": {"'ram' in g.get_registered_schemes()": ["False"]},
}
OURS = {scenario: ours for rows in DIFFERENCES.values() for scenario, ours in rows.items()}


@pytest.mark.filterwarnings("ignore:.*was never closed")
@pytest.mark.parametrize("scenario", calls.SCENARIOS)
def test_the_outcome_is_tensorflows_or_the_documented_one(scenario, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))  # One scenario removes "~".
    assert calls.play(gfile, scenario, tmp_path / "top") == OURS.get(scenario, RECORDED[scenario])


def test_every_difference_is_real_and_documented():
    page = (ROOT / "docs/gfile.md").read_text()
    assert [title for title in DIFFERENCES if f"\n| {title} |" not in page] == []
    assert [scenario for scenario, ours in OURS.items() if ours == RECORDED[scenario]] == []


def test_every_name_is_there():
    assert set(RECORDED["names"]) <= set(gfile.__all__)
    assert [name for name in dir(gfile.GFile) if name[0] != "_"] == RECORDED["file"]
    codes = {
        name: getattr(gfile.errors, name)(None, None, "").error_code
        for name in gfile.errors.__all__
        if name != "OpError"
    }
    assert codes == {name: RECORDED["errors"][name] for name in codes}
    assert sorted(codes.values()) == list(range(1, 17))
