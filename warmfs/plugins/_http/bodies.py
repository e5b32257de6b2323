"""Moves a reply's body to where it is wanted: into a sink, or into a `Response`."""

import errno
import warnings
from typing import cast

from warmfs._util.extension import transport_problem
from warmfs._util.urls import public_url
from warmfs.errors import TransientError
from warmfs.plugins._backend import ReadRequest, Sink
from warmfs.plugins._direct import DirectSink
from warmfs.plugins._http.exchange import Exchange, TransferError
from warmfs.plugins._http.reply import Layout, Response

# The explanation in an error's body comes first. The rest is not downloaded.
_MAX_ERROR_BODY = 64 * 1024
# The longest replies are pages of listings: 1,000 objects with 8 KiB of metadata each.
_MAX_BODY = 64 * 1024 * 1024
# Reading this much of a file this large is slow enough on the fallback to deserve a warning.
_LARGE_RANGE, _LARGE_FILE = 1024 * 1024, 32 * 1024 * 1024

_fallback_warnings = ["warmfs reads large files more slowly without its C extension: {}"]


def deliver_range(exchange: Exchange, request: ReadRequest, layout: Layout, sink: Sink) -> None:
    """Call `sink.begin`, and then give it the bytes of the body that `layout` selects."""
    stat, skip, size, missing, exact = layout
    if size >= _LARGE_RANGE and stat.size >= _LARGE_FILE and _fallback_warnings:
        _warn_of_fallback()
    sink.begin(stat)
    target = getattr(sink, "target", None)
    if target is not None and exact and request.start + size <= target.stop:
        exchange.fill(cast(DirectSink, sink), target, request.start)
        size = 0
    offset = request.start
    while size and (chunk := exchange.next_chunk()):
        wanted = chunk if exact else memoryview(chunk)[skip : skip + size]
        skip = max(0, skip - len(chunk))
        if not wanted:
            continue
        if target is None:
            sink.write(wanted)
        elif target.closed:
            return
        else:
            target.write(offset, wanted)
            cast(DirectSink, sink).received(len(wanted))
        offset, size = offset + len(wanted), size - len(wanted)
    if size or missing:
        raise TransientError(f"the store sent only part of a range of {request.path!r}")


def _warn_of_fallback() -> None:
    try:
        message = _fallback_warnings.pop()  # Only one thread gets it.
    except IndexError:
        return
    if problem := transport_problem():
        warnings.warn(message.format(problem), RuntimeWarning, stacklevel=1)


def read_reply(url: str, exchange: Exchange, head: Response) -> Response:
    """Return the reply with its body, or raise `TransientError` if its status is transient."""
    is_error = head.status >= 300
    limit, chunks, size = _MAX_ERROR_BODY if is_error else _MAX_BODY, [], 0
    try:
        while size <= limit and (chunk := exchange.next_chunk()):
            chunks.append(chunk)
            size += len(chunk)
    except TransferError:
        if not head.transient:
            raise
    if head.transient:
        # Not the body: servers quote the request in it, upload ids included.
        raise head.error(public_url(url))
    if size > limit and not is_error:
        raise OSError(
            errno.EMSGSIZE, f"the reply is longer than {limit >> 20} MiB", public_url(url)
        )
    return Response(head.status, head.headers, b"".join(chunks)[:limit])
