"""Which blocks are protected from eviction once the cache is full.

Under plain LRU, an epoch larger than the cache evicts each block shortly before its next use.
Holding on to whatever got in first is the best that a loop or a shuffle allows, but would never let
a new working set in.

So a new block replaces the least recently used one only on evidence that epochs cannot produce: it
has been used three times since that block's last use. In a series of epochs, however they are
shuffled, a block is used at most twice between two uses of another.

Blocks that are refused are probationary: they use the rest of the cache, in LRU order.
"""

from typing import NamedTuple

# The share that blocks seen for the first time may fill. The rest leaves a single pass over any
# amount of data room for its read-ahead.
FIRST_USE_SHARE = 0.75
# The share once blocks are read a second time, when hits are worth more than read-ahead.
PROTECTED_SHARE = 0.95
# A second use is enough if the victim has been idle for this many times the gap between the two
# uses. That is true of a data set that is no longer read, and by chance of under 1% of a shuffled
# epoch.
_IDLE_FACTOR = 8


class Uses(NamedTuple):
    """When a probationary block was last used, and the time before. 0 is never."""

    last: int = 0
    before: int = 0

    def then(self, now: int) -> "Uses":
        return Uses(now, self.last)


def share(earlier: Uses) -> float:
    """How full the protected part may become by admitting this block without a victim."""
    return PROTECTED_SHARE if earlier.last else FIRST_USE_SHARE


def displaces(earlier: Uses, now: int, victim_used: int) -> bool:
    """Whether a block in use `now` has earned the place of the least recently used one."""
    if earlier.before > victim_used:
        return True
    return earlier.last > 0 and now - victim_used > _IDLE_FACTOR * (now - earlier.last)
