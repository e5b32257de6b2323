import itertools
import random
import sys
import threading
import zlib
from contextlib import suppress

import pytest

from tests.backends.gcs_support import MIB, noise
from warmfs._util.checksums import CRCS
from warmfs.plugins import _parts
from warmfs.plugins._parts import PartWriter, part_size

UNIT = 512 * 1024


@pytest.fixture(autouse=True)
def small_buffers(request, monkeypatch):
    if "limits" not in request.node.name:
        monkeypatch.setattr(_parts, "BUFFER_SIZE", UNIT)
    held = set(_parts._all_writers.buffers)
    yield
    assert _parts._all_writers.buffers <= held


class Store:
    def __init__(self, parallel=True, on_part=lambda part: None):
        self.parallel, self.on_part = parallel, on_part
        self.parts, self.calls, self.buffers, self.data = {}, [], set(), None

    def put(self, part):
        self.calls.append("put")
        self.data = b"".join(part.pieces)
        assert (part.size, part.crc) == (len(self.data), zlib.crc32(self.data))

    def begin(self):
        self.calls.append("begin")
        return self.parallel

    def put_part(self, part):
        self.on_part(part)
        self.buffers.update(id(piece.obj) for piece in part.pieces)
        data = self.parts[str(part.number)] = b"".join(part.pieces)
        assert data and (part.size, part.crc) == (len(data), zlib.crc32(data))
        self.calls.append(part.number)
        return str(part.number)

    def complete(self, receipts, size, crc):
        self.data = b"".join(self.parts[receipt] for receipt in receipts)
        assert (size, crc) == (len(self.data), zlib.crc32(self.data))

    def cancel(self):
        self.calls.append("cancel")


def fill(store, data, step=100_003):
    writer = PartWriter(store, "crc32")
    for start in range(0, len(data), step):
        scratch = bytearray(data[start : start + step])
        writer.write(memoryview(scratch))
        scratch[:] = bytes(len(scratch))
    return writer


@pytest.mark.parametrize("size", [0, 1, UNIT // 2 + 1, UNIT, UNIT + 1, 2 * UNIT, 5 * UNIT - 1])
@pytest.mark.parametrize("step", [100_003, 10 * UNIT])
def test_bytes_and_checksums_arrive(size, step):
    store, data = Store(), noise(size)
    fill(store, data, step).commit()
    assert store.data == data
    assert len(store.parts) == (0 if size <= UNIT else -(-size // UNIT))


def test_parts_overlap_and_buffers_are_reused():
    together = threading.Barrier(20)
    store = Store(on_part=lambda part: part.number <= 20 and together.wait(10))
    data = noise(60 * UNIT)
    fill(store, data).commit()
    assert store.data == data
    assert len(store.buffers) == 20


def test_immutable_bytes_are_sent_from_where_they_are():
    store, data = Store(), noise(6 * UNIT)
    writer = fill(store, data[:1000])
    writer.write(memoryview(data)[1000:])
    writer.commit()
    assert store.data == data
    assert id(data) in store.buffers and len(store.buffers) <= 3


@pytest.mark.parametrize("seed", range(10))
def test_any_mix_of_borrowed_and_copied_writes(monkeypatch, seed):
    monkeypatch.setattr(_parts, "_FIRST_DOUBLING", 2)
    monkeypatch.setattr(_parts, "_DOUBLE_EVERY", 2)
    rng, data, at, small = random.Random(seed), noise(20 * UNIT), 0, {}

    def split(part):
        for each in _parts.split_part(part, CRCS["crc32"]):
            small[each.offset] = b"".join(each.pieces)
            assert each.crc == zlib.crc32(small[each.offset])

    writer = fill(store := Store(on_part=split), b"")
    while at < len(data):
        size = rng.choice([1, 1000, UNIT // 2, UNIT - 1, UNIT, 5 * UNIT + 3])
        writer.write(memoryview(rng.choice([bytes, bytearray])(data[at : at + size])))
        at += size
    writer.commit()
    assert store.data == data
    assert small == {at: data[at : at + UNIT] for at in range(0, len(data), UNIT)}


@pytest.mark.slow
def test_an_interrupt_at_any_bytecode_publishes_all_or_nothing():
    data = noise(2 * UNIT + 5)

    def trace(frame, event, argument):
        if frame.f_code.co_filename != _parts.__file__:
            return None
        frame.f_trace_opcodes = True
        if event == "opcode" and next(countdown) == 0:
            raise KeyboardInterrupt
        return trace

    for position in itertools.count():
        countdown, store = itertools.count(position, -1), Store()
        writer = fill(store, data[:5])
        try:
            sys.settrace(trace)
            writer.write(memoryview(data)[5:])
            break
        except KeyboardInterrupt:
            with suppress(ValueError):
                writer.commit()
        finally:
            sys.settrace(None)
            writer.abort()
        assert store.data in (None, data, data[:5]), position
        assert store.data or store.calls[-1:] in ([], ["cancel"]), position
    assert position > 300


def test_a_stream_gets_its_parts_in_order():
    store = Store(parallel=False)
    fill(store, bytes(12 * UNIT)).commit()
    assert store.calls == ["begin", *range(1, 13)]
    assert len(store.buffers) <= 2


def test_parts_grow(monkeypatch):
    monkeypatch.setattr(_parts, "_FIRST_DOUBLING", 2)
    monkeypatch.setattr(_parts, "_DOUBLE_EVERY", 2)
    store, data = Store(), noise(11 * UNIT)
    fill(store, data).commit()
    assert store.data == data
    assert [len(store.parts[str(n)]) // UNIT for n in range(1, 7)] == [1, 1, 2, 2, 4, 1]


def test_part_sizes_meet_the_stores_limits():
    sizes = [part_size(number) for number in range(1, 10_001)]
    assert 5 * MIB <= min(sizes) <= max(sizes) <= 5 << 30
    assert sum(sizes) >= 5 << 40


def test_a_failed_part_stops_the_writer():
    def fail(part):
        raise PermissionError("no")

    store = Store(on_part=fail)
    writer = fill(store, b"")
    with pytest.raises(PermissionError):
        writer.write(memoryview(bytes(40 * UNIT)))
    with pytest.raises(PermissionError):
        writer.commit()
    writer.abort()
    assert (store.calls, store.data) == (["begin", "cancel"], None)


def test_abort_waits_for_parts_in_flight():
    started, release = threading.Event(), threading.Event()
    store = Store(on_part=lambda part: (started.set(), release.wait(10)))
    writer = fill(store, bytes(UNIT + 1))
    assert started.wait(10)
    threading.Timer(0.1, release.set).start()
    writer.abort()
    writer.abort()
    assert store.calls == ["begin", 1, "cancel"]
    with pytest.raises(ValueError, match="aborted"):
        writer.commit()
