"""The private folder in which each process keeps a record of its counts, for others to read.

A record's name is a tag, its process, and that one's ancestors: `<tag>_<pid>-<start>_...`. It holds
a line of JSON, and then figures that its process overwrites in place.

A record outlives its process for as long as an ancestor runs. `Folder.tidy` then removes it, and
until then merges it with those of its ended siblings, so the folder grows with the processes that
run, and not with those that have run.
"""

import fcntl
import json
import mmap
import os
import re
import struct
import time
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import NamedTuple, TypeVar

from warmfs._observing import processes
from warmfs._observing.processes import Process
from warmfs._observing.sample import SAMPLE_BYTES, DownloadSample
from warmfs._observing.tally import Tally, counters_from, values_of
from warmfs._settings import STATS_DIR_VARIABLE, parse, parse_folder
from warmfs._stats import COUNTER_NAMES, Counters
from warmfs._util.descriptor import open_until_garbage, with_open
from warmfs.errors import UnsupportedError

T = TypeVar("T")

_LAYOUT = 1
_ROW = struct.Struct(f"{len(COUNTER_NAMES)}d")
_FIGURES = struct.Struct("7d")
_MAX_LINEAGE = 10  # So that a name fits in 255 bytes.
_MAX_RECORD_BYTES = 4 << 20
_NAME = re.compile(r"([0-9a-f]{8})((?:_[0-9]+-[0-9]+)+)(\.draft)?")
# A record from another release or container is removed at this age, since there is no way to tell
# whether its process still runs.
_FOREIGN_SECONDS = 7 * 24 * 3600
_READ_ATTEMPTS = 5
_FRESH_TIMEOUT_SECONDS, _POLL_SECONDS = 1.0, 0.02


class Name(NamedTuple):
    text: str
    lineage: tuple[Process, ...]
    """The record's process, and then its ancestors."""


class Record(NamedTuple):
    name: Name
    tally: Tally
    merged: Sequence[str]
    """The records whose counts it includes. They may not have been removed yet."""


def folder_path() -> str:
    given = os.environ.get(STATS_DIR_VARIABLE, "").strip()
    parent = parse(STATS_DIR_VARIABLE, parse_folder, given) if given else "/dev/shm"
    return os.path.join(parent, f"warmfs-stats-{os.geteuid()}")


def _encode(tally: Tally, merged: Sequence[str] = ()) -> bytes:
    head = json.dumps({"backends": list(tally.backends), "merged": merged}).encode()
    # Padded, so that no figure straddles two words of memory and is seen half written.
    return head + b" " * (7 - len(head) % 8) + b"\n" + _encode_body(tally)


def _encode_body(tally: Tally) -> bytes:
    rows = [_ROW.pack(*values_of(counters)) for counters in tally.backends.values()]
    figures = _FIGURES.pack(
        tally.processes, tally.began, tally.reader_seconds, tally.cached_bytes, tally.max_bytes,
        tally.shared, tally.at,
    )  # fmt: skip
    return b"".join([*rows, tally.sample.cells.tobytes(), figures])


def _decode(name: Name, data: bytes) -> Record | None:
    """None if it is damaged."""
    head, _, body = data.partition(b"\n")
    try:
        about = json.loads(head)
        end = len(about["backends"]) * _ROW.size
        rows = map(counters_from, _ROW.iter_unpack(body[:end]))
        backends = dict(zip(map(str, about["backends"]), rows, strict=True))
        figures = _FIGURES.unpack(body[end + SAMPLE_BYTES :])
        count, began, seconds, cached, most, shared, at = figures
        count = max(int(count), any(each != Counters() for each in backends.values()))
        sample = DownloadSample(body[end : end + SAMPLE_BYTES])
        sizes = int(cached), int(most)
        tally = Tally(backends, sample, count, began, at, seconds, *sizes, bool(shared))
        return Record(name, tally, list(map(str, about["merged"])))
    except (ValueError, TypeError, KeyError, OverflowError, struct.error):
        return None


class LiveRecord:
    """This process's record, mapped so that an update needs no system call."""

    def __init__(self, descriptor: int) -> None:
        self._memory = mmap.mmap(descriptor, 0)
        self._start = self._memory.find(b"\n") + 1

    def update(self, tally: Tally) -> None:
        """`tally` must have the same backends, in the same order."""
        self._memory[self._start :] = _encode_body(tally)

    def update_row(self, index: int, counters: Counters) -> None:
        start = self._start + index * _ROW.size
        self._memory[start : start + _ROW.size] = _ROW.pack(*values_of(counters))


