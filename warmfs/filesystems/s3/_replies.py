"""Tells S3's replies from those of a login page, a proxy or a broken store. Does no I/O.

botocore takes any 2xx for a success, and fills in nothing for the fields that it does not find.
"""

import re
from collections import Counter
from collections.abc import Mapping
from xml.etree.ElementTree import Element

from warmfs.errors import TransientError
from warmfs.filesystems.s3._errors import RefusalError, parse_xml
from warmfs.plugins._http import Response

ANSWER_EARLY = ("CompleteMultipartUpload", "CopyObject", "UploadPartCopy")
"""These send their 200 before they have done the work. Only the body tells of success."""

INFLATED = "it has the object decompressed, and the store will not send the stored bytes"

# The root element of each reply that has a body, and the children that show it to be that reply
# on a store which names the root otherwise.
_DOCUMENTS = {
    "CompleteMultipartUpload": ("CompleteMultipartUploadResult", {"ETag"}),
    "CopyObject": ("CopyObjectResult", {"ETag"}),
    "CreateMultipartUpload": ("InitiateMultipartUploadResult", {"UploadId"}),
    "DeleteObjects": ("DeleteResult", {"Deleted"}),
    "GetObjectTagging": ("Tagging", {"TagSet"}),
    "ListBuckets": ("ListAllMyBucketsResult", {"Buckets"}),
    "ListObjectVersions": ("ListVersionsResult", {"IsTruncated"}),
    "ListObjectsV2": ("ListBucketResult", {"IsTruncated", "KeyCount", "Contents"}),
    "UploadPartCopy": ("CopyPartResult", {"ETag"}),
}
_NEED_FIELD = {"CreateMultipartUpload": "UploadId", "UploadPartCopy": "ETag"}
# The fields that warmfs reads. botocore turns one that is repeated into a list.
_SINGLE_FIELD = re.compile(
    r"(\{.*\})?(Key|Size|ETag|LastModified|StorageClass|Prefix|Name|Value|Code|Message|UploadId"
    r"|VersionId|Is\w+|\w*ContinuationToken|Next\w+Marker|ChecksumCRC\w+)"
)
_NEED_ETAG = ("GetObject", "HeadObject", "PutObject", "UploadPart")
# A plain web server has no reason to send these.
_STORE_HEADERS = ("x-amz", "x-goog-", "x-guploader-")
_REDIRECTS = (301, 302, 307)
_HTML = re.compile(rb"<(!doctype\s+)?html\b", re.IGNORECASE)


class BadReplyError(Exception):
    """Says what is wrong with a reply. Asking again would get the same one."""


def check(operation: str, method: str, reply: Response) -> None:
    """Return if botocore can be trusted with `reply`.

    Raises `BadReplyError`, `RefusalError` for an error inside a 200, or `TransientError` for a
    body that was cut short.
    """
    if reply.ok:
        _check_success(operation, reply)
    elif reply.status in _REDIRECTS and operation in ("HeadBucket", "ListBuckets"):
        # botocore asks HeadBucket where a redirect leads, even if HeadBucket was redirected.
        if "x-amz-bucket-region" not in reply.headers:
            raise BadReplyError(f"it is a redirect (HTTP {reply.status}) that names no region")
    elif reply.status == 404 and method == "DELETE" and _HTML.search(reply.body[:1024]):
        raise BadReplyError("it is a 404 with an HTML page")  # It would count as "already gone".


def is_transcoded(status: int, headers: Mapping[str, str], accepts_gzip: bool) -> bool:
    """Whether the reply to a GET or a HEAD is of other bytes than the stored ones.

    Cloudflare R2 and GCS inflate an object that has `Content-Encoding: gzip` unless the request
    accepts gzip. If it does, a proxy may compress an object instead. Either makes the ETag weak.
    """
    if status not in (200, 206):
        return False
    if stored := headers.get("x-goog-stored-content-encoding"):
        return (stored == "gzip") != (headers.get("content-encoding") == "gzip")
    # Some stores give every object a weak ETag, but they state its length.
    is_weak = headers.get("etag", "").startswith("W/")
    return is_weak and (accepts_gzip or (status == 200 and "content-length" not in headers))


