"""The receiver that stands between a download and its reader, and fills the shared folder."""

import mmap
from collections.abc import Sequence

from warmfs._util.checksums import Bytes
from warmfs._util.memory import MIN_LOAN, Loan
from warmfs.cache._shared.locks import Claim
from warmfs.cache._shared.shelf import Shelf
from warmfs.cache._source import Cancelled, Receiver, Source

_NO_BUFFER = memoryview(b"")
# Enough for the requests of a stream that end together. The rest go back to the kernel.
_MAX_SPARES = 16


class Publisher:
    """Takes whole blocks, and passes the part from `start` to `stop` on.

    Blocks are published before they are passed on, so a reader that exits leaves them all.
    """

    def __init__(
        self,
        shelf: Shelf,
        source: Source,
        start: int,
        stop: int,
        receiver: Receiver,
        spares: list[memoryview],
    ) -> None:
        """It borrows its buffer from `spares`."""
        self._shelf, self._source, self._receiver = shelf, source, receiver
        self._start, self._stop = start, stop
        self._spares = spares
        self._buffer = _NO_BUFFER
        self._lent = 0
        """How many of the next bytes a borrower may be putting in place."""
        self._claims: Sequence[Claim] = ()
        self._runs = False
        self._end = 0
        # The block or run that is being gathered.
        self._offset = self._length = self._filled = 0

    def __enter__(self) -> "Publisher":
        return self

    def __exit__(self, *exception: object) -> None:
        if self._buffer and not self._lent and len(self._spares) < _MAX_SPARES:
            self._spares.append(self._buffer)

    @property
    def wanted(self) -> bool:
        return self._receiver.wanted

    def copy(self, index: int, last: int) -> int:
        """Pass on the blocks from `index` that one file of the folder has. Returns how many."""
        size = self._shelf.block_size
        start, buffer = max(index * size, self._start), self._borrow()
        reached = self._shelf.read(self._source, start, min(last * size, self._stop), buffer)
        if reached == start:
            return 0
        self._receiver.write(buffer[: reached - start])
        return -(-reached // size) - index

    def expect(self, start: int, stop: int, claims: Sequence[Claim]) -> None:
        """That range is about to be written, which is progress for these claims."""
        self._claims, self._end = claims, stop
        self._runs = stop - start > self._shelf.block_size and self._shelf.takes_runs()
        self._begin(start)

    def lend(self) -> Loan | None:
        """The rest of the run that is being gathered."""
        if self._lent or self._length - self._filled < MIN_LOAN:
            return None
        self._lent = self._length - self._filled
        return Loan(self._borrow()[self._filled : self._length], self._buffer)

    def write(self, data: Bytes) -> None:
        for claim in self._claims:
            claim.beat()
        rest = memoryview(data)
        if self._lent and rest.obj is self._buffer.obj:
            self._lent -= len(rest)  # Copying them goes on as usual: onto itself, it costs nothing.
        elif self._lent:
            # A rival has overtaken the borrower, which may still write. It keeps that memory.
            arrived, self._buffer, self._lent = self._buffer[: self._filled], _NO_BUFFER, 0
            self._borrow()[: len(arrived)] = arrived
        while rest:
            filled, length = self._filled, self._length
            if not length:
                raise Cancelled
            count = min(len(rest), length - filled)
            piece, rest = rest[:count], rest[count:]
            if count < length:
                buffer = self._borrow()
                buffer[filled : filled + count] = piece
                self._filled += count
                if self._filled < length:
                    return
                piece = buffer[:length]
            offset = self._offset
            self._begin(offset + length)
            self._deliver(offset, piece)

    def salvage(self) -> None:
        """The download has ended. If that was within a run, its whole blocks are not lost."""
        size, offset, filled = self._shelf.block_size, self._offset, self._filled
        self._length = self._filled = 0
        whole = filled - filled % size
        for at in range(0, whole, size):
            self._shelf.publish(self._source, (offset + at) // size, self._buffer[at : at + size])
        if whole and self.wanted:
            self._pass_on(offset, self._buffer[:whole])

    def _begin(self, offset: int) -> None:
        size, total = self._shelf.block_size, self._source.size or 0
        run = self._shelf.run_blocks * size
        whole = self._runs and not offset % run and min(offset + run, total) <= self._end
        self._offset, self._filled = offset, 0
        self._length = max(min(run if whole else size, self._end - offset), 0)

    def _deliver(self, offset: int, data: memoryview) -> None:
        self._shelf.publish(self._source, offset // self._shelf.block_size, data)
        self._pass_on(offset, data)

    def _pass_on(self, offset: int, data: memoryview) -> None:
        self._receiver.write(data[max(self._start - offset, 0) : self._stop - offset])

    def _borrow(self) -> memoryview:
        if not self._buffer:
            try:
                self._buffer = self._spares.pop()
            except IndexError:
                size = self._shelf.run_blocks * self._shelf.block_size
                self._buffer = memoryview(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE))
        return self._buffer
