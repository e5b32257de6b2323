"""Keeps every test on loopback, and gives each a fresh warmfs."""

import pytest

from tests import loopback

loopback.enforce()


@pytest.fixture(autouse=True)
def fresh_warmfs():
    from tests.support import reset_warmfs

    yield
    reset_warmfs()


@pytest.fixture
def server():
    from warmfs.testing import GCSServer

    with GCSServer() as server:
        server.create_bucket("bucket")
        yield server


@pytest.fixture
def gcs_options(server):
    return {"token": "anon", "endpoint_url": server.url}


@pytest.fixture
def fs(gcs_options):
    import warmfs

    return warmfs.filesystem("gs", **gcs_options)
