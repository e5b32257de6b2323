"""`warmfs._util.target` in Python, for when the C extension is not built.

The contracts written here hold for both implementations.
"""

import io
from bisect import bisect_right
from collections.abc import Callable, Sequence

Bytes = bytes | bytearray | memoryview

# A copy holds the GIL, so a large one is made in steps between which other threads can run.
_COPY_STEP = 4 * 1024 * 1024


class Target:
    """The buffers where a range of a file belongs, filled in order.

    `buffers` is a non-empty sequence of (file offset, writable contiguous buffer), ascending and
    not overlapping. Bytes that fall in a gap between two buffers are dropped. Any thread may write
    or close, and so may a signal handler or a forked child.
    """

    # There is no lock: each copy is one slice assignment, which the GIL keeps whole.
    __slots__ = ("_closed", "_filled", "_starts", "_stops", "_views")

    def __init__(self, buffers: Sequence[tuple[int, bytearray | memoryview]]) -> None:
        self._starts: list[int] = []
        self._stops: list[int] = []
        self._views: list[memoryview] = []
        stop = 0
        for offset, buffer in buffers:
            view = memoryview(buffer)
            if view.readonly or not view.c_contiguous:
                raise TypeError("a target's buffers must be writable and contiguous")
            if offset < stop:
                raise ValueError("a target's buffers must ascend from 0 and not overlap")
            stop = offset + view.nbytes
            self._starts.append(offset)
            self._stops.append(stop)
            self._views.append(view.cast("B") if view.nbytes else memoryview(bytearray()))
        if not self._views:
            raise ValueError("a target needs at least one buffer")
        self._filled = self._starts[0]
        self._closed = False

    @property
    def start(self) -> int:
        return self._starts[0]

    @property
    def stop(self) -> int:
        return self._stops[-1]

    @property
    def filled(self) -> int:
        """The file offset up to which the buffers hold their bytes."""
        return self._filled

    @property
    def closed(self) -> bool:
        return self._closed

    def write(self, offset: int, data: Bytes) -> None:
        """Store the file's bytes from `offset` on. Does nothing once the target is closed.

        Bytes below `filled` are dropped, so a request and its hedge can share a target. Raises
        `ValueError` if `offset` is beyond `filled`, or if the data runs past `stop`.
        """
        if self._closed:
            return
        source = memoryview(data)
        end = offset + source.nbytes
        if not 0 <= offset <= self._filled or end > self._stops[-1]:
            raise ValueError("the bytes leave a hole in the target, or run past its end")
        if not source.nbytes:
            return
        source = source.cast("B")
        while (at := self._filled) < end and not self._closed:
            index = bisect_right(self._stops, at)
            start = self._starts[index]
            if at < start:
                reached = min(start, end)
            else:
                reached = min(self._stops[index], end, at + _COPY_STEP)
                piece = source[at - offset : reached - offset]
                try:
                    if at == self._filled:
                        self._views[index][at - start : reached - start] = piece
                    else:
                        continue
                except ValueError:  # Another thread closed the target, and released the view.
                    return
            if reached > self._filled:
                self._filled = reached

    def close(self) -> None:
        """Wait for a copy under way, and release the buffers. Nothing is written afterwards."""
        self._closed = True
        for view in self._views:
            view.release()


def copy_into(out: bytearray | memoryview, data: Bytes) -> None:
    """`out[:] = data` for contiguous buffers of one size. A large copy lets other threads run."""
    target, source = memoryview(out), memoryview(data)
    size = source.nbytes
    if target.nbytes != size:
        raise ValueError("the buffers differ in size")
    if size:
        target, source = target.cast("B"), source.cast("B")
        for at in range(0, size, _COPY_STEP):
            target[at : at + _COPY_STEP] = source[at : at + _COPY_STEP]


class _Holder(io.BytesIO):
    # `close` does nothing, since after a failed fill a traceback still has views, and closing would
    # raise. It is a built-in because the finaliser calls it, and an interrupt that landed in Python
    # code there would be lost.
    close = type(None)


def new_bytes(size: int, fill: Callable[[memoryview], int]) -> bytes:
    """Bytes written in place by `fill`, which returns how many of the `size` it wrote.

    The view may hold anything at first. One that outlives the call stays valid, but writing to it
    does not change the result.
    """
    # A BytesIO adopts a bytes object that nobody else holds, and hands it back uncopied.
    holder = _Holder(bytes(size))
    view = holder.getbuffer()
    filled = fill(view)
    if not 0 <= filled <= size:
        raise ValueError("fill returned a count outside the buffer")
    del view
    return holder.getvalue()[:filled]


def prefer_huge_pages(buffer: bytearray | memoryview) -> None:
    """Ask the kernel to back a large writable buffer with huge pages.

    Faulting in 4 KiB pages runs at about 2 GB/s, which costs more CPU than the download that fills
    them. Huge pages fill at 10 GB/s. Python has no call for this, so only the C extension does it.
    """
