"""The same seeded calls on warmfs and on gcsfs or s3fs, each in a bucket of its own.

After every call, the results and the two buckets must agree. A difference passes only if a rule in
`ALLOWED` explains it, and each rule is named after its row in docs/migrating.md.
"""

import hashlib
import os
import random
import warnings
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import pytest

from tests.front.migrating import table
from tests.stores import fresh_warmfs  # noqa: F401

# moto is several times slower than the GCS server. Set DIFFERENTIAL_SEEDS for a longer search.
SEEDS = {
    scheme: range(int(os.environ.get("DIFFERENTIAL_SEEDS", count)))
    for scheme, count in (("gs", 5), ("s3", 2))
}
STEPS = 100

FILES = ["a.txt", "b", "d/a.txt", "d/b c", "d/s/é+%20.bin", "e/only"]
DIRECTORIES = ["d", "d/", "d/s", "e", "nothing"]
PATTERNS = ["*", "*.txt", "d/*", "**", "d/**", "**/*.txt", "*/", "[ab]*", "?/a.txt", "nothing/*"]
INFO_KEYS = {
    "gs": ("name", "size", "type", "bucket", "storageClass", "crc32c"),
    "s3": ("name", "size", "type", "ETag", "StorageClass"),
}
LISTED_KEYS = {"gs": (), "s3": ("Key", "Size")}


class Side:
    """One filesystem and its bucket. The `do_` methods are calls that take several steps."""

    def __init__(self, fs, store, folder):
        self.fs, self.store, self.folder = fs, store, folder
        folder.mkdir()

    def contents(self):
        """The MD5 of every object."""
        store = self.store
        if store.scheme == "gs":
            return {name: hashlib.md5(data).hexdigest() for name, data in store.files().items()}
        found = store.server.client.list_objects_v2(Bucket=store.bucket).get("Contents", ())
        return {each["Key"].removeprefix("top/"): each["ETag"].strip('"') for each in found}

    def delete(self, name):
        store = self.store
        if store.scheme == "gs":
            store.server.delete(store.bucket, f"top/{name}")
        else:
            store.server.client.delete_object(Bucket=store.bucket, Key=f"top/{name}")

    def run(self, call):
        """The result in a form that can be compared, or the class of the error."""
        args = [self.expand(each) for each in call.args]
        method = getattr(self, f"do_{call.name}", None) or getattr(self.fs, call.name)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                result = method(*args, **call.kwargs)
        except Exception as error:
            return type(error)
        return None if call.writes else self.plain(result, call.name == "ls")

    def expand(self, value):
        if isinstance(value, list):
            return [self.expand(each) for each in value]
        return self.store / value if isinstance(value, str) else value

    def plain(self, value, listed):
        scheme = self.store.scheme
        if isinstance(value, dict) and "type" in value:
            keys = INFO_KEYS[scheme] + (LISTED_KEYS[scheme] if listed else ())
            if value["type"] == "directory":  # gcsfs's `find` spells the others as s3fs does.
                keys = keys[:3]
            value = {key: value.get(key) for key in keys}
        if isinstance(value, dict):
            return {self.plain(k, listed): self.plain(v, listed) for k, v in value.items()}
        if isinstance(value, list | tuple):
            return [self.plain(each, listed) for each in value]
        if isinstance(value, Exception):
            return type(value)
        return value.replace(self.store.bucket, "bucket") if isinstance(value, str) else value

    def do_write(self, path, data, *, mode):
        with self.fs.open(path, mode) as file:
            file.write(data)

    def do_abandon(self, path, data):
        with self.fs.open(path, "wb") as file:
            file.write(data)
            raise KeyError

    def do_read(self, path, *, steps):
        with self.fs.open(path) as file:
            seen = [file.size, file.bucket, file.key]
            return seen + [(getattr(file, name)(**kwargs), file.tell()) for name, kwargs in steps]

    def do_walk(self, path, **kwargs):
        return sorted((top, sorted(a), sorted(b)) for top, a, b in self.fs.walk(path, **kwargs))

    def do_has_time(self, path):
        return self.fs.modified(path).year > 2000

    def do_upload(self, path, data):
        (self.folder / "local.txt").write_bytes(data)
        self.fs.put(str(self.folder / "local.txt"), path)

    def do_download(self, path, *, to, recursive):
        top = self.folder / to
        self.fs.get(path, f"{top}/", recursive=recursive)
        return {str(p.relative_to(top)): p.read_bytes() for p in top.rglob("*") if p.is_file()}

    def do_label(self, path, *, value):
        (self.fs.setxattrs if self.store.scheme == "gs" else self.fs.setxattr)(path, label=value)
        self.fs.invalidate_cache()
        return self.fs.getxattr(path, "label")


@dataclass
class Call:
    name: str
    args: tuple
    kwargs: dict
    writes: bool = False


