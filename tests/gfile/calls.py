"""Calls to make on any gfile module, and a way to note what they did.

To record TensorFlow's outcomes again, run this file with a Python that has TensorFlow:

    python tests/gfile/calls.py
"""

import csv
import gzip
import itertools
import json
import os
import pickle
import sys
import tempfile
from pathlib import Path

FIXTURE = Path(__file__).with_name("tensorflow.json")

FILES = {
    "file": b"one\ntwo\nthree",
    "other": b"other",
    "zero": b"",
    "crlf": b"a\r\nb\r\n",
    "cr": b"a\rb\n",
    "utf8": "é€x\n".encode(),
    "binary": b"\xff\x00\xfe\n",
    "dir/a.txt": b"a",
    "dir/b.csv": b"bb",
    "dir/.hidden": b"h",
    "dir/sub/c.txt": b"ccc",
    "full/x": b"x",
    "odd/s*r": b"star",
    "odd/sour": b"sour",
    "odd/[b]": b"brackets",
    "odd/b": b"b",
    "odd/a b#%20?é": b"marks",
    "odd/7": b"seven",
    "odd/-": b"dash",
    "~": b"tilde",
}
LINKS = {"to_file": "other", "to_dir": "full", "dangling": "nowhere"}


def _scenarios():
    """Each is a line of calls, separated by "; ", made in a fresh copy of the tree."""
    kinds = ["file", "dir", "empty", "missing", "missing/x", "file/x"]
    spellings = ["dir/", "file/", "missing/", "./dir//sub/../sub", "~", "odd/s*r", "odd/s*"]
    for path in map(repr, [*kinds, *spellings, *LINKS]):
        for function in ("exists", "isdir", "remove", "rmtree", "mkdir", "makedirs"):
            yield f"g.{function}({path})"
        yield f"sorted(g.listdir({path}))"
        yield f"facts(g.stat({path}), {path})"
        yield f"walked(g.walk({path}))"
        yield f"g.GFile({path}, 'rb').read()"
        yield f"g.GFile({path}).size()"
        for mode in "wa":
            yield f"f = g.GFile({path}, {mode!r}); f.write('new'); f.close()"
    for path in ("''", "'.'", "b'dir'", "Path('dir')", "top + '/dir'", "f'file://{top}/dir'"):
        yield f"g.exists({path}); g.isdir({path}); g.makedirs({path}); g.mkdir({path})"
        yield f"sorted(g.listdir({path})); g.stat({path}).is_directory"
    yield "walked(g.walk(Path('dir'))); walked(g.walk(b'dir')); walked(g.walk(f'file://{top}/dir'))"
    targets = ["other", "full", "empty", "new", "missing/x", "other/x"]
    ends = [*itertools.product(["file", "dir", "missing", "file/x"], targets)]
    ends += [("file", "file"), ("file", "./file"), ("dir", "dir"), ("dir", "dir/sub/new")]
    ends += [("to_file", "new"), ("dangling", "new"), ("to_dir", "new"), ("file", "to_file")]
    ends += [("other", "to_file"), ("odd/s*r", "new"), ("odd/s*", "new"), ("file", "odd/s*")]
    ends += [("dir/", "new/"), ("file", "new/"), ("", "new"), ("file", "")]
    for function, (source, target) in itertools.product(["copy", "rename"], ends):
        yield f"g.{function}({source!r}, {target!r})"
        yield f"g.{function}({source!r}, {target!r}, overwrite=True)"
    patterns = [
        *("*", "f*", "./f*", "file", "missing", "", "dir", "dir/", "dir/*", "dir/*/", "dir/**"),
        *("dir/*.txt", "dir/?.???", "*/*.txt", "*/*/*", "**/c.txt", "d*/sub", "d*/sub/c.txt"),
        *("dir/[a-b].*", "dir/[^a].*", "dir/[!a].*", "dir/.*", "dir/*.TXT", "dir/{a,b}.*"),
        *("odd/s\\*r", "odd/s*r", "odd/[b]", "odd/\\[b\\]", "odd/[[]b]", "odd/[b", "odd/[]b]"),
        *("odd/[[:digit:]]", "odd/[b-]", "odd/[z-a]", "odd/[\\]b]", "odd/a b#*", "odd/b\\"),
        *("missing/*", "file/*", "empty/*", "to_dir/*", "to_*/x", "dir/sub/../*.txt", "dir//*.txt"),
        *("dir?a.txt", "dir[/]a.txt", "dangling", "*/sub/c.txt", "~"),
    ]
    for pattern in patterns:
        yield f"sorted(g.glob({pattern!r}))"
        yield f"sorted(g.glob(top + {'/' + pattern!r}))"
    yield from _SCRIPTS.strip().splitlines()


