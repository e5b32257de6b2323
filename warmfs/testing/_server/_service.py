"""Takes a request through the log, the faults and its handler."""

import secrets
import threading
import traceback

from warmfs.testing._server._call import Call, State
from warmfs.testing._server._faults import NO_FAULT, Fault, Script
from warmfs.testing._server._messages import Refusal, Reply, Request
from warmfs.testing._server._mime import split_head, split_parts
from warmfs.testing._server._routes import route

_MAX_BATCH_CALLS = 100
_MAX_BATCH_BYTES = 10 << 20
_NOT_IN_BATCHES = ("download", "upload", "multipart", "batch", "token")

# An event cannot be awaited together with another, so a hang looks up this often, in seconds.
_HANG_POLL = 0.05


class Service:
    def __init__(self, state: State, keep_log: bool) -> None:
        self._keep_log = keep_log
        self.state = state
        self.script = Script()
        self.log: list[Request] = []
        self.closing = threading.Event()

    def serve(
        self, request: Request, body: memoryview, *, batched: bool = False
    ) -> tuple[Reply | None, Fault]:
        """The reply, or None to reset the connection, and the fault for the wire to finish."""
        call = Call(self.state, request, body, NO_FAULT)
        request.bytes_received = len(body)
        try:
            handler = route(call)
            if self._keep_log:
                self.log.append(request)
            fault = call.fault = self.script.draw(request)
            if fault.before:
                fault.before(request)
            if fault.hang_after is None:
                self.hang(fault)
            if fault.reset or self.closing.is_set():
                return None, fault
            if batched and request.kind.startswith(_NOT_IN_BATCHES):
                raise Refusal(400, f"A batch cannot hold a {request.kind} call.")
            if fault.status and not fault.lose_reply:
                raise _injected(fault.status, fault)
            reply = self._batch(call) if request.kind == "batch" else handler(call)
        except Refusal as refusal:
            reply = refusal.reply(request)
        except Exception as error:
            # A mistake in a fault's callback, or here. Clients do not retry a 400, so it shows.
            traceback.print_exc()
            reply = Refusal(400, f"The local server failed: {error!r}").reply(request)

        fault = call.fault
        if fault.lose_reply and fault.status:
            reply = _injected(fault.status, fault).reply(request)
        request.status = reply.status
        return None if fault.lose_reply and not fault.status else reply, fault

    def hang(self, fault: Fault) -> None:
        """Wait as long as the fault says, or until the server closes."""
        if isinstance(fault.hang, threading.Event):
            while not (fault.hang.wait(_HANG_POLL) or self.closing.is_set()):
                pass
        elif fault.hang:
            self.closing.wait(min(fault.hang, threading.TIMEOUT_MAX / 2))

    def _batch(self, call: Call) -> Reply:
        """Each call inside is logged, and can be struck by a fault, like any other request."""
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
            reply, _ = self.serve(request, memoryview(bytes(inner_body).strip()), batched=True)
            reply = reply or Refusal(503, "Backend Error").reply(request)
            opening = f"--{boundary}\r\nContent-Type: application/http\r\n"
            if "content-id" in headers:
                opening += f"Content-ID: <response-{headers['content-id'].strip('<>')}>\r\n"
            body += [f"{opening}\r\n".encode(), reply.head(), *reply.body, b"\r\n"]
        body.append(f"--{boundary}--\r\n".encode())
        content_type = f"multipart/mixed; boundary={boundary}"
        return Reply(200, {"Content-Type": content_type}, [b"".join(body)])


def _injected(status: int, fault: Fault) -> Refusal:
    return Refusal(status, f"Injected fault: status {status}.", fault.code)