def random_call(rng, step):
    pick = rng.choice
    file, other = rng.sample(FILES, 2)
    anything = pick([file, pick(DIRECTORIES)])
    source = pick([file, pick(DIRECTORIES), pick(["d/*", "*.txt"])])
    target = pick([other, "e/", "new", "new/"])
    data = bytes(rng.choices(b"ab\n", k=pick([0, 1, 9, 40])))
    flag, depth = pick([False, True]), pick([None, None, 1, 2])
    start, end = (pick([None, 0, 2, 5, -3, 100]) for _ in "se")
    steps = [
        ("read", {"length": pick([-1, 0, 3])}),
        ("seek", {"loc": pick([0, 2]), "whence": pick([0, 1, 2])}),
        ("readline", {}),
        ("readuntil", {"char": b"b"}),
    ]

    def asks(name, *args, **kwargs):
        return Call(name, args, kwargs)

    def writes(name, *args, **kwargs):
        return Call(name, args, kwargs, writes=True)

    return pick(
        [
            *[writes("pipe_file", file, data=data)] * 3,
            writes("pipe_file", file, data, mode="create"),
            writes("pipe", file, data),
            *[writes("write", file, data, mode=pick(["wb", "wb", "xb", "ab"]))] * 2,
            writes("abandon", file, data),
            writes("upload", pick([file, "e/", "d"]), data),
            writes("touch", file, truncate=flag),
            writes("copy", source, target, recursive=flag),
            writes("mv", source, target, recursive=flag),
            writes("rm", source, recursive=flag),
            writes("rm", [file, other]),
            writes("rm_file", anything),
            writes("rmdir", pick(DIRECTORIES)),
            asks("label", file, value=str(step)),
            asks(pick(["exists", "isfile", "isdir"]), anything),
            asks(pick(["info", "size", "has_time"]), anything),
            asks("ls", anything, detail=flag),
            asks("find", anything, withdirs=flag, maxdepth=depth, detail=pick([False, True])),
            asks("glob", pick(PATTERNS)),
            asks("walk", pick(DIRECTORIES), maxdepth=depth),
            asks("du", anything, total=flag),
            asks("cat_file", file, start=start, end=end),
            asks("cat", pick([file, [file, other], "d/*.txt"]), on_error=pick(["raise", "return"])),
            asks(pick(["head", "tail"]), file, 4),
            asks("read", file, steps=rng.choices(steps, k=4)),
            asks("download", source, to=str(step), recursive=flag),
            asks("split_path", anything),
        ]
    )


@dataclass
class Difference:
    scheme: str
    call: Call
    before: dict
    ours: Any
    theirs: Any
    our_bucket: dict
    their_bucket: dict

    @property
    def path(self):
        return self.call.args[0]

    @property
    def same_buckets(self):
        return self.our_bucket == self.their_bucket

    @property
    def we_changed_nothing(self):
        return self.our_bucket == self.before

    def is_a(self, *calls, **kwargs):
        return self.call.name in calls and kwargs.items() <= self.call.kwargs.items()

    def is_directory(self, name):
        return any(each.startswith(f"{name.rstrip('/')}/") for each in self.before)

    def we_raised(self, kind):
        return self.ours is kind and self.we_changed_nothing

    def touches_a_shared_name(self):
        """Whether the call names, lists or lies below a file that is also a directory."""
        shared = [name for name in self.before if self.is_directory(name)]
        given = [each.rstrip("/") for each in self.call.args if isinstance(each, str)]
        return any(
            f"{name}/".startswith(f"{each}/") or fnmatchcase(name, each) or each.startswith(name)
            for name in shared
            for each in given
        )

    def rmdir_error(self):
        if self.is_directory(self.path):
            return OSError
        return NotADirectoryError if self.path.rstrip("/") in self.before else FileNotFoundError

    def lands_on_a_source(self):
        source, target = (each.rstrip("/*") for each in self.call.args)
        return f"{target}/".startswith(f"{source}/") or source.rpartition("/")[0] == target


def without_slashes(value):
    if isinstance(value, list):
        return [without_slashes(each) for each in value]
    return value.rstrip("/") if isinstance(value, str) else value


def without_errors(contents):
    return {name: data for name, data in contents.items() if isinstance(data, bytes)}


