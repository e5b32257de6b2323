"""Files that the safetensors library wrote, and the interface that all formats share."""

import json
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save

from tests.checkpoint.builders import assert_same, raw_safetensors, sharded_safetensors, weights
from warmfs import checkpoint

TYPES = """bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 complex64
bfloat16 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu"""
SMALL = weights(0, 5, (6, 4))


def test_every_type_with_metadata(store):
    values = np.array([[1, 2, 4], [8, 16, 1]])
    tensors = {name: values.astype(getattr(ml_dtypes, name, name)) for name in TYPES.split()}
    tensors |= {"scalar": np.array(2.5), "empty": np.zeros((2, 0)), "名 前/\n": np.ones(1)}
    url = store.put({"m.safetensors": save(tensors, {"step": "7"})}) + "/m.safetensors"
    loaded, reader = checkpoint.load(url), checkpoint.open(url)
    assert_same(loaded, tensors)
    assert all(array.flags.writeable and array.flags.aligned for array in loaded.values())
    assert (reader.format, reader.url, reader.metadata) == ("safetensors", url, {"step": "7"})
    assert {name: (t.dtype, t.shape, t.nbytes) for name, t in reader.items()} == {
        name: (array.dtype, array.shape, array.nbytes) for name, array in tensors.items()
    }


def test_packed_types(folder):
    header = {
        "four": {"dtype": "F4", "shape": [2, 2], "data_offsets": [0, 2]},
        "six": {"dtype": "F6_E2M3", "shape": [4], "data_offsets": [2, 5]},
    }
    reader = checkpoint.open(folder.put({"m.safetensors": raw_safetensors(header, b"\x21\x43...")}))
    assert reader["four"].type_name == "float4_e2m1fn_x2"
    assert reader["four"].read().tolist() == [[0x21], [0x43]]
    with pytest.raises(checkpoint.CheckpointError, match="'six': the type F6_E2M3 cannot be read"):
        reader.load()


@pytest.mark.parametrize("suffix", ["", "/", "/model.safetensors.index.json"])
def test_sharded(store, suffix):
    url = store.put(sharded_safetensors(SMALL, 3) | {"config.json": b"{}"}) + suffix
    assert_same(checkpoint.load(url), SMALL)
    assert checkpoint.open(url).metadata == {"total_size": 1, "format": "pt"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_saved_on_windows(folder, encoding):
    files = sharded_safetensors(SMALL, 2)
    text = files["model.safetensors.index.json"].decode().replace("\n", "\r\n")
    files["model.safetensors.index.json"] = text.encode(encoding)
    assert_same(checkpoint.load(folder.put(files)), SMALL)


def test_the_index_decides_between_shards_and_may_name_subfolders(store):
    index = {"weight_map": {"a": "./sub/1", "b": "2"}}
    files = {"sub/1": save({"a": np.array(1), "b": np.array(0)}), "2": save({"b": np.array(2)})}
    url = store.put(files | {"x.index.json": json.dumps(index).encode()})
    assert checkpoint.load(f"{url}/x.index.json") == {"a": 1, "b": 2}


@pytest.mark.parametrize("name", ["weights", "last.ckpt", "checkpoint", "m.bin", "a b#?%20[1]*"])
def test_the_content_tells_the_format(store, name):
    assert_same(checkpoint.load(f"{store.put({name: save(SMALL)})}/{name}"), SMALL)


@pytest.mark.parametrize("name", ["model.safetensors", "adapter_model.safetensors"])
def test_a_models_folder(store, name):
    url = store.put({name: save(SMALL), "config.json": b"{}", "._x.safetensors": b"", "a/b": b""})
    assert_same(checkpoint.load(url), SMALL)


def test_local_spellings(folder, tmp_path, monkeypatch):
    url = folder.put(sharded_safetensors(SMALL, 2))
    monkeypatch.chdir(tmp_path)
    for spelling in ("run", "./run/", tmp_path / "run", f"file://{url}", f"warmfile://{url}"):
        assert_same(checkpoint.load(spelling), SMALL)


def test_storage_options(server, gcs_options):
    server.put("bucket", "model.safetensors", save(SMALL))
    assert_same(checkpoint.load("warmgs://bucket", storage_options=gcs_options), SMALL)


@pytest.mark.parametrize("count", [1, 3])
def test_selections(folder, count):
    url = folder.put(sharded_safetensors(SMALL, count))
    two = {name: SMALL[name] for name in ("layer3", "layer1")}
    assert list(checkpoint.load(url, ["layer3", "layer1"])) == ["layer3", "layer1"]
    assert_same(checkpoint.load(url, iter(two)), two)
    assert_same(checkpoint.load(url, lambda name: name[-1] in "13"), two)
    assert_same(checkpoint.load(url, "layer2"), {"layer2": SMALL["layer2"]})
    assert checkpoint.load(url, []) == {}
    rows = checkpoint.load(url, {"layer0": np.s_[2:4], "layer4": ...})
    assert_same(rows, {"layer0": SMALL["layer0"][2:4], "layer4": SMALL["layer4"]})
    with pytest.raises(KeyError, match="no tensor 'layer9'"):
        checkpoint.load(url, ["layer0", "layer9"])


@pytest.mark.parametrize(
    ("index", "error"),
    [(6, IndexError), (-7, IndexError), ((0, 0, 0), IndexError), ((..., ...), IndexError),
     ([0, 1], TypeError), (np.arange(2), TypeError), (True, TypeError), (np.s_[::0], ValueError)],
)  # fmt: skip
def test_bad_indices_name_the_tensor(folder, index, error):
    reader = checkpoint.open(folder.put({"m.safetensors": save(SMALL)}))
    with pytest.raises(error, match="tensor 'layer0'"):
        reader["layer0"][index]


def test_a_reader_pickles_and_threads_share_it(store):
    with checkpoint.open(store.put(sharded_safetensors(SMALL, 3))) as reader:
        copy = pickle.loads(pickle.dumps(reader))
    with ThreadPoolExecutor(4) as pool:
        assert_same(dict(zip(copy, pool.map(np.asarray, copy.values()), strict=True)), SMALL)


def test_the_progress_bar_is_optional_and_ends_full(folder, capsys):
    url = folder.put({"m.safetensors": save(SMALL)})
    checkpoint.load(url)
    assert capsys.readouterr().err == ""
    checkpoint.load(url, {"layer0": np.s_[:, ::2], "layer1": ...}, progress=True)
    assert "144/144" in capsys.readouterr().err


def test_frameworks_are_checked_before_any_request(bucket, server, monkeypatch):
    with pytest.raises(ValueError, match="'numpy' or 'torch', not 'jax'"):
        checkpoint.load(bucket.url, framework="jax")
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ModuleNotFoundError, match="pip install torch"):
        checkpoint.load(bucket.url, framework="torch")
    assert server.requests == []
