"""Reads that bypass the cache: parallel requests straight into the reader's buffers."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence

from warmfs._util.reentry import outside_entry_point
from warmfs.cache._guard import DO_NOTHING
from warmfs.cache._policies.ranges import are_neighbours, request_size, request_stop
from warmfs.cache._request import Request
from warmfs.cache._source import Cancelled, Priority, Range
from warmfs.cache._stream import Stream

CachedReader = Callable[[Range], object]

# More requests are queued than can run, so that no connection idles behind a slow one.
_QUEUED_PER_CONNECTION = 2


def read_directly(
    parts: Sequence[tuple[Range, CachedReader | None]],
    block_size: int,
    window: float = math.inf,
    owner: Stream | None = None,
) -> None:
    """Fill ranges that are sorted within each source. Afterwards nothing writes to their buffers.

    A range that comes with a `CachedReader` is read by that function when its turn comes, so that
    observers see all bytes in order. Requests run at most `window` bytes ahead. If another thread
    closes `owner`, this raises `Cancelled`.
    """
    total = sum(part.stop - part.start for part, reader in parts if reader is None)
    steps, stream = _steps(parts, total, block_size), Stream()
    pending: deque[tuple[list[Range], Request | CachedReader]] = deque()
    ahead = queued = 0
    try:
        if owner:
            owner.on_close.add(stream.close)
            if owner.closed:
                raise Cancelled
        while True:
            for group, reader in steps:
                source = group[0].source
                if reader:
                    pending.append((group, reader))
                    continue
                priority = Priority.UPCOMING if queued else Priority.WAITING
                pending.append((group, request := _request(group, priority, stream)))
                request.schedule(priority)
                ahead, queued = ahead + group[-1].stop - group[0].start, queued + 1
                if queued >= source.concurrency * _QUEUED_PER_CONNECTION or ahead >= window:
                    break
            if not pending:
                return
            # Steps are finished until the requests ahead have fallen below the limits again.
            while pending:
                group, how = pending[0]
                if not isinstance(how, Request):
                    how(group[0])
                    pending.popleft()
                    continue
                _finish(group, how, stream)
                pending.popleft()
                ahead, queued = ahead - (group[-1].stop - group[0].start), queued - 1
                if queued < how.source.concurrency * _QUEUED_PER_CONNECTION and ahead < window:
                    break
    finally:
        stream.closed = True
        if owner:
            owner.on_close.discard(stream.close)
        for _, how in pending:
            if isinstance(how, Request):
                how.cancel()


def _steps(
    parts: Sequence[tuple[Range, CachedReader | None]], total: int, block_size: int
) -> Iterator[tuple[list[Range], CachedReader | None]]:
    """Each step is the ranges of one request, or one range and its reader."""
    group: list[Range] = []
    end = 0  # The offset that the group's request may not go beyond.
    for part, reader in parts:
        start = part.start
        while start < part.stop:
            if group and not (
                reader is None
                and group[0].source is part.source
                and group[-1].stop <= start < end
                and are_neighbours(group[-1].stop, start, 1)
            ):
                yield group, None
                group = []
            if reader:
                yield [part], reader
                break
            if not group:
                size = request_size(total, block_size, part.source.largest_request)
                end = request_stop(start, start + max(total, size), size)
            group.append(part.cut(start, min(end, part.stop)))
            start = group[-1].stop
    if group:
        yield group, None


def _request(group: list[Range], priority: Priority, stream: Stream) -> Request:
    buffers = [(part.start, part.out) for part in group if part.out is not None]
    return Request(group[0].source, buffers, priority, stream)


def _finish(group: list[Range], request: Request, stream: Stream) -> None:
    """Wait for the request, and show its ranges to their observers."""
    request.wait(request.target.stop, math.inf)
    request.end()
    if stream.closed:
        raise Cancelled
    if request.error and not isinstance(request.error, Cancelled):
        raise request.error
    for part in group:
        reached = max(min(request.target.filled, part.stop), part.start)
        if part.observer and part.out is not None and reached > part.start:
            outside_entry_point(part.observer.feed, part.start, part.out[: reached - part.start])
        # The source has left the rest to be copied from the shared tier.
        while reached < part.stop:
            rest = part.cut(reached, part.stop)
            reached = part.source.read_stored(rest, DO_NOTHING)
            if reached == rest.start:
                retry = _request([rest], Priority.WAITING, stream)
                try:
                    retry.schedule(Priority.WAITING)
                    _finish([rest], retry, stream)
                finally:
                    retry.cancel()
                break
