"""Keeps every test on loopback, and gives each a fresh warmfs."""

import gc
import os

import pytest

from tests import loopback

loopback.enforce()


def pytest_collection_finish():
    # A full garbage collection of the libraries and of thousands of tests takes most of a second.
    # The servers in this process would pause with it, and warmfs would hedge its requests.
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def fresh_warmfs():
    from tests.support import reset_warmfs

    environment = dict(os.environ)
    yield
    reset_warmfs()
    # `configure` puts back what it found, which may have been a test's own patch.
    for name in os.environ.keys() - environment.keys():
        if name.startswith("WARMFS_"):
            del os.environ[name]


@pytest.fixture
def server():
    from warmfs.testing import GCSServer

    with GCSServer() as server:
        server.create_bucket("bucket")
        yield server


@pytest.fixture
def s3():
    from tests.s3_server import S3Server

    with S3Server() as server:
        server.client.create_bucket(Bucket="bucket")
        yield server


@pytest.fixture
def gcs_options(server):
    return {"token": "anon", "endpoint_url": server.url}


@pytest.fixture
def fs(gcs_options):
    import warmfs

    return warmfs.filesystem("gs", **gcs_options)