def size_of(headers: Mapping[str, str]) -> int | None:
    """The size that the reply to a HEAD gives. GCS has its own header for a gzip-encoded object."""
    stated = headers.get("content-length") or headers.get("x-goog-stored-content-length", "")
    return int(stated) if stated.isdecimal() and len(stated) < 20 else None


def _check_success(operation: str, reply: Response) -> None:
    if operation in _DOCUMENTS:
        _check_document(operation, reply)
        return
    if reply.body.strip() and operation != "GetObject":
        root = _root(reply)
        # Some stores add a document such as <CreateBucketResponse>.
        if root is None or not _name(root).startswith(operation):
            raise BadReplyError(f"it is {_describe(reply, root)}")
    if operation in _NEED_ETAG:
        if not reply.headers.get("etag"):
            raise BadReplyError("it has no ETag")
        if operation == "HeadObject" and not reply.headers.get("content-length", "").isdecimal():
            raise BadReplyError("it does not give the object's size")
    elif not _is_from_a_store(operation, reply):
        raise BadReplyError(f"it is an empty HTTP {reply.status} with none of S3's headers")


def _is_from_a_store(operation: str, reply: Response) -> bool:
    """For an operation that is answered by its status alone."""
    headers = reply.headers
    if reply.status == 204 or reply.body.strip():
        return True
    if any(name.startswith(_STORE_HEADERS) for name in headers):
        return True
    if operation == "HeadBucket":  # It changes nothing, so only a web page is turned away.
        return not headers.get("content-type", "").startswith("text/html")
    return operation == "CreateBucket" and "location" in headers


def _check_document(operation: str, reply: Response) -> None:
    expected, telling = _DOCUMENTS[operation]
    root = _root(reply)
    if root is None:
        if _may_be_cut_short(operation, expected, reply):
            raise TransientError(f"the reply to {operation} was cut short")
        raise BadReplyError(f"it is {_describe(reply, None)}")
    children = {_name(child): child for child in root}
    if _name(root) != expected and not children.keys() & telling:
        raise BadReplyError(f"it is {_describe(reply, root)}")
    field = _NEED_FIELD.get(operation)
    if field and not (field in children and children[field].text):
        raise BadReplyError(f"it has no {field}")
    for tags in {tuple(child.tag for child in parent) for parent in root.iter() if len(parent) > 1}:
        for tag, count in Counter(tags).items():
            if count > 1 and (repeated := _SINGLE_FIELD.fullmatch(tag)):
                raise BadReplyError(f"it repeats the field {repeated[2]}")


def _may_be_cut_short(operation: str, expected: str, reply: Response) -> bool:
    """The transport notices a cut itself, unless the end of the connection ends the body."""
    framed = reply.headers.keys() & {"content-length", "transfer-encoding"}
    if framed and operation not in ANSWER_EARLY:
        return False
    body = re.sub(rb"^\s*<\?xml[^>]*>?", b"", reply.body).lstrip()
    starts = (f"<{expected}".encode(), b"<Error")
    return any(start.startswith(body[: len(start)]) for start in starts)


def _root(reply: Response) -> Element | None:
    root = parse_xml(reply.body)
    if root is not None and _name(root) == "Error" and (code := root.findtext("{*}Code")):
        # Unless its code says otherwise, S3 wants such an error treated as a 500.
        raise RefusalError(500, code, root.findtext("{*}Message", ""))
    return root


def _name(element: Element) -> str:
    return element.tag.rpartition("}")[2]


def _describe(reply: Response, root: Element | None) -> str:
    """Never the body itself, which may quote the request."""
    if _HTML.search(reply.body[:1024]):
        return "an HTML page"
    if root is not None:
        return f"an XML document named {_name(root)[:40]!r}"
    return "not well-formed XML" if reply.body.strip() else "empty"
