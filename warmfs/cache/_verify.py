"""Checks a whole file against the store's checksum, as its bytes go by in order."""

from collections.abc import Callable

from warmfs._util.checksums import Bytes, Crc
from warmfs.cache._table import Block


class Verifier:
    """Follows the bytes that were read without a gap from the start of a file.

    `finish` is given their CRC when they reach the end, before the last are returned, and raises
    if it is wrong.
    """

    __slots__ = ("_finish", "_progress", "_size", "crc")

    def __init__(self, crc: Crc, size: int, finish: Callable[[int], None]) -> None:
        self.crc = crc
        self._size = size
        self._finish = finish
        # One tuple, so that threads sharing a handle cannot pair an offset with the wrong CRC.
        self._progress = (0, 0)

    @property
    def offset(self) -> int:
        return self._progress[0]

    def feed(self, start: int, data: Bytes, known_crc: int | None = None) -> None:
        offset, value = self._progress
        stop = start + len(data)
        if not start <= offset < stop:
            return
        if start == offset and known_crc is not None:
            value = self.crc.combine(value, known_crc, len(data)) if offset else known_crc
        else:
            value = self.crc.extend(data[offset - start :], value)
        if stop == self._size:
            self._finish(value)
        self._progress = (stop, value)

    def feed_block(self, start: int, block: Block) -> None:
        """Feed a whole block. It remembers the outcome, so warm reads pay next to nothing."""
        offset, before = self._progress
        if start != offset:
            return self.feed(start, block.view)
        step = block.crc_step
        if step is None or step[0] is not self.crc or step[1] != before:
            step = block.crc_step = (self.crc, before, self.crc.extend(block.view, before))
        stop = start + block.size
        if stop == self._size:
            self._finish(step[2])
        self._progress = (stop, step[2])
