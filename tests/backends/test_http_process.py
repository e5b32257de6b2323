"""Forks, exits and limits on descriptors, each in a fresh interpreter."""

import os

import pytest

from tests.backends.gcs_support import MIB, noise
from tests.support import run_script
from warmfs._util.extension import transport_problem
from warmfs.testing import Fault, GCSServer


@pytest.fixture(autouse=True, params=["native", "pycurl"])
def path(request, monkeypatch):
    if request.param == "native" and (problem := transport_problem()):
        pytest.skip(f"no C extension: {problem}")
    monkeypatch.setenv("WARMFS_PURE_PYTHON", str(int(request.param == "pycurl")))


@pytest.fixture
def secure():
    with GCSServer(tls=True) as server:
        server.put("b", "k", noise(MIB))
        yield server


PRELUDE = """
import warnings
warnings.simplefilter("ignore", DeprecationWarning)  # Python 3.12 warns of a fork with threads.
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


@pytest.mark.slow
def test_forks_amid_handshakes(secure):
    script = """
churn(4, stop=True)
for _ in range(15):
    if (pid := os.fork()) == 0:
        os._exit(read(backend, "b/k", 0, 99).data != DATA[:99])
    print(os.waitpid(pid, 0)[1], end="")
"""
    assert run_script(PRELUDE + script, secure.url, secure.ca_file) == "0" * 15


@pytest.mark.slow
@pytest.mark.parametrize("handshakes", [False, True])
def test_exit_with_reads_in_flight(secure, handshakes):
    script = f"""
churn(32, stop={handshakes})
last_words = lambda: print(backend.stat("b/k").size)
"""
    assert run_script(PRELUDE + script, secure.url, secure.ca_file) == f"{MIB}\n"


@pytest.mark.slow
def test_a_child_closes_its_copies_of_the_sockets(secure):
    script = """
def sockets():
    found = 0
    for descriptor in range(3, 200):
        with contextlib.suppress(OSError):
            found += stat.S_ISSOCK(os.fstat(descriptor).st_mode)
    return found
import contextlib, stat
churn(4, stop=False)
if (pid := os.fork()) == 0:
    print(sockets(), flush=True)
    sys.exit()
assert os.waitpid(pid, 0)[1] == 0
print(sockets() >= 4)
"""
    assert run_script(PRELUDE + script, secure.url, secure.ca_file) == "0\nTrue\n"


@pytest.mark.slow
def test_a_fork_in_the_middle_of_the_threads_own_request(secure):
    script = """
class Forking(Collector):
    def begin(self, stat):
        self.stat, self.pid = stat, os.fork()
sink = Forking()
try:
    read(backend, "b/k", sink=sink)
except TransientError:
    sys.exit(sink.pid or read(backend, "b/k").data != DATA)
print(sink.data == DATA, os.waitpid(sink.pid, 0)[1])
"""
    assert run_script(PRELUDE + script, secure.url, secure.ca_file) == "True 0\n"


@pytest.mark.slow
def test_fifty_hosts_and_128_threads_within_256_descriptors(server):
    script = """
import resource
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
from warmfs.plugins._http import Transport
transport, results = Transport(), []
def work(number):
    for turn in range(3):  # libcurl maps *.localhost to loopback.
        url = sys.argv[1].replace("127.0.0.1", f"bucket{(number + turn) % 50}.localhost")
        results.append(transport.request("GET", f"{url}/bucket/k", {}, deadline=30).body)
threads = [threading.Thread(target=work, args=(number,)) for number in range(128)]
[thread.start() for thread in threads], [thread.join() for thread in threads]
print(results == [b"data"] * 384, len([open(os.devnull) for _ in range(110)]))
"""
    server.put("bucket", "k", b"data")
    server.inject(Fault(hang=0.05))
    assert run_script(PRELUDE + script, server.url, "") == "True 110\n"


def test_a_lack_of_descriptors_is_survived_or_named(server):
    script = """
import contextlib, errno, resource
from warmfs.plugins._http import Transport, pool
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
transport, hoard, results = Transport(), [], []
transport._route(url := f"{sys.argv[1]}/bucket/k")
def get():
    results.append(transport.request("GET", url, {}, deadline=30).body)
with contextlib.suppress(OSError):
    while True:
        hoard.append(os.open(os.devnull, os.O_RDONLY))
for _ in range(3):  # With no descriptor, with one, and with two.
    try:
        get()
    except OSError as error:
        assert error.errno == errno.EMFILE and "ulimit -n" in str(error), error
    os.close(hoard.pop())
for _ in range(8):
    os.close(hoard.pop())
results.clear()  # An older libcurl needs fewer descriptors, so one of those may have succeeded.
pool.connections._shortage = (0, 0)  # As if some time had passed.
threads = [threading.Thread(target=get) for _ in range(32)]
[thread.start() for thread in threads], [thread.join() for thread in threads]
print(results == [b"data"] * 32)
"""
    server.put("bucket", "k", b"data")
    server.inject(Fault(hang=0.02))
    assert run_script(PRELUDE + script, server.url, "") == "True\n"


@pytest.mark.slow
def test_the_command_and_stats_name_the_transport(secure):
    script = """
import warmfs, warmfs.cli
print(warmfs.stats().transport, warmfs.stats().as_dict()["transport"])
print(str(warmfs.stats()).splitlines()[-1])
sys.argv[1:] = ["--version"]
warmfs.cli.main()
"""
    names, in_stats, _, in_version = run_script(PRELUDE + script, secure.url, "").splitlines()
    name = "pycurl" if os.environ["WARMFS_PURE_PYTHON"] == "1" else "native"
    assert names == f"{name} {name}"
    assert in_stats == in_version and in_stats.startswith(f"transport: {name}")
