"""A bucket that libraries reach by its URL alone, as a user's would be.

Import `bucket`, `stores` and `fresh_warmfs` into a test module. Keep to warmfs's own schemes:
given gs:// or s3://, several of the libraries would pass fsspec by and go to the real service.
"""

import os

import pytest
from fsspec.implementations.cached import SimpleCacheFileSystem

import warmfs
from tests.stores import fresh_warmfs, stores
from tests.support import ROOT

__all__ = ["bucket", "confined_children", "fresh_warmfs", "stores"]


@pytest.fixture(params=["gs", "s3"])
def bucket(request, stores, monkeypatch):
    store = stores(request.param)
    variable = {"gs": "STORAGE_EMULATOR_HOST", "s3": "AWS_ENDPOINT_URL"}[store.scheme]
    monkeypatch.setenv(variable, store.server.url)
    yield store
    warmfs.unregister()
    # One made for the same URL prefix would go on talking to this module's server.
    SimpleCacheFileSystem.clear_instance_cache()


def downloaded(store):
    """How much object data the store has sent since its log was cleared."""
    if store.scheme == "gs":
        return store.server.bytes_sent
    return sum(
        seen.sent
        for seen in store.server.log
        if seen.method == "GET" and "list-type" not in seen.query and seen.status in (200, 206)
    )


def cold_then_warm(store, read):
    """The results of two calls: one that has to download, and one that must not."""
    warmfs.clear_cache()
    store.requests()
    cold = read()
    assert downloaded(store) > 0
    store.requests()
    warm = read()
    assert downloaded(store) == 0
    return cold, warm


@pytest.fixture
def confined_children(tmp_path_factory, monkeypatch):
    """Keeps to loopback the Python processes that a library starts, and lets them import tests."""
    folder = tmp_path_factory.mktemp("site")
    (folder / "sitecustomize.py").write_text(
        "import sys\nfrom tests import loopback\nsys.addaudithook(loopback.refuse_other_hosts)\n"
    )
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(folder), str(ROOT)]))
