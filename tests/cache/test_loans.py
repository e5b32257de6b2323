"""A fetch lends its blocks' memory, and a borrower that falls behind can harm nothing."""

import time
from contextlib import suppress

import pytest

from tests.cache.sources import Memory
from tests.support import KIB, content
from warmfs._util.memory import address_of
from warmfs.cache._arena import Arena
from warmfs.cache._blocks import BlockCache
from warmfs.cache._table import BlockTable

BLOCK = 256 * KIB
SIZE = 4 * BLOCK
DATA = content(SIZE)
# Before any byte, inside a block, at a block's edge, and in a later block.
PLACES = [0, 1000, BLOCK, BLOCK + 1000]


class Scripted(Memory):
    """`script(receiver)` does the first fetch, which is of the whole file."""

    def __init__(self, script, data=DATA):
        super().__init__("file", data)
        self.script = script

    def fetch(self, start, stop, receiver):
        script, self.script = self.script, None
        if script is None:
            return super().fetch(start, stop, receiver)
        assert (start, stop) == (0, len(self.data))
        script(receiver)


@pytest.fixture
def cache():
    return BlockCache(BlockTable(8 * SIZE, admission=False), BLOCK, 0, time.monotonic)


def deliver(receiver, view, data):
    """Fill the start of lent memory and hand it in. Returns what is still lent."""
    if data:
        view[: len(data)] = data
        receiver.write(view[: len(data)])
    return view[len(data) :]


def scribble(view):
    view[:] = b"\xff" * len(view)


def churn(cache, check):
    """Read enough other files to evict everything and reuse its memory."""
    others = [Memory(f"other{seed}", content(SIZE, seed)) for seed in range(1, 17)]
    for other in others:
        cache.read(other, 0, SIZE)
    check()
    for other in others[-4:]:
        assert cache.read(other, 0, SIZE) == other.data
        assert other.fetched == SIZE


@pytest.mark.parametrize("before", PLACES[:3])
@pytest.mark.parametrize("step", [1000, BLOCK, SIZE])
def test_bytes_stay_where_the_borrower_put_them(cache, before, step):
    addresses = []

    def script(receiver):
        receiver.write(DATA[:before])
        loan = receiver.lend()
        assert len(loan.view) == SIZE - before
        assert receiver.lend() is None  # One borrower at a time.
        addresses.append(address_of(loan.view) - before)
        view = loan.view
        for at in range(before, SIZE, step):
            view = deliver(receiver, view, DATA[at : at + step])

    source = Scripted(script)
    assert cache.read(source, 0, SIZE) == DATA
    found = [address_of(cache.table.get(source.key, index).view) for index in range(4)]
    assert found == [addresses[0] + index * BLOCK for index in range(4)]


@pytest.mark.parametrize("place", PLACES)
def test_an_overtaken_borrower_writes_into_nobodys_memory(cache, place):
    held = []

    def script(receiver):
        loan = receiver.lend()
        rest = deliver(receiver, loan.view, DATA[:place])
        held.extend([rest, loan])
        for at in range(place, SIZE, 100_000):
            receiver.write(DATA[at : at + 100_000])
            assert receiver.lend() is None
            scribble(rest)

    source = Scripted(script)
    assert cache.read(source, 0, SIZE) == DATA
    churn(cache, lambda: scribble(held[0]))
    assert not cache.has(source)


@pytest.mark.parametrize("place", PLACES)
def test_an_overtaken_borrower_can_take_the_lead_again(cache, place):
    def script(receiver):
        loan = receiver.lend()
        rest = deliver(receiver, loan.view, DATA[:place])
        receiver.write(DATA[place : place + 500])
        rest[:] = DATA[place:]
        receiver.write(rest[500:])
        scribble(rest)

    assert cache.read(Scripted(script), 0, SIZE) == DATA


@pytest.mark.parametrize("place", PLACES)
def test_a_borrower_outlives_a_failed_fetch_and_eviction(cache, place):
    held = []

    def script(receiver):
        loan = receiver.lend()
        held.extend([deliver(receiver, loan.view, DATA[:place]), loan])
        raise OSError("scripted")

    source = Scripted(script)
    with suppress(OSError):  # If the first block got through, the read asks again for the rest.
        cache.read(source, 0, SIZE)
    assert cache.read(source, 0, SIZE) == DATA
    scribble(held[0])
    assert cache.read(source, 0, SIZE) == DATA
    churn(cache, lambda: scribble(held[0]))


def test_memory_returns_only_when_the_loan_does(cache, monkeypatch):
    held, returned = [], []
    give_back = Arena.give_back

    def note(arena, slab, offset):
        returned.append(address_of(slab) + offset)
        give_back(arena, slab, offset)

    def script(receiver):
        held.append(receiver.lend())
        receiver.write(DATA)

    monkeypatch.setattr(Arena, "give_back", note)
    cache.read(Scripted(script), 0, SIZE)
    start = address_of(held[0].view)
    lent = set(range(start, start + SIZE, BLOCK))
    returned.clear()
    cache.flush()
    assert lent.isdisjoint(returned)
    held.clear()
    assert lent <= set(returned)


def test_a_short_last_block_is_not_lent(cache):
    data = DATA[:-1]

    def script(receiver):
        loan = receiver.lend()
        assert len(loan.view) == 3 * BLOCK
        deliver(receiver, loan.view, data[: 3 * BLOCK])
        assert receiver.lend() is None
        receiver.write(data[3 * BLOCK :])

    assert cache.read(Scripted(script, data), 0, SIZE) == data
