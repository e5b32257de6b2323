"""Takes a request through the log, the faults and its handler."""

import threading
import traceback

from warmfs.testing._server._batch import serve_batch
from warmfs.testing._server._call import Call, State
from warmfs.testing._server._faults import NO_FAULT, Fault, Faults
from warmfs.testing._server._messages import Refusal, Reply, Request
from warmfs.testing._server._routes import route

_NOT_IN_BATCHES = ("download", "upload", "multipart", "batch", "token")

# A thread cannot wait for two events, so a hang checks this often, in seconds, for a close.
_HANG_POLL = 0.05


class Service:
    def __init__(self, state: State, keep_log: bool) -> None:
        self._keep_log = keep_log
        self.state = state
        self.faults = Faults()
        self.log: list[Request] = []
        self.closing = threading.Event()

    def serve(
        self, request: Request, body: memoryview, *, batched: bool = False
    ) -> tuple[Reply | None, Fault]:
        """The reply, or None to reset the connection, and the fault that may yet cut the body."""
        call = Call(self.state, request, body, NO_FAULT)
        request.bytes_received = len(body)
        try:
            handler = route(call)
            if self._keep_log:
                self.log.append(request)
            fault = call.fault = self.faults.match(request)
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
            is_batch = request.kind == "batch"
            reply = serve_batch(call, self._serve_in_batch) if is_batch else handler(call)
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

    def _serve_in_batch(self, request: Request, body: memoryview) -> Reply | None:
        """The call is logged, and can meet a fault, like any other request."""
        return self.serve(request, body, batched=True)[0]

    def hang(self, fault: Fault) -> None:
        """Wait as long as the fault says, or until the server closes."""
        if isinstance(fault.hang, threading.Event):
            while not (fault.hang.wait(_HANG_POLL) or self.closing.is_set()):
                pass
        elif fault.hang:
            self.closing.wait(min(fault.hang, threading.TIMEOUT_MAX / 2))


def _injected(status: int, fault: Fault) -> Refusal:
    return Refusal(status, f"Injected fault: status {status}.", fault.code)
