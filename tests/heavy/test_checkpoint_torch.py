"""PyTorch's files and tensors, against torch itself."""

# ruff: noqa: F811  # Tests take the imported fixture as an argument.

import argparse
import io
import json
import os
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch

import warmfs
from tests.checkpoint.builders import FIXTURES
from tests.checkpoint.conftest import bucket  # noqa: F401
from warmfs import checkpoint
from warmfs.errors import ChecksumError, FileChangedError

TYPES = """bool uint8 int8 int16 int32 int64 uint16 uint32 uint64 float16 bfloat16 float32 float64
complex64 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu"""


def saved(value, **options):
    torch.save(value, out := io.BytesIO(), **options)
    return out.getvalue()


def rezipped(data, compression):
    with zipfile.ZipFile(out := io.BytesIO(), "w", compression) as copy:
        archive = zipfile.ZipFile(io.BytesIO(data))
        for name in archive.namelist():
            copy.writestr(name, archive.read(name))
    return out.getvalue()


def without_checksums(value):
    torch.serialization.set_crc32_options(False)
    try:
        return saved(value)
    finally:
        torch.serialization.set_crc32_options(True)


def raw(tensor):
    flat = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach()).reshape(-1)
    return flat.view(torch.uint8).numpy().tobytes()


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape), name
        assert raw(found[name]) == raw(tensor), name


def every_type():
    tensors = {n: torch.tensor([[1, 2], [4, 8]]).to(getattr(torch, n)) for n in TYPES.split()}
    return tensors | {"scalar": torch.tensor(2.0).bfloat16(), "empty": torch.zeros(0, 3).bfloat16()}


def model(seed=0):
    generator = torch.Generator().manual_seed(seed)
    return {f"layer{n}": torch.rand(256, 1024, generator=generator) for n in range(8)}


def views():
    base = torch.arange(120.0).reshape(4, 5, 6)
    return {
        "base": base,
        "tied": base,
        "rows": base[1:3],
        "permuted": base.clone().permute(2, 0, 1),
        "stepped": base[:, ::2, 1],
        "expanded": torch.arange(3).expand(4, 3),
        "parameter": torch.nn.Parameter(torch.ones(2, 2)),
        "wide": torch.tensor([[1j, 2], [3, 4j]], dtype=torch.complex128),
    }


@pytest.mark.parametrize(
    "write",
    [
        saved,
        without_checksums,
        lambda value: rezipped(saved(value), zipfile.ZIP_STORED),
        lambda value: rezipped(saved(value), zipfile.ZIP_DEFLATED),
    ],
)
def test_torch_save_files(bucket, write):
    tensors = every_type() | views()
    url = bucket.put({"m.pt": write(tensors)})
    assert_same(checkpoint.load(url, framework="torch"), tensors)
    arrays, reader = checkpoint.load(url), checkpoint.open(url, framework="torch")
    assert {n: a.tobytes() for n, a in arrays.items()} == {n: raw(t) for n, t in tensors.items()}
    assert arrays["bfloat16"].dtype.name == "bfloat16"
    for name in views():
        assert reader[name][1:, ::-2].tolist() == arrays[name][1:, ::-2].tolist()
    reader["base"].read().zero_()
    assert reader["base"].read().equal(tensors["base"])
    reader.verify()


def test_the_format_from_before_zip(bucket):
    url = bucket.put({"pytorch_model.bin": saved(views(), _use_new_zipfile_serialization=False)})
    assert_same(checkpoint.load(url, framework="torch"), views())


def test_tied_weights_stay_one_tensor(bucket, server):
    weight = model()["layer0"]
    loaded = checkpoint.load(bucket.put({"m.pt": saved({"a": weight, "b": weight})}))
    assert loaded["a"] is loaded["b"]
    assert server.bytes_sent < 1.3 * weight.nbytes


def test_nested_values_get_dotted_names(bucket):
    one = torch.ones(1)
    state = {
        "epoch": 3,
        "model": {"fc.w": one},
        "optimizers": [{"state": {0: one}, "betas": (1, 2)}],
    }
    reader = checkpoint.open(bucket.put({"last.ckpt": saved(state)}) + "/last.ckpt")
    assert list(reader) == ["model.fc.w", "optimizers.0.state.0"]
    assert (reader.format, reader.metadata) == ("torch", {"epoch": 3, "optimizers.0.betas": (1, 2)})


def test_values_that_cannot_be_named(bucket):
    loop = []
    loop.append(loop)
    clash = {"a.b": torch.ones(1), "a": {"b": torch.ones(1)}}
    url = bucket.put({"loop.pt": saved(loop), "clash.pt": saved(clash)})
    with pytest.raises(checkpoint.CheckpointError, match="loop.pt'.*nest"):
        checkpoint.open(f"{url}/loop.pt")
    with pytest.raises(checkpoint.CheckpointError, match="clash.pt': tensor 'a.b'"):
        checkpoint.open(f"{url}/clash.pt")


