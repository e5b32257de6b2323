"""The transport puts a body into its sink's target, and nowhere else."""

import threading
import time

import pytest

from tests.backends.gcs_support import MIB, Collector, connect, noise, read
from tests.support import eventually
from warmfs._util.target import Target
from warmfs.errors import TransientError
from warmfs.plugins._http import bodies, connection, exchange
from warmfs.testing import Fault, GCSServer

pytestmark = pytest.mark.usefixtures("pool")

DATA, OTHER = noise(4 * MIB), noise(4 * MIB, 1)
# In the first step, in the middle of a buffer, and a byte short of the end.
PLACES = [1000, MIB + 1001, len(DATA) - 1]


class Direct(Collector):
    def __init__(self, size=MIB, start=0, stop=4 * MIB):
        super().__init__()
        self.memory = memoryview(bytearray(len(DATA)))
        starts = range(start, stop, size)
        self.target = Target([(at, self.memory[at : min(at + size, stop)]) for at in starts])
        self.counts, self.wake = [], None

    def write(self, data):
        raise AssertionError("the body belongs in the target")

    def received(self, count):
        self.counts.append(count)

    def on_cancel(self, wake):
        self.wake = wake


@pytest.fixture(params=[False, True], ids=["plain", "tls"])
def server(request):
    with GCSServer(tls=request.param) as server:
        server.put("bucket", "k", DATA)
        server.put("bucket", "other", OTHER)
        yield server


@pytest.fixture
def backend(server):
    return connect(server, deadline=30)


@pytest.fixture
def long_steps(monkeypatch):
    """A step then ends only for a reason, or the test times out."""
    monkeypatch.setattr(exchange, "_STEP_SECONDS", 600)


def assert_let_go(backend, sink):
    """Later replies leave the memory alone."""
    assert sink.wake is None
    sink.memory[:] = bytes(len(DATA))
    assert read(backend, "bucket/other").data == OTHER
    assert read(backend, "bucket/other", sink=Direct()).memory == OTHER
    assert sink.memory == bytes(len(DATA))


@pytest.mark.parametrize("size", [5000, MIB])
def test_a_body_arrives_in_place_and_in_few_steps(server, backend, long_steps, size):
    sink = read(backend, "bucket/k", sink=Direct(size))
    assert (sink.memory, sink.counts) == (DATA, [len(DATA)])
    assert_let_go(backend, sink)
    assert len({request.connection for request in server.requests}) == 1


@pytest.mark.parametrize("ignore_range", [False, True])
def test_a_range_with_gaps(server, backend, ignore_range):
    server.inject(Fault(ignore_range=ignore_range))
    sink, expected = Direct(), bytearray(len(DATA))
    ranges = [(70_001, 80_000), (MIB, MIB + 1), (2 * MIB, 3 * MIB + 5)]
    sink.target = Target([(start, sink.memory[start:stop]) for start, stop in ranges])
    read(backend, "bucket/k", 70_001, 3 * MIB + 5, sink)
    for start, stop in ranges:
        expected[start:stop] = DATA[start:stop]
    assert (sink.memory, sum(sink.counts)) == (expected, 3 * MIB + 5 - 70_001)


def test_a_target_that_is_too_short_is_an_error(backend):
    sink = Direct(stop=MIB)
    with pytest.raises(ValueError, match="past its end"):
        read(backend, "bucket/k", sink=sink)
    assert sink.memory[MIB:] == bytes(3 * MIB)


@pytest.mark.parametrize("place", PLACES)
def test_bytes_before_a_stall_are_reported_and_the_body_goes_on(server, backend, place):
    sink, resume = Direct(), threading.Event()
    server.inject(Fault(hang=resume, hang_after=place, times=1))
    sink.received = lambda count: sink.target.filled == place and resume.set()
    assert read(backend, "bucket/k", sink=sink).memory == DATA


