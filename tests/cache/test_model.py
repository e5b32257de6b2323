"""The block cache against plain bytes, with its byte count audited after every step."""

from types import SimpleNamespace

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from tests.cache.sources import Memory, read
from tests.support import content
from warmfs.cache._arena import weight
from warmfs.cache._blocks import BlockCache
from warmfs.cache._policies.readahead import ReadAhead
from warmfs.cache._source import Priority, Range
from warmfs.cache._stream import Stream
from warmfs.cache._table import BlockTable

pytestmark = pytest.mark.slow

files = st.integers(0, 2)
offsets = st.integers(0, 12_000)


class Machine(RuleBasedStateMachine):
    @initialize(
        block=st.sampled_from([64, 500, 1024]),
        blocks=st.integers(1, 24),
        admission=st.booleans(),
        staleness=st.sampled_from([0, 5]),
    )
    def start(self, block, blocks, admission, staleness):
        self.now, self.writes, self.backlog = 0.0, 0, []
        self.table = BlockTable(weight(block) * blocks, admission)
        self.cache = BlockCache(self.table, block, staleness, lambda: self.now)
        self.cache._sweeper.start = lambda: None  # No thread: `tick` prunes instead.
        self.sources, self.streams = {}, {}
        for file, size in enumerate((10, 3000, 10_000)):
            self.overwrite(file, size)

    @rule(file=files, size=offsets)
    def overwrite(self, file, size):
        self.writes += 1
        data = content(size, self.writes)
        self.sources[file] = Memory(str(file), data, str(self.writes), self.backlog)
        self.reopen(file)

    @rule(file=files)
    def reopen(self, file):
        if file in self.streams:
            self.streams[file].close()
        self.streams[file] = Stream(ReadAhead(self.cache.block_size))

    def checked_read(self, source, start, size, stream=None, observer=None):
        if size > self.table.max_bytes or self.table.loading.weight or self.table.unread.weight:
            # Such a read may pass the cache by, and wait for jobs that nothing hurries.
            source.backlog = None
        try:
            data = read(self.cache, source, start, size, stream, observer)
        finally:
            source.backlog = self.backlog
        assert data == source.data[start : start + size]

    @rule(file=files, start=offsets, size=offsets, handle=st.booleans())
    def read(self, file, start, size, handle):
        self.checked_read(self.sources[file], start, size, self.streams[file] if handle else None)

    @rule(file=files, size=st.integers(1, 2000), count=st.integers(1, 8))
    def read_on(self, file, size, count):
        for _ in range(count):
            stream = self.streams[file]
            self.checked_read(self.sources[file], stream.read_ahead.end, size, stream)

    @rule(file=files, step=st.integers(100, 5000))
    def observe(self, file, step):
        source, seen = self.sources[file], []
        observer = SimpleNamespace(feed=lambda start, data, *_: seen.append((start, bytes(data))))
        for start in range(0, source.size, step):
            self.checked_read(source, start, step, None, observer)
        assert b"".join(data for _, data in seen) == source.data
        assert all(source.data.startswith(data, start) for start, data in seen)

    @rule(file=files, bounds=st.lists(offsets, min_size=2, max_size=8))
    def read_uncached(self, file, bounds):
        source, edges = self.sources[file], sorted(min(b, self.sources[file].size) for b in bounds)
        pairs = zip(edges[::2], edges[1::2], strict=False)
        ranges = [Range(source, a, b, memoryview(bytearray(b - a))) for a, b in pairs]
        before, source.backlog = {(block.key, block.index) for block in self.table}, None
        self.cache.read_ranges(ranges, cache=False)
        source.backlog = self.backlog
        assert [part.out for part in ranges] == [source.data[r.start : r.stop] for r in ranges]
        assert {(block.key, block.index) for block in self.table} <= before

    @rule(file=files, start=offsets, size=st.integers(1, 100))
    def peek(self, file, start, size):
        source = self.sources[file]
        assert self.cache.peek(source, start, size) in (None, source.data[start : start + size])

    @rule(file=files, start=offsets, size=offsets)
    def prefetch(self, file, start, size):
        stream = self.streams[file]
        self.cache.prefetch(
            self.sources[file], [(start, start + size)], Priority.READ_AHEAD, stream
        )

    @rule(index=st.integers(0, 100))
    def run_a_queued_fetch(self, index):
        if self.backlog:
            self.backlog.pop(index % len(self.backlog))()

    @rule(file=files, start=offsets)
    def fail(self, file, start):
        source = self.sources[file]
        self.cache.remove_file(source.file)
        source.fail_at = 0
        if start < source.size:
            with pytest.raises(OSError, match="scripted"):
                self.checked_read(source, start, 100)
        source.fail_at = None

    @rule(file=files)
    def remove(self, file):
        self.cache.remove_file(str(file))
        assert not self.cache.has(self.sources[file])

    @rule()
    def flush(self):
        self.cache.flush()
        assert self.table.weight == self.table.loading.weight

    @rule()
    def repair(self):
        self.table.repair()

    @rule(seconds=st.integers(1, 12))
    def tick(self, seconds):
        self.now += seconds
        self.cache.prune()

    @invariant()
    def audit(self):
        self.table.audit()

    def teardown(self):
        if hasattr(self, "backlog"):
            while self.backlog:
                self.backlog.pop()()
            assert self.table.loading.weight == 0


TestMachine = Machine.TestCase
TestMachine.settings = settings(
    max_examples=150, stateful_step_count=50, derandomize=True, deadline=None, database=None
)