class Slotted:
    __slots__ = ("mean", "unset")


@pytest.mark.parametrize("lazily", [True, False])
def test_tensors_in_allow_listed_objects_are_returned(bucket, lazily):
    slotted, plain = Slotted(), argparse.Namespace(rate=0.1)
    slotted.mean = torch.arange(3.0)
    holder = argparse.Namespace(decay=0.9, shadow=torch.ones(2), inner=[plain, slotted])
    data = saved({"ema": holder, "arguments": plain}, _use_new_zipfile_serialization=lazily)
    with torch.serialization.safe_globals([argparse.Namespace, Slotted]):
        reader = checkpoint.open(bucket.put({"m.pt": data}), framework="torch")
    assert_same(reader.load(), {"ema.shadow": holder.shadow, "ema.inner.1.mean": slotted.mean})
    assert reader.metadata == {"ema.decay": 0.9, "ema.inner.0": plain, "arguments": plain}


@pytest.mark.parametrize("hide", [lambda tensor: {tensor}, lambda tensor: {tensor: 1}])
def test_a_tensor_without_a_name_is_an_error(bucket, hide):
    with pytest.raises(checkpoint.CheckpointError, match="'place': a tensor in a .* has no name"):
        checkpoint.open(bucket.put({"m.pt": saved({"place": hide(torch.ones(1))})}))


@pytest.mark.filterwarnings("ignore:TypedStorage")
def test_a_bare_storage_has_its_data(bucket):
    data = saved({"raw": torch.arange(3, dtype=torch.uint8).untyped_storage()})
    assert checkpoint.open(bucket.put({"m.pt": data})).metadata["raw"].tolist() == [0, 1, 2]


def test_names_are_bounded_by_the_files_size(bucket):
    value = torch.ones(1)
    for _ in range(20):
        value = {"a" * 200: value, "b" * 200: value}
    data = saved(value)
    assert len(data) < 10_000
    with pytest.raises(checkpoint.CheckpointError, match="names unfold to over"):
        checkpoint.open(bucket.put({"m.pt": data}))


@pytest.mark.parametrize("lazily", [True, False])
def test_views_are_bounded_by_the_files_size(bucket, lazily):
    state = {"vast": torch.ones(1).expand(1 << 20, 1 << 20), "mask": torch.ones(1).expand(99, 99)}
    url = bucket.put({"m.pt": saved(state, _use_new_zipfile_serialization=lazily)})
    reader = checkpoint.open(url)
    with pytest.raises(checkpoint.CheckpointError, match="'vast': views unfold its"):
        reader.load()
    assert (reader["mask"].read().sum(), reader["vast"][5, :7].tolist()) == (99 * 99, [1] * 7)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "dense"),
    [
        (torch.Tensor.to_sparse, torch.Tensor.to_dense),
        (lambda t: torch.quantize_per_tensor(t, 0.5, 0, torch.qint8), torch.dequantize),
    ],
)
def test_sparse_and_quantized_tensors_come_only_as_torch(bucket, make, dense):
    url = bucket.put({"m.pt": saved({"w": make(torch.eye(3))})})
    assert dense(checkpoint.load(url, framework="torch")["w"]).equal(torch.eye(3))
    with pytest.raises(checkpoint.CheckpointError, match="'w'.*framework='torch'"):
        checkpoint.load(url)


def test_a_lazy_conjugate_keeps_its_value(bucket):
    url = bucket.put({"m.pt": saved({"w": torch.tensor([1 + 2j]).conj()})})
    assert checkpoint.load(url)["w"].tolist() == [1 - 2j]


@pytest.mark.parametrize("as_zip", [True, False])
def test_no_pickle_runs_code(bucket, tmp_path, monkeypatch, as_zip):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    url = bucket.put({"m.pt": saved({"w": Trap()}, _use_new_zipfile_serialization=as_zip)})
    with pytest.raises(checkpoint.CheckpointError, match="m.pt'.*weights_only.*mkdir"):
        checkpoint.load(url)
    assert not (tmp_path / "ran").exists()


def test_listing_and_rows_fetch_little(bucket, server):
    reader = checkpoint.open(bucket.put({"m.pt": saved(model())}) + "/m.pt", framework="torch")
    assert reader["layer3"].shape == (256, 1024)
    assert len(server.requests) <= 3 and server.bytes_sent <= 600_000
    server.clear_log()
    assert reader["layer3"][10:12].equal(model()["layer3"][10:12])
    assert (len(server.requests), server.bytes_sent) == (1, 8192)
    bucket.put({"m.pt": saved(model(1))})
    with pytest.raises(FileChangedError):
        reader.load()


