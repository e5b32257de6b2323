"""A checkpoint that is saved again while it is read gives an error, never mixed weights."""

import pytest

import warmfs
from tests.checkpoint.builders import (
    assert_same,
    bundle,
    every_format,
    sharded_safetensors,
    weights,
)
from warmfs import checkpoint
from warmfs.errors import ChecksumError, FileChangedError
from warmfs.testing import Fault

OLD, NEW = weights(1), weights(2)


@pytest.mark.slow
@every_format
def test_a_save_before_any_one_request_of_a_load(bucket, server, make):
    old, new, refused = make(OLD), make(NEW), 0
    checkpoint.load(bucket.put(old))
    for turn in range(len(server.requests)):
        url = f"{bucket.url}/{turn}"
        bucket.put({f"{turn}/{name}": data for name, data in old.items()})
        saved = {f"{turn}/{name}": data for name, data in new.items()}
        server.inject(Fault(skip=turn, times=1, before=lambda _, saved=saved: bucket.put(saved)))
        try:
            loaded = checkpoint.load(url)
        except FileChangedError:
            refused += 1
            assert_same(checkpoint.load(url), NEW)
        else:
            assert_same(loaded, OLD if (loaded["layer0"] == OLD["layer0"]).all() else NEW)
        server.clear_faults()
    assert refused


@every_format
@pytest.mark.parametrize("index", [..., slice(100, 200)])
@pytest.mark.parametrize("name", ["layer2", "layer3"])
def test_a_save_between_two_reads(store, make, name, index):
    reader = checkpoint.open(store.put(make(OLD)))
    assert_same({"w": reader["layer0"][index]}, {"w": OLD["layer0"][index]})
    store.put(make(NEW))
    with pytest.raises(FileChangedError):
        reader[name][index]
    assert_same(checkpoint.load(store.url), NEW)


def test_a_shard_replaced_after_its_bytes_arrived(bucket, server):
    """The writer replaced one shard before the load, and is late with the other."""
    new = sharded_safetensors(NEW, 2)
    first, second, _ = new
    url = bucket.put(sharded_safetensors(OLD, 2) | {first: new[first]})
    server.inject(
        Fault(kind="stat", name=f"run/{second}", before=lambda _: bucket.put({second: new[second]}))
    )
    with pytest.raises(FileChangedError, match=second):
        checkpoint.load(url)


def test_a_cached_shard_is_not_mixed_with_a_newer_one(bucket):
    url = bucket.put(sharded_safetensors(OLD, 2))
    checkpoint.load(url, ["layer0"], cache=True)
    reader = checkpoint.open(bucket.put(sharded_safetensors(NEW, 2)))
    assert_same({name: tensor.read() for name, tensor in reader.items()}, NEW)


def test_tensorflow_shards_ahead_of_their_index(store):
    files = bundle(NEW, 2) | {"model.index": bundle(OLD, 2)["model.index"]}
    with pytest.raises(ChecksumError, match="another save"):
        checkpoint.load(store.put(files))


def test_a_later_tensorflow_save_leaves_an_open_one_readable(store):
    url = store.put(bundle(OLD) | {"checkpoint": b'model_checkpoint_path: "model"'})
    reader = checkpoint.open(url)
    store.put({"checkpoint": b'model_checkpoint_path: "model-2"'})
    reader.verify()
    assert_same(reader.load(), OLD)


@every_format
@pytest.mark.parametrize("shared", [False, True])
def test_a_load_just_after_anothers_save_gets_the_new_checkpoint(bucket, tmp_path, make, shared):
    warmfs.configure(stat_max_age="1h", shared=shared, shared_dir=tmp_path / "shared")
    assert_same(checkpoint.load(bucket.put(make(OLD))), OLD)
    assert_same(checkpoint.load(bucket.put(make(NEW))), NEW)


def test_a_shared_record_does_not_outrank_the_listing(bucket, tmp_path):
    warmfs.configure(stat_max_age="1h", shared=True, shared_dir=tmp_path / "shared")
    for seed in (1, 2):
        small = weights(seed, 1, (2, 2))
        assert_same(checkpoint.load(bucket.put(sharded_safetensors(small, 1))), small)


def test_a_folder_is_listed_afresh(bucket):
    warmfs.configure(stat_max_age="1h")
    assert_same(checkpoint.load(bucket.put(bundle(OLD))), OLD)
    assert_same(checkpoint.load(bucket.put(sharded_safetensors(NEW, 2))), NEW)
