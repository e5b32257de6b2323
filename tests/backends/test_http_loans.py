"""The transport receives a body in memory that its sink lends, and nowhere else."""

import platform
import threading
import weakref

import pytest

from tests.backends.gcs_support import MIB, Collector, connect, noise, read
from tests.support import eventually
from warmfs._util.memory import Loan, address_of
from warmfs.errors import TransientError
from warmfs.filesystems import _http
from warmfs.filesystems._http_pool import Connections
from warmfs.testing import Fault

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="loans need glibc")

DATA, OTHER = noise(4 * MIB), noise(4 * MIB, 1)
LOAN = MIB
# In the first batch, within a loan, and a byte short of the end.
PLACES = [1000, MIB + 1001, len(DATA) - 1]


class Owner:
    pass


class Lender(Collector):
    def __init__(self, loan=LOAN):
        super().__init__()
        self.memory = memoryview(bytearray(len(DATA)))
        self.filled = self.in_place = 0
        self.owners = weakref.WeakSet()
        self._loan = loan

    def lend(self):
        if self.filled == len(self.memory):
            return None
        self.owners.add(owner := Owner())
        return Loan(self.memory[self.filled : self.filled + self._loan], owner)

    def write(self, data):
        place = self.memory[self.filled : self.filled + len(data)]
        if type(data) is memoryview and data.obj is self.memory.obj:
            assert address_of(data) == address_of(place)
            self.in_place += len(data)
        else:
            place[:] = data
        self.filled += len(data)


@pytest.fixture
def backend(server, monkeypatch):
    """With one connection of its own, which each read takes over from the one before."""
    monkeypatch.setattr(_http, "connections", Connections())
    server.put("bucket", "k", DATA)
    server.put("bucket", "other", OTHER)
    return connect(server)


def assert_let_go(backend, sink):
    """The memory is now somebody else's, so later replies must leave it alone."""
    assert not sink.owners
    sink.memory[:] = bytes(len(DATA))
    assert read(backend, "bucket/other").data == OTHER
    assert read(backend, "bucket/other", sink=Lender()).memory == OTHER
    assert sink.memory.tobytes().count(0) == len(DATA)


def test_a_body_arrives_in_place(backend):
    sink = read(backend, "bucket/k", sink=Lender())
    assert sink.memory == DATA
    assert sink.in_place >= len(DATA) - MIB // 2
    assert_let_go(backend, sink)


@pytest.mark.parametrize("loan", [100, 5000, 16 * 1024 + 1])
def test_a_loan_may_be_smaller_than_what_arrives_at_once(backend, loan):
    sink = read(backend, "bucket/k", sink=Lender(loan))
    assert sink.memory == DATA
    assert_let_go(backend, sink)


@pytest.mark.parametrize("place", PLACES)
def test_a_loan_goes_on_after_a_stall(server, backend, place):
    sink, resume = Lender(), threading.Event()
    server.inject(Fault(hang=resume, hang_after=place, times=1))
    threading.Thread(
        target=lambda: (eventually(lambda: sink.filled == place), resume.set())
    ).start()
    read(backend, "bucket/k", sink=sink)
    assert sink.memory == DATA
    assert sink.in_place >= len(DATA) - MIB // 2
    assert_let_go(backend, sink)


@pytest.mark.parametrize("place", PLACES)
def test_a_cut_body_delivers_what_arrived(server, backend, place):
    sink = Lender()
    server.inject(Fault(cut_after=place, times=1))
    with pytest.raises(TransientError):
        read(backend, "bucket/k", sink=sink)
    assert sink.memory[: sink.filled] == DATA[:place]
    assert_let_go(backend, sink)


@pytest.mark.parametrize("loan", [LOAN, None])
@pytest.mark.parametrize("place", PLACES)
def test_a_stall_that_is_given_up_ends_the_loan(server, backend, place, loan):
    """As when a hedge wins. The stall has flushed the stream, so its end finds nothing to drain."""

    class Overtaken(Lender):
        wanted = property(lambda self: self.filled < place)

        def lend(self):
            return loan and super().lend()

    server.inject(Fault(hang=threading.Event(), hang_after=place, times=1))
    sink = read(backend, "bucket/k", sink=Overtaken())
    assert sink.memory[: sink.filled] == DATA[:place]
    assert_let_go(backend, sink)


def test_a_sink_that_fails_ends_the_loan(backend):
    class Failing(Lender):
        def write(self, data):
            if self.in_place:
                raise KeyError
            super().write(data)

    sink = Failing()
    with pytest.raises(KeyError):
        read(backend, "bucket/k", sink=sink)
    sink.owners.clear()  # The traceback holds the last.
    assert_let_go(backend, sink)