def test_a_flipped_bit_names_the_tensor(bucket):
    data = bytearray(saved(model()))
    data[data.index(raw(model()["layer5"])[:64])] ^= 1
    reader = checkpoint.open(bucket.put({"m.pt": data}))
    for read in (reader.load, reader.verify):
        with pytest.raises(ChecksumError, match="m.pt': tensor 'layer5'"):
            read()


def test_sharded_bin_files(bucket):
    tensors = model()
    files = {f"{name}.bin": saved({name: tensor}) for name, tensor in tensors.items()}
    index = json.dumps({"weight_map": {name: f"{name}.bin" for name in tensors}}).encode()
    url = bucket.put(files | {"pytorch_model.bin.index.json": index})
    assert_same(checkpoint.load(url, framework="torch"), tensors)


def test_safetensors_as_torch_tensors(bucket):
    packed = torch.tensor([[0x21, 0x43]], dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    tensors = every_type() | model()
    url = bucket.put({"m.safetensors": safetensors.torch.save(tensors | {"packed": packed})})
    loaded = checkpoint.load(url, framework="torch")
    found = loaded.pop("packed")
    assert (found.dtype, found.view(torch.uint8).tolist()) == (packed.dtype, [[0x21, 0x43]])
    assert_same(loaded, tensors)


def test_tensorflow_as_torch_tensors():
    reader = checkpoint.open(FIXTURES / "dtypes/all", framework="torch")
    assert reader.get_tensor("bfloat16").equal(torch.tensor([[0, -1, 2], [3, -4, 6]]).bfloat16())
    assert reader.get_tensor("qint8").dtype == torch.int8
    assert isinstance(reader.get_tensor("text/matrix"), np.ndarray)
    with pytest.raises(checkpoint.CheckpointError, match="'int4': torch has no type int4"):
        reader.get_tensor("int4")


def test_torch_tensors_are_not_copies(bucket, monkeypatch):
    arrays, allocate = [], checkpoint._fetch.allocate
    monkeypatch.setattr(
        checkpoint._fetch, "allocate", lambda s: arrays.extend(a := allocate(s)) or a
    )
    url = bucket.put({"m.safetensors": safetensors.torch.save({"w": torch.ones(9).bfloat16()})})
    assert checkpoint.load(url, framework="torch")["w"].data_ptr() == arrays[0].ctypes.data


def test_torch_save_and_load_on_a_handle(bucket, server):
    with warmfs.open(f"{bucket.url}/m.pt", "wb") as file:
        torch.save(model(), file)
    stored = server.get("bucket", "run/m.pt")
    assert_same(torch.load(io.BytesIO(stored)), model())
    url = bucket.put({"cold.pt": stored})
    with warmfs.open(f"{url}/cold.pt", "rb") as file:
        assert_same(torch.load(file, weights_only=True), model())
    assert server.bytes_sent <= 1.05 * len(stored)
    assert len(server.requests) <= 30


RANK = """
import os, sys
from tests import loopback

loopback.enforce()
os.environ.update(loopback.ORIGINAL_ENVIRONMENT)  # The test's, with its warmfs settings.
rank, rendezvous, endpoint = int(sys.argv[1]), sys.argv[2], sys.argv[3]
os.environ["STORAGE_EMULATOR_HOST"] = endpoint

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

dist.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=2)
mesh = init_device_mesh("cpu", (2,))
whole = torch.arange(1024 * 1024.0).reshape(1024, 1024)
for step, url in enumerate(sys.argv[4:], 1):
    state = {"w": distribute_tensor(whole * step, mesh, [Shard(0)]), "step": step}
    dcp.save(state, checkpoint_id=url)
    state = {"w": distribute_tensor(torch.zeros_like(whole), mesh, [Shard(1)]), "step": 0}
    dcp.load(state, checkpoint_id=url)
    assert state["step"] == step and state["w"].full_tensor().equal(whole * step)
    dist.barrier()
dist.destroy_process_group()
"""


@pytest.mark.parametrize(
    "folders",
    [["1", "2"], ["1", "1"]],
    ids=["new names", "replaced at once"],
)
def test_distributed_checkpoint_by_url_with_two_ranks(server, tmp_path, folders):
    arguments = [tmp_path / "rendezvous", server.url, *(f"warmgs://bucket/{f}" for f in folders)]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", RANK, str(rank), *arguments],
            env=environment,
            cwd=FIXTURES.parents[2],
        )
        for rank in range(2)
    ]
    try:
        assert [rank.wait(120) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    assert server.names("bucket") == [
        f"{folder}/{name}"
        for folder in sorted(set(folders))
        for name in (".metadata", "__0_0.distcp", "__1_0.distcp")
    ]