ALLOWED = {
    "An exception in a `with` block, or a handle that is never closed": lambda d: (
        d.is_a("abandon") and d.we_raised(KeyError)
    ),
    "Mode `a`": lambda d: d.is_a("write", mode="ab") and d.scheme == "gs" and d.ours is None,
    "Mode `x`": lambda d: (
        d.is_a("write", mode="xb") and not d.call.args[1] and d.we_raised(FileExistsError)
    ),
    "An empty range": lambda d: (
        d.is_a("cat_file") and (d.ours == b"" or (d.ours, d.theirs) == (FileNotFoundError, b""))
    ),
    "Reading a directory": lambda d: (
        d.is_a("head", "tail", "read") and d.is_directory(d.path) and d.we_raised(FileNotFoundError)
    ),
    "A pattern that matches a directory": lambda d: (
        d.is_a("cat")
        and isinstance(d.path, str)
        and isinstance(d.ours, dict)
        and any(fnmatchcase(each, f"{d.path}/*") for each in d.before)
        and (d.theirs is FileNotFoundError or d.ours == without_errors(d.theirs))
    ),
    "`touch(truncate=False)`": lambda d: (
        d.is_a("touch", truncate=False) and d.ours is None and isinstance(d.theirs, type)
    ),
    "`modified` of a directory": lambda d: (
        d.is_a("has_time") and d.is_directory(d.path) and d.we_raised(IsADirectoryError)
    ),
    "`walk` of a missing directory": lambda d: (
        d.is_a("walk") and not d.is_directory(d.path) and d.ours == []
    ),
    "A trailing slash": lambda d: (
        isinstance(d.path, str)
        and d.path.endswith("/")
        and not d.call.writes
        and (d.ours == without_slashes(d.theirs) or d.is_a("glob") or d.path[:-1] in d.before)
    ),
    "A file and a directory with one name": Difference.touches_a_shared_name,
    "A missing source": lambda d: (
        d.is_a("copy", "mv", "download")
        and d.path.endswith("/")
        and not d.is_directory(d.path)
        and d.we_raised(FileNotFoundError)
    ),
    "`copy` or `mv` onto a source": lambda d: (
        d.is_a("copy", "mv") and d.lands_on_a_source() and d.we_changed_nothing
    ),
    "`mv` of a directory": lambda d: (
        (
            d.is_a("mv", recursive=False)
            and d.is_directory(d.path)
            and d.we_raised(IsADirectoryError)
        )
        # s3fs stops at the directory itself, after it has copied the files.
        or (
            d.is_a("mv", recursive=True)
            and (d.ours, d.theirs) == (None, FileNotFoundError)
            and d.scheme == "s3"
            and d.our_bucket.items() <= d.their_bucket.items()
        )
    ),
    "`rm` of a directory": lambda d: (
        d.is_a("rm", "rm_file") and d.we_raised(IsADirectoryError) and d.is_directory(d.path)
    ),
    "`rm` of a missing file": lambda d: (
        d.is_a("rm", "rm_file")
        and d.we_changed_nothing
        and d.same_buckets
        and {d.ours, d.theirs} == {None, FileNotFoundError}
    ),
    "`rmdir` inside a bucket": lambda d: d.is_a("rmdir") and d.we_raised(d.rmdir_error()),
}


def differences(stores, tmp_path, scheme, seed):
    module = pytest.importorskip("gcsfs" if scheme == "gs" else "s3fs")
    mine, other = stores(scheme), stores(scheme)
    cls = module.GCSFileSystem if scheme == "gs" else module.S3FileSystem
    ours = Side(mine.fs, mine, tmp_path / "ours")
    theirs = Side(cls(**other.options), other, tmp_path / "theirs")
    rng, before = random.Random(seed), {}
    for step in range(STEPS):
        call = random_call(rng, step)
        theirs.fs.invalidate_cache()  # Their listings never expire, and miss some of their writes.
        results = ours.run(call), theirs.run(call)
        after = (ours.contents(), theirs.contents()) if call.writes else (before, before)
        if results[0] != results[1] or after[0] != after[1]:
            yield Difference(scheme, call, before, *results, *after)
        for name in after[1].keys() - after[0].keys():
            theirs.delete(name)
        for name, _ in after[0].items() - after[1].items():
            other.put(name, mine.get(name))
        before = after[0]


@pytest.mark.slow
@pytest.mark.parametrize("scheme, seed", [(k, seed) for k in SEEDS for seed in SEEDS[k]])
def test_every_difference_is_a_known_one(stores, tmp_path, scheme, seed):
    pytest.importorskip("gcsfs", minversion="2026")  # In 2025.3, `find` leaves out its own folder.
    found = list(differences(stores, tmp_path, scheme, seed))
    assert [each for each in found if not any(rule(each) for rule in ALLOWED.values())] == []
    assert 0 < len(found) < STEPS // 3


def test_every_known_difference_is_a_row_of_the_manual():
    assert ALLOWED.keys() <= table("What behaves differently").keys()


def test_a_wrong_byte_is_not_a_known_difference(stores, tmp_path, monkeypatch):
    cls = type(stores("gs").fs)
    monkeypatch.setattr(cls, "pipe_file", lambda fs, path, *_, **__: fs.write_text(path, "wrong"))
    found = differences(stores, tmp_path, "gs", 0)
    assert not all(any(rule(each) for rule in ALLOWED.values()) for each in found)
