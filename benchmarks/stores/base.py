"""What the runner asks of a server, and what the two native servers share."""

import os
import socket
import subprocess
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from benchmarks.source import Claim, cut

MEMORY_FOLDER = "/dev/shm" if os.path.isdir("/dev/shm") else None

_START_SECONDS = 60


class Store(ABC):
    """A running server with one bucket."""

    url: str
    ca_file: str | None
    pid: int
    cores: Sequence[int] = ()
    """Where the server is pinned: its core, and the client's."""
    keep_prefix: str | None = None
    """Where the server discards uploads: the prefix of the names that it keeps all the same."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def empty(self) -> None: ...

    @abstractmethod
    def put(self, name: str, data: Any) -> None: ...

    def put_stream(self, name: str, size: int) -> None:
        """Store the first `size` bytes of the source stream."""
        self.put(name, cut(0, size))

    @abstractmethod
    def check_uploads(self, claims: Sequence[Claim]) -> list[Claim]:
        """Settle each claim by what the server received, and remove those objects."""

    @abstractmethod
    def reset_counters(self) -> None: ...

    @abstractmethod
    def counters(self) -> tuple[int | None, int | None]:
        """Bytes of bodies in both directions, and requests."""

    def cpu(self) -> float | None:
        """Seconds that the server has used, where the system tells."""
        try:
            fields = Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()
        except FileNotFoundError:
            return None
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


class NativeStore(Store):
    """A program that serves TLS on a free port, from a temporary folder in memory."""

    def __init__(self) -> None:
        self._cleanup = ExitStack()
        try:
            made = tempfile.TemporaryDirectory(prefix="warmfs-bench-", dir=MEMORY_FOLDER)
            self._folder = Path(self._cleanup.enter_context(made))
            with socket.create_server(("127.0.0.1", 0)) as probe:
                self._port = probe.getsockname()[1]
            self.url = f"https://127.0.0.1:{self._port}"
            self._write_certificates()
            self._start()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._cleanup.close()

    @abstractmethod
    def _start(self) -> None: ...

    def _write_certificates(self) -> None:
        import trustme

        authority = trustme.CA()
        certificate = authority.issue_cert("127.0.0.1")
        self.ca_file = str(self._folder / "ca.pem")
        authority.cert_pem.write_to_path(self.ca_file)
        certificate.cert_chain_pems[0].write_to_path(str(self._folder / "public.crt"))
        certificate.private_key_pem.write_to_path(str(self._folder / "private.key"))

    def _launch(self, command: Sequence[Any], environment: Mapping[str, str]) -> None:
        """Return once the program listens."""
        output = self._folder / "output"
        with output.open("w") as file:
            process = subprocess.Popen(
                command, env=os.environ | environment, stdout=file, stderr=subprocess.STDOUT
            )
        self._cleanup.callback(process.wait)
        self._cleanup.callback(process.kill)
        self.pid = process.pid
        deadline = time.monotonic() + _START_SECONDS
        while process.poll() is None and time.monotonic() < deadline:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", self._port)) == 0:
                    return
            time.sleep(0.02)
        raise RuntimeError(f"{command[0]} did not start:\n{output.read_text()}")
