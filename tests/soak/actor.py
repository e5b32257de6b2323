"""What one thread does: seeded calls of warmfs's public interface, each written down.

It judges nothing but errors that should never come. The rest is for the model.
"""

import errno
import os
import pickle
import tempfile
import time
import traceback
import zlib
from collections import Counter
from contextlib import closing, contextmanager, suppress

import warmfs
import warmfs.checkpoint
from tests.soak import files
from tests.soak.content import CELL, STAMP_BITS, content, tensors
from tests.soak.history import Piece, Read, Tally, Violation, Write
from warmfs import FileChangedError
from warmfs._core.runtime import runtime

now = time.monotonic

_READ_SIZES = [1, 17, 100, 100, 1000, 1000, 4096, 5000, 17_000, 70_000]
_READABLE = [*files.STILL, *files.CHANGING, *files.LOGS]
_READ_WEIGHTS = [2, 2, 2, 2, 1, 0.3] + [1.5] * len(files.CHANGING) + [1] * len(files.LOGS)
# Shorter than a stall, and than some waits between retries.
_SHORT_TIMEOUT_SECONDS = 0.1
# Time for a request that was not stopped to write to a buffer that it no longer owns.
_LATE_WRITE_SECONDS = 0.1
_REFUSALS = {"create": FileExistsError, "replace": FileChangedError, "delete": FileNotFoundError}


class GivingUp(Exception):
    """Leaves a `with` block in the middle of a write."""


def audit():
    blocks = runtime.caches.blocks
    with blocks.loader.guard._lock:
        blocks.table.audit()


class Evidence:
    """Gathers a `Read`."""

    def __init__(self, file, call, began):
        self.read = Read(file, os.getpid(), call, began, began, found=None)

    def saw(self, *pieces, size=None):
        """The first sight settles the version."""
        read = self.read
        assert read.found is not False
        assert size is None or read.size in (None, size), f"the size became {size} after {read}"
        self.read = read._replace(
            ended=read.ended if read.found else now(),
            found=True,
            size=read.size if size is None else size,
            pieces=read.pieces + pieces,
        )

    def failed(self, error):
        if isinstance(error, FileChangedError):
            self.read = self.read._replace(changed_at=self.read.changed_at or now())
        elif isinstance(error, FileNotFoundError) and not self.read.found:
            if self.read.file[1] in files.STILL | files.CHECKPOINTS:
                raise error  # The model would object too, but could not show the traceback.
            self.read = self.read._replace(ended=now(), found=False)
        else:
            raise error


