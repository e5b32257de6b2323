"""The likely reason why a job waits for its store, and the remedy. No I/O, no threads.

A cause is named only if it shows plainly and has cost real time, since advice that is often wrong
is soon ignored.
"""

import math
from typing import NamedTuple

from warmfs._observing.sample import Downloads
from warmfs._settings import GIB, KIB, MIB
from warmfs._stats import Counters, format_size

# Waiting matters only if it has taken this long, and this share of the time.
_MIN_SECONDS, _MIN_TIME_SHARE = 0.5, 0.1
# Stores refuse the odd request even when all is well.
_MIN_THROTTLES, _MIN_THROTTLED_SHARE = 10, 0.02
_MIN_REPEATED_SHARE = 0.2
_MIN_FILES = 20
# A shorter wait is for a local disk. That time goes on CPU, so threads would not save it.
_MIN_ROUND_TRIP_SECONDS = 0.002
# Larger files are read ahead in parallel, and `iter_files` would not hold them. A file that takes
# many waits is being read a little at a time, and fetching the next file early would not help.
_MAX_FILE_BYTES, _MAX_WAITS_PER_FILE = 8 * MIB, 4

# New blocks fill three quarters of `max_bytes`, and the data's size is only an estimate.
_USABLE_SHARE, _MARGIN = 0.75, 1.15
# What a cached range takes beyond its bytes. In the shared tier that is whole pages, and a record.
_PRIVATE_OVERHEAD, _SHARED_OVERHEAD = 2 * KIB, 8 * KIB


class Evidence(NamedTuple):
    counters: Counters
    downloads: Downloads
    seconds: float
    """The time in which this was counted, summed over the processes that read."""
    processes: int
    max_bytes: int
    shared: bool


def diagnose(evidence: Evidence) -> str | None:
    """One sentence, or None if nothing is amiss.

    Where there are several causes it names the first, whose remedy often ends the others.
    """
    if not _matters(evidence.counters.wait_seconds, evidence):
        return None
    return (
        _throttling(evidence)
        or _no_sharing(evidence)
        or _small_cache(evidence)
        or _one_at_a_time(evidence)
    )


def _matters(waited: float, evidence: Evidence) -> bool:
    return waited >= max(_MIN_SECONDS, _MIN_TIME_SHARE * evidence.seconds)


def _throttling(evidence: Evidence) -> str | None:
    counters = evidence.counters
    share = counters.throttles / max(counters.http_requests, counters.requests, 1)
    if counters.throttles < _MIN_THROTTLES or share < _MIN_THROTTLED_SHARE:
        return None
    return (
        f"The store is throttling, and told {share:.0%} of the requests to slow down: use fewer "
        "workers or fewer and larger files, or spread the names over more prefixes."
    )


def _no_sharing(evidence: Evidence) -> str | None:
    downloads = evidence.downloads
    share = downloads.repeated_across / max(downloads.total, 1)
    if evidence.shared or share < _MIN_REPEATED_SHARE:
        return None
    size = _size_needed(evidence, shared=True)
    return (
        f"The workers do not share a cache, so {share:.0%} of what they downloaded had been "
        f"downloaded by another: set WARMFS_SHARED=1{f' and {size}' if size else ''}."
    )


def _small_cache(evidence: Evidence) -> str | None:
    downloads, shared = evidence.downloads, evidence.shared
    repeated = downloads.repeated_within + (downloads.repeated_across if shared else 0)
    share = repeated / max(downloads.total, 1)
    # Without evictions, the cache was cleared or passed by. The shared tier counts none.
    if share < _MIN_REPEATED_SHARE or not (shared or evidence.counters.evictions):
        return None
    should_share = not shared and evidence.processes > 1
    if not (size := _size_needed(evidence, shared or should_share)):
        return None
    return (
        f"The cache of {format_size(evidence.max_bytes)} is too small for about "
        f"{format_size(downloads.distinct)} of data, so {share:.0%} of what was downloaded had "
        f"been downloaded before: set {'WARMFS_SHARED=1 and ' if should_share else ''}{size}."
    )


def _size_needed(evidence: Evidence, shared: bool) -> str | None:
    """The setting that would hold the data. None if the present one does."""
    downloads, overhead = evidence.downloads, _SHARED_OVERHEAD if shared else _PRIVATE_OVERHEAD
    size = (downloads.distinct + downloads.ranges * overhead) / _USABLE_SHARE
    if size <= evidence.max_bytes:
        return None
    size *= _MARGIN
    if size < GIB:
        return f"WARMFS_MAX_BYTES={math.ceil(size / MIB)}MiB"
    disk = f"{'' if shared else 'WARMFS_SHARED=1 and '}WARMFS_SHARED_DIR on a local disk"
    return f"WARMFS_MAX_BYTES={math.ceil(size / GIB)}GiB, with {disk} if memory is short"


def _one_at_a_time(evidence: Evidence) -> str | None:
    counters = evidence.counters
    if (
        min(counters.opens, counters.serial_waits) < _MIN_FILES
        or counters.serial_waits > counters.opens * _MAX_WAITS_PER_FILE
        or counters.serial_wait_seconds < counters.serial_waits * _MIN_ROUND_TRIP_SECONDS
        or counters.bytes_fetched > counters.opens * _MAX_FILE_BYTES
        or not _matters(counters.serial_wait_seconds, evidence)
    ):
        return None
    share = min(counters.serial_wait_seconds / evidence.seconds, 1)
    return (
        f"Files are read one at a time, and waiting for each took {share:.0%} of the time: read "
        "them with warmfs.iter_files, or for a DataLoader use warmfs.torch.FileDataset or "
        "warmfs.torch.prefetching."
    )
