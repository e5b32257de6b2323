"""RamFileBlockCache on its own: TensorFlow's contract, without its weaknesses."""

import threading

import pytest

from tests.support import content, eventually, in_threads
from warmfs.cache import FetchState, RamFileBlockCache
from warmfs.errors import FileChangedError


class Files:
    """A fetcher that records its calls, and a clock."""

    def __init__(self, **files):
        self.files = files
        self.calls = []
        self.now = 1.0

    def __call__(self, name, offset, n):
        self.calls.append((name, offset, n))
        return self.files[name][offset : offset + n]

    def cache(self, block_size, max_bytes, max_staleness=0):
        return RamFileBlockCache(block_size, max_bytes, max_staleness, self, lambda: self.now)

    def take_offsets(self):
        calls, self.calls = self.calls, []
        return [offset for _, offset, _ in calls]


@pytest.mark.parametrize(("block_size", "max_bytes"), [(0, 0), (16, 0), (0, 32), (4, 16)])
def test_off_or_oversized_is_one_unchanged_fetch(block_size, max_bytes):
    files = Files(a=content(100))
    cache = files.cache(block_size, max_bytes)
    assert cache.read("a", 42, 17) == files.files["a"][42:59]
    assert cache.read("a", 42, 0) == b""
    assert files.calls == [("a", 42, 17)]
    assert cache.cache_size == 0


@pytest.mark.parametrize("block_size", [2, 3, 4])
def test_fetches_are_whole_aligned_blocks(block_size):
    files = Files(a=content(9))
    for offset in range(11):
        for n in range(1, 9):
            cache = files.cache(block_size, 3 * block_size + 4)
            assert cache.read("a", offset, n) == files.files["a"][offset : offset + n]
    assert {(offset % block_size, n) for _, offset, n in files.calls} == {(0, block_size)}


def test_blocks_read_twice_are_fetched_once():
    files = Files(a=content(256 * 16))
    cache = files.cache(16, 256 * 16)
    for _ in range(2):
        assert b"".join(cache.read("a", 16 * i, 16) for i in range(256)) == files.files["a"]
    assert len(files.calls) == 256


def test_a_short_block_is_the_end():
    files = Files(a=content(24))
    cache = files.cache(16, 64)
    assert cache.read("a", 28, 4) == b""
    assert cache.read("a", 16, 40) == files.files["a"][16:]
    assert files.take_offsets() == [16]
    assert cache.cache_size == 8


def test_a_short_block_before_a_cached_one_is_detected():
    files = Files(a=content(32))
    cache = files.cache(16, 64)
    cache.read("a", 16, 16)
    files.files["a"] = b"x"
    with pytest.raises(FileChangedError, match="inconsistent"):
        cache.read("a", 0, 16)
    assert cache.read("a", 0, 32) == b"x"


def test_least_recently_used_goes_first():
    files = Files(a=content(64))
    cache = files.cache(16, 32)
    for offset in (0, 16, 0, 32, 0, 16, 32):
        cache.read("a", offset, 1)
    assert files.take_offsets() == [0, 16, 32, 16, 32]


def test_tiny_files_cost_their_own_size():
    files = Files(**{str(i): b"abc" for i in range(100)})
    cache = files.cache(1024, 2048)
    for _ in range(2):
        assert all(cache.read(name, 0, 10) == b"abc" for name in files.files)
    assert (len(files.calls), cache.cache_size) == (100, 300)


def test_staleness_limit_of_two_refetches_every_three_seconds():
    files = Files(a=content(16))
    cache = files.cache(16, 32, max_staleness=2)
    for second in range(10):
        files.now = 1.0 + second
        cache.read("a", 0, 1)
        assert len(files.calls) == 1 + second // 3


@pytest.mark.slow
def test_the_sweep_drops_a_stale_file_whole_and_spares_others():
    files = Files(a=content(16), b=content(8))
    cache = files.cache(8, 64, max_staleness=1)
    cache.read("a", 0, 1)
    files.now += 1
    cache.read("b", 0, 1)
    cache.read("a", 8, 1)
    assert cache.cache_size == 24
    files.now += 1
    eventually(lambda: cache.cache_size == 8)
    assert cache.state("b", 0) is FetchState.FINISHED
    files.now += 1
    cache.prune()
    assert cache.cache_size == 0


def test_a_new_signature_drops_the_file():
    files = Files(a=content(16))
    cache = files.cache(16, 32)
    answers = []
    for signature in (123, 123, 321):
        answers.append(cache.validate_and_update_file_signature("a", signature))
        cache.read("a", 0, 1)
    assert (answers, len(files.calls)) == ([True, True, False], 2)


