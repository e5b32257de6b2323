"""What goes over the wire, and how much memory it takes."""

import os
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save

from tests.checkpoint.builders import (
    assert_same,
    bundle,
    fixture_files,
    sharded_safetensors,
    weights,
)
from warmfs import checkpoint
from warmfs.errors import ChecksumError
from warmfs.testing import Fault

BLOCK = 256 << 10
MIB = 1 << 20
TENSORS = weights(0, 8) | {"small": np.arange(100, dtype="int16")}
STATE = {"checkpoint": b'model_checkpoint_path: "model"\n'}
SINGLE = {"model.safetensors": save(TENSORS)}
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

every_format = pytest.mark.parametrize(
    "files",
    [SINGLE, sharded_safetensors(TENSORS, 3), bundle(TENSORS, 3)],
    ids=["safetensors", "sharded", "tensorflow"],
)


@pytest.mark.parametrize(
    ("files", "suffix", "requests"),
    [
        (SINGLE, "/model.safetensors", 1),
        (SINGLE, "", 3),
        (sharded_safetensors(TENSORS, 3), "/model.safetensors.index.json", 4),
        (bundle(TENSORS, 3), "/model", 1),
        (bundle(TENSORS), "/model.index", 1),
        (bundle(TENSORS) | STATE, "", 4),
        (bundle(TENSORS) | STATE, "/", 3),
    ],
)
def test_listing_then_one_small_tensor(bucket, server, files, suffix, requests):
    reader = checkpoint.open(bucket.put(files) + suffix)
    assert reader.get_variable_to_shape_map()["small"] == [100]
    assert len(server.requests) == requests
    assert all(request.span[1] <= BLOCK for request in server.requests if request.span)
    server.clear_log()
    assert reader["small"].read().tolist() == list(range(100))
    assert len(server.requests) == 1 and server.bytes_sent <= BLOCK


def test_an_index_of_many_blocks_takes_two_requests(bucket, server):
    files, _ = fixture_files("many_blocks")
    assert len(files["model.index"]) > 2 * BLOCK
    assert len(checkpoint.open(f"{bucket.put(files)}/model")) == 300
    assert len(server.requests) == 2


@every_format
def test_a_load_fetches_each_byte_once_and_caches_on_request(bucket, server, files):
    url, size = bucket.put(files), sum(map(len, files.values()))
    assert_same(checkpoint.load(url), TENSORS)
    assert server.bytes_sent == size
    server.clear_log()
    checkpoint.load(url, cache=True)
    assert server.bytes_sent >= size - 4 * BLOCK
    server.clear_log()
    assert_same(checkpoint.load(url), TENSORS)
    assert server.bytes_sent == 0


@pytest.mark.parametrize("make", [lambda tensors: {"m.safetensors": save(tensors)}, bundle])
def test_small_neighbours_share_requests(bucket, server, make):
    tensors = weights(0, 1000, (1000,))
    assert_same(checkpoint.load(bucket.put(make(tensors)) + "/"), tensors)
    assert len(server.requests) < 30


@every_format
def test_rows_fetch_only_those_rows(bucket, server, files):
    reader = checkpoint.open(bucket.put(files))
    server.clear_log()
    rows = reader.load(dict.fromkeys(["layer4", "layer6"], np.s_[64:128]))
    assert_same(rows, {name: TENSORS[name][64:128] for name in ("layer4", "layer6")})
    assert server.bytes_sent == 2 * 64 * 4096


def test_columns_of_wide_rows_skip_the_gaps(bucket, server):
    wide = weights(0, 1, (4, MIB // 2))["layer0"]
    reader = checkpoint.open(bucket.put({"m.safetensors": save({"w": wide})}))
    server.clear_log()
    assert_same({"w": reader["w"][:, -10:]}, {"w": wide[:, -10:]})
    assert server.bytes_sent == 4 * 40


def test_a_selection_opens_only_its_shards(bucket, server):
    checkpoint.load(bucket.put(sharded_safetensors(TENSORS, 3)), ["layer1"])
    shards = {request.name for request in server.requests if "-of-" in request.name}
    assert shards == {"run/model-00002-of-00003.safetensors"}


@pytest.mark.parametrize("method", ["load", "verify"])
def test_the_stores_checksum_guards_safetensors(bucket, server, method):
    reader = checkpoint.open(bucket.put(SINGLE))
    server.inject(Fault(kind="download", flip_bit=True, times=1))
    with pytest.raises(ChecksumError, match="model.safetensors"):
        getattr(reader, method)()


def test_bytes_damaged_on_the_way_do_not_stay_cached(bucket, server):
    url = bucket.put(bundle(TENSORS))
    server.inject(Fault(name="run/model.data-00000-of-00001", flip_bit=True, times=1))
    with pytest.raises(ChecksumError, match="tensor 'layer0'"):
        checkpoint.load(url, ["layer0"], cache=True)
    assert_same(checkpoint.load(url), TENSORS)


@pytest.mark.parametrize("files", [SINGLE, bundle(TENSORS) | STATE])
def test_a_folder_opens_without_the_right_to_list(bucket, server, files):
    url = bucket.put(files)
    server.grant(None, "bucket", "get")
    assert_same(checkpoint.load(url), TENSORS)
    server.grant(None, "bucket", "create")
    with pytest.raises(PermissionError):
        checkpoint.load(f"{url}-other")


MEASURE = """
import sys
from warmfs import checkpoint

def megabytes(field):
    status = open("/proc/self/status").read()
    return int(status.partition(field + ":")[2].split()[0]) / 1024

reader = checkpoint.open(sys.argv[1])
before = megabytes("VmRSS")
result = getattr(reader, sys.argv[2])()
peak = megabytes("VmHWM")
kept = result and result["layer7"][1:]
del result
print(peak - before, megabytes("VmRSS") - before, 0 if kept is None else kept.min())
"""


def measure(url, method):
    output = subprocess.check_output([sys.executable, "-c", MEASURE, url, method])
    return tuple(map(float, output.split()))


@pytest.mark.slow
@linux_only
def test_memory_of_a_load_and_of_a_verification(bucket):
    tensors = {f"layer{n}": np.full((96, 1024), 7, "float32") for n in range(512)}  # 192 MiB.
    url = bucket.put({"m.safetensors": save(tensors)})
    peak, after, kept = measure(url, "load")
    assert 192 <= peak <= 192 * 1.15
    assert after < 32 and kept == 7
    assert measure(url, "verify")[0] < 96


@pytest.mark.slow
@every_format
def test_ranks_with_the_shared_tier_download_each_byte_once(bucket, server, files, tmp_path):
    code = "import sys, warmfs.checkpoint as c; print(c.load(sys.argv[1])['layer7'].sum())"
    shared = os.environ | {"WARMFS_SHARED": "1", "WARMFS_SHARED_DIR": str(tmp_path / "shared")}
    command = [sys.executable, "-c", code, bucket.put(files)]
    ranks = [subprocess.Popen(command, env=shared, stdout=subprocess.PIPE) for _ in range(4)]
    assert {np.float32(rank.communicate()[0]) for rank in ranks} == {TENSORS["layer7"].sum()}
    # Ranks that open a file at the same moment may each fetch its first block.
    assert server.bytes_sent <= sum(
        len(data) + 3 * min(BLOCK, len(data)) for data in files.values()
    )