@pytest.mark.parametrize("place", PLACES)
def test_a_cut_body_delivers_what_arrived(server, backend, place):
    sink = Direct()
    server.inject(Fault(cut_after=place, times=1))
    with pytest.raises(TransientError):
        read(backend, "bucket/k", sink=sink)
    assert sink.memory[: sink.target.filled] == DATA[:place]
    assert sum(sink.counts) == place
    assert_let_go(backend, sink)


@pytest.mark.parametrize("place", [None, *PLACES[1:]])
def test_another_thread_cancels_a_stalled_request_at_once(server, backend, long_steps, place):
    sink = Direct()
    server.inject(Fault(hang=threading.Event(), hang_after=place, times=1))

    # In the middle of a body, up to 256 KiB wait in the kernel until the step ends.
    least = max(place - MIB // 4, 1) if place else 0

    def cancel():
        eventually(lambda: server.requests and sink.target.filled >= least)
        wake, sink.wanted = sink.wake, False
        wake()
        eventually(lambda: sink.wake is None)
        wake()  # Late, when the connection is gone.

    (thread := threading.Thread(target=cancel)).start()
    read(backend, "bucket/k", sink=sink)
    thread.join()
    assert sink.target.filled <= (place or 0)
    assert sink.memory[: sink.target.filled] == DATA[: sink.target.filled]
    assert_let_go(backend, sink)


@pytest.mark.parametrize("place", PLACES)
def test_nothing_is_written_to_a_closed_target(server, backend, place):
    sink, resume = Direct(), threading.Event()
    server.inject(Fault(hang=resume, hang_after=place, times=1))

    def close():
        eventually(lambda: sink.target.filled == place)
        sink.target.close()
        resume.set()

    threading.Thread(target=close).start()
    read(backend, "bucket/k", sink=sink)
    assert sink.memory == DATA[:place] + bytes(len(DATA) - place)
    assert_let_go(backend, sink)


@pytest.mark.parametrize("place", PLACES)
def test_a_hedge_shares_the_target(server, backend, place):
    first, resume = Direct(), threading.Event()
    server.inject(Fault(hang=resume, hang_after=place, times=1))
    (thread := threading.Thread(target=read, args=(backend, "bucket/k", 0, 4 * MIB, first))).start()
    eventually(lambda: first.target.filled == place)
    hedge = Direct()
    hedge.target, hedge.begin = first.target, lambda stat: resume.set()
    read(backend, "bucket/k", place, sink=hedge, fresh_connection=True)
    thread.join()
    assert first.memory == DATA
    assert (sum(first.counts), sum(hedge.counts)) == (len(DATA), len(DATA) - place)


def test_an_exception_from_a_report_passes_through(backend):
    sink = Direct()
    sink.received = {}.__getitem__
    with pytest.raises(KeyError):
        read(backend, "bucket/k", sink=sink)
    assert_let_go(backend, sink)


@pytest.mark.slow
def test_a_slow_sink_is_not_a_silent_store(server):
    sink = Direct()
    resume = threading.Event()
    server.inject(Fault(hang=resume, hang_after=MIB, times=1))
    sink.received = lambda count: resume.is_set() or time.sleep(0.7) or resume.set()
    assert read(connect(server, deadline=0.6), "bucket/k", sink=sink).memory == DATA


def test_the_first_large_read_on_the_fallback_warns(backend, monkeypatch, recwarn):
    monkeypatch.setattr(bodies, "transport_problem", connection.transport_problem)
    monkeypatch.setattr(bodies, "_fallback_warnings", ["slow: {}"])
    monkeypatch.setattr(bodies, "_LARGE_FILE", len(DATA))
    read(backend, "bucket/k", 0, 1000)
    assert not recwarn
    for _ in range(2):
        read(backend, "bucket/k")
    expected = ["slow: a test says so"] if connection.transport_problem() else []
    assert [str(warning.message) for warning in recwarn] == expected
