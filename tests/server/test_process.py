"""The server in a process of its own."""

import os
import ssl
import subprocess
import sys
import time
import urllib.error
import urllib.request

import pytest

from warmfs.testing import Fault
from warmfs.testing._server import ServerProcess
from warmfs.testing._server._seeded import seeded_bytes

pytestmark = pytest.mark.slow


def test_seeded_objects_counters_and_faults():
    with ServerProcess(tls=True) as server:
        context = ssl.create_default_context(cafile=server.ca_file)
        server.put_seeded("data", "key", 3_000_000, seed=7)
        server.inject(Fault(status=503, times=1))
        with pytest.raises(urllib.error.HTTPError, match="503"):
            urllib.request.urlopen(f"{server.url}/data/key", context=context)
        with urllib.request.urlopen(f"{server.url}/data/key", context=context) as response:
            assert response.read() == seeded_bytes(7, 3_000_000) != seeded_bytes(8, 3_000_000)
        assert server.counters() == (2, 3_000_000, 0, {"download": 2})
        server.clear_log()
        assert server.counters().requests == 0
        with pytest.raises(FileNotFoundError):
            server.get("data", "missing")
    assert not os.path.exists(server.ca_file)
    with pytest.raises(ConnectionError, match="ended"):
        server.names("data")


ORPHAN = """
import os, sys
from warmfs.testing._server import ServerProcess
server = ServerProcess(tls=True)
print(server.ca_file, flush=True)
os.fork()  # The child keeps the server's pipes open.
sys.stdin.read()
os._exit(0)
"""


def test_it_ends_when_its_parent_is_killed():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", ORPHAN], text=True, **pipes) as parent:
        ca_file = parent.stdout.readline().strip()
        assert os.path.exists(ca_file)
        parent.kill()
        deadline = time.monotonic() + 30
        while os.path.exists(ca_file):  # The server removes it on its way out.
            assert time.monotonic() < deadline
            time.sleep(0.05)


def test_the_server_needs_neither_pytest_nor_trustme():
    program = (
        "import sys; sys.modules.update(pytest=None, trustme=None);"
        "from warmfs.testing import GCSServer; GCSServer().close(); GCSServer(tls=True)"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stderr.endswith("tls=True needs trustme: pip install trustme\n")
