"""Hugging Face datasets, Lightning, torch and webdataset read and write through warmfs."""

# ruff: noqa: F401, F811  # Tests take the imported fixtures as arguments.

import csv
import io
import json

import datasets
import lightning
import pytest
import torch
import torch.distributed.checkpoint as dcp
import webdataset
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import warmfs
from tests.heavy.consumers import bucket, cold_then_warm, fresh_warmfs, stores
from tests.support import content

RECORDS = [{"id": index, "text": content(200, index).hex()} for index in range(2000)]


@pytest.fixture
def load_dataset(monkeypatch, tmp_path):
    # Otherwise each load is reported to the hub.
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(datasets.config, "DOWNLOADED_DATASETS_PATH", tmp_path / "downloads")

    def load(kind, pattern, **options):
        return datasets.load_dataset(
            kind, data_files=pattern, split="train", cache_dir=str(tmp_path), **options
        )

    return load


@pytest.mark.parametrize("kind", ["json", "parquet", "csv"])
def test_datasets_streams(bucket, load_dataset, kind):
    for index in range(2):
        shard = datasets.Dataset.from_list(RECORDS).shard(2, index)
        getattr(shard, f"to_{kind}")(bucket.url(f"d/{index}.{kind}"))

    def read():
        return list(load_dataset(kind, bucket.url(f"d/*.{kind}"), streaming=True))

    assert cold_then_warm(bucket, read) == (RECORDS, RECORDS)


def test_datasets_streams_compressed_files(bucket, load_dataset):
    with warmfs.open(bucket.url("d.jsonl.gz"), "wt", compression="gzip") as file:
        file.writelines(json.dumps(record) + "\n" for record in RECORDS)

    def read():
        return list(load_dataset("json", bucket.url("d.jsonl.gz"), streaming=True))

    assert cold_then_warm(bucket, read) == (RECORDS, RECORDS)


def test_datasets_downloads(bucket, load_dataset):
    bucket.put("d.json", json.dumps(RECORDS).encode())
    assert list(load_dataset("json", bucket.url("d.json"))) == RECORDS


def test_datasets_saves_and_loads(bucket):
    datasets.Dataset.from_list(RECORDS).save_to_disk(bucket.url("d"), num_shards=2)
    assert list(datasets.load_from_disk(bucket.url("d"), keep_in_memory=True)) == RECORDS


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch):
        self.log("seen", float(self.global_step))
        return self.layer(batch).square().mean()

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.ones(4, 4), batch_size=2)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def trainer(epochs, **options):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False}
    return lightning.Trainer(
        accelerator="cpu", max_epochs=epochs, log_every_n_steps=1, **quiet, **options
    )


def test_lightning_saves_prunes_and_resumes(bucket):
    def fit(epochs, **options):
        saver = ModelCheckpoint(bucket.url("ckpt"), "{epoch}", save_last=True)
        trainer(epochs, logger=False, callbacks=[saver]).fit(model := Model(), **options)
        return model

    model = fit(2)
    assert bucket.names() == ["ckpt/epoch=1.ckpt", "ckpt/last.ckpt"]
    loaded = Model.load_from_checkpoint(bucket.url("ckpt/last.ckpt"))
    assert torch.equal(loaded.layer.weight, model.layer.weight)

    fit(3, ckpt_path=bucket.url("ckpt/last.ckpt"))
    assert torch.load(io.BytesIO(bucket.get("ckpt/epoch=2.ckpt")))["global_step"] == 6


def test_lightning_does_not_swallow_a_refused_checkpoint(bucket):
    (run := trainer(1, logger=False, enable_checkpointing=False)).fit(Model())
    bucket.refuse(lambda method, name: method in ("PUT", "POST"))
    with pytest.raises(OSError, match=r"a\.ckpt"):
        run.save_checkpoint(bucket.url("a.ckpt"))


def test_lightning_loggers_keep_every_step(bucket, tmp_path):
    loggers = [
        CSVLogger(bucket.url("logs"), "csv", flush_logs_every_n_steps=1),
        TensorBoardLogger(bucket.url("logs"), "board"),
    ]
    trainer(2, logger=loggers, enable_checkpointing=False).fit(Model())

    rows = csv.DictReader(io.StringIO(bucket.get("logs/csv/version_0/metrics.csv").decode()))
    assert [float(row["seen"]) for row in rows] == [0, 1, 2, 3]
    (events,) = (name for name in bucket.names() if "tfevents" in name)
    (tmp_path / "tfevents").write_bytes(bucket.get(events))
    scalars = EventAccumulator(str(tmp_path)).Reload().Scalars("seen")
    assert [scalar.value for scalar in scalars] == [0, 1, 2, 3]
    assert CSVLogger(bucket.url("logs"), "csv").version == 1


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_torch_files_and_distributed_checkpoints(bucket):
    state = {"w": torch.arange(300_000.0), "b": torch.ones(3)}
    with warmfs.open(bucket.url("a.pt"), "wb") as file:
        torch.save(state, file)
    with warmfs.open(bucket.url("a.pt")) as file:
        torch.testing.assert_close(torch.load(file), state, rtol=0, atol=0)

    dcp.save(state, checkpoint_id=bucket.url("dcp"), no_dist=True)
    loaded = {name: torch.zeros_like(tensor) for name, tensor in state.items()}
    dcp.load(loaded, checkpoint_id=bucket.url("dcp"), no_dist=True)
    torch.testing.assert_close(loaded, state, rtol=0, atol=0)


def test_webdataset(bucket, monkeypatch):
    def gopen(url, mode, *_, **__):
        return warmfs.open(url, mode)

    monkeypatch.setitem(webdataset.gopen_schemes, f"warm{bucket.scheme}", gopen)
    samples = [(f"{index:03}", content(20_000, index)) for index in range(40)]
    for shard in range(2):
        with webdataset.TarWriter(bucket.url(f"{shard}.tar")) as writer:
            for key, data in samples[20 * shard : 20 * shard + 20]:
                writer.write({"__key__": key, "bin": data})

    dataset = webdataset.WebDataset(bucket.url("{0..1}.tar"), shardshuffle=False)
    dataset = dataset.to_tuple("__key__", "bin")
    assert cold_then_warm(bucket, lambda: list(dataset)) == (samples, samples)
