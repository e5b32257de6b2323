"""Requests, replies and error responses, apart from any socket."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal
from urllib.parse import parse_qsl, unquote
from xml.sax.saxutils import escape

Json = dict[str, Any]

Kind = Literal[
    "download",
    "stat",
    "list",
    "delete",
    "patch",
    "compose",
    "rewrite",
    "copy",
    "move",
    "batch",
    "upload",  # a whole object in one request
    "upload_start",  # the four calls of a resumable upload
    "upload_chunk",
    "upload_status",
    "upload_cancel",
    "multipart_start",  # the four calls of an XML API multipart upload
    "multipart_part",
    "multipart_complete",
    "multipart_abort",
    "bucket_list",
    "bucket_get",
    "bucket_insert",
    "bucket_delete",
    "storage_layout",
    "folder_get",  # the calls on the folders of a hierarchical bucket
    "folder_list",
    "folder_insert",
    "folder_delete",
    "folder_rename",
    "operation_get",
    "token",
    "unknown",
]


@dataclass(slots=True, eq=False)
class Request:
    """An entry of the request log. It is added on arrival, and filled in ahead of the reply."""

    method: str
    path: str
    query: dict[str, str]
    headers: dict[str, str] = field(repr=False)
    """By lower-case name."""
    connection: int
    """Equal for requests that came over the same connection."""
    api: Literal["json", "xml", "s3"] = "json"
    kind: Kind = "unknown"
    bucket: str = ""
    name: str = ""
    """The object or folder; for a copy, compose, move or rename, the destination."""
    status: int = 0
    """0 while the request hangs, and for ever if it was reset unserved."""
    span: tuple[int, int] | None = None
    """The half-open range of the object that a download was answered with."""
    bytes_sent: int = 0
    """How much of the reply's body went out."""
    bytes_received: int = 0

    @classmethod
    def parse(cls, head: str, connection: int) -> "Request":
        """From a request line and headers. Raises ValueError if they are malformed."""
        first, *lines = head.split("\n")
        method, target, _version = first.split(" ")
        headers: dict[str, str] = {}
        for line in lines:
            name, value = line.split(":", 1)
            name, value = name.lower(), value.strip()
            headers[name] = f"{headers[name]},{value}" if name in headers else value
        if target.startswith(("http://", "https://")):
            target = "/" + target.split("/", 3)[-1]
        path, _, query = target.partition("?")
        pairs = parse_qsl(query, keep_blank_values=True, errors="strict") if query else ()
        unquote(path, errors="strict")
        return cls(method, path, dict(pairs), headers, connection)

    @property
    def range(self) -> str | None:
        """The Range header, such as "bytes=0-99"."""
        return self.headers.get("range")

    @property
    def token(self) -> str | None:
        """The bearer token."""
        scheme, _, token = self.headers.get("authorization", "").partition(" ")
        return token if scheme.lower() == "bearer" and token else None


@dataclass(slots=True)
class Reply:
    status: int
    headers: dict[str, str] = field(default_factory=dict)
    body: Sequence[bytes | memoryview] = ()
    chunked: bool = False

    def head(self) -> bytes:
        """The status line and headers."""
        if self.chunked:
            self.headers["Transfer-Encoding"] = "chunked"
        elif self.status not in (204, 304):
            self.headers.setdefault("Content-Length", str(sum(map(len, self.body))))
        lines = "".join([f"{name}: {value}\r\n" for name, value in self.headers.items()])
        phrase = _STATUSES.get(self.status, _OTHER)[0]
        return f"HTTP/1.1 {self.status} {phrase}\r\n{lines}\r\n".encode()


def json_reply(document: Json, status: int = 200) -> Reply:
    headers = {"Content-Type": "application/json; charset=UTF-8"}
    return Reply(status, headers, [json.dumps(document).encode()])


def xml_reply(root: str, inner: str, status: int = 200) -> Reply:
    namespace = "" if root == "Error" else ' xmlns="http://s3.amazonaws.com/doc/2006-03-01/"'
    text = f'<?xml version="1.0" encoding="UTF-8"?><{root}{namespace}>{inner}</{root}>'
    return Reply(status, {"Content-Type": "application/xml; charset=UTF-8"}, [text.encode()])


def xml_elements(**values: object) -> str:
    return "".join(f"<{tag}>{escape(str(value))}</{tag}>" for tag, value in values.items())


def json_object(body: bytes | memoryview) -> Json:
    """Parse a request's body; an empty one is an empty object."""
    try:
        document = json.loads(bytes(body) or b"{}")
    except ValueError:
        raise Refusal(400, "Parse Error") from None
    if not isinstance(document, dict | None):
        raise Refusal(400, "The body must be a JSON object.")
    return document or {}


def integer(value: object, what: str) -> int:
    text = str(value)
    if not (text.isascii() and text.isdigit() and len(text) < 20):
        raise Refusal(400, f"Invalid value for {what}: {text!r} is not an unsigned integer.")
    return int(text)


class Refusal(Exception):
    """An error status. `code` is the XML API's name for it, where the status does not imply one."""

    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code

    def reply(self, request: Request) -> Reply:
        _, reason, code = _STATUSES.get(self.status, _OTHER)
        message = str(self)
        if self.status == 304:
            return Reply(304)
        if request.api != "json":
            inner = xml_elements(Code=self.code or code, Message=message, Details=message)
            reply = xml_reply("Error", inner, self.status)
        elif request.kind == "download":
            # The service's media front end answers in text, not JSON.
            headers = {"Content-Type": "text/html; charset=UTF-8"}
            reply = Reply(self.status, headers, [escape(message).encode()])
        else:
            detail = {"message": message, "domain": "global", "reason": reason}
            error = {"code": self.status, "message": message, "errors": [detail]}
            reply = json_reply({"error": error}, self.status)
        if self.status == 401:
            reply.headers["WWW-Authenticate"] = 'Bearer realm="https://accounts.google.com/"'
        return reply


# The reason phrase, the JSON API's reason and the XML API's code.
_STATUSES = {
    200: ("OK", "", ""),
    204: ("No Content", "", ""),
    206: ("Partial Content", "", ""),
    304: ("Not Modified", "", ""),
    308: ("Resume Incomplete", "", ""),
    400: ("Bad Request", "invalid", "InvalidArgument"),
    401: ("Unauthorized", "authError", "AuthenticationRequired"),
    403: ("Forbidden", "forbidden", "AccessDenied"),
    404: ("Not Found", "notFound", "NoSuchKey"),
    405: ("Method Not Allowed", "methodNotAllowed", "MethodNotAllowed"),
    408: ("Request Timeout", "requestTimeout", "RequestTimeout"),
    409: ("Conflict", "conflict", "Conflict"),
    410: ("Gone", "deleted", "Gone"),
    411: ("Length Required", "lengthRequired", "MissingContentLength"),
    412: ("Precondition Failed", "conditionNotMet", "PreconditionFailed"),
    416: ("Requested Range Not Satisfiable", "requestedRangeNotSatisfiable", "InvalidRange"),
    429: ("Too Many Requests", "rateLimitExceeded", "SlowDown"),
    499: ("Client Closed Request", "clientClosedRequest", "Cancelled"),
    500: ("Internal Server Error", "backendError", "InternalError"),
    501: ("Not Implemented", "notImplemented", "NotImplemented"),
    502: ("Bad Gateway", "badGateway", "BadGateway"),
    503: ("Service Unavailable", "backendError", "ServiceUnavailable"),
    504: ("Gateway Timeout", "gatewayTimeout", "GatewayTimeout"),
}
_OTHER = ("Error", "error", "Error")
