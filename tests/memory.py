"""Measures how a reading process grows: `python -m tests.memory 64 lru threads 1000 stream`.

The arguments are the budget in MiB, the eviction policy, the way of reading small files
("iter_files", "cat", "threads" or "handles"), and the phases. A phase is a file size in bytes,
"mixed", "stream", "streams" or "preads", and reads more than the budget holds.
"""

import itertools
import json
import random
import re
import sys
from pathlib import Path

import warmfs
from tests import loopback
from tests.support import MIB, in_threads, run_script
from warmfs.cache._arena import weight
from warmfs.testing._server._content import Content
from warmfs.testing._server._process import ServerProcess, seeded_bytes

_MIXED = [100, 1000, 5000, 20_000, 110_000, 140_000, 300_000, 1000, 700_000, 66_000]
_OVERFILL = 1.3
_THREADS = 32
# The bytes that reads return lie outside the budget, so the reader holds few at a time.
_HELD_BYTES = 4 * MIB


def check(budget, eviction, way, phases):
    """A new process must fill its cache, and at its peak have grown by no more than is promised."""
    source = "from tests import memory; memory.main()"
    report = json.loads(run_script(source, budget, eviction, way, *phases.split()))
    assert max(phase["cached"] for phase in report["phases"]) > 0.6 * budget, report
    assert report["peak"] <= 1.1 * budget + 32, report


def _mebibytes(field):
    status = Path("/proc/self/status").read_text()
    return int(re.search(rf"{field}:\s*(\d+) kB", status)[1]) / 1024


def put_files(server, phase, sizes, count):
    """Runs in the server's process."""
    contents = [Content([seeded_bytes(0, size)]) for size in sizes]
    for number, content in zip(range(count), itertools.cycle(contents)):
        server._put("bucket", _name(phase, number), content, {})


def _name(phase, number):
    return f"datasets/train/{phase}/sample-{number:09d}.bin"


def _read_files(fs, way, phase, count, size):
    def paths(first=0, step=1):
        return (f"gs://bucket/{_name(phase, number)}" for number in range(first, count, step))

    def read(thread):
        for path in paths(thread, _THREADS):
            if way == "threads":
                fs.cat_file(path)
            else:
                with fs.open(path) as file:
                    while file.read(10_000):
                        pass

    if way == "iter_files":
        for _ in warmfs.iter_files(paths(), storage_options=fs.storage_options):
            pass
    elif way == "cat":
        rest = paths()
        while batch := list(itertools.islice(rest, min(_HELD_BYTES // size, 4000))):
            assert len(fs.cat(batch)) == len(batch)
    else:
        in_threads(_THREADS, read)


def _stream(fs, path):
    for _ in range(3):  # Admission protects more of a file that is read again.
        with fs.open(path) as file:
            while file.read(MIB):
                pass


def _streams(fs, path):
    share = fs.size(path) // _THREADS

    def read(thread):
        with fs.open(path) as file:
            file.seek(thread * share)
            for _ in range(0, share, _HELD_BYTES // _THREADS):
                file.read(_HELD_BYTES // _THREADS)

    in_threads(_THREADS, read)


def _preads(fs, path):
    def read(thread):
        draw = random.Random(thread)
        with fs.open(path) as file:
            for _ in range(file.size // MIB):
                file.pread(draw.randrange(file.size), draw.choice([100, 4096, 30_000, 100_000]))

    in_threads(_THREADS, read)


_LARGE_PHASES = {"stream": _stream, "streams": _streams, "preads": _preads}


def main():
    budget, eviction, way, *phases = sys.argv[1:]
    settings = warmfs.configure(max_bytes=f"{budget}MiB", eviction=eviction)
    volume, reports = int(settings.max_bytes * _OVERFILL), []
    with ServerProcess() as server:
        server.put("bucket", "first", b"first")
        fs = warmfs.filesystem("gs", token="anon", endpoint_url=server.url)
        fs.cat_file("bucket/first")  # Loads the libraries.
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        before = _mebibytes("VmRSS")
        for number, phase in enumerate(phases):
            if phase in _LARGE_PHASES:
                server.put_seeded("bucket", f"shard-{number}", volume)
                _LARGE_PHASES[phase](fs, f"bucket/shard-{number}")
            else:
                sizes = _MIXED if phase == "mixed" else [int(phase)]
                count = volume * len(sizes) // sum(map(weight, sizes))
                server.run(put_files, number, sizes, count)
                _read_files(fs, way, number, count, sum(sizes) // len(sizes))
            grown, cached = _mebibytes("VmRSS") - before, warmfs.stats().cached_bytes / MIB
            reports.append({"phase": phase, "grown": round(grown), "cached": round(cached, 1)})
    print(json.dumps({"peak": round(_mebibytes("VmHWM") - before, 1), "phases": reports}))


if __name__ == "__main__":
    from tests import memory  # So that the server's process can import `put_files`.

    loopback.enforce()
    memory.main()
