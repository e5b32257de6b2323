"""The traps that docs/libraries.md names are real, and its ways round them work.

If a library mends one, a test here fails: take that trap out of the manual.
"""

# ruff: noqa: F401, F811  # Tests take the imported fixtures as arguments.

import fsspec
import polars as pl
import pyarrow.dataset as ds
import pytest
import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint

import warmfs
from tests.heavy.consumers import bucket, fresh_warmfs, stores
from tests.heavy.test_training import Model, trainer
from warmfs.transformers import from_pretrained, save_pretrained


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_save_pretrained_writes_a_url_to_a_local_folder(bucket, tmp_path):
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1)
    model, url = transformers.GPT2LMHeadModel(config), bucket.url("model")
    model.save_pretrained(url)
    assert bucket.names() == []
    assert (tmp_path / url.replace("://", ":/") / "model.safetensors").is_file()
    # The mistake stays hidden on this machine, because transformers finds the same folder.
    assert type(model).from_pretrained(url).config.n_embd == 8

    save_pretrained(model, url)
    assert "model/model.safetensors" in bucket.names()
    assert torch.equal(from_pretrained(type(model), url).lm_head.weight, model.lm_head.weight)


def steps_trained(folder, epochs, ckpt_path):
    """Each epoch has two steps."""
    model, steps = Model(), []
    model.on_train_batch_start = lambda *_: steps.append(model.global_step)
    saver = ModelCheckpoint(folder, save_last=True, enable_version_counter=False)
    trainer(epochs, logger=False, callbacks=[saver]).fit(model, ckpt_path=ckpt_path)
    return steps


def test_lightning_finds_the_last_checkpoint_only_on_a_local_disk(bucket):
    steps_trained("local", 1, None)
    assert steps_trained("local", 2, "last") == [2, 3]

    steps_trained(bucket.url("run"), 1, None)
    assert "run/last.ckpt" in bucket.names()
    with pytest.warns(UserWarning, match="there is no last checkpoint available"):
        assert steps_trained(bucket.url("run"), 2, "last") == [0, 1, 2, 3]


def test_lightning_resumes_from_the_url_of_the_last_checkpoint(bucket):
    def fit(epochs):
        fs, path = fsspec.url_to_fs(last := bucket.url("run/last.ckpt"))
        return steps_trained(bucket.url("run"), epochs, last if fs.exists(path) else None)

    assert [fit(1), fit(2), fit(3)] == [[0, 1], [2, 3], [4, 5]]


def test_lightning_leaves_last_ckpt_behind_after_starting_afresh(bucket):
    for _ in range(2):
        saver = ModelCheckpoint(bucket.url("run"), save_last=True)
        trainer(1, logger=False, callbacks=[saver]).fit(Model())
    assert {"run/last.ckpt", "run/last-v1.ckpt"} <= set(bucket.names())


def test_polars_loses_partition_columns_without_hive_partitioning(bucket):
    for year in (2024, 2025):
        with warmfs.open(bucket.url(f"sales/year={year}/0.parquet"), "wb") as file:
            pl.DataFrame({"amount": [year % 10]}).write_parquet(file)

    def scan(**options):
        dataset = ds.dataset(bucket / "sales", filesystem=bucket.fs, **options)
        return pl.scan_pyarrow_dataset(dataset)

    assert scan().collect().to_dict(as_series=False) == {"amount": [4, 5]}
    with pytest.raises(pl.exceptions.ColumnNotFoundError):
        scan().filter(year=2025).collect()
    found = scan(partitioning="hive").filter(year=2025).collect()
    assert found.to_dicts() == [{"amount": 5, "year": 2025}]
