"""`warmfs warm`: fills the cache that a machine's processes share."""

import shlex
import time
from collections.abc import Sequence
from contextlib import suppress

import click

import warmfs
from warmfs._stats import format_size
from warmfs.cli._errors import Failures
from warmfs.cli._options import Option, Size, json_flag, shared_dir_option, storage_options
from warmfs.cli._output import Advance, complain, counted, progress, say, say_json
from warmfs.cli._places import Place, places

_POLL_SECONDS = 0.1


@click.command()
@click.argument("urls", metavar="URL...", nargs=-1, required=True)
@click.option("--max-bytes", type=Size(), help="The cache's size, in place of WARMFS_MAX_BYTES.")
@shared_dir_option
@json_flag
@storage_options
def warm(
    urls: Sequence[str],
    max_bytes: int | None,
    shared_dir: str | None,
    as_json: bool,
    options: Sequence[Option],
) -> None:
    """Fill the shared cache before a job.

    Takes files, directories and patterns, in order, up to three quarters of the cache's size. The
    job needs WARMFS_SHARED=1, and the same size, folder and credentials.
    """
    from warmfs.cache._shared import PREFETCH_SHARE, footprint

    job_settings = warmfs.configure()
    settings = warmfs.configure(shared=True, max_bytes=max_bytes, shared_dir=shared_dir)
    if not 0 < settings.block_size <= settings.max_bytes:
        raise ValueError("caching is off: max_bytes must be at least block_size, and that above 0")
    folder, used = warmfs.shared_usage()
    if used > settings.max_bytes:
        raise ValueError(
            f"{folder} holds {format_size(used)}, and warming would shrink it to "
            f"{format_size(settings.max_bytes)}: give the jobs' --max-bytes, or clear the cache"
        )
    began, fetched_before = time.perf_counter(), warmfs.stats().bytes_fetched
    sizes: dict[str, tuple[Place, int]] = {}
    for place in places(urls, options, cache_local=True):
        if not place.storage.store.blocks.enabled:
            raise click.UsageError("with cache=false there is nothing to warm")
        for entry in place.entries(recursive=True):
            if not entry.is_dir:
                sizes.setdefault(place.address(entry), (place, entry.size))
    total = sum(size for _, size in sizes.values())
    needed = sum(footprint(size, settings.block_size) for _, size in sizes.values())
    room = int(settings.max_bytes * PREFETCH_SHARE)
    failures, cached = Failures(), 0
    with progress("warming", min(total, room)) as advance:
        for place, ranges in _within(sizes, room, settings.block_size):
            prefetch = warmfs.prefetch(ranges, storage_options=place.options)
            with failures.reporting():
                _wait_with_progress(prefetch, advance)
            cached += prefetch.bytes_cached
    used = warmfs.shared_usage()[1]
    cached = min(cached, used)  # A full volume takes less than was fetched.
    fetched, seconds = warmfs.stats().bytes_fetched - fetched_before, time.perf_counter() - began
    if as_json:
        counts = {"files": len(sizes), "bytes": total, "cached_bytes": cached}
        say_json(counts | {"fetched_bytes": fetched, "seconds": seconds, "folder": folder})
    else:
        say(
            f"{format_size(cached)} of {format_size(total)} ({counted(len(sizes), 'file')}) is in "
            f"{folder}; downloaded {format_size(fetched)} in {seconds:.1f} s"
        )
        if variables := _variables(job_settings, settings):
            say(f"Run the job with {variables}")
    if needed > room:
        enough = int(needed / PREFETCH_SHARE) // (1 << 20) + 1
        complain(f"warning: only the first part fits; all of it needs --max-bytes {enough}MiB")
    failures.finish()


_Ranges = list[tuple[str, int | None, int | None]]


def _within(
    sizes: dict[str, tuple[Place, int]], room: int, block: int
) -> list[tuple[Place, _Ranges]]:
    """What fits in `room`, in runs that each belong to one filesystem."""
    from warmfs.cache._shared import footprint, most_within

    runs: list[tuple[Place, _Ranges]] = []
    for url, (place, size) in sizes.items():
        needed = footprint(size, block)
        end = None if needed <= room else most_within(room, block)
        if end is not None and end <= 0:
            break
        if not runs or runs[-1][0].fs is not place.fs:
            runs.append((place, []))
        runs[-1][1].append((url, None, end))
        room -= needed
    return runs


def _wait_with_progress(prefetch: "warmfs.Prefetch", advance: Advance) -> None:
    before, shown = warmfs.stats().bytes_fetched, 0
    try:
        while not prefetch.done():
            with suppress(TimeoutError):  # If a download has timed out, the last `wait` raises.
                prefetch.wait(_POLL_SECONDS)
            # `bytes_cached` counts only whole files, and `bytes_fetched` omits what was cached.
            done = max(prefetch.bytes_cached, warmfs.stats().bytes_fetched - before)
            advance(done - shown)
            shown = done
        prefetch.wait()
    finally:
        prefetch.cancel()


def _variables(environment: "warmfs.Settings", used: "warmfs.Settings") -> str:
    """What a job must set to find the blocks."""
    values = {"shared": "1", "max_bytes": str(used.max_bytes), "shared_dir": used.shared_dir or ""}
    return " ".join(
        f"WARMFS_{name.upper()}={shlex.quote(value)}"
        for name, value in values.items()
        if getattr(environment, name) != getattr(used, name)
    )
