"""Runs a job on many files for a command: its progress, its skipped files, and a clean stop."""

import sys
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Protocol

from warmfs._core.tree.progress import Progress
from warmfs.cli._output import Advance, complain
from warmfs.cli._places import Place
from warmfs.cli._signals import Stopped

if TYPE_CHECKING:
    from warmfs._core.tree.links import Skipped

_GRACE_SECONDS = 1.0


class Stoppable(Protocol):
    def stop(self) -> None: ...

    def discard_unfinished(self) -> None: ...


def run_stoppably(job: Stoppable, work: Callable[[], None], origin: Place, goal: Place) -> None:
    """Call `work` on another thread, so that a signal cannot come between a request and its reply.

    After a signal, wait for the job to cancel what it has begun.
    """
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
        return nullcontext(BarProgress(self._advance))


class BarProgress(Progress):
    """Moves a bar on by the progress of one file, or of one deletion."""

    def __init__(self, advance: Advance) -> None:
        self._advance, self._done = advance, 0

    def set_done(self, done: int) -> None:
        self.advance(done - self._done)  # Negative when a file starts again.

    def advance(self, count: int) -> None:
        self._done += count
        self._advance(count)