def test_signatures_do_not_pile_up(monkeypatch):
    monkeypatch.setattr("warmfs.cache._ram._MAX_SIGNATURES", 2)
    files = Files(a=b"1", b=b"2", c=b"3")
    cache = files.cache(16, 64)
    for name in "abc":
        cache.validate_and_update_file_signature(name, 1)
        cache.read(name, 0, 1)
    files.files["a"] = b"9"
    cache.validate_and_update_file_signature("a", 2)
    assert cache.read("a", 0, 1) == b"9"


def test_remove_file_and_flush():
    files = Files(a=content(16), b=content(16))
    cache = files.cache(8, 64)

    def fetched():
        files.calls.clear()
        cache.read("a", 0, 16), cache.read("b", 0, 16)
        return "".join(sorted(name for name, _, _ in files.calls))

    assert fetched() == "aabb"
    cache.remove_file("a")
    assert fetched() == "aa"
    cache.flush()
    assert cache.cache_size == 0
    assert fetched() == "aabb"


class Gate:
    """A fetcher that waits until it is opened, then plays a script of errors."""

    def __init__(self, *errors):
        self.errors = list(errors)
        self.open = threading.Event()
        self.calls = 0

    def __call__(self, name, offset, n):
        self.calls += 1
        self.open.wait()
        if self.errors:
            raise self.errors.pop(0)
        return b"x" * n


def read_together(cache, gate, readers):
    """Each reader's bytes or error, after all have been made to wait for one fetch."""

    def work(index):
        if index == readers:
            eventually(lambda: cache.state("a", 0) is FetchState.FETCHING)
            block = next(iter(cache._table))
            eventually(lambda: len(block.request._ended._waiters) == readers)
            return gate.open.set()
        try:
            return cache.read("a", 0, 4)
        except BaseException as error:
            return type(error)

    return in_threads(readers + 1, work)[:-1]


def test_many_readers_share_one_fetch():
    gate = Gate()
    assert read_together(RamFileBlockCache(8, 64, 0, gate), gate, 8) == [b"xxxx"] * 8
    assert gate.calls == 1


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_after_a_failure_the_waiters_retry_once_together(error):
    gate = Gate(error())
    cache = RamFileBlockCache(8, 64, 0, gate)
    results = read_together(cache, gate, 8)
    assert (results.count(error), results.count(b"xxxx"), gate.calls) == (1, 7, 2)
    cache._table.audit()


def test_errors_are_not_cached():
    gate = Gate(OSError("boom"))
    gate.open.set()
    cache = RamFileBlockCache(8, 64, 0, gate)
    with pytest.raises(OSError, match="boom"):
        cache.read("a", 0, 4)
    assert (cache.state("a", 0), cache.cache_size) == (None, 0)
    assert cache.read("a", 0, 4) == b"xxxx"


def test_the_blocks_of_one_read_load_at_once():
    barrier = threading.Barrier(4, timeout=20)

    def fetcher(name, offset, n):
        barrier.wait()
        return bytes([offset]) * n

    assert RamFileBlockCache(2, 64, 0, fetcher).read("a", 0, 8) == bytes([0, 0, 2, 2, 4, 4, 6, 6])


def test_memory_is_reserved_before_fetching_and_every_reader_progresses():
    gate = Gate()
    cache = RamFileBlockCache(8, 16, 0, gate)

    def work(index):
        if index < 6:
            return cache.read("a", 8 * index, 8)
        eventually(lambda: gate.calls == 6)
        size = cache.cache_size
        gate.open.set()
        return size

    assert in_threads(7, work) == [b"x" * 8] * 6 + [16]


def test_a_block_flushed_in_flight_is_served_but_not_kept():
    gate = Gate()
    cache = RamFileBlockCache(8, 64, 0, gate)

    def flush():
        eventually(lambda: gate.calls)
        cache.flush()
        gate.open.set()

    results = in_threads(2, lambda index: flush() if index else cache.read("a", 0, 4))
    assert (results[0], cache.cache_size) == (b"xxxx", 0)


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="max_bytes"):
        RamFileBlockCache(8, -1, 0, Files())
    with pytest.raises(ValueError, match="offset"):
        Files().cache(8, 8).read("a", -1, 1)
    with pytest.raises(ValueError, match="returned 9 bytes"):
        RamFileBlockCache(8, 8, 0, lambda *_: b"x" * 9).read("a", 0, 1)
