"""Forks and exits, each in a fresh interpreter."""

import pytest

from tests.backends.gcs_support import MIB, noise, run_script
from warmfs.testing import GCSServer


@pytest.fixture
def secure():
    with GCSServer(tls=True) as server:
        server.put("b", "k", noise(MIB))
        yield server


PRELUDE = """
import atexit, os, sys, threading
atexit.register(lambda: last_words())  # Before warmfs's own, so it runs later.
from tests.backends.gcs_support import *
from warmfs.errors import TransientError
last_words = lambda: None
backend = Backend(token="anon", endpoint_url=sys.argv[1], ca_bundle=sys.argv[2])
DATA = noise(MIB)

def churn(count, stop):
    started = threading.Semaphore(0)
    class Abandon(Collector):
        def write(self, data):
            started.release()
            if stop:
                raise LookupError  # Drops the connection, so that handshakes never end.
    def loop():
        while True:
            try:
                read(backend, "b/k", sink=Abandon())
            except (LookupError, TransientError):
                pass
    for _ in range(count):
        threading.Thread(target=loop, daemon=True).start()
    for _ in range(count):
        started.acquire()
"""


def test_a_child_leaves_its_parents_connection_alone(secure):
    script = """
assert read(backend, "b/k").data == DATA
if (pid := os.fork()) == 0:
    assert read(backend, "b/k").data == DATA
    sys.exit()
assert os.waitpid(pid, 0)[1] == 0
assert read(backend, "b/k").data == DATA
"""
    run_script(PRELUDE + script, secure.url, secure.ca_file)
    before, child, after = (request.connection for request in secure.requests)
    assert before == after != child


def test_forks_amid_handshakes(secure):
    script = """
churn(4, stop=True)
for _ in range(15):
    if (pid := os.fork()) == 0:
        os._exit(read(backend, "b/k", 0, 99).data != DATA[:99])
    print(os.waitpid(pid, 0)[1], end="")
"""
    assert run_script(PRELUDE + script, secure.url, secure.ca_file) == "0" * 15


@pytest.mark.parametrize("handshakes", [False, True])
def test_exit_with_reads_in_flight(secure, handshakes):
    script = f"""
churn(32, stop={handshakes})
last_words = lambda: print(backend.stat("b/k").size)
"""
    assert run_script(PRELUDE + script, secure.url, secure.ca_file) == f"{MIB}\n"


def test_flushing_all_of_cs_streams_leaves_reads_alone(secure):
    script = """
import ctypes
churn(8, stop=False)
for _ in range(50):
    ctypes.PyDLL(None).fflush(None)  # With the GIL held, as an extension would.
    time.sleep(0.002)
print(read(backend, "b/k").data == DATA)
"""
    assert run_script(PRELUDE + script, secure.url, secure.ca_file) == "True\n"
