"""Each operation against each kind of path."""

import errno
from collections.abc import Callable
from typing import NamedTuple

import pytest

from warmfs.errors import UnsupportedError
from warmfs.plugins import Capability, ListRequest
from warmfs.testing._conformance._scratch import Scratch
from warmfs.testing._limits import NO_FILE_BESIDE_DIRECTORY

Files = dict[str, bytes]

FILES = {"file": b"a file", "directory/child": b"a child", "other": b"another"}
KINDS = {
    "missing": "missing",
    "no_parent": "absent/missing",
    "beneath_file": "file/missing",
    "file": "file",
    "directory": "directory",
}
ERRORS: dict[str, type[OSError]] = {
    "NOENT": FileNotFoundError,
    "NOTDIR": NotADirectoryError,
    "ISDIR": IsADirectoryError,
    "EXIST": FileExistsError,
    "NOTEMPTY": OSError,
    "NOTSUP": UnsupportedError,
}

# Each of these acts on one name, and returns the files that there should then be.


def _read(s: Scratch, name: str) -> Files:
    with s.fs.open(s / name) as file:
        assert file.read() == FILES[name]
    return FILES


def _map_region(s: Scratch, name: str) -> Files:
    with s.fs.map_region(s / name) as view:
        assert view.readonly
        assert view == FILES[name]
    return FILES


def _info(s: Scratch, name: str) -> Files:
    info = s.fs.info(s / name)
    assert (info["name"], info["type"]) == (s / name, name)
    assert name == "directory" or info["size"] == len(FILES[name])
    return FILES


def _ls(s: Scratch, name: str) -> Files:
    found = s.names(s.fs.ls(s / name))
    assert found == [each for each in FILES if each.startswith(name)]
    return FILES


def _writing(mode: str) -> Callable[[Scratch, str], Files]:
    def write(s: Scratch, name: str) -> Files:
        s.fs.pipe_file(s / name, b"new", mode)
        return FILES | {name: (FILES.get(name, b"") if mode == "append" else b"") + b"new"}

    return write


def _without(name: str) -> Files:
    return {each: data for each, data in FILES.items() if not each.startswith(name)}


def _rm_file(s: Scratch, name: str) -> Files:
    s.fs.rm_file(s / name)
    return _without(name)


def _rm_tree(s: Scratch, name: str) -> Files:
    s.fs.rm(s / name, recursive=True)
    assert not s.fs.exists(s / name)
    return _without(name)


def _rmdir(s: Scratch, name: str) -> Files:
    s.fs.rmdir(s / name)
    return FILES


def _check_made(s: Scratch, name: str) -> None:
    """Its maker sees a directory at once, although an object store is told nothing of it."""
    assert s.fs.isdir(s / name) == (name != "file")
    if not (s.real_directories or name == "directory"):
        assert s.entries(ListRequest(s / name)) == []


def _mkdir(s: Scratch, name: str) -> Files:
    s.fs.mkdir(s / name, create_parents=False)
    _check_made(s, name)
    return FILES


def _makedirs(s: Scratch, name: str) -> Files:
    s.fs.makedirs(s / name, exist_ok=True)
    _check_made(s, name)
    return FILES


def _renamed(name: str) -> Files:
    return {each.replace(name, "new"): FILES[each] for each in FILES if each.startswith(name)}


def _copy_from(s: Scratch, name: str) -> Files:
    s.fs.copy(s / name, s / "new", recursive=True)
    return FILES | _renamed(name)


def _move_from(s: Scratch, name: str) -> Files:
    s.fs.mv(s / name, s / "new")
    assert not s.fs.exists(s / name)
    return _without(name) | _renamed(name)


def _arrived(name: str) -> Files:
    return {"directory/other" if name == "directory" else name: FILES["other"]}


def _copy_to(s: Scratch, name: str) -> Files:
    s.fs.copy(s / "other", s / name)
    return FILES | _arrived(name)


def _move_to(s: Scratch, name: str) -> Files:
    s.fs.mv(s / "other", s / name)
    return _without("other") | _arrived(name)


class Row(NamedTuple):
    act: Callable[[Scratch, str], Files]
    needs: Capability
    real: str
    """The outcome for each of `KINDS` where directories are real."""
    implied: str
    """The same in an object store, which has no parents to check and lets "p" and "p/q" be."""


_ANY, _WRITE, _APPEND = Capability.NONE, Capability.WRITE, Capability.APPEND
_ALWAYS = "ok ok ok ok ok"
_FOUND = ("NOENT NOENT NOTDIR ok ok", "NOENT NOENT NOENT ok ok")
_READ = ("NOENT NOENT NOTDIR ok ISDIR", "NOENT NOENT NOENT ok NOENT")

