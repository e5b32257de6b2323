"""Each fault gives an error that names the file, and the tensor if there is one."""

import io
import json
import struct
import zipfile

import numpy as np
import pytest
from safetensors.numpy import save

from tests.checkpoint import builders
from tests.checkpoint.builders import bundle, entry, header, raw_safetensors, table, weights
from warmfs import checkpoint
from warmfs.checkpoint import CheckpointError, _layout
from warmfs.errors import ChecksumError

SMALL = weights(0, 4, (6, 4))
SHARD = "model.data-00000-of-00001"
TINY_TORCH = (builders.FIXTURES / "tiny.pt").read_bytes()


def tensor(start=0, stop=8, shape=(2,), dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, stop]}


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


def zipped(name):
    with zipfile.ZipFile(out := io.BytesIO(), "w") as archive:
        archive.writestr(name, b"data")
    return out.getvalue()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "truncated"),
        (save(SMALL)[:40], "truncated: the header claims"),
        (save(SMALL)[:-1], "tensor 'layer3'.*truncated"),
        (save(SMALL) + b"\0", "1 of its bytes belong to no tensor"),
        (struct.pack("<Q", 2**60) + b"{}", "header claims .* the limit is"),
        (raw_safetensors(b"{nope"), "not valid JSON"),
        (raw_safetensors(b'{"\xff": 1}'), "not UTF-8"),
        (raw_safetensors(b"[" * 100_000), "not valid JSON"),
        (raw_safetensors([]), "not a JSON object"),
        (raw_safetensors({"__metadata__": 1}), "__metadata__"),
        (raw_safetensors(b'{"w": 1, "w": 2}'), "'w' appears more than once"),
        (raw_safetensors({"w": tensor(), "v": tensor(4, 12)}, bytes(16)), "'v'.*overlap.*'w'"),
        (raw_safetensors({"w": tensor(0, 2**50, [2**48])}, bytes(8)), "'w'.*out of range"),
        (raw_safetensors({"w": tensor(-8, 0)}, bytes(8)), "'w'.*out of range"),
        (raw_safetensors({"w": tensor(shape=[2**40])}, bytes(8)), "'w'.*do not fit"),
        (raw_safetensors({"w": tensor(shape=[-1, -2])}, bytes(8)), "'w'.*impossible"),
        (raw_safetensors({"w": tensor(0, 0, [0, 2**70])}), "'w'.*impossible"),
        (raw_safetensors({"w": tensor(0, 4, [1] * 33)}, bytes(4)), "'w'.*33 axes"),
        (raw_safetensors({"w": tensor(shape=[2.0])}, bytes(8)), "'w'.*expected a dtype"),
        (raw_safetensors({"w": None}), "'w'.*expected a dtype"),
        (raw_safetensors({"w": tensor(dtype="F128")}, bytes(8)), "'w'.*'F128' is unknown"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_safetensors(folder, data, message):
    with pytest.raises(CheckpointError, match=f"m.safetensors'.*{message}"):
        checkpoint.open(folder.put({"m.safetensors": data}))


@pytest.mark.parametrize(
    "shard", ["../x", "a/../../x", "/etc/x", "..\\x", "gs://other/x", "C:\\x", ".", "", "a\0", 3]
)
def test_a_shard_outside_the_folder_is_never_requested(bucket, server, shard):
    url = bucket.put({"m.index.json": json.dumps({"weight_map": {"w": shard}}).encode()})
    with pytest.raises(CheckpointError, match="m.index.json': tensor 'w'"):
        checkpoint.open(f"{url}/m.index.json")
    assert {request.name for request in server.requests} == {"run/m.index.json"}


@pytest.mark.parametrize("make", [builders.sharded_safetensors, bundle])
def test_a_missing_or_truncated_shard(store, make):
    files = make(SMALL, 2)
    shard = list(files)[1]
    data = files.pop(shard)
    with pytest.raises(FileNotFoundError, match=f"{shard}': tensor 'layer1'.*missing"):
        checkpoint.load(store.put(files))
    assert checkpoint.load(store.url, ["layer0"]).keys() == {"layer0"}
    with pytest.raises(CheckpointError, match=f"{shard}': tensor 'layer3'.*truncated"):
        checkpoint.load(store.put({shard: data[:-1]}))


def test_a_shard_without_its_tensor(folder):
    files = builders.sharded_safetensors(SMALL, 2)
    files["model-00002-of-00002.safetensors"] = save({"layer1": SMALL["layer1"]})
    with pytest.raises(CheckpointError, match="00002.safetensors': tensor 'layer3'.*not in this"):
        checkpoint.open(folder.put(files))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dtypes", "sliced", "objects"])
def test_a_flipped_bit_in_any_tensorflow_tensor_is_found(folder, name):
    files, expected = builders.fixture_files(name)
    good = checkpoint.open(f"{folder.put(files)}/{expected['prefix']}")
    parts = [(k, p) for k, e in good._layout.entries.items() for p in e.parts if p.size]
    assert len(parts) >= 5
    for key, part in parts:
        shard = part.file.rpartition("/")[2]
        folder.put(files | {shard: flipped(files[shard], part.offset + part.size - 1)})
        for read in (checkpoint.open(good.url).load, checkpoint.open(good.url).verify):
            with pytest.raises(ChecksumError, match=f"{shard}': tensor '{key}'"):
                read()


def test_a_flipped_bit_in_a_tensor_of_several_spans_is_found(folder):
    files = bundle({"w": np.zeros(20 << 20, "uint8")})
    with pytest.raises(ChecksumError, match="tensor 'w'"):
        checkpoint.load(folder.put(files | {SHARD: flipped(files[SHARD], 5)}))


INDEX = bundle(SMALL)["model.index"]


def index(head=None, **entries):
    return table({b"": head or header()} | {k.encode(): v for k, v in entries.items()})


def sliced(*boxes):
    return bundle({"w": np.zeros((4, 4), "uint8")}, boxes={"w": boxes})["model.index"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "truncated"),
        (INDEX[:-1], "truncated"),
        (INDEX[30:], "outside the file"),
        (flipped(INDEX, 20), "wrong checksum"),
        (table({b"w": entry([0])}), "no header"),
        (builders.table_of_blocks([builders.block([(b"b", b""), (b"a", b"")])]), "out of order"),
        (builders.table_of_blocks([b"\5\0\0" + bytes(4)]), "runs out of its block"),
        (builders.table_of_blocks([b""], 2), "unknown compression"),
        (builders.table_of_blocks([builders.varint(2**31)], 1), "claims .* the limit is"),
        (builders.table_of_blocks([b"\5\xff"], 1), "damaged"),
        (index(b"\x08\x01\x1a\x02\x10\x02"), "newer version"),
        (index(b"\x08\x01\x1a\x03\x1a\x01\x01"), "newer version"),
        (index(header(2**30)), "shards, and the limit"),
        (index(w=b"\xff"), "'w'.*damaged"),
        (index(w=entry([2], size=8, shard_id=1)), "'w'.*shard 1 of 1"),
        (index(w=entry([2], size=8, offset=-8)), "'w'.*out of range"),
        (index(w=entry([2**48], size=2**50)), "'w'.*out of range"),
        (index(w=entry([2**48], size=8)), "'w'.*do not fit"),
        (index(w=entry([2**48], dtype=7, size=8)), "'w'.*do not fit"),
        (index(w=entry([3], dtype=7, size=5)), "'w'.*lengths"),
        (index(w=entry([-1])), "'w'.*impossible"),
        (index(w=entry([1], dtype=99, size=1)), "'w'.*dtype 99 cannot be read"),
        (index(v=entry([2], size=8), w=entry([2], size=8, offset=4)), "'w'.*overlap.*'v'"),
        (index(w=entry([2], slices=[{"extent": [{}]}])), r"'w'.*\[0:2\] is missing"),
        (index(w=entry([2], slices=[{}])), "'w'.*0 axes, not 1"),
        (sliced([(0, 3), (0, 4)]), "'w'.*gap"),
        (sliced([(0, 3), (0, 4)], [(2, 1), (0, 4)]), "'w'.*overlap"),
        (sliced([(2, 3), (0, 4)]), "'w'.*outside the shape"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_tensorflow(folder, data, message):
    with pytest.raises(CheckpointError, match=rf"model\.(index|data.*)'.*{message}"):
        checkpoint.load(folder.put({"model.index": data, SHARD: bytes(16)}))


def test_keys_that_unfold_are_limited(folder, monkeypatch):
    monkeypatch.setattr(_layout, "MAX_INDEX_BYTES", 10_000)
    records = b"".join(builders.varint(n) + b"\1\0k" for n in range(200))
    with pytest.raises(CheckpointError, match="the limit is 10,000"):
        checkpoint.open(folder.put({"m.index": builders.table_of_blocks([records + bytes(4)])}))


def with_size(data, size):
    at = data.rindex(b"PK\1\2", 0, data.rindex(b"/data/0")) + 20
    return data[:at] + struct.pack("<II", size, size) + data[at + 8 :]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("m.ckpt", b"just some text", "unknown format.*just some text"),
        ("m.ckpt", b"", "unknown format.*empty"),
        ("m.h5", b"\x89HDF\r\n\x1a\n\0\0", "HDF5"),
        ("m.pt", b"\x80\x04\x95\0\0\0\0\0\0\0", "plain pickle"),
        ("m.keras", zipped("config.json"), "torch.save did not write it"),
        ("m.pt", TINY_TORCH[:-40], "truncated"),
        ("m.pt", with_size(TINY_TORCH, 2**31), "data/0' claims more bytes than it has"),
        ("config.json", b"{}", "unknown format.*weight_map"),
        (SHARD, bytes(100), "open its .index"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_files(store, name, data, message):
    with pytest.raises(CheckpointError, match=f"{name}'.*{message}"):
        checkpoint.open(f"{store.put({name: data})}/{name}")


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["notes.txt"], "no checkpoint among.*notes.txt"),
        (["a.safetensors", "b.safetensors"], "several checkpoints.*a.safetensors.*b.safetensors"),
        (["ckpt-1.index", "ckpt-2.index"], "several checkpoints"),
        (["model-00001-of-00002.safetensors"], "but not their index"),
        ([".metadata", "__0_0.distcp"], "torch.distributed.checkpoint.load"),
    ],
)
def test_folders_are_never_guessed_at(store, names, message):
    with pytest.raises(CheckpointError, match=f"run'.*{message}"):
        checkpoint.open(store.put(dict.fromkeys(names, save(SMALL))))


@pytest.mark.parametrize("name", ["m", "m/", "m.safetensors"])
def test_nothing_there(store, name):
    with pytest.raises(FileNotFoundError, match="run/m.*no such checkpoint"):
        checkpoint.open(f"{store.put({'other': b''})}/{name}")


def test_names_from_a_file_stay_text_in_errors(folder):
    data = raw_safetensors({"\x1b[2J\n" + "x" * 10_000: None})
    with pytest.raises(CheckpointError) as caught:
        checkpoint.open(folder.put({"m.safetensors": data}))
    assert str(caught.value).isprintable() and len(str(caught.value)) < 500
