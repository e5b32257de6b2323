"""A source in memory whose fetches run only when a test says so, or at once."""

from warmfs._core.requests.scheduler import run_quietly
from warmfs._stats import Counters
from warmfs.cache._request import Request
from warmfs.cache._source import Priority, Range, Source


class Memory(Source):
    concurrency, timeout, step = 32, 60.0, 1000

    def __init__(self, name, data, version="1", backlog=None):
        """Jobs that no reader waits for go to `backlog`, if there is one."""
        super().__init__(name, f"{version}\0{name}", len(data), Counters())
        self.data = data
        self.backlog = backlog
        self.requests = []
        self.fail_at = None

    def fetch(self, receiver, priority=Priority.WAITING):
        target = receiver.target
        self.requests.append((target.filled, target.stop))
        for offset in range(target.filled, target.stop, self.step):
            self.before_step(offset)
            target.write(offset, self.data[offset : min(offset + self.step, target.stop)])
            receiver.progressed()

    def before_step(self, offset):
        if self.fail_at is not None and offset >= self.fail_at:
            raise OSError("scripted")

    def schedule(self, job, priority):
        if self.backlog is None or priority is Priority.WAITING:
            run_quietly(job)
        else:
            self.backlog.append(lambda: run_quietly(job))

    @property
    def fetched(self):
        return sum(stop - start for start, stop in self.requests)


def read(cache, source, start, size, stream=None, observer=None, **options):
    out = bytearray(max(min(size, source.size - start), 0))
    part = Range(source, start, start + len(out), memoryview(out), observer)
    cache.read_ranges([part], stream, **options)
    return bytes(out)


def receiver_for(source, start, stop):
    """A request for that range, and the buffer that it fills."""
    out = bytearray(stop - start)
    return Request(source, [(start, memoryview(out))], Priority.WAITING, None), out


def fetch_through(tier, source, start, stop):
    """The range, as a waiting reader gets it from the shared tier."""
    request, out = receiver_for(source, start, stop)
    tier.fetch(source, request, Priority.WAITING)
    return out