class Actor:
    """Uses one backend. `step` does one thing, which may take several calls."""

    def __init__(self, backend, address, journal, draw):
        self.backend, self._address, self._journal, self._draw = backend, address, journal, draw
        self._fs = warmfs.filesystem(address.scheme, **address.options)
        self._calls = Counter()
        self.interrupts = 0
        """How many `KeyboardInterrupt`s have reached this caller."""

    def choose(self, forks=True):
        while True:
            action = self._draw.choices(_ACTIONS, _WEIGHTS)[0]
            if forks or action is not Actor.fork:
                return action

    def step(self, action=None, *arguments):
        """Returns the number of operations."""
        action = action or self.choose()
        try:
            action(self, *arguments)
        except KeyboardInterrupt:
            self._interrupted()
        except Exception:
            where = f"{action.__name__} on {self.backend} in process {os.getpid()}"
            self._journal.add(Violation("unexpected error", f"{where}\n{traceback.format_exc()}"))
        calls, self._calls = self._calls, Counter()
        self._journal.add(Tally(self.backend, dict(calls)))
        return calls.total()

    def count(self, title):
        self._calls[title] += 1

    def _interrupted(self):
        self.interrupts += 1
        self._calls["interrupt"] += 1

    # Reading.

    def cat_file(self, name=None):
        with self._reading("cat_file", name) as (path, evidence):
            evidence.saw(Piece.of(self._fs.cat_file(path)))

    def impatient_read(self):
        """Only this reader may time out. Those who wait for its requests have their own timeout."""
        options = self._address.options | {"timeout": _SHORT_TIMEOUT_SECONDS}
        fs = warmfs.filesystem(self._address.scheme, **options)
        try:
            with self._reading("impatient read") as (path, evidence):
                evidence.saw(Piece.of(fs.cat_file(path)))
        except TimeoutError:
            self._calls["own timeout"] += 1

    def get(self, name=None):
        """A failed copy leaves no file, not even a temporary one."""
        beside = os.path.dirname(self._journal.path)
        with (
            tempfile.TemporaryDirectory(dir=beside) as folder,
            self._reading("get", name) as (path, evidence),
        ):
            copy = os.path.join(folder, "copy")
            try:
                self._fs.get_file(path, copy)
            except (FileChangedError, FileNotFoundError):
                assert not os.listdir(folder)
                raise
            with open(copy, "rb") as file:
                evidence.saw(Piece.of(file.read()))

    def load(self, name):
        """All the tensors come from one version."""
        bounds = tensors(files.CHECKPOINTS[name])
        names = self._draw.choice([None, self._draw.sample(list(bounds), 2)])
        with self._reading("checkpoint.load", name) as (_, evidence):
            options = self._address.options
            loaded = warmfs.checkpoint.load(self._url(name), names, storage_options=options)
            assert sorted(loaded) == sorted(names or bounds)
            evidence.saw(*(Piece.of(loaded[each].data, *bounds[each]) for each in loaded))

    def read_large(self):
        """From the second byte there is no checksum, which would mend what went wrong."""
        start, buffer = self._draw.choice([0, 1]), bytearray(files.LARGE_SIZE)
        with self._reading("large read", files.LARGE) as (path, evidence), self._fs.open(path) as f:
            try:
                f.seek(start)
                count = f.readinto(buffer)
            except (KeyboardInterrupt, FileChangedError):
                before = zlib.crc32(buffer)
                time.sleep(_LATE_WRITE_SECONDS)
                assert zlib.crc32(buffer) == before, "a buffer changed after its read had ended"
                raise
            evidence.saw(Piece.of(memoryview(buffer)[:count], start))

    def cat_range(self, name=None):
        with self._reading("cat_file range", name) as (path, evidence):
            bounds = self._bounds()
            evidence.saw(Piece.of(self._fs.cat_file(path, *bounds), *bounds))

    def cat_ranges(self):
        self._calls["cat_ranges"] += 1
        names = self._draw.choices([self._name(), self._name()], k=self._draw.randint(2, 8))
        bounds = [self._bounds() for _ in names]
        began = now()
        results = self._fs.cat_ranges(list(map(self._path, names)), *zip(*bounds, strict=True))
        seen = {name: self._evidence(name, "cat_ranges", began) for name in names}
        for name, (start, stop), result in zip(names, bounds, results, strict=True):
            if isinstance(result, Exception):
                seen[name].failed(result)
            else:
                seen[name].saw(Piece.of(result, start, stop))
        for evidence in seen.values():
            self._journal.add(evidence.read)

    def iter_files(self):
        names, began = [self._name() for _ in range(self._draw.randint(2, 6))], now()
        urls, options = list(map(self._url, names)), self._address.options
        with closing(warmfs.iter_files(urls, in_flight=3, storage_options=options)) as results:
            for name in names[: self._draw.randint(1, 8)]:
                with self._reading("iter_files", name, began) as (_, evidence):
                    url, data = next(results)
                    assert url == self._url(name)
                    evidence.saw(Piece.of(data))
                if not evidence.read.found:
                    break

    def prefetch(self):
        name, options = self._name(), self._address.options
        with self._reading("prefetch", name) as (_, evidence):
            if self._draw.random() < 0.5:
                target = self._url(name), *self._bounds()
                if warmfs.prefetch(target, storage_options=options).wait():
                    evidence.saw()  # In a signal handler it fetches nothing, and shows nothing.
            else:
                urls = [self._url(name), self._url(self._name())]
                prefetch = warmfs.prefetch(urls, storage_options=options)
                self.cat_range(name)
                prefetch.cancel()

    def info(self):
        with self._reading("info") as (path, evidence):
            evidence.saw(size=self._fs.info(path)["size"])

    def exists(self):
        with self._reading("exists") as (path, evidence):
            if not self._fs.exists(path):
                raise FileNotFoundError
            evidence.saw()

    def ls(self):
        self._calls["ls"] += 1
        began = now()
        entries = self._fs.ls(self._path(files.FOLDER), detail=True)
        ended, sizes = now(), {entry["name"]: entry["size"] for entry in entries}
        assert len(sizes) == len(entries), f"a name is listed twice in {entries}"
        for name in files.ALL:
            size, file = sizes.get(self._path(name)), (self.backend, name)
            self._journal.add(Read(file, os.getpid(), "ls", began, ended, size is not None, size))

    def handle(self):
        with self._reading("open") as (path, evidence), self._fs.open(path) as file:
            self._use(file, evidence, self._draw.randint(1, 48))

    def pickled_handle(self):
        with self._reading("open") as (path, evidence):
            with self._fs.open(path) as file:
                self._use(file, evidence, 2)
                self._calls["pickle"] += 1
                pickled, position = pickle.dumps(file), file.tell()
            self.cat_file()  # Time passes, and blocks are evicted.
            with pickle.loads(pickled) as twin:
                assert twin.tell() == position
                self._use(twin, evidence, 8)

    def fork(self):
        """Both sides go on with one handle, whose read-ahead is in flight."""
        with self._reading("open") as (path, evidence), self._fs.open(path) as file:
            for start in (0, 5000):
                evidence.saw(Piece.of(file.read(5000), start, start + 5000))
            self._calls["fork"] += 1
            with self._forked(Actor._as_child, file, evidence):
                self._use(file, evidence, 8)

    def fork_and_read_large(self):
        """The child reads what another thread of its parent is reading or writing."""
        with self._forked(Actor._as_child_of_a_transfer):
            self._calls["fork in a transfer"] += 1

    @contextmanager
    def _forked(self, action, *arguments):
        seed = self._draw.getrandbits(64)
        child = os.fork()
        if not child:
            try:
                self._draw.seed(seed)  # Or both sides would come to draw the same stamps.
                self._calls.clear()
                self.step(action, *arguments)
            finally:
                os._exit(0)
        try:
            yield
        finally:
            status = os.waitpid(child, 0)[1]
        assert status == 0, f"the child ended with {os.waitstatus_to_exitcode(status)}"

    def _as_child_of_a_transfer(self):
        self.read_large()
        self.handle()
        audit()

    def _as_child(self, file, evidence):
        self._use(file, evidence, 8)
        self._journal.add(evidence.read)
        for _ in range(4):
            self.step()
        audit()

    def _use(self, file, evidence, count):
        """Go on after a change or an interrupt: what the handle gives must be of its version."""
        call = "read"
        for _ in range(count):
            if self._draw.random() < 0.4:
                call = self._draw.choices(_HANDLE_CALLS, _HANDLE_WEIGHTS)[0]
            self._calls[call] += 1
            try:
                self._call(file, evidence, call)
            except FileChangedError as error:
                evidence.failed(error)
            except KeyboardInterrupt:
                self._interrupted()

    def _call(self, file, evidence, call):
        size = self._draw.choice(_READ_SIZES)
        if call == "seek from the end":
            evidence.saw(size=file.seek(0, os.SEEK_END))
            file.seek(-min(size, file.tell()), os.SEEK_CUR)
        elif call == "seek and read":
            file.seek(self._offset())
        start = file.tell()
        stop = start + size
        if call == "pread":
            offset = self._offset()
            evidence.saw(Piece.of(file.pread(offset, size), offset, offset + size))
            assert file.tell() == start
            return
        if call == "readline":
            data, stop = file.readline(), None
        elif call == "read to the end":
            data, stop = file.read(), None
        elif call == "readinto":
            buffer = bytearray(size)
            data = buffer[: file.readinto(buffer)]
        else:
            data = file.read(size)
        evidence.saw(Piece.of(data, start, stop, line=call == "readline"))
        assert file.tell() == start + len(data)

    # Writing.

    def overwrite(self, name=None, size=None):
        with self._writing("overwrite", name, size) as (path, data):
            self._send(path, "wb", data)

    def create(self):
        with self._writing("create") as (path, data):
            self._send(path, "xb", data)

    def replace(self):
        name = self._changing_name()
        with self._reading("open", name) as (path, evidence), self._fs.open(path) as file:
            evidence.saw(Piece.of(file.read(CELL), 0, CELL), size=file.size)
            version = file.version
        if evidence.read.found:
            with self._writing("replace", name, base=evidence.read) as (path, data):
                self._send(path, "wb", data, if_version=version)

    def append(self):
        with self._writing("append", *self._record()) as (path, data):
            self._send(path, "ab", data)

    def delete(self):
        with self._writing("delete") as (path, _):
            self._fs.rm_file(path)

    def abort(self, name=None, size=None):
        call, mode = "overwrite", "wb"
        if name is None and self._draw.random() < 0.25:
            call, mode, (name, size) = "append", "ab", self._record()
        way = self._draw.choice(["exception", "text", "discard", "uncommitted", "dropped"])
        with self._writing(call, name, size, abort=True) as (path, data), suppress(GivingUp):
            if way in ("exception", "text"):
                text = {"encoding": "latin-1"} if way == "text" else {}
                with self._fs.open(path, mode[0] if text else mode, **text) as file:
                    file.write(data.decode(**text) if text else data)
                    file.flush()
                    raise GivingUp
            file = self._fs.open(path, mode, autocommit=way != "uncommitted")
            file.write(data)
            if way == "uncommitted":
                file.close()
            if way != "dropped":
                file.discard()
            del file

    def save(self, name):
        self.overwrite(name, files.CHECKPOINTS[name])

    def handle_sigterm(self):
        """What a job does when it is preempted, and one thing more."""
        self._calls["SIGTERM handler"] += 1
        self.save(files.SAVED)
        self.load(files.SAVED)
        self.cat_file()
        self.choose(forks=False)(self)

    def _send(self, path, mode, data, **options):
        cut = self._draw.randint(0, len(data))
        with self._fs.open(path, mode, **options) as file:
            file.write(data[:cut])
            file.flush()
            file.write(data[cut:])

    @contextmanager
    def _writing(self, call, name=None, size=None, base=None, abort=False):
        name = name or self._changing_name()
        size = size or self._draw.choice(files.SIZES)
        stamp = self._draw.getrandbits(STAMP_BITS)
        data = content(stamp, size)
        self._calls["abort" if abort else call] += 1
        write = Write((self.backend, name), os.getpid(), call, stamp, size, now(), base=base)
        self._journal.add(write)
        try:
            yield self._path(name), data
            outcome = "aborted" if abort else "acknowledged"
        except _REFUSALS.get(call, ()):
            outcome = "refused"
        except (KeyboardInterrupt, SystemExit):
            self._journal.add(write._replace(outcome="aborted" if abort else "interrupted"))
            raise
        except OSError as error:
            # How warmfs says that a reply was lost, and that the store cannot tell what it was.
            if error.errno != errno.EIO or self.backend == "posix" or call == "overwrite":
                raise
            outcome = "in doubt"
        self._journal.add(write._replace(ended=now(), outcome=outcome))
        if self._draw.random() < 0.5:  # Own writes show at once.
            self.cat_range(name)

    @contextmanager
    def _reading(self, call, name=None, began=None):
        name = name or self._name()
        self._calls[call] += 1
        evidence = self._evidence(name, call, began or now())
        try:
            yield self._path(name), evidence
        except (FileChangedError, FileNotFoundError) as error:
            evidence.failed(error)
        finally:
            self._journal.add(evidence.read)

    def _evidence(self, name, call, began):
        return Evidence((self.backend, name), call, began)

    def _name(self):
        return self._draw.choices(_READABLE, _READ_WEIGHTS)[0]

    def _changing_name(self):
        return self._draw.choices(files.CHANGING, files.WRITE_WEIGHTS)[0]

    def _record(self):
        return self._draw.choice(files.LOGS), self._draw.choice(files.APPEND_SIZES)

    def _offset(self):
        return self._draw.randrange(self._draw.choice([100, 5000, 12_000, 33_000, 160_000]))

    def _bounds(self):
        start, size = self._offset(), self._draw.choice(_READ_SIZES)
        return (-size, None) if self._draw.random() < 0.15 else (start, start + size)

    def _path(self, name):
        return f"{self._address.root}/{name}"

    def _url(self, name):
        return f"{self._address.scheme}://{self._path(name)}"


_ACTIONS, _WEIGHTS = zip(
    (Actor.handle, 24),
    (Actor.cat_range, 16),
    (Actor.cat_file, 8),
    (Actor.cat_ranges, 3),
    (Actor.impatient_read, 2),
    (Actor.get, 1),
    (Actor.pickled_handle, 3),
    (Actor.iter_files, 1.5),
    (Actor.prefetch, 2),
    (Actor.info, 5),
    (Actor.exists, 3),
    (Actor.ls, 1),
    (Actor.fork, 0.3),
    (Actor.overwrite, 5),
    (Actor.replace, 2),
    (Actor.create, 1),
    (Actor.append, 3),
    (Actor.delete, 1),
    (Actor.abort, 2),
    strict=True,
)
_HANDLE_CALLS, _HANDLE_WEIGHTS = zip(
    ("read", 5),
    ("seek and read", 6),
    ("readline", 5),
    ("readinto", 3),
    ("pread", 2),
    ("seek from the end", 1),
    ("read to the end", 0.5),
    strict=True,
)
