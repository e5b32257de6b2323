"""Names a request: its API, kind, bucket and object, and the handler that serves it."""

from collections.abc import Callable
from contextlib import suppress
from urllib.parse import unquote

from warmfs.testing._server import _folders, _json_api, _uploads, _xml_api
from warmfs.testing._server._call import Call
from warmfs.testing._server._downloads import download
from warmfs.testing._server._messages import Kind, Refusal, Reply

Handler = Callable[[Call], Reply]
_Route = tuple[Kind, Handler]


def route(call: Call) -> Handler:
    """Set the request's kind, bucket and name, for faults to match on, and return its handler."""
    request = call.request
    match [unquote(segment) for segment in request.path.split("/")[1:]]:
        case ["download", "storage", "v1", "b", bucket, "o", name]:
            request.bucket, request.name = bucket, name
            media = request.method in ("GET", "HEAD") and request.query.get("alt") == "media"
            found: _Route = ("download", download) if media else _UNKNOWN
        case ["storage", "v1", "b", *rest]:
            found = _json_route(call, rest)
        case ["upload", "storage", "v1", "b", bucket, "o"]:
            request.bucket = bucket
            found = _upload_route(call)
        case ["batch", "storage", "v1"] if request.method == "POST":
            found = "batch", _not_found  # The service unpacks batches itself, but not nested ones.
        case ["token"] if request.method == "POST":
            found = "token", _json_api.issue_token
        case ["storage", "v1", *_] | ["download" | "upload", "storage", "v1", *_] | []:
            found = _UNKNOWN
        case [bucket, *rest]:
            request.bucket, request.name = bucket, "/".join(rest)
            signed = request.headers.get("authorization", "").startswith("AWS4")
            request.api = "s3" if signed else "xml"
            found = _xml_route(call)
    request.kind, handler = found
    return handler


def _not_found(call: Call) -> Reply:
    raise Refusal(404, "Not Found")


def _not_simulated(call: Call) -> Reply:
    raise Refusal(400, "This server does not simulate that call.", "NotImplemented")


_UNKNOWN: _Route = "unknown", _not_found
_OBJECT_ROUTES: dict[str, _Route] = {
    "GET": ("stat", _json_api.stat),
    "DELETE": ("delete", _json_api.delete),
    "PATCH": ("patch", _json_api.patch),
    "PUT": ("patch", _json_api.patch),
}


def _json_route(call: Call, segments: list[str]) -> _Route:
    request = call.request
    # A copy or move is named after its destination.
    request.bucket = segments[5] if len(segments) == 8 else "".join(segments[:1])
    request.name = segments[-1] if len(segments) > 4 else "".join(segments[2:3])
    match request.method, segments:
        case "GET", [_, "o", _] if request.query.get("alt") == "media":
            return "download", download
        case "GET", [_, "o"] | [_, "o", ""]:
            return "list", _json_api.list_objects
        case method, [_, "o", _]:
            return _OBJECT_ROUTES.get(method, _UNKNOWN)
        case "POST", [_, "o", _, "compose"]:
            return "compose", _json_api.compose
        case "POST", [_, "o", _, "rewriteTo", "b", _, "o", _]:
            return "rewrite", _json_api.rewrite
        case "POST", [_, "o", _, "copyTo", "b", _, "o", _]:
            return "copy", _json_api.copy
        case "POST", [_, "o", _, "moveTo", "o", _]:
            return "move", _json_api.move
        case "GET", [] | [""]:
            return "bucket_list", _json_api.list_buckets
        case "POST", [] | [""]:
            return "bucket_insert", _json_api.insert_bucket
        case "GET", [_] | [_, ""]:
            return "bucket_get", _json_api.get_bucket
        case "DELETE", [_]:
            return "bucket_delete", _json_api.delete_bucket
        case "GET", [_, "storageLayout"]:
            return "storage_layout", _json_api.storage_layout
        case "GET", [_, "folders"]:
            return "folder_list", _folders.list_folders
        case "POST", [_, "folders"]:
            return "folder_insert", _folders.insert
        case "GET", [_, "folders", _]:
            return "folder_get", _folders.get
        case "DELETE", [_, "folders", _]:
            return "folder_delete", _folders.delete
        case "POST", [_, "folders", _, "renameTo", "folders", _]:
            return "folder_rename", _folders.rename
        case "GET", [_, "operations", _]:
            return "operation_get", _folders.get_operation
    return _UNKNOWN


def _upload_route(call: Call) -> _Route:
    request = call.request
    if "upload_id" in request.query:
        if session := call.state.resumables.get(request.query["upload_id"]):
            request.name = session.target.name
        if request.method == "DELETE":
            return "upload_cancel", _uploads.cancel
        asks = request.headers.get("content-range") == "bytes */*"
        return "upload_status" if asks else "upload_chunk", _uploads.resume
    if request.method != "POST":
        return _UNKNOWN
    with suppress(Refusal):  # The handler will raise it again.
        request.name = request.query.get("name") or _uploads.split_upload(call)[0].get("name", "")
    if request.query.get("uploadType") == "resumable":
        return "upload_start", _uploads.start
    return "upload", _uploads.upload


def _xml_route(call: Call) -> _Route:
    request = call.request
    method, query = request.method, request.query
    if not request.name:
        if method == "GET" and query.get("list-type") == "2":
            return "list", _xml_api.list_objects
        if method == "HEAD":
            return "bucket_get", _xml_api.head_bucket
    elif method in ("GET", "HEAD") and "uploadId" not in query:
        return "download" if method == "GET" else "stat", download
    elif request.api == "xml":
        match method, "uploadId" in query:
            case "POST", False if "uploads" in query:
                return "multipart_start", _xml_api.start
            case "PUT", True:
                return "multipart_part", _xml_api.put_part
            case "POST", True:
                return "multipart_complete", _xml_api.complete
            case "DELETE", True:
                return "multipart_abort", _xml_api.abort
            case "PUT", False:
                return "upload", _xml_api.upload
            case "DELETE", False:
                return "delete", _json_api.delete
    return "unknown", _not_simulated
