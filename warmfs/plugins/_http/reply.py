"""What a reply means: its headers, its errors, and which of its bytes belong to a range."""

import errno
import re
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from functools import lru_cache
from typing import NamedTuple

from warmfs.errors import TransientError, changed, not_found
from warmfs.plugins._backend import FileStat, ReadRequest

_CONTENT_RANGE = re.compile(r"bytes (?:(\d{1,19})-(\d{1,19})|\*)/(\d{1,19}|\*)")


class Response(NamedTuple):
    """An HTTP reply."""

    status: int
    """The status code."""
    headers: Mapping[str, str]
    """The headers. Names are in lower case, and repeated headers are joined with commas."""
    body: bytes = b""
    """The body, if it has been read."""

    @property
    def ok(self) -> bool:
        """Whether the status is 2xx."""
        return 200 <= self.status < 300

    @property
    def transient(self) -> bool:
        """Whether a retry may succeed: 408, 429, or any 5xx other than 501 and 505."""
        return self.status in (408, 429) or (self.status >= 500 and self.status not in (501, 505))

    @property
    def retry_after(self) -> int:
        """Seconds to wait, by `Retry-After` or by a `RateLimit` that is used up. Otherwise 0."""
        found = re.fullmatch(r"([0-9]{1,9})", self.headers.get("retry-after", "")) or re.search(
            r"; *r=0 *; *t=([0-9]{1,9})", self.headers.get("ratelimit", "")
        )
        return int(found[1]) if found else 0

    def date(self, name: str) -> datetime | None:
        """The time in a header, or None if that is missing or malformed."""
        return parse_date(self.headers.get(name, ""))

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


def parse_head(head: bytes) -> Response:
    """The last reply among header lines that libcurl has already checked."""
    text = head.decode("latin-1")
    first, *lines = text[text.rfind("\nHTTP/") + 1 :].split("\n")
    headers: dict[str, str] = {}
    for line in lines:
        name, colon, value = line.partition(":")
        if colon:
            name, value = name.lower(), value.strip()
            headers[name] = f"{headers[name]},{value}" if name in headers else value
    code = first.partition(" ")[2].lstrip()[:3]
    return Response(int(code) if code.isdecimal() else 0, headers)


@lru_cache(maxsize=256)
def parse_date(text: str) -> datetime | None:
    """The time in an HTTP date, or None if it is malformed.

    Parsing is slow and the files of a data set often share a date, so results are cached.
    """
    try:
        return parsedate_to_datetime(text).replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        return None


class Layout(NamedTuple):
    """Which bytes of a reply's body were asked for."""

    stat: FileStat
    skip: int
    """How many bytes of the body come before the range."""
    size: int
    """How many bytes of the range the body should hold."""
    missing: int
    """How many bytes of the range exist in the file, but are not in the reply."""
    exact: bool
    """The body is those `size` bytes and no others, and libcurl holds it to that length."""


def check_range(
    request: ReadRequest,
    head: Response,
    describe: Callable[[Response, int], FileStat],
    look_up: Callable[[], FileStat],
) -> Layout:
    """Check a 200, 206 or 416 against the request. `Transport.read` describes the functions."""
    status, headers = head.status, head.headers
    stated = headers.get("content-length", "")
    # With chunked framing, libcurl does not hold the body to a stated length.
    framed = stated.isdecimal() and len(stated) < 20 and "transfer-encoding" not in headers
    length = int(stated) if framed else None
    whole = status == 200 and "content-range" not in headers
    match = None if whole else _CONTENT_RANGE.fullmatch(headers.get("content-range", ""))
    if whole:
        size = length
    elif status == 416 and request.start == 0:
        size = 0
    else:
        size = int(match[3]) if match and match[3] != "*" else None

    stat = None if size is None else describe(head, size)
    if stat is None or (status == 416 and not stat.version):
        stat = look_up()
        if status != 416 and describe(head, stat.size).version != stat.version:
            raise TransientError(f"{request.path!r} was replaced during a request")
    if request.version is not None and stat.version != request.version:
        raise changed(request.path)

    wanted = min(request.stop, stat.size) - request.start
    if wanted <= 0:
        return Layout(stat, 0, 0, 0, False)
    first, stop = 0, stat.size
    if not whole:
        if status == 416 or not match or not match[1]:
            raise _wrong_range(request, head)
        first, stop = int(match[1]), min(int(match[2]) + 1, stat.size)
        if (
            first != request.start
            or stop <= first
            or size not in (None, stat.size)
            or length not in (None, stop - first)
        ):
            raise _wrong_range(request, head)
    offered = min(wanted, stop - request.start)
    exact = first == request.start and length == offered
    return Layout(stat, request.start - first, offered, wanted - offered, exact)


def _wrong_range(request: ReadRequest, head: Response) -> TransientError:
    return TransientError(
        f"asked for bytes {request.start}-{request.stop - 1} of {request.path!r}, but got "
        f"HTTP {head.status} with Content-Range {head.headers.get('content-range')!r} and "
        f"Content-Length {head.headers.get('content-length')!r}"
    )
