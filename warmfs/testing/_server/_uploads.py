"""The JSON API's uploads: in one request, and resumable."""

import re
import secrets
from urllib.parse import urlencode

from warmfs.testing._server._call import Call, Resumable
from warmfs.testing._server._content import Content, claimed_hashes
from warmfs.testing._server._json_api import answer, describe
from warmfs.testing._server._messages import Json, Refusal, Reply, integer, json_object
from warmfs.testing._server._mime import split_parts
from warmfs.testing._server._resources import object_resource, writable
from warmfs.testing._server._store import Target

_CHUNK_UNIT = 256 * 1024
_CONTENT_RANGE = re.compile(r"bytes (?:\*|(\d{1,19})-(\d{1,19}))/(?:\*|(\d{1,19}))")


def split_upload(call: Call) -> tuple[Json, str | None, memoryview]:
    """The resource, the data's content type and the data of a request that begins an upload."""
    request = call.request
    content_type = request.headers.get("content-type")
    match request.query.get("uploadType", "media"):
        case "media":
            return {}, content_type, call.body
        case "resumable":
            return json_object(call.body), request.headers.get("x-upload-content-type"), call.body
        case "multipart":
            parts = split_parts(content_type or "", call.body)
            if len(parts) != 2:
                raise Refusal(400, f"Invalid multipart request with {len(parts)} mime parts.")
            return json_object(parts[0][1]), parts[1][0].get("content-type"), parts[1][1]
        case other:
            raise Refusal(400, f"Unsupported upload type: {other}")


def _target(call: Call, resource: Json, content_type: str | None) -> Target:
    defaults = {
        "contentType": content_type,
        "contentEncoding": call.request.query.get("contentEncoding"),
    }
    return call.target(writable(defaults) | writable(resource))


def _claims(resource: Json) -> dict[str, str | None]:
    return {"crc32c": resource.get("crc32c"), "md5": resource.get("md5Hash")}


def upload(call: Call) -> Reply:
    resource, content_type, data = split_upload(call)
    target = _target(call, resource, content_type)
    content = call.received(data)
    content.verify(_claims(resource))
    content.verify(claimed_hashes(call.request.headers))
    return describe(call, call.state.store.write(target, content))


def start(call: Call) -> Reply:
    request, state = call.request, call.state
    resource, content_type, _ = split_upload(call)
    target = _target(call, resource, content_type)
    state.store.admit(target)
    length = request.headers.get("x-upload-content-length")
    size = None if length is None else integer(length, "X-Upload-Content-Length")
    upload_id = secrets.token_urlsafe(24)
    with state.store.lock:
        state.resumables[upload_id] = Resumable(target, _claims(resource), size)
    location = f"{state.url}{request.path}?{urlencode(request.query | {'upload_id': upload_id})}"
    return Reply(200, {"Location": location, "X-GUploader-UploadID": upload_id})


def _session(call: Call) -> Resumable:
    """The session's URI is its only credential."""
    try:
        return call.state.resumables[call.request.query["upload_id"]]
    except KeyError:
        raise Refusal(404, "No such upload.") from None


def cancel(call: Call) -> Reply:
    with call.state.store.lock:
        session = _session(call)
        if session.result:
            return answer(call, session.result)
        del call.state.resumables[call.request.query["upload_id"]]
    raise Refusal(499, "The upload was cancelled.")


def resume(call: Call) -> Reply:
    """Take a chunk, which a status query leaves empty, and say how far the upload is."""
    offset, total = _content_range(call)
    with call.state.store.lock:
        session = _session(call)
        if session.result:
            return answer(call, session.result)
        stored = sum(chunk.size for chunk in session.chunks)
        offset = stored if offset is None else offset
        end = offset + len(call.body)
        if offset > stored:
            message = f"The upload offset is {offset}, which exceeds the {stored} bytes uploaded."
            raise Refusal(400, message)
        if total is None and call.body:
            total = session.size
        if total is not None and (total < max(end, stored) or session.size not in (None, total)):
            raise Refusal(400, f"The total size {total} contradicts earlier requests.")
        if end != total and 0 < len(call.body) < _CHUNK_UNIT:
            message = f"A chunk other than the last needs {_CHUNK_UNIT} bytes or a multiple."
            raise Refusal(400, message)

        data = call.body[stored - offset :]  # Bytes sent again are ignored.
        kept = data[: call.fault.short_308]
        if end != total or len(kept) < len(data):
            kept = kept[: len(kept) - len(kept) % _CHUNK_UNIT]
        if kept:
            session.chunks.append(call.received(kept))
            stored += len(kept)
        if stored == total:
            return _finish(call, session)
    headers = {"Range": f"bytes=0-{stored - 1}"} if stored else {}
    if call.request.headers.get("x-guploader-no-308") == "yes":
        return Reply(200, headers | {"X-HTTP-Status-Code-Override": "308"})
    return Reply(308, headers)


def _content_range(call: Call) -> tuple[int | None, int | None]:
    """The chunk's offset and the object's size, where the request gives them."""
    header = call.request.headers.get("content-range")
    if header is None:
        return 0, len(call.body)
    match = _CONTENT_RANGE.fullmatch(header)
    if not match or (match[1] and int(match[2]) < int(match[1])):
        raise Refusal(400, "Failed to parse Content-Range header.")
    first, last, total = match.groups()
    if len(call.body) != (int(last) + 1 - int(first) if first else 0):
        raise Refusal(400, f"The body's {len(call.body)} bytes do not match {header!r}.")
    return int(first) if first else None, int(total) if total else None


def _finish(call: Call, session: Resumable) -> Reply:
    content = Content.join(session.chunks, composite=False)
    try:
        content.verify(session.claimed)
        content.verify(claimed_hashes(call.request.headers))
        item = call.state.store.write(session.target, content)
    except Refusal as refusal:
        if refusal.status != 429:  # A throttled session can still be finished.
            del call.state.resumables[call.request.query["upload_id"]]
        raise
    session.chunks = []
    session.result = object_resource(item, call.state.url)
    call.state.forget_later(call.state.resumables, call.request.query["upload_id"])
    return answer(call, session.result)
