"""`warmfs bench`: the same reads through warmfs and through what the user has now."""

import importlib
import importlib.util
import os
import random
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import click

import warmfs
from warmfs._stats import format_size
from warmfs.cli._errors import explain
from warmfs.cli._options import Option, Size, json_flag, storage_options
from warmfs.cli._output import Advance, complain, counted, progress, say, say_json, say_table
from warmfs.cli._places import Place, places
from warmfs.plugins import FileStat

_MIB = 1 << 20
_SAMPLE = 1000  # Entries to choose among: a bucket may hold billions.
_STREAM_READ = _MIB
_RANDOM_READS, _RANDOM_READ = 32, 4096
_SMALL_FILES, _SMALL_FILE = 50, _MIB

_BASELINES = {
    "gs": ("gcsfs", "GCSFileSystem"),
    "s3": ("s3fs", "S3FileSystem"),
    "az": ("adlfs", "AzureBlobFileSystem"),
    "file": ("fsspec.implementations.local", "LocalFileSystem"),
}
_OUR_OPTIONS = ("cache", "cache_timeout", "timeout")


class Workload(NamedTuple):
    name: str
    description: str
    size: int
    read: Callable[[Any], Iterator[bytes]]
    """Given any fsspec filesystem."""


@click.command()
@click.argument("url")
@click.option(
    "--limit",
    type=Size(least=_RANDOM_READ),
    default="256MiB",
    show_default=True,
    help="The most that one workload asks for.",
)
@click.option(
    "--baseline",
    type=click.Choice(["auto", "uncached"]),
    default="auto",
    show_default=True,
    help="auto is gcsfs, s3fs or adlfs if installed, and otherwise warmfs without its cache.",
)
@json_flag
@storage_options
def bench(url: str, limit: int, baseline: str, as_json: bool, options: Sequence[Option]) -> None:
    """Measure what warmfs gains on your own data.

    URL is a file, a directory or a pattern. It is only read, but downloads may be charged for.
    """
    settings = warmfs.configure(shared=False)  # Cold runs must not empty the cache of a job.
    if settings.max_bytes < 4 * settings.block_size or not settings.block_size:
        raise ValueError("the cache is off or too small to measure: raise WARMFS_MAX_BYTES")
    [place] = places([url], options, cache_local=True)
    if place.revision:
        raise ValueError("a kept version cannot be measured: name the file alone")
    files = [entry for entry in _sample(place) if entry.size and not entry.is_dir]
    if not files:
        raise ValueError(f"{url} holds nothing to read")
    workloads = _workloads(files, min(limit, settings.max_bytes // 2))
    label, other_fs = _baseline(place, files[0].path, baseline == "auto")
    results = []
    with progress("measuring", 3 * sum(each.size for each in workloads)) as advance:
        for workload in workloads:
            warmfs.clear_cache()
            # warmfs goes first, so that any cache on the store's side favours the baseline.
            runs = [_time(workload, fs, advance) for fs in (place.fs, place.fs, other_fs)]
            if len({checksum for _, checksum in runs}) > 1:
                raise OSError(f"{workload.description}: the bytes differ from one run to the next")
            cold, warm, other = (seconds for seconds, _ in runs)
            results.append((workload, other, cold, warm))
    if as_json:
        rows = [
            {"name": each.name, "description": each.description, "bytes": each.size}
            | {"baseline_seconds": other, "cold_seconds": cold, "warm_seconds": warm}
            for each, other, cold, warm in results
        ]
        say_json({"url": url, "baseline": label, "workloads": rows})
        return
    table = [("", label, "warmfs cold", "gain", "warmfs warm", "gain")]
    for each, other, cold, warm in results:
        ours = (_seconds(cold), _gain(other, cold), _seconds(warm), _gain(other, warm))
        table.append((each.description, _seconds(other), *ours))
    say_table(table, "<>>>>>")
    say("", "One run each, with the same bytes from all. A gain below 1x is a loss.")


def _sample(place: Place) -> list[FileStat]:
    entries = place.entries()
    if place.is_pattern or not entries[0].is_dir:
        return entries
    return list(islice(place.walk(entries[0].path), _SAMPLE))


def _workloads(files: Sequence[FileStat], limit: int) -> list[Workload]:
    largest = max(files, key=lambda entry: entry.size)
    length = min(largest.size, limit)
    block = warmfs.configure().block_size

    def stream(fs: Any) -> Iterator[bytes]:
        with fs.open(largest.path, "rb") as file:
            for start in range(0, length, _STREAM_READ):
                yield file.read(min(_STREAM_READ, length - start))

    workloads = [Workload("stream", f"stream {format_size(length)}", length, stream)]
    if largest.size > _SMALL_FILE:
        count = max(min(_RANDOM_READS, limit // block), 1)
        offsets = random.Random(0).sample(range(largest.size - _RANDOM_READ), count)

        def jump(fs: Any) -> Iterator[bytes]:
            with fs.open(largest.path, "rb") as file:
                for offset in offsets:
                    file.seek(offset)
                    yield file.read(_RANDOM_READ)

        description = f"{counted(count, 'random read')} of 4 KiB"
        workloads.append(Workload("random", description, count * _RANDOM_READ, jump))
    small = [entry for entry in files if entry.size <= _SMALL_FILE][:_SMALL_FILES]
    while sum(entry.size for entry in small) > limit:
        small.pop()
    if len(small) > 1:

        def one_by_one(fs: Any) -> Iterator[bytes]:
            for entry in small:
                with fs.open(entry.path, "rb") as file:
                    yield file.read()

        description = f"{len(small)} small files, one by one"
        workloads.append(Workload("files", description, sum(e.size for e in small), one_by_one))
    return workloads


def _baseline(place: Place, probe: str, prefer_library: bool) -> tuple[str, Any]:
    """The baseline's name and filesystem. Like warmfs's, it has logged in and connected already."""
    module, name = _BASELINES.get(place.storage.store.name, ("", ""))
    if prefer_library and module and importlib.util.find_spec(module):
        if "endpoint_url" in place.options or os.environ.get("STORAGE_EMULATOR_HOST"):
            # gcsfs would ask Google's own service what kind of bucket it is.
            os.environ.setdefault("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
        options = {key: value for key, value in place.options.items() if key not in _OUR_OPTIONS}
        try:
            other_fs = getattr(importlib.import_module(module), name)(**options)
            other_fs.info(probe)
        except Exception as error:
            complain(f"warning: {module} failed, so the baseline is uncached: {explain(error)}")
        else:
            return module.partition(".")[0], other_fs
    uncached = type(place.fs)(**place.options | {"cache": False})
    uncached.info(probe)
    return "uncached", uncached


def _time(workload: Workload, fs: Any, advance: Advance) -> tuple[float, int]:
    """The seconds taken, and a checksum of the bytes."""
    from warmfs._util.checksums import crc32c

    checksum, start = 0, time.perf_counter()
    for data in workload.read(fs):
        checksum = crc32c(data, checksum)
        advance(len(data))
    return time.perf_counter() - start, checksum


def _seconds(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1000:.1f} ms"


def _gain(baseline: float, ours: float) -> str:
    gain = baseline / max(ours, 1e-9)
    return f"{gain:,.0f}x" if gain >= 10 else f"{gain:.1f}x" if gain >= 1 else f"{gain:.2f}x"
