"""Checkpoints that real TensorFlow wrote; see fixtures/make_fixtures.py."""

import hashlib
import subprocess
import sys

import numpy as np
import pytest

from tests.checkpoint.builders import FIXTURES, assert_same, bundle, fixture_files, weights
from warmfs import checkpoint
from warmfs.checkpoint._tf_bundle import slice_key

NAMES = ["dtypes", "objects", "sliced", "sharded", "partitioned", "saved_model", "many_blocks"]


def digest(array):
    data = repr(array.tolist()).encode() if array.dtype == object else array.tobytes()
    return hashlib.sha256(data).hexdigest()[:16]


def state(path):
    return f'model_checkpoint_path: "{path}"\nall_model_checkpoint_paths: "{path}"\n'.encode()


@pytest.mark.parametrize("name", NAMES)
def test_lists_and_loads_what_tensorflow_saved(store, name):
    files, expected = fixture_files(name)
    prefix = f"{store.put(files)}/{expected['prefix']}"
    reader, loaded = checkpoint.open(prefix), checkpoint.load(prefix)
    assert reader.format == "tensorflow"
    assert loaded.keys() == reader.keys() == expected["tensors"].keys()
    for key, (type_name, shape, value) in expected["tensors"].items():
        assert (reader[key].type_name, list(reader[key].shape)) == (type_name, shape)
        assert (loaded[key].dtype, list(loaded[key].shape)) == (reader[key].dtype, shape)
        assert value in (digest(loaded[key]), None), key
    reader.verify()


def test_narrow_types_have_their_values():
    loaded = checkpoint.load(FIXTURES / "dtypes/all")
    for name in ("int4", "bfloat16", "float8_e4m3fn", "float4_e2m1fn", "qint8"):
        assert loaded[name].astype("float32").tolist() == [[0, -1, 2], [3, -4, 6]]
    assert loaded["int2"].astype("int8").tolist() == [[0, -1, 0], [1, -1, 0]]


def test_a_variant_comes_as_its_serialised_messages():
    reader = checkpoint.open(FIXTURES / "objects")
    [tensor] = [tensor for tensor in reader.values() if tensor.type_name == "variant"]
    assert all(b"tensorflow::Iterator" in element for element in tensor.read().flat)


def test_reader_calls():
    reader = checkpoint.open(FIXTURES / "dtypes/all.index")
    assert reader.get_variable_to_shape_map()["empty"] == [3, 0]
    assert reader.get_variable_to_dtype_map()["bfloat16"].name == "bfloat16"
    assert reader.has_tensor("größe/名前") and not reader.has_tensor("größe")
    assert type(reader.get_tensor("scalar")) is np.float32
    assert reader.get_tensor("text/scalar") == "café\0".encode()
    assert reader.get_tensor("text/matrix").tolist() == [[b"ab", b""], [b"\xff\0", b"x" * 300]]
    with pytest.raises(KeyError, match="no tensor 'matrix'; there is 'text/matrix'"):
        reader.get_tensor("matrix")
    listing = checkpoint.list_variables(FIXTURES / "partitioned")
    assert listing == [("axis0", [10, 7]), ("axis1", [10, 7])]


@pytest.mark.parametrize("name", ["grid", "columns", "words"])
@pytest.mark.parametrize("index", [1, np.s_[1:], np.s_[::-1, 1], np.s_[..., ::2], np.s_[2:2]])
def test_slices_of_a_partitioned_tensor(name, index):
    tensor = checkpoint.open(FIXTURES / "sliced/model")[name]
    assert tensor[index].tolist() == tensor.read()[index].tolist()


def test_slice_keys():
    assert slice_key(b"w", [(0, -1), (1, 2)]).hex() == "007700010102807f8182"
    assert (
        slice_key(b"\0\xff", [(63, 64), (8191, 8192)]).hex() == "0000ffff0000010102bfc040dfffe02000"
    )


