"""An entry of the stat cache."""

import time
from dataclasses import dataclass

from warmfs.plugins import FileStat


@dataclass(slots=True)
class StatEntry:
    stat: FileStat
    asked: float
    """When the store was asked, by the wall clock, which all processes share."""
    opened: bool = False
    """Whether the stat was fetched to read the file, rather than by a listing or for `info`."""

    def is_fresh(self, max_age: float, invalidated: float) -> bool:
        """Whether it is younger than `max_age`, and newer than the wall-clock time `invalidated`.

        This is for an entry from another process, whose generations mean nothing in this one.
        """
        return invalidated < self.asked and 0 <= time.time() - self.asked < max_age
