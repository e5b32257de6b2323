"""What names one content of a local file.

A file's stamp is its device, inode, size and timestamps. Timestamps move in ticks, so a rewrite in
the tick of the last change can keep the stamp. Hence two kinds of version:

- The stamp alone. Its bytes are read only once that tick is over. From then on every change moves
  the stamp, so all the bytes ever delivered under it belong to one content.
- The stamp and a digest, for a small file that is not worth the wait. Every read checks the digest.
"""

import hashlib
import os
import time
from collections.abc import Callable

_SECOND_NS = 10**9

# Linux's file clock steps every 10 ms at worst, and that of a Windows file server every 15.6 ms.
FINE_TICK_NS = 16_000_000

_DIGEST_MARK = "~"

_MAX_REMEMBERED = 4096
_FREQUENT_CHANGES_NS = 10 * _SECOND_NS


def stamp(status: os.stat_result) -> str:
    return (
        f"{status.st_dev:x}-{status.st_ino:x}-{status.st_size:x}"
        f"-{status.st_mtime_ns:x}-{status.st_ctime_ns:x}"
    )


def with_digest(status: os.stat_result, content: bytes) -> str:
    return stamp(status) + _DIGEST_MARK + hashlib.sha256(content).hexdigest()[:32]


def has_digest(version: str) -> bool:
    return _DIGEST_MARK in version


def has_stamp(version: str, status: os.stat_result) -> bool:
    return version.partition(_DIGEST_MARK)[0] == stamp(status)


def tick_ns(changed_ns: int) -> int:
    """The longest tick that a filesystem giving this timestamp may have."""
    seconds, fraction = divmod(changed_ns, _SECOND_NS)
    if fraction:
        return FINE_TICK_NS
    # Lustre and sshfs count whole seconds, and FAT even ones.
    return (1 if seconds % 2 else 2) * _SECOND_NS + FINE_TICK_NS


class Ticks:
    """Works out how long a file could still change without its stamp changing.

    It takes no lock, so that a signal handler can use it. Its tables are simply emptied when they
    are full, since forgetting only makes a read wait longer.
    """

    def __init__(
        self,
        wall_ns: Callable[[], int] = time.time_ns,
        steady_ns: Callable[[], int] = time.monotonic_ns,
        sleep: Callable[[float], None] = time.sleep,
    ) -> None:
        self._wall_ns = wall_ns
        self._steady_ns = steady_ns
        self.sleep = sleep
        self._first_seen: dict[str, int] = {}
        self._changing_until: dict[str, int] = {}

    def remaining_ns(self, status: os.stat_result) -> int:
        """The time until any change to the file is sure to move its stamp."""
        now = self._wall_ns()
        # Some filesystems keep the creation time as ctime, so a recent mtime counts too. One in
        # the future was set by hand, unless ctime is there as well.
        changed = status.st_ctime_ns
        if changed < status.st_mtime_ns <= now:
            changed = status.st_mtime_ns
        tick = tick_ns(changed)
        if changed + tick <= now:
            return 0
        # A file server's clock may be hours ahead of ours. Yet it had reached the stamp when we
        # first saw it, so one tick after that it has moved on.
        steady = self._steady_ns()
        if len(self._first_seen) > _MAX_REMEMBERED:
            self._first_seen.clear()
        seen = self._first_seen.setdefault(stamp(status), steady)
        return max(0, min(changed + tick - now, seen + tick - steady))

    def is_recent(self, status: os.stat_result) -> bool:
        """Whether the write that made this stamp may plausibly still be running."""
        return self._wall_ns() - status.st_ctime_ns < 5 * _SECOND_NS

    def note_frequent_changes(self, path: str) -> None:
        """Note that the file changed during a wait, so that a digest is preferred for a while."""
        if len(self._changing_until) > _MAX_REMEMBERED:
            self._changing_until.clear()
        self._changing_until[path] = self._steady_ns() + _FREQUENT_CHANGES_NS

    def prefers_digest(self, path: str, status: os.stat_result) -> bool:
        remaining = self.remaining_ns(status)
        if not remaining:
            return False
        now = self._steady_ns()
        return remaining > FINE_TICK_NS or now < self._changing_until.get(path, now)
