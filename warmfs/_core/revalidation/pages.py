"""Fetches the pages that check cached files, and shares them between threads and processes.

A page says which version of each file was current when it was asked for, and is used for
`max_age` from then. It does not show that its files may be read. So it confirms only versions
whose bytes the same credentials have fetched, and it counts only together with a `stat` of one of
the files, which the store refuses once the right to read has gone.
"""

import json
import logging
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

from warmfs._core.lookup.entry import StatEntry
from warmfs._core.revalidation import policy
from warmfs._core.revalidation.policy import KeyRange, ListingPlanner
from warmfs._core.tree.paths import object_key
from warmfs._util.fork import reset_after_fork
from warmfs._util.pool import Pool, Task
from warmfs.cache._expiring import ExpiringCache
from warmfs.cache._shared import SharedTier
from warmfs.plugins import Backend, Checksum, FileStat, ListRequest

T = TypeVar("T")

# A page in use is renewed in the background at this share of `max_age`, so that nobody waits.
_RENEWAL_SHARE = 0.75
# A caller waits this long for pages, and then checks its own file.
_WAIT_SECONDS = 1.0
# No listing is tried for this long after one has failed, as when the credentials may not list.
_PAUSE_SECONDS = 60.0
_MAX_BUCKETS = 64

_log = logging.getLogger("warmfs.requests")
_threads = Pool("warmfs-revalidate", 32, inner=True)

_Files = dict[str, tuple[int, str, tuple[str, int] | None]]
"""The size, version and checksum by path, without the folder."""


class Lister(Protocol):
    """One store, seen with one set of credentials."""

    scope: str
    backend: Backend

    def request(self, operation: Callable[..., T], *arguments: Any) -> T: ...


class _Renewal(NamedTuple):
    """One page to list, unless another thread or process has listed it after the time `since`."""

    lister: Lister
    planner: ListingPlanner
    path: str
    """A file on the page. Its `stat` shows that the credentials may still read."""
    folder: str
    after: str
    max_age: float
    since: float


