import gc

import moto.s3.models
import pytest

from tests.signals.operations import PART
from tests.stores import stores  # noqa: F401
from warmfs._core.listing import partition
from warmfs._core.read import batch
from warmfs.front._fsspec import reading
from warmfs.plugins import _parts
from warmfs.testing._server import _xml_api


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(_parts, "BUFFER_SIZE", PART)
    monkeypatch.setattr(moto.s3.models, "S3_UPLOAD_PART_MIN_SIZE", PART)
    monkeypatch.setattr(_xml_api, "_MIN_PART_SIZE", PART)


@pytest.fixture(autouse=True)
def early_batches(monkeypatch):
    """Of the files in one call, the first two go the ordinary way and the rest to a batch."""
    monkeypatch.setattr(batch, "_TRIAL_FILES", 1)
    monkeypatch.setattr(batch, "_MAX_HANDED_BACK", 10)
    monkeypatch.setattr(reading, "_IN_FLIGHT", 1)


@pytest.fixture(autouse=True)
def early_parallel_listings(monkeypatch):
    monkeypatch.setattr(partition, "MIN_ENTRIES", 1)


@pytest.fixture(autouse=True)
def quick_collections():
    gc.freeze()
    yield
    gc.unfreeze()
