"""What `cp`, `mv` and `sync` share: progress, the report of skipped files, and stopping cleanly."""

import sys
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Protocol

from warmfs._core.tree.progress import Progress
from warmfs.cli._output import Advance, Stopped, complain
from warmfs.cli._places import Place

if TYPE_CHECKING:
    from warmfs._core.tree.links import Skipped

_GRACE_SECONDS = 1.0


class Stoppable(Protocol):
    def stop(self) -> None: ...

    def discard_unfinished(self) -> None: ...


def run_stoppably(job: Stoppable, work: Callable[[], None], origin: Place, goal: Place) -> None:
    """On a thread of its own, so that a signal cannot land between a request and its reply."""
    from warmfs._util.pool import Pool

    running = Pool("warmfs-cp", 1).submit(work)
    try:
        with goal.naming_errors():
            running.result()
    except Stopped:
        job.stop()
        if goal.storage.has_os_paths and not origin.storage.has_os_paths:
            # A download's reads in flight leave nothing behind, and may take long.
            if not running.wait(_GRACE_SECONDS / 10):
                job.discard_unfinished()
        elif not running.wait(_GRACE_SECONDS):
            if sys.stderr.isatty():
                complain("cancelling the unfinished files; a second Ctrl-C quits at once")
            running.wait()
        raise


def report_skipped(origin: Place, skipped: Iterable["Skipped"]) -> None:
    from warmfs._core.tree.links import LINKED_DIRECTORY

    for path, reason in sorted(skipped):
        advice = ", which -L follows" if reason == LINKED_DIRECTORY else ""
        complain(f"skipped {origin.url(path)}: {reason}{advice}")


class FileBytes(Progress):
    """Adds up the bytes of a transfer's files."""

    def __init__(self, advance: Advance) -> None:
        self._advance = advance

    def for_file(self, source: str, target: str) -> AbstractContextManager[Progress]:
        return nullcontext(_Bytes(self._advance))


class _Bytes(Progress):
    def __init__(self, advance: Advance) -> None:
        self._advance, self._done = advance, 0

    def set_done(self, done: int) -> None:
        self.advance(done - self._done)  # Negative when a file starts again.

    def advance(self, count: int) -> None:
        self._done += count
        self._advance(count)
