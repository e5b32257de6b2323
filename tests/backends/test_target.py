"""Targets and large buffers, in C and in Python."""

import gc
import os
import random
import threading

import pytest

from warmfs._util import pure_target, target


@pytest.fixture(params=[target, pure_target], ids=["chosen", "pure"])
def module(request):
    return request.param


@pytest.mark.parametrize("seed", range(20))
def test_two_writers_fill_the_buffers_and_skip_the_gaps(module, seed):
    rng = random.Random(seed)
    data, buffers, at = rng.randbytes(3000), [], rng.randrange(50)
    for _ in range(rng.randint(1, 8)):
        buffers.append((at, bytearray(rng.choice([0, 1, 100, 200]))))
        at += len(buffers[-1][1]) + rng.choice([0, 0, 1, 90])
    filling = module.Target(buffers)
    assert filling.start == filling.filled == buffers[0][0]
    assert filling.stop == buffers[-1][0] + len(buffers[-1][1])
    reached = [filling.start, filling.start]
    while filling.filled < filling.stop:
        who = rng.randrange(2)
        stop = min(filling.stop, reached[who] + rng.randrange(300))
        stale = min(max(filling.filled, reached[who]), stop)
        filling.write(reached[who], bytes(stale - reached[who]) + data[stale:stop])
        reached[who] = stop
        assert filling.filled == max(reached)
    assert all(buffer == data[at : at + len(buffer)] for at, buffer in buffers)


def test_bad_buffers_and_writes_are_refused(module):
    for buffers in ([], [(-1, bytearray(1))], [(0, bytearray(2)), (1, bytearray(1))]):
        with pytest.raises(ValueError):
            module.Target(buffers)
    for buffer in (b"fixed", memoryview(bytearray(8))[::2]):
        with pytest.raises((TypeError, BufferError)):
            module.Target([(0, buffer)])
    filling = module.Target([(10, bytearray(4))])
    for offset, data in ((11, b"x"), (10, b"12345"), (-1, b"x")):
        with pytest.raises(ValueError):
            filling.write(offset, data)
    assert filling.filled == 10


def test_a_closed_target_has_let_go_of_its_buffers(module):
    buffer = bytearray(4)
    filling = module.Target([(0, buffer)])
    filling.write(0, b"ab")
    filling.close()
    filling.close()
    filling.write(2, b"cd")
    buffer.extend(b"!")
    assert (buffer, filling.filled, filling.closed) == (b"ab\0\0!", 2, True)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_nothing_is_written_after_a_close_and_a_child_does_not_wait(module):
    data = b"x" * (32 << 20)
    for _ in range(3):
        buffer = bytearray(len(data))
        filling = module.Target([(0, buffer)])
        writer = threading.Thread(target=filling.write, args=(0, data))
        writer.start()
        if (child := os.fork()) == 0:
            filling.close()
            os._exit(0)
        filling.close()
        buffer[-1:] = b"!"
        writer.join()
        assert buffer[-1:] == b"!"
        assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("size", [0, 1, 100_000, 5 << 20])
def test_bytes_are_built_in_place(module, size):
    data = random.Random(size).randbytes(size)

    def fill(view):
        module.prefer_huge_pages(view)
        module.copy_into(view, data)
        return size

    assert module.new_bytes(size, fill) == data
    assert module.new_bytes(size, lambda view: fill(view) // 2) == data[: size // 2]
    with pytest.raises(ValueError):
        module.new_bytes(size, lambda view: size + 1)
    with pytest.raises(ValueError):
        module.copy_into(bytearray(size + 1), data)


def test_a_view_that_escapes_stays_valid_and_cannot_change_the_bytes(module):
    escaped = []

    def fill(view):
        view[:] = b"a" * len(view)
        escaped.append(view[1:])
        if len(escaped) == 2:
            raise KeyboardInterrupt
        return len(view)

    built = module.new_bytes(1 << 20, fill)
    with pytest.raises(KeyboardInterrupt):
        module.new_bytes(1 << 20, fill)
    gc.collect()
    for view in escaped:
        assert view == b"a" * len(view)
        view[:] = bytes(len(view))
    assert built == b"a" * (1 << 20)
