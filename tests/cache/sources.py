"""A source in memory whose fetches run only when a test says so, or at once."""

from warmfs._stats import Counters
from warmfs.cache._source import Source, Urgency


class Memory(Source):
    def __init__(self, name, data, version="1", backlog=None):
        """Jobs that no reader waits for go to `backlog`, if there is one."""
        super().__init__(name, version, len(data), Counters())
        self.data = data
        self.backlog = backlog
        self.requests = []
        self.fail_at = None

    def fetch(self, start, stop, receiver):
        self.requests.append((start, stop))
        for offset in range(start, stop, 1000):
            if self.fail_at is not None and offset >= self.fail_at:
                raise OSError("scripted")
            receiver.write(self.data[offset : min(offset + 1000, stop)])

    def schedule(self, job, urgency):
        if self.backlog is None or urgency is Urgency.NEEDED:
            job()
        else:
            self.backlog.append(job)

    @property
    def fetched(self):
        return sum(stop - start for start, stop in self.requests)
