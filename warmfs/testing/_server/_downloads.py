"""An object's data and headers, for the JSON API, the XML API and S3 alike."""

import gzip
import re
import zlib
from email.utils import formatdate

from warmfs.testing._server._call import Call
from warmfs.testing._server._faults import with_flipped_bit
from warmfs.testing._server._messages import Refusal, Reply, Request
from warmfs.testing._server._resources import headers_from_fields
from warmfs.testing._server._store import PRECONDITION_FAILED, Object

_RANGE = re.compile(r"bytes=(\d{0,19})-(\d{0,19})")


def download(call: Call) -> Reply:
    """Answers HEAD too; the wire leaves the body out."""
    request, fault = call.request, call.fault
    item = call.find("get")
    size = item.content.size
    headers = object_headers(item, request)
    _check_etag(request, headers["ETag"])
    if _is_transcoded(item, request):
        return _inflated(item, headers)

    span = None if fault.ignore_range else requested_span(request.range, size)
    start, stop = span or (0, size)
    if span and fault.wrong_range:
        start, stop = (start - 1, stop - 1) if start else (min(1, size - 1), min(stop + 1, size))
    if span:
        headers["Content-Range"] = f"bytes {start}-{stop - 1}/{size}"
        if request.api == "json":  # The service does send it with a range of the XML API.
            headers.pop("x-goog-hash", None)
    if request.headers.get("x-amz-checksum-mode") == "ENABLED" and stop - start == size:
        headers["x-amz-checksum-crc32c"] = item.content.crc32c
        headers["x-amz-checksum-type"] = "FULL_OBJECT"
    request.span = start, stop
    views = item.content.views(start, stop)
    return Reply(
        206 if span else 200, headers, with_flipped_bit(views) if fault.flip_bit else views
    )


def requested_span(header: str | None, size: int) -> tuple[int, int] | None:
    """The half-open range to send, or None where HTTP says to ignore the header."""
    match = _RANGE.fullmatch(header or "")
    first, last = match.groups() if match else ("", "")
    if not (first or last) or (first and last and int(last) < int(first)):
        return None
    start = int(first) if first else max(size - int(last), 0)
    if start >= size:
        raise Refusal(416, "Request range not satisfiable")
    return start, min(int(last) + 1, size) if first and last else size


def object_headers(item: Object, request: Request) -> dict[str, str]:
    headers = {
        "Content-Type": "application/octet-stream",
        "Accept-Ranges": "bytes",
        "Last-Modified": formatdate(item.generation // 1_000_000, usegmt=True),
        "ETag": item.etag if request.api == "json" else item.xml_etag,
    }
    if request.api != "s3":
        headers.update(version_headers(item))
    if item.fields:
        headers.update(headers_from_fields(item.fields, custom=request.api == "xml"))
    return headers


def version_headers(item: Object) -> dict[str, str]:
    headers = {
        "x-goog-generation": str(item.generation),
        "x-goog-metageneration": str(item.metageneration),
        "x-goog-hash": item.content.hash_header(),
        "x-goog-storage-class": "STANDARD",
        "x-goog-stored-content-length": str(item.content.size),
        "x-goog-stored-content-encoding": "gzip" if _is_gzip(item) else "identity",
    }
    if item.components:
        headers["x-goog-component-count"] = str(item.components)
    return headers


def _check_etag(request: Request, etag: str) -> None:
    accepted = ("*", etag.strip('"'))
    if request.headers.get("if-match", "*").strip('"') not in accepted:
        raise Refusal(412, PRECONDITION_FAILED)
    if request.headers.get("if-none-match", "").strip('"') in accepted:
        raise Refusal(304, "Not Modified")


def _is_gzip(item: Object) -> bool:
    return item.fields.get("contentEncoding") == "gzip"


def _is_transcoded(item: Object, request: Request) -> bool:
    return (
        _is_gzip(item)
        and request.api != "s3"
        and "gzip" not in request.headers.get("accept-encoding", "")
        and "no-transform" not in item.fields.get("cacheControl", "")
    )


def _inflated(item: Object, headers: dict[str, str]) -> Reply:
    """The whole object whatever the range, with no length, under the stored bytes' hashes."""
    try:
        data = gzip.decompress(bytes(item.content))
    except (OSError, EOFError, zlib.error):
        raise Refusal(400, "The object's content encoding is gzip, but its data is not.") from None
    del headers["Content-Encoding"], headers["Accept-Ranges"]
    headers["ETag"] = f"W/{headers['ETag']}"
    headers["Warning"] = "214 UploadServer gunzipped"
    headers["X-GUploader-Response-Body-Transformations"] = "gunzipped"
    return Reply(200, headers, [data], chunked=True)
