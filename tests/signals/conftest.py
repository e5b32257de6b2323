import gc

import moto.s3.models
import pytest

from tests.signals.operations import PART
from tests.stores import stores  # noqa: F401
from warmfs.filesystems import _parts


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(_parts, "BUFFER_SIZE", PART)
    monkeypatch.setattr(moto.s3.models, "S3_UPLOAD_PART_MIN_SIZE", PART)


@pytest.fixture(autouse=True)
def quick_collections():
    gc.freeze()
    yield
    gc.unfreeze()
