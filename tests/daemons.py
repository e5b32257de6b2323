"""Other people's servers on 127.0.0.1, started for a test."""

import socket
import subprocess
from contextlib import contextmanager

from tests.support import eventually


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def running(command, port, folder):
    """Returns once the program listens, and stops it when the block ends."""
    with open(folder / "output", "w") as output:
        process = subprocess.Popen(command, cwd=folder, stdout=output, stderr=output)
    try:
        eventually(lambda: process.poll() is not None or _listens(port), 90)
        assert process.poll() is None, (folder / "output").read_text()
        yield
    finally:
        process.kill()
        process.wait()
