"""What a reply means: its headers, its errors, and which of its bytes belong to a range."""

import errno
import re
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from functools import lru_cache
from typing import NamedTuple

from warmfs._util.checksums import Bytes
from warmfs._util.memory import Loan
from warmfs.errors import TransientError, changed, not_found
from warmfs.plugins import FileStat, ReadRequest, Sink

_CONTENT_RANGE = re.compile(r"bytes (?:(\d+)-(\d+)|\*)/(\d+|\*)")


class Response(NamedTuple):
    """Header names are in lower case, and repeated headers are joined with commas."""

    status: int
    headers: Mapping[str, str]
    body: bytes = b""

    @property
    def ok(self) -> bool:
        return 200 <= self.status < 300

    @property
    def transient(self) -> bool:
        """501 and 505 say that the server never will."""
        return self.status in (408, 429) or (self.status >= 500 and self.status not in (501, 505))

    def error(self, path: str, detail: str = "") -> OSError:
        """The usual error for this status. `detail` is the store's explanation."""
        if self.status == 404:
            return not_found(path)
        if self.status == 412:
            return changed(path)
        detail = "".join(c if c.isprintable() else " " for c in detail[:600]).strip()
        message = f"HTTP {self.status}: {detail}" if detail else f"HTTP {self.status}"
        if self.transient:
            throttled = self.status in (429, 503)
            return TransientError(f"{message}: {path!r}", throttled, status=self.status)
        code = {400: errno.EINVAL, 401: errno.EACCES, 403: errno.EACCES}.get(self.status, errno.EIO)
        return OSError(code, message, path)


def parse_head(lines: list[bytes]) -> Response:
    """The last reply among the lines, which libcurl has already checked."""
    status = 0
    headers: dict[str, str] = {}
    for line in b"".join(lines).decode("latin-1").split("\n"):
        if line.startswith("HTTP/"):
            status, headers = int(line.split(None, 2)[1]), {}
            continue
        name, colon, value = line.partition(":")
        if colon:
            name, value = name.lower(), value.strip()
            headers[name] = f"{headers[name]},{value}" if name in headers else value
    return Response(status, headers)


@lru_cache(maxsize=256)
def parse_date(text: str) -> datetime | None:
    """Cached, since it is slow, and the files of a data set were written within seconds."""
    try:
        return parsedate_to_datetime(text).replace(tzinfo=UTC)
    except ValueError:
        return None


class RangeCompleteError(Exception):
    """Ends a transfer that goes on beyond the range."""


class RangeReader:
    """Checks a reply to a ranged GET, and passes the bytes that were asked for to the sink."""

    def __init__(
        self,
        request: ReadRequest,
        sink: Sink,
        describe: Callable[[Response, int], FileStat],
        stat: Callable[[], FileStat],
    ) -> None:
        self._request = request
        self._sink = sink
        self._describe = describe
        self._stat = stat
        self._skip = 0
        self._left = 0
        self._missing = 0
        self._lend: Callable[[], Loan | None] | None = None
        self.begun = False

    def begin(self, head: Response) -> Callable[[Bytes], object]:
        """Check a 200, 206 or 416, call `sink.begin`, and return what takes the body."""
        request = self._request
        length = head.headers.get("content-length", "")
        # With chunked framing, libcurl does not hold the body to a stated length.
        framed = length.isdecimal() and "transfer-encoding" not in head.headers
        match = _CONTENT_RANGE.fullmatch(head.headers.get("content-range", ""))
        whole = head.status == 200 and "content-range" not in head.headers
        if whole:
            stat = self._identify(head, int(length) if framed else None)
        elif head.status == 416 and request.start == 0:
            stat = self._identify(head, 0)
        else:
            stat = self._identify(head, int(match[3]) if match and match[3] != "*" else None)
        if request.version is not None and stat.version != request.version:
            raise changed(request.path)

        wanted = max(0, min(request.stop, stat.size) - request.start)
        first, stop = 0, stat.size
        if wanted and not whole:
            if head.status == 416 or not match or not match[1]:
                raise self._wrong(head)
            first, stop = int(match[1]), min(int(match[2]) + 1, stat.size)
            if (
                first != request.start
                or stop <= first
                or match[3] not in ("*", str(stat.size))
                or (framed and int(length) != stop - first)
            ):
                raise self._wrong(head)

        self.begun = True
        self._sink.begin(stat)
        if wanted and framed and first == request.start and stop - first <= wanted:
            self._missing = wanted - (stop - first)
            self._lend = getattr(self._sink, "lend", None)
            return self._sink.write
        if wanted:
            self._skip, self._left = request.start - first, min(wanted, stop - request.start)
            self._missing = wanted - self._left
        return self._trim

    def lend(self) -> Loan | None:
        """The sink's memory for the next bytes, if it offers that and the body is all wanted."""
        return self._lend() if self._lend else None

    def finish(self) -> None:
        """Call this after a transfer that libcurl found complete."""
        if self._left or self._missing:
            raise TransientError(f"the store sent only part of a range of {self._request.path!r}")

    def _identify(self, head: Response, size: int | None) -> FileStat:
        if size is not None:
            stat = self._describe(head, size)
            if stat.version or head.status != 416:
                return stat
        stat = self._stat()
        if head.status != 416 and self._describe(head, stat.size).version != stat.version:
            raise TransientError(f"{self._request.path!r} was replaced during a request")
        return stat

    def _trim(self, chunk: Bytes) -> None:
        if not self._left:
            raise RangeCompleteError
        wanted = memoryview(chunk)[self._skip : self._skip + self._left]
        self._skip = max(0, self._skip - len(chunk))
        self._left -= len(wanted)
        if wanted:
            self._sink.write(wanted)
            if not self._left and wanted.nbytes < len(chunk):
                raise RangeCompleteError

    def _wrong(self, head: Response) -> TransientError:
        request = self._request
        return TransientError(
            f"asked for bytes {request.start}-{request.stop - 1} of {request.path!r}, but got "
            f"HTTP {head.status} with Content-Range {head.headers.get('content-range')!r} and "
            f"Content-Length {head.headers.get('content-length')!r}"
        )
