"""Drives a backend directly, as the layers above it do."""

import random
import time

from warmfs.filesystems.gcs import plugin
from warmfs.plugins import ListRequest, ReadRequest, Retry, WriteRequest
from warmfs.testing import GCSServer

MIB = 1 << 20
Backend = plugin.schemes["gs"]


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


class Collector:
    wanted = True

    def __init__(self):
        self.stat = None
        self.data = bytearray()

    def begin(self, stat):
        assert self.stat is None
        self.stat = stat

    def write(self, data):
        assert self.stat is not None
        self.data += data


def tidy_server():
    """For a fixture: a server that holds "b/k", and on which no write may leave litter."""
    with GCSServer() as server:
        server.put("b", "k", b"old")
        yield server
        assert server.open_uploads == []
        assert not [name for name in server.names("b") if ".warmfs" in name]


def connect(server, deadline=10, **options):
    backend = Backend(
        **{"token": "anon", "endpoint_url": server.url, "ca_bundle": server.ca_file, **options}
    )
    backend.retry = Retry(deadline, sleep=lambda seconds: time.sleep(min(seconds, 0.01)))
    return backend


def read(backend, path, start=0, stop=1 << 40, sink=None, **pins):
    sink = sink or Collector()
    backend.read(ReadRequest(path, start, stop, **pins), sink)
    return sink


def write(backend, path, data, mode="overwrite", if_version=None, **options):
    writer = backend.open_writer(WriteRequest(path, mode, if_version, options))
    try:
        for start in range(0, len(data), 3_000_001):
            writer.write(memoryview(data)[start : start + 3_000_001])
        writer.commit()
    except BaseException:
        writer.abort()
        raise


def listing(backend, path, **request):
    entries, token = [], None
    while True:
        page = backend.list(ListRequest(path, token=token, **request))
        entries += page.entries
        if (token := page.next_token) is None:
            return sorted(entries, key=lambda entry: (entry.path, entry.is_dir))


def kinds(server):
    return [request.kind for request in server.requests]
