"""Lightning's loggers and TensorBoard write to a bucket."""

# ruff: noqa: F401, F811  # Tests take the imported fixtures as arguments.

import threading

import pytest
import yaml
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter

import warmfs
from tests.heavy.consumers import bucket, fresh_warmfs, stores
from tests.heavy.test_training import Model, trainer
from tests.support import run_script
from warmfs.testing import Fault


class Tuned(Model):
    def __init__(self, rate=0.5):
        super().__init__()
        self.save_hyperparameters()


@pytest.fixture
def delayed():
    warmfs.configure(append_delay="10ms")
    yield
    warmfs.configure(append_delay=None)


@pytest.fixture
def gcs(stores, monkeypatch):
    """A bucket that allows one write a second to a name."""
    store = stores("gs")
    store.server.create_bucket(store.bucket, write_interval=1)
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", store.server.url)
    warmfs.filesystem("gs").clear_instance_cache()
    return store


def scalars(store, tag, folder):
    (events,) = (name for name in store.names() if "tfevents" in name)
    (folder / "tfevents").write_bytes(store.get(events))
    return [scalar.value for scalar in EventAccumulator(str(folder)).Reload().Scalars(tag)]


@pytest.mark.parametrize("logger", [CSVLogger, TensorBoardLogger])
def test_hyperparameters_are_saved(bucket, logger):
    trainer(1, logger=logger(bucket.url("logs"), "run"), enable_checkpointing=False).fit(Tuned())
    assert yaml.safe_load(bucket.get("logs/run/version_0/hparams.yaml")) == {"rate": 0.5}


def test_a_summary_writer_never_waits_for_an_append(gcs, delayed, tmp_path):
    gcs.server.inject(Fault(kind="compose", hang=(release := threading.Event())))
    with SummaryWriter(gcs.url("logs")) as writer:
        for step in range(300):
            writer.add_scalar("loss", step, step)
    assert not any(each.kind == "compose" and each.status == 200 for each in gcs.server.requests)
    release.set()
    warmfs.filesystem("gs").ls(gcs / "logs")
    assert scalars(gcs, "loss", tmp_path) == list(range(300))
    assert sum(each.kind == "compose" and each.status == 200 for each in gcs.server.requests) <= 2


def test_nor_does_lightning(gcs, delayed, tmp_path):
    gcs.server.inject(Fault(kind="compose", hang=(release := threading.Event())))
    logger = TensorBoardLogger(gcs.url("logs"), "run")
    trainer(15, logger=logger, enable_checkpointing=False).fit(Tuned())
    assert not any(each.kind == "compose" and each.status == 200 for each in gcs.server.requests)
    release.set()
    warmfs.filesystem("gs").find(gcs / "logs")
    assert scalars(gcs, "seen", tmp_path) == list(range(30))


def test_a_summary_writer_that_is_never_closed_loses_nothing_at_exit(gcs, tmp_path):
    script = """
    import sys
    from torch.utils.tensorboard import SummaryWriter
    writer = SummaryWriter(sys.argv[1])
    for step in range(100):
        writer.add_scalar("loss", step, step)
    """
    run_script(script, gcs.url("logs"), WARMFS_APPEND_DELAY="1h")
    assert scalars(gcs, "loss", tmp_path) == list(range(100))