_SCRIPTS = r"""
g.glob(['dir/*.txt', 'missing', 'dir/*.csv', 'dir/a*']); g.glob([]); g.glob(('dir/*.csv',))
g.glob(f'file://{top}/dir/*.txt')
g.join('a', 'b', 'c'); g.join('a/', 'b'); g.join('a', '/b'); g.join('', 'b'); g.join('a', '')
g.join('gs://b', 'x', 'y'); g.join('gs://b/', 'x/'); g.join('gs://b', '/x'); g.join('gs://', 'b')
g.join(Path('a'), 'b'); g.join(b'a', b'b'); g.join('a'); g.join('a', 'gs://b'); g.join('a', 1)
{'', 'file', 'gs'} <= set(g.get_registered_schemes()); type(g.get_registered_schemes())
'ram' in g.get_registered_schemes()
g.exists('nothing://x'); g.stat('nothing://x'); g.GFile('nothing://x').read(); g.mkdir('nothing://x')
g.isdir('nothing://x')
g.exists('missing/../file'); g.isdir('file/..'); g.GFile('missing/../file').read()
g.rename('file', 'nothing://x'); g.copy('file', 'nothing://x'); g.glob('nothing://*')
g.exists(None); g.exists(3); g.copy('file', None)
g.exists(path='file'); g.copy(src='file', dst='new', overwrite=False); g.glob(pattern='dir/a*')
g.makedirs('a/b/c'); g.makedirs('a/b/c'); g.isdir('a/b'); g.listdir('a'); g.rmtree('a/b')
g.exists('x' * 300); g.stat('x' * 300); g.mkdir('x' * 300)
[top for top, _, _ in g.walk('dir')]; [top for top, _, _ in g.walk('dir', topdown=False)]
w = g.walk('dir'); next(w)[1].clear(); list(w)
seen = []; list(g.walk('missing', onerror=seen.append)); [name_of(error) for error in seen]
os.chmod('file', 0o600); g.copy('file', 'new'); oct(os.stat('new').st_mode)
os.chmod('file', 0o777); g.copy('file', 'new'); oct(os.stat('new').st_mode)
os.chmod('file', 0o600); g.copy('file', 'other', True); oct(os.stat('other').st_mode)
g.GFile('file', 'x'); g.GFile('file', 'rt'); g.GFile('file', ''); g.GFile('file', 'rw')
f = g.GFile('missing'); f.name; f.mode; f.closed; f.seekable(); f.close(); f.closed; f.close()
f = g.GFile(Path('file'), mode='br'); f.name == Path('file'); f.mode; f.read(3); f.fileno()
f = g.GFile(name=b'file'); f.name; f.read(); f.read(); f.tell(); f.size()
f = g.GFile('file'); f.read(0); f.read(2); f.tell(); f.readline(); f.read(n=100); f.readline()
f = g.GFile('file'); f.read(-2)
f = g.GFile('file'); f.readlines(); f.readlines(); f.seek(0); list(f); f.seek(4); f.next(); next(f)
f = g.GFile('zero'); f.read(); f.readline(); f.readlines(); f.size(); next(f); f.seek(0)
f = g.GFile('file', 'rb'); f.seek(4); f.read(3); f.seek(-3, 1); f.tell(); f.seek(-5, 2); f.read()
f = g.GFile('file'); f.seek(13); f.read(); f.seek(14); f.tell(); f.seek(-1); f.tell(); f.seek(0, 3)
f = g.GFile('file'); f.seek(100); f.tell(); f.read()
f = g.GFile('file'); f.seek(position=4); f.read(1); f.seek(); f.seek(1, position=1); f.seek(offset=2)
f = g.GFile('file'); f.write('x'); f.flush(); f.close()
f = g.GFile('file'); f.read(5); f.close(); f.read(3); f.closed
f = g.GFile('file'); pickle.loads(pickle.dumps(f)).read()
f = g.GFile('crlf'); f.readlines(); f.seek(0); f.read()
f = g.GFile('crlf', 'rb'); f.readlines(); f.seek(0); f.read()
f = g.GFile('cr'); f.readline()
f = g.GFile('utf8'); f.read(2); f.tell(); f.read(); f.size()
f = g.GFile('utf8'); f.read(3); f.read(1)
f = g.GFile('binary'); f.read(); g.GFile('binary').readline(); g.GFile('binary', 'rb').read()
f = g.GFile('new', 'w'); f.write('é'); f.write(b'b'); f.write(bytearray(b'c')); f.tell(); f.close()
f = g.GFile('new', 'wb'); f.write('text'); f.write(3); f.write(None); f.close(); f.closed; f.size()
f = g.GFile('new', 'w'); f.read(); f.readline(); f.readlines(); f.seek(0); next(f); f.close()
f = g.GFile('file', 'w'); g.stat('file').length; f.size(); f.flush(); f.close()
f = g.GFile('new', 'a'); f.close(); g.GFile('file', 'a').close()
f = g.GFile('file', 'ab'); f.tell(); f.write(b'++'); f.tell(); f.flush(); f.size(); f.close()
f = g.GFile('new', 'w'); f.write('data'); f.flush(); f.size(); f.close(); f.close(); f.flush()
f = g.GFile('new', 'w'); f.write('data'); f.flush(); g.exists('new'); f.close()
f = g.GFile('new', 'w'); f.write('first'); f.close(); f.write('second'); f.close()
f = g.GFile('new', 'w'); f.write('first'); f.close(); f.tell(); f.close()
f = g.GFile('file', 'w'); f.write('dropped'); del f
f = g.GFile('file', 'w'); f.__enter__() is f; f.write('whole'); f.__exit__(None, None, None); f.closed
f = g.GFile('file', 'w'); f.write('half'); f.__exit__(KeyError, KeyError(), None); f.closed
f = g.GFile('new', 'w+'); f.write('a\nb'); f.flush(); f.tell(); f.readline(); f.read(); f.close()
f = g.GFile('new', 'w+b'); f.write(b'abc'); f.flush(); f.seek(1); f.write(b'd'); f.close()
f = g.GFile('file', 'w+'); f.read(); f.close()
f = g.GFile('file', 'a+'); f.write('!'); f.flush(); f.tell(); f.read(); f.size(); f.close()
f = g.GFile('new', 'a+'); f.write('!'); f.flush(); f.read(); f.close()
f = g.GFile('file', 'r+'); f.read(3); f.close(); g.GFile('missing', 'r+').read()
f = g.GFile('file', 'r+'); f.read(); f.seek(0); f.write('short'); f.close()
f = g.GFile('file'); f.read(); append('file', b'more'); f.read(); f.size()
f = g.GFile('new', 'wb'); pickle.dump([1, 'a'], f, 4); f.close(); pickle.load(g.GFile('new', 'rb'))
f = g.GFile('new', 'w'); json.dump({'é': 1}, f); f.close(); json.load(g.GFile('new'))
f = g.GFile('new', 'w'); csv.writer(f).writerow([1, 'a']); f.close(); list(csv.reader(g.GFile('new')))
f = g.GFile('new', 'wb'); f.write(gzip.compress(b'z', mtime=0)); f.close(); gzip.GzipFile(fileobj=g.GFile('new', 'rb')).read(); g.remove('new')
"""  # noqa: E501

