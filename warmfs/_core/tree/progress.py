"""How a copy or a delete reports its progress."""

from contextlib import AbstractContextManager, nullcontext

from warmfs.plugins import FileStat


class Progress:
    """Counts files, or the bytes of one file. This base class ignores what it is told."""

    def set_total(self, total: int) -> None:
        """Called before the work starts, and again if a file has to start over."""

    def set_done(self, done: int) -> None:
        """The count so far. It goes back to zero if a file has to start over."""

    def advance(self, count: int) -> None:
        """Add to the count."""

    def copied(self, source: FileStat) -> None:
        """The file has been copied. `source` is the version that was read."""

    def excuses(self, source: FileStat, error: Exception) -> bool:
        """One of several files has failed. Return True to handle that, and let the others go on."""
        return False

    def for_file(self, source: str, target: str) -> AbstractContextManager["Progress"]:
        """The progress for the bytes of one of several files. Threads call this at once."""
        return nullcontext(SILENT)


SILENT = Progress()