class VersionPages:
    """The pages that this process holds, with up to `max_keys` files in all. It takes no lock.

    Callers accept pages that are younger than `max_age`, and were asked for after the wall-clock
    time `since`. The store's errors are not raised here: the caller then checks its file singly,
    and meets them that way.
    """

    def __init__(self, max_keys: float, shared: SharedTier | None) -> None:
        self.pages: ExpiringCache[_Files] = ExpiringCache(max_weight=max_keys)
        self.planners: dict[tuple[str, str], ListingPlanner] = {}
        """By scope and bucket."""
        self._shared = shared
        self._after_fork()
        reset_after_fork(self)

    def _after_fork(self) -> None:
        self._running: dict[tuple[str, str, str], Task[None]] = {}

    def clear(self) -> None:
        self.planners.clear()
        self.pages.clear()

    def recall(self, lister: Lister, path: str, max_age: float, since: float) -> StatEntry | None:
        """What a page that is on this machine says of a file. It never waits for the store."""
        planner = self.planners.get((lister.scope, path.partition("/")[0]))
        known = planner and policy.find(planner.ranges, path)
        if not (planner and known):
            return None
        now = time.time()
        if not (since < known.asked <= now < known.asked + max_age):
            return None
        files = self._files(lister.scope, known, max_age)
        if not files or not (row := files.get(path[len(known.folder) :])):
            return None
        planner.credit += 1
        if now - known.asked > max_age * _RENEWAL_SHARE and now >= planner.resume:
            self._start(
                _Renewal(lister, planner, path, known.folder, known.after, max_age, known.asked)
            )
        size, version, checksum = row
        crc = Checksum._make(checksum) if checksum else None
        stat = FileStat(path, size, version, checksum=crc, partial=True)
        return StatEntry(stat, known.asked, opened=True)

    def check(self, lister: Lister, path: str, max_age: float, since: float) -> StatEntry | None:
        """As `recall`, for a cached file that needs a check. It lists if that saves requests."""
        bucket = path.partition("/")[0]
        if len(self.planners) > _MAX_BUCKETS:
            self.planners.clear()
        planner = self.planners.setdefault((lister.scope, bucket), ListingPlanner())
        self._read_ranges(lister.scope, bucket, planner)
        if found := self.recall(lister, path, max_age, since):
            return found
        if time.time() - since < max_age:
            return None  # Whatever has just outdated this file would outdate a page too.
        planner.note_check(path, time.time())
        give_up, tried = time.monotonic() + _WAIT_SECONDS, set()
        while (choice := planner.choose(path, time.time(), max_age)) and choice not in tried:
            tried.add(choice)
            now, known = time.time(), policy.find(planner.ranges, path)
            oldest = max(since, now - max_age)
            if known and oldest < known.asked <= now:
                if self._files(lister.scope, known, max_age) is not None:
                    return self.recall(lister, path, max_age, since)
                oldest = known.asked  # Its page has been evicted.
            task, is_mine = self._start(_Renewal(lister, planner, path, *choice, max_age, oldest))
            if not (task and task.wait(give_up - time.monotonic())):
                break
            # Each check starts one listing at the most, so that a few files cannot cause many.
            if (found := self.recall(lister, path, max_age, since)) or is_mine:
                return found
        return None

    def _start(self, renewal: _Renewal) -> tuple[Task[None] | None, bool]:
        """The task that brings this page, and whether this call has started it."""
        planner, key = renewal.planner, (renewal.lister.scope, renewal.folder, renewal.after)
        if (running := self._running.get(key)) is None and not planner.spend():
            return None, False

        def job() -> None:
            try:
                renew = partial(self._renew, renewal)
                # One process lists, and the others then find its page.
                self._shared.exclusive(repr(key), renew) if self._shared else renew()
            except FileNotFoundError:
                pass  # The file has gone, so its stat says nothing of the right to read.
            except Exception as error:
                _log.debug("checking files one by one, since a listing failed: %s", error)
                planner.resume = time.time() + _PAUSE_SECONDS
            finally:
                self._running.pop(key, None)

        mine = Task(job)
        try:
            if (task := running or self._running.setdefault(key, mine)) is mine:
                _threads.start(mine.run)
        except BaseException:
            if self._running.get(key) is mine:  # An interrupt may have kept it from starting.
                self._running.pop(key, None)
            raise
        return task, task is mine

    def _renew(self, renewal: _Renewal) -> None:
        lister, planner, path, folder, after, max_age, since = renewal
        scope, bucket = lister.scope, path.partition("/")[0]
        self._read_ranges(scope, bucket, planner)
        known, asked = policy.find(planner.ranges, after + "\0"), time.time()
        if known and since < known.asked <= asked and self._files(scope, known, max_age):
            return
        right_to_read = _threads.submit(partial(lister.request, lister.backend.stat, path))
        request = ListRequest(folder, recursive=True, _after=after, _needs="versions")
        page = lister.request(lister.backend.list, request)
        right_to_read.run()
        right_to_read.result()
        last = max(map(object_key, page.entries), default=after)
        # "0" is the character after "/".
        listed = KeyRange(after, last if page.next_token else folder + "0", folder, asked)
        if listed.last <= after:
            raise OSError("the store does not list from a given name")
        files: _Files = {
            stat.path[len(folder) :]: (stat.size, stat.version, stat.checksum)
            for stat in page.entries
            if not stat.is_dir
        }
        self._keep(scope, listed, files, max_age)
        planner.ranges = policy.merged([*planner.ranges, listed])
        if shared := self._shared:
            shared.set_record(_page_key(scope, listed), json.dumps([asked, files]).encode())
            key = _ranges_key(scope, bucket)

            def publish() -> None:
                self._read_ranges(scope, bucket, planner)
                planner.ranges = policy.merged([*planner.ranges, listed])
                shared.set_record(key, json.dumps(planner.ranges).encode())

            shared.exclusive(key, publish)

    def _read_ranges(self, scope: str, bucket: str, planner: ListingPlanner) -> None:
        """Learn what other processes have listed."""
        record = self._shared and self._shared.get_record(_ranges_key(scope, bucket))
        if record and record != planner.record:
            ranges = map(KeyRange._make, json.loads(record))
            planner.ranges, planner.record = policy.merged([*planner.ranges, *ranges]), record

    def _files(self, scope: str, listed: KeyRange, max_age: float) -> _Files | None:
        if entry := self.pages.get((scope, listed), max_age):
            return entry.value
        if record := self._shared and self._shared.get_record(_page_key(scope, listed)):
            asked, files = json.loads(record)
            if asked >= listed.asked:  # It may have been renewed since.
                return self._keep(scope, listed, files, max_age)
        return None

    def _keep(self, scope: str, listed: KeyRange, files: _Files, max_age: float) -> _Files:
        entry = self.pages.begin((scope, listed), max_age)
        entry.began -= max(time.time() - listed.asked, 0)
        entry.weight = len(files)
        self.pages.put(entry, files)
        return files


def _ranges_key(scope: str, bucket: str) -> str:
    return f"ranges\0{scope}\0{bucket}"


def _page_key(scope: str, listed: KeyRange) -> str:
    return f"page\0{scope}\0{listed.folder}\0{listed.after}"
