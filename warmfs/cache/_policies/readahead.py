"""How far to read ahead of one reader, judged from its reads alone."""

from warmfs.cache._policies.ranges import STREAM_REQUEST

_MIB = 1024 * 1024

# A read this close to the run's far end still belongs to it: tensors in name order, tar members
# and records with gaps all seek a little.
_SHORT_SEEK = 16 * _MIB
# The window, as a multiple of the bytes that the run has used. It is larger for a run that began at
# the file's first byte: such a reader nearly always goes on, and each step of a slow start would
# cost a round trip.
_GAIN_FROM_START = 64
_GAIN = 8
# The reads that make a run a stream. Two are too few: they may be a header and then its record.
_MIN_READS = 3
# After this many reads in a row with no neighbour, the next is expected to have none. A reader's
# threshold doubles whenever that proves wrong.
_MIN_LONE_READS = 2

# If a reader only moves forward and skips more than this share, the gaps are not read ahead.
_MAX_SKIPPED = 0.2
# How many equal stretches are fetched ahead for each that has been read, and the most in all.
_STRIDE_GAIN, _MAX_STRIDES = 2, 64

# Once an eighth of a file is cached, a small read that misses fetches at least 2 MiB around it.
_DENSE_FRACTION = 8
_NEIGHBOURHOOD = 2 * _MIB


def largest_window(concurrency: int) -> int:
    """The bytes in flight that keep so many connections busy."""
    return concurrency * STREAM_REQUEST


def whole_requests(horizon: int, end: int, size: int) -> int:
    """How far to fetch towards `end`, with room up to `horizon`, in requests of `size`.

    The rest of the room is left until it takes a whole request, or a moving reader would cause a
    trickle of small ones.
    """
    return end if horizon >= end else horizon - horizon % size


def neighbourhood(offset: int, cached: int, size: int) -> tuple[int, int] | None:
    """The range worth fetching around a small read that missed, with `cached` of `size` bytes here.

    Shuffled records that have covered this much of their file are going to cover the rest. The
    more they have covered, the wider the range.
    """
    if cached < max(size // _DENSE_FRACTION, _NEIGHBOURHOOD):
        return None
    width = _NEIGHBOURHOOD * (16 if 2 * cached >= size else 4 if 4 * cached >= size else 1)
    start = offset - offset % width
    return start, min(start + width, size)


def room_for(around: tuple[int, int]) -> int:
    """The unused room that a cache needs for a neighbourhood to be worth fetching."""
    return max(around[1] - around[0], STREAM_REQUEST)


class Strides:
    """Follows a reader that takes stretches of a file, and skips forward between them."""

    __slots__ = ("_equal", "_gaps", "_length", "_skipped", "_step", "_used", "start", "stop")

    def __init__(self) -> None:
        self.start = self.stop = 0
        """The current stretch: reads with nothing between them."""
        self._length = self._step = 0
        """The previous stretch's length, and the distance from its start to this one's."""
        self._equal = 0
        """How many stretches in a row have had that length and step."""
        self._gaps = self._used = self._skipped = 0
        """The number of gaps, and the bytes read and skipped, since the pattern last broke."""

    def observe(self, start: int, stop: int) -> None:
        length, step = self.stop - self.start, start - self.start
        if start == self.stop:
            self.stop = stop
            if stop - self.start <= _GAIN * self._length:
                return
        elif start > self.stop > 0:
            self._equal = self._equal + 1 if (length, step) == (self._length, self._step) else 1
            self._gaps, self._used = self._gaps + 1, self._used + length
            self._skipped += start - self.stop
            self._length, self._step, self.start, self.stop = length, step, start, stop
            # Stretches of quite different lengths are a stream that seeks now and then.
            if self._gaps < 2 or length * self._gaps <= 2 * self._used <= 4 * length * self._gaps:
                return
        else:
            self.start, self.stop = start, stop
        self._equal = self._gaps = self._used = self._skipped = 0

    @property
    def skips(self) -> bool:
        """Whether the gaps are regular, and too large to read through."""
        return self._gaps >= 2 and self._skipped > _MAX_SKIPPED * (self._used + self._skipped)

    @property
    def expected_stop(self) -> int:
        """Where the current stretch ends, if it is as long as the last."""
        return self.start + self._length

    def upcoming(self) -> list[tuple[int, int]]:
        """The stretches to come, if the last ones were all alike."""
        if self._equal < 2 or not self.skips:
            return []
        count = min(self._equal * _STRIDE_GAIN, _MAX_STRIDES)
        starts = range(self.start, self.start + (count + 1) * self._step, self._step)
        return [(start, start + self._length) for start in starts]


class ReadAhead:
    """Follows one run of nearby reads. It reads ahead while the run uses most of what it spans."""

    __slots__ = (
        "_block_size", "_credit", "_lone", "_lone_needed", "_reads", "_start", "_used", "end",
        "strides", "window",
    )  # fmt: skip

    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        self._start = self._used = self._reads = self._credit = self._lone = 0
        self._lone_needed = _MIN_LONE_READS
        self.strides = Strides()
        self.end = 0
        """The furthest byte of the run."""
        self.window = 0
        """How many bytes beyond `end` should be on their way."""

    @property
    def scattered(self) -> bool:
        """Whether the last read is likely to have no neighbour, like those before it."""
        return self._lone >= self._lone_needed

    def observe(self, start: int, stop: int) -> None:
        """Record a read."""
        self.strides.observe(start, stop)
        used = self._used + stop - start
        span = max(self.end, stop) - min(self._start, start)
        near = -2 * _SHORT_SEEK <= start - self.end <= _SHORT_SEEK
        if near and self._reads and (4 * used >= span or span <= self._block_size):
            self._start, self.end = min(self._start, start), max(self.end, stop)
            # Reading the same bytes again is no evidence for a stream.
            self._used = min(used, span)
            self._reads += 1
            if self.scattered:
                self._lone_needed *= 2
            self._lone = 0
            if 2 * used < span:
                self.window = 0
        else:
            # A stream that jumps usually goes on streaming, so half of its window is carried over.
            self._credit = self.window // 2
            self._lone += self._reads == 1
            self._start, self.end, self._used, self._reads = start, stop, stop - start, 1
            self.window = 0
        if self.strides.skips:
            self.window = min(self.window, max(self.strides.expected_stop - stop, 0))

    @property
    def sequential(self) -> bool:
        """Whether the next read is likely to begin where the last one ended."""
        return self._used == self.end - self._start and (self._reads > 1 or self._start == 0)

    def grow(self, limit: int) -> None:
        """Grow the window, because the reader is waiting or has just waited.

        Nothing else grows it, so a reader that is slower than the network holds little memory.
        """
        if 2 * self._used < self.end - self._start or self._used < self._block_size:
            return
        if self._start == 0:
            target = self._used * _GAIN_FROM_START
        elif self._reads >= (2 if self._credit else _MIN_READS):
            target = max(self._used * _GAIN, self._credit)
        else:
            return
        if self.strides.skips:
            limit = min(limit, max(self.strides.expected_stop - self.end, 0))
        self.window = min(target, limit)
