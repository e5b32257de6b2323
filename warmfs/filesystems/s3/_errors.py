"""What S3's error responses mean."""

import errno
from collections.abc import Mapping
from typing import Any
from xml.etree import ElementTree

from warmfs.errors import TransientError, UnsupportedError, os_error
from warmfs.plugins._http import Response

BAD_CHECKSUM = {"BadDigest", "XAmzContentChecksumMismatch"}
EXPIRED = {"ExpiredToken", "TokenRefreshRequired"}

# These include the codes of the services that give out credentials.
_THROTTLED = {
    "BandwidthLimitExceeded",
    "RequestLimitExceeded",
    "RequestThrottled",
    "SlowDown",
    "Throttling",
    "ThrottlingException",
    "TooManyRequestsException",
}
_TRANSIENT = {
    *BAD_CHECKSUM,  # Damaged on the way: the next copy may arrive whole.
    "IDPCommunicationError",
    "IncompleteBody",
    "InternalError",
    "OperationAborted",
    "PriorRequestNotComplete",
    "RequestTimeout",
    "RequestTimeoutException",
    "ServiceUnavailable",
    "XAmzContentSHA256Mismatch",
    *_THROTTLED,
}
# The code outranks the status: an expired token is a 400, and a copy or a completion can fail
# inside a 200.
_STATUS = {
    "AccessDenied": 403,
    "EntityTooSmall": 400,
    "ExpiredToken": 403,
    "InvalidPart": 400,
    "InvalidPartOrder": 400,
    "InvalidToken": 403,
    "NoSuchBucket": 404,
    "NoSuchKey": 404,
    "NoSuchVersion": 404,
    "PreconditionFailed": 412,
    "TokenRefreshRequired": 403,
}
_ERRNO = {
    "BucketAlreadyExists": errno.EEXIST,
    "BucketAlreadyOwnedByYou": errno.EEXIST,
    "BucketNotEmpty": errno.ENOTEMPTY,
    "KeyTooLongError": errno.ENAMETOOLONG,
}
CONFLICT = "ConditionalRequestConflict"
NO_BUCKET = "NoSuchBucket"
NO_UPLOAD = "NoSuchUpload"


def parse_xml(body: bytes) -> ElementTree.Element | None:
    """The root element, or None if `body` is not well-formed XML."""
    try:
        return ElementTree.fromstring(body)
    except (ElementTree.ParseError, LookupError, ValueError):  # The last two: a bad encoding.
        return None


class RefusalError(Exception):
    """An error response from S3, which becomes the `__cause__` of an `OSError`.

    It never holds the whole reply, since that quotes the request.
    """

    def __init__(self, status: int = 0, code: str = "", message: str = "") -> None:
        super().__init__(status, code, message)
        self.status, self.code, self.message = _STATUS.get(code, status), code, message

    @classmethod
    def of_reply(cls, reply: Response) -> "RefusalError":
        if (root := parse_xml(reply.body)) is None:
            return cls(reply.status)
        return cls(reply.status, root.findtext("{*}Code", ""), root.findtext("{*}Message", ""))

    @classmethod
    def of_parsed(cls, reply: Mapping[str, Any]) -> "RefusalError":
        """From the `response` of botocore's `ClientError`."""
        given = reply.get("Error") or {}
        status = reply.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        return cls(status, str(given.get("Code") or ""), str(given.get("Message") or ""))

    @classmethod
    def behind(cls, error: BaseException) -> "RefusalError":
        """The error response that caused `error`, or a blank one."""
        return error.__cause__ if isinstance(error.__cause__, cls) else cls()

    def error(self, path: str) -> OSError:
        error = self._translate(path)
        error.__cause__ = self
        return error

    def _translate(self, path: str) -> OSError:
        detail = ": ".join(filter(None, [self.code, self.message]))
        if self.code in _TRANSIENT or self.code == CONFLICT:
            return TransientError(f"{self.code}: {path!r}", throttled=self.code in _THROTTLED)
        if self.code in _ERRNO:
            return os_error(_ERRNO[self.code], path)
        if self.code == NO_UPLOAD:
            return OSError(errno.EIO, "The store has dropped the unfinished upload", path)
        if self.status in (301, 302, 303, 307, 308):
            detail = f"a redirect that leads to no region of the store. {detail}"
        error = Response(self.status, {}).error(path, detail)
        return UnsupportedError(f"{error.strerror}: {path!r}") if self.status == 501 else error