class Folder:
    """The open folder. Any method may raise `OSError`."""

    def __init__(self) -> None:
        """Raises `PermissionError` unless the folder is private, and `UnsupportedError`."""
        if not os.path.exists("/proc/self/stat"):
            raise UnsupportedError("the stats of a whole job need Linux's /proc")
        path = folder_path()
        os.makedirs(path, 0o700, exist_ok=True)
        if os.path.islink(path):
            raise PermissionError(f"the folder for stats, {path!r}, is a symbolic link")
        self._root = open_until_garbage(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, None)
        status = os.fstat(self._root)
        if status.st_uid != os.geteuid() or status.st_mode & 0o077:
            del self._root  # The traceback would keep it open.
            raise PermissionError(f"the folder for stats, {path!r}, is not this user's alone")
        kind = repr((_LAYOUT, COUNTER_NAMES, processes.namespace()))
        self._tag = f"{zlib.crc32(kind.encode()):08x}"

    def _name_for(self, lineage: Sequence[Process]) -> str:
        kept = [*lineage[: _MAX_LINEAGE - 1], *lineage[_MAX_LINEAGE - 1 :][-1:]]
        return self._tag + "".join(f"_{each.pid}-{each.started}" for each in kept)

    def create(self, lineage: Sequence[Process], tally: Tally) -> LiveRecord:
        """Make or replace the record of this process."""
        return self._write(self._name_for(lineage), _encode(tally), LiveRecord)

    def names(self) -> list[Name]:
        parsed = map(self._parse, sorted(os.listdir(self._root)))
        return [name for name in parsed if name and not name.text.endswith(".draft")]

    def read(self, wanted: Callable[[Name], bool], fresh: bool) -> list[Record]:
        """The records whose names are `wanted`, without those that another has absorbed.

        With `fresh`, it waits a moment for the processes that run to bring theirs up to date.
        """
        asked = time.monotonic()
        while True:
            records = self._read_consistently(wanted)
            ended = {each.name for each in records if not each.name.lineage[0].is_running()}
            behind = any(each.tally.at < asked and each.name not in ended for each in records)
            if not (fresh and behind) or time.monotonic() > asked + _FRESH_TIMEOUT_SECONDS:
                break
            time.sleep(_POLL_SECONDS)
        # One that has ended may have written its last counts after they were read.
        return self._read_consistently(wanted) if fresh and ended else records

    def tidy(self, ending: Process | None = None) -> None:
        """Remove and merge the records of ended processes. `ending` counts as one of those.

        If another process is tidying, this returns at once, or with `ending` waits a moment.
        """
        give_up = time.monotonic() + (_FRESH_TIMEOUT_SECONDS if ending else 0)
        try:
            while not self._try_lock():
                if time.monotonic() >= give_up:
                    return
                time.sleep(_POLL_SECONDS)
            self._tidy(cache(lambda process: process != ending and process.is_running()))
        finally:
            fcntl.flock(self._root, fcntl.LOCK_UN)  # A child forked meanwhile would keep it.

    def _try_lock(self) -> bool:
        with suppress(BlockingIOError):
            fcntl.flock(self._root, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        return False

    def _tidy(self, is_running: Callable[[Process], bool]) -> None:
        ended = []
        for text in os.listdir(self._root):
            if (name := self._parse(text)) is None:
                self._remove_if_abandoned(text)
            elif is_running(name.lineage[0]):
                continue
            elif text.endswith(".draft") or not any(map(is_running, name.lineage)):
                self._remove(text)
            elif record := self._read_one(name):
                ended.append(record)
            else:
                self._remove(text)
        merged = {text for record in ended for text in record.merged}
        siblings: dict[tuple[Process, ...], list[Record]] = {}
        for record in ended:
            if record.name.text in merged:
                self._remove(record.name.text)
            else:
                siblings.setdefault(tuple(filter(is_running, record.name.lineage)), []).append(
                    record
                )
        for first, *others in siblings.values():
            if others:
                tally = sum((each.tally for each in others), first.tally)
                texts = [each.name.text for each in others]
                self._write(first.name.text, _encode(tally, texts), bool)
                for text in texts:
                    self._remove(text)

    def _read_consistently(self, wanted: Callable[[Name], bool]) -> list[Record]:
        """A merge moves counts between records, so this starts again if one has gone."""
        records: list[Record] = []
        for _ in range(_READ_ATTEMPTS):
            names = list(filter(wanted, self.names()))
            records = list(filter(None, map(self._read_one, names)))
            if not names or set(names) <= set(self.names()):
                break
        merged = {text for record in records for text in record.merged}
        return [record for record in records if record.name.text not in merged]

    def _parse(self, text: str) -> Name | None:
        match = _NAME.fullmatch(text)
        if not match or match[1] != self._tag:
            return None
        pairs = (each.split("-") for each in match[2].split("_")[1:])
        return Name(text, tuple(Process(int(pid), int(started)) for pid, started in pairs))

    def _read_one(self, name: Name) -> Record | None:
        def read(file: int) -> bytes:
            return os.read(file, min(os.fstat(file).st_size, _MAX_RECORD_BYTES))

        try:
            return _decode(name, with_open(name.text, os.O_RDONLY, self._root, read))
        except FileNotFoundError:
            return None

    def _write(self, text: str, data: bytes, then: Callable[[int], T]) -> T:
        def write(file: int) -> T:
            # Every byte is written before any is mapped, so a full volume is never a SIGBUS.
            view = memoryview(data)
            while view:
                view = view[os.write(file, view) :]
            return then(file)

        draft = f"{text}.draft"
        try:
            result = with_open(draft, os.O_RDWR | os.O_CREAT | os.O_TRUNC, self._root, write)
            os.rename(draft, text, src_dir_fd=self._root, dst_dir_fd=self._root)
        except BaseException:
            self._remove(draft)
            raise
        return result

    def _remove_if_abandoned(self, text: str) -> None:
        with suppress(FileNotFoundError):
            age = time.time() - os.lstat(text, dir_fd=self._root).st_mtime
            if _NAME.fullmatch(text) and age > _FOREIGN_SECONDS:
                self._remove(text)

    def _remove(self, text: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(text, dir_fd=self._root)