SCENARIOS = list(dict.fromkeys(_scenarios()))


def plant(top):
    for name, data in FILES.items():
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_bytes(data)
    (top / "empty").mkdir()
    for name, target in LINKS.items():
        (top / name).symlink_to(target)


def tree(top):
    found = {}
    for folder, directories, files in os.walk(top):
        for path in (Path(folder, name) for name in directories + files):
            if path.is_symlink():
                what = f"link to {os.readlink(path)}"
            else:
                what = "directory" if path.is_dir() else repr(path.read_bytes())
            found[str(path.relative_to(top))] = what
    return found


def name_of(error):
    """TensorFlow's name for the error, if it has one."""
    return (
        f"{type(error).__name__} {error.error_code}"
        if hasattr(error, "error_code")
        else (type(error).__name__)
    )


def facts(stat, path):
    real = os.stat(path)
    return stat.is_directory, stat.length == real.st_size, stat.mtime_nsec // 10**9 == real[8]


def walked(steps):
    return sorted((top, sorted(directories), sorted(files)) for top, directories, files in steps)


def append(path, data):
    with open(path, "ab") as file:
        file.write(data)


def play(gfile, scenario, top):
    """What each call returned or raised, and then what changed in `top`, an empty folder."""
    plant(top)
    before, outcomes = tree(top), []
    names = {"g": gfile, "top": str(top), "Path": Path}
    names |= {each.__name__: each for each in (csv, gzip, json, os, pickle)}
    names |= {each.__name__: each for each in (append, facts, name_of, walked)}
    previous, umask = os.getcwd(), os.umask(0o022)
    os.chdir(top)
    try:
        for call in scenario.split("; "):
            is_statement = call.startswith("del ") or call.split(" ")[1:2] == ["="]
            try:
                outcome = repr((exec if is_statement else eval)(call, names))
            except Exception as error:
                outcome = f"raises {name_of(error)}"
            outcomes.append(outcome.replace(str(top), "TOP"))
        names.clear()
    finally:
        os.chdir(previous)
        os.umask(umask)
    after = tree(top)
    changed = sorted(n for n in before.keys() | after.keys() if before.get(n) != after.get(n))
    return [*outcomes, *(f"{name}: {after.get(name, 'gone')}" for name in changed)]


def record():
    import tensorflow as tf

    outcomes = {"version": tf.__version__}
    outcomes["names"] = sorted(name for name in dir(tf.io.gfile) if name[0] != "_")
    outcomes["file"] = sorted(name for name in dir(tf.io.gfile.GFile) if name[0] != "_")
    outcomes["errors"] = {
        name: kind(None, None, "").error_code
        for name, kind in sorted(vars(tf.errors).items())
        if isinstance(kind, type) and tf.errors.OpError in kind.__bases__
    }
    for scenario in SCENARIOS:
        with tempfile.TemporaryDirectory() as top:
            outcomes[scenario] = play(tf.io.gfile, scenario, Path(top))
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in outcomes.items())
    FIXTURE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    print(f"recorded {len(SCENARIOS)} scenarios with TensorFlow {tf.__version__}", file=sys.stderr)


if __name__ == "__main__":
    record()
