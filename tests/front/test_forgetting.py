"""What a long-lived process has dropped, warmfs does not keep."""

import gc
import weakref

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem

import warmfs
from tests.support import eventually
from warmfs._util import memo
from warmfs.front._fsspec.instances import KEPT_INSTANCES
from warmfs.plugins._http import pool
from warmfs.testing import GCSServer


class Credentials:
    valid, token, expiry = True, "dummy", None

    def refresh(self, request):
        pass

    def apply(self, headers, token=None):
        headers["authorization"] = "Bearer dummy"


def wait_until_freed(references):
    def is_freed():
        gc.collect()
        return not any(reference() for reference in references)

    eventually(is_freed)


def make_others(server):
    for number in range(KEPT_INSTANCES):
        warmfs.filesystem("gs", token=f"other{number}", endpoint_url=server.url)


@pytest.mark.slow
def test_old_filesystems_leave_the_instance_cache_with_their_credentials(server):
    server.put("bucket", "a", b"data")
    token = Credentials()
    fs = warmfs.filesystem("gs", token=token, endpoint_url=server.url)
    assert fs.cat_file("bucket/a") == b"data" and fs.ls("bucket")
    fs.pipe_file("bucket/b", b"")
    cls, dropped = type(fs), [weakref.ref(each) for each in (fs, fs._store, token)]
    del fs, token
    make_others(server)
    wait_until_freed(dropped)
    assert len(cls._cache) == KEPT_INSTANCES


@pytest.mark.slow
def test_a_recent_filesystem_is_reused_though_nobody_holds_it(gcs_options):
    first = weakref.ref(warmfs.filesystem("gs", **gcs_options))
    gc.collect()
    assert warmfs.filesystem("gs", **gcs_options) is first()
    first().clear_instance_cache()
    wait_until_freed([first])


def test_a_transaction_still_catches_urls_after_many_other_filesystems(server, fs, gcs_options):
    with fs.transaction:
        make_others(server)
        with fsspec.open("warmgs://bucket/a", "wb", **gcs_options) as file:
            file.write(b"data")
        assert server.names("bucket") == []
    assert server.get("bucket", "a") == b"data"


def test_a_wrapper_does_not_keep_what_it_wrapped(tmp_path):
    (tmp_path / "a").write_bytes(b"data")
    inner = LocalFileSystem(skip_instance_cache=True)
    fs = warmfs.wrap(inner)
    assert fs.cat_file(tmp_path / "a") == b"data" and fs.ls(tmp_path)
    dropped = [weakref.ref(fs), weakref.ref(inner)]
    del fs, inner
    wait_until_freed(dropped)


def test_hosts_without_a_connection_are_forgotten(monkeypatch):
    monkeypatch.setattr(pool, "KEEP_SECONDS", -1)
    monkeypatch.setattr(pool.connections, "_sweep_at", 0)
    with GCSServer() as server:
        server.put("bucket", "a", b"data")
        assert warmfs.filesystem("gs", token="anon", endpoint_url=server.url).size("bucket/a") == 4
        eventually(
            lambda: all(route.origin != server.url for route in list(pool.connections._idle))
        )


def test_what_is_known_about_each_bucket_is_bounded(object_store, monkeypatch):
    monkeypatch.setattr(memo, "MAX_ENTRIES", 2)
    fs, buckets = object_store.fs, [f"{object_store.bucket}-{number}" for number in range(5)]
    for bucket in buckets:
        fs.mkdir(bucket)
        fs.pipe_file(f"{bucket}/folder/a", b"data")
        assert fs.cat_file(f"{bucket}/folder/a") == b"data"
        fs.rm(f"{bucket}/folder", recursive=True)
    tables = [each for each in _parts_of(fs._store.backend) if isinstance(each, dict | set)]
    counts = [sum(bucket in table for bucket in buckets) for table in tables]
    assert 1 <= max(counts) <= 2


def _parts_of(owner):
    """The attributes of an object, and of the objects of warmfs's among them."""
    found, queue = {}, [owner]
    while queue:
        for part in getattr(queue.pop(), "__dict__", {}).values():
            if id(part) not in found and type(part).__module__.startswith("warmfs."):
                queue.append(part)
            found[id(part)] = part
    return found.values()
