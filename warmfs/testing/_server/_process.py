"""The server in a process of its own, so that it shares no GIL with the client being timed."""

import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Concatenate, NamedTuple, ParamSpec, Self, TypeVar, cast

from warmfs.testing._server._content import Content
from warmfs.testing._server._faults import Fault
from warmfs.testing._server._link import Link
from warmfs.testing._server._seeded import seeded_bytes
from warmfs.testing._server._server import GCSServer

_P = ParamSpec("_P")
_T = TypeVar("_T")

_PARENT_POLL = 0.2  # Seconds.


class Counters(NamedTuple):
    requests: int
    bytes_sent: int
    """Object data only."""
    bytes_received: int
    """Request bodies."""
    kinds: dict[str, int]


def _remote(method: Callable[Concatenate[GCSServer, _P], _T]) -> Callable[Concatenate[Any, _P], _T]:
    def call(self: "ServerProcess", /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        return self.run(method, *args, **kwargs)

    return call


class ServerProcess:
    """A `GCSServer` in a child process, which ends with `close` or with this process.

    Arguments and results are pickled, so a fault's callbacks must be importable functions, it
    cannot hang on an event, and its `fired` stays 0 here. Only the creating process may call it.
    """

    def __init__(self, link: Link | None = None, tls: bool = False, page_size: int = 1000) -> None:
        self._lock = threading.Lock()  # Keeps each command with its answer.
        self._pid = os.getpid()
        program = f"import sys; sys.path[:] = sys.argv[2:]; import {__name__} as m; m._main()"
        self._child = subprocess.Popen(
            [sys.executable, "-c", program, str(self._pid), *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        try:
            addresses: tuple[str, str, str | None] = self._exchange((link, tls, page_size))
        except BaseException:
            self.close()
            raise
        self.url, self.token_url, self.ca_file = addresses

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def close(self) -> None:
        if self._pid == os.getpid() and self._child.returncode is None:
            self._child.terminate()
            self._child.communicate()

    def run(
        self,
        function: Callable[Concatenate[GCSServer, _P], _T],
        /,
        *args: _P.args,
        **kwargs: _P.kwargs,
    ) -> _T:
        """Call an importable `function(server, ...)` in the server's process."""
        return cast("_T", self._exchange((function, args, kwargs)))

    def _exchange(self, command: object) -> Any:
        assert self._child.stdin and self._child.stdout
        message = pickle.dumps(command, pickle.HIGHEST_PROTOCOL)
        with self._lock:
            try:
                self._child.stdin.write(message)
                self._child.stdin.flush()
                result, error = pickle.load(self._child.stdout)
            except (BrokenPipeError, EOFError, ValueError):
                raise ConnectionError("the server's process has ended") from None
        if error:
            raise error
        return result

    create_bucket = _remote(GCSServer.create_bucket)
    put = _remote(GCSServer.put)
    get = _remote(GCSServer.get)
    stat = _remote(GCSServer.stat)
    delete = _remote(GCSServer.delete)
    names = _remote(GCSServer.names)
    folders = _remote(GCSServer.folders)
    clear_log = _remote(GCSServer.clear_log)
    clear_faults = _remote(GCSServer.clear_faults)
    grant = _remote(GCSServer.grant)
    expire_tokens = _remote(GCSServer.expire_tokens)

    def inject(self, fault: Fault) -> None:
        self.run(GCSServer.inject, fault)

    def put_seeded(self, bucket: str, name: str, size: int, seed: int = 0) -> int:
        """Store `seeded_bytes(seed, size)`, made in the server's process, like `put`."""
        return self.run(_put_seeded, bucket, name, size, seed)

    def counters(self) -> Counters:
        """Totals since `clear_log`."""
        return self.run(_counters)

    @property
    def open_uploads(self) -> list[tuple[str, str]]:
        return self.run(_open_uploads)


def _put_seeded(server: GCSServer, bucket: str, name: str, size: int, seed: int) -> int:
    content = Content([seeded_bytes(seed, size)])
    content.hashes()  # Now, not while the first client is timed.
    return server._put(bucket, name, content, {})


def _counters(server: GCSServer) -> Counters:
    requests = server.requests
    received = sum(request.bytes_received for request in requests)
    kinds = Counter(str(request.kind) for request in requests)
    return Counters(len(requests), server.bytes_sent, received, dict(kinds))


def _open_uploads(server: GCSServer) -> list[tuple[str, str]]:
    return server.open_uploads


def _main() -> None:
    """Build the server, then answer commands from standard input."""
    commands, answers = sys.stdin.buffer, sys.stdout.buffer
    sys.stdout = sys.stderr
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides what Ctrl-C means.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    threading.Thread(target=_end_with, args=(int(sys.argv[1]),), daemon=True).start()

    def answer(result: object, error: Exception | None = None) -> None:
        pickle.dump((result, error), answers, pickle.HIGHEST_PROTOCOL)
        answers.flush()

    try:
        server = GCSServer(*pickle.load(commands))
    except Exception as error:
        answer(None, error)
        return
    with server, suppress(BrokenPipeError):
        answer((server.url, server.token_url, server.ca_file))
        while True:
            try:
                function, args, kwargs = pickle.load(commands)
                answer(function(server, *args, **kwargs))
            except EOFError:
                signal.signal(signal.SIGTERM, signal.SIG_IGN)  # It would cut the clean-up short.
                return
            except Exception as error:
                answer(None, error)


def _end_with(parent: int) -> None:
    # The end of standard input is not enough: the parent's forked children keep the pipe open.
    while os.getppid() == parent:
        time.sleep(_PARENT_POLL)
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