@pytest.mark.parametrize("option", ["big_endian", "snappy"])
def test_rare_encodings(folder, option):
    tensors = {"real": np.arange(6, dtype="int32"), "complex": np.array(1 + 2j, "complex64")}
    url = folder.put(bundle(tensors, **{option: True}))
    assert_same(checkpoint.load(url), tensors)
    assert checkpoint.open(url)["real"][::-2].tolist() == [5, 3, 1]


@pytest.mark.parametrize("suffix", ["", "/", "/checkpoint", "/ckpt-2", "/ckpt-2.index"])
def test_every_way_to_name_a_checkpoint(store, suffix):
    url = store.put(fixture_files("objects")[0])
    assert checkpoint.load(url + suffix)["step/.ATTRIBUTES/VARIABLE_VALUE"] == 21


@pytest.mark.parametrize("suffix", ["", "/saved_model.pb", "/variables"])
def test_every_way_to_name_a_saved_model(store, suffix):
    url = store.put(fixture_files("saved_model")[0])
    assert checkpoint.load(url + suffix)["weight/.ATTRIBUTES/VARIABLE_VALUE"].shape == (3, 2)


@pytest.mark.parametrize(
    "text",
    [
        state("ckpt-1"),
        state("./ckpt-1"),
        state("/old/place/ckpt-1"),
        state("gs://old-bucket/place/ckpt-1"),
        state(r"C:\\old\\place\\ckpt-1"),
        state("relative/to/the/job/ckpt-1"),
        state("ckpt\\0551"),
        state("ckpt-1").replace(b"\n", b"\r\n"),
        b"# edited\r" + state("ckpt-1").replace(b"\n", b"\r"),
        b"\xef\xbb\xbf" + state("ckpt-1"),
        state("ckpt-1").decode().encode("utf-16"),
        b"a_later_field: 3\n" + state("ckpt-1"),
    ],
)
def test_the_state_file_decides_wherever_it_was_written(store, text):
    url = store.put(fixture_files("objects")[0] | {"checkpoint": text})
    assert checkpoint.latest_checkpoint(url) == f"{url}/ckpt-1"
    assert checkpoint.load(url)["step/.ATTRIBUTES/VARIABLE_VALUE"] == 10


def test_a_copied_folder_reads_its_own_files(store):
    original, copy = weights(1, 1, (2,)), weights(2, 1, (2,))
    files = {f"a/{name}": data for name, data in bundle(original).items()}
    files |= {f"b/{name}": data for name, data in bundle(copy).items()}
    files |= {f"{place}/checkpoint": state(f"{store.url}/a/model") for place in "abc"}
    url = store.put(files | {"d/checkpoint": state("../a/model")})
    assert_same(checkpoint.load(f"{url}/b"), copy)
    assert_same(checkpoint.load(f"{url}/c"), original)
    assert checkpoint.latest_checkpoint(f"{url}/d") == f"{url}/a/model"


def test_a_state_file_in_a_bucket_cannot_point_at_local_files(bucket):
    url = bucket.put({"checkpoint": state(FIXTURES / "objects/ckpt-1")})
    assert checkpoint.latest_checkpoint(url) is None
    with pytest.raises(FileNotFoundError, match="run/checkpoint.*ckpt-1.*missing"):
        checkpoint.open(url)


def test_latest_checkpoint_tells_absence_from_damage(store):
    assert checkpoint.latest_checkpoint(store.url) is None
    url = store.put({"checkpoint": b'model_checkpoint_path: "ckp'})
    with pytest.raises(checkpoint.CheckpointError, match="not a checkpoint state file"):
        checkpoint.latest_checkpoint(url)


def test_a_missing_extra_says_what_to_install():
    code = "import sys; sys.modules['ml_dtypes'] = None; import warmfs.checkpoint"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "needs ml_dtypes: pip install cramjam ml_dtypes numpy protobuf" in result.stderr
