"""The JSON API's batches: many calls in one multipart request."""

import secrets
from collections.abc import Callable

from warmfs.testing._server._call import Call
from warmfs.testing._server._messages import Refusal, Reply, Request
from warmfs.testing._server._mime import split_head, split_parts

_MAX_BATCH_CALLS = 100
_MAX_BATCH_BYTES = 10 << 20


def serve_batch(call: Call, serve: Callable[[Request, memoryview], Reply | None]) -> Reply:
    """`serve` answers each call inside. It returns None where a fault would reset a connection."""
    outer = call.request
    parts = split_parts(outer.headers.get("content-type", ""), call.body)
    if len(parts) > _MAX_BATCH_CALLS or len(call.body) >= _MAX_BATCH_BYTES:
        raise Refusal(400, "A batch holds at most 100 calls, in less than 10 MiB.")
    inherited = {k: v for k, v in outer.headers.items() if not k.startswith("content-")}
    boundary = f"batch_{secrets.token_hex(12)}"
    body: list[bytes | memoryview] = []
    for headers, message in parts:
        head, inner_body = split_head(message)
        try:
            request = Request.parse(head.strip(), outer.connection)
        except ValueError:
            raise Refusal(400, "A part of the batch is not an HTTP request.") from None
        request.headers = inherited | request.headers
        request.query = outer.query | request.query
        reply = serve(request, memoryview(bytes(inner_body).strip()))
        reply = reply or Refusal(503, "Backend Error").reply(request)
        opening = f"--{boundary}\r\nContent-Type: application/http\r\n"
        if "content-id" in headers:
            opening += f"Content-ID: <response-{headers['content-id'].strip('<>')}>\r\n"
        body += [f"{opening}\r\n".encode(), reply.head(), *reply.body, b"\r\n"]
    body.append(f"--{boundary}--\r\n".encode())
    content_type = f"multipart/mixed; boundary={boundary}"
    return Reply(200, {"Content-Type": content_type}, [b"".join(body)])