TABLE = {
    "read": Row(_read, _ANY, *_READ),
    "map_region": Row(_map_region, _ANY, *_READ),
    "info": Row(_info, _ANY, *_FOUND),
    "ls": Row(_ls, _ANY, *_FOUND),
    "write": Row(_writing("overwrite"), _WRITE, "ok NOENT NOTDIR ok ISDIR", _ALWAYS),
    "append": Row(_writing("append"), _APPEND, "ok NOENT NOTDIR ok ISDIR", _ALWAYS),
    "create": Row(_writing("create"), _WRITE, "ok NOENT NOTDIR EXIST EXIST", "ok ok ok EXIST ok"),
    "rm_file": Row(_rm_file, _WRITE, "NOENT NOENT NOTDIR ok ISDIR", "NOENT NOENT NOENT ok ISDIR"),
    "rm_tree": Row(_rm_tree, _WRITE, *_FOUND),
    "rmdir": Row(
        _rmdir, _WRITE, "NOENT NOENT NOTDIR NOTDIR NOTEMPTY", "NOENT NOENT NOENT NOTDIR NOTEMPTY"
    ),
    "mkdir": Row(_mkdir, _WRITE, "ok NOENT NOTDIR EXIST EXIST", _ALWAYS),
    "makedirs": Row(_makedirs, _WRITE, "ok ok NOTDIR EXIST ok", _ALWAYS),
    "copy_from": Row(_copy_from, _WRITE, *_FOUND),
    "move_from": Row(_move_from, _WRITE, *_FOUND),
    "copy_to": Row(_copy_to, _WRITE, "ok ok NOTDIR ok ok", _ALWAYS),
    "move_to": Row(_move_to, _WRITE, "ok ok NOTDIR ok ok", _ALWAYS),
}

# Where a store that cannot list differs from an object store. It knows of no directories.
_UNLISTED = {
    ("info", "directory"): "NOENT",
    **{("ls", kind): "NOTSUP" for kind in KINDS if kind != "file"},
}

# In an object store, these make a file and a directory share a name.
_OVERLAPS = {
    *((name, "beneath_file") for name in ("write", "append", "create", "copy_to", "move_to")),
    *((name, "directory") for name in ("write", "append", "create")),
}


def _overlap(s: Scratch, row: Row, name: str) -> None:
    """Either it is refused and nothing changes, or every file can still be read by its name."""
    try:
        expected = row.act(s, name)
    except (NotADirectoryError, IsADirectoryError):
        assert s.files() == FILES
    else:
        assert {each: s.read(s / each, 0, 100).data for each in expected} == expected


class KindTests:
    @pytest.mark.parametrize("kind", KINDS)
    @pytest.mark.parametrize("operation", TABLE)
    def test_operation(self, scratch: Scratch, operation: str, kind: str) -> None:
        """The outcome is the table's, and a failure changes nothing."""
        row = TABLE[operation]
        scratch.needs(row.needs)
        outcomes = (row.real if scratch.real_directories else row.implied).split()
        outcome = dict(zip(KINDS, outcomes, strict=True))[kind]
        if not scratch.can_list:
            if row.needs:
                scratch.needs_listing()  # Only a listing shows all that a change has done.
            outcome = _UNLISTED.get((operation, kind), outcome)
        expected = scratch.fill(FILES)
        limited = NO_FILE_BESIDE_DIRECTORY in scratch.limits and not scratch.real_directories
        if limited and (operation, kind) in _OVERLAPS:
            _overlap(scratch, row, KINDS[kind])
            return
        if outcome == "ok":
            expected = row.act(scratch, KINDS[kind])
        else:
            with pytest.raises(ERRORS[outcome]) as raised:
                row.act(scratch, KINDS[kind])
            assert outcome != "NOTEMPTY" or raised.value.errno == errno.ENOTEMPTY
        assert scratch.files() == expected

    @pytest.mark.parametrize("kind", KINDS)
    def test_questions_that_never_raise(self, scratch: Scratch, kind: str) -> None:
        fs, path = scratch.fs, scratch / KINDS[kind]
        inside = {name: data for name, data in scratch.fill(FILES).items() if name.startswith(kind)}
        if not scratch.can_list:
            assert (fs.exists(path), fs.isfile(path)) == (kind == "file", kind == "file")
            assert not fs.isdir(path)
            return
        assert fs.exists(path) == bool(inside)
        assert fs.isfile(path) == (kind == "file")
        assert fs.isdir(path) == (kind == "directory")
        assert scratch.names(fs.find(path)) == list(inside)
        assert fs.du(path) == sum(map(len, inside.values()))
        assert scratch.names(fs.glob(path + "/*")) == (list(inside) if kind == "directory" else [])
